"""Fake kernels and gradients for TensorFlow's SparseCore ops, on one replica."""

from typing import Any

import torch
from torch import Tensor

from .._base.bags import Bags
from .._base.library import ops
from .._base.memory import sum_dtype
from .._functional.csr_updates import LEARNING_RATE, UPDATE_OPS, UpdateOp
from .._gradient.terms import Term, sum_to_dense
from .registration import (
    bumps_versions,
    differentiable_form,
    fake,
    gradient,
    no_gradient,
    unknown_size,
    without_results,
)


@fake("sparse_dense_matmul_with_csr_input")
def _(*args: Any, num_sparsecores_per_device: int) -> Tensor:
    table, _, input_size = args[4:]
    return table.new_empty(input_size, table.shape[1])


def _register_update(update: UpdateOp) -> None:
    @fake(update.name, any_device=(LEARNING_RATE,))
    def _(*args: Tensor, num_sparsecores_per_device: int) -> Tensor | tuple[Tensor, ...]:
        results = tuple(tensor.new_empty(tensor.shape) for tensor in args[update.written])
        return results if len(results) > 1 else results[0]

    without_results(f"{update.name}_", any_device=(LEARNING_RATE,))
    no_gradient(update.name)
    bumps_versions(f"{update.name}_", update.written)


for _update in UPDATE_OPS:
    _register_update(_update)


@fake("_csr_to_bags")
def _(*args: Any) -> tuple[Tensor, Tensor, Tensor]:
    gains, _, input_size = args[3:6]
    entries = unknown_size(on_meta=0)
    return (
        gains.new_empty(entries, dtype=torch.int64),
        gains.new_empty(input_size + 1, dtype=torch.int64),
        gains.new_empty(entries, dtype=sum_dtype(gains.dtype)),
    )


@fake("convert_to_csr")
def _(ids: list[Tensor], *args: Any) -> tuple[Tensor, ...]:
    replicas, cores, cuts = args[-3:]
    pointers = cores * (len(cuts) + 1) * ((replicas * cores + 7) // 8 * 8)
    length = unknown_size(on_meta=0)
    indices = [ids[0].new_empty(size, dtype=torch.int32) for size in (pointers, length, length)]
    return *indices, ids[0].new_empty(length, dtype=torch.float32)


no_gradient("_csr_to_bags")


@differentiable_form("convert_to_csr")
def _(ids: Any, offsets: Any, weights: list[Tensor | None], *rest: Any) -> Any:
    """Detaches the weights: packed gains are input data with no gradient, as in TensorFlow."""
    constants = [None if each is None else each.detach() for each in weights]
    return ops.convert_to_csr(ids, offsets, constants, *rest)


def require_constant_gains(need_gradient: bool) -> None:
    if need_gradient:
        raise RuntimeError(
            "sorted_gains requires a gradient, but only the table has one; detach it"
        )


def _save_matmul(ctx: Any, output: Tensor, *args: Any, num_sparsecores_per_device: int) -> None:
    table, minibatches, input_size = args[4:]
    ctx.shape = table.shape
    ctx.sizes = (minibatches, input_size, table.shape[0], 1, num_sparsecores_per_device)
    ctx.save_for_backward(*args[:4])


@gradient("sparse_dense_matmul_with_csr_input", _save_matmul)
def _(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    require_constant_gains(ctx.needs_input_grad[3])
    ids, offsets, gains = ops._csr_to_bags(*ctx.saved_tensors, *ctx.sizes)
    term = Term(grad, Bags(ids, offsets, gains, "sum", include_last_offset=True))
    return None, None, None, None, sum_to_dense([term], ctx.shape)
