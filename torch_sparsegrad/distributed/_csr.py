"""The three CSR ops as collectives: one rank a replica, and replicas are summed."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._library import ops
from .._ops.optimizers import ftrl_settings
from .._ops.terms import PLAIN
from ..nn._bags import require_matrix
from ._exchange import Exchange
from ._peers import Peers, attempt


def _describe(phase: str, table: Tensor, cores: int) -> str:
    return f"a CSR {phase} on {list(table.shape)} {table.dtype} rows of {cores} core(s)"


def _sum_at_owners(
    peers: Peers, doing: str, grad: Tensor, table_rows: int, read_bags: Callable[[], Any]
) -> tuple[Tensor, Tensor]:
    """Returns the rows of this rank's table that any replica names, and a gradient for each."""
    summed, error = attempt(
        lambda: ops.embedding_bag_grad(
            grad, peers.size * table_rows, *read_bags(), "sum", True, None, True
        )
    )
    keys = summed[1] if summed else None
    exchange = Exchange.open(peers, doing, keys, table_rows, error)
    return exchange.rows, exchange.deliver(summed[0])


class _Matmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, table: Tensor, csr: Any, sizes: Any, peers: Peers) -> Tensor:
        minibatches, input_size, cores = sizes

        def route() -> Any:
            require_matrix("embedding_table", table)
            no_bags = csr[1].new_empty(0, 0, dtype=torch.int64)
            ops.embedding_bag(table, no_bags)  # checks the table's type and device
            bags = ops._csr_to_bags(*csr, minibatches, input_size, len(table), peers.size, cores)
            rows = [peers.size * len(table)]
            return bags, *ops._route_ids(rows, [0], bags[:1], bags[1:2], [None], [True], [-1], 1)

        routed, error = attempt(route)
        keys = routed[1] if routed else None
        rows_here = table.shape[0] if table.dim() else 0
        exchange = Exchange.open(peers, _describe("lookup", table, cores), keys, rows_here, error)
        bags, _, positions = routed
        rows = exchange.fetch(lambda wanted: ops.gather(table, wanted))
        ctx.facts = peers, _describe("backward pass", table, cores), len(table), bags
        return ops.embedding_bag(rows, positions[0], *bags[1:], "sum", True)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        peers, doing, table_rows, bags = ctx.facts
        rows, values = _sum_at_owners(peers, doing, grad, table_rows, lambda: bags)
        return ops.densify(rows, values, table_rows), None, None, None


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
    group: Any = None,
) -> Tensor:
    """The CSR lookup over all replicas' tables. Every rank calls it, with or without ids.

    Its backward pass is a collective too, so every rank's loss must use the result.
    """
    csr = (row_pointers, sorted_sample_ids, sorted_token_ids, sorted_gains)
    sizes = (num_minibatches_per_physical_sparse_core, input_size, num_sparsecores_per_device)
    return _Matmul.apply(embedding_table, csr, sizes, Peers(group))


@torch.no_grad()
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
    group: Any = None,
) -> None:
    """One FTRL step in place, with each row's gradient summed over all replicas.

    After an error on any rank, it raises on all, and no table has changed.
    """
    peers, cores, grad = Peers(group), num_sparsecores_per_device, activation_gradients
    csr = (row_pointers, sorted_sample_ids, sorted_token_ids, sorted_gains)
    state = (embedding_table, accumulator, linear)
    flag, l1, l2 = (
        multiply_linear_by_learning_rate,
        l1_regularization_strength,
        l2_regularization_strength,
    )
    table_rows = embedding_table.shape[0] if embedding_table.dim() else 0

    def read_bags() -> Any:
        minibatches = num_minibatches_per_physical_sparse_core
        bags = ops._csr_to_bags(*csr, minibatches, len(grad), table_rows, peers.size, cores)
        # With no entries, one replica's op checks all the other arguments, and changes nothing.
        no_entries = row_pointers.new_zeros(cores * (cores + 7))
        ops.sparse_dense_matmul_grad_with_ftrl_and_csr_input_(
            *(no_entries, *csr[1:], grad, learning_rate, *state, 1),
            *(
                flag,
                beta,
                learning_rate_power,
                l1,
                l2,
                table_name,
                clip_weight_min,
                clip_weight_max,
            ),
            num_sparsecores_per_device=cores,
        )
        return bags

    doing = _describe(f"update of {table_name!r}", embedding_table, cores)
    rows, values = _sum_at_owners(peers, doing, grad, table_rows, read_bags)
    settings = ftrl_settings(
        float(learning_rate),
        learning_rate_power,
        l1,
        l2,
        0.0,
        beta,
        clip_weight_min,
        clip_weight_max,
        flag,
        False,
    )
    ops._ftrl_(
        *([tensor] for tensor in state), [values], [rows], [None], [None], PLAIN, settings, False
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
    group: Any = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The same step on copies. Returns this replica's new table, accumulator and linear."""
    table, accumulator, linear = (
        t.detach().clone() for t in (embedding_table, accumulator, linear)
    )
    sparse_dense_matmul_grad_with_ftrl_and_csr_input_(
        row_pointers,
        sorted_sample_ids,
        sorted_token_ids,
        sorted_gains,
        activation_gradients,
        learning_rate,
        table,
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
        group=group,
    )
    return table, accumulator, linear
