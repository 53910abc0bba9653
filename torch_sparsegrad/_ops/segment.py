"""Fake kernels and gradients for TensorFlow's sparse segment reductions."""

from typing import Any

import torch
from torch import Tensor

from .._base.bags import MODES, Bags
from .._base.library import ops
from .._gradient.forms import announced_form, table_gradient
from .._gradient.terms import Term
from .registration import fake, gradient, unknown_size

_NAMES = [f"sparse_segment_{mode}" for mode in MODES]


@fake(*_NAMES)
def _(data: Tensor, indices: Tensor, _: Tensor, num_segments: int | None, sparse: bool) -> Tensor:
    rows = unknown_size(on_meta=indices.shape[0]) if num_segments is None else num_segments
    return data.new_empty(rows, *data.shape[1:])


@fake(*(f"{name}_grad" for name in _NAMES))
def _(grad: Tensor, indices: Tensor, segment_ids: Tensor, rows: int) -> Tensor:
    return grad.new_empty(rows, *grad.shape[1:])


@fake(*(f"{name}_grad_v2" for name in _NAMES))
def _(grad: Tensor, indices: Tensor, *rest: object) -> tuple[Tensor, Tensor]:
    rows = unknown_size(on_meta=0)
    return grad.new_empty(rows, *grad.shape[1:]), indices.new_empty(rows)


def _save_forward(ctx: Any, output: Tensor, *inputs: Any) -> None:
    data, indices, segment_ids, _, sparse = inputs
    ctx.form = announced_form(data, sparse)
    ctx.save_for_backward(indices, segment_ids)


def _save_grad(ctx: Any, output: Any, *inputs: Any) -> None:
    grad, indices, segment_ids, _ = inputs
    ctx.num_segments = grad.shape[0]
    ctx.save_for_backward(indices, segment_ids, output[1] if isinstance(output, tuple) else None)


def _register_gradients(name: str, mode: str) -> None:
    @gradient(name, _save_forward)
    def _(ctx: Any, grad: Tensor) -> tuple[Tensor]:
        indices, segment_ids = ctx.saved_tensors
        if not ctx.form.sparse:
            return (getattr(ops, f"{name}_grad")(grad, indices, segment_ids, ctx.form.shape[0]),)
        offsets = ops.ragged_row_splits(segment_ids, grad.shape[0])
        term = Term(grad, Bags(indices, offsets, mode=mode, include_last_offset=True))
        return (table_gradient(ctx.form, [term]),)

    # Each gradient op is the transpose of the forward op, so its own gradient is the forward op.
    def transpose(ctx: Any, upstream: Tensor, *unused: Tensor) -> tuple[Tensor]:
        indices, segment_ids, distinct = ctx.saved_tensors
        if distinct is not None:
            indices = torch.searchsorted(distinct, indices.contiguous())
        segment_ids, order = segment_ids.sort(stable=True)
        return (getattr(ops, name)(upstream, indices[order], segment_ids, ctx.num_segments),)

    gradient(f"{name}_grad", _save_grad)(transpose)
    gradient(f"{name}_grad_v2", _save_grad)(transpose)


for _name, _mode in zip(_NAMES, MODES, strict=True):
    _register_gradients(_name, _mode)
