"""The sharded lookup, in stages: route the ids, ask the owners, answer, and pool the answers.

All tables of a call share one exchange of two collectives. The callers run inside
`Peers.sharing_errors`.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

from torch import Tensor

from ..._base.bags import HAS_HOLES, UNPOOLED, Bags, listed
from ..._base.library import ops
from ..._gradient.modes import require_no_transform
from ..._ranks.channel import Meeting, Payload
from ..._ranks.peers import Peers
from ..._tables.plan import Plan
from ..._tables.table import Table
from .._tampering import audit_if_asked, digest_of, is_audit_due
from .groups import TableGroup, kind_of
from .keyed import KeyRequests
from .pooling import Answered, RoutedLookup
from .queries import KEYS, Route, received_queries

Arrays = Sequence[Tensor | None]
_AUDIT_IS_DUE, _ANSWERS_ARE_LARGE, _DIGEST = range(3)  # positions among the meeting's notes
_MOST_JOINED_BYTES = 1 << 20  # past this, copying answers costs more than another collective


class Request(NamedTuple):
    """What a lookup asks of the owners of one group's rows."""

    group: TableGroup
    route: Route
    keyed: KeyRequests | None = None


def _ask(requests: Sequence[Request], peers: Peers) -> Meeting:
    """Sends the queries to their owners.

    Any failure on any rank is raised here on all of them, before a table has changed.
    """
    payloads: dict[int, Payload] = {}
    tables: list[Table] = []
    names, answer_bytes = [], 0
    for group, route, keyed in requests:
        own = keyed.payloads(route) if keyed else route.payloads(group.label)
        if group.peers:
            payloads |= own
            tables += group.tables
            names.append(group.name)
            answer_bytes += route.answers[0].nbytes
        elif keyed:
            keyed.decide(own)
    notes = is_audit_due(tables), answer_bytes > _MOST_JOINED_BYTES
    digest = digest_of(tables[0]) if peers.size > 1 else None
    meeting = peers.meet(f"a lookup in {', and '.join(names)}", None, notes, payloads, digest)
    if peers.size > 1:
        audit_if_asked(tables, peers, any(meeting.note(_AUDIT_IS_DUE)), meeting.note(_DIGEST))
    for group, _, keyed in requests:
        if keyed and group.peers:
            keyed.decide(meeting.arrived)
    return meeting


def _answer(requests: Sequence[Request], peers: Peers, meeting: Meeting) -> list[Answered]:
    """Answers the other ranks' queries, and then this rank's own while those answers travel."""
    replies, rooms, answered = [], [], []
    for group, route, keyed in requests:
        if keyed:  # the gradients will go to the rows that the keys have now
            their_keys, own_keys = keyed.resolve()
            route = route.with_keys(own_keys.new_empty(route.others.keys.shape), own_keys)
        if group.shards > 1:
            queries, counts = received_queries(meeting.arrived, group.label, group.like.device)
            if keyed:
                queries = queries._replace(keys=their_keys)
                replies.append(Payload(their_keys, meeting.arrived[group.label + KEYS].counts))
                rooms.append(Payload(route.others.keys, route.num_keys))
            replies.append(Payload(group.answer(queries), counts))
            rooms.append(Payload(route.answers[0], route.num_queries))
        answered.append(Answered(group, route))
    wait = peers.start_swap(replies, rooms, apart=any(meeting.note(_ANSWERS_ARE_LARGE)))
    for group, route in answered:
        group.answer(route.own, out=route.answers[1])
    wait()
    return answered


def _exchange(requests: Sequence[Request]) -> list[Answered]:
    peers = cast(Peers, next(each.group.peers for each in requests if each.group.peers))
    return _answer(requests, peers, _ask(requests, peers))


def look_up(
    plan: Plan, tables: Sequence[Table], hash_tables: Sequence[Table], arrays: Arrays
) -> Sequence[Tensor]:
    """Returns the plan's results when some tables are sharded. `tables` has one for each matrix."""
    require_no_transform("a sharded table", ([table._parameter() for table in tables], arrays))
    if plan.widths:
        return _look_up_stack(plan, tables, hash_tables, *arrays)
    features = [
        (each.matrix, Bags._make((*arrays[3 * i : 3 * i + 3], *each[1:4])))
        for i, each in enumerate(plan.features)
    ]
    return _look_up_features(tables, features)


def _look_up_features(tables: Sequence[Table], features: list[tuple[int, Bags]]) -> list[Tensor]:
    """Looks up features that each have their own bags, given as (index in `tables`, bags).

    Even a table that no feature reads joins a group, as another rank may have a feature for it.
    """
    by_kind: dict[object, list[Table]] = {}
    for table in dict.fromkeys(tables):
        if table._shard:
            table._require_declared_shape()
        by_kind.setdefault(kind_of(table), []).append(table)
    requests, members = [], []
    for group in map(TableGroup, by_kind.values()):
        within = {table: i for i, table in enumerate(group.tables)}
        own = {
            i: (within[tables[t]], b) for i, (t, b) in enumerate(features) if tables[t] in within
        }
        requests.append(_route_features(group, list(own.values())))
        members.append(own)
    outputs: dict[int, Tensor] = {}
    for answered, own in zip(_exchange(requests), members, strict=True):
        if own:
            lookup = RoutedLookup([answered], list(own.values()))
            outputs.update(zip(own, lookup.record(answered.group.weights), strict=True))
    return [
        outputs[i].view(*bags.ids.shape, outputs[i].shape[1])
        if bags.mode == UNPOOLED
        else outputs[i]
        for i, (_, bags) in enumerate(features)
    ]


def _route_features(group: TableGroup, features: list[tuple[int, Bags]]) -> Request:
    for _, bags in features:
        if bags.ids.device != group.like.device:
            raise ValueError(
                f"input is on {bags.ids.device}, but the table is on {group.like.device}; move "
                "the input there"
            )
    # An unpooled lookup returns the padding id's stored row, so only the gradient skips padding.
    read = [(t, b._replace(padding_idx=None) if b.mode == UNPOOLED else b) for t, b in features]
    keyed, rows = None, group.rows
    # The route sees each feature as a table of its own, in which every entry has a row.
    if group.is_keyed:
        keyed = KeyRequests(group, group.tables, dict(enumerate(range(len(group.tables)))))
        rows = [bags.ids.numel() * group.shards for _, bags in features]
        for i, (t, bags) in enumerate(features):
            ids = keyed.number_feature(t, bags.ids)
            padding = None if group.tables[t].padding_key is None else HAS_HOLES
            read[i] = i, bags._replace(ids=ids, padding_idx=padding)
    routed = ops._route_features(group.like, rows, *listed(read), *group.routing)
    return Request(group, Route.of(routed, group.shards), keyed)


@functools.lru_cache(1024)
def _hash_tables_in(plan: Plan, matrix: int) -> tuple[list[int], dict[int, int], list[int]]:
    """Describes the plan's hash tables that have their rows in `matrix`.

    Returns their numbers in the plan, their `matrix_of` for `KeyRequests`, and for each input
    feature the position of its table in that first list, or -1.
    """
    own = [table for table, its_matrix in plan.hash_matrices.items() if its_matrix == matrix]
    place = {table: i for i, table in enumerate(own)}
    by_position = {each.position: place.get(each.hash_table, -1) for each in plan.features}
    feature_tables = [by_position.get(i, -1) for i in range(plan.num_inputs)]
    return own, dict.fromkeys(place.values(), 0), feature_tables


def _look_up_stack(
    plan: Plan, tables: Sequence[Table], hash_tables: Sequence[Table], *given: Any
) -> Sequence[Tensor]:
    (ids, offsets, weights), groups = given, [TableGroup([table]) for table in tables]
    keyed: list[KeyRequests | None] = [None] * len(groups)
    inputs, rows = [ids] * len(groups), [group.rows[0] for group in groups]
    for matrix, group in enumerate(groups):
        if group.is_keyed:
            own, matrix_of, feature_tables = _hash_tables_in(plan, matrix)
            keys = keyed[matrix] = KeyRequests(group, [hash_tables[t] for t in own], matrix_of)
            inputs[matrix] = keys.number_stack(feature_tables, ids, offsets)
            rows[matrix] = ids.numel() * group.shards
    likes, routing = [group.like for group in groups], [group.routing for group in groups]
    routed = ops._route_stack(
        likes, rows, plan.handle(likes[0]), inputs, offsets, weights, *zip(*routing, strict=True)
    )
    requests = list(map(Request, groups, Route.each_of(routed, routing), keyed))
    lookup = RoutedLookup(_exchange(requests), [(0, Bags._make((*given, "sum", False, None)))])
    return lookup.record([table._parameter() for table in tables])
