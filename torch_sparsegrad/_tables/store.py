"""The interface to a table's rows that saving, loading, compacting, sharding and tracking use."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._base.library import ops

Blocks = Iterable[tuple[range, Tensor]]  # each block is a range of ids, and their rows
Write = Callable[[], object]  # a write whose checks and allocations are already done
ROW_FORMATS = ("", "int8", "int4", "float16", "bfloat16")  # as csrc/ops/stored_table.h has them
_BLOCK_ELEMENTS = 1 << 20
_CHECKSUMS_AT_ONCE = 256


def block_rows(shape: Sequence[int]) -> int:
    """Returns how many rows to process at a time, so that scratch memory stays bounded."""
    return max(1, _BLOCK_ELEMENTS // max(1, math.prod(shape[1:])))


class Array(NamedTuple):
    """A tensor, or only its `chosen` rows, which can be read in blocks without a full copy."""

    values: Tensor
    chosen: Tensor | None = None

    def shape(self) -> list[int]:
        rows = self.values if self.chosen is None else self.chosen
        return [*rows.shape[:1], *self.values.shape[1:]]

    def blocks(self) -> Iterator[Tensor]:
        values, size = torch.atleast_1d(self.values.detach()), block_rows(self.values.shape)
        for first in range(0, len(values if self.chosen is None else self.chosen), size):
            part = slice(first, first + size)
            yield values[part if self.chosen is None else self.chosen[part]]


class Contents(NamedTuple):
    """A reader of a table's data, which may be in a checkpoint, in memory or on another rank.

    The data is a set of named arrays: "weight", optimizer state, and whatever the index needs.
    `read(name, shard)` yields one shard's part of an array in blocks of rows. Except in a hash
    table, row j of shard s has the id `j * shards + s`.
    """

    facts: Sequence[Mapping[str, int]]  # each shard's `Store.facts`
    read: Callable[[str, int], Iterable[Tensor]]

    def shards_for(self, rank: int, world: int) -> range:
        """Returns the saved shards that can hold this rank's rows."""
        common = math.gcd(len(self.facts), world)
        return range(rank % common, len(self.facts), common)

    def blocks(self, name: str, rank: int = 0, world: int = 1) -> Blocks:
        """Yields the rows of an array whose ids equal `rank` modulo `world`, with those ids."""
        shards = len(self.facts)
        step = world // math.gcd(shards, world)
        for shard in self.shards_for(rank, world):
            ids = range(shard, shard)
            for block in self.read(name, shard):
                ids = range(ids.stop, ids.stop + len(block) * shards, shards)
                for first in (i for i, each in enumerate(ids[:step]) if each % world == rank):
                    yield ids[first::step], block[first::step]


class Change(NamedTuple):
    """A table's change between snapshots: ids with their new rows, and the evicted keys."""

    ids: Tensor
    rows: Tensor
    evicted: Tensor


class Holding(NamedTuple):
    """The tensors of a served table or layer that `apply_changes` writes, and their layout."""

    kind: str  # "plain" if ids are row numbers, "bitmap", "hashed", or "dense" for a non-table
    rows: Tensor
    indexes: Sequence[Tensor] = ()
    row_format: str = ""  # one of ROW_FORMATS; empty unless the rows are quantised
    drops_zeros: bool = False
    may_grow: bool = False


class Store:
    """The store of a plain table, in which every id has a row, on this rank or on another.

    Hashed, compacted and quantised tables subclass it, and override what differs.
    """

    tensor_names: tuple[str, ...] = ("weight",)  # the table's tensors that hold the rows

    def __init__(self, table: Any) -> None:
        self.table, self.peers = table, table._peers()
        self.size: int | None = table.num_embeddings  # None if any key may have a row
        # The offset of this table's ids for a tracker, which treats a stack's matrix as one table.
        self.first_id = table._first_id()

    @property
    def weight(self) -> Tensor:
        return self.table._rows_in(self.table._parameter().detach())

    def facts(self) -> dict[str, int]:
        """Returns the numbers that a checkpoint stores for this shard, beside its arrays."""
        return {}

    def arrays(self, state: Mapping[str, Tensor]) -> dict[str, Array]:
        """Returns this shard's arrays by name: the weight, and the per-row tensors in `state`."""
        self.table._require_declared_shape()
        return {name: Array(values) for name, values in {"weight": self.weight, **state}.items()}

    def contents(self) -> Contents:
        """Returns a reader of this table's data. The table must not be sharded."""
        arrays = self.arrays({})
        return Contents([self.facts()], lambda name, shard: arrays[name].blocks())

    def prepare_load(self, contents: Contents, optimizers: Sequence[Optimizer] = ()) -> Write:
        """Checks that `contents` fit, and returns a function to call before any `write`."""
        return lambda: None

    def write(self, contents: Contents, name: str, values: Tensor) -> None:
        """Copies this rank's rows of the array `name` into `values`, the weight or its state."""
        world = self.peers.size
        for ids, block in contents.blocks(name, self.peers.rank, world):
            rows = values[ids.start // world : ids[-1] // world + 1 : ids.step // world]
            rows.copy_(block.reshape(rows.shape))

    def snapshot(self) -> Sequence[Tensor]:
        """Returns a checksum for each row, and then any other tensors that `change` needs.

        The checksum of a row of zeros is 0.
        """
        self.table._require_declared_shape()
        first = self.first_id + self.peers.rank
        return [ops._row_checksums(self.weight, None, first, self.peers.size)]

    def ids_of(self, snapshot: Sequence[Tensor], rows: Tensor) -> Tensor:
        return self.first_id + self.peers.rank + self.peers.size * rows

    def change(self, old: Sequence[Tensor], new: Sequence[Tensor]) -> tuple[Tensor, Change]:
        """Compares two snapshots. Returns the rows that differ, ascending, and the change to ship.

        It first compares sums over blocks of checksums, which is quicker than comparing each pair.
        """
        (before,), (after,), size = old, new, _CHECKSUMS_AT_ONCE
        whole, device = len(after) - len(after) % size, after.device
        sums = [each[:whole].view(-1, size).sum(1) for each in (before, after)]
        blocks = (sums[0] != sums[1]).nonzero() * size + torch.arange(size, device=device)
        suspects = torch.cat([blocks.flatten(), torch.arange(whole, len(after), device=device)])
        rows = suspects[before[suspects] != after[suspects]]
        return rows, Change(self.ids_of(new, rows), self.weight[rows], rows[:0])

    def located(self) -> tuple[Tensor, Tensor] | None:
        """Returns the stored ids, ascending, and their rows, or None if ids are row numbers."""
        return None

    def digest(self) -> Tensor:
        """Returns the sum of all rows' checksums, as a vector of one element."""
        return self.snapshot()[0].sum()[None]

    def holding(self) -> Holding:
        return Holding("plain", self.table._parameter())

    def note_growth(self) -> None:
        """Updates the table's recorded size, after a change that may have enlarged its tensors."""
