"""Fake kernels and gradients for splitting a ragged tensor into its rows, and joining them."""

from typing import Any

import torch
from torch import Tensor

from .._base.library import ops
from .._base.memory import safe_to_save
from .registration import differentiable_form, fake, gradient, unknown_size


@fake("ragged_tensor_to_variant")
def _(values: Tensor, splits: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    if not splits:
        return [values.new_empty(values.shape[1:]) for _ in range(values.shape[0])], []
    parts = range(splits[0].shape[0] - 1)
    return (
        [values.new_empty(unknown_size(on_meta=0), *values.shape[1:]) for _ in parts],
        [level.new_empty(unknown_size(1, at_least=1)) for _ in parts for level in splits[1:]],
    )


@fake("ragged_tensor_from_variant")
def _(parts: list[Tensor], splits: list[Tensor], stack: bool) -> tuple[Tensor, list[Tensor]]:
    first = parts[0]
    if stack:
        return first.new_empty(len(parts), *first.shape), []
    rank = len(splits) // len(parts)
    rows = [sum(each.shape[0] - 1 for each in splits[level::rank]) for level in range(rank)]
    dtype = splits[0].dtype if splits else torch.int64
    return (
        first.new_empty(sum(part.shape[0] for part in parts), *first.shape[1:]),
        [first.new_empty(count + 1, dtype=dtype) for count in (len(parts), *rows)],
    )


@fake("ragged_tensor_to_variant_gradient")
def _(grads: Any, row_splits: Tensor, shape: list[int], dtype: torch.dtype) -> Tensor:
    return row_splits.new_empty(shape, dtype=dtype)


def _value_offsets(splits: list[Tensor], values: Tensor) -> Tensor:
    """Returns the offsets of the outermost rows within the flat values."""
    if not splits:
        return torch.arange(values.shape[0] + 1, device=values.device)
    offsets = splits[0]
    for level in splits[1:]:
        offsets = ops.gather(level, offsets)
    return offsets


def _save_encoding(ctx: Any, output: Any, values: Tensor, splits: list[Tensor]) -> None:
    ctx.shape, ctx.dtype, ctx.rank = values.shape, values.dtype, len(splits)
    ctx.save_for_backward(_value_offsets(splits, values))
    ctx.set_materialize_grads(False)


@gradient("ragged_tensor_to_variant", _save_encoding)
def _(ctx: Any, grads: list[Tensor | None], unused: Any) -> tuple[Tensor, list[None]]:
    (offsets,) = ctx.saved_tensors
    joined = ops.ragged_tensor_to_variant_gradient(grads, offsets, ctx.shape, ctx.dtype)
    return joined, [None] * ctx.rank


class _JoinedGradients(torch.autograd.Function):
    """Differentiates ragged_tensor_to_variant_gradient, whose list of gradients may hold None.

    torch.library's autograd registration does not see the tensors in such a list.
    """

    @staticmethod
    def forward(ctx: Any, row_splits: Tensor, facts: tuple[Any, ...], *grads: Any) -> Tensor:
        ctx.save_for_backward(safe_to_save(row_splits))
        ctx.shapes = [None if grad is None else grad.shape for grad in grads]
        return ops.ragged_tensor_to_variant_gradient(list(grads), row_splits, *facts)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        parts, _ = ops.ragged_tensor_to_variant(grad, list(ctx.saved_tensors))
        pairs = zip(parts, ctx.shapes, strict=True)
        return None, None, *(None if shape is None else part.view(shape) for part, shape in pairs)


@differentiable_form("ragged_tensor_to_variant_gradient")
def _(grads: list[Tensor | None], row_splits: Tensor, *facts: Any) -> Tensor:
    return _JoinedGradients.apply(row_splits, facts, *grads)


def _save_decoding(ctx: Any, _: Any, parts: list[Tensor], splits: list, stack: bool) -> None:
    ctx.lengths = None if stack else [part.shape[0] for part in parts]
    ctx.num_splits = len(splits)


@gradient("ragged_tensor_from_variant", _save_decoding)
def _(ctx: Any, grad: Tensor, unused: Any) -> tuple[list[Tensor], list[None]]:
    grads = grad.unbind() if ctx.lengths is None else grad.split(ctx.lengths)
    return list(grads), [None] * ctx.num_splits
