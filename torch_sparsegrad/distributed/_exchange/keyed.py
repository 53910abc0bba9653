"""A lookup in sharded hash tables. Keys travel with their counts, and owners give them rows.

It admits the keys that one process would on the joined batch, within `max_rows` for all ranks.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._base.library import ops
from ..._ranks.parcels import Bytes, Parcel
from ..._ranks.post import reaches_all
from ..._tables.hash_index import MAX_KEYS, changing_keys, hash_arguments
from .lanes import FACTS, KEYS, Lane, Queries, Route, key_type

_LOW_HALF = 2**32 - 1


class KeyedRequest:
    """For the hash tables of one lane. `matrix_of` has the position of each among its weights."""

    def __init__(self, lane: Lane, tables: Sequence[Any], matrix_of: Mapping[int, int]) -> None:
        self._lane, self._tables, self._matrix_of = lane, tables, matrix_of
        self._hashed = hash_arguments(lane.weights, tables, matrix_of)
        self._is_given = [False] * len(tables)
        self._requests = [lane.like.new_empty(0, 2, dtype=torch.int64)]

    def number(self, feature_tables: list[int], ids: Tensor, offsets: Tensor | None) -> Tensor:
        """Turns a stack's input into ids that a route takes, which count the entries so far."""
        arguments = self._lane.weights, *self._hashed, feature_tables, ids, offsets
        numbers, requests = ops._number_keys(*arguments)
        self._requests.append(requests)
        for table in set(feature_tables) - {-1}:
            self._is_given[table] = True
        return numbers

    def describe(self) -> str:
        when_full = [table.when_full for table in self._tables]
        return f", which admit keys: {self._hashed.admits}, and when full {when_full}"

    def parcels(self, route: Route) -> list[Parcel]:
        lane, words = self._lane, torch.cat(self._requests)[route.keys]
        distinct = torch.bincount(words[:, 1] >> 32, minlength=len(self._tables))
        held = distinct.new_tensor([table.num_keys for table in self._tables])
        facts = torch.stack([held, distinct, distinct.new_tensor(self._is_given)])
        return [
            Parcel(lane.label + KEYS, words, route.num_keys),
            Parcel(lane.label + FACTS, facts.repeat(lane.shards, 1, 1), [1] * lane.shards),
        ]

    def _admit(self, is_trial: bool) -> tuple[Tensor, list[Tensor]]:
        keys, counts = self._words[:, 0], self._words[:, 1] & _LOW_HALF
        given = keys, counts, self._sizes, self._quotas, is_trial
        with changing_keys:
            return ops._admit_keys_(self._lane.weights, *self._hashed, *given)

    def decide(self, arrived: dict[int, Bytes]) -> None:
        """The owner's first part, which changes nothing. It is a collective only while a table or
        one of its shards may fill up, which all ranks see alike."""
        lane, tables, device = self._lane, self._tables, self._lane.like.device
        self._received = arrived[lane.label + KEYS]
        words = self._received.read(torch.int64, device, -1, 2)
        self._labels, self._order = (words[:, 1] >> 32).sort(stable=True)
        self._words, self._quotas = words[self._order], [MAX_KEYS] * len(tables)
        facts = arrived[lane.label + FACTS].read(torch.int64, device, lane.shards, 3, len(tables))
        held, distinct, givers = facts.sum(0)
        self._sizes = self._labels.bincount(minlength=len(tables)).where(givers > 0, -1).tolist()
        room = held.new_tensor([table.max_rows for table in tables]) - held
        shard_room = held.new_tensor([len(table._own_rows()) for table in tables]) - facts[:, 0]
        is_tight = (distinct > room.minimum(shard_room.amin(0))).tolist()
        if tight := [t for t, admits in enumerate(self._hashed.admits) if admits and is_tight[t]]:
            self._share_out_room(tight, room.clamp(min=0).tolist(), shard_room.t().tolist())

    def _share_out_room(self, tight: list[int], room: list[int], own_room: list[Any]) -> None:
        new_keys, peers = self._admit(is_trial=True)[1], self._lane.peers
        assert peers is not None
        offers = {
            t: (len(new_keys[t]), new_keys[t].sort()[0][: room[t] + 1].tolist()) for t in tight
        }
        everyones = peers.gather(offers)
        for t in tight:
            needs, table = [each[t][0] for each in everyones], self._tables[t]
            for need, free in ((sum(needs), room[t]), *zip(needs, own_room[t], strict=True)):
                if need > free and table.when_full == "raise":
                    message = (
                        f"a sharded hash table is full: {need} new key(s) need a row, but max_rows "
                        f"is {table.max_rows}, of which {free} are free for them. Call evict, or "
                        "raise max_rows or min_count, or pass when_full='skip'"
                    )
                    raise reaches_all(RuntimeError(message))
            if sum(needs) > room[t]:
                first_out = sorted(key for each in everyones for key in each[t][1])[room[t]]
                self._quotas[t] = sum(key < first_out for key in offers[t][1])

    def resolve(self) -> Queries:
        """The owner's second part. It returns the lane's key of each row, or -1 if it has none."""
        lane, (rows, _) = self._lane, self._admit(is_trial=False)
        firsts = [
            lane.first_keys[self._matrix_of[i]] + t._first_row for i, t in enumerate(self._tables)
        ]
        keys = (self._labels.new_tensor(firsts)[self._labels] + rows).masked_fill_(rows < 0, -1)
        keys = torch.empty_like(keys).index_copy_(0, self._order, keys)
        return Queries(keys.to(key_type(lane.num_keys)), None, self._received.counts(16))
