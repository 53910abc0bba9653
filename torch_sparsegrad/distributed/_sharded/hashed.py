"""A hash table whose keys are shared out. A key lives where its line of counters does."""

import math
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor

from ..._base.bags import Bags
from ..._base.library import ops
from ...nn._eviction import Optimizers, most_recent
from ...nn._hash_embedding_bag import HashEmbeddingBag
from ...nn._key_index import Entries, KeyIndex
from .table import ShardedTable

_SPARE_DEVIATIONS = 8


def rows_for_shard(max_rows: int, lines: int, shards: int) -> int:
    """A shard's share of a full table, and so much slack that chance does not exceed it."""
    share = max_rows * (-(-lines // shards) / lines if lines else 1 / shards)
    return min(max_rows, math.ceil(share + _SPARE_DEVIATIONS * (math.sqrt(share) + 2)))


class ShardedHashTable(ShardedTable, HashEmbeddingBag):
    """`max_rows` is for all ranks together. `num_keys` and `num_refused` are this rank's."""

    if TYPE_CHECKING:
        _lines: int  # of counters, over all ranks

    def _counter_layout(self) -> tuple[int, int]:
        return self._lines, self._peers.size

    def _whole_rows(self) -> int:
        return rows_for_shard(self.max_rows, *self._counter_layout()) * self._peers.size

    def _own_rows(self) -> range:
        return range(self._peers.rank, self._whole_rows(), self._peers.size)

    def _owners(self, keys: Tensor) -> Tensor:
        return ops._number_keys(keys, None, *self._counter_layout())[0] % self._peers.size

    def _resolve(self, bags: Bags) -> Bags:
        return bags  # the owners do it

    def _stand_ins(self) -> dict[Any, Any]:
        counters = self._counters.new_empty(self._lines, self._counters.shape[1], device="meta")
        index = KeyIndex(self.padding_key, "meta")
        return super()._stand_ins() | {self._counters: counters, self._row_index: index}

    def full_weight(self) -> NoReturn:
        raise TypeError("a sharded hash table has no whole weight; items() gives its keys and rows")

    def reset_parameters(self) -> None:
        """Forgets every key."""
        HashEmbeddingBag.evict(self, None, keep=0)
        self._trust_weight()

    def _meet(self, doing: str, work: Any) -> Any:
        self._check_world()
        self._peers.carrier(self.weight.device)
        return self._peers.together(f"{doing} of table #{self._number}", work)

    def items(self) -> tuple[Tensor, Tensor]:
        """Those of all ranks. It is a collective, for tables that fit."""
        keys, rows = map(self._peers.concatenate, self._meet("items()", super().items))
        keys, order = keys.sort()
        return keys, rows[order]

    def evict(
        self,
        optimizers: Optimizers,
        *,
        idle_lookups: int | None = None,
        zero: bool = False,
        keep: int | None = None,
    ) -> Tensor:
        """It is a collective, and returns the keys that all ranks have removed."""
        self._meet(
            f"evict({idle_lookups=}, {zero=}, {keep=})",
            lambda: self._check_eviction(optimizers, idle_lookups, keep),
        )
        removed = super().evict(optimizers, idle_lookups=idle_lookups, zero=zero, keep=keep)
        return self._peers.concatenate(removed).sort().values

    def _most_recent(self, entries: Entries, among: Tensor, count: int) -> Tensor:
        """The ranks count their keys by time, and compare only those of the time at the edge."""
        if count == 0:
            return torch.zeros_like(among)
        times, counts = entries.last_seen[among].unique(return_counts=True)
        times, counts = self._peers.concatenate(torch.stack([times, counts], 1)).unbind(1)
        times, order = times.sort(descending=True)
        counts = counts[order]
        if counts.sum() <= count:
            return among
        edge = times[counts.cumsum(0) > count][0]
        room = count - int(counts[times > edge].sum())
        tied = most_recent(entries, among & (entries.last_seen == edge), room)
        chosen = self._peers.concatenate(entries.keys[tied]).sort().values[:room]
        return among & (entries.last_seen > edge) | tied & torch.isin(entries.keys, chosen)
