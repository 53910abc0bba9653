"""The ops on one ragged dimension."""

from typing import Any

import torch
from torch import Tensor

from .._base.library import ops
from .registration import fake, gradient, no_gradient, unknown_size, without_results

without_results("_check_row_splits")


@fake("_common_row_splits", "ragged_softmax", "_ragged_softmax_grad")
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


@fake("ragged_to_padded")
def _(values: Tensor, row_splits: Tensor, length: int | None, *rest: object) -> Tensor:
    longest = unknown_size(on_meta=values.shape[0]) if length is None else length
    return values.new_empty(row_splits.shape[0] - 1, longest, *values.shape[1:])


@fake("ragged_from_padded")
def _(padded: Tensor, row_splits: Tensor, num_values: int | None) -> Tensor:
    rows = unknown_size(on_meta=0) if num_values is None else num_values
    return padded.new_empty(rows, *padded.shape[2:])


@fake("ragged_row_splits")
def _(value_rowids: Tensor, num_rows: int | None) -> Tensor:
    return value_rowids.new_empty(unknown_size(1, at_least=1) if num_rows is None else num_rows + 1)


@fake("ragged_take_rows")
def _(row_splits: Tensor, num_values: int, index: Tensor) -> tuple[Tensor, Tensor]:
    return row_splits.new_empty(index.shape[0] + 1), row_splits.new_empty(unknown_size(on_meta=0))


no_gradient("_ragged_max_grad", "_ragged_softmax_grad")


def _save_reduce(ctx: Any, output: Tensor, values: Tensor, splits: Tensor, reduction: str) -> None:
    ctx.reduction, ctx.num_values = reduction, values.shape[0]
    ctx.save_for_backward(values if reduction == "max" else None, splits)


@gradient("ragged_reduce", _save_reduce)
def _(ctx: Any, grad: Tensor) -> tuple[Tensor]:
    values, splits = ctx.saved_tensors
    if ctx.reduction == "max":
        return (ops._ragged_max_grad(grad, values, splits),)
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


def _save_padding(ctx: Any, output: Tensor, source: Tensor, splits: Tensor, *rest: object) -> None:
    ctx.source_shape = source.shape
    ctx.save_for_backward(splits)


@gradient("ragged_to_padded", _save_padding)
def _(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (splits,) = ctx.saved_tensors
    values_grad = ops.ragged_from_padded(grad, splits, ctx.source_shape[0])
    if not any(ctx.needs_input_grad[3:]):
        return (values_grad,)
    is_padding = torch.arange(grad.shape[1], device=grad.device) >= splits.diff()[:, None]
    return values_grad, None, None, grad[is_padding].sum()


@gradient("ragged_from_padded", _save_padding)
def _(ctx: Any, grad: Tensor) -> tuple[Tensor]:
    return (ops.ragged_to_padded(grad, *ctx.saved_tensors, ctx.source_shape[1]),)
