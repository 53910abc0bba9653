"""Whole runs of the click example, on logs whose right result is known."""

import re

import click_log
import numpy as np
import pytest
import torch
import train_click
from click_model import WideAndDeep, make_optimizers, train_step
from helpers import needs_torchscript

import torch_sparsegrad as tsg

pytestmark = pytest.mark.cpu_only
COUNT = 5_000


@pytest.fixture
def train(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(train_click, "draw", lambda *args: None)

    def run(data, *options, name="log.csv"):
        if isinstance(data, dict):
            rows = zip(*data.values(), strict=True)
            data = "\n".join(",".join(map(str, row)) for row in (data, *rows))
        (tmp_path / name).write_text(data)
        given = "--data", tmp_path / name, "--out", tmp_path, "--rows", 2**14, "--sweep", *options
        train_click.main(list(map(str, given)))
        return capsys.readouterr().out

    return run


def auc(output):
    return float(re.search(r"AUC +([\d.]+)", output)[1])


def shares(seed=0):
    return np.random.default_rng(seed).random(COUNT)


def city_log(seed=0):
    cities = (shares(seed) * 10).astype(int)
    return {"label": cities % 2, "city": cities + 10 * seed}


@pytest.mark.parametrize("model", ["wide", "wide-and-deep"])
@pytest.mark.parametrize(
    "scale",
    [
        lambda x: x,
        lambda x: x * -1e-12,
        lambda x: x * 1e15,
        lambda x: x - 0.3,
        lambda x: x + 1.7e9,
        lambda x: 10 ** (x * 20),
    ],
)
@pytest.mark.parametrize("cut", [0.5, 0.2])
def test_numbers_keep_their_information_at_any_scale(train, scale, cut, model):
    log = {"label": (shares() > cut).astype(int), "share": scale(shares())}
    assert auc(train(log, "--numeric", "share", "--model", model)) > 0.95


def history_log():
    items = np.random.default_rng(0).integers(1, 60, (COUNT, 3))
    histories = ["^".join(map(str, row)) for row in items]
    return {"label": (items < 10).any(1).astype(int), "history": histories}


def test_a_history_is_a_bag_of_ids(train):
    assert auc(train(history_log())) < 0.6 < 0.9 < auc(train(history_log(), "--list", "history=^"))


def test_a_leak_can_be_left_out(train):
    log = city_log() | {"leak": city_log()["label"], "city": city_log(1)["city"]}
    assert auc(train(log, "--ignore", "leak")) < 0.6 < 0.99 < auc(train(log))


def test_a_cross_learns_what_its_columns_cannot(train):
    a, b = city_log()["label"], city_log(1)["label"]
    log, wide = {"label": a ^ b, "a": a, "b": b}, ("--model", "wide")
    assert auc(train(log, *wide)) < 0.8 < 0.99 < auc(train(log, *wide, "--cross", "a,b"))


def svm_log(field=""):
    return "".join(f"{1 if x > 0.5 else -1} {field}3:1 {field}17:{x - 0.5}\n" for x in shares())


@pytest.mark.parametrize(("name", "field"), [("log.libsvm", ""), ("log.libffm", "2:")])
def test_token_formats_train(train, name, field):
    assert auc(train(svm_log(field), 1, 2, name=name)) > 0.95


def test_resuming_on_another_file_trains_on_all_of_it(train):
    train(city_log())
    assert "Resuming after 4,000" in train(city_log(), "--resume", name="renamed.csv")
    output = train(dict(reversed(city_log(1).items())), "--resume")
    assert "from its first row" in output and auc(output) > 0.99
    assert "from its first row" in train(city_log(1), "--resume", "--from-start")


def test_resuming_with_other_options(train):
    log = city_log() | {"other": city_log(1)["city"]}
    train(log, "--stop-after", 512)
    for options, words in (
        (["--numeric", "city"], r"--numeric: the checkpoint has \[\], but this run has \['CITY'\]"),
        (["--list", "city=^"], "--list: the checkpoint has"),
        (["--model", "wide"], "does not fit.*Give the --model"),
        (["--ignore", "other"], "does not fit.*column options"),
    ):
        with pytest.raises(SystemExit, match=words):
            train(log, "--resume", *options)
    assert "non-zero weights  0 of" in train(log, "--resume", "--l1", 1e9)


def test_an_option_without_effect_is_named(capsys):
    train_click.parse_arguments("", ["--data", "log.csv", "--examples", "9"])
    train_click.parse_arguments("", ["--numeric", "age"])
    assert re.search(r"(?s)--examples has no effect.*--numeric has no", capsys.readouterr().err)


@needs_torchscript
def test_a_checkpoint_without_a_recipe_keeps_its_crc_ids(train, tmp_path):
    train(city_log())
    blocks = list(click_log.read_log(tmp_path / "log.csv", 2**14))
    model = WideAndDeep(2**14, 2)
    optimizers = make_optimizers(model, 1)
    for step, (ids, labels) in enumerate(click_log.batches(blocks, 256, 0, 4000)):
        if step == 4:
            state = {"seen": 1024, "curve": []}
            tsg.distributed.save(tmp_path / "checkpoint", model, optimizers, extra=state)
        train_step(model, optimizers, ids, labels)
    with pytest.raises(SystemExit, match="has CRC-32 ids"):
        train(city_log(), "--resume", "--list", "city=^")
    for seen in ("1,024", "4,000"):
        assert f"Resuming after {seen}" in train(city_log(), "--resume")
        torch.testing.assert_close(torch.jit.load(tmp_path / "model.pt")(ids), model(ids).sigmoid())


def test_a_broken_file_leaves_the_checkpoint_whole(train):
    train(city_log(), "--stop-after", 512, "--numeric", "city")
    broken = city_log(1) | {"city": [*range(3_000), "many", *range(1_999)]}
    with pytest.raises(SystemExit, match="line 3002, data row 3001: CITY is 'many'"):
        train(broken, "--resume", "--numeric", "city")
    assert "Resuming after 512" in train(city_log(), "--resume", "--numeric", "city")


def test_a_log_sorted_by_label_gets_the_reason(train):
    output = train(city_log() | {"label": np.sort(city_log()["label"])})
    assert "all 1,000 test examples have the label 1" in output and "sorted by label" in output


@needs_torchscript
@pytest.mark.parametrize("exports", [False, True])
@pytest.mark.parametrize("tokens", [False, True])
def test_the_saved_model_scores_raw_strings(train, tmp_path, monkeypatch, exports, tokens):
    if exports:
        monkeypatch.delattr(torch.jit, "script")
    if tokens:
        labels, cells = zip(*(line.split(" ", 1) for line in svm_log().splitlines()), strict=True)
        output, rows = train(svm_log(), name="log.svm"), [[cell] for cell in cells]
    else:
        log = history_log() | {"city": city_log()["city"], "share": shares(1)}
        options = "--list", "history=^", "--numeric", "share", "--cross", "city,history"
        output, labels = train(log, *options), log.pop("label")
        rows = [list(map(str, row)) for row in zip(*log.values(), strict=True)]
    model = (
        torch.export.load(tmp_path / "model.pt2").module()
        if exports
        else torch.jit.load(tmp_path / "model.pt")
    )

    def score(rows):
        cells = tsg.features.strings(rows)
        return model(cells.flat_values, cells.nested_row_splits[1])

    clicked = torch.tensor([float(int(label) > 0) for label in labels[4000:]])
    loss = torch.nn.functional.binary_cross_entropy(score(rows[4000:]), clicked)
    assert f"test log loss     {loss:.4f}" in output
    with pytest.raises(
        (RuntimeError, torch.jit.Error), match="assertion" if exports else "a plain number"
    ):
        score([[*rows[0][:-1], "many"]] * 2)


def test_a_new_run_moves_a_trained_one_aside_only_when_it_has_something_to_save(train, tmp_path):
    train(city_log(), "--model", "wide")
    manifest = (tmp_path / "checkpoint" / "manifest.json").read_bytes()
    with pytest.raises(SystemExit, match="CLICKED"):
        train(city_log(), "--label", "clicked")
    assert (tmp_path / "checkpoint" / "manifest.json").read_bytes() == manifest
    train(city_log(1), "--model", "wide", "--checkpoint-every", 5)
    assert (tmp_path / "earlier-1" / "checkpoint" / "manifest.json").read_bytes() == manifest
    assert [each.name for each in tmp_path.glob("earlier-*")] == ["earlier-1"]
