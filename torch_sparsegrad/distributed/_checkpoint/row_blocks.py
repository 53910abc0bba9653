"""A table, or a slot of its state, stored as blocks of rows of each shard."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from ..._table import Table, block_rows
from .storage import Reader


def _as_matrix(values: Tensor) -> Tensor:
    """State with one number for each row is stored as one column."""
    return values if values.dim() == 2 else values[:, None]


class Stored(NamedTuple):
    """Row j of shard s has the id j * shards + s."""

    key: str
    rows: int
    width: int
    dtype: str
    shards: int
    block_rows: int

    @classmethod
    def describing(cls, key: str, table: Table, values: Tensor) -> "Stored":
        width, shards = _as_matrix(values).shape[1], table._own_rows().step
        return cls(key, table._saved_rows(), width, str(values.dtype), shards, block_rows(width))

    def _key_of(self, ids: range) -> str:
        return f"{self.key}/shard{ids.start % self.shards}/row{ids.start // self.shards}"

    def _blocks_of(self, shard: int) -> Iterator[range]:
        ids = range(shard, self.rows if self.width else 0, self.shards)
        return (ids[i : i + self.block_rows] for i in range(0, len(ids), self.block_rows))

    def shapes(self) -> dict[str, tuple[int, int]]:
        """Every block that it takes to hold every row."""
        blocks = (ids for shard in range(self.shards) for ids in self._blocks_of(shard))
        return {self._key_of(ids): (len(ids), self.width) for ids in blocks}

    def split(self, table: Table, values: Tensor) -> dict[str, Tensor]:
        blocks = table._blocks(_as_matrix(values), self.block_rows) if self.width else ()
        return {self._key_of(ids): block for ids, block in blocks}

    def read(self, reader: Reader, rank: int = 0, size: int = 1) -> Iterator[tuple[range, Tensor]]:
        """The ids that are `rank` modulo `size`, with their rows, a block at a time."""
        common = math.gcd(self.shards, size)
        step = size // common
        for shard in range(rank % common, self.shards, common):
            for ids in self._blocks_of(shard):
                for first, row_id in enumerate(ids[:step]):
                    if row_id % size == rank:
                        yield ids[first::step], reader.read(self._key_of(ids))[first::step]

    def read_into(self, table: Table, values: Tensor, reader: Reader) -> None:
        own = table._own_rows()
        for ids, block in self.read(reader, own.start, own.step):
            table._write(_as_matrix(values), ids, block)
