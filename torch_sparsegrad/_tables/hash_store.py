"""The rows of a hash table: a reservation, of which each key has the row that the index says."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.optim import Optimizer

from .._base.library import ops
from .._base.reserved import reserve, zeros_on_demand
from .._base.torch_internals import increment_versions
from .hash_index import Entries, HashIndex, changing_keys
from .store import Array, Change, Contents, Store, Write, block_rows


def non_zero_rows(weight: Tensor) -> Tensor:
    return torch.cat([block.any(1) for block in weight.split(block_rows(weight.shape))])


def items_in(contents: Contents, like: Tensor) -> tuple[Tensor, Tensor]:
    """The keys and rows of all shards. `like` has the rows' width, type and device."""
    count = sum(facts["keys"] for facts in contents.facts)
    items = like.new_empty(count, dtype=torch.int64), like.new_empty(count, like.shape[1])
    for name, values in zip(("keys", "weight"), items, strict=True):
        end = 0
        for shard in range(len(contents.facts)):
            for block in contents.read(name, shard):
                values[end : (end := end + len(block))] = block
    return items


def _padded(first: Sequence[Tensor], second: Sequence[Tensor]) -> list[Tensor]:
    """Vectors that have one element for each row, at one length."""
    size = max(len(first[0]), len(second[0]))
    return [pad(each, (0, size - len(each))) for each in (*first, *second)]


class HashStore(Store):
    """Its arrays have the rows in use, in their order, and the index's `entries` beside them."""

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
        """These become its keys. A row that loses its key loses its weights and its state too."""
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
        """Returns whether the saved counters mean anything under this table's settings."""
        self.index.configure(seed=facts["seed"])
        self.index.set_facts(now=facts["now"], refused=facts["refused"])
        self.index.clear_counts()
        settings = self.index.settings
        return (facts["lines"], facts["min_count"]) == (settings.lines, settings.min_count)

    def _place(self, contents: Contents, has_same_lines: bool, keeps_rows: bool) -> Entries:
        """Finds this rank's keys. `_sources` gets their positions in each shard that has any."""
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
            raise ValueError(f"it has {total} keys, but max_rows is {self.table.max_rows} here")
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

    def change(self, old: Sequence[Tensor], new: Sequence[Tensor]) -> Change:
        old_sums, old_keys, was_used, sums, keys, used = _padded(old, new)
        stays = was_used & used & (old_keys == keys)
        changed = (used & ~(stays & (old_sums == sums))).nonzero()[:, 0]
        return Change(keys[changed], self.weight[changed], old_keys[was_used & ~stays])

    def prepare_change(self, change: Change) -> Write:
        """A compacted table drops the rows of zeros, and has no room to spare."""
        table, settings = self.table, self.index.settings
        keys, rows = change.applied_to(*table.items())
        if table._drops_zero_rows:
            keys, rows = keys[(kept := non_zero_rows(rows))], rows[kept]
        size = len(keys) if table._drops_zero_rows else max(len(keys), settings.rows)
        if size != settings.rows and table.weight is not table._parameter():
            raise ValueError(f"a stacked hash table needs {size} rows, but has {settings.rows}")
        index = HashIndex(settings._replace(rows=size), keys.device)
        memory = zeros_on_demand((size, rows.shape[1]), rows.dtype, rows.device)
        places = torch.arange(len(keys), device=keys.device)

        def write() -> None:
            if size != settings.rows:  # the tensors stay the same, as a scripted copy shares them
                table.weight.data, table.num_embeddings = memory, size
                self.index.words.data, self.index.settings = index.words, index.settings
                self.index.set_facts(renumberings=self.index.renumberings)
            self.replace(Entries(keys, places, torch.zeros_like(keys)))
            self.weight[: len(rows)] = rows
            increment_versions([table._parameter()])

        return write
