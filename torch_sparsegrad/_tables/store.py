"""A table's rows, as saving, loading, compacting, sharding and tracking see them."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._base.library import ops

Blocks = Iterable[tuple[range, Tensor]]  # rows with their ids
Write = Callable[[], object]  # it has been checked, and has its memory
ROW_FORMATS = ("", "int8", "int4", "float16", "bfloat16")  # as csrc/ops/stored_table.h has them
_BLOCK_ELEMENTS = 1 << 20
_CHECKSUMS_AT_ONCE = 256


def block_rows(shape: Sequence[int]) -> int:
    """How many rows to take at a time, in work that must not allocate in proportion to a table."""
    return max(1, _BLOCK_ELEMENTS // max(1, math.prod(shape[1:])))


class Array(NamedTuple):
    """All of a tensor's rows, or the chosen ones."""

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
    """What a table holds, wherever that lies: in a checkpoint, in memory or on another rank.

    Its arrays are "weight", optimizer state, and whatever its index needs. `read(name, shard)`
    gives one in blocks. Row j of shard s has the id `j * shards + s`, unless there are keys.
    """

    facts: Sequence[Mapping[str, int]]  # for each shard
    read: Callable[[str, int], Iterable[Tensor]]

    def shards_for(self, rank: int, world: int) -> range:
        """The shards that can hold this rank's rows."""
        common = math.gcd(len(self.facts), world)
        return range(rank % common, len(self.facts), common)

    def blocks(self, name: str, rank: int = 0, world: int = 1) -> Blocks:
        """The rows whose ids are `rank` modulo `world`."""
        shards = len(self.facts)
        step = world // math.gcd(shards, world)
        for shard in self.shards_for(rank, world):
            ids = range(shard, shard)
            for block in self.read(name, shard):
                ids = range(ids.stop, ids.stop + len(block) * shards, shards)
                for first in (i for i, each in enumerate(ids[:step]) if each % world == rank):
                    yield ids[first::step], block[first::step]


class Change(NamedTuple):
    """Rows that have new values, and keys that have gone."""

    ids: Tensor
    rows: Tensor
    evicted: Tensor


class Holding(NamedTuple):
    """The tensors that a change writes to, and what they are."""

    kind: str  # "plain" if ids are rows, "bitmap", "hashed", or "dense" for what is no table
    rows: Tensor
    indexes: Sequence[Tensor] = ()
    row_format: str = ""  # of rows that are bytes
    drops_zeros: bool = False
    may_grow: bool = False


class Store:
    """Each id has its row in `weight`, or in another rank's. Other kinds override what differs."""

    tensor_names: tuple[str, ...] = ("weight",)  # the table's tensors that hold the rows

    def __init__(self, table: Any) -> None:
        self.table, self.peers = table, table._peers()
        self.size: int | None = table.num_embeddings  # None if any key may have a row
        self.first_id = table._first_id()  # a tracker adds it, as it sees a stack's matrix whole

    @property
    def weight(self) -> Tensor:
        return self.table._rows_in(self.table._parameter().detach())

    def facts(self) -> dict[str, int]:
        """What a checkpoint must know of this shard, beside its arrays."""
        return {}

    def arrays(self, state: Mapping[str, Tensor]) -> dict[str, Array]:
        """This shard's, with some state that has the rows of `weight`."""
        self.table._require_declared_shape()
        return {name: Array(values) for name, values in {"weight": self.weight, **state}.items()}

    def contents(self) -> Contents:
        """Of a table that is not sharded."""
        arrays = self.arrays({})
        return Contents([self.facts()], lambda name, shard: arrays[name].blocks())

    def prepare_load(self, contents: Contents, optimizers: Sequence[Optimizer] = ()) -> Write:
        """Checks that they fit, and returns what must be done before any `write`."""
        return lambda: None

    def write(self, contents: Contents, name: str, values: Tensor) -> None:
        """Copies this rank's rows of an array into `weight`, or into state that has its rows."""
        world = self.peers.size
        for ids, block in contents.blocks(name, self.peers.rank, world):
            rows = values[ids.start // world : ids[-1] // world + 1 : ids.step // world]
            rows.copy_(block.reshape(rows.shape))

    def snapshot(self) -> Sequence[Tensor]:
        """A checksum for each row, and whatever else `change` needs. A row of zeros has 0."""
        self.table._require_declared_shape()
        first = self.first_id + self.peers.rank
        return [ops._row_checksums(self.weight, None, first, self.peers.size)]

    def ids_of(self, snapshot: Sequence[Tensor], rows: Tensor) -> Tensor:
        return self.first_id + self.peers.rank + self.peers.size * rows

    def change(self, old: Sequence[Tensor], new: Sequence[Tensor]) -> tuple[Tensor, Change]:
        """From one snapshot to the next: the rows that differ, ascending, and what to ship.

        Summing blocks of checksums is quicker than comparing each pair.
        """
        (before,), (after,), size = old, new, _CHECKSUMS_AT_ONCE
        whole, device = len(after) - len(after) % size, after.device
        sums = [each[:whole].view(-1, size).sum(1) for each in (before, after)]
        blocks = (sums[0] != sums[1]).nonzero() * size + torch.arange(size, device=device)
        suspects = torch.cat([blocks.flatten(), torch.arange(whole, len(after), device=device)])
        rows = suspects[before[suspects] != after[suspects]]
        return rows, Change(self.ids_of(new, rows), self.weight[rows], rows[:0])

    def located(self) -> tuple[Tensor, Tensor] | None:
        """The ids that have a row, ascending, and those rows. None if each id is its row."""
        return None

    def digest(self) -> Tensor:
        """The sum of a snapshot's checksums, as a vector of one."""
        return self.snapshot()[0].sum()[None]

    def holding(self) -> Holding:
        return Holding("plain", self.table._parameter())

    def note_growth(self) -> None:
        """A change may have given the tensors of `holding` more rows."""
