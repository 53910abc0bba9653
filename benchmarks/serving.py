"""Benchmarks quantised lookups, live changes, and each export route's size and latency."""

import io
import itertools
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import models
import peers
import torch
from resident import resident
from timing import Contender, Row, Settings, race
from torch import Tensor
from workloads import BATCHES, Batch

import torch_sparsegrad as tsg
from torch_sparsegrad._base.digests import seal

WIDTH, FEATURES, REQUEST = 16, 26, 256
Changes = dict[str, Tensor]


def _lookup(module: Any, batches: list[Batch]) -> Contender:
    return lambda index: module(*batches[index][:2])


def _fbgemm_quantized(model: models.Model, bits: int) -> Any:
    fbgemm = peers.optional("fbgemm_gpu.split_table_batched_embeddings_ops_inference")
    if fbgemm is None:
        return None
    kind, place = fbgemm.SparseType[f"INT{bits}"], fbgemm.EmbeddingLocation.HOST
    tables = fbgemm.IntNBitTableBatchedEmbeddingBagsCodegen(
        [("", rows, model.width, kind, place) for rows in model.rows],
        device="cpu",
        pooling_mode=fbgemm.PoolingMode.SUM,
        output_dtype=fbgemm.SparseType.FP32,
    )
    tables.fill_random_weights()
    return tables


def quantized(settings: Settings) -> list[Row]:
    """A stack's lookup in ms, with int32 ids: as it trains, quantised, and FBGEMM's IntNBit."""
    rows: list[Row] = []
    for model in models.chosen(settings):
        batches = [Batch(b.ids.int(), b.offsets.int(), b.grad) for b in model.batches("cpu")[0]]
        modules = {"float32": (stack := model.stack("cpu"))}
        modules |= {name: tsg.nn.compact(stack, dtype=name) for name in ("float16", "int8", "int4")}
        modules |= {f"FBGEMM int{n}": own for n in (8, 4) if (own := _fbgemm_quantized(model, n))}
        with torch.no_grad():
            times = race({name: _lookup(each, batches) for name, each in modules.items()})
        row: Row = {
            "model": model.name,
            **times,
            "int8 / float32": times["int8"] / times["float32"],
        }
        if "FBGEMM int8" in times:
            row["int8 over FBGEMM"] = times["FBGEMM int8"] / times["int8"]
        rows.append(row)
    return rows


class _Ranker(torch.nn.Module):
    """Looks all features up in one hash table, and feeds the rows to a small network."""

    def __init__(self, keys: int) -> None:
        super().__init__()
        self.table = tsg.nn.HashEmbedding(2 * keys, WIDTH, init_std=0.1)
        layers = torch.nn.Linear(FEATURES * WIDTH, 64), torch.nn.ReLU(), torch.nn.Linear(64, 1)
        self.layers = torch.nn.Sequential(*layers)

    def forward(self, keys: Tensor) -> Tensor:
        return self.layers(self.table(keys).flatten(1))


def _changes_of(model: _Ranker, count: int) -> list[Changes]:
    """Returns `count` changes. Each writes 100 rows, 25 of them for new keys, and evicts 25 keys.

    A tracker would read the whole table for each change, so this one follows a small table of the
    4,000 keys that change. The digests are sums over rows, so the other keys' share is added
    afterwards.
    """
    keys, rows = model.table.items()
    chosen = torch.randperm(len(keys))[:4000]
    small = _Ranker(len(chosen))
    small.layers = model.layers
    small.table = table = tsg.nn.HashEmbedding.from_items(
        keys[chosen], rows[chosen], max_rows=2 * len(chosen), freeze=False, init_std=0.1
    )
    tracker = tsg.nn.ChangeTracker(small)
    others = tsg.nn.ChangeTracker(model).take()["digests"] - tracker.take()["digests"]
    series = []
    for number in range(count):
        picked = torch.randperm(len(chosen))[:100]
        table.weight.data[picked[:75]] += 0.01
        table.weight.data[picked[75:]] = 0
        table.evict(None, zero=True)
        table(tsg.features.fingerprint(-1 - 25 * number - torch.arange(25)))
        changes = tracker.take()
        del changes["header"]
        series.append(seal(changes | {"digests": changes["digests"] + others}, "header", 2))
    return series


def _milliseconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return 1000 * (time.perf_counter() - start)


def _filled_ranker(size: int) -> tuple[_Ranker, list[Tensor]]:
    model, keys = _Ranker(size), tsg.features.fingerprint(torch.arange(size))
    for some in keys.split(2**20):
        model.table(some)
    return model, [keys[torch.randint(size, (REQUEST, FEATURES))] for _ in range(BATCHES)]


def _servers(model: _Ranker, request: Tensor, folder: str) -> dict[str, tuple[Any, Any]]:
    """Returns, for each serving route, the model and the function that applies a change to it."""
    eager = tsg.nn.compact(model, dtype="int8")
    tsg.serving.save(eager, request, path := Path(folder, "model.tsg"))
    package = tsg.serving.load(path)
    return {
        "eager": (eager, partial(tsg.nn.apply_changes, eager)),
        "package": (package, package.apply),
    }


def changes(settings: Settings) -> list[Row]:
    """Median ms of 1,000 changes of 100 rows to int8 tables, and the memory that they add."""
    series: dict[tuple[str, int], tuple[Any, list[Changes]]] = {}
    with tempfile.TemporaryDirectory() as folder:
        for size in (250_000, 4_000_000):
            model, requests = _filled_ranker(size)
            servers, own = _servers(model, requests[0], folder), _changes_of(model, 1000)
            series |= {(route, size): (apply, own) for route, (_, apply) in servers.items()}
    rows: list[Row] = []
    for route in ("eager", "package"):
        small: list[float] = []
        large: list[float] = []
        memory = []
        for i in range(1000):  # alternate the two sizes, so that machine noise hits both
            for times, size in ((small, 250_000), (large, 4_000_000)):
                apply, own = series[route, size]
                times.append(_milliseconds(partial(apply, own[i])))
            memory += [resident()] if i in (0, 999) else []
        medians = statistics.median(small), statistics.median(large)
        row: Row = {"route": route, "250,000 keys": medians[0], "4,000,000 keys": medians[1]}
        row |= {"ratio": medians[1] / medians[0], "slowest": max(large)}
        row["last 100 / first 100"] = statistics.median(large[-100:]) / statistics.median(
            large[:100]
        )
        rows.append(row | {"MB added": (memory[-1] - memory[0]) / 1e6})
    return rows


def _request_times(model: Any, requests: list[Tensor], is_done: Callable[[], bool]) -> list[float]:
    cycle = itertools.takewhile(lambda _: not is_done(), itertools.cycle(requests))
    return [_milliseconds(partial(model, request)) for request in cycle]


def _apply_each(apply: Callable[[Changes], None], series: Iterator[Changes]) -> None:
    for each in series:
        apply(each)
        time.sleep(0.005)


def requests_during_changes(settings: Settings) -> list[Row]:
    """A request of 256 examples on one thread, in ms, while another applies a change every 5 ms."""
    torch.set_num_threads(1)
    model, requests = _filled_ranker(4_000_000)
    with tempfile.TemporaryDirectory() as folder:
        servers, series = _servers(model, requests[0], folder), _changes_of(model, 1000)
    rows: list[Row] = []
    for route, (served, apply) in servers.items():
        quiet, busy, remaining = [], [], iter(series)
        for _ in range(10):  # alternate with and without changes, so that machine noise hits both
            end = time.perf_counter() + 0.5
            quiet += _request_times(served, requests, lambda end=end: time.perf_counter() > end)  # type: ignore[misc]
            some = itertools.islice(remaining, len(series) // 10)
            (writer := threading.Thread(target=_apply_each, args=(apply, some))).start()
            busy += _request_times(served, requests, lambda own=writer: not own.is_alive())  # type: ignore[misc]
        tails = [statistics.quantiles(each, n=100)[-1] for each in (quiet, busy)]
        row: Row = {"route": route, "median": statistics.median(quiet), "99th percentile": tails[0]}
        rows.append(row | {"with changes": tails[1], "ratio": tails[1] / tails[0]})
    return rows


class _Dlrm(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stack = models.CRITEO.stack("cpu")
        layers = torch.nn.Linear(FEATURES * WIDTH, 64), torch.nn.ReLU(), torch.nn.Linear(64, 1)
        self.layers = torch.nn.Sequential(*layers)

    def forward(self, ids: Tensor) -> Tensor:
        return self.layers(self.stack(ids))


def _routes(model: Any, ids: Tensor, path: Path) -> Iterator[tuple[str, Any, int]]:
    """Yields each serving route's name, its model, and its file's size in bytes."""
    torch.save(model.state_dict(), file := io.BytesIO())
    yield "eager", model, file.tell()
    if hasattr(torch.jit, "script"):
        torch.jit.script(model).save(path)
        yield "TorchScript", torch.jit.load(path), path.stat().st_size
    tsg.serving.save(model, ids, path)
    yield "package", tsg.serving.load(path), path.stat().st_size
    if runtime := peers.optional("onnxruntime"):
        sizes, plain = [{0: torch.export.Dim.DYNAMIC}], tsg.serving.to_torch(model)
        torch.onnx.export(
            plain, (ids,), path, dynamic_shapes=sizes, external_data=False, verbose=False
        )
        (options := runtime.SessionOptions()).intra_op_num_threads = 1
        session = runtime.InferenceSession(path, options)
        yield "ONNX", lambda own: session.run(None, {"ids": own.numpy()}), path.stat().st_size


def _call(model: Any, inputs: list[Tensor], index: int) -> None:
    model(inputs[index])


def routes(settings: Settings) -> list[Row]:
    """criteo's stack under a small network, on one thread: its file's MB, and a request's ms."""
    torch.set_num_threads(1)
    model, batches = _Dlrm(), models.CRITEO.batches("cpu")[0]
    inputs = [batch.ids.view(FEATURES, -1).T[:REQUEST].contiguous() for batch in batches]
    rows: list[Row] = []
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        for dtype in (None, "int8"):
            served = tsg.nn.compact(model, dtype=dtype)
            forms = list(_routes(served, inputs[0], Path(folder, "model")))
            rows += [
                {"rows": dtype or "float32", "route": n, "MB": size / 1e6} for n, _, size in forms
            ]
            for count in (1, REQUEST):
                own = [each[:count] for each in inputs]
                times = race({name: partial(_call, form, own) for name, form, _ in forms})
                for row, taken in zip(rows[-len(forms) :], times.values(), strict=True):
                    row[f"batch of {count}"] = taken
    return rows
