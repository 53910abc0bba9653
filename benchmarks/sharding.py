"""Two real ranks on this machine: time, memory and traffic. It needs Linux."""

import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import layouts
import ours
import resident
import torch
import torch.distributed as dist
from timing import Contender, Row, Settings
from workloads import BATCHES, POOLED, SMALL, Batch, Workload

import torch_sparsegrad as tsg

RANKS = 2


def _share(batch: Batch, rank: int, world: int) -> Batch:
    bags = len(batch.grad) // world
    offsets = batch.offsets[rank * bags : (rank + 1) * bags + 1]
    ids, grad = batch.ids[offsets[0] : offsets[-1]], batch.grad[rank * bags : (rank + 1) * bags]
    return Batch(ids.clone(), offsets - offsets[0], grad.clone())


def _model(workload: Workload) -> tuple[Any, Any]:
    kind = partial(tsg.distributed.ShardedEmbeddingBag, average_gradients=False)
    table = ours.make_table(workload, kind=kind)
    return table, ours.make_ftrl(table)


def _csr_step(workload: Workload, batches: list[Batch], table: Any, optimizer: Any) -> Contender:
    state = layouts.csr_state(table.weight, optimizer)
    packed = [layouts.pack(workload, batch, dist.get_world_size()) for batch in batches]

    def step(index: int) -> None:
        csr, grad = packed[index], batches[index].grad
        tsg.distributed.sparse_dense_matmul_with_csr_input(
            *csr[:4], state[0], 1, len(grad), num_sparsecores_per_device=layouts.CORES
        )
        layouts.csr_update(tsg.distributed, csr, grad, state)

    return step


def _steps(
    workload: Workload, batches: list[Batch], model: tuple[Any, Any]
) -> dict[str, Contender]:
    return {
        "module": ours.training_step(*model, batches),
        "CSR ops": _csr_step(workload, batches, *model),
    }


def _loopback_bytes() -> int:
    dist.barrier()
    line = next(
        line for line in Path("/proc/net/dev").read_text().splitlines() if line.split()[0] == "lo:"
    )
    dist.barrier()
    return int(line.split()[9])


def _time_and_traffic(rank: int, world: int, folder: Path) -> dict[str, float]:
    whole = POOLED.batches()
    batches = [_share(batch, rank, world) for batch in whole]
    steps = _steps(POOLED, batches, _model(POOLED))
    steps["one process"] = ours.ftrl_step(POOLED, whole) if rank == 0 else lambda index: None
    samples: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(8):  # as timing.race, but with counts that the ranks agree on
        for name, step in steps.items():
            torch.set_num_threads(world if name == "one process" else 1)
            for index in range(2 * BATCHES):
                start = time.perf_counter()
                step(index % BATCHES)
                samples[name].append(1000 * (time.perf_counter() - start))
            dist.barrier()
    results = {name: statistics.median(times[2 * BATCHES :]) for name, times in samples.items()}
    distinct = statistics.mean(len(batch.ids.unique()) for batch in batches)
    results["formula"] = distinct * (world - 1) / world * 2 * (8 + 4 * POOLED.width)
    for name in ("module", "CSR ops"):
        before = _loopback_bytes()
        for index in range(BATCHES):
            steps[name](index)
        results[f"{name} bytes"] = (_loopback_bytes() - before) / world / BATCHES
    return results


def _memory(rank: int, world: int, folder: Path) -> dict[str, float]:
    """With RANKS it builds, trains and saves. With another number it loads what those saved."""
    resident.release_freed_memory_at_once()
    batches = [_share(batch, rank, RANKS if world == RANKS else 4) for batch in POOLED.batches()]
    warm = _model(SMALL)  # so that torch's own code and buffers are in the baseline
    for step in _steps(SMALL, SMALL.batches(), warm).values() if world == RANKS else ():
        step(0)
    for action in (tsg.distributed.save, tsg.distributed.load):
        action(folder / "warm", *warm)
    baseline = resident.resident()
    built: list[Any] = []
    peaks = {"building": resident.peak_during(lambda: built.extend(_model(POOLED)))}
    actions: dict[str, Callable[[], object]] = {
        "resharding": partial(tsg.distributed.load, folder / "saved", *built)
    }
    if world == RANKS:
        actions = {
            n: partial(step, 0) for n, step in _steps(POOLED, batches, (built[0], built[1])).items()
        }
        actions["saving"] = partial(tsg.distributed.save, folder / "saved", *built)
    peaks |= {name: resident.peak_during(action) for name, action in actions.items()}
    return {name: (peak - baseline) / (3 * built[0].weight.nbytes) for name, peak in peaks.items()}


def _rank(rank: int, world: int, work: Any, folder: Path) -> None:
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo", f"file://{folder}/store{work.__name__}{world}", world_size=world, rank=rank
    )
    torch.save(work(rank, world, folder), folder / f"result{rank}")
    dist.barrier()
    dist.destroy_process_group()


def _on_ranks(world: int, work: Any, folder: Path) -> dict[str, float]:
    """The worst rank's figures."""
    torch.multiprocessing.spawn(_rank, (world, work, folder), world)
    results = [torch.load(folder / f"result{rank}") for rank in range(world)]
    return {name: max(result[name] for result in results) for name in results[0]}


def sharded(settings: Settings) -> list[Row]:
    """Pooled on 2 ranks of 1 thread, over gloo. Memory is the peak over a rank's share."""
    with tempfile.TemporaryDirectory() as name:
        timed = _on_ranks(RANKS, _time_and_traffic, Path(name))
        peaks = _on_ranks(RANKS, _memory, Path(name))
        peaks["resharding"] = _on_ranks(3, _memory, Path(name))["resharding"]
    rows: list[Row] = [
        {
            "what": f"{name}, a step",
            "ms": timed[name],
            "/ 1 process of 2 threads": timed[name] / timed["one process"],
            "MB sent a rank": timed[f"{name} bytes"] / 1e6,
            "/ formula": timed[f"{name} bytes"] / timed["formula"],
            "memory": peaks[name],
        }
        for name in ("module", "CSR ops")
    ]
    phases = {"building": "building", "saving": "saving", "resharding": "loading on 3 ranks"}
    return rows + [{"what": label, "memory": peaks[name]} for name, label in phases.items()]
