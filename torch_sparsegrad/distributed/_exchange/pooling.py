"""Pools the answers of a sharded lookup. Its backward pass sums, and leaves the sums to be sent."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._base.bags import UNPOOLED, Feature
from ..._base.library import ops
from ..._base.memory import empty_table
from ..._base.torch_internals import direct_apply, fills_grad, keeps_graph
from ..._gradient.forms import Form, form_of, require_same_numbering
from .._peers import attempt
from .backward import BackwardPass, Shipment, gradient_of, hold_back_hooks
from .lanes import Lane, Queries, Route


class Answered(NamedTuple):
    lane: Lane
    route: Route
    answers: Tensor | None


class Output(NamedTuple):
    """The matrix that some lanes fill: one lane's features end to end, or a stack's result."""

    shape: tuple[int, int]
    features: Sequence[Feature]


class _Result(NamedTuple):
    """What backward needs to know of a feature."""

    table: int
    unpadded: Tensor | None  # marks the ids that are no padding, if it is not pooled
    weights_shape: torch.Size


def _describe(feature: Feature) -> _Result:
    table, bags = feature
    padding = bags.padding_idx if bags.mode == UNPOOLED else None
    unpadded = bags.ids.reshape(-1).ne(padding) if padding is not None else None
    return _Result(table, unpadded, bags.ids.shape)


def _wanted(lane: Lane, forms: Sequence[Form]) -> list[bool]:
    """Whether the running backward pass is to give each table a gradient. Raises if it cannot."""
    wanted = []
    for table, weight, form in zip(lane.tables, lane.weights, forms, strict=True):
        is_own = weight is table._parameter() and weight.is_leaf
        fills = fills_grad(weight) if lane.peers else True
        refusal = None
        if lane.peers and not is_own:
            refusal = "a parametrization, or a weight that was swapped for the call, cannot have it"
        elif fills is None:
            refusal = "torch.autograd.grad cannot return it; call backward()"
        elif torch.is_grad_enabled():
            refusal = "create_graph=True cannot differentiate it"
        if refusal and fills is not False:
            raise RuntimeError(f"a sharded table's gradient arrives in weight.grad, so {refusal}")
        require_same_numbering(form)
        wanted.append(bool(fills))
    return wanted


def _sum(
    answered: Answered,
    forms: Sequence[Form],
    results: Sequence[_Result],
    grads: Sequence[Tensor | None],
    joined: Tensor,
) -> Shipment | None:
    (lane, route, _), used = answered, [False] * len(forms)
    wanted = _wanted(lane, forms)
    counts = [
        grad is not None and wanted[each.table] for each, grad in zip(results, grads, strict=True)
    ]
    for result, own_counts in zip(results, counts, strict=True):
        used[result.table] |= own_counts
    if not any(used):
        return None
    if (rows := results[0].unpadded) is not None:  # whatever the gradient is there, even NaN
        joined = joined.where(rows[:, None], 0)
    elif not all(counts):  # a row of zeros would count as an update
        flags, sizes = (
            joined.new_tensor(each, dtype=torch.int64) for each in (counts, route.parts)
        )
        rows = flags.bool().repeat_interleave(sizes)
    if rows is not None:
        route = route._replace(keys=ops._drop_unused_keys(route.handle, route.keys, rows))
    scale = 1 / lane.shards if lane.peers and lane.tables[0].average_gradients else 1.0
    return Shipment(lane, route, used, *ops._sum_queries(route.handle, joined, scale))


def _own_gradients(shipment: Shipment | None, forms: Sequence[Form]) -> list[Tensor | None]:
    """Of replicated tables, whose sums need not travel."""
    if shipment is None:
        return [None] * len(forms)
    queries = Queries(shipment.route.keys, shipment.route.lengths, [])
    terms = shipment.lane.by_table(queries.term(shipment.sums))
    return [
        gradient_of(form, [term]) if used else None
        for form, term, used in zip(forms, terms, shipment.used, strict=True)
    ]


def _join(grads: Sequence[Tensor | None], parts: Sequence[int]) -> Tensor | None:
    like = next((grad for grad in grads if grad is not None), None)
    if like is None or len(grads) == 1:
        return like
    return torch.cat(
        [
            like.new_zeros(rows, like.shape[1]) if grad is None else grad
            for grad, rows in zip(grads, parts, strict=True)
        ]
    )


class _Pool(torch.autograd.Function):
    """Its inputs are each feature's weights, and then the tables."""

    @staticmethod
    def forward(
        ctx: Any, answered: Sequence[Answered], output: Output, *inputs: Tensor | None
    ) -> tuple[Tensor, ...]:
        like, parts = answered[0].lane.like, answered[0].route.parts
        out = empty_table(output.shape, like.dtype, like.device)
        for _, route, answers in answered:
            ops._pool_answers_(route.handle, answers, out)
        if any(ctx.needs_input_grad):
            # Not as saved tensors, as a hook that copied a handle would lose its route.
            learns_weights = any(ctx.needs_input_grad[2:][: len(parts)])
            ctx.answered = [
                each if learns_weights else each._replace(answers=None) for each in answered
            ]
            ctx.results = list(map(_describe, output.features))
            ctx.forms = [
                [
                    form_of(w, t.sparse, t.fused)
                    for t, w in zip(lane.tables, lane.weights, strict=True)
                ]
                for lane, _, _ in answered
            ]
            ctx.set_materialize_grads(False)
        return (out,) if len(parts) == 1 else tuple(out.unsafe_split_with_sizes(parts))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if (answered := ctx.answered) is None:
            raise RuntimeError(
                "Trying to backward through the graph a second time, but a sharded lookup has "
                "freed its ids; specify retain_graph=True"
            )
        ctx.answered = answered if keeps_graph() else None
        joined, of_tables = _join(grads, answered[0].route.parts), []
        for each, forms in zip(answered, ctx.forms, strict=True):
            lane, own = each.lane, _own_gradients(None, forms)
            if lane.peers:
                hold_back_hooks(lane.weights)
            if joined is not None and lane.like.requires_grad:
                summing = partial(_sum, each, forms, ctx.results, grads, joined)
                if lane.peers:
                    BackwardPass.current().add(lane.peers, *attempt(summing))
                else:
                    own = _own_gradients(summing(), forms)
            of_tables += own
        of_weights: list[Tensor | None] = [None] * len(grads)
        if joined is not None and answered[0].answers is not None:
            flat: Any = sum(ops._routed_weights_grad(r.handle, joined, a) for _, r, a in answered)
            shapes = [result.weights_shape for result in ctx.results]
            for i, part in enumerate(flat.split([shape.numel() for shape in shapes])):
                if ctx.needs_input_grad[2 + i] and grads[i] is not None:
                    of_weights[i] = part.view(shapes[i])
        return None, None, *of_weights, *of_tables


_record = direct_apply(_Pool)


def pool(answered: Sequence[Answered], output: Output) -> tuple[Tensor, ...]:
    """Each feature's result."""
    weights = [bags.weights for _, bags in output.features]
    return _record(answered, output, *weights, *(w for each in answered for w in each.lane.weights))
