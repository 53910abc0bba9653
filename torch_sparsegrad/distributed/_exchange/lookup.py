"""The sharded lookup: route the ids, fetch the answers, and pool those.

All tables of a call share one exchange. The callers run inside `Peers.sharing_errors`.
"""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from ..._base.bags import UNPOOLED, Bags, Feature, listed, stack_sizes
from ..._base.library import ops
from ..._gradient.modes import require_no_transform
from .._parcels import Parcel
from .._peers import Peers
from .._tampering import audit_if_asked, header_notes
from .keyed import KeyedRequest
from .lanes import Lane, Route, Table, kind_of
from .pooling import Answered, Output, pool


class Request(NamedTuple):
    """What a lookup asks of one lane's owners."""

    lane: Lane
    route: Route
    keyed: KeyedRequest | None = None


def _fetch(peers: Peers, requests: Sequence[Request]) -> list[Answered]:
    """Two collectives: the header with the queries, and the answers."""
    shared = [request for request in requests if request.lane.peers]
    tables = [table for request in shared for table in request.lane.tables]
    names = [lane.name + (keyed.describe() if keyed else "") for lane, _, keyed in shared]
    questions = [
        parcel
        for lane, route, keyed in shared
        for parcel in (keyed.parcels() if keyed else route.parcels(lane.label))
    ]
    notes = header_notes(tables) if peers.size > 1 else ()
    doing, device = f"a lookup in {', and '.join(names)}", shared[0].lane.like.device
    opening = peers.meet(doing, None, notes, questions, device=device)
    if peers.size > 1:
        audit_if_asked(tables, peers, opening.notes)
    replies, counts = [], []
    for lane, route, keyed in shared:
        queries = keyed.resolve(opening.arrived) if keyed else lane.queries_in(opening.arrived)
        own = [lane.answer(queries.keys, queries.lengths), *([queries.keys] if keyed else [])]
        replies += [Parcel(lane.label, values, queries.counts) for values in own]
        counts += [route.num_queries] * len(own)
    received, answered = iter(peers.swap(replies, counts)), []
    for lane, route, keyed in requests:
        answers = next(received) if lane.peers else lane.answer(route.keys, route.lengths)
        if keyed:  # the gradients go to the rows that the keys have now
            route = route._replace(keys=next(received))
            if keyed.error:
                raise keyed.error
        answered.append(Answered(lane, route, answers))
    return answered


def _check(tables: Sequence[Table], inputs: object) -> None:
    weights = [table._parameter() for table in tables]
    require_no_transform("a sharded table", (weights, inputs))


def look_up_features(
    peers: Peers,
    tables: Sequence[Table],
    features: Sequence[Feature],
    slots: Sequence[tuple[int, int | None]],
) -> list[Tensor]:
    """Each feature's result.

    `slots` has the features that any rank may give: each one's table, and its place in `features`.
    """
    _check(tables, features)
    by_kind: dict[object, list[int]] = {}
    for i, table in enumerate(tables):
        if table._peers:
            table._require_declared_shape()
        by_kind.setdefault(kind_of(table), []).append(i)
    requests, orders = [], []
    for members in by_kind.values():
        lane, within = Lane([tables[i] for i in members]), {t: i for i, t in enumerate(members)}
        own_slots = [(within[table], place) for table, place in slots if table in within]
        order = [place for _, place in own_slots if place is not None]
        if not lane.is_keyed:
            order.sort()  # so that an error counts the features as the caller does
        own = [Feature(within[features[i].table], features[i].bags) for i in order]
        requests.append(_request(lane, own, [(t, place is not None) for t, place in own_slots]))
        orders.append((order, own))
    outputs: dict[int, Tensor] = {}
    for answered, (order, own) in zip(_fetch(peers, requests), orders, strict=True):
        if own:
            shape = sum(answered.route.parts), answered.lane.like.shape[1]
            outputs.update(zip(order, pool([answered], Output(shape, own)), strict=True))
    return [
        outputs[i].view(*bags.ids.shape, outputs[i].shape[1])
        if bags.mode == UNPOOLED
        else outputs[i]
        for i, (_, bags) in enumerate(features)
    ]


def _request(lane: Lane, features: list[Feature], slots: list[tuple[int, bool]]) -> Request:
    for _, bags in features:
        if bags.ids.device != lane.like.device:
            raise ValueError(
                f"input is on {bags.ids.device}, but the table is on {lane.like.device}"
            )
    if lane.is_keyed:
        keyed = KeyedRequest(lane, features, slots)
        return Request(lane, keyed.route, keyed)
    # Unpooled padding reads its stored row, so it is left out only of the gradient.
    read = [(t, b._replace(padding_idx=None) if b.mode == UNPOOLED else b) for t, b in features]
    routed = ops._route_features(lane.like, lane.rows, *listed(read), lane.shards, lane.may_pool)
    return Request(lane, Route.of(routed, lane.shards))


def look_up_stack(
    peers: Peers,
    tables: Sequence[Table],
    layouts: Sequence[str],
    ids: Tensor,
    offsets: Tensor | None,
    weights: Tensor | None,
) -> Tensor:
    """`tables` has one of each matrix. In a sharded one's layout, tables start at shard 0."""
    _check(tables, weights)
    requests = []
    for table, layout in zip(tables, layouts, strict=True):
        lane = Lane([table])
        routed = ops._route_stack(
            lane.like, lane.rows[0], layout, ids, offsets, weights, lane.shards, lane.may_pool
        )
        requests.append(Request(lane, Route.of(routed, lane.shards)))
    shape = requests[0].route.parts[0], stack_sizes(layouts[0])[1]
    whole_input = Feature(0, Bags(ids, offsets, weights, layouts[0]))
    return pool(_fetch(peers, requests), Output(shape, [whole_input]))[0]
