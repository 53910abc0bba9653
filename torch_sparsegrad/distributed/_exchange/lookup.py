"""The sharded lookup: fetch each distinct row once, and pool locally."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from ..._base.bags import Feature, listed
from ..._base.library import ops
from ..._base.torch_internals import current_backward, direct_apply, fills_grad, gradient_hooks
from ..._gradient.forms import Form
from ..._gradient.lookup import look_up_many
from ..._gradient.modes import require_no_transform
from .._peers import attempt
from .._tampering import audit_if_asked, header_notes
from .backward import BackwardPass, Record
from .rows import Exchange
from .stack import Stack

if TYPE_CHECKING:
    from .._modules import ShardedEmbeddingBag


class Route(NamedTuple):
    order: list[int]  # which of the caller's features these are
    features: list[Feature]  # with tables counted within the stack, and positions for ids
    keys: Tensor


def _route(stack: Stack, members: list[int], features: Sequence[Feature]) -> Route:
    """`members` has the positions of the stack's tables among those that the features name."""
    within = {table: i for i, table in enumerate(members)}
    order = [i for i, feature in enumerate(features) if feature.table in within]
    own = [Feature(within[features[i].table], features[i].bags) for i in order]
    device = stack.tables[0].weight.device
    if not own:
        return Route([], [], torch.empty(0, dtype=torch.int64, device=device))
    if own[0].bags.ids.device != device:
        raise ValueError(f"input is on {own[0].bags.ids.device}, but the table is on {device}")
    sizes = [table.num_embeddings for table in stack.tables]
    with torch.no_grad():
        keys, positions = ops._route_ids(sizes, *listed(own), stack.peers.size)
    located = [
        Feature(t, bags._replace(ids=p)) for (t, bags), p in zip(own, positions, strict=True)
    ]
    return Route(order, located, keys)


class _UnlessNone(NamedTuple):
    """A user's hook on a sharded weight, spared the None that `_Fetched` gives autograd."""

    hook: Callable[[Tensor], Tensor | None]

    def __call__(self, gradient: Tensor | None) -> Tensor | None:
        return None if gradient is None else self.hook(gradient)


class _UnlessEarly(NamedTuple):
    """A hook for after accumulation, which must not run until the gradient has been delivered."""

    hook: Callable[[Tensor], None]
    early_pass: int

    def __call__(self, weight: Tensor) -> None:
        if current_backward() != self.early_pass:
            self.hook(weight)


def _hold_back_hooks(weight: Tensor) -> None:
    before, after = gradient_hooks(weight)
    before.update({k: _UnlessNone(h) for k, h in before.items() if type(h) is not _UnlessNone})
    for key, hook in after.items():
        own = hook.hook if type(hook) is _UnlessEarly else hook
        after[key] = _UnlessEarly(own, current_backward())


class _Fetched(torch.autograd.Function):
    """The fetched rows, standing in for one table. Their gradient is recorded, to be sent later."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, rows: list[Tensor], *source: object) -> Tensor:
        ctx.weight, ctx.source = weight, source
        ctx.set_materialize_grads(False)
        return rows[0].detach()  # in a list, or autograd would take this for a view of an input

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[None, ...]:
        stack, table, keys = ctx.source
        _hold_back_hooks(ctx.weight)
        if gradient is not None:
            record = Record(stack, table, keys, gradient, _refusal(ctx.weight, stack.tables[table]))
            BackwardPass.current().records_for(stack.peers).append(record)
        return None, None, None, None, None


_fetched = direct_apply(_Fetched)


def _refusal(weight: Tensor, table: "ShardedEmbeddingBag") -> str | None:
    """Why the running backward pass cannot give this weight its gradient."""
    if weight is not table.weight or not weight.is_leaf:
        return "a parametrization, or a weight that was swapped for the call, cannot have it"
    if not fills_grad(weight):
        return "torch.autograd.grad cannot return it; call backward()"
    return "create_graph=True cannot differentiate it" if torch.is_grad_enabled() else None


def _pool(stack: Stack, route: Route, rows: Tensor, has_padding: bool) -> Sequence[Tensor]:
    stand_ins = [
        _fetched(table.weight, [rows], stack, i, route.keys) for i, table in enumerate(stack.tables)
    ]
    padding = len(rows) - 1 if has_padding else None
    features = [Feature(t, bags._replace(padding_idx=padding)) for t, bags in route.features]
    forms = [Form(rows.shape, rows.dtype, sparse=True, fused=True)] * len(stand_ins)
    return look_up_many(stand_ins, forms, features)


def sharded_lookup(
    tables: Sequence["ShardedEmbeddingBag"], read_features: Callable[[], list[Feature]]
) -> list[Tensor]:
    """`read_features` runs here, so that its errors too reach every rank."""
    by_kind: dict[object, list[int]] = {}
    for i, table in enumerate(tables):
        table._check_world()
        weight = table.weight
        by_kind.setdefault((weight.shape[1], weight.dtype, weight.device), []).append(i)
    stacks = [Stack([tables[i] for i in members]) for members in by_kind.values()]

    def route_all() -> list[Route]:
        features = read_features()
        require_no_transform("a sharded table", ([table.weight for table in tables], features))
        for table in tables:
            table._require_declared_shape()
        return [
            _route(s, members, features)
            for s, members in zip(stacks, by_kind.values(), strict=True)
        ]

    routes, error = attempt(route_all)
    outputs: dict[int, Tensor] = {}
    for i, stack in enumerate(stacks):
        keys = None if routes is None else routes[i].keys
        is_shared = stack.peers.size > 1
        notes = header_notes(stack.tables) if is_shared and not error else ()
        doing = f"a lookup in {stack.name}"
        exchange = Exchange.open(stack.peers, doing, keys, stack.shard_rows, error, notes)
        if is_shared:
            audit_if_asked(stack.tables, stack.peers, exchange.notes)
        rows = exchange.fetch(stack.read)
        assert routes is not None
        if routes[i].features:
            pooled = _pool(stack, routes[i], rows, exchange.has_padding)
            outputs.update(zip(routes[i].order, pooled, strict=True))
    return [outputs[i] for i in range(len(outputs))]
