"""Benchmarks hash tables against plain tables, and times the change tracker."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import ours
import torch
from timing import Contender, Row, Settings, race
from torch import Tensor
from workloads import BATCHES, POOLED, WIDE, Batch, Workload, click_ids

import torch_sparsegrad as tsg

KEYS: dict[str, Callable[[Tensor], Tensor]] = {
    "random": tsg.features.fingerprint,
    "sequential": lambda ids: ids,
    "top bits": lambda ids: ids << 39,
}


def _hash_model(workload: Workload, device: str) -> tuple[Any, Any]:
    options = {"mode": workload.mode, "include_last_offset": True, "fused": True, "device": device}
    table = tsg.nn.HashEmbeddingBag(workload.rows, workload.width, init_std=0.01, **options)  # type: ignore[arg-type]
    return table, ours.make_ftrl(table)


def _keyed(batches: list[Batch], kind: str) -> list[Batch]:
    return [batch._replace(ids=KEYS[kind](batch.ids)) for batch in batches]


def _all_new_ms(workload: Workload, batches: list[Batch], device: str) -> float:
    """Returns the median ms of a step in which every key is new to the hash table.

    As in a daily loop, the table already holds as many other keys, and reuses rows freed by
    eviction.
    """
    table, optimizer = _hash_model(workload, device)
    step, times = ours.training_step(table, optimizer, batches), []
    older = [KEYS["random"](-1 - torch.arange(10**6, device=device))[:, None]]
    wait = torch.cuda.synchronize if device != "cpu" else lambda: None
    for index in range(2 * BATCHES):
        table(older[0][: len(batches[0].ids)])
        table.evict(optimizer, idle_lookups=1)
        wait()
        start = time.perf_counter()
        step(index % BATCHES)
        wait()
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times[1:])


def hash_table(settings: Settings) -> list[Row]:
    """The fused FTRL step in ms, on a hash table that is full of the plain table's ids as keys."""
    rows: list[Row] = []
    for workload in settings.workloads(WIDE, POOLED):
        batches = workload.batches(settings.device)
        contenders = {"plain": ours.ftrl_step(workload, batches)}
        for kind, keys_of in KEYS.items():
            table, optimizer = _hash_model(workload, settings.device)
            for ids in torch.arange(workload.rows, device=settings.device).split(2**20):
                table(keys_of(ids)[:, None])
            contenders[kind] = ours.training_step(table, optimizer, _keyed(batches, kind))
        times = race(contenders, settings.device)
        del contenders, table, optimizer
        new = _all_new_ms(workload, _keyed(batches, "random"), settings.device)
        ratios = {
            "random / plain": times["random"] / times["plain"],
            "new / known": new / times["random"],
        }
        rows.append({"workload": workload.name, **times, "all new": new, **ratios})
    return rows


def _tracking(table: tsg.nn.EmbeddingBag) -> dict[str, Contender]:
    weight, changes = table.weight.data, tsg.nn.ChangeTracker(table)
    return {
        "take": lambda _: (weight[:: len(weight) // 80].add_(1), changes.take()),
        "read": lambda _: weight.sum(),
    }


def tracker(settings: Settings) -> list[Row]:
    """`take` after 80 rows of width 16 have changed, beside the table's sum, in ms."""
    rows: list[Row] = []
    for size in (2**20, 2**23):
        table = tsg.nn.EmbeddingBag(size, 16, device=settings.device)
        times = race(_tracking(table), settings.device)
        rows.append({"rows": size, **times, "ratio": times["take"] / times["read"]})
    return rows


def _test_loss(table: Any, keys: Tensor, labels: Tensor, l21: float, evicts: bool) -> float:
    optimizer, cut = tsg.optim.FTRL(table.parameters(), lr=0.1, l2=1, l21=l21), len(keys) * 4 // 5
    loss = torch.nn.functional.binary_cross_entropy_with_logits
    for batch, clicked in zip(keys[:cut].split(256), labels[:cut].split(256), strict=True):
        loss(table(batch)[:, 0], clicked, reduction="sum").backward()
        optimizer.step()
        optimizer.zero_grad()
    if evicts:
        table.evict(optimizer, zero=True)
    return float(loss(table.eval()(keys[cut:])[:, 0].detach(), labels[cut:]))


def collisions(settings: Settings) -> list[Row]:
    """Logistic regression on --click-log: the test loss, and kB of rows, index and counters."""
    if settings.click_log is None:
        return [{"needs": "--click-log"}]
    keys, labels = click_ids(settings.click_log, 2**62)
    rows: list[Row] = []
    for bits in (10, 12, 14, 16, 18, 20):
        fixed = tsg.nn.EmbeddingBag.from_pretrained(
            torch.zeros(2**bits, 1), freeze=False, mode="sum"
        )
        loss = _test_loss(fixed, keys % 2**bits, labels, 1, evicts=False)
        rows.append(
            {
                "table": f"fixed, 2^{bits} rows",
                "kB": 12 * 2**bits / 1000,
                "test loss": f"{loss:.4f}",
            }
        )
    for min_count, evicts in ((1, False), (1, True), (3, False), (10, False), (10, True)):
        options = {"min_count": min_count, "counter_bytes": 2**18}
        table = tsg.nn.HashEmbeddingBag(2**20, 1, init_std=0, mode="sum", **options)  # type: ignore[arg-type]
        loss = _test_loss(table, keys, labels, 1, evicts)
        index = table._row_index
        size = 12 * table.num_keys + 16 * index.facts().num_slots + index.counters.nbytes
        name = f"hash, min_count={min_count}" + ", zeros evicted" * evicts
        rows.append(
            {"table": name, "kB": size / 1000, "test loss": f"{loss:.4f}", "keys": table.num_keys}
        )
    return rows
