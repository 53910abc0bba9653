"""A table, or a slot of its state, stored as blocks of rows of each shard."""

import math
from collections.abc import Iterator
from typing import NamedTuple, Protocol

from torch import Tensor

from ..._table import block_rows
from .storage import Reader


def as_matrix(values: Tensor) -> Tensor:
    """State with one number for each row is stored as one column."""
    return values if values.dim() == 2 else values[:, None]


class Stored(NamedTuple):
    """Row j of shard s has the id j * shards + s. A hash table's `rows` has each shard's own."""

    key: str
    rows: int | list[int]
    width: int
    dtype: str
    shards: int
    block_rows: int

    @classmethod
    def describing(cls, key: str, values: Tensor, rows: int | list[int], shards: int) -> "Stored":
        width = as_matrix(values).shape[1]
        return cls(key, rows, width, str(values.dtype), shards, block_rows(width))

    def _key_of(self, ids: range) -> str:
        return f"{self.key}/shard{ids.start % self.shards}/row{ids.start // self.shards}"

    def _blocks_of(self, shard: int) -> Iterator[range]:
        end = self.rows if isinstance(self.rows, int) else self.rows[shard] * self.shards
        ids = range(shard, end if self.width else 0, self.shards)
        return (ids[i : i + self.block_rows] for i in range(0, len(ids), self.block_rows))

    def shapes(self) -> dict[str, tuple[int, int]]:
        """Every block that it takes to hold every row."""
        blocks = (ids for shard in range(self.shards) for ids in self._blocks_of(shard))
        return {self._key_of(ids): (len(ids), self.width) for ids in blocks}

    def split(self, values: Tensor, shard: int) -> dict[str, Tensor]:
        """Views of one shard's rows."""
        rows = as_matrix(values.detach())
        blocks = self._blocks_of(shard)
        return {self._key_of(ids): rows[ids.start // self.shards :][: len(ids)] for ids in blocks}

    def shards_for(self, rank: int, size: int) -> range:
        """Those that may have ids that are `rank` modulo `size`."""
        common = math.gcd(self.shards, size)
        return range(rank % common, self.shards, common)

    def read_shard(self, reader: Reader, shard: int) -> Iterator[tuple[int, Tensor]]:
        """Its blocks, each with the place of its first row in the shard."""
        for ids in self._blocks_of(shard):
            yield ids.start // self.shards, reader.read(self._key_of(ids))

    def read(self, reader: Reader, rank: int = 0, size: int = 1) -> Iterator[tuple[range, Tensor]]:
        """The ids that are `rank` modulo `size`, with their rows, a block at a time."""
        step = size // math.gcd(self.shards, size)
        for shard in self.shards_for(rank, size):
            for ids in self._blocks_of(shard):
                for first, row_id in enumerate(ids[:step]):
                    if row_id % size == rank:
                        yield ids[first::step], reader.read(self._key_of(ids))[first::step]


class Placement(Protocol):
    """Which of a table's stored rows this rank takes, and where they go."""

    def fill(self, values: Tensor, stored: Stored, reader: Reader) -> None: ...


class ById(NamedTuple):
    own: range

    def fill(self, values: Tensor, stored: Stored, reader: Reader) -> None:
        rows, step = as_matrix(values), self.own.step
        for ids, block in stored.read(reader, self.own.start, step):
            rows[ids.start // step : ids[-1] // step + 1 : ids.step // step] = block


class Fill(NamedTuple):
    stored: Stored
    placement: Placement
    values: Tensor
