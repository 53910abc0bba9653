"""Fake kernels and gradients for gather, densify and coalesce."""

from typing import Any

import torch
from torch import Tensor

from .._base.bags import Bags
from .._base.library import ops
from .._gradient.forms import announced_form, table_gradient
from .._gradient.terms import Term
from .registration import fake, gradient, only_checks, unknown_size

only_checks("_check_indices")


@fake("gather")
def _(params: Tensor, indices: Tensor, sparse_gradient: bool) -> Tensor:
    return params.new_empty((*indices.shape, *params.shape[1:]))


@fake("densify")
def _(indices: Tensor, values: Tensor, num_rows: int) -> Tensor:
    return values.new_empty(num_rows, *values.shape[indices.dim() :])


@fake("coalesce")
def _(indices: Tensor, values: Tensor, num_rows: int | None) -> tuple[Tensor, Tensor]:
    rows = unknown_size(on_meta=0)
    return values.new_empty(rows, *values.shape[indices.dim() :]), indices.new_empty(rows)


def _save_gather(ctx: Any, output: Tensor, params: Tensor, indices: Tensor, sparse: bool) -> None:
    ctx.form = announced_form(params, sparse)
    ctx.save_for_backward(indices)


@gradient("gather", _save_gather)
def _(ctx: Any, grad: Tensor) -> tuple[Tensor]:
    (indices,) = ctx.saved_tensors
    shape = ctx.form.shape
    if not ctx.form.sparse:
        return (ops.densify(indices, grad, shape[0]),)
    term = Term(grad.reshape(indices.numel(), *shape[1:]), Bags(indices.reshape(-1)))
    return (table_gradient(ctx.form, [term]),)


@gradient("densify", lambda ctx, output, indices, *rest: ctx.save_for_backward(indices))
def _(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
    return None, ops.gather(grad, *ctx.saved_tensors)


@gradient("coalesce", lambda ctx, output, indices, *rest: ctx.save_for_backward(output[1], indices))
def _(ctx: Any, grad: Tensor, unused: Tensor) -> tuple[None, Tensor]:
    distinct, indices = ctx.saved_tensors
    positions = torch.searchsorted(distinct, indices.reshape(-1).contiguous())
    return None, ops.gather(grad, positions.view(indices.shape))
