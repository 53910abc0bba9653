"""Pools the answers of a sharded lookup. Its backward pass sums, and leaves the sums to be sent."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._base.bags import UNPOOLED, Bags
from ..._base.library import ops
from ..._base.memory import empty_table
from ..._base.torch_internals import fills_grad
from ..._gradient.forms import Form, form_of, require_same_numbering
from ..._gradient.lookup import Grads, Lookup
from ..._ranks.peers import attempt
from .backward import BackwardPass, Shipment, gradient_of, hold_back_hooks
from .lanes import Lane, Queries, Route


class Answered(NamedTuple):
    lane: Lane
    route: Route
    answers: Tensor | None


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


class RoutedLookup(Lookup):
    """Fills one matrix of this shape: a lane's features end to end, or a stack's result.

    Its matrices are the weights of all its lanes.
    """

    def __init__(
        self, answered: list[Answered], shape: tuple[int, int], features: list[tuple[int, Bags]]
    ) -> None:
        self._answered, self._shape, self._sizes = answered, shape, answered[0].route.parts
        self._read = [table for table, _ in features]
        self.weights = [bags.weights for _, bags in features]
        self.parts = [(table, i) for i, table in enumerate(self._read)]
        lanes = [each.lane for each in answered]
        pairs = (pair for lane in lanes for pair in zip(lane.tables, lane.weights, strict=True))
        self.forms = [form_of(weight, table) for table, weight in pairs]
        ids, _, _, mode, _, padding = features[0][1]
        self._unpadded = (
            ids.reshape(-1) != padding if mode == UNPOOLED and padding is not None else None
        )
        self._entries = [bags.ids.numel() for _, bags in features]

    def needed_for_weights(self, learned: Sequence[bool]) -> set[int]:
        return set()  # it has the answers

    def run(self, matrices: Sequence[Tensor]) -> Sequence[Tensor]:
        out = empty_table(self._shape, matrices[0].dtype, matrices[0].device)
        for _, route, answers in self._answered:
            ops._pool_answers_(route.handle, answers, out)
        if not any(each is not None and each.requires_grad for each in self.weights):
            self._answered = [each._replace(answers=None) for each in self._answered]
        return [out] if len(self._sizes) == 1 else out.unsafe_split_with_sizes(self._sizes)

    def weights_gradients(self, grads: Grads, wanted: Sequence[bool], matrices: Any) -> Grads:
        if (joined := _join(grads, self._sizes)) is None:
            return grads
        flat: Any = sum(ops._routed_weights_grad(r.handle, joined, a) for _, r, a in self._answered)
        parts = flat.split(self._entries)
        return [
            p if w and g is not None else None for p, w, g in zip(parts, wanted, grads, strict=True)
        ]

    def matrix_gradients(self, grads: Grads, wanted: Sequence[bool]) -> Grads:
        joined = _join(grads, self._sizes)
        of_tables: list[Tensor | None] = []
        for lane, route, _ in self._answered:
            forms = self.forms[len(of_tables) :][: len(lane.tables)]
            own = _own_gradients(None, forms)
            if lane.peers:
                hold_back_hooks(lane.weights)
            if joined is not None and lane.like.requires_grad:
                summing = partial(self._sum, lane, route, forms, grads, joined)
                if lane.peers:
                    BackwardPass.current().add(lane.peers, *attempt(summing))
                else:
                    own = _own_gradients(summing(), forms)
            of_tables += own
        return of_tables

    def _sum(
        self, lane: Lane, route: Route, forms: Sequence[Form], grads: Grads, joined: Tensor
    ) -> Shipment | None:
        wanted = _wanted(lane, forms)
        counts = [g is not None and wanted[t] for t, g in zip(self._read, grads, strict=True)]
        used = {table for table, own in zip(self._read, counts, strict=True) if own}
        if not used:
            return None
        if (rows := self._unpadded) is not None:  # whatever the gradient is there, even NaN
            joined = joined.where(rows[:, None], 0)
        elif not all(counts):  # a row of zeros would count as an update
            flags, sizes = (joined.new_tensor(e, dtype=torch.int64) for e in (counts, route.parts))
            rows = flags.bool().repeat_interleave(sizes)
        if rows is not None:
            route = route._replace(keys=ops._drop_unused_keys(route.handle, route.keys, rows))
        scale = 1 / lane.shards if lane.peers and lane.tables[0].average_gradients else 1.0
        is_used = [table in used for table in range(len(forms))]
        return Shipment(lane, route, is_used, *ops._sum_queries(route.handle, joined, scale))
