"""The sharded lookup: fetch each distinct row once, and pool locally."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from ..._base.bags import Feature, listed
from ..._base.library import ops
from ..._gradient.forms import form_of
from ..._gradient.lookup import look_up_many
from .._peers import attempt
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


def _recorder(stack: Stack, table: int, keys: Tensor) -> Callable[[Tensor], None]:
    def record(rows: Tensor) -> None:
        gradient, rows.grad = rows.grad, None
        if gradient is not None:
            records = BackwardPass.current().records_for(stack.peers)
            records.append(Record(stack, table, keys, gradient))

    return record


def _pool(stack: Stack, route: Route, rows: Tensor, has_padding: bool) -> Sequence[Tensor]:
    """The fetched rows stand in for each table, as a fused leaf whose gradient is recorded."""
    stand_ins = []
    for i, table in enumerate(stack.tables):
        stand_ins.append(rows.detach())
        if table.weight.requires_grad and torch.is_grad_enabled():
            hook = _recorder(stack, i, route.keys)
            stand_ins[-1].requires_grad_().register_post_accumulate_grad_hook(hook)
    padding = len(rows) - 1 if has_padding else None
    features = [Feature(t, bags._replace(padding_idx=padding)) for t, bags in route.features]
    return look_up_many(stand_ins, [form_of(each, True, True) for each in stand_ins], features)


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
        return [
            _route(s, members, features)
            for s, members in zip(stacks, by_kind.values(), strict=True)
        ]

    routes, error = attempt(route_all)
    outputs: dict[int, Tensor] = {}
    for i, stack in enumerate(stacks):
        keys = None if routes is None else routes[i].keys
        exchange = Exchange.open(
            stack.peers, f"a lookup in {stack.name}", keys, stack.shard_rows, error
        )
        rows = exchange.fetch(stack.read)
        assert routes is not None
        if routes[i].features:
            pooled = _pool(stack, routes[i], rows, exchange.has_padding)
            outputs.update(zip(routes[i].order, pooled, strict=True))
    return [outputs[i] for i in range(len(outputs))]
