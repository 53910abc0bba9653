"""Benchmarks ragged reductions, coalescing and variant encoding against stock PyTorch."""

import time
from collections.abc import Callable
from functools import partial

import torch
from timing import Contender, Row, Settings, race
from torch import Tensor
from workloads import POOLED

import torch_sparsegrad as tsg

ROWS = 100_000
_LARGEST_PADDED = 1 << 27  # elements


def long_tailed(rows: int, device: str) -> Tensor:
    """Returns log-normal row lengths, with median 4, mean 9 and a maximum near 1,000."""
    return (
        (torch.randn(rows, generator=torch.Generator().manual_seed(0)) * 1.25 + 1.5)
        .exp()
        .long()
        .to(device)
    )


def _stock_forms(
    name: str, lengths: Tensor, shape: tuple[int, ...]
) -> dict[str, Callable[[Tensor], Tensor]]:
    """Returns the ways to compute this op in stock PyTorch, by name.

    Whatever depends only on the lengths is precomputed, and is not timed.
    """
    rowids, trailing = torch.repeat_interleave(lengths), [1] * (len(shape) - 1)
    counts = lengths.clamp(min=1).view(-1, *trailing)
    rows_shape, longest = (len(lengths), *shape[1:]), int(lengths.max())
    slots = torch.arange(len(rowids), device=lengths.device)
    slots += rowids * longest - (lengths.cumsum(0) - lengths)[rowids]

    def softmax(values: Tensor, maxima: Tensor, add: Callable[[Tensor], Tensor]) -> Tensor:
        powers = (values - maxima.index_select(0, rowids)).exp()
        return powers / add(powers).index_select(0, rowids)

    def index_add(values: Tensor) -> Tensor:
        def add(each: Tensor) -> Tensor:
            return each.new_zeros(rows_shape).index_add_(0, rowids, each)

        if name == "softmax":
            index = rowids.view(-1, *trailing).expand(shape)
            maxima = values.new_full(rows_shape, -torch.inf).scatter_reduce_(
                0, index, values.detach(), "amax"
            )
            return softmax(values, maxima, add)
        return add(values) if name == "sum" else add(values) / counts

    def segment_reduce(values: Tensor) -> Tensor:
        reduce = partial(torch.segment_reduce, lengths=lengths, unsafe=True)
        if name == "softmax":
            return softmax(values, reduce(values.detach(), "max"), lambda each: reduce(each, "sum"))
        return reduce(values, name, initial=0)

    def padding(values: Tensor) -> Tensor:
        padded = values.new_full(
            (len(lengths) * longest, *shape[1:]), -1e30 if name == "softmax" else 0
        )
        padded = padded.index_copy_(0, slots, values).unflatten(0, (len(lengths), longest))
        if name == "softmax":
            return padded.softmax(1).flatten(0, 1).index_select(0, slots)
        return padded.sum(1) if name == "sum" else padded.sum(1) / counts

    forms = {"index_add": index_add, "segment_reduce": segment_reduce}
    fits = torch.Size(rows_shape).numel() * longest <= _LARGEST_PADDED
    return {**forms, "padding": padding} if fits else dict(forms)


def _ours(name: str, splits: Tensor, values: Tensor) -> Tensor:
    result = getattr(tsg.RaggedTensor.from_row_splits(values, splits), name)(1)
    return result.flat_values if name == "softmax" else result


def _forward_and_backward(
    form: Callable[[Tensor], Tensor], values: Tensor, grad: Tensor
) -> Contender:
    return lambda _: torch.autograd.grad(form(values), values, grad)


def _coalesce(width: int, device: str) -> Row:
    ids, shape = POOLED.batches(device)[0].ids, (POOLED.rows, width)
    slices = tsg.IndexedSlices(ids, torch.randn(len(ids), width, device=device), list(shape))
    coo = slices.to_sparse()
    times = race({"ours": lambda _: slices.coalesce(), "torch": lambda _: coo.coalesce()}, device)
    speed_up = times["torch"] / times["ours"]
    return {
        "op": "coalesce",
        "width": str(width),
        "ours": times["ours"],
        "best of PyTorch": times["torch"],
        "speed-up": speed_up,
    }


def ragged(settings: Settings) -> list[Row]:
    """Forward and backward on 100,000 long-tailed rows, and coalescing pooled's ids, in ms."""
    lengths, device = long_tailed(ROWS, settings.device), settings.device
    splits = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
    rows: list[Row] = []
    for name in ("sum", "mean", "softmax"):
        for row_shape in ((), (16,)):
            values = torch.randn(int(splits[-1]), *row_shape, device=device, requires_grad=True)
            forms: dict[str, Callable[[Tensor], Tensor]] = {
                "ours": partial(_ours, name, splits),
                **_stock_forms(name, lengths, values.shape),
            }
            want = forms["ours"](values)
            grad = torch.randn_like(want)
            once = {}
            for form_name, form in forms.items():
                start = time.perf_counter()
                torch.testing.assert_close(form(values), want, atol=1e-3, rtol=1e-3)
                once[form_name] = time.perf_counter() - start
            # Skip the padded form if its forward pass alone is this slow. It cannot win, and would
            # only prolong the benchmark.
            limit = 5 * min(once["index_add"], once["segment_reduce"])
            kept = {
                n: _forward_and_backward(f, values, grad)
                for n, f in forms.items()
                if n != "padding" or once[n] < limit
            }
            times = race(kept, device)
            own, best = times.pop("ours"), min(times, key=times.__getitem__)
            row: Row = {"op": name, "width": str(max(row_shape, default=1)), "ours": own}
            rows.append(
                row
                | {"best of PyTorch": times[best], "speed-up": times[best] / own, "which is": best}
            )
    return rows + [_coalesce(width, device) for width in (1, 16, 64)]


def _encode_and_backward(rows: int, device: str) -> Contender:
    lengths = long_tailed(rows, device)
    values = torch.randn(int(lengths.sum()), device=device, requires_grad=True)
    rt = tsg.RaggedTensor.from_row_lengths(values, lengths)

    def run(_: int) -> object:
        used = tsg.ragged_tensor_to_variant(rt)[::2]
        return torch.autograd.grad(torch.cat(used).sum(), values)

    return run


def variant(settings: Settings) -> list[Row]:
    """Encoding, and its gradient from every second row, in microseconds a row."""
    sizes = {f"{rows:,} rows": rows for rows in (1_000, 10_000, ROWS)}
    times = race(
        {n: _encode_and_backward(rows, settings.device) for n, rows in sizes.items()},
        settings.device,
        rounds=1,
    )
    return [{name: 1000 * times[name] / rows for name, rows in sizes.items()}]
