"""The CSR ops as collectives. Each rank is one replica, and the replicas' gradients are summed."""

from collections.abc import Sequence
from inspect import Parameter, Signature
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._base.library import ops
from .._base.torch_internals import increment_versions
from .._functional import csr_updates
from .._functional.csr_updates import Function, UpdateOp, publish
from .._gradient.modes import last_derivative, require_no_transform
from .._ops.csr import require_constant_gains
from .._ranks.channel import Payload
from .._ranks.peers import Group, Peers
from .._tables.table import require_float, require_matrix
from ._exchange.queries import KEYS, SUMS, Route, received_queries

_LABEL = 0  # the payloads' label; a CSR op has only one table


class _Packed(NamedTuple):
    """One replica's input: the four CSR arrays, and the sizes that they were packed for."""

    arrays: Sequence[Tensor]
    minibatches: int
    cores: int

    def route(self, samples: int, table_rows: int, like: Tensor, peers: Peers) -> Route:
        """Splits the input into queries for each rank.

        `like` is the table or the output's gradient, and gives the rows' width, dtype and device.
        """
        if self.arrays[0].device != like.device:
            raise ValueError(
                f"row_pointers is on {self.arrays[0].device}, but the table is on {like.device}; "
                "move the CSR arrays there"
            )
        sizes = (self.minibatches, samples, table_rows, self.cores, peers.size, peers.rank)
        return Route.of(ops._route_csr(like, *self.arrays, *sizes), peers.size)


def _describe(phase: str, table: Tensor, cores: int) -> str:
    return f"a CSR {phase} on {list(table.shape)} {table.dtype} rows of {cores} core(s)"


def _sum_at_owners(peers: Peers, doing: str, route: Route, grad: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the rows of this rank's table that any replica names, and a gradient for each."""
    (others, own), _ = ops._sum_queries(route.handle, grad, 1.0)
    payloads = route.payloads(_LABEL) | {_LABEL + SUMS: Payload(others, route.num_queries)}
    arrived = peers.meet(doing, payloads=payloads).arrived
    rows, sums = (arrived[_LABEL + role].values.to(grad.device) for role in (KEYS, SUMS))
    return torch.cat([route.own.keys, rows]), torch.cat([own, sums])


class _Matmul(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, table: Tensor, gains: Tensor, packed: _Packed, samples: int, peers: Peers
    ) -> Tensor:
        with peers.sharing_errors():
            require_matrix("embedding_table", table)
            require_float("embedding_table", table.dtype)
            route = packed.route(samples, len(table), table, peers)
            doing = _describe("lookup", table, packed.cores)
            arrived = peers.meet(doing, payloads=route.payloads(_LABEL)).arrived
        queries, counts = received_queries(arrived, _LABEL, table.device)
        reply = Payload(ops._answer_queries_([table], [0], *queries), counts)
        wait = peers.start_swap([reply], [Payload(route.answers[0], route.num_queries)])
        ops._answer_queries_([table], [0], *route.own, route.answers[1])
        wait()
        out = ops._pool_answers([route.handle], route.answers[2:])
        route = route._replace(answers=())  # backward does not need them
        ctx.facts = peers, _describe("backward pass", table, packed.cores), len(table), route
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        peers, doing, table_rows, route = ctx.facts

        def of_table(grad: Tensor) -> Tensor:
            with peers.sharing_errors():
                require_constant_gains(ctx.needs_input_grad[1])
                rows, values = _sum_at_owners(peers, doing, route, grad)
            return ops.densify(rows, values, table_rows)

        return last_derivative(of_table, grad), None, None, None, None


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
    group: Group = None,
) -> Tensor:
    """Looks this rank's packed input up in all ranks' tables, and returns ``[input_size, dim]``.

    The arguments are those of `tsg.sparse_dense_matmul_with_csr_input`. Each rank of ``group`` is
    one replica, and ``embedding_table`` is its ``[rows, dim]`` part of the table. Every rank must
    call this function, even if it has no ids. The backward pass is a collective too, so every
    rank's loss must use the result.
    """
    arrays = (row_pointers, sorted_sample_ids, sorted_token_ids, sorted_gains)
    packed = _Packed(arrays, num_minibatches_per_physical_sparse_core, num_sparsecores_per_device)
    require_no_transform("the collective CSR lookup", (embedding_table, sorted_gains))
    return _Matmul.apply(embedding_table, sorted_gains, packed, input_size, Peers(group))


@torch.no_grad()
def _update(op: UpdateOp, arguments: list[Any]) -> None:
    """Runs a collective update in place. `arguments` are the op's, in order, and then the group."""
    *arrays, grad, learning_rate = arguments[: op.written.start]
    table, *states = arguments[op.written]
    table_name, clip_min, clip_max, cores, group = arguments[op.settings.stop :]
    packed, peers = _Packed(arrays, arguments[op.written.stop], cores), Peers(group)
    rest = (learning_rate, table, states, arguments[op.settings], table_name, clip_min, clip_max)

    doing = _describe(f"{op.rule} update of {table_name!r}", table, cores)
    with peers.sharing_errors():
        require_no_transform("a collective CSR update", arguments)
        # Given no rows, the op only checks its arguments.
        ops._csr_update_rows_(op.rule, grad, None, *rest)
        route = packed.route(len(grad), len(table), grad, peers)
        rows, values = _sum_at_owners(peers, doing, route, grad)
    ops._csr_update_rows_(op.rule, values, rows, *rest)
    increment_versions([table, *states])


def _pair(op: UpdateOp, rule: str) -> tuple[Function, Function]:
    """Returns an update's two collective functions: one that copies, and one that is in place."""
    signature = Signature(
        [*op.parameters, Parameter("group", Parameter.KEYWORD_ONLY, default=None)]
    )

    def in_order(*args: object, **kwargs: object) -> list[Any]:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return list(bound.arguments.values())

    def in_place(*args: object, **kwargs: object) -> None:
        _update(op, in_order(*args, **kwargs))

    def on_copies(*args: object, **kwargs: object) -> Tensor | tuple[Tensor, ...]:
        arguments = in_order(*args, **kwargs)
        require_no_transform("a collective CSR update", arguments)
        sources = [each for each in arguments if isinstance(each, Tensor)]
        copies = arguments[op.written] = [each.detach().clone() for each in arguments[op.written]]
        _update(op, arguments)
        results = tuple(last_derivative(lambda *_, own=own: own, *sources) for own in copies)
        return results if len(results) > 1 else results[0]

    copying_doc = f"""Takes one {rule} step, with each row's gradient summed over all replicas.

    Each rank of ``group`` is one replica, and all must call this function. The other arguments and
    the returned tensors are this replica's, as in the function of the same name in `tsg`.
    """
    in_place_doc = f"""Takes one {rule} step over all replicas, in place, and returns None.

    The arguments are those of the function without the final underscore. If any rank has an error,
    all ranks raise, and nothing changes.
    """
    return (
        publish(on_copies, __name__, op.name, signature, copying_doc),
        publish(in_place, __name__, f"{op.name}_", signature, in_place_doc),
    )


(
    sparse_dense_matmul_grad_with_ftrl_and_csr_input,
    sparse_dense_matmul_grad_with_ftrl_and_csr_input_,
) = _pair(csr_updates.FTRL, "FTRL")

(
    sparse_dense_matmul_grad_with_sgd_and_csr_input,
    sparse_dense_matmul_grad_with_sgd_and_csr_input_,
) = _pair(csr_updates.SGD, "SGD")

(
    sparse_dense_matmul_grad_with_adagrad_and_csr_input,
    sparse_dense_matmul_grad_with_adagrad_and_csr_input_,
) = _pair(csr_updates.ADAGRAD, "Adagrad")

(
    sparse_dense_matmul_grad_with_adam_and_csr_input,
    sparse_dense_matmul_grad_with_adam_and_csr_input_,
) = _pair(csr_updates.ADAM, "Adam")
