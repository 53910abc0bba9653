"""Runs single-threaded ranks as processes on this machine, over gloo. It needs Linux."""

import statistics
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import network
import torch
import torch.distributed as dist
from timing import Contender
from workloads import BATCHES


def _main(
    rank: int, world: int, work: Any, arguments: Any, folder: str, hosts: Sequence[str]
) -> None:
    if hosts:
        network.enter(hosts[rank])
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", world_size=world, rank=rank)
    torch.save(work(rank, world, *arguments), f"{folder}/{rank}")
    dist.barrier()
    dist.destroy_process_group()


def on_ranks(
    world: int, work: Callable[..., dict[str, float]], *arguments: object, hosts: Sequence[str] = ()
) -> dict[str, float]:
    """Runs `work(rank, world, *arguments)` on each rank, and returns each figure's maximum."""
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_main, (world, work, arguments, folder, hosts), world)
        results = [torch.load(f"{folder}/{rank}") for rank in range(world)]
    return {name: max(result[name] for result in results) for name in results[0]}


def race(
    steps: Mapping[str, Contender],
    seconds: float = 10,
    clock: Callable[[], float] = time.perf_counter,
) -> dict[str, float]:
    """Times the steps as `timing.race` does, but rank 0 decides when all ranks stop."""
    samples: dict[str, list[float]] = {name: [] for name in steps}
    end, goes_on = time.perf_counter() + seconds, torch.ones(1)
    while goes_on:
        for name, step in steps.items():
            dist.barrier()
            for index in range(BATCHES):
                start = clock()
                step(index)
                samples[name].append(1000 * (clock() - start))
        goes_on.fill_(time.perf_counter() < end or len(samples[name]) <= 4 * BATCHES)
        dist.broadcast(goes_on, 0)
    return {name: statistics.median(times[BATCHES:]) for name, times in samples.items()}


def _loopback_bytes() -> int:
    dist.barrier()
    lines = map(str.split, Path("/proc/net/dev").read_text().splitlines())
    dist.barrier()
    return next(int(fields[9]) for fields in lines if fields[0] == "lo:")


def traffic(step: Contender) -> tuple[float, float]:
    """Returns the bytes that a rank sends per step, as Linux counts them, and its collectives."""
    group: Any = dist.group.WORLD
    # Warm up, so that no measured step includes an audit of the shards (an extra collective).
    for index in range(2 * BATCHES):
        step(index % BATCHES)
    sent, collectives = _loopback_bytes(), group._get_sequence_number_for_group()
    for index in range(BATCHES):
        step(index)
    collectives = group._get_sequence_number_for_group() - collectives
    return (_loopback_bytes() - sent) / dist.get_world_size() / BATCHES, collectives / BATCHES


def bare_collectives(step: Contender) -> Contender:
    """Returns a contender that only replays the all-to-alls of a warmed-up step, one by one."""
    # Warm up, so that the recorded step includes no audit of the shards (an extra collective).
    for index in range(2 * BATCHES + 1):
        step(index % BATCHES)
    with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as noted:
        step(1)
    calls = [(a.clone(), b.clone(), *sizes) for (a, b, *sizes), _ in noted.call_args_list]

    def run(index: int) -> None:
        for call in calls:
            dist.all_to_all_single(*call)

    return run
