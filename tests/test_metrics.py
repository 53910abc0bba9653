"""Compares ClickMetrics with scikit-learn."""

import math

import numpy as np
import pytest
import torch
from ranks import on_ranks
from sklearn.metrics import log_loss, roc_auc_score

import torch_sparsegrad as tsg
from torch_sparsegrad.metrics import ClickMetrics

pytestmark = pytest.mark.cpu_only


def examples(count=3000, groups=50, scale=1.0):
    random = np.random.default_rng(0)
    logits = random.normal(-1, 1, count)
    labels = random.random(count) < 1 / (1 + np.exp(-logits))
    arrays = (
        (logits * scale).round(3),
        labels,
        random.random(count),
        random.integers(groups, size=count),
    )
    return [torch.from_numpy(each) for each in arrays]


def expected(logits, labels, weights, groups):
    def auc(own):
        return roc_auc_score(labels[own], logits[own], sample_weight=weights[own])

    loss, rate = (
        log_loss(labels, logits.sigmoid(), sample_weight=weights),
        np.average(labels, weights=weights),
    )
    mixed = [
        own
        for own in (groups == each for each in groups.unique())
        if len(labels[own].unique()) == 2
    ]
    return {
        "log_loss": loss,
        "auc": auc(slice(None)),
        "normalized_entropy": loss
        / log_loss(labels, np.full(len(labels), rate), sample_weight=weights),
        "calibration": np.average(logits.sigmoid(), weights=weights) / rate,
        "group_auc": np.average(
            list(map(auc, mixed)), weights=[weights[own].sum() for own in mixed]
        ),
    }


def measure(rank, world, arrays):
    metrics = ClickMetrics()
    for parts in (
        list(zip(*(each.split(128) for each in arrays), strict=True))[rank::2]
        if world > 1
        else [arrays]
    ):
        if rank < 2:  # the third rank has no examples
            metrics.update(*parts)
    assert metrics.compute() == metrics.compute()
    return metrics.compute()


@pytest.mark.parametrize("scale", [0.1, 1, 4])
def test_it_matches_scikit_learn(scale):
    assert measure(0, 1, arrays := examples(scale=scale)) == pytest.approx(
        expected(*arrays), abs=1e-6
    )


def test_it_covers_all_ranks():
    assert on_ranks(3, measure, examples()) == [pytest.approx(expected(*examples()), abs=1e-6)] * 3


@pytest.mark.parametrize(("groups", "error"), [(2, 1e-3), (300, 0.04)])
def test_its_memory_is_bounded_whatever_the_groups(monkeypatch, groups, error):
    monkeypatch.setattr(tsg.metrics, "_MOST_ENTRIES", 2000)
    metrics, arrays = ClickMetrics(), examples(10_000, groups)
    for parts in zip(*(each.split(500) for each in arrays), strict=True):
        metrics.update(*parts)
        assert sum(len(each.keys) for each in metrics._groups) <= 4500
    assert metrics.compute()["group_auc"] == pytest.approx(
        expected(*arrays)["group_auc"], abs=error
    )


def test_columns_strings_and_what_is_undefined():
    metrics = ClickMetrics()
    assert all(map(math.isnan, metrics.compute().values())) and "group_auc" not in metrics.compute()
    metrics.update(torch.tensor([[-math.inf], [0.0]]), torch.zeros(2, 1), groups=["a", "b"])
    results = metrics.compute()
    assert results.pop("log_loss") == pytest.approx(math.log(2) / 2) and all(
        map(math.isnan, results.values())
    )


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (([0.0, math.nan], [0, 1]), r"logits\[1\] = nan"),
        (([0.0], [-1]), r"labels\[0\] = -1"),
        (([0.0], [1], [-1]), r"weights\[0\] = -1"),
        (([0.0], [0, 1]), r"labels has shape \[2\]"),
        (([[0.0, 1.0]], [0, 1]), r"logits has shape \[1, 2\]"),
        (([0.0], [1], None, [7]), "in every call"),
    ],
)
def test_bad_input_changes_nothing(arguments, words):
    (metrics := ClickMetrics()).update(*examples()[:2])
    before = metrics.compute()
    with pytest.raises(ValueError, match=words):
        metrics.update(*arguments)
    assert metrics.compute() == before
