"""Stacks, hash tables and shipped changes, as a release stored them.

The expected predictions are that release's own. To store another release's files, run this file
under that release's package, in `tests/released`, with the new folder's name.
"""

import copy
import sys
from pathlib import Path

import pytest
import torch
from helpers import needs_torchscript
from processes import ROOT
from ranks import on_ranks
from safetensors.torch import load_file, save_file
from test_compatibility import without_sources
from torch.testing import assert_close

import torch_sparsegrad as tsg
from torch_sparsegrad import nn
from torch_sparsegrad.distributed import data_parallel, load, load_for_serving, save, shard

pytestmark = [
    pytest.mark.cpu_only,
    pytest.mark.parametrize(
        "folder", sorted(ROOT.glob("tests/released/tables_*")), ids=lambda path: path.name
    ),
]


class Tables(torch.nn.Module):
    """Wraps the stored layers. Only the layers are pickled, so that no pickle names a test."""

    def __init__(self, layers=None):
        super().__init__()
        for name, layer in (layers or new_layers()).items():
            self.add_module(name, layer)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        keys = (ids - 3) * 1_000_000_007
        many = self.many({"known": keys, "plain": ids % 5, "again": -keys})
        parts = [self.stack(ids % 7), self.hashed(keys), self.rows(ids % 5).flatten(1)]
        return self.head(torch.cat(parts + list(many.values()), 1))


def new_layers():
    stacked = {
        "user": nn.EmbeddingBag(7, 2, fused=True, padding_idx=1),
        "ad.id": nn.EmbeddingBag(9, 2, fused=True, mode="sum"),
        "hour": nn.EmbeddingBag(7, 1),
    }
    counted = {"min_count": 2, "padding_key": 0, "counter_bytes": 256}
    many = {"known": nn.HashEmbeddingBag(40, 1, init_std=0.5), "plain": nn.EmbeddingBag(5, 1)}
    return {
        "stack": nn.EmbeddingStack(stacked),
        "hashed": nn.HashEmbeddingBag(30, 2, init_std=0, mode="sum", fused=True, **counted),
        "many": nn.EmbeddingBagCollection(many, {name: name for name in many} | {"again": "known"}),
        "rows": nn.Embedding(5, 1, fused=True),
        "head": torch.nn.Linear(13, 1),
    }


def optimizers_of(model):
    rest = [p for each in (model.many, model.rows, model.head) for p in each.parameters()]
    return [
        tsg.optim.RowwiseAdagrad(model.stack.parameters(), 0.1),
        tsg.optim.FTRL(model.hashed.parameters(), 0.3, l2=0.5, l21=0.05),
        tsg.optim.SparseAdam(rest, 0.05),
    ]


def train_a_day(model, optimizers, day, rank=0, world=1):
    """Day 2's outcome depends on the keys' counts and ages, and on the seeds of new rows."""
    parallel = data_parallel(model.train()) if world > 1 else model.train()
    for step in range(2):
        ids = (torch.arange(12).view(4, 3) * (step + 1) % 7 + 3 * day).chunk(world)[rank]
        ((parallel(ids) - 1).square().sum() * world).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    model.hashed.evict(optimizers, idle_lookups=3)


@torch.no_grad()
def scores(model):
    return model(torch.arange(18).view(6, 3))


def require_scores(model, folder, day):
    assert_close(scores(model), torch.load(folder / "scores.pt")[day], atol=2e-5, rtol=1e-5)


def require_resuming(model, optimizers, folder, rank=0, world=1):
    require_scores(model, folder, 1)
    train_a_day(model, optimizers, 2, rank, world)
    require_scores(model, folder, 2)


def test_state_dicts(folder):
    owners = [model := Tables(), *optimizers_of(model)]
    for each, state in zip(owners, torch.load(folder / "state_dicts.pt"), strict=True):
        each.load_state_dict(state)
    require_resuming(model, owners[1:], folder)


def test_pickles(folder):
    layers, optimizers = torch.load(folder / "pickles.pt", weights_only=False)["training"]
    require_resuming(Tables(layers), optimizers, folder)
    # A pickle that has the old default, multiply_linear_by_lr=False, must not count as having
    # chosen it. So changing lr is still refused.
    optimizers[1].param_groups[0]["lr"] = 0.01
    with pytest.raises(ValueError, match="multiply_linear_by_lr=True"):
        train_a_day(Tables(layers), optimizers, 2)


def resume_checkpoint(rank, world, folder):
    model = shard(Tables()) if world > 1 else Tables()
    optimizers = optimizers_of(model)
    assert load(folder / "checkpoint", model, optimizers) == {"day": 1}
    require_resuming(model, optimizers, folder, rank, world)


@pytest.mark.parametrize("world", [1, 2, 4])
def test_the_checkpoint(folder, world):
    on_ranks(world, resume_checkpoint, folder)


def resume_own_part(rank, world, folder):
    owners = [model := shard(Tables()), *optimizers_of(model)]
    stored = torch.load(folder / f"rank_{rank}.pt", weights_only=False)
    for each, state in zip(owners, stored["state dicts"], strict=True):
        each.load_state_dict(state)
    require_resuming(model, owners[1:], folder, rank, world)
    require_resuming(Tables(stored["layers"]), stored["optimizers"], folder, rank, world)


def test_each_ranks_state_dicts_and_pickles(folder):
    on_ranks(2, resume_own_part, folder)


SERVERS = {
    "compacted": lambda folder: load_for_serving(folder / "checkpoint", Tables()),
    "whole": lambda folder: load_for_serving(folder / "checkpoint", Tables(), compact=False),
    "pickled": lambda f: Tables(torch.load(f / "pickles.pt", weights_only=False)["compacted"]),
}


@pytest.mark.parametrize("start", SERVERS.values(), ids=SERVERS)
def test_shipped_changes(folder, start):
    require_scores(served := start(folder), folder, 1)
    nn.apply_changes(served, load_file(folder / "day_2.safetensors"))
    require_scores(served, folder, 2)


def test_a_compacted_state_dict(folder):

    (served := nn.compact(Tables())).stack.load_state_dict(
        torch.load(folder / "compacted_stack.pt")
    )
    ids = torch.arange(18).view(6, 3) % 7
    assert_close(served.stack(ids), SERVERS["whole"](folder).stack(ids))


@needs_torchscript
@pytest.mark.parametrize("name", ["whole", "compacted"])
def test_scripted_models(folder, name):
    require_scores(torch.jit.load(folder / f"{name}.pt"), folder, 1)


@pytest.mark.parametrize("name", ["whole", "compacted"])
def test_exported_models(folder, name):
    require_scores(torch.export.load(folder / f"{name}.pt2").module(), folder, 1)


def store_shards(rank, world, folder):
    model = shard(Tables())
    optimizers = optimizers_of(model)
    for day in range(2):
        train_a_day(model, optimizers, day, rank, world)
    save(folder / "checkpoint", model, optimizers, extra={"day": 1})
    own = {"layers": dict(model.named_children()), "optimizers": optimizers}
    with getattr(tsg.distributed, "local_shards", torch.no_grad)():
        own["state dicts"] = [each.state_dict() for each in (model, *optimizers)]
        torch.save(own, folder / f"rank_{rank}.pt")


def store(folder):
    folder.mkdir()
    on_ranks(2, store_shards, folder)
    load(folder / "checkpoint", model := Tables(), optimizers := optimizers_of(model))
    torch.save([each.state_dict() for each in (model, *optimizers)], folder / "state_dicts.pt")
    servers = {"whole": copy.deepcopy(model).eval(), "compacted": nn.compact(model)}
    pickles = {"training": (dict(model.named_children()), optimizers)}
    pickles["compacted"] = dict(servers["compacted"].named_children())
    torch.save(pickles, folder / "pickles.pt")
    torch.save(servers["compacted"].stack.state_dict(), folder / "compacted_stack.pt")
    for name, served in servers.items():
        (folder / f"{name}.pt").write_bytes(without_sources(torch.jit.script(served)))
        program = torch.export.export(served, (torch.arange(18).view(6, 3),))
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)  # a stack trace holds the paths of the source files
        torch.export.save(program, folder / f"{name}.pt2")
    tracker, expected = nn.ChangeTracker(model), {1: scores(model)}
    train_a_day(model, optimizers, 2)
    save_file(tracker.take(), folder / "day_2.safetensors")
    torch.save(expected | {2: scores(model)}, folder / "scores.pt")


if __name__ == "__main__":
    store(Path(sys.argv[1]))  # a relative path, because the checkpoint's index records it
