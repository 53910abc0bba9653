"""The other rules, and a table that a step looks up twice."""

import ours
import peers
import torch
from timing import Contender, Row, Settings, race
from workloads import LARGE, Batch, Workload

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
