"""Sends gradients to the ranks that own their rows, once, at the end of a backward pass.

An exchange inside backward would hang, or mix tables up, whenever the ranks' graphs differ. An
exchange in `step()` would hide an infinity from the loss scaler. So backward only sums the gradient
of each query. Each sum travels with its query, so an owner need not remember what it was asked.
"""

import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from ..._base.shards import ShardGradient
from ..._base.torch_internals import after_backward, current_backward, gradient_hooks
from ..._gradient.deferred import DeferredGradient, Ledger, terms_of
from ..._gradient.forms import Form, table_gradient
from ..._gradient.terms import Term
from ..._ranks.channel import NOTES, Payload, joined
from ..._ranks.peers import Peers
from ..._tables.table import Table
from .groups import TableGroup
from .queries import FACTS, SUMS, Route, received_queries


class Shipment(NamedTuple):
    """The gradient of one lookup in one group of tables."""

    group: TableGroup
    route: Route
    used: list[bool]  # for each table, whether the loss depends on it
    # A gradient for each query: one tensor for the queries to other ranks, and one for the queries
    # to this rank.
    sums: list[Tensor]
    may_overflow: Tensor

    def payloads(self) -> dict[int, Payload]:
        group, payloads = self.group, self.route.payloads(self.group.label)
        payloads[group.label + SUMS] = Payload(self.sums[0], self.route.num_queries)
        if len(self.used) > 1:
            votes = torch.tensor([self.used] * group.shards, dtype=torch.int64, device="cpu")
            payloads |= group.facts_payload(votes)
        return payloads


class _Outbox:
    """The gradients that this rank will send within one process group, and its first error."""

    def __init__(self, peers: Peers) -> None:
        self.peers = peers
        self.shipments: list[Shipment] = []
        self.error: Exception | None = None

    def deliver(self) -> None:
        """Exchanges the gradients, and adds those of this rank's rows to the weights' `.grad`."""
        shipments, self.shipments = self.shipments, []
        by_label: dict[int, list[Payload]] = {}
        may_overflow = None
        for shipment in shipments:
            for label, payload in shipment.payloads().items():
                by_label.setdefault(label, []).append(payload)
            own = shipment.may_overflow
            may_overflow = own if may_overflow is None else may_overflow + own.to(may_overflow)
        payloads = {label: joined(each) for label, each in by_label.items()}
        meeting = self.peers.meet(
            "the end of a backward pass", self.error, (), payloads, may_overflow
        )
        arrived: dict[Tensor, tuple[Table, list[Term]]] = {}
        for group in TableGroup.each_in(meeting.arrived, self.peers):
            kept = [each for each in shipments if each.group.label == group.label]
            for table, terms in _terms_for(group, meeting.arrived, kept):
                arrived.setdefault(table._parameter(), (table, []))[1].extend(terms)
        del shipments, by_label, payloads
        _accumulate(arrived, overflowed=any(meeting.note(NOTES - 1)))


class BackwardPass:
    """What is left to do when the running backward pass ends."""

    # Only the autograd engine holds these objects, so a pass that fails leaves nothing behind.
    _running: ClassVar["weakref.WeakValueDictionary[int, BackwardPass]"] = (
        weakref.WeakValueDictionary()
    )

    def __init__(self) -> None:
        self._outboxes: dict[str, _Outbox] = {}
        self.afterwards: dict[int, Callable[[], None]] = {}  # run in the order of their keys

    @classmethod
    def current(cls) -> "BackwardPass":
        new = cls()
        found = cls._running.setdefault(current_backward(), new)
        if found is new:
            after_backward(new._finish)
        return found

    def join(self, peers: Peers) -> _Outbox:
        """Makes this rank take part in the group's exchange, even with nothing to send."""
        return self._outboxes.setdefault(peers.name, _Outbox(peers))

    def add(self, peers: Peers, shipment: Shipment | None, error: Exception | None) -> None:
        """Queues a shipment. An error waits until the pass ends, when all ranks can raise it."""
        if shipment or error:
            outbox = self.join(peers)
            outbox.error = outbox.error or error
            outbox.shipments += [shipment] if shipment else []

    @torch.no_grad()
    def _finish(self) -> None:
        for name in sorted(self._outboxes):
            self._outboxes[name].deliver()
        # Queued again, so that it runs after DDP's final callback.
        after_backward(self._run_afterwards)

    @torch.no_grad()
    def _run_afterwards(self) -> None:
        for key in sorted(self.afterwards):
            self.afterwards[key]()


def _terms_for(
    group: TableGroup, arrived: dict[int, Payload], own: Sequence[Shipment]
) -> Iterator[tuple[Table, list[Term]]]:
    """Yields each table of the group that gets a gradient, with that gradient's terms.

    A table that any rank's loss used gets a gradient on every rank, if only an empty one.
    """
    queries, sums = [each.route.own for each in own], [each.sums[1] for each in own]
    if group.shards > 1:
        queries.append(received_queries(arrived, group.label, group.like.device)[0])
        sums.append(arrived[group.label + SUMS].values.to(group.like.device))
    used = [True]
    if len(group.tables) > 1:
        votes = arrived[group.label + FACTS].values.tolist()
        used = list(map(any, zip(*votes, strict=True)))
    by_table = zip(group.tables, group.terms_by_table(queries, sums), used, strict=True)
    for table, terms, is_used in by_table:
        if is_used and table._parameter().requires_grad:
            yield table, terms


def _accumulate(arrived: dict[Tensor, tuple[Table, list[Term]]], overflowed: bool) -> None:
    """Delivers the gradients through autograd, which adds them to `.grad` and runs the hooks."""
    if not arrived:
        return
    gradients = [
        gradient_of(Form(weight.shape, weight.dtype, table.sparse, table.fused), terms)
        for weight, (table, terms) in arrived.items()
    ]
    torch.autograd.backward(list(arrived), gradients)
    for weight, (table, _) in arrived.items():
        if overflowed and weight.grad is not None:
            _flag_overflow(weight)
        if table._shard.peers.size > 1:
            table._shard.history.saw_gradient(weight.grad)
            _flag_shard(weight.grad)


def gradient_of(form: Form, terms: list[Term]) -> Tensor:
    """Builds a table's gradient in the given form, from terms that have ids.

    The caller must be the terms' only owner, as a deferred gradient keeps them without a copy.
    """
    if form.sparse and form.fused:
        return DeferredGradient.of(Ledger(terms), form.shape, form.dtype, terms[0].grad.device)
    return table_gradient(form, terms).to(form.dtype)


def _flag_shard(gradient: Tensor | None) -> None:
    """Makes a shard's gradient refuse its norm, which clipping would take for the table's."""
    if isinstance(gradient, DeferredGradient):
        gradient.ledger.is_shard = True
    elif gradient is not None:
        gradient.__class__ = ShardGradient


def _flag_overflow(weight: Tensor) -> None:
    """Replaces `weight.grad` with a deferred gradient that is marked as overflowed.

    Only a deferred gradient can make the loss scaler skip the step without an infinity in a row.
    """
    assert weight.grad is not None
    ledger = Ledger(terms_of(weight.grad), overflowed=True)
    weight.grad = DeferredGradient.of(ledger, weight.shape, weight.dtype, weight.device)


class _UnlessNone(NamedTuple):
    """Wraps a user's hook on a sharded weight, to skip the None that the lookup gives autograd."""

    hook: Callable[[Tensor], Tensor | None]

    def __call__(self, gradient: Tensor | None) -> Tensor | None:
        return None if gradient is None else self.hook(gradient)


class _UnlessEarly(NamedTuple):
    """Wraps a post-accumulate hook, so that it runs only once the gradient has been delivered."""

    hook: Callable[[Tensor], None]
    early_pass: int

    def __call__(self, weight: Tensor) -> None:
        if current_backward() != self.early_pass:
            self.hook(weight)


def hold_back_hooks(weights: Sequence[Tensor]) -> None:
    """Keeps the weights' gradient hooks from running until the exchange has given a gradient."""
    for before, after in map(gradient_hooks, weights):
        before.update({k: _UnlessNone(h) for k, h in before.items() if type(h) is not _UnlessNone})
        for key, hook in after.items():
            own = hook.hook if type(hook) is _UnlessEarly else hook
            after[key] = _UnlessEarly(own, current_backward())
