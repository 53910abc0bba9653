"""Masking, padding, running sums and reversing of ragged rows, beside stock PyTorch."""

from collections.abc import Callable

import torch
from ragged_ops import ROWS, long_tailed
from timing import Contender, Row, Settings, race
from torch import Tensor

import torch_sparsegrad as tsg

LENGTH = 32  # of a padded row
Form = Callable[[Tensor], Tensor]


def _ours(lengths: Tensor, mask: Tensor) -> dict[str, Form]:
    rows = tsg.RaggedTensor.from_row_lengths(mask, lengths)
    return {
        "mask": lambda v: rows.with_flat_values(v)[rows].flat_values,
        "pad": lambda v: rows.with_flat_values(v).to_padded(0, LENGTH, truncate=True),
        "pad left": lambda v: rows.with_flat_values(v).to_padded(0, LENGTH, "left", True),
        "cumsum": lambda v: rows.with_flat_values(v).cumsum(1).flat_values,
        "flip": lambda v: rows.with_flat_values(v).flip(1).flat_values,
    }


def _stock(lengths: Tensor, mask: Tensor) -> dict[str, dict[str, Form]]:
    """Each starts from what ours does: the values, the splits and the mask."""
    splits = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
    total, device = len(mask), mask.device

    def rowids() -> Tensor:
        return torch.repeat_interleave(splits.diff(), output_size=total)

    def masking(select: Form) -> Form:
        def run(values: Tensor) -> Tensor:
            torch.nn.functional.pad(mask.cumsum(0), (1, 0)).index_select(0, splits)  # new splits
            return select(values)

        return run

    def sources(left: bool) -> tuple[Tensor, Tensor]:
        places = (splits[1:] - LENGTH if left else splits[:-1])[:, None] + torch.arange(
            LENGTH, device=device
        )
        return places, places >= splits[:-1, None] if left else places < splits[1:, None]

    def padding(left: bool) -> dict[str, Form]:
        def gather(values: Tensor) -> Tensor:
            places, filled = sources(left)
            longer = torch.cat([values, values.new_zeros(1, *values.shape[1:])])
            return longer.index_select(0, places.where(filled, total).view(-1)).unflatten(
                0, places.shape
            )

        def scatter(values: Tensor) -> Tensor:
            rows, count = rowids(), len(lengths) * LENGTH
            column = torch.arange(total, device=device) - (
                splits[1:] - LENGTH if left else splits
            ).index_select(0, rows)
            slots = torch.where((column >= 0) & (column < LENGTH), rows * LENGTH + column, count)
            padded = values.new_zeros(count + 1, *values.shape[1:]).index_copy_(0, slots, values)
            return padded[:count].unflatten(0, (-1, LENGTH))

        def nested(values: Tensor) -> Tensor:
            jagged = torch.nested.nested_tensor_from_jagged(values, splits, max_seqlen=LENGTH)
            return jagged.to_padded_tensor(0.0, (len(lengths), LENGTH, *values.shape[1:]))

        return {"gather": gather, "scatter": scatter} | ({} if left else {"nested": nested})

    def cumsum(values: Tensor, by_column: bool = False) -> Tensor:
        """One sum over all rows, less each row's start. In float32 it loses digits."""
        sums = values.t().contiguous().cumsum(-1).t() if by_column else values.cumsum(0)
        starts = (sums - values).index_select(0, splits[:-1].clamp(max=total - 1))
        return sums - starts.index_select(0, rowids())

    def mirror() -> Tensor:
        ends = (splits[:-1] + splits[1:] - 1).index_select(0, rowids())
        return ends.sub_(torch.arange(total, device=device))

    return {
        "mask": {
            "index": masking(lambda v: v[mask]),
            "index_select": masking(lambda v: v.index_select(0, mask.nonzero()[:, 0])),
        },
        "pad": padding(left=False),
        "pad left": padding(left=True),
        "cumsum": {"by row": cumsum, "by column": lambda v: cumsum(v, by_column=True)},
        "flip": {
            "index_select": lambda v: v.index_select(0, mirror()),
            "index_copy": lambda v: torch.empty_like(v).index_copy_(0, mirror(), v),
        },
    }


def _inputs(rows: int, row_shape: tuple[int, ...], device: str) -> tuple[Tensor, Tensor, Tensor]:
    lengths = long_tailed(rows, device)
    values = torch.randn(int(lengths.sum()), *row_shape, device=device, requires_grad=True)
    return values, lengths, torch.rand(len(values), device=device) < 0.5


def _both_ways(form: Form, values: Tensor) -> Contender:
    grad = torch.randn_like(form(values))
    return lambda _: torch.autograd.grad(form(values), values, grad)


def sequences(settings: Settings) -> list[Row]:
    """Forward and backward on 100,000 long-tailed rows, in ms, and on ten times as many."""
    rows: list[Row] = []
    for row_shape in ((), (16,)):
        values, *layout = _inputs(ROWS, row_shape, settings.device)
        more_values, *more_layout = _inputs(10 * ROWS, row_shape, settings.device)
        stock, larger = _stock(*layout), _ours(*more_layout)
        for name, form in _ours(*layout).items():
            for other in stock[name].values():
                torch.testing.assert_close(other(values), form(values), atol=1e-2, rtol=0)
            contenders = {
                n: _both_ways(f, values) for n, f in {"ours": form, **stock[name]}.items()
            }
            contenders["larger"] = _both_ways(larger[name], more_values)
            times = race(contenders, settings.device, rounds=1)
            del contenders
            own, tenfold = times.pop("ours"), times.pop("larger")
            best = min(times, key=times.__getitem__)
            row: Row = {"op": name, "width": str(max(row_shape, default=1)), "ours": own}
            row |= {"best of PyTorch": times[best], "which is": best, "speed-up": times[best] / own}
            rows.append(row | {"ten times the rows": tenfold / own})
    return rows
