"""Fake kernels and gradients for the ops on one ragged dimension."""

from typing import Any

import torch
from torch import Tensor

from .._base.library import ops
from .registration import fake, gradient, no_gradient, only_checks, unknown_size

only_checks("_check_row_splits")


@fake(
    "_common_row_splits", "ragged_softmax", "_ragged_softmax_grad", "ragged_cumsum", "ragged_flip"
)
def _(like: Tensor, *rest: object) -> Tensor:
    return like.new_empty(like.shape)


@fake("_ragged_max_grad")
def _(grad: Tensor, values: Tensor, row_splits: Tensor) -> Tensor:
    return values.new_empty(values.shape)


@fake("ragged_reduce")
def _(values: Tensor, row_splits: Tensor, reduction: str) -> Tensor:
    return values.new_empty(row_splits.shape[0] - 1, *values.shape[1:])


@fake("ragged_expand")
def _(rows: Tensor, row_splits: Tensor, num_values: int, average: bool) -> Tensor:
    return rows.new_empty(num_values, *rows.shape[1:])


@fake("ragged_to_padded", "ragged_fit")
def _(values: Tensor, row_splits: Tensor, length: int | None, *rest: object) -> Tensor:
    longest = unknown_size(on_meta=values.shape[0]) if length is None else length
    return values.new_empty(row_splits.shape[0] - 1, longest, *values.shape[1:])


@fake("ragged_from_padded", "_ragged_unfit")
def _(padded: Tensor, row_splits: Tensor, num_values: int | None, *rest: object) -> Tensor:
    rows = unknown_size(on_meta=0) if num_values is None else num_values
    return padded.new_empty(rows, *padded.shape[2:])


@fake("ragged_row_splits")
def _(value_rowids: Tensor, num_rows: int | None) -> Tensor:
    return value_rowids.new_empty(unknown_size(1, at_least=1) if num_rows is None else num_rows + 1)


@fake("ragged_take_rows")
def _(row_splits: Tensor, num_values: int, index: Tensor) -> tuple[Tensor, Tensor]:
    return row_splits.new_empty(index.shape[0] + 1), row_splits.new_empty(unknown_size(on_meta=0))


@fake("ragged_index")
def _(row_splits: Tensor, num_values: int, index: int) -> Tensor:
    return row_splits.new_empty(row_splits.shape[0] - 1, dtype=torch.int64)


@fake("ragged_mask")
def _(values: Tensor, row_splits: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    kept = values.new_empty(unknown_size(on_meta=0), *values.shape[1:])
    return kept, row_splits.new_empty(row_splits.shape)


@fake("_ragged_unmask")
def _(values: Tensor, mask: Tensor) -> Tensor:
    return values.new_empty(mask.shape[0], *values.shape[1:])


no_gradient("_ragged_max_grad", "_ragged_softmax_grad")


def _save_reduce(ctx: Any, output: Tensor, values: Tensor, splits: Tensor, reduction: str) -> None:
    ctx.reduction, ctx.num_values = reduction, values.shape[0]
    ctx.save_for_backward(values if reduction in ("max", "min") else None, splits)


@gradient("ragged_reduce", _save_reduce)
def _(ctx: Any, grad: Tensor) -> tuple[Tensor]:
    values, splits = ctx.saved_tensors
    if values is not None:
        return (ops._ragged_max_grad(grad, values if ctx.reduction == "max" else -values, splits),)
    return (ops.ragged_expand(grad, splits, ctx.num_values, ctx.reduction == "mean"),)


def _save_expand(ctx: Any, out: Tensor, rows: Tensor, splits: Tensor, _: int, mean: bool) -> None:
    ctx.reduction = "mean" if mean else "sum"
    ctx.save_for_backward(splits)


@gradient("ragged_expand", _save_expand)
def _(ctx: Any, grad: Tensor) -> tuple[Tensor]:
    return (ops.ragged_reduce(grad, *ctx.saved_tensors, ctx.reduction),)


@gradient("ragged_softmax", lambda ctx, out, values, splits: ctx.save_for_backward(out, splits))
def _(ctx: Any, grad: Tensor) -> tuple[Tensor]:
    return (ops._ragged_softmax_grad(grad, *ctx.saved_tensors),)


def _save_cumsum(ctx: Any, output: Tensor, values: Tensor, splits: Tensor, reverse: bool) -> None:
    ctx.reverse = reverse
    ctx.save_for_backward(splits)


@gradient("ragged_cumsum", _save_cumsum)
def _(ctx: Any, grad: Tensor) -> tuple[Tensor]:
    return (ops.ragged_cumsum(grad, *ctx.saved_tensors, not ctx.reverse),)


@gradient("ragged_flip", lambda ctx, out, values, splits: ctx.save_for_backward(splits))
def _(ctx: Any, grad: Tensor) -> tuple[Tensor]:
    return (ops.ragged_flip(grad, *ctx.saved_tensors),)


def _save_padding(
    ctx: Any,
    output: Tensor,
    values: Tensor,
    splits: Tensor,
    length: int | None,
    padding_value: Tensor | None,
    at_start: bool = False,
    truncate: bool = False,
) -> None:
    ctx.num_values, ctx.at_start = values.shape[0], at_start
    ctx.save_for_backward(splits)


@gradient("ragged_fit", _save_padding)
@gradient("ragged_to_padded", _save_padding)
def _(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (splits,) = ctx.saved_tensors
    values_grad = ops._ragged_unfit(grad, splits, ctx.num_values, ctx.at_start)
    if not any(ctx.needs_input_grad[3:]):
        return (values_grad,)
    is_padding = torch.arange(grad.shape[1], device=grad.device) >= splits.diff()[:, None]
    return values_grad, None, None, grad[is_padding.flip(1) if ctx.at_start else is_padding].sum()


def _save_unpadding(
    ctx: Any, output: Tensor, padded: Tensor, splits: Tensor, _: int | None, at_start: bool = False
) -> None:
    ctx.length, ctx.at_start = padded.shape[1], at_start
    ctx.save_for_backward(splits)


@gradient("_ragged_unfit", _save_unpadding)
@gradient("ragged_from_padded", _save_unpadding)
def _(ctx: Any, grad: Tensor) -> tuple[Tensor]:
    return (ops.ragged_fit(grad, *ctx.saved_tensors, ctx.length, None, ctx.at_start, True),)


@gradient("ragged_mask", lambda ctx, out, values, splits, mask: ctx.save_for_backward(mask))
def _(ctx: Any, grad: Tensor, of_splits: object) -> tuple[Tensor]:
    return (ops._ragged_unmask(grad, *ctx.saved_tensors),)


@gradient("_ragged_unmask", lambda ctx, out, values, mask: ctx.save_for_backward(mask))
def _(ctx: Any, grad: Tensor) -> tuple[Tensor]:
    return (grad[ctx.saved_tensors[0]],)
