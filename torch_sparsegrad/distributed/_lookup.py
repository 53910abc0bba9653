"""The sharded lookup: fetch each distinct row once, and pool locally."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._library import ops
from .._ops.collection import embedding_bag_collection
from .._ops.terms import NO_PADDING
from ._backward import BackwardPass, Record
from ._exchange import Exchange
from ._peers import attempt
from ._stack import Stack


class Feature(NamedTuple):
    table: int
    ids: Tensor
    offsets: Tensor | None
    weights: Tensor | None
    closed: bool


class Route(NamedTuple):
    order: list[int]  # which of the caller's features these are
    features: list[Feature]  # with tables counted within the stack, and positions for ids
    keys: Tensor


def _route(stack: Stack, members: list[int], features: Sequence[Feature]) -> Route:
    order = [i for i, feature in enumerate(features) if feature.table in members]
    own = [features[i]._replace(table=members.index(features[i].table)) for i in order]
    device = stack.tables[0].weight.device
    if not own:
        return Route([], [], torch.empty(0, dtype=torch.int64, device=device))
    tables, ids, offsets, weights, closed = zip(*own, strict=True)
    if ids[0].device != device:
        raise ValueError(f"input is on {ids[0].device}, but the table is on {device}")
    sizes = [table.num_embeddings for table in stack.tables]
    padding = [NO_PADDING if t.padding_idx is None else t.padding_idx for t in stack.tables]
    with torch.no_grad():
        keys, positions = ops._route_ids(
            sizes, tables, ids, offsets, weights, closed, padding, stack.peers.size
        )
    return Route(order, [f._replace(ids=p) for f, p in zip(own, positions, strict=True)], keys)


def _recorder(stack: Stack, table: int, keys: Tensor) -> Callable[[Tensor], None]:
    def record(rows: Tensor) -> None:
        gradient, rows.grad = rows.grad, None
        if gradient is not None:
            records = BackwardPass.current().records_for(stack.peers)
            records.append(Record(stack, table, keys, gradient))

    return record


def _pool(stack: Stack, route: Route, rows: Tensor, has_padding: bool) -> list[Tensor]:
    """The fetched rows stand in for each table, as a fused leaf whose gradient is recorded."""
    stand_ins = []
    for i, table in enumerate(stack.tables):
        stand_ins.append(rows.detach())
        if table.weight.requires_grad and torch.is_grad_enabled():
            hook = _recorder(stack, i, route.keys)
            stand_ins[-1].requires_grad_().register_post_accumulate_grad_hook(hook)
    tables, positions, offsets, weights, closed = zip(*route.features, strict=True)
    modes = [table.mode for table in stack.tables]
    padding = [len(rows) - 1 if has_padding else NO_PADDING] * len(modes)
    always = [True] * len(modes)
    return embedding_bag_collection(
        stand_ins, tables, positions, offsets, weights, modes, closed, padding, always, always
    )


def sharded_lookup(
    tables: Sequence[Any], read_features: Callable[[], list[Feature]]
) -> list[Tensor]:
    """`read_features` runs here, so that its errors too reach every rank."""
    by_kind: dict[Any, list[int]] = {}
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
