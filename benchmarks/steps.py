"""Benchmarks the training step and its parts against other libraries."""

import statistics
from dataclasses import replace
from typing import Any

import ours
import peers
import torch
from timing import Contender, Row, Settings, fastest, race
from workloads import LARGE, ONEHOT, Batch, Workload

import torch_sparsegrad as tsg


def ftrl(settings: Settings) -> list[Row]:
    """Lookup, backward and FTRL, in ms. The speed-ups are over the faster peer."""
    rows: list[Row] = []
    for workload in settings.workloads():
        batches = workload.batches(settings.device)
        model = ours.ftrl_model(workload, settings.device)
        contenders = {
            "fused": ours.training_step(*model, batches),
            "unfused": ours.ftrl_step(workload, batches, fused=False),
            "PyTorch": peers.torch_ftrl_step(workload, batches),
        }
        if settings.device == "cpu":
            if tf := peers.optional("tensorflow"):
                contenders["TensorFlow"] = peers.tensorflow_ftrl_step(tf, workload, batches)
            contenders["floor"] = ours.memory_floor(*model, batches)
            contenders["floor with output"] = ours.memory_floor(*model, batches, True)
        times = race(contenders, settings.device)
        del contenders, model
        peer = fastest(times, "PyTorch", "TensorFlow")
        row: Row = {"workload": workload.name, **times}
        row |= {f"{form} speed-up": peer / times[form] for form in ("fused", "unfused")}
        if "floor" in times:
            row["fused / floor"] = times["fused"] / times["floor"]
        else:
            moved = ours.unavoidable_bytes(workload, batches[0]) / times["fused"] * 1000
            row["share of bandwidth"] = moved / ours.bandwidth(settings.device)
        rows.append(row)
    large = [row for row in rows if row["workload"] in [workload.name for workload in LARGE]]
    if len(large) == len(LARGE):
        columns = ("fused speed-up", "unfused speed-up")
        means = {c: statistics.geometric_mean(float(row[c]) for row in large) for c in columns}
        rows.append({"workload": "geometric mean, large", **means})
    return rows


def lookup(settings: Settings) -> list[Row]:
    """The lookup alone, in ms. The speed-up is over the faster peer."""
    rows: list[Row] = []
    for workload in settings.workloads():
        batches = workload.batches(settings.device)
        tables = {
            "ours": ours.make_table(workload, settings.device),
            "PyTorch": peers.torch_table(workload, settings.device).requires_grad_(False),
            "FBGEMM": peers.fbgemm_tables([workload], device=settings.device),
        }
        times = race({n: ours.lookup(t, batches) for n, t in tables.items() if t}, settings.device)
        speed_up = fastest(times, "PyTorch", "FBGEMM") / times["ours"]
        rows.append({"workload": workload.name, **times, "speed-up": speed_up})
    return rows


def collection_step(
    workload: Workload, features: list[list[Batch]], optimizer_for: Any, separate: bool = False
) -> Contender:
    """Returns a step over many tables. Without an optimizer, it is only the forward pass.

    Autograd records the lookup in either case.
    """
    device = str(features[0][0].ids.device)
    tables = {f"t{i}": ours.make_table(workload, device) for i in range(len(features))}
    collection = tsg.nn.EmbeddingBagCollection(tables)
    optimizer = optimizer_for and optimizer_for(collection)
    inputs = [
        [dict(zip(tables, column, strict=True)) for column in zip(*each, strict=True)]
        for each in zip(*features, strict=True)
    ]
    grads = [torch.cat(list(grad.values()), 1) for _, _, grad in inputs]

    def step(index: int) -> None:
        ids, offsets, _ = inputs[index]
        if separate:
            outputs = {name: table(ids[name], offsets[name]) for name, table in tables.items()}
        else:
            outputs = collection(ids, offsets)
        if optimizer:
            torch.cat(list(outputs.values()), 1).backward(grads[index])
            optimizer.step()
            optimizer.zero_grad()

    return step


TABLES_26 = replace(ONEHOT, name="26 tables", rows=2**18, bags=4096)


def collection(settings: Settings) -> list[Row]:
    """26 fused tables at batch 256, in ms. The separate modules also share one optimizer."""
    workload = replace(TABLES_26, bags=256)
    features = [workload.batches(settings.device, seed) for seed in range(26)]
    rows: list[Row] = []
    for part, optimizer in (("lookup", None), ("FTRL step", ours.make_ftrl)):
        together, apart = (
            collection_step(workload, features, optimizer, each) for each in (False, True)
        )
        times = race({"collection": together, "separate modules": apart}, settings.device)
        rows.append(
            {"part": part, **times, "speed-up": times["separate modules"] / times["collection"]}
        )
    return rows


def _mean_grad_v2(workload: Workload, batches: list[Batch]) -> Contender:
    segments = [torch.repeat_interleave(batch.offsets.diff()).int() for batch in batches]
    return lambda i: tsg.sparse_segment_mean_grad_v2(
        batches[i].grad, batches[i].ids, segments[i], workload.rows
    )


def grad_v2(settings: Settings) -> list[Row]:
    """sparse_segment_mean_grad_v2 alone, in ms."""
    rows: list[Row] = []
    for workload in settings.workloads(*LARGE):
        batches = workload.batches(settings.device)
        contenders = {"ours": _mean_grad_v2(workload, batches)}
        if settings.device == "cpu" and (tf := peers.optional("tensorflow")):
            contenders["TensorFlow"] = peers.tensorflow_mean_grad_v2(tf, workload, batches)
        times = race(contenders, settings.device)
        rows.append({"workload": workload.name, **times})
        if "TensorFlow" in times:
            rows[-1]["speed-up"] = times["TensorFlow"] / times["ours"]
    return rows
