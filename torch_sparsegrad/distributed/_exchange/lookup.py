"""The sharded lookup: route the ids, fetch the answers, and pool those.

All tables of a call share one exchange. The callers run inside `Peers.sharing_errors`.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, cast

from torch import Tensor

from ..._base.bags import HAS_HOLES, UNPOOLED, Bags, listed
from ..._base.library import ops
from ..._gradient.modes import require_no_transform
from ..._ranks.parcels import Parcel
from ..._ranks.peers import Peers
from ..._tables.plan import Plan
from ..._tables.table import Table
from .._tampering import audit_if_asked, header_notes
from .keyed import KeyedRequest
from .lanes import Lane, Route, kind_of
from .pooling import Answered, RoutedLookup

Arrays = Sequence[Tensor | None]


class Request(NamedTuple):
    """What a lookup asks of one lane's owners."""

    lane: Lane
    route: Route
    keyed: KeyedRequest | None = None


def _fetch(requests: Sequence[Request]) -> list[Answered]:
    """Two collectives: the header with the queries, and the answers."""
    shared = [request for request in requests if request.lane.peers]
    peers = cast(Peers, shared[0].lane.peers)
    tables = [table for request in shared for table in request.lane.tables]
    names = [lane.name + (keyed.describe() if keyed else "") for lane, _, keyed in shared]
    questions = [
        parcel
        for lane, route, keyed in shared
        for parcel in (keyed.parcels(route) if keyed else route.parcels(lane.label))
    ]
    notes = header_notes(tables) if peers.size > 1 else ()
    doing, device = f"a lookup in {', and '.join(names)}", shared[0].lane.like.device
    opening = peers.meet(doing, None, notes, questions, device=device)
    if peers.size > 1:
        audit_if_asked(tables, peers, opening.notes)
    for _, _, keyed in shared:
        if keyed:
            keyed.decide(opening.arrived)
    replies, counts = [], []
    for lane, route, keyed in shared:
        queries = keyed.resolve() if keyed else lane.queries_in(opening.arrived)
        own = [lane.answer(queries.keys, queries.lengths), *([queries.keys] if keyed else [])]
        replies += [Parcel(lane.label, values, queries.counts) for values in own]
        counts += [route.num_queries] * len(own)
    received, answered = iter(peers.swap(replies, counts)), []
    for lane, route, keyed in requests:
        answers = next(received) if lane.peers else lane.answer(route.keys, route.lengths)
        if keyed:  # the gradients go to the rows that the keys have now
            route = route._replace(keys=next(received))
        answered.append(Answered(lane, route, answers))
    return answered


def look_up(
    plan: Plan, tables: Sequence[Table], hash_tables: Sequence[Table], arrays: Arrays
) -> Sequence[Tensor]:
    """The plan's results, where some of `tables`, which has one of each matrix, are sharded."""
    require_no_transform("a sharded table", ([table._parameter() for table in tables], arrays))
    if plan.widths:
        return _look_up_stack(plan, tables, hash_tables, *arrays)
    features = [
        (each.matrix, Bags._make((*arrays[3 * i : 3 * i + 3], *each[1:4])))
        for i, each in enumerate(plan.features)
    ]
    return _look_up_features(tables, features)


def _look_up_features(tables: Sequence[Table], features: list[tuple[int, Bags]]) -> list[Tensor]:
    """Every table joins a lane, as another rank may have a feature that this one lacks."""
    by_kind: dict[object, list[Table]] = {}
    for table in dict.fromkeys(tables):
        if table._shard:
            table._require_declared_shape()
        by_kind.setdefault(kind_of(table), []).append(table)
    requests, members = [], []
    for lane in map(Lane, by_kind.values()):
        within = {table: i for i, table in enumerate(lane.tables)}
        own = {
            i: (within[tables[t]], b) for i, (t, b) in enumerate(features) if tables[t] in within
        }
        requests.append(_request(lane, list(own.values())))
        members.append(own)
    outputs: dict[int, Tensor] = {}
    for answered, own in zip(_fetch(requests), members, strict=True):
        if own:
            shape = sum(answered.route.parts), answered.lane.like.shape[1]
            lookup = RoutedLookup([answered], shape, list(own.values()))
            outputs.update(zip(own, lookup.record(answered.lane.weights), strict=True))
    return [
        outputs[i].view(*bags.ids.shape, outputs[i].shape[1])
        if bags.mode == UNPOOLED
        else outputs[i]
        for i, (_, bags) in enumerate(features)
    ]


def _request(lane: Lane, features: list[tuple[int, Bags]]) -> Request:
    for _, bags in features:
        if bags.ids.device != lane.like.device:
            raise ValueError(
                f"input is on {bags.ids.device}, but the table is on {lane.like.device}"
            )
    # Unpooled padding reads its stored row, so it is left out only of the gradient.
    read = [(t, b._replace(padding_idx=None) if b.mode == UNPOOLED else b) for t, b in features]
    keyed, rows = None, lane.rows
    if lane.is_keyed:  # to the route, each feature is a table of its own entries
        keyed = KeyedRequest(lane, lane.tables, dict(enumerate(range(len(lane.tables)))))
        rows = [bags.ids.numel() * lane.shards for _, bags in features]
        for i, (t, bags) in enumerate(features):
            ids = keyed.number([t], bags.ids.reshape(-1, 1), None).view(bags.ids.shape)
            padding = None if lane.tables[t].padding_key is None else HAS_HOLES
            read[i] = i, bags._replace(ids=ids, padding_idx=padding)
    routed = ops._route_features(lane.like, rows, *listed(read), lane.shards, lane.may_pool)
    return Request(lane, Route.of(routed, lane.shards), keyed)


def _look_up_stack(
    plan: Plan, tables: Sequence[Table], hash_tables: Sequence[Table], *given: Any
) -> Sequence[Tensor]:
    requests = []
    for matrix, table in enumerate(tables):
        lane, (ids, offsets, weights) = Lane([table]), given
        keyed, rows = None, lane.rows[0]
        if lane.is_keyed:
            own = {
                t: i for i, t in enumerate(t for t, m in plan.hash_matrices.items() if m == matrix)
            }
            keyed = KeyedRequest(
                lane, [hash_tables[t] for t in own], dict.fromkeys(own.values(), 0)
            )
            by_position = {each.position: own.get(each.hash_table, -1) for each in plan.features}
            feature_tables = [by_position.get(i, -1) for i in range(plan.num_inputs)]
            ids, rows = keyed.number(feature_tables, ids, offsets), ids.numel() * lane.shards
        arrays, handle = (ids, offsets, weights), plan.handle(lane.like)
        routed = ops._route_stack(
            lane.like, rows, handle, matrix, *arrays, lane.shards, lane.may_pool
        )
        requests.append(Request(lane, Route.of(routed, lane.shards), keyed))
    shape = requests[0].route.parts[0], plan.num_columns
    lookup = RoutedLookup(_fetch(requests), shape, [(0, Bags._make((*given, "sum", False, None)))])
    return lookup.record([table._parameter() for table in tables])
