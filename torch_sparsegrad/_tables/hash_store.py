"""The store of a hash table: reserved rows, which the hash index assigns to keys."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.optim import Optimizer

from .._base.library import ops
from .._base.reserved import reserve
from .hash_index import Entries, HashIndex, changing_keys
from .store import Array, Change, Contents, Holding, Store, Write, block_rows


def non_zero_rows(weight: Tensor) -> Tensor:
    """Returns a mask of the rows that are not all zero."""
    return torch.cat([block.any(1) for block in weight.split(block_rows(weight.shape))])


def items_in(contents: Contents) -> Iterator[tuple[Tensor, Tensor]]:
    """Yields the keys and rows of all shards, a block at a time."""
    for shard, facts in enumerate(contents.facts):
        if facts["keys"]:
            keys, first = torch.cat(list(contents.read("keys", shard))), 0
            for rows in contents.read("weight", shard):
                yield keys[first : (first := first + len(rows))], rows


def _padded(first: Sequence[Tensor], second: Sequence[Tensor]) -> list[Tensor]:
    """Pads two groups of per-row vectors with zeros to one length, and returns them in one list."""
    size = max(len(first[0]), len(second[0]))
    return [pad(each, (0, size - len(each))) for each in (*first, *second)]


class HashStore(Store):
    """A hash table's store. Its arrays are the rows in use, their entries and the counters."""

    def __init__(self, table: Any) -> None:
        super().__init__(table)
        self.index: HashIndex = table._row_index
        self.size = None

    def facts(self) -> dict[str, int]:
        facts, settings = self.index.facts(), self.index.settings
        counts = {"keys": facts.end - facts.num_free, "end": facts.end, "refused": facts.refused}
        named = {name: getattr(settings, name) for name in ("seed", "min_count", "lines")}
        return counts | named | {"now": facts.now}

    def _own_counters(self) -> Tensor:
        own = range(self.peers.rank, self.index.settings.lines, self.peers.size)
        return self.index.counters[: len(own)]

    def arrays(self, state: Mapping[str, Tensor]) -> dict[str, Array]:
        entries = self.index.entries()
        of_rows = {name: Array(a.values, entries.rows) for name, a in super().arrays(state).items()}
        of_index = entries._asdict() | {"counters": self._own_counters()}
        return of_rows | {name: Array(values) for name, values in of_index.items()}

    def replace(self, entries: Entries, optimizers: Iterable[Optimizer] = ()) -> None:
        """Replaces the table's keys with `entries`.

        Each row whose key changes is zeroed, and its optimizer state is reset.
        """
        table, index = self.table, self.index
        with changing_keys:
            old_keys, old_times = index.by_row()
            index.replace(entries)
            keys, times = index.by_row()
            was, were_used, now, used = _padded([old_keys, old_times >= 0], [keys, times >= 0])
            rows = ((were_used != used) | (was != now)).nonzero()[:, 0]
            self.weight.data.index_fill_(0, rows, 0)
            reservation = reserve(table._parameter())
            reservation.lengths.pop(table._first_row, None)
            reservation.restart_state(table._parameter(), rows + table._first_row, optimizers)
            if were_used[rows].any():
                index.set_facts(renumberings=index.renumberings + 1)

    def take_counts(self, facts: Mapping[str, int]) -> bool:
        """Restores the saved seed and the counts of lookups and refusals.

        It clears the counters of keys' occurrences, and returns whether the saved counters are
        valid under this table's settings, and so may be loaded.
        """
        self.index.configure(seed=facts["seed"])
        self.index.set_facts(now=facts["now"], refused=facts["refused"])
        self.index.clear_counts()
        settings = self.index.settings
        return (facts["lines"], facts["min_count"]) == (settings.lines, settings.min_count)

    def _place(self, contents: Contents, has_same_lines: bool, keeps_rows: bool) -> Entries:
        """Returns the saved entries that belong to this rank, with the rows that they will get.

        For `write`, it records their positions in each saved shard in `_sources`, and their new
        rows in `_targets`.
        """
        rank, world = self.peers.rank, self.peers.size
        none = torch.empty(0, dtype=torch.int64, device="cpu")
        parts, self._sources = [Entries(none, none, none)], {}
        for shard in contents.shards_for(rank, world if has_same_lines else 1):
            blocks = zip(*(contents.read(name, shard) for name in Entries._fields), strict=True)
            positions, first = [none], 0
            for block in (Entries(*(each.cpu() for each in some)) for some in blocks):
                own = (self.index.owners(block.keys) == rank).nonzero()[:, 0]
                parts.append(block.select(own))
                positions.append(own + first)
                first += len(block.keys)
            self._sources[shard] = torch.cat(positions)
        keys, rows, last_seen = map(torch.cat, zip(*parts, strict=True))
        self._targets = rows if keeps_rows else torch.arange(len(keys), device="cpu")
        return Entries(keys, self._targets, last_seen)

    def prepare_load(self, contents: Contents, optimizers: Sequence[Optimizer] = ()) -> Write:
        saved, (rank, world) = contents.facts, (self.peers.rank, self.peers.size)
        room = self.index.settings.rows
        if (total := sum(facts["keys"] for facts in saved)) > self.table.max_rows:
            raise ValueError(
                f"it has {total} keys, but max_rows is {self.table.max_rows} here; raise max_rows"
            )
        has_same_lines = saved[0]["lines"] == self.index.settings.lines
        is_same = len(saved) == world and (has_same_lines or world == 1)
        entries = self._place(contents, has_same_lines, is_same and saved[rank]["end"] <= room)
        if len(entries.keys) > room:
            raise ValueError(
                f"{len(entries.keys)} of its keys belong to rank {rank}, which has room for "
                f"{room}; raise max_rows"
            )
        refused = [facts["refused"] for facts in saved]
        facts = {**saved[0], "refused": refused[rank] if is_same else sum(refused) * (rank == 0)}

        def begin() -> None:
            self.replace(entries, optimizers)
            if self.take_counts(facts) and facts["now"]:
                Store.write(self, contents, "counters", self._own_counters())

        return begin

    def write(self, contents: Contents, name: str, values: Tensor) -> None:
        targets = self._targets.split([len(each) for each in self._sources.values()])
        for (shard, sources), rows in zip(self._sources.items(), targets, strict=True):
            first = 0
            for block in contents.read(name, shard):
                bounds = sources.new_tensor([first, first + len(block)])
                own = slice(*torch.searchsorted(sources, bounds).tolist())
                chosen = block[sources[own] - first].to(values)
                values[rows[own]] = chosen.reshape(len(chosen), *values.shape[1:])
                first += len(block)

    def snapshot(self) -> Sequence[Tensor]:
        keys, last_seen = self.index.by_row()
        checksums = ops._row_checksums(self.weight[: len(keys)], keys, 0, 0)
        return checksums * (last_seen >= 0), keys, last_seen >= 0

    def ids_of(self, snapshot: Sequence[Tensor], rows: Tensor) -> Tensor:
        return snapshot[1][rows]

    def change(self, old: Sequence[Tensor], new: Sequence[Tensor]) -> tuple[Tensor, Change]:
        old_sums, old_keys, was_used, sums, keys, used = _padded(old, new)
        stays = was_used & used & (old_keys == keys)
        rows = ((was_used | used) & ~(stays & (old_sums == sums))).nonzero()[:, 0]
        changed = rows[used[rows]]
        return rows, Change(keys[changed], self.weight[changed], old_keys[was_used & ~stays])

    def located(self) -> tuple[Tensor, Tensor]:
        return self.index.located()

    def holding(self) -> Holding:
        """Returns the rows and the index. A table that shares a stack's Parameter cannot grow."""
        is_alone = "weight" in dict(self.table.named_parameters(recurse=False))
        rows = self.table.weight if is_alone else self.weight
        drops_zeros = self.table._drops_zero_rows
        return Holding("hashed", rows, (self.index.words,), "", drops_zeros, is_alone)

    def note_growth(self) -> None:
        if (rows := len(self.weight)) != self.index.settings.rows:
            self.index.note_rows(rows)
            self.table.num_embeddings = rows
