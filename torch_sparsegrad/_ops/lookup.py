"""The pooled lookup of one table."""

from typing import Any

import torch
from torch import Tensor

from .._library import ops
from .._memory import sum_dtype
from .._torch_internals import below_autograd, direct_apply, direct_call
from .deferred import DeferredGradient, Ledger
from .registration import differentiable_form, fake, no_gradient, outside_autograd, unknown_size
from .table_gradient import form_of, table_gradient
from .terms import MODES, NO_PADDING, Layout, Term

_embedding_bag = direct_call(ops.embedding_bag.default)
_and_copies = direct_call(ops._embedding_bag_and_copies.default)


def count_bags(ids: Tensor, offsets: Tensor | None, include_last_offset: bool) -> int:
    return ids.shape[0] if offsets is None else offsets.shape[0] - int(include_last_offset)


@fake("embedding_bag")
def lookup_shape(
    table: Tensor,
    ids: Tensor,
    offsets: Tensor | None = None,
    weights: Tensor | None = None,
    mode: str = "mean",
    include_last_offset: bool = False,
    *rest: Any,
) -> Tensor:
    return table.new_empty(count_bags(ids, offsets, include_last_offset), table.shape[1])


@fake("_embedding_bag_and_copies")
def _(
    table: Tensor, ids: Tensor, offsets: Tensor | None, mode: str, closed: bool, padding: Any
) -> Any:
    return (
        lookup_shape(table, ids, offsets, None, mode, closed),
        ids.new_empty(ids.shape, dtype=torch.int32 if table.shape[0] <= 1 << 31 else torch.int64),
        ids.new_empty(0 if offsets is None else offsets.shape, dtype=torch.int32),
    )


@fake("embedding_bag_grad")
def _(grad: Tensor, num_rows: int, ids: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    keep_precision = len(rest) == 6 and rest[5]
    rows = unknown_size(on_meta=0)
    values = grad.new_empty(
        rows, grad.shape[1], dtype=sum_dtype(grad.dtype) if keep_precision else None
    )
    return values, ids.new_empty(rows, dtype=torch.int64)


@fake("_embedding_bag_dense_grad")
def _(grad: Tensor, num_rows: int, *rest: Any) -> Tensor:
    return grad.new_empty(num_rows, grad.shape[1])


@fake("_embedding_bag_weights_grad")
def _(grad: Tensor, table: Tensor, ids: Tensor, *rest: Any) -> Tensor:
    return ids.new_empty(ids.shape, dtype=sum_dtype(table.dtype))


no_gradient("embedding_bag_grad", "_embedding_bag_dense_grad", "_embedding_bag_weights_grad")
outside_autograd("_embedding_bag_and_copies")


def layout_of(mode: str, include_last_offset: bool, padding_idx: int | None) -> Layout:
    padding = NO_PADDING if padding_idx is None else padding_idx
    return MODES.index(mode), int(include_last_offset), padding


def weights_gradient(term: Term, table: Tensor) -> Tensor:
    return ops._embedding_bag_weights_grad.default(term.grad, table, *term.bag_arguments())


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, table: Tensor, weights: Tensor | None, rest: Any) -> Tensor:
        ids, offsets, mode, closed, padding_idx, sparse, fused = rest
        with below_autograd():
            out = _embedding_bag(table, ids, offsets, weights, mode, closed, padding_idx)
        ctx.form = form_of(table, sparse, fused)
        ctx.layout = layout_of(mode, closed, padding_idx)
        # A table that is not saved may be updated before this backward runs.
        weighted = weights is not None and weights.requires_grad
        ctx.save_for_backward(ids, offsets, weights, table if weighted else None)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        ids, offsets, weights, table = ctx.saved_tensors
        term = Term(grad, ids, offsets, weights, ctx.layout)
        return (
            table_gradient(ctx.form, [term]) if ctx.needs_input_grad[0] else None,
            None if table is None else weights_gradient(term, table),
            None,
        )


class _FusedLookup(torch.autograd.Function):
    """`_Lookup` for a fused leaf and no weights, in few steps: Python bounds a small batch."""

    @staticmethod
    def forward(ctx: Any, table: Tensor, bags: Any) -> Tensor:
        _, offsets, mode, closed, padding_idx = bags
        out, own_ids, own_offsets = _and_copies(table, *bags)
        ctx.save_for_backward(own_ids, None if offsets is None else own_offsets)
        ctx.facts = table.shape, layout_of(mode, closed, padding_idx)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        ids, offsets = ctx.saved_tensors
        shape, layout = ctx.facts
        ledger = Ledger([Term(grad, ids, offsets, None, layout)])
        return DeferredGradient.of(ledger, shape, grad.dtype, grad.device), None


_apply_lookup = direct_apply(_Lookup)
_apply_fused_lookup = direct_apply(_FusedLookup)


@differentiable_form("embedding_bag")
def embedding_bag(
    table: Tensor,
    ids: Tensor,
    offsets: Tensor | None = None,
    weights: Tensor | None = None,
    mode: str = "mean",
    include_last_offset: bool = False,
    padding_idx: int | None = None,
    sparse: bool = False,
    fused: bool = False,
) -> Tensor:
    """The op, for modules in eager mode: it skips a round trip to the dispatcher, and can fuse."""
    if torch.is_grad_enabled():
        if fused and sparse and weights is None and table.is_leaf and table.requires_grad:
            return _apply_fused_lookup(
                table, (ids, offsets, mode, include_last_offset, padding_idx)
            )
        rest = (ids, offsets, mode, include_last_offset, padding_idx, sparse, fused)
        return _apply_lookup(table, weights, rest)
    with below_autograd():
        return _embedding_bag(table, ids, offsets, weights, mode, include_last_offset, padding_idx)
