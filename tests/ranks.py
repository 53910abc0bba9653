"""Runs a function on several real processes."""

import datetime
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from pathlib import Path

import torch
import torch.distributed as dist

processes = multiprocessing.get_context("forkserver")
# Preload only installed packages. The fork server lacks pytest's sys.path, and silently skips a
# module that it cannot import.
processes.set_forkserver_preload(
    ["torch._dynamo", "torch.distributed.checkpoint", "torch_sparsegrad", "pytest", "hypothesis"]
)


def _main(rank, world, folder, device, backend, timeout, function, arguments):
    try:
        torch.set_num_threads(1)
        torch.manual_seed(0)
        if device == "cuda":
            torch.cuda.set_device(rank % torch.cuda.device_count())
            torch.set_default_device(device)
            # NCCL refuses two ranks of one host on the same GPU, so each rank poses as a host.
            if torch.cuda.device_count() < world:
                os.environ["NCCL_HOSTID"] = f"host of rank {rank}"
        dist.init_process_group(
            backend,
            f"file://{folder}/store",
            datetime.timedelta(seconds=timeout),
            world,
            rank,
        )
        outcome = True, function(rank, world, *arguments)
    except BaseException:
        outcome = False, traceback.format_exc()
    torch.save(outcome, f"{folder}/{rank}")
    if outcome[0] and timeout > 10:
        dist.barrier()  # a slower rank may still be communicating with this one
        dist.destroy_process_group()


def on_ranks(world, function, *arguments, timeout=60, may_die=()):
    """Runs `function(rank, world, *arguments)` on each rank, and returns the results by rank.

    The environment variable TEST_BACKEND overrides the backend.
    """
    device = torch.get_default_device()
    has_cards = device.type == "cuda" and torch.cuda.device_count() >= world
    backend = os.environ.get("TEST_BACKEND") or ("nccl" if has_cards else "gloo")
    with tempfile.TemporaryDirectory() as folder:
        ranks = [
            processes.Process(
                target=_main,
                args=(rank, world, folder, device.type, backend, timeout, function, arguments),
            )
            for rank in range(world)
        ]
        for process in ranks:
            process.start()
        deadline = time.monotonic() + timeout + 240
        for process in ranks:
            process.join(max(0, deadline - time.monotonic()))
            process.kill()
        files = [Path(folder, str(rank)) for rank in range(world) if rank not in may_die]
        outcomes = [
            torch.load(file, device.type, weights_only=False)
            if file.exists()
            else (False, "it hung or died")
            for file in files
        ]
    assert all(ok for ok, _ in outcomes), "\n".join({result for ok, result in outcomes if not ok})
    return [result for _, result in outcomes]


def _count_ranks(rank, world):
    dist.all_reduce(total := torch.ones(1))
    return total.item()


# As a program, this fails unless the backend named by its argument works on two ranks.
if __name__ == "__main__":
    os.environ["TEST_BACKEND"] = sys.argv[1]
    torch.set_default_device("cuda" if sys.argv[1] == "nccl" else "cpu")
    assert on_ranks(2, _count_ranks, timeout=20) == [2, 2]
