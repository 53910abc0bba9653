"""Ranks whose data end at different steps."""

import collections
import dataclasses

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from ranks import on_ranks
from test_shard import built, contents, ids_at, optimizer_for
from torch.distributed.algorithms import Join
from torch.testing import assert_close

import torch_sparsegrad as tsg
from torch_sparsegrad.distributed import data_parallel, even, shard


def own_batches(rank, counts):
    return [ids_at(10 * rank + step, 2 + (rank + step) % 3) for step in range(counts[rank])]


def joined_batches(counts):
    everyones = [own_batches(rank, counts) for rank in range(len(counts))]
    return [
        torch.cat([own[step] for own in everyones if step < len(own)])
        for step in range(max(counts))
    ]


def train_and_validate(rank, world, counts):
    model = built(sharded=world > 1)
    parallel, optimizer = data_parallel(model), optimizer_for(model)
    batches = own_batches(rank, counts) if world > 1 else joined_batches(counts)
    for ids in even(batches):
        (parallel(ids) * world).backward()
        tsg.optim.clip_grad_norm_(model.parameters(), 2.0)
        optimizer.step()
        optimizer.zero_grad()
    metrics = tsg.metrics.ClickMetrics()
    for ids in even(batches):
        metrics.update(model.bag(ids).detach().mean(1), (ids[:, 0] % 2).float())
    return contents(model), metrics.compute()


def test_ranks_with_0_3_and_5_batches_end_where_one_process_does():
    weights, metrics = train_and_validate(0, 1, (0, 3, 5))
    for own_weights, own_metrics in on_ranks(3, train_and_validate, (0, 3, 5)):
        assert_close(own_weights, weights)
        assert own_metrics == pytest.approx(metrics, rel=1e-5)


Pair = collections.namedtuple("Pair", "ids offsets")


@dataclasses.dataclass(frozen=True)
class Labelled:
    labels: torch.Tensor
    epoch: int


class KeyedJagged:
    """Mimics the part of TorchRec's KeyedJaggedTensor that the package uses."""

    def __init__(self, keys, values, weights=None, lengths=None, stride=None):
        stride = len(lengths) // len(keys) if stride is None else stride
        offsets = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
        facts = {"keys": keys, "values": values, "weights_or_none": weights, "lengths": lengths}
        self.facts = facts | {"stride": stride, "offsets": offsets, "device": values.device}
        self.facts["variable_stride_per_key"] = False

    def __getattr__(self, name):
        if name not in vars(self).get("facts", ()):
            raise AttributeError(name)
        return lambda: self.facts[name]


def every_form(rank, world, folder):
    kinds = {
        "a": tsg.features.Category(),
        "b": tsg.features.Category(separator="|"),
    }
    encoder = tsg.features.Encoder(kinds, 50)
    stack = shard(tsg.nn.EmbeddingStack({name: tsg.nn.EmbeddingBag(50, 2) for name in "ab"}))
    closed = shard(tsg.nn.EmbeddingBag(50, 4, include_last_offset=True))
    columns, ids = {"a": ["x", "y"], "b": ["p|q", "r"]}, torch.tensor([1, 2, 3, 4])
    batch = {
        "ragged": tsg.RaggedTensor.from_row_splits(ids, [0, 3, 4]),
        "pair": Pair(ids, torch.tensor([0, 1, 4])),
        "stacked": [ids, torch.arange(5)],
        "ids": encoder(columns),
        "keyed": KeyedJagged(["b", "a"], ids, lengths=torch.ones(4, dtype=torch.int64)),
        "more": Labelled(torch.ones(2, 3), 7),
        "raw": [columns, pd.DataFrame(columns), pa.table(columns)],
        "rows": [{"a": "x", "b": "p"}, {"a": "y", "b": "q"}],
        "numpy": (np.ones((2, 5)), torch.tensor(0.5), "name", None),
        "log": next(iter(tsg.data.read(folder / "log.csv", label="y", batch_size=2 * world))),
    }
    sizes = []
    for each in even(dict(batch) for _ in range(rank)):
        raw = [stack(encoder(own)) for own in (*each["raw"], each["log"])]
        results = [closed(each["ragged"]), closed(*each["pair"]), stack(*each["stacked"]), *raw]
        results += [stack(each.pop("ids")), stack(each["keyed"])]
        assert {result.shape[1] for result in results} == {4}
        assert each["more"].epoch == 7 and each["numpy"][1:] == (0.5, "name", None)
        others = each["more"].labels, each["numpy"][0], each["rows"], each["log"].labels
        sizes.append({len(result) for result in (*results, *others)})
    return sizes


@pytest.mark.cpu_only
def test_every_form_of_batch_has_an_empty_one_that_the_tables_take(tmp_path):
    (tmp_path / "log.csv").write_text("y,a,b\n" + "1,x,p|q\n0,y,r\n" * 3)
    assert on_ranks(3, every_form, tmp_path) == [[{0}, {0}], [{2}, {0}], [{2}, {2}]]


def failures(rank, world):
    def broken():
        yield torch.ones(1)
        if rank == 1:
            raise OSError("the disk is gone")

    with pytest.raises((RuntimeError, OSError)[rank], match="the disk is gone"):
        list(even(broken()))
    # With equal counts, no rank needs an empty batch, so any type of batch is accepted.
    assert len(list(even([object()] * 2))) == 2
    with pytest.raises(TypeError, match=r"holds a object.* dataclass"):
        list(even([object()] * (1 + rank)))
    assert list(even([])) == []


def test_an_error_in_one_ranks_data_raises_on_all():
    on_ranks(2, failures)


def joins(rank, world, has_dense_layers):
    layers = [tsg.nn.EmbeddingBag(50, 2), *[torch.nn.Linear(2, 1)] * has_dense_layers]
    parallel = data_parallel(shard(torch.nn.Sequential(*layers)))

    def run(steps):
        with parallel.join():
            for _ in range(steps):
                parallel(torch.tensor([[1, 2]])).sum().backward()

    run(3)
    with pytest.raises(RuntimeError, match=r"tsg\.distributed\.even"):
        run(3 + rank)
    with pytest.raises(RuntimeError, match=r"tsg\.distributed\.even"):
        Join([parallel])
    with parallel.join():
        for ids in even([torch.tensor([[1, 2]])] * (3 + rank)):
            parallel(ids).sum().backward()


@pytest.mark.parametrize("has_dense_layers", [False, True])
def test_join_names_even_on_all_ranks_if_the_data_are_unequal(has_dense_layers):
    on_ranks(2, joins, has_dense_layers)
