"""Builds this package's training step, and the memory floor that the step is compared with."""

import ctypes
import functools
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import torch
from timing import Contender
from workloads import Batch, Workload

import torch_sparsegrad as tsg

LR, L1, L2, L21, INITIAL_ACCUMULATOR = 0.05, 0.001, 0.001, 0.001, 0.1


def make_table(
    workload: Workload, device: str = "cpu", fused: bool = True, kind: Any = tsg.nn.EmbeddingBag
) -> Any:
    return kind(
        workload.rows,
        workload.width,
        mode=workload.mode,
        include_last_offset=True,
        fused=fused,
        device=device,
        dtype=workload.dtype,
    )


def make_ftrl(model: torch.nn.Module) -> tsg.optim.FTRL:
    return tsg.optim.FTRL(model.parameters(), LR, l1=L1, l2=L2, warm_start=False)


def training_step(table: Any, optimizer: torch.optim.Optimizer, batches: list[Batch]) -> Contender:
    def step(index: int) -> None:
        ids, offsets, grad = batches[index]
        table(ids, offsets).backward(grad)
        optimizer.step()
        optimizer.zero_grad()

    return step


def ftrl_model(workload: Workload, device: Any, fused: bool = True) -> tuple[Any, tsg.optim.FTRL]:
    table = make_table(workload, str(device), fused)
    return table, make_ftrl(table)


def ftrl_step(workload: Workload, batches: list[Batch], fused: bool = True) -> Contender:
    return training_step(*ftrl_model(workload, batches[0].ids.device, fused), batches)


def lookup(table: Any, batches: list[Batch]) -> Contender:
    def run(index: int) -> object:
        with torch.no_grad():
            return table(*batches[index][:2])

    return run


@functools.cache
def _floor_function() -> Any:
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("floor.cpp"), Path(folder, "floor.so")
        subprocess.run(
            ["c++", "-O3", "-fopenmp", "-shared", "-fPIC", source, "-o", library], check=True
        )
        function = ctypes.CDLL(str(library)).memory_floor
    function.argtypes = [ctypes.c_int64] * 13
    return function


def memory_floor(
    table: Any, optimizer: tsg.optim.FTRL, batches: list[Batch], with_output: bool = False
) -> Contender:
    """Returns a contender that does only the unavoidable reads and writes of a step (floor.cpp).

    It runs on the real table and optimizer state, so that it has the same pages and layout. Their
    values do not change.
    """
    weight, state = table.weight, optimizer.state[table.weight]["accumulator"]
    distinct = [batch.ids.unique() for batch in batches]
    floor, out = _floor_function(), torch.zeros_like(batches[0].grad)
    return lambda index: floor(
        *(weight.data_ptr(), weight[0].nbytes),
        *(state.data_ptr(), state.stride(0) * state.element_size()),
        *(batches[index].ids.data_ptr(), batches[index].ids.numel()),
        *(distinct[index].data_ptr(), distinct[index].numel()),
        *(out.data_ptr(), batches[index].grad.data_ptr(), out.nbytes if with_output else 0),
        *(torch.get_num_threads(), 0),
    )


def unavoidable_bytes(workload: Workload, batch: Batch) -> int:
    """Returns the least memory traffic that an FTRL step needs.

    Each distinct row is read for the lookup, then read and written with its two optimizer slots.
    """
    row, slots = workload.width * workload.dtype.itemsize, workload.width * 8
    return len(batch.ids.unique()) * (3 * row + 2 * slots) + 2 * (
        batch.ids.nbytes + batch.grad.nbytes
    )


def bandwidth(device: Any) -> float:
    """Returns a GPU's peak memory bandwidth, in bytes per second.

    Memory makes two transfers per clock. torch gives the clock in kHz and the bus width in bits.
    """
    card = torch.cuda.get_device_properties(device)
    return 2 * card.memory_clock_rate * 1000 * card.memory_bus_width / 8
