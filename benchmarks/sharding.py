"""Benchmarks one table on two ranks, and the memory that sharding, saving and loading take."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import layouts
import ours
import ranks
import resident
import torch
from timing import Contender, Row, Settings
from workloads import POOLED, Batch

import torch_sparsegrad as tsg

RANKS = 2
WIDTH, ROW_BYTES = 64, 3 * 64 * 4  # a float32 row and FTRL's two slots


def _share(batch: Batch, rank: int, world: int) -> Batch:
    bags = len(batch.grad) // world
    offsets = batch.offsets[rank * bags : (rank + 1) * bags + 1]
    ids, grad = batch.ids[offsets[0] : offsets[-1]], batch.grad[rank * bags : (rank + 1) * bags]
    return Batch(ids.clone(), offsets - offsets[0], grad.clone())


def _csr_step(batches: list[Batch], table: Any, optimizer: Any, world: int) -> Contender:
    state = layouts.csr_state(table.weight, optimizer)
    packed = [layouts.pack(POOLED, batch, world) for batch in batches]

    def step(index: int) -> None:
        csr, grad = packed[index], batches[index].grad
        tsg.distributed.sparse_dense_matmul_with_csr_input(
            *csr[:4], state[0], 1, len(grad), num_sparsecores_per_device=layouts.CORES
        )
        layouts.csr_update(tsg.distributed, csr, grad, state)

    return step


def _time_and_traffic(rank: int, world: int) -> dict[str, float]:
    whole = POOLED.batches()
    batches = [_share(batch, rank, world) for batch in whole]
    table = tsg.distributed.shard(ours.make_table(POOLED, "meta"), average_gradients=False)
    model = table, ours.make_ftrl(table)
    steps = {
        "module": ours.training_step(*model, batches),
        "CSR ops": _csr_step(batches, *model, world),
    }
    results = {f"{name} bytes": ranks.traffic(step)[0] for name, step in steps.items()}
    alone = ours.ftrl_step(POOLED, whole) if rank == 0 else lambda index: None

    def in_one_process(index: int) -> None:
        torch.set_num_threads(world)
        alone(index)
        torch.set_num_threads(1)

    return results | ranks.race(steps | {"one process": in_one_process}, 5)


def sharded_table(settings: Settings) -> list[Row]:
    """FTRL on pooled, whose batch is split over 2 ranks of 1 thread."""
    found = ranks.on_ranks(RANKS, _time_and_traffic)
    return [
        {
            "step": name,
            "ms": found[name],
            "/ 1 process of 2 threads": found[name] / found["one process"],
            "MB sent a rank": found[f"{name} bytes"] / 1e6,
        }
        for name in ("module", "CSR ops")
    ]


def _whole_model(rows: int) -> torch.nn.ModuleDict:
    """Returns a model on the meta device. Each of its four kinds of table has `rows` rows."""
    bag = partial(tsg.nn.EmbeddingBag, embedding_dim=WIDTH, device="meta")
    parts = {
        "rows": tsg.nn.Embedding(rows, WIDTH, device="meta"),
        "collection": tsg.nn.EmbeddingBagCollection({name: bag(rows // 2) for name in "ab"}),
        "stack": tsg.nn.EmbeddingStack({name: bag(rows // 4) for name in "abcd"}),
        "keyed": tsg.nn.HashEmbeddingBag(rows, WIDTH, init_std=1, device="meta"),
    }
    return torch.nn.ModuleDict(parts)


def peaks(rank: int, world: int, folder: Path, rows: int, loads: bool) -> dict[str, float]:
    """Returns a rank's peak memory while sharding, and while saving or loading.

    Each peak is a multiple of the rank's share of the rows and optimizer state. The hash table is
    full.
    """
    resident.release_freed_memory_at_once()

    def actions(rows: int, path: Path) -> dict[str, Callable[[], object]]:
        model, optimizers = _whole_model(rows), []

        def build() -> None:
            optimizers.append(ours.make_ftrl(tsg.distributed.shard(model)))
            for keys in () if loads else torch.arange(rows).split(4096 * world):
                model["keyed"](keys[rank::world, None])

        second = tsg.distributed.load if loads else tsg.distributed.save
        return {"sharding": build, second.__name__: partial(second, path, model, optimizers)}

    # A tiny run comes first, so that torch's one-time allocations count toward the baseline.
    for action in actions(64, folder / "warm").values():
        action()
    baseline, share = resident.resident(), 4 * rows * ROW_BYTES / world
    return {
        name: (resident.peak_during(action) - baseline) / share
        for name, action in actions(rows, folder / "saved").items()
    }


def sharded_memory(settings: Settings) -> list[Row]:
    """A model from the meta device, of 3.2 GB with FTRL's state: a rank's peak over its share."""
    with tempfile.TemporaryDirectory() as folder:
        found = ranks.on_ranks(RANKS, peaks, Path(folder), 2**20, False)
        loaded = ranks.on_ranks(3, peaks, Path(folder), 2**20, True)["load"]
    return [{"sharding": found["sharding"], "saving": found["save"], "loading on 3 ranks": loaded}]
