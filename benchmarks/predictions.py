"""The formulas of docs/sharding.md: beside runs on 2, 3 and 4 ranks, and alone for 8 and 64."""

import os
from typing import NamedTuple

import models
import ours
import ranks
import resident
import torch
import torch.distributed as dist
from models import Model
from sharded_models import own_batches, sharded_step
from timing import Contender, Row, Settings
from workloads import BATCHES

import torch_sparsegrad as tsg

MEASURED, PREDICTED = (2, 3, 4), (8, 64)
HEADER, RIDING, FLOAT, KEY = 96, 2**20, 4, 4  # bytes
LARGE = 2**23  # of a message that shows the cost of a byte


class Costs(NamedTuple):
    """In ms."""

    alone: float  # the step in a world of one
    message: float
    byte: float


class Prediction(NamedTuple):
    sent: float  # bytes
    memory: float  # bytes
    collectives: int

    def time(self, world: int, costs: Costs) -> float:
        return costs.alone + self.collectives * (world - 1) * costs.message + self.sent * costs.byte


def predict(model: Model, world: int) -> Prediction:
    queries, keys, row = 0.0, 0.0, model.width * FLOAT
    for seed, table in enumerate(model.tables()):
        if row >= 128 and table.bag_size > 3 * world and table.rows >= 4 * world * table.bags:
            queries, keys = queries + world * table.bags, keys + table.bags * table.bag_size
        else:
            distinct = sum(len(each.ids.unique()) for each in table.batches("cpu", seed)) / BATCHES
            queries, keys = queries + distinct, keys + distinct
    others = (world - 1) / world
    ids, rows = others * KEY * (keys + queries * (row >= 128)), others * queries * row
    collectives = 3 + 2 * (ids > RIDING) + (rows + ids * (ids <= RIDING) > RIDING)
    output = model.batch * len(model.rows) * row
    memory = 2 * queries * row + output + 64 * model.batch * sum(model.ids_a_bag)
    return Prediction(2 * (ids + rows + HEADER * (world - 1)), memory, collectives)


def _costs(rank: int, world: int, model: Model) -> dict[str, float]:
    alone = [dist.new_group([each]) for each in range(world)][rank]
    stack = tsg.distributed.shard(model.stack("meta"), group=alone)
    step = ours.training_step(*models.rowwise(stack), own_batches(model, rank))

    def swap(size: int) -> Contender:
        sent, received = torch.zeros(2, world * size, dtype=torch.uint8)
        return lambda index: dist.all_to_all_single(received, sent)

    return ranks.race({"alone": step, "small": swap(HEADER), "large": swap(LARGE)}, 3)


def _time_and_traffic(rank: int, world: int, model: Model) -> dict[str, float]:
    step = sharded_step(model, own_batches(model, rank))
    sent, collectives = ranks.traffic(step)
    cores = min(world, len(os.sched_getaffinity(0)))  # ranks that share a core take turns
    return {
        "sent": sent,
        "collectives": collectives,
        "ms": ranks.race({"": step}, 3)[""] * cores / world,
    }


def _memory(rank: int, world: int, model: Model) -> dict[str, float]:
    resident.release_freed_memory_at_once()
    step = sharded_step(model, own_batches(model, rank))
    step(0)
    before = resident.resident()
    return {"memory": resident.peak_during(lambda: step(1)) - before}


def more_ranks(settings: Settings) -> list[Row]:
    """What the formulas give for a rank's step, and what was measured over that."""
    rows: list[Row] = []
    for model in models.chosen(settings):
        found = ranks.on_ranks(2, _costs, model)
        costs = Costs(found["alone"], found["small"], (found["large"] - found["small"]) / LARGE)
        print(
            f"{model.name}: {costs.alone:.3g} ms alone, {costs.message:.2g} ms a message, {costs.byte * 1e6:.2g} ms a MB"
        )
        for world in (*MEASURED, *PREDICTED):
            own = predict(model, world)
            row: Row = {
                "model": model.name,
                "ranks": str(world),
                "collectives": str(own.collectives),
            }
            row |= {
                "MB sent": own.sent / 1e6,
                "MB held": own.memory / 1e6,
                "ms": own.time(world, costs),
            }
            if world in MEASURED:
                found = ranks.on_ranks(world, _time_and_traffic, model)
                found |= ranks.on_ranks(world, _memory, model)
                row["measured: collectives"] = found["collectives"]
                row["/ MB sent"], row["/ MB held"] = (
                    found["sent"] / own.sent,
                    found["memory"] / own.memory,
                )
                row["/ ms"] = found["ms"] / own.time(world, costs)
            rows.append(row)
    return rows
