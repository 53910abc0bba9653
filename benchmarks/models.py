"""Benchmarks whole models: an EmbeddingStack against FBGEMM, and against one merged table."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import ours
import peers
import torch
from timing import Contender, Row, Settings, race
from workloads import Batch, Workload

import torch_sparsegrad as tsg

# The table sizes and bag sizes of MLPerf's DLRM-DCNv2.
ROWS = (
    *(40000000, 39060, 17295, 7424, 20265, 3, 7122, 1543, 63, 40000000, 3067956, 405282, 10),
    *(2209, 11938, 155, 4, 976, 14, 40000000, 40000000, 40000000, 590152, 12973, 108, 36),
)
IDS_A_BAG = (3, 2, 1, 2, 6, 1, 1, 1, 1, 7, 3, 8, 1, 6, 9, 5, 1, 1, 1, 12, 100, 27, 10, 3, 1, 1)
FBGEMM_RULES = {"FBGEMM row-wise": "EXACT_ROWWISE_ADAGRAD", "FBGEMM plain": "EXACT_ADAGRAD"}


@dataclass(frozen=True)
class Model:
    name: str
    rows: tuple[int, ...]
    ids_a_bag: tuple[int, ...]
    width: int
    batch: int

    def tables(self) -> list[Workload]:
        return [
            Workload(f"t{i}", rows, self.width, self.batch, size, False, "sum")
            for i, (rows, size) in enumerate(zip(self.rows, self.ids_a_bag, strict=True))
        ]

    def batches(self, device: str) -> tuple[list[Batch], list[Batch]]:
        """Returns two lists of batches, with the ids in FBGEMM's feature-major order.

        The first is for separate tables, and the second for one table that holds all their rows.
        """
        features = [table.batches(device, seed) for seed, table in enumerate(self.tables())]
        first_rows = torch.tensor((0, *self.rows)).cumsum(0).tolist()
        many, one = [], []
        for ids, offsets, grads in (
            zip(*each, strict=True) for each in zip(*features, strict=True)
        ):
            ends = torch.cat([offsets[0][:1], *map(torch.diff, offsets)]).cumsum(0)
            shifted = [own + first for own, first in zip(ids, first_rows, strict=False)]
            many.append(Batch(torch.cat(ids), ends, torch.cat(grads, 1)))
            one.append(Batch(torch.cat(shifted), ends, torch.cat(grads)))
        return many, one

    def stack(self, device: str) -> tsg.nn.EmbeddingStack:
        return tsg.nn.EmbeddingStack({t.name: ours.make_table(t, device) for t in self.tables()})

    def hash_stack(self, device: str) -> tsg.nn.EmbeddingStack:
        make = partial(tsg.nn.HashEmbeddingBag, init_std=1.0, mode="sum", fused=True, device=device)
        return tsg.nn.EmbeddingStack({t.name: make(t.rows, t.width) for t in self.tables()})


CRITEO = Model("criteo", tuple(min(rows, 2**20) for rows in ROWS), (1,) * 26, 16, 512)
FEATURES = Model("features", (2**14,) * 300, (1, 1, 3) * 100, 8, 512)
DLRM = Model("dlrm", tuple(min(rows, 2**17) for rows in ROWS), IDS_A_BAG, 128, 2048)


def chosen(settings: Settings) -> list[Model]:
    named = [m for m in (CRITEO, FEATURES, DLRM) if not settings.only or m.name in settings.only]
    return [replace(model, batch=model.batch * settings.batch_scale) for model in named]


def rowwise(model: torch.nn.Module) -> tuple[Any, torch.optim.Optimizer]:
    return model, tsg.optim.RowwiseAdagrad(model.parameters(), ours.LR)


def _keyed_step(stack: Any, optimizer: Any, batches: list[Batch], kind: Any) -> Contender:
    """Returns a step that builds its keyed input from lengths, as a data loader does.

    The input is new in each step, so it has no cached offsets.
    """
    keys, lengths = list(stack.features), [batch.offsets.diff().int() for batch in batches]

    def step(index: int) -> None:
        ids, _, grad = batches[index]
        stack(kind(keys, ids, lengths=lengths[index])).backward(grad)
        optimizer.step()
        optimizer.zero_grad()

    return step


def _collection_step(model: Model, batches: list[Batch]) -> Contender:
    """Returns a collection's step, which concatenates the outputs to match a stack's matrix."""
    tables = {t.name: ours.make_table(t, str(batches[0].ids.device)) for t in model.tables()}
    collection, optimizer = rowwise(tsg.nn.EmbeddingBagCollection(tables))
    sizes = [model.batch * size for size in model.ids_a_bag]
    inputs = [
        {name: ids.view(model.batch, -1) for name, ids in zip(tables, parts, strict=True)}
        for parts in (batch.ids.split(sizes) for batch in batches)
    ]

    def step(index: int) -> None:
        torch.cat(list(collection(inputs[index]).values()), 1).backward(batches[index].grad)
        optimizer.step()
        optimizer.zero_grad()

    return step


def _fbgemm_steps(tables: list[Workload], batches: list[Batch]) -> dict[str, Contender]:
    device = batches[0].ids.device
    built = {name: peers.fbgemm_tables(tables, rule, device) for name, rule in FBGEMM_RULES.items()}
    return {name: peers.fbgemm_step(each, batches) for name, each in built.items() if each}


def _speed_ups(times: dict[str, float], own: str) -> Row:
    return {f"over {name[7:]}": times[name] / times[own] for name in FBGEMM_RULES if name in times}


def models(settings: Settings) -> list[Row]:
    """A whole model's step with row-wise Adagrad, in ms, and the stack's speed-ups over FBGEMM."""
    rows: list[Row] = []
    for model in chosen(settings):
        batches, shifted = model.batches(settings.device)
        stack = rowwise(model.stack(settings.device))
        single = ours.make_table(replace(model.tables()[0], rows=sum(model.rows)), settings.device)
        contenders = {
            "stack": ours.training_step(*stack, batches),
            "one table": ours.training_step(*rowwise(single), shifted),
        }
        if settings.device == "cpu" and (torchrec := peers.optional("torchrec")):
            contenders["keyed"] = _keyed_step(*stack, batches, torchrec.KeyedJaggedTensor)
        times = race(contenders | _fbgemm_steps(model.tables(), batches), settings.device)
        del contenders, stack, single
        row: Row = {"model": model.name, **times, **_speed_ups(times, "stack")}
        row["stack / one table"] = times["stack"] / times["one table"]
        if "keyed" in times:
            row["keyed / stack"] = times["keyed"] / times["stack"]
        rows.append(row)
    return rows


def kinds(settings: Settings) -> list[Row]:
    """The same step in ms: a stack of hash tables that know their keys, and a collection."""
    rows: list[Row] = []
    for model in chosen(settings):
        batches = model.batches(settings.device)[0]
        keyed = [batch._replace(ids=tsg.features.fingerprint(batch.ids)) for batch in batches]
        contenders = {
            "stack": ours.training_step(*rowwise(model.stack(settings.device)), batches),
            "hash stack": ours.training_step(*rowwise(model.hash_stack(settings.device)), keyed),
            "collection": _collection_step(model, batches),
        }
        peer = "FBGEMM row-wise"
        if tables := peers.fbgemm_tables(model.tables(), FBGEMM_RULES[peer], batches[0].ids.device):
            contenders[peer] = peers.fbgemm_step(tables, batches)
        times = race(contenders, settings.device)
        del contenders, tables
        row: Row = {"model": model.name, **times}
        row["hash stack / stack"] = times["hash stack"] / times["stack"]
        if peer in times:
            row["collection's speed-up"] = times[peer] / times["collection"]
        rows.append(row)
    return rows


def more_tables(settings: Settings) -> list[Row]:
    """The same step in ms, with as many rows and ids in all, but ten times the tables."""
    rows: list[Row] = []
    for count, batch in ((30, 5120), (300, 640)):
        few = Model("", (2**14 * 300 // count,) * count, (1, 1, 3) * (count // 3), 8, batch)
        few = replace(few, batch=batch * settings.batch_scale)
        many = Model("", (few.rows[0] // 10,) * count * 10, few.ids_a_bag * 10, 8, few.batch // 10)
        contenders = {
            name: ours.training_step(
                *rowwise(model.stack(settings.device)), model.batches(settings.device)[0]
            )
            for name, model in (("few", few), ("many", many))
        }
        times = race(contenders, settings.device)
        ratio = times["many"] / times["few"]
        rows.append({"tables": f"{count} and {count * 10:,}", **times, "ratio": ratio})
    return rows


def adagrad(settings: Settings) -> list[Row]:
    """One table's step in ms, with each of the two Adagrads, beside FBGEMM's."""
    rows: list[Row] = []
    for workload in settings.workloads():
        batches = workload.batches(settings.device)
        table = ours.make_table(workload, settings.device)
        contenders = {
            "row-wise": ours.training_step(*rowwise(table), batches),
            "plain": ours.training_step(
                table, tsg.optim.Adagrad(table.parameters(), ours.LR), batches
            ),
        }
        padded = [b._replace(grad=peers.pad_for_fbgemm(b.grad)) for b in batches]
        times = race(contenders | _fbgemm_steps([workload], padded), settings.device)
        del contenders, table
        ratios = {
            f"{rule} speed-up": times[f"FBGEMM {rule}"] / times[rule]
            for rule in ("row-wise", "plain")
            if f"FBGEMM {rule}" in times
        }
        rows.append({"workload": workload.name, **times, **ratios})
    return rows
