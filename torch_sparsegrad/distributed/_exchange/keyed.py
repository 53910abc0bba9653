"""A lookup in sharded hash tables. Keys travel with their counts, and owners give them rows.

It admits the keys that one process would: feature by feature, and within `max_rows` for all ranks.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..._base.bags import HAS_HOLES, Feature, listed
from ..._base.commit import commit
from ..._base.library import ops
from .._parcels import Bytes, Parcel
from .._post import reaches_all
from .lanes import FACTS, KEYS, Lane, Queries, Route, key_type

_LOW_HALF = 2**32 - 1


class _Newcomers(NamedTuple):
    """One feature's keys that have no row yet, and have occurred often enough for one."""

    keys: Tensor  # ascending
    counts: Tensor


class KeyedRequest:
    """`slots` has each feature that any rank may give: its table, and whether this rank does."""

    def __init__(
        self, lane: Lane, features: Sequence[Feature], slots: Sequence[tuple[int, bool]]
    ) -> None:
        self._lane, self._slots = lane, slots
        self.error: Exception | None = None  # to be raised once the exchange has ended
        self._trains = [table._changes_on_lookup() for table in lane.tables]
        given = [slot for slot, (_, is_given) in enumerate(slots) if is_given]
        none = lane.like.new_empty(0, dtype=torch.int64)
        keys, counts, numbered = [none], [none], []
        for i, (slot, (t, bags)) in enumerate(zip(given, features, strict=True)):
            table = lane.tables[t]
            ids, own = ops._number_keys(bags.ids, table.padding_key, *table._counter_layout())
            holes = None if table.padding_key is None else HAS_HOLES
            numbered.append((i, bags._replace(ids=ids, padding_idx=holes)))
            keys.append(bags.ids.reshape(-1))
            counts.append(own + (slot << 32))
        rows = [len(each) * lane.shards for each in keys[1:]]
        routed = ops._route_features(lane.like, rows, *listed(numbered), lane.shards, False)
        self.route = Route.of(routed, lane.shards)
        self._words = torch.stack([torch.cat(each)[self.route.keys] for each in (keys, counts)], 1)

    def describe(self) -> str:
        when_full = [table.when_full for table in self._lane.tables]
        return f", which admit keys: {self._trains}, and when full {when_full}"

    def parcels(self) -> list[Parcel]:
        lane = self._lane
        distinct = torch.bincount(self._words[:, 1] >> 32, minlength=len(self._slots))
        facts = [table.num_keys for table in lane.tables] + [given for _, given in self._slots]
        told = torch.cat([distinct.new_tensor(facts), distinct]).repeat(lane.shards, 1)
        return [
            Parcel(lane.label + KEYS, self._words, self.route.num_keys),
            Parcel(lane.label + FACTS, told, [1] * lane.shards),
        ]

    def resolve(self, arrived: dict[int, Bytes]) -> Queries:
        """The owner's part. It returns the lane's key of each row, which is negative for none."""
        lane, received = self._lane, arrived[self._lane.label + KEYS]
        words = received.read(torch.int64, lane.like.device, -1, 2)
        totals = arrived[lane.label + FACTS].read(torch.int64, words.device, lane.shards, -1).sum(0)
        held, givers, distinct = (
            each.tolist() for each in totals.split([len(lane.tables), *[len(self._slots)] * 2])
        )
        slots, order = (words[:, 1] >> 32).sort(stable=True)
        parts = words[order].split(torch.bincount(slots, minlength=len(self._slots)).tolist())
        rounds: list[list[int]] = []  # each has one feature of a table at most
        seen = [0] * len(lane.tables)
        room = [table.max_rows - count for table, count in zip(lane.tables, held, strict=True)]
        slack = list(room)  # negative if the table may fill up, which all ranks then see alike
        for slot, (t, _) in enumerate(self._slots):
            if givers[slot]:
                rounds += [[] for _ in range(seen[t] + 1 - len(rounds))]
                rounds[seen[t]].append(slot)
                seen[t], slack[t] = seen[t] + 1, slack[t] - distinct[slot]
        self._require_room(parts, room, slack)
        rows = [words.new_empty(0)] * len(parts)
        for some in rounds:
            for slot, own in self._resolve_round({s: parts[s] for s in some}, room, slack).items():
                first = lane.first_keys[self._slots[slot][0]]
                rows[slot] = own.long().add(first).masked_fill_(own < 0, -1)
        keys = torch.empty_like(order).index_copy_(0, order, torch.cat([order[:0], *rows]))
        return Queries(keys.to(key_type(lane.num_keys)), None, received.counts(16))

    def _require_room(self, parts: Sequence[Tensor], room: list[int], slack: list[int]) -> None:
        """It changes nothing, and is a collective only while a table is filling up."""
        tables, needed = self._lane.tables, {}
        for t, table in enumerate(tables):
            if self._trains[t] and table.when_full == "raise" and slack[t] < 0:
                own = zip(parts, self._slots, strict=True)
                words = torch.cat([part for part, (reads, _) in own if reads == t])
                rows, _ = table._row_index.see(words[:, 0], False)
                needed[t] = len(self._newcomers(t, words[rows < 0], dry_run=True).keys)
        assert self._lane.peers is not None
        everyones = self._lane.peers.gather(needed) if needed else []
        for t in needed:
            if (total := sum(each[t] for each in everyones)) > room[t]:
                raise reaches_all(tables[t]._full_error(total, room[t]))

    def _resolve_round(
        self, words: dict[int, Tensor], room: list[int], slack: list[int]
    ) -> dict[int, Tensor]:
        tables, rows, waiting = self._lane.tables, {}, {}
        for slot, own in words.items():
            t = self._slots[slot][0]
            rows[slot], absent = tables[t]._row_index.see(own[:, 0], self._trains[t])
            if self._trains[t] and (absent or slack[t] < 0):
                waiting[slot] = self._newcomers(t, own[rows[slot] < 0])
        admitted = self._share_out_room(waiting, room, slack)
        for slot, (keys, counts) in waiting.items():
            t = self._slots[slot][0]
            count = min(admitted[slot], len(tables[t].weight) - tables[t].num_keys)
            if (
                count < len(keys) and tables[t].when_full == "raise"
            ):  # this rank's shard alone is full
                self.error = tables[t]._full_error(len(keys), count)
            tables[t].num_refused += int(counts[count:].sum())
            if count:
                commit(tables[t]._give_rows, keys[:count])
                rows[slot], _ = tables[t]._row_index.see(words[slot][:, 0], False)
        return rows

    def _newcomers(self, t: int, words: Tensor, dry_run: bool = False) -> _Newcomers:
        keys, places = words[:, 0].unique(return_inverse=True)
        counts = torch.zeros_like(keys).index_add_(0, places, words[:, 1] & _LOW_HALF)
        return _Newcomers(*self._lane.tables[t]._frequent(keys, counts, dry_run))

    def _share_out_room(
        self, waiting: dict[int, _Newcomers], room: list[int], slack: list[int]
    ) -> dict[int, int]:
        """How many of each get a row. It is a collective only while a table is filling up."""
        table_of = {slot: self._slots[slot][0] for slot in waiting}
        admitted = {s: len(waiting[s].keys) if slack[t] >= 0 else 0 for s, t in table_of.items()}
        offers = {
            slot: waiting[slot].keys[: room[t]].to("cpu", copy=True)
            for slot, t in table_of.items()
            if slack[t] < 0 < room[t]
        }
        assert self._lane.peers is not None
        everyones = self._lane.peers.gather(offers) if offers else []
        for slot, own in offers.items():
            t = table_of[slot]
            chosen = torch.cat([each[slot] for each in everyones]).sort().values[: room[t]]
            admitted[slot] = int((own <= chosen[-1]).sum()) if len(chosen) else 0
            room[t] -= len(chosen)
        return admitted
