"""Checks the cost formulas of docs/sharding.md on 2, 3 and 4 ranks, and predicts 8 and 64."""

import contextlib
import os
import time
from typing import NamedTuple

import models
import network
import ranks
import resident
import torch
import torch.distributed as dist
from models import Model
from sharded_models import own_batches, sharded_step
from timing import Contender, Row, Settings
from workloads import BATCHES

MEASURED, PREDICTED = (2, 3, 4), (8, 64)
# Sizes in bytes. HEADERS is the status headers that a step sends to each other rank, and RIDING is
# the largest payload that is appended to a header.
HEADERS, RIDING, FLOAT, KEY = 264, 2**20, 4, 4
DELAY = 0.001  # seconds, each way
LARGE = 2**23  # bytes in the message that measures the cost per byte


class Costs(NamedTuple):
    """Holds the formula's measured constants, in ms."""

    work: float  # the CPU time of a rank's main thread, in a step on 2 ranks
    message: float
    byte: float


class Prediction(NamedTuple):
    sent: float  # bytes
    memory: float  # bytes
    collectives: int

    def time(self, world: int, costs: Costs) -> float:
        return costs.work + self.collectives * (world - 1) * costs.message + self.sent * costs.byte


def predict(model: Model, world: int) -> Prediction:
    queries, keys, row = 0.0, 0.0, model.width * FLOAT
    for seed, table in enumerate(model.tables()):
        if row >= 128 and table.bag_size > 3 * world and table.rows >= 4 * world * table.bags:
            queries, keys = queries + world * table.bags, keys + table.bags * table.bag_size
        else:
            distinct = sum(len(each.ids.unique()) for each in table.batches("cpu", seed)) / BATCHES
            queries, keys = queries + distinct, keys + distinct
    others = (world - 1) / world
    ids, rows = others * KEY * keys, others * queries * row
    lengths = others * KEY * queries * (row >= 128)
    collectives = 3 + 2 * (ids > RIDING) + 2 * (lengths > RIDING) + (rows > RIDING)
    output = model.batch * len(model.rows) * row
    memory = 2 * queries * row + output + 64 * model.batch * sum(model.ids_a_bag)
    return Prediction(2 * (ids + lengths + rows) + HEADERS * (world - 1), memory, collectives)


def _swap(size: int) -> Contender:
    sent, received = torch.zeros(2, dist.get_world_size() * size, dtype=torch.uint8)
    return lambda index: dist.all_to_all_single(received, sent)


def _times(rank: int, world: int, step: Contender) -> dict[str, float]:
    found = ranks.race({"ms": step}, 3)
    # With more ranks than cores, the ranks take turns. Scale the time to one core per rank.
    found["ms"] *= min(world, len(os.sched_getaffinity(0))) / world
    if world == 2:
        found |= ranks.race({"work": step}, 1, time.thread_time)
        found |= ranks.race({"small": _swap(HEADERS), "large": _swap(LARGE)}, 1)
    return found


def _costs(found: dict[str, float]) -> Costs:
    return Costs(found["work"], found["small"], (found["large"] - found["small"]) / LARGE)


def _measure(rank: int, world: int, model: Model) -> dict[str, float]:
    step = sharded_step(model, own_batches(model, rank))
    sent, collectives = ranks.traffic(step)
    found = _times(rank, world, step)
    resident.release_freed_memory_at_once()
    step(0)
    before = resident.resident()
    memory = resident.peak_during(lambda: step(1)) - before
    return found | {"sent": sent, "collectives": collectives, "memory": memory}


def more_ranks(settings: Settings) -> list[Row]:
    """What the formulas give for a rank's step, and the measured figures over those."""
    rows: list[Row] = []
    for model in models.chosen(settings):
        measured = {world: ranks.on_ranks(world, _measure, model) for world in MEASURED}
        costs = _costs(measured[2])
        work, small = costs.work, costs.message
        print(
            f"{model.name}, in ms: work {work:.3g}, message {small:.2g}, MB {costs.byte * 1e6:.2g}"
        )
        for world in (*MEASURED, *PREDICTED):
            own = predict(model, world)
            ms = own.time(world, costs)
            row: Row = {"model": model.name, "ranks": str(world)}
            row["collectives"] = str(own.collectives)
            row |= {"MB sent": own.sent / 1e6, "MB held": own.memory / 1e6, "ms": ms}
            if found := measured.get(world):
                row["measured: collectives"] = found["collectives"] / own.collectives
                row |= {"sent": found["sent"] / own.sent, "held": found["memory"] / own.memory}
                row["time"] = found["ms"] / ms
            rows.append(row)
    return rows


def _time_a_step(rank: int, world: int, model: Model) -> dict[str, float]:
    return _times(rank, world, sharded_step(model, own_batches(model, rank)))


def distant_ranks(settings: Settings) -> list[Row]:
    """The formula's time in ms for 2 ranks on hosts a millisecond apart, and the measured time."""
    rows: list[Row] = []
    with contextlib.ExitStack() as stack:
        try:
            hosts = stack.enter_context(network.two_hosts(DELAY))
        except OSError as error:
            return [{"skipped": f"network namespaces need root and TUN devices ({error})"}]
        for model in models.chosen(settings):
            found = ranks.on_ranks(2, _time_a_step, model, hosts=hosts)
            costs = _costs(found)
            ms = predict(model, 2).time(2, costs)
            row: Row = {"model": model.name, "work": costs.work, "message": costs.message}
            row |= {"MB": costs.byte * 1e6, "predicted": ms, "measured": found["ms"]}
            rows.append(row | {"ratio": found["ms"] / ms})
    return rows
