"""TensorFlow's SparseCore ops, for one replica."""

from typing import Any

import torch
from torch import Tensor

from .._library import ops
from .._memory import sum_dtype
from .registration import (
    bumps_versions,
    differentiable_form,
    fake,
    gradient,
    no_gradient,
    unknown_size,
)
from .terms import NO_PADDING, Term, sum_to_dense

_FTRL = "sparse_dense_matmul_grad_with_ftrl_and_csr_input"


def sparse_dense_matmul_with_csr_input(
    row_pointers: Tensor,
    sorted_sample_ids: Tensor,
    sorted_token_ids: Tensor,
    sorted_gains: Tensor,
    embedding_table: Tensor,
    num_minibatches_per_physical_sparse_core: int,
    input_size: int,
    *,
    num_sparsecores_per_device: int,
) -> Tensor:
    """Looks up one replica's packed input, and returns ``[input_size, dim]`` activations.

    The four arrays come from `sparsecore.convert_to_csr`, and the table from
    `sparsecore.shard_table`. The table's gradient is dense; the gains have none.
    """
    return torch.ops.torch_sparsegrad.sparse_dense_matmul_with_csr_input(
        row_pointers,
        sorted_sample_ids,
        sorted_token_ids,
        sorted_gains,
        embedding_table,
        num_minibatches_per_physical_sparse_core,
        input_size,
        num_sparsecores_per_device=num_sparsecores_per_device,
    )


def sparse_dense_matmul_grad_with_ftrl_and_csr_input(
    row_pointers: Tensor,
    sorted_sample_ids: Tensor,
    sorted_token_ids: Tensor,
    sorted_gains: Tensor,
    activation_gradients: Tensor,
    learning_rate: Tensor,
    embedding_table: Tensor,
    accumulator: Tensor,
    linear: Tensor,
    num_minibatches_per_physical_sparse_core: int,
    multiply_linear_by_learning_rate: bool,
    beta: float,
    learning_rate_power: float,
    l1_regularization_strength: float,
    l2_regularization_strength: float,
    table_name: str = "",
    clip_weight_min: float | None = None,
    clip_weight_max: float | None = None,
    *,
    num_sparsecores_per_device: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """One FTRL step on every row that occurs. Returns the new table, accumulator and linear.

    It copies all three, so train with the in-place form. ``learning_rate`` has one element, and
    may stay on the CPU. ``table_name`` appears in errors.
    """
    return torch.ops.torch_sparsegrad.sparse_dense_matmul_grad_with_ftrl_and_csr_input(
        row_pointers,
        sorted_sample_ids,
        sorted_token_ids,
        sorted_gains,
        activation_gradients,
        learning_rate,
        embedding_table,
        accumulator,
        linear,
        num_minibatches_per_physical_sparse_core,
        multiply_linear_by_learning_rate,
        beta,
        learning_rate_power,
        l1_regularization_strength,
        l2_regularization_strength,
        table_name,
        clip_weight_min,
        clip_weight_max,
        num_sparsecores_per_device=num_sparsecores_per_device,
    )


def sparse_dense_matmul_grad_with_ftrl_and_csr_input_(
    row_pointers: Tensor,
    sorted_sample_ids: Tensor,
    sorted_token_ids: Tensor,
    sorted_gains: Tensor,
    activation_gradients: Tensor,
    learning_rate: Tensor,
    embedding_table: Tensor,
    accumulator: Tensor,
    linear: Tensor,
    num_minibatches_per_physical_sparse_core: int,
    multiply_linear_by_learning_rate: bool,
    beta: float,
    learning_rate_power: float,
    l1_regularization_strength: float,
    l2_regularization_strength: float,
    table_name: str = "",
    clip_weight_min: float | None = None,
    clip_weight_max: float | None = None,
    *,
    num_sparsecores_per_device: int,
) -> None:
    """The same step in place. It touches only the rows that occur, and none after an error."""
    torch.ops.torch_sparsegrad.sparse_dense_matmul_grad_with_ftrl_and_csr_input_(
        row_pointers,
        sorted_sample_ids,
        sorted_token_ids,
        sorted_gains,
        activation_gradients,
        learning_rate,
        embedding_table,
        accumulator,
        linear,
        num_minibatches_per_physical_sparse_core,
        multiply_linear_by_learning_rate,
        beta,
        learning_rate_power,
        l1_regularization_strength,
        l2_regularization_strength,
        table_name,
        clip_weight_min,
        clip_weight_max,
        num_sparsecores_per_device=num_sparsecores_per_device,
    )


@fake("sparse_dense_matmul_with_csr_input")
def _(*args: Any, num_sparsecores_per_device: int) -> Tensor:
    table, _, input_size = args[4:]
    return table.new_empty(input_size, table.shape[1])


@fake(_FTRL, any_device=(5,))
def _(*args: Any, num_sparsecores_per_device: int) -> tuple[Tensor, ...]:
    return tuple(tensor.new_empty(tensor.shape) for tensor in args[6:9])


@fake(f"{_FTRL}_", any_device=(5,))
def _(*args: Any, num_sparsecores_per_device: int) -> None:
    return None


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


no_gradient(_FTRL, "_csr_to_bags")
bumps_versions(f"{_FTRL}_", written=slice(6, 9))


@differentiable_form("convert_to_csr")
def _(ids: Any, offsets: Any, weights: list[Tensor | None], *rest: Any) -> Any:
    """Packed gains are input data, as they are in TensorFlow."""
    constants = [None if each is None else each.detach() for each in weights]
    return ops.convert_to_csr(ids, offsets, constants, *rest)


def _save_matmul(ctx: Any, output: Tensor, *args: Any, num_sparsecores_per_device: int) -> None:
    table, minibatches, input_size = args[4:]
    ctx.shape = table.shape
    ctx.sizes = (minibatches, input_size, table.shape[0], 1, num_sparsecores_per_device)
    ctx.save_for_backward(*args[:4])


@gradient("sparse_dense_matmul_with_csr_input", _save_matmul)
def _(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    if ctx.needs_input_grad[3]:
        raise RuntimeError(
            "sorted_gains requires a gradient, but only the table has one; detach it"
        )
    term = Term(grad, *ops._csr_to_bags(*ctx.saved_tensors, *ctx.sizes), (0, 1, NO_PADDING))  # type: ignore[call-arg]
    return None, None, None, None, sum_to_dense([term], ctx.shape)
