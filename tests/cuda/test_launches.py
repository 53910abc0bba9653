"""The launches and host waits in docs/cuda.md. test_cuda_on_host.py runs these on its build."""

import contextlib
import ctypes
import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from ranks import on_ranks

import torch_sparsegrad as tsg
from torch_sparsegrad._base.bags import Bags, listed

library = ctypes.CDLL(tsg.library_path())
pytestmark = pytest.mark.skipif(
    not hasattr(library, "read_counter"), reason="it needs the CUDA sources built for the host"
)
IDS = torch.arange(32).view(8, 4) * 37 % 100


def counted(action):
    """The launches, the waits, and the copies from the host's pageable memory."""
    before = [library.read_counter(i) for i in range(3)]
    action()
    return tuple(library.read_counter(i) - start for i, start in enumerate(before))


def tables(count, widths=(4,), fused=True):
    return {
        f"t{i}": tsg.nn.EmbeddingBag(100, widths[i % len(widths)], mode="sum", fused=fused)
        for i in range(count)
    }


def one_table(lookups):
    table = tables(1)["t0"]
    return table, lambda: sum(table(IDS) for _ in range(lookups))


def embedding():
    table = tsg.nn.Embedding(100, 4, fused=True)
    return table, lambda: table(IDS)


def collection(count):
    model = tsg.nn.EmbeddingBagCollection(tables(count))
    return model, lambda: torch.cat(list(model(dict.fromkeys(model.tables, IDS)).values()), 1)


def stack(count, widths=(4,), form="vector"):
    model = tsg.nn.EmbeddingStack(tables(count, widths))
    inputs = {
        "vector": (IDS.flatten().repeat(count), torch.arange(count * 8 + 1) * 4),
        "matrix": (IDS[:, :1].repeat(1, count),),
        "dict": (dict.fromkeys(model.features, IDS),),
    }
    return model, lambda: model(*inputs[form])


STEPS = {  # the model, then the launches and waits of a step, and its launches while deferring
    "one table": (lambda: one_table(1), 11, 1, 15),
    "one table, twice": (lambda: one_table(2), 16, 2, 22),
    "an Embedding": (embedding, 11, 1, 15),
    "a collection of 26": (lambda: collection(26), 19, 1, 24),
    "a stack of 26": (lambda: stack(26), 23, 1, 25),
    "a stack of 26, of 3 widths": (lambda: stack(26, (4, 8, 16)), 26, 1, 28),
    "a stack of 26, from a matrix": (lambda: stack(26, form="matrix"), 18, 1, 20),
    "a stack of 26, from a dict": (lambda: stack(26, form="dict"), 26, 1, 28),
    "a stack of 300": (lambda: stack(300), 28, 1, 30),
}


def counts_of_a_step(look_up, optimizer):
    """Outside deferred_errors, and then inside."""

    def step():
        look_up().sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    outside = counted(step)
    with tsg.deferred_errors():
        return outside, counted(step)


@pytest.mark.parametrize("name", STEPS)
def test_a_fused_step(name):
    make, launches, waits, deferred_launches = STEPS[name]
    model, look_up = make()
    optimizer = tsg.optim.FTRL(model.parameters(), warm_start=False)
    assert counts_of_a_step(look_up, optimizer) == ((launches, waits, 0), (deferred_launches, 0, 0))


@pytest.mark.parametrize("deferring", [False, True])
def test_accumulating_waits_only_outside_deferred_errors(deferring):
    model, look_up = collection(3)
    optimizer = tsg.optim.Adagrad(model.parameters())
    with tsg.deferred_errors() if deferring else contextlib.nullcontext():
        look_up().sum().backward()
        _, waits, _ = counted(lambda: (look_up().sum().backward(), optimizer.step()))
    assert (waits == 0) == deferring


def test_an_unfused_step():
    table = tables(1, fused=False)["t0"]
    optimizer, outputs = tsg.optim.Adagrad(table.parameters()), []
    assert counted(lambda: outputs.append(table(IDS).sum()))[1] == 1
    assert counted(outputs[0].backward)[1] == 1
    assert counted(optimizer.step)[1] == 1


@pytest.mark.parametrize("dtype", [None, "int4"])
@pytest.mark.parametrize("drops_rows", [False, True])
def test_a_compacted_lookup(drops_rows, dtype):
    def compacted(model):
        for weight in model.parameters() if drops_rows else ():
            weight.data[::2] = 0
        return tsg.nn.compact(model, dtype=dtype)

    model = compacted(collection(26)[0])
    assert counted(lambda: model(dict.fromkeys(model.tables, IDS))) == (4 + drops_rows, 1, 0)
    model = compacted(stack(26)[0])
    assert counted(lambda: model(IDS[:, :1].repeat(1, 26))) == (6 + drops_rows, 1 + drops_rows, 0)


def test_ftrls_default_adds_three_launches_and_a_wait_for_26_tables():
    model, look_up = collection(26)
    for weight in model.parameters():
        torch.nn.init.zeros_(weight)
    optimizer = tsg.optim.FTRL(model.parameters())
    assert counts_of_a_step(look_up, optimizer) == ((19 + 3, 1 + 1, 0), (24 + 3, 0, 0))


def hash_stack(form, count=26, max_rows=1000, **options):
    hashed = {
        f"t{i}": tsg.nn.HashEmbeddingBag(max_rows, 4, init_std=1, fused=True, **options)
        for i in range(count)
    }
    if form == "collection":
        model = tsg.nn.EmbeddingBagCollection(hashed)
        return model, lambda shift=0: sum(model(dict.fromkeys(hashed, IDS + shift)).values())
    model = tsg.nn.EmbeddingStack(hashed)
    if form == "matrix":
        return model, lambda shift=0: model(IDS[:, :1].repeat(1, count) + shift)
    offsets = torch.arange(count * 8 + 1) * 4
    return model, lambda shift=0: model(IDS.flatten().repeat(count) + shift, offsets)


HASH_LOOKUPS = {  # the launches of 26 tables: with new keys, with known ones, and when reading
    "matrix": (35, 13, 10),
    "offsets": (44, 19, 15),
    "collection": (37, 12, 10),
}


@pytest.mark.parametrize("deferring", [False, True])
@pytest.mark.parametrize("form", HASH_LOOKUPS)
def test_hash_tables_wait_once_to_train_and_need_not_wait_to_read(form, deferring):
    model, look_up = hash_stack(form)
    with tsg.deferred_errors() if deferring else contextlib.nullcontext():
        found = [counted(look_up), counted(look_up)]
        model.eval()
        found.append(counted(look_up))
    waits = 1, 1, 0 if deferring else 1
    assert found == [(*each, 0) for each in zip(HASH_LOOKUPS[form], waits, strict=True)]


@pytest.mark.parametrize("min_count", [1, 2])
@pytest.mark.parametrize(("when_full", "max_rows"), [("skip", 40), ("raise", 110)])
def test_hash_tables_that_are_nearly_full_wait_once_too(when_full, max_rows, min_count):
    _, look_up = hash_stack("offsets", 3, max_rows, when_full=when_full, min_count=min_count)
    with tsg.deferred_errors():
        for shift in (0, 0, 1, 1, 2, 2, 3, 3):
            assert counted(lambda: look_up(shift))[1] == 1  # noqa: B023


@contextlib.contextmanager
def pretending(processors=2, is_capturing=False):
    library.pretend(processors, is_capturing)
    try:
        yield
    finally:
        library.pretend(2, False)


def warps_of_each_launch(action):
    """On a card that holds any grid. A thread remembers a card's size, so this takes a new one."""
    with pretending(processors=10**6), ThreadPoolExecutor(1) as thread:
        thread.submit(action).result()
        grids = itertools.takewhile(bool, map(library.read_grid, itertools.count()))
        return [4 * blocks for blocks in grids]


def hashed_twice(ids):
    table = tsg.nn.HashEmbeddingBag(len(ids), 4, init_std=1)
    return lambda: [table(ids[:, None]) for _ in ("new keys", "known keys")]


def encoded(ids):
    kinds = {"a": tsg.features.Category(), "b": tsg.features.Category(separator="0")}
    encoder, texts = tsg.features.Encoder(kinds), [str(each) for each in ids.tolist()]
    return lambda: encoder({"a": texts, "b": texts})


def stacked_keys(ids):
    model = tsg.nn.EmbeddingStack(
        {"a": tsg.nn.HashEmbeddingBag(len(ids), 128, init_std=1, mode="sum")}
    )
    return lambda: model(ids[:, None])


def routed(ids, length=1):
    """Bags of several ids are pooled by their owners."""
    like, arrays = torch.empty(0, 4), listed([(0, Bags(ids.view(-1, length)))])
    route = torch.ops.torch_sparsegrad._route_features
    return lambda: route(like, [len(ids)], *arrays, length > 1, 2, 0)


PER_ITEM = {
    "keys": hashed_twice,
    "strings": lambda ids: lambda: tsg.features.hash_bucket(list(map(str, ids.tolist())), 100),
    "crosses": lambda ids: lambda: tsg.features.cross([ids, ids], 100),
    "cells": encoded,
    "routed ids": routed,
    "a stack's keys": stacked_keys,
    "routed bags": lambda ids: routed(ids, len(ids) // 4),
}


@pytest.mark.parametrize("name", PER_ITEM)
def test_8192_items_fill_256_warps(name):
    """A kernel that works on each item is one whose grid grows with their number."""
    few, many = (warps_of_each_launch(PER_ITEM[name](torch.arange(n))) for n in (8192, 32768))
    growing = [own for own, more in zip(few, many, strict=True) if more > own]
    assert growing and min(growing) >= 256


def test_a_wait_during_capture_names_deferred_errors_and_spoils_no_later_sort():
    table, look_up = one_table(1)
    with pretending(is_capturing=True), pytest.raises(RuntimeError, match="deferred_errors"):
        look_up()
    look_up().sum().backward()
    assert table.weight.grad.to_dense().sum() == 4 * IDS.numel()


@pytest.mark.parametrize(("columns", "launches"), [(2, 2), (20, 3)])
def test_an_encoder_has_one_kernel_for_all_columns(columns, launches):
    """The other launches carry the features' descriptors, 4 kB at a time."""
    encoder = tsg.features.Encoder({str(i): tsg.features.Category() for i in range(columns)})
    packed = encoder.pack(dict.fromkeys(encoder.columns, ("x", "y")))
    assert counted(lambda: encoder(*packed)) == (launches, 1, 0)


SHARDED = {  # the model, and the launches and waits of its step
    "a stack": (lambda: stack(26), 70, 3),
    "a stack of 3 widths": (lambda: stack(26, (4, 8, 16)), 155, 3),
    "a hash stack": (lambda: hash_stack("offsets"), 115, 4),
    "a hash stack, from a matrix": (lambda: hash_stack("matrix"), 106, 4),
    "a hash stack of 300": (lambda: hash_stack("offsets", 300), 170, 4),
    "a hash collection": (lambda: hash_stack("collection"), 267, 6),
}


def counts_of_sharded_steps(rank, world):
    found = {}
    for name, (make, *_) in SHARDED.items():
        model, look_up = make()
        optimizer = tsg.optim.Adagrad(tsg.distributed.shard(model).parameters())
        found[name] = [counts_of_a_step(look_up, optimizer)[0] for _ in range(3)][-1]
    return found


def test_a_sharded_step_waits_three_times_and_once_more_for_new_keys():
    """The three are for its routes' sizes, and for the headers of the lookup and of backward.

    A collection also waits to sum its gradient to rows, and in its optimizer's step.
    """
    expected = {name: (launches, waits, 0) for name, (_, launches, waits) in SHARDED.items()}
    assert on_ranks(2, counts_of_sharded_steps) == [expected] * 2
