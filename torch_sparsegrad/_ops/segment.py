"""TensorFlow's sparse segment reductions."""

from typing import Any

import torch
from torch import Tensor

from .._library import ops
from .registration import fake, gradient, unknown_size
from .table_gradient import announce_lookup, form_of, table_gradient
from .terms import MODES, NO_PADDING, Term

_NAMES = [f"sparse_segment_{mode}" for mode in MODES]


def sparse_segment_sum(
    data: Tensor,
    indices: Tensor,
    segment_ids: Tensor,
    num_segments: int | None = None,
    sparse_gradient: bool = False,
) -> Tensor:
    """Row ``s`` of the result is the sum of ``data[indices[j]]`` over ``segment_ids[j] == s``.

    ``segment_ids`` is sorted. The result has ``num_segments`` rows, by default one more than the
    last id, and an empty segment gives zeros. With ``sparse_gradient``, a leaf ``data`` gets a
    sparse COO gradient of distinct, ascending rows.

    >>> data = torch.tensor([[1.0], [2.0], [4.0]])
    >>> tsg.sparse_segment_sum(data, torch.tensor([0, 2, 1]), torch.tensor([0, 0, 2])).tolist()
    [[5.0], [0.0], [2.0]]
    """
    if not torch.jit.is_scripting():
        announce_lookup(data, sparse_gradient)
    return torch.ops.torch_sparsegrad.sparse_segment_sum(
        data, indices, segment_ids, num_segments, sparse_gradient
    )


def sparse_segment_mean(
    data: Tensor,
    indices: Tensor,
    segment_ids: Tensor,
    num_segments: int | None = None,
    sparse_gradient: bool = False,
) -> Tensor:
    """`sparse_segment_sum`, divided by each segment's length."""
    if not torch.jit.is_scripting():
        announce_lookup(data, sparse_gradient)
    return torch.ops.torch_sparsegrad.sparse_segment_mean(
        data, indices, segment_ids, num_segments, sparse_gradient
    )


def sparse_segment_sqrt_n(
    data: Tensor,
    indices: Tensor,
    segment_ids: Tensor,
    num_segments: int | None = None,
    sparse_gradient: bool = False,
) -> Tensor:
    """`sparse_segment_sum`, divided by the square root of each segment's length."""
    if not torch.jit.is_scripting():
        announce_lookup(data, sparse_gradient)
    return torch.ops.torch_sparsegrad.sparse_segment_sqrt_n(
        data, indices, segment_ids, num_segments, sparse_gradient
    )


def sparse_segment_sum_grad(
    grad: Tensor, indices: Tensor, segment_ids: Tensor, output_dim0: int
) -> Tensor:
    """The dense gradient of `sparse_segment_sum`. ``segment_ids`` need not be sorted."""
    return torch.ops.torch_sparsegrad.sparse_segment_sum_grad(
        grad, indices, segment_ids, output_dim0
    )


def sparse_segment_sum_grad_v2(
    grad: Tensor, indices: Tensor, segment_ids: Tensor, dense_output_dim0: int
) -> tuple[Tensor, Tensor]:
    """The rows of `sparse_segment_sum_grad` that ``indices`` names, and their sorted indices."""
    return torch.ops.torch_sparsegrad.sparse_segment_sum_grad_v2(
        grad, indices, segment_ids, dense_output_dim0
    )


def sparse_segment_mean_grad(
    grad: Tensor, indices: Tensor, segment_ids: Tensor, output_dim0: int
) -> Tensor:
    """The dense gradient of `sparse_segment_mean`. ``segment_ids`` need not be sorted."""
    return torch.ops.torch_sparsegrad.sparse_segment_mean_grad(
        grad, indices, segment_ids, output_dim0
    )


def sparse_segment_mean_grad_v2(
    grad: Tensor, indices: Tensor, segment_ids: Tensor, dense_output_dim0: int
) -> tuple[Tensor, Tensor]:
    """The rows of `sparse_segment_mean_grad` that ``indices`` names, and their sorted indices."""
    return torch.ops.torch_sparsegrad.sparse_segment_mean_grad_v2(
        grad, indices, segment_ids, dense_output_dim0
    )


def sparse_segment_sqrt_n_grad(
    grad: Tensor, indices: Tensor, segment_ids: Tensor, output_dim0: int
) -> Tensor:
    """The dense gradient of `sparse_segment_sqrt_n`. ``segment_ids`` need not be sorted."""
    return torch.ops.torch_sparsegrad.sparse_segment_sqrt_n_grad(
        grad, indices, segment_ids, output_dim0
    )


def sparse_segment_sqrt_n_grad_v2(
    grad: Tensor, indices: Tensor, segment_ids: Tensor, dense_output_dim0: int
) -> tuple[Tensor, Tensor]:
    """The rows of `sparse_segment_sqrt_n_grad` that ``indices`` names, and their sorted indices."""
    return torch.ops.torch_sparsegrad.sparse_segment_sqrt_n_grad_v2(
        grad, indices, segment_ids, dense_output_dim0
    )


@fake(*_NAMES)
def _(
    data: Tensor, indices: Tensor, segment_ids: Tensor, num_segments: int | None = None, *rest: Any
) -> Tensor:
    rows = unknown_size(on_meta=indices.shape[0]) if num_segments is None else num_segments
    return data.new_empty(rows, *data.shape[1:])


@fake(*(f"{name}_grad" for name in _NAMES))
def _(grad: Tensor, indices: Tensor, segment_ids: Tensor, rows: int) -> Tensor:
    return grad.new_empty(rows, *grad.shape[1:])


@fake(*(f"{name}_grad_v2" for name in _NAMES))
def _(grad: Tensor, indices: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    rows = unknown_size(on_meta=0)
    return grad.new_empty(rows, *grad.shape[1:]), indices.new_empty(rows)


def _save_forward(
    ctx: Any,
    output: Tensor,
    data: Tensor,
    indices: Tensor,
    segment_ids: Tensor,
    _: Any,
    sparse: bool,
) -> None:
    ctx.form = form_of(data, sparse)
    ctx.save_for_backward(indices, segment_ids)


def _save_grad(
    ctx: Any, output: Any, grad: Tensor, indices: Tensor, segment_ids: Tensor, _: int
) -> None:
    ctx.num_segments = grad.shape[0]
    ctx.save_for_backward(indices, segment_ids, output[1] if isinstance(output, tuple) else None)


def _register_gradients(name: str, mode: int) -> None:
    @gradient(name, _save_forward)
    def _(ctx: Any, grad: Tensor) -> tuple[Tensor]:
        indices, segment_ids = ctx.saved_tensors
        if not ctx.form.sparse:
            return (getattr(ops, f"{name}_grad")(grad, indices, segment_ids, ctx.form.shape[0]),)
        offsets = ops.ragged_row_splits(segment_ids, grad.shape[0])
        term = Term(grad, indices, offsets, None, (mode, 1, NO_PADDING))
        return (table_gradient(ctx.form, [term]),)

    # The gradient ops are the forward op's transpose, so it is their gradient in turn.
    def transpose(ctx: Any, upstream: Tensor, *unused: Tensor) -> tuple[Tensor]:
        indices, segment_ids, distinct = ctx.saved_tensors
        if distinct is not None:
            indices = torch.searchsorted(distinct, indices.contiguous())
        segment_ids, order = segment_ids.sort(stable=True)
        return (getattr(ops, name)(upstream, indices[order], segment_ids, ctx.num_segments),)

    gradient(f"{name}_grad", _save_grad)(transpose)
    gradient(f"{name}_grad_v2", _save_grad)(transpose)


for _mode, _name in enumerate(_NAMES):
    _register_gradients(_name, _mode)
