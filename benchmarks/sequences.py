"""Benchmarks ragged masking, padding, running sums and reversing against stock PyTorch."""

from collections.abc import Callable

import torch
from ragged_ops import ROWS, long_tailed
from timing import Contender, Row, Settings, race
from torch import Tensor

import torch_sparsegrad as tsg

LENGTH = 32  # the length of a padded row
Form = Callable[[Tensor], Tensor]


def _ours(lengths: Tensor, mask: Tensor) -> dict[str, Form]:
    rows = tsg.RaggedTensor.from_row_lengths(mask, lengths)
    return {
        "mask": lambda v: rows.with_flat_values(v)[rows].flat_values,
        "pad": lambda v: rows.with_flat_values(v).to_padded(0, LENGTH),
        "pad left, cut": lambda v: rows.with_flat_values(v).to_padded(0, LENGTH, "left", True),
        "cumsum": lambda v: rows.with_flat_values(v).cumsum(1).flat_values,
        "flip": lambda v: rows.with_flat_values(v).flip(1).flat_values,
    }


def _padding(splits: Tensor, rowids: Tensor, left: bool) -> dict[str, Form]:
    total, count = len(rowids), (len(splits) - 1) * LENGTH
    firsts = splits[1:] - LENGTH if left else splits[:-1]
    column = torch.arange(total, device=splits.device) - firsts[rowids]
    (kept,) = ((column >= 0) & (column < LENGTH)).nonzero(as_tuple=True)
    slots = (rowids * LENGTH + column)[kept]
    sources = splits.new_full((count,), total).index_copy_(0, slots, kept)

    def gather(values: Tensor) -> Tensor:
        longer = torch.cat([values, values.new_zeros(1, *values.shape[1:])])
        return longer.index_select(0, sources).unflatten(0, (-1, LENGTH))

    def scatter(values: Tensor) -> Tensor:
        values = values if len(kept) == total else values.index_select(0, kept)
        padded = values.new_zeros(count, *values.shape[1:]).index_copy_(0, slots, values)
        return padded.unflatten(0, (-1, LENGTH))

    def nested(values: Tensor) -> Tensor:
        jagged = torch.nested.nested_tensor_from_jagged(values, splits, max_seqlen=LENGTH)
        return jagged.to_padded_tensor(0.0, (len(splits) - 1, LENGTH, *values.shape[1:]))

    can_nest = len(kept) == total and not left  # nested tensors have no gradient for truncated rows
    return {"gather": gather, "scatter": scatter} | ({"nested": nested} if can_nest else {})


def _stock(lengths: Tensor, mask: Tensor) -> dict[str, dict[str, Form]]:
    """Returns the ways to compute each op in stock PyTorch.

    Whatever depends only on the lengths is precomputed, and is not timed.
    """
    splits = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
    rowids = torch.repeat_interleave(lengths)
    firsts = splits[rowids]
    mirror = firsts + splits[rowids + 1] - 1 - torch.arange(len(mask), device=mask.device)

    def masking(select: Form) -> Form:
        def run(values: Tensor) -> Tensor:
            # A masked ragged tensor also needs new row splits, so their cost is included.
            torch.nn.functional.pad(mask.cumsum(0), (1, 0)).index_select(0, splits)
            return select(values)

        return run

    def cumsum(values: Tensor, by_column: bool = False) -> Tensor:
        """Takes one cumsum over all rows, and subtracts its value at the start of each row.

        In float32 this loses precision.
        """
        sums = values.t().contiguous().cumsum(-1).t() if by_column else values.cumsum(0)
        return sums - (sums - values).index_select(0, firsts)

    return {
        "mask": {
            "index": masking(lambda v: v[mask]),
            "index_select": masking(lambda v: v.index_select(0, mask.nonzero()[:, 0])),
        },
        "pad": _padding(splits, rowids, left=False),
        "pad left, cut": _padding(splits, rowids, left=True),
        "cumsum": {"by row": cumsum, "by column": lambda v: cumsum(v, by_column=True)},
        "flip": {
            "index_select": lambda v: v.index_select(0, mirror),
            "index_copy": lambda v: torch.empty_like(v).index_copy_(0, mirror, v),
        },
    }


def _inputs(name: str, rows: int, row_shape: tuple[int, ...], device: str) -> tuple[Tensor, ...]:
    lengths = long_tailed(rows, device)
    lengths = lengths.clamp(max=LENGTH) if name == "pad" else lengths
    values = torch.randn(int(lengths.sum()), *row_shape, device=device, requires_grad=True)
    return values, lengths, torch.rand(len(values), device=device) < 0.5


def _both_ways(form: Form, values: Tensor) -> Contender:
    grad = torch.randn_like(form(values))
    return lambda _: torch.autograd.grad(form(values), values, grad)


def sequences(settings: Settings) -> list[Row]:
    """Forward and backward on 100,000 long-tailed rows, in ms, and on ten times as many."""
    rows: list[Row] = []
    for name in ("mask", "pad", "pad left, cut", "cumsum", "flip"):
        for row_shape in ((), (16,)):
            values, *layout = _inputs(name, ROWS, row_shape, settings.device)
            forms = {"ours": _ours(*layout)[name], **_stock(*layout)[name]}
            for form in forms.values():
                torch.testing.assert_close(form(values), forms["ours"](values), atol=1e-2, rtol=0)
            contenders = {kind: _both_ways(form, values) for kind, form in forms.items()}
            values, *layout = _inputs(name, 10 * ROWS, row_shape, settings.device)
            contenders["larger"] = _both_ways(_ours(*layout)[name], values)
            times = race(contenders, settings.device, rounds=1)
            del contenders
            own, tenfold = times.pop("ours"), times.pop("larger")
            best = min(times, key=times.__getitem__)
            row: Row = {"op": name, "width": str(max(row_shape, default=1)), "ours": own}
            row |= {"best of PyTorch": times[best], "which is": best, "speed-up": times[best] / own}
            rows.append(row | {"ten times the rows": tenfold / own})
    return rows
