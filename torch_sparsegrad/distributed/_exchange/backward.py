"""Sends gradients to their rows' owners, once, at the end of a backward pass.

An exchange inside backward would hang, or mix tables up, whenever the ranks' graphs differ. One in
`step()` would hide an infinity from the loss scaler. So backward only records.
"""

import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ..._base.bags import Bags
from ..._base.library import ops
from ..._base.memory import sum_dtype
from ..._base.torch_internals import after_backward, current_backward
from ..._gradient.deferred import DeferredGradient, Ledger, terms_of
from ..._gradient.forms import Form, table_gradient
from ..._gradient.terms import Term, any_dense, merge_rows, no_rows, sum_to_rows
from .._peers import Peers, attempt
from .rows import Exchange, count_by_owner
from .stack import Stack

if TYPE_CHECKING:
    from .._modules import ShardedEmbeddingBag

_NO_STACK = -1


class Record(NamedTuple):
    """The gradient of one table's lookup, in terms of positions among the fetched keys."""

    stack: Stack
    table: int
    keys: Tensor
    gradient: Tensor
    refusal: str | None  # raised at the end, when the other ranks can be told


class BackwardPass:
    """What is left to do when the running backward pass ends."""

    # The engine alone holds each one, so a pass that fails leaves nothing behind.
    _running: ClassVar["weakref.WeakValueDictionary[int, BackwardPass]"] = (
        weakref.WeakValueDictionary()
    )

    def __init__(self) -> None:
        self._groups: dict[str, tuple[Peers, list[Record]]] = {}
        self.afterwards: dict[int, Callable[[], None]] = {}  # run in the order of their keys

    @classmethod
    def current(cls) -> "BackwardPass":
        new = cls()
        found = cls._running.setdefault(current_backward(), new)
        if found is new:
            after_backward(new._finish)
        return found

    def records_for(self, peers: Peers) -> list[Record]:
        """Asking makes this rank take part in the group's exchange, even with nothing to send."""
        return self._groups.setdefault(peers.name, (peers, []))[1]

    @torch.no_grad()
    def _finish(self) -> None:
        for name in sorted(self._groups):
            _deliver_all(*self._groups[name])
        after_backward(self._run_afterwards)  # and so after DistributedDataParallel's own ending

    @torch.no_grad()
    def _run_afterwards(self) -> None:
        for key in sorted(self.afterwards):
            self.afterwards[key]()


def _sum_by_key(records: Sequence[Record]) -> Term:
    parts = []
    for stack, table, keys, gradient, refusal in records:
        if refusal:
            raise RuntimeError(f"a sharded table's gradient arrives in weight.grad, so {refusal}")
        terms = terms_of(gradient)
        if stack.tables[table].average_gradients and stack.peers.size > 1:
            terms = [
                t._replace(grad=t.grad.to(sum_dtype(t.grad.dtype)) / stack.peers.size)
                for t in terms
            ]
        summed = sum_to_rows(terms, gradient.shape, keep_precision=True)
        parts.append(Term(summed.grad, Bags(ops.gather(keys, summed.rows()))))
    return merge_rows(parts, stack.peers.size * stack.shard_rows)


def _may_overflow(values: Tensor, peers: Peers) -> bool:
    """Whether a value, or its sum with the other ranks', may fail to be finite."""
    if values.numel() == 0 or peers.size == 1:
        return False
    return not bool((torch.stack(values.aminmax()) * peers.size).isfinite().all())


class Offer(NamedTuple):
    """What a rank says of itself in a round's header."""

    rows: int  # for the rank that reads this
    stack_id: int
    has_more: int
    overflows: int


def _deliver_all(peers: Peers, records: list[Record]) -> None:
    """One round for each stack that any rank has a gradient for. Each offers its lowest."""
    pending: dict[int, list[Record]] = {}
    for record in sorted(records, key=lambda record: record.stack.id):
        pending.setdefault(record.stack.id, []).append(record)
    overflowed, more = False, True
    arrived: dict[ShardedEmbeddingBag, list[Term]] = {}
    while more:
        offered, mine = next(iter(pending.items()), (_NO_STACK, []))
        summed, error = attempt(partial(_sum_by_key, mine)) if mine else (None, None)
        sent, overflows = [0] * peers.size, False
        if summed is not None:
            sent = count_by_owner(summed.rows(), peers, mine[0].stack.shard_rows)
            overflows = _may_overflow(summed.grad, peers)
        notes = (offered, len(pending) > 1, overflows)
        offers = [
            Offer(*each) for each in peers.meet("the end of a backward pass", error, sent, notes)
        ]
        stack_ids = {offer.stack_id for offer in offers} - {_NO_STACK}
        if not stack_ids:
            break
        more = len(stack_ids) > 1 or any(offer.has_more for offer in offers)
        overflowed = overflowed or any(offer.overflows for offer in offers)
        stack = Stack.by_id(peers, min(stack_ids))
        if summed is None or offered != stack.id:
            weight = stack.tables[0].weight
            mine, sent, summed = [], [0] * peers.size, no_rows(weight, sum_dtype(weight.dtype))
        pending.pop(stack.id, None)
        received = [offer.rows if offer.stack_id == stack.id else 0 for offer in offers]
        exchange = Exchange(peers, summed.rows(), stack.shard_rows, sent, received)
        for table, term in _by_table(stack, exchange.rows, exchange.deliver(summed.grad), mine):
            arrived.setdefault(table, []).append(term)
    _accumulate(arrived, overflowed)


def _by_table(
    stack: Stack, rows: Tensor, values: Tensor, mine: list[Record]
) -> Iterator[tuple["ShardedEmbeddingBag", Term]]:
    """A table that any rank's loss used gets a gradient on all, if only an empty one."""
    named = {record.table for record in mine}
    used = [i in named for i in range(len(stack.tables))]
    if len(used) == 1:
        used = [True]
    elif stack.peers.size > 1:
        votes = torch.tensor(used, dtype=torch.int32, device=rows.device)
        dist.all_reduce(votes, group=stack.peers.group)
        used = votes.tolist()
    for is_used, (table, own_rows, positions) in zip(used, stack.split(rows), strict=True):
        if is_used and table.weight.requires_grad:
            own_values = values if positions is None else ops.gather(values, positions)
            yield table, Term(own_values, Bags(own_rows))


def _accumulate(arrived: dict["ShardedEmbeddingBag", list[Term]], overflowed: bool) -> None:
    """Through autograd, which adds to what `.grad` holds, and runs the weights' hooks."""
    if not arrived:
        return
    gradients = [gradient_of(t.weight, terms, t.sparse, t.fused) for t, terms in arrived.items()]
    torch.autograd.backward([table.weight for table in arrived], gradients)
    for table in arrived:
        if overflowed and table.weight.grad is not None:
            _flag_overflow(table.weight)
        if table._peers.size > 1:
            table._witness.saw_gradient(table.weight.grad)


def gradient_of(weight: Tensor, terms: list[Term], sparse: bool, fused: bool) -> Tensor:
    sparse = sparse and not any_dense(terms)
    return table_gradient(Form(weight.shape, weight.dtype, sparse, fused), terms).to(weight.dtype)


def _flag_overflow(weight: Tensor) -> None:
    """Only a deferred gradient can tell the loss scaler to skip without spoiling a row."""
    assert weight.grad is not None
    ledger = Ledger(terms_of(weight.grad), overflowed=True)
    weight.grad = DeferredGradient.of(ledger, weight.shape, weight.dtype, weight.device)
