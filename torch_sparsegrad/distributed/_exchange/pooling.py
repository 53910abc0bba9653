"""Pools the answers of a sharded lookup, and in backward queues each query's gradient."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._base.bags import UNPOOLED, Bags
from ..._base.library import ops
from ..._base.torch_internals import fills_grad
from ..._gradient.forms import Form, form_of, require_same_numbering
from ..._gradient.lookup import Grads, Lookup
from ..._ranks.peers import attempt
from .backward import BackwardPass, Shipment, gradient_of, hold_back_hooks
from .groups import TableGroup
from .queries import Route


class Answered(NamedTuple):
    group: TableGroup
    route: Route  # whose `answers` are filled


def _wanted(group: TableGroup, forms: Sequence[Form]) -> list[bool]:
    """Returns, for each table, whether the running backward pass needs its gradient.

    Raises if a gradient is needed in a way that the exchange cannot provide.
    """
    wanted = []
    for table, weight, form in zip(group.tables, group.weights, forms, strict=True):
        is_own = weight is table._parameter() and weight.is_leaf
        fills = fills_grad(weight) if group.peers else True
        refusal = None
        if group.peers and not is_own:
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
    """Returns the gradients of a group of replicated tables, which need no exchange."""
    if shipment is None:
        return [None] * len(forms)
    terms = shipment.group.terms_by_table([shipment.route.own], shipment.sums[1:])
    return [
        gradient_of(form, own) if used else None
        for form, own, used in zip(forms, terms, shipment.used, strict=True)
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
    """A lookup whose answers have arrived, as autograd records it.

    It pools into one output tensor: a group's features end to end, or a stack's result. The
    `matrices` that its methods take are the weights of all its groups.
    """

    def __init__(self, answered: list[Answered], features: list[tuple[int, Bags]]) -> None:
        self._answered, self._sizes = answered, answered[0].route.parts
        self._read = [table for table, _ in features]
        self.weights = [bags.weights for _, bags in features]
        self.parts = [(table, i) for i, table in enumerate(self._read)]
        groups = [each.group for each in answered]
        pairs = (pair for group in groups for pair in zip(group.tables, group.weights, strict=True))
        self.forms = [form_of(weight, table) for table, weight in pairs]
        ids, _, _, mode, _, padding = features[0][1]
        self._unpadded = (
            ids.reshape(-1) != padding if mode == UNPOOLED and padding is not None else None
        )
        self._entries = [bags.ids.numel() for _, bags in features]

    def needed_for_weights(self, learned: Sequence[bool]) -> set[int]:
        return set()  # the saved answers take the place of the tables

    def run(self, matrices: Sequence[Tensor]) -> Sequence[Tensor]:
        routes = [route for _, route in self._answered]
        out = ops._pool_answers([r.handle for r in routes], [r.answers[2] for r in routes])
        if not any(each is not None and each.requires_grad for each in self.weights):
            self._answered = [Answered(g, r._replace(answers=())) for g, r in self._answered]
        return [out] if len(self._sizes) == 1 else out.unsafe_split_with_sizes(self._sizes)

    def weights_gradients(self, grads: Grads, wanted: Sequence[bool], matrices: Any) -> Grads:
        if (joined := _join(grads, self._sizes)) is None:
            return grads
        routes = [route for _, route in self._answered]
        flat: Any = sum(ops._routed_weights_grad(r.handle, joined, r.answers[2]) for r in routes)
        parts = flat.split(self._entries)
        return [
            p if w and g is not None else None for p, w, g in zip(parts, wanted, grads, strict=True)
        ]

    def matrix_gradients(self, grads: Grads, wanted: Sequence[bool]) -> Grads:
        joined = _join(grads, self._sizes)
        of_tables: list[Tensor | None] = []
        for group, route in self._answered:
            forms = self.forms[len(of_tables) :][: len(group.tables)]
            own = _own_gradients(None, forms)
            if group.peers:
                hold_back_hooks(group.weights)
            if joined is not None and group.like.requires_grad:
                summing = partial(self._sum, group, route, forms, grads, joined)
                if group.peers:
                    BackwardPass.current().add(group.peers, *attempt(summing))
                else:
                    own = _own_gradients(summing(), forms)
            of_tables += own
        return of_tables

    def _sum(
        self, group: TableGroup, route: Route, forms: Sequence[Form], grads: Grads, joined: Tensor
    ) -> Shipment | None:
        wanted = _wanted(group, forms)
        counts = [g is not None and wanted[t] for t, g in zip(self._read, grads, strict=True)]
        used = {table for table, own in zip(self._read, counts, strict=True) if own}
        if not used:
            return None
        if (rows := self._unpadded) is not None:  # drop the padding's gradient, even if it is NaN
            joined = joined.where(rows[:, None], 0)
        # Drop the features that the loss did not use, as a gradient of zeros would still count as
        # an update of their rows.
        elif not all(counts):
            flags, sizes = (joined.new_tensor(e, dtype=torch.int64) for e in (counts, route.parts))
            rows = flags.bool().repeat_interleave(sizes)
        if rows is not None:
            keys = [route.others.keys, route.own.keys]
            route = route.with_keys(*ops._drop_unused_keys(route.handle, keys, rows))
        scale = 1 / group.shards if group.peers and group.tables[0].average_gradients else 1.0
        is_used = [table in used for table in range(len(forms))]
        return Shipment(group, route, is_used, *ops._sum_queries(route.handle, joined, scale))
