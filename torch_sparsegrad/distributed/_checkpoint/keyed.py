"""A hash table in a checkpoint. Each shard's rows are stored as they lie, with each one's key."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..._base.reserved import reservation_of
from ...nn._eviction import reset_state
from ...nn._hash_state import index_of, take_index
from ...nn._key_index import Entries
from .row_blocks import ById, Fill, Stored, as_matrix
from .storage import Reader

Table = Any  # a HashEmbeddingBag, sharded or not


class Census(NamedTuple):
    """One shard's numbers."""

    rows: int  # no later one is in use
    keys: int
    refused: int

    @classmethod
    def of(cls, table: Table) -> "Census":
        return cls(table._row_index.end, table.num_keys, table.num_refused)


class StoredKeys(NamedTuple):
    """All of a hash table but its weight."""

    by_row: Stored  # as KeyIndex.by_row gives it
    counters: Stored
    census: list[Census]
    seed: int
    now: int
    min_count: int

    @classmethod
    def parse(cls, fields: Sequence[Any]) -> "StoredKeys":
        by_row, counters, census, *facts = fields
        return cls(Stored(*by_row), Stored(*counters), [Census(*each) for each in census], *facts)

    def entries(self, reader: Reader, shard: int) -> Iterator[Entries]:
        """A block at a time."""
        for first, block in self.by_row.read_shard(reader, shard):
            rows = (block[:, 1] >= 0).nonzero()[:, 0]
            yield Entries(block[rows, 0], rows + first, block[rows, 1])

    def items(self, reader: Reader, weight: Stored, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """The keys and rows of all shards."""
        place = _Places(self, reader, range(weight.shards))
        rows = torch.empty(len(place.entries.keys), weight.width, dtype=dtype, device="cpu")
        place.fill(rows, weight, reader)
        return place.entries.keys, rows


class _Places:
    """Gives the keys of some stored shards rows from 0 on, or those that they had."""

    def __init__(
        self,
        stored: StoredKeys,
        reader: Reader,
        shards: range,
        owner: Table | None = None,
        keeps_rows: bool = False,
    ) -> None:
        """With an `owner`, it takes only the keys of that table's shard."""
        none = torch.empty(0, dtype=torch.int64, device="cpu")
        parts, self._spans, count = [Entries(none, none, none)], {}, 0
        for shard in shards:
            start = count
            for part in stored.entries(reader, shard):
                if owner is not None:
                    part = part.select(owner._owners(part.keys) == owner._peers.rank)
                parts.append(part)
                count += len(part.keys)
            self._spans[shard] = slice(start, count)
        keys, self._sources, last_seen = map(torch.cat, zip(*parts, strict=True))
        self._targets = self._sources if keeps_rows else torch.arange(count, device="cpu")
        self.entries = Entries(keys, self._targets, last_seen)

    def fill(self, values: Tensor, stored: Stored, reader: Reader) -> None:
        for shard, span in self._spans.items():
            sources, targets = self._sources[span], self._targets[span]
            for first, block in stored.read_shard(reader, shard):
                bounds = torch.searchsorted(
                    sources, sources.new_tensor([first, first + len(block)])
                )
                own = slice(*bounds.tolist())
                as_matrix(values)[targets[own]] = block[sources[own] - first].to(values)


class KeyedLoad:
    """It checks and allocates when it is made, and changes nothing until `begin`."""

    def __init__(self, name: str, table: Table, stored: StoredKeys, reader: Reader) -> None:
        self._table, self._stored, own = table, stored, table._own_rows()
        if (total := sum(each.keys for each in stored.census)) > table.max_rows:
            raise ValueError(
                f"the checkpoint {reader.path} does not fit: the hash table {name} has {total} "
                f"keys there, but max_rows is {table.max_rows} here"
            )
        lines, shards = table._counter_layout()
        has_same_lines = stored.counters.rows == lines
        self._is_same = stored.by_row.shards == shards and (has_same_lines or shards == 1)
        sources = stored.by_row.shards_for(own.start, shards if has_same_lines else 1)
        keeps_rows = self._is_same and stored.census[own.start].rows <= len(own)
        self.placement = _Places(stored, reader, sources, table if shards > 1 else None, keeps_rows)
        if (count := len(self.placement.entries.keys)) > len(own):
            raise ValueError(
                f"{count} of the keys of the hash table {name} belong to rank {own.start}, which "
                f"has room for {len(own)}; raise max_rows"
            )
        device = table.weight.device
        self._index = index_of(table, Entries(*(e.to(device) for e in self.placement.entries)))
        del self.placement.entries
        # Counts that were kept for another setting mean nothing here.
        self._keeps_counts = has_same_lines and stored.min_count == table.min_count
        counters = Fill(stored.counters, ById(range(own.start, lines, shards)), table._counters)
        self.fills = [counters] if self._keeps_counts else []

    def begin(self) -> None:
        table, stored, rank = self._table, self._stored, self._table._own_rows().start
        take_index(table, self._index)
        refused = [each.refused for each in stored.census]
        table.num_refused = refused[rank] if self._is_same else sum(refused) * (rank == 0)
        table.seed, table._row_index.now = stored.seed, stored.now
        if not self._keeps_counts:
            table._clear_counts()

    def end(self, optimizers: Sequence[Optimizer]) -> None:
        """torch's optimizers may hold state of the keys that were here before."""
        index, weight = self._table._row_index, self._table.weight
        for optimizer in optimizers:
            states = optimizer.state.get(weight, {}).values()
            if any(isinstance(s, Tensor) and s.dim() and not reservation_of(s) for s in states):
                later = torch.arange(index.end, len(weight), device=index.free.device)
                reset_state(optimizer, weight, torch.cat([index.free, later]))
