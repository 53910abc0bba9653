"""A lookup in sharded hash tables. Keys travel with their counts, and owners give them rows.

It admits the keys that one process would on the joined batch, within `max_rows` for all ranks.
csrc/exchange/key_requests.h has the form of a request.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._base.library import ops
from ..._ranks.channel import Payload, reaches_all
from ..._ranks.peers import Peers
from ..._tables.hash_index import MAX_KEYS, changing_keys, hash_arguments
from .groups import TableGroup
from .queries import FACTS, KEYS, Route


class KeyRequests:
    """One lookup's key requests, for the hash tables of one group.

    `matrix_of` maps each table's position to that of its matrix among the group's weights. Each
    rank numbers its keys and calls `payloads` as an asker, and then calls `decide` and `resolve` as
    an owner.
    """

    def __init__(
        self, group: TableGroup, tables: Sequence[Any], matrix_of: Mapping[int, int]
    ) -> None:
        self._group, self._tables = group, tables
        self._hashed = hash_arguments(group.weights, tables, matrix_of)
        self._feature_tables: list[int] = []
        self._numbered: list[tuple[Tensor, Tensor]] = []  # the requests, and the features' sizes
        self._quotas = [MAX_KEYS] * len(tables)

    def number_stack(
        self, feature_tables: list[int], ids: Tensor, offsets: Tensor | None
    ) -> Tensor:
        """Turns a stack's keys into ids that a route takes, and records a request for each."""
        self._feature_tables += feature_tables
        return self._number(self._hashed.indexes[::2], feature_tables, 0, ids, offsets)

    def number_feature(self, table: int, ids: Tensor) -> Tensor:
        """Does the same as `number_stack` for one feature's keys, of any shape."""
        self._feature_tables.append(table)
        index = self._hashed.indexes[2 * table]
        return self._number([index], [0], table, ids.reshape(-1, 1), None).view(ids.shape)

    def _number(
        self, indexes: list[Tensor], of_features: list[int], first: int, *given: Tensor | None
    ) -> Tensor:
        shards = self._group.shards
        numbers, requests, sizes = ops._number_keys(indexes, of_features, first, shards, *given)
        self._numbered.append((requests, sizes))
        return numbers

    def payloads(self, route: Route) -> dict[int, Payload]:
        """Returns the route's payloads, with requests in place of keys, and the tables' report."""
        group = self._group
        if not self._numbered:
            nothing = group.like.new_empty(0, 2, dtype=torch.int64)
            self._numbered.append((nothing, nothing[:, 0]))
        numbered, sizes = (
            each[0] if len(each) == 1 else torch.cat(each)
            for each in zip(*self._numbered, strict=True)
        )
        asked = numbered, [route.others.keys, route.own.keys], group.may_pool
        (others, self._own), reports = ops._list_requests_(
            group.weights, *self._hashed, *asked, self._feature_tables, sizes, group.shards
        )
        requests = {group.label + KEYS: Payload(others, route.num_keys)}
        return route.payloads(group.label) | requests | group.facts_payload(reports)

    def decide(self, arrived: dict[int, Payload]) -> None:
        """Decides how many new keys this rank may admit, without changing any table.

        This is a collective only while a table or one of its shards may fill up. All ranks have the
        same reports, so they agree on when that is.
        """
        group, device = self._group, self._group.like.device
        self._requests = [arrived[group.label + KEYS].values.to(device), self._own]
        reports = arrived[group.label + FACTS].values
        max_rows = [table.num_embeddings for table in self._tables]
        disputed, self._read, tight, absent = ops._survey_tables(
            self._hashed.indexes, max_rows, reports, self._requests
        )
        peers = group.peers or Peers.alone()
        if disputed:
            # A table that has failed its checks is reported as disputed. A trial raises its error.
            peers.together(f"checking {group.name}", lambda: self._resolve(is_trial=True))
            message = (
                f"the ranks are out of step: in {group.name}, they differ in whether they admit "
                "keys, or in when_full. Every rank must build the same tables, and be in the same "
                "mode: train() or eval(), and with or without gradients"
            )
            raise reaches_all(RuntimeError(message))
        if tight and any(peers.meet(f"filling {group.name}", notes=[absent]).note(0)):
            held = reports.sum(0).view(len(max_rows), -1)[:, 0].tolist()
            self._share_out_room({t: max(max_rows[t] - held[t], 0) for t in tight}, peers)

    def _share_out_room(self, rooms: dict[int, int], peers: Peers) -> None:
        """Sets this rank's quotas so that the smallest new keys get the free rows, or raises.

        `rooms` has the free rows, over all ranks, of each table that may fill up.
        """
        new_keys, tables = self._resolve(is_trial=True)[1], self._tables
        offers = {
            t: (
                len(new_keys[t]),
                len(tables[t]._own_rows()) - tables[t].num_keys,
                new_keys[t].sort()[0][: room + 1].tolist(),
            )
            for t, room in rooms.items()
        }
        everyones = peers.gather(offers)
        for t, room in rooms.items():
            needs, own_rooms, smallest = zip(*(each[t] for each in everyones), strict=True)
            for need, free in ((sum(needs), room), *zip(needs, own_rooms, strict=True)):
                if need > free and tables[t].when_full == "raise":
                    message = (
                        f"a sharded hash table is full: {need} new key(s) need a row, but max_rows "
                        f"is {tables[t].max_rows}, of which {free} are free for them. Call evict, "
                        "or raise max_rows or min_count, or pass when_full='skip'"
                    )
                    error = RuntimeError(message)
                    raise reaches_all(error) if self._group.peers else error
            if sum(needs) > room:
                first_out = sorted(key for keys in smallest for key in keys)[room]
                self._quotas[t] = sum(key < first_out for key in smallest[peers.rank])

    def _resolve(self, is_trial: bool) -> tuple[list[Tensor], list[Tensor]]:
        group = self._group
        key_type = torch.int32 if group.num_keys < 2**31 else torch.int64
        given = self._requests, self._read, group.first_keys, self._quotas, key_type, is_trial
        with changing_keys:
            return ops._resolve_requests_(group.weights, *self._hashed, *given)

    def resolve(self) -> list[Tensor]:
        """Admits keys. Returns the rows of the others' requests and of this rank's, as the group's
        keys, with -1 for a key that has no row."""
        return self._resolve(is_trial=False)[0]
