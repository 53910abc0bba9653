"""Benchmarks the other optimizers, FTRL's guards, and a table that a step looks up twice."""

import statistics
import time

import ours
import peers
import torch
from timing import SHORTEST_RACE, Contender, Row, Settings, race
from workloads import BATCHES, LARGE, SMALL, Batch, Workload

import torch_sparsegrad as tsg

RULES = ("SGD", "SparseAdam", "RowwiseAdagrad", "FTRL with l21")


def _our_step(rule: str, workload: Workload, batches: list[Batch]) -> Contender:
    table = ours.make_table(workload, str(batches[0].ids.device))
    optimizer: torch.optim.Optimizer
    if rule == "FTRL with l21":
        optimizer = ours.make_ftrl(table)
        optimizer.param_groups[0]["l21"] = ours.L21
    else:
        optimizer = getattr(tsg.optim, rule)(table.parameters(), ours.LR)
    return ours.training_step(table, optimizer, batches)


def rules(settings: Settings) -> list[Row]:
    """The fused step under each rule, in ms, beside PyTorch's sparse table under the same."""
    rows: list[Row] = []
    for workload in settings.workloads(*LARGE):
        batches = workload.batches(settings.device)
        for rule in RULES:
            contenders = {
                "ours": _our_step(rule, workload, batches),
                "PyTorch": peers.torch_step(rule, workload, batches),
            }
            times = race(contenders, settings.device)
            del contenders
            speed_up = times["PyTorch"] / times["ours"]
            rows.append({"workload": workload.name, "rule": rule, "speed-up": speed_up, **times})
    return rows


def _cost_of_guards(workload: Workload, batches: list[Batch], l21: float) -> tuple[float, float]:
    """Returns the ms of a step with warm_start=False, and the default's time relative to that.

    The two settings alternate step by step on one table, because they differ by less than the noise
    between `race`'s turns.
    """
    table, optimizer = ours.ftrl_model(workload, batches[0].ids.device)
    torch.nn.init.zeros_(table.weight)
    (group := optimizer.param_groups[0])["l21"] = l21
    step = ours.training_step(table, optimizer, batches)
    times: list[tuple[float, float]] = []
    wait = torch.cuda.synchronize if table.weight.is_cuda else lambda: None
    end = time.perf_counter() + 2 * SHORTEST_RACE
    while len(times) < 8 * BATCHES or time.perf_counter() < end:
        order = (False, None) if len(times) // BATCHES % 2 else (None, False)
        pair = {}
        for turn, warm_start in enumerate(order):
            group["warm_start"], start = warm_start, time.perf_counter()
            step((len(times) + turn * BATCHES // 2) % BATCHES)
            wait()
            pair[warm_start] = time.perf_counter() - start
        times.append((1000 * pair[False], pair[None] / pair[False]))
    plain, ratios = zip(*times[2 * BATCHES :], strict=True)
    return statistics.median(plain), statistics.median(ratios)


def guards(settings: Settings) -> list[Row]:
    """FTRL's step from zeros with warm_start=False, in ms, and the default's time over that."""
    rows: list[Row] = []
    for workload in settings.workloads(*LARGE, SMALL):
        batches = workload.batches(settings.device)
        row: Row = {"workload": workload.name}
        for name, l21 in (("no l21", 0.0), ("l21", ours.L21)):
            row[name], row[f"{name}, default"] = _cost_of_guards(workload, batches, l21)
        rows.append(row)
    return rows


def _halves(batch: Batch) -> list[Batch]:
    middle = len(batch.grad) // 2
    cut = int(batch.offsets[middle])
    halves = [
        (batch.ids[:cut], batch.offsets[: middle + 1], batch.grad[:middle]),
        (batch.ids[cut:], batch.offsets[middle:] - cut, batch.grad[middle:]),
    ]
    return [Batch(*(tensor.clone() for tensor in half)) for half in halves]


def _two_lookups(
    table: torch.nn.Module, optimizer: torch.optim.Optimizer, batches: list[Batch]
) -> Contender:
    halves = list(map(_halves, batches))

    def step(index: int) -> None:
        outputs = [table(ids, offsets) for ids, offsets, _ in halves[index]]
        torch.autograd.backward(outputs, [half.grad for half in halves[index]])
        optimizer.step()
        optimizer.zero_grad()

    return step


def twice(settings: Settings) -> list[Row]:
    """The fused FTRL step in ms, with each half of the batch in a lookup of its own, or not."""
    rows: list[Row] = []
    for workload in settings.workloads(*LARGE):
        batches = workload.batches(settings.device)
        model = ours.ftrl_model(workload, settings.device)
        contenders = {
            "one lookup": ours.training_step(*model, batches),
            "two": _two_lookups(*model, batches),
        }
        times = race(contenders, settings.device)
        rows.append(
            {"workload": workload.name, **times, "ratio": times["two"] / times["one lookup"]}
        )
    return rows
