"""Measures how the fused step's time and memory grow with threads, ids and rows."""

import multiprocessing
from collections.abc import Callable
from dataclasses import replace

import ours
import resident
import torch
from timing import Contender, Row, Settings, race
from workloads import LARGE, Workload


def _with_threads(step: Contender, threads: int) -> Contender:
    def run(index: int) -> None:
        torch.set_num_threads(threads)
        step(index)

    return run


def scaling(settings: Settings) -> list[Row]:
    """The fused FTRL step's time, as a multiple of the workload's own."""
    rows: list[Row] = []
    for workload in settings.workloads(*LARGE):
        table, optimizer = ours.ftrl_model(workload, settings.device)
        variants = {
            "base": workload,
            "10 x ids": workload.scaled(bags=10),
            "uniform ids": replace(workload, ids="uniform"),
            "one id": replace(workload, ids="same"),
        }
        steps = {
            n: ours.training_step(table, optimizer, v.batches(settings.device))
            for n, v in variants.items()
        }
        contenders = {name: _with_threads(step, settings.threads) for name, step in steps.items()}
        if settings.device == "cpu":
            contenders = {"1 thread": _with_threads(steps["base"], 1), **contenders}
        times = race(contenders, settings.device)
        del table, optimizer, steps, contenders
        base = times.pop("base")
        rows.append(
            {"workload": workload.name, **{name: time / base for name, time in times.items()}}
        )
        rows[-1] |= _ten_times_the_rows(workload, settings.device)
    return rows


def _ten_times_the_rows(workload: Workload, device: str) -> Row:
    """Returns the slowdown when the same batches are spread over a table ten times as large."""
    batches = workload.batches(device)
    spread = [batch._replace(ids=batch.ids * 10 + batch.ids % 10) for batch in batches]
    makers: dict[str, Callable[..., Contender]] = {"10 x rows": ours.training_step}
    if device == "cpu":
        makers["10 x rows, the floor's"] = ours.memory_floor
    base, larger = (ours.ftrl_model(each, device) for each in (workload, workload.scaled(rows=10)))
    row: Row = {}
    for name, make in makers.items():
        times = race({"base": make(*base, batches), "larger": make(*larger, spread)}, device)
        row[name] = times["larger"] / times["base"]
    return row


def _bytes_an_id(workload: Workload, threads: int) -> float:
    torch.set_num_threads(threads)
    resident.release_freed_memory_at_once()
    batches = workload.batches()
    table, optimizer = ours.ftrl_model(workload, "cpu")
    ours.training_step(table, optimizer, batches)(0)
    ids, offsets, grad = batches[1]

    def step() -> None:
        out = table(ids, offsets)
        out.backward(grad)
        optimizer.step()

    before = resident.resident()
    return (resident.peak_during(step) - before - grad.nbytes) / len(ids)


def memory(settings: Settings) -> list[Row]:
    """A fused step's peak resident bytes an id, beyond table, state, output and its gradient."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return [
            {
                "workload": workload.name,
                "bytes an id": pool.apply(_bytes_an_id, (workload, settings.threads)),
                "with 10 x ids": pool.apply(
                    _bytes_an_id, (workload.scaled(bags=10), settings.threads)
                ),
            }
            for workload in settings.workloads(*LARGE)
        ]
