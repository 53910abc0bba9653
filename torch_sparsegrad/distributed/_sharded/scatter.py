"""Makes each rank's part of a whole table, from rank 0's rows and a block at a time."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._base.library import ops
from ..._base.reserved import zeros_on_demand
from ..._table import block_rows
from ...nn._key_index import Entries, KeyIndex
from .._parcels import Parcel
from .._peers import Peers
from .hashed import rows_for_shard


def _from_rank_0(peers: Peers, parts: list[Tensor] | None, like: Tensor, count: int) -> Tensor:
    """Rank 0 has a part for each rank. This rank's has `count` rows."""
    values = like[:0] if parts is None else torch.cat(parts).to(like.device)
    sent = [0] * peers.size if parts is None else [len(part) for part in parts]
    return peers.swap([Parcel(1, values, sent)], [[count, *[0] * (peers.size - 1)]])[0]


def scatter_rows(peers: Peers, whole: Tensor, shard: Tensor) -> None:
    """Fills `shard` with the rows `rank, rank + world, ...` of rank 0's `whole`."""
    size, world = -(-block_rows(whole.shape[1]) // peers.size), peers.size
    for first in range(0, -(-len(whole) // world), size):
        block, own = whole[first * world : (first + size) * world], shard[first : first + size]
        parts = [block[rank::world] for rank in range(world)] if peers.rank == 0 else None
        own.copy_(_from_rank_0(peers, parts, shard, len(own)))


class HashShard(NamedTuple):
    weight: Tensor
    counters: Tensor
    index: KeyIndex

    @classmethod
    def empty(cls, table: Any, peers: Peers, device: torch.device) -> "HashShard":
        lines, words = table._counters.shape
        rows = rows_for_shard(table.max_rows, lines, peers.size)
        weight = zeros_on_demand((rows, table.embedding_dim), table.weight.dtype, device)
        counters = zeros_on_demand((-(-lines // peers.size), words), torch.int64, device)
        return cls(weight, counters, KeyIndex(table.padding_key, device))


def entries_by_owner(table: Any, peers: Peers, rows_a_shard: int) -> list[Entries]:
    entries = table._row_index.entries()
    owners = ops._number_keys(entries.keys, None, len(table._counters), peers.size)[0] % peers.size
    parts = [entries.select(owners == rank) for rank in range(peers.size)]
    if (most := max(len(part.keys) for part in parts)) > rows_a_shard:
        raise ValueError(
            f"{most} of a hash table's keys belong to one rank, which has room for {rows_a_shard}; "
            "raise max_rows"
        )
    return parts


def scatter_keys(peers: Peers, table: Any, parts: list[Entries] | None, shard: HashShard) -> None:
    """Only rank 0 has `parts`."""
    counts = peers.gather([len(part.keys) for part in parts or ()])[0]
    count, size = counts[peers.rank], -(-block_rows(table.embedding_dim) // peers.size)
    pairs = [torch.stack([part.keys, part.last_seen], 1) for part in parts] if parts else None
    keys, last_seen = _from_rank_0(peers, pairs, shard.index.slots, count).unbind(1)
    shard.index.replace(Entries(keys, torch.arange(count, device=keys.device), last_seen))
    for first in range(0, max(counts), size):
        own = shard.weight[:count][first : first + size]
        blocks = [table.weight[p.rows[first : first + size]] for p in parts] if parts else None
        own.copy_(_from_rank_0(peers, blocks, shard.weight, len(own)))
    own_lines = len(range(peers.rank, len(table._counters), peers.size))
    if peers.gather(table._row_index.now)[0] > 0:  # or else none has counted, and pages stay free
        scatter_rows(peers, table._counters, shard.counters[:own_lines])
