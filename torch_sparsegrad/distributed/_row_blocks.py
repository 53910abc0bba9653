"""A table, or a slot of its state, stored as blocks of rows of each shard."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from ._storage import Reader

_BLOCK_ELEMENTS = 1 << 20


class Stored(NamedTuple):
    """Row j of shard s has the id j * shards + s."""

    key: str
    rows: int
    width: int
    dtype: str
    shards: int
    block_rows: int

    @classmethod
    def describing(cls, key: str, local: Tensor, rows: int, shards: int) -> "Stored":
        width = local.shape[1]
        return cls(
            key, rows, width, str(local.dtype), shards, max(1, _BLOCK_ELEMENTS // max(1, width))
        )

    def _blocks(self, shard: int) -> Iterator[tuple[str, range]]:
        ids = range(shard, self.rows if self.width else 0, self.shards)
        for first in range(0, len(ids), self.block_rows):
            yield f"{self.key}/shard{shard}/row{first}", ids[first : first + self.block_rows]

    def split(self, local: Tensor, shard: int) -> dict[str, Tensor]:
        views = local.detach().split(self.block_rows)
        return {key: view for (key, _), view in zip(self._blocks(shard), views, strict=False)}

    def read(self, reader: Reader, rank: int = 0, size: int = 1) -> Iterator[tuple[range, Tensor]]:
        """The ids that are `rank` modulo `size`, with their rows, a block at a time."""
        common = math.gcd(self.shards, size)
        step = size // common
        for shard in range(rank % common, self.shards, common):
            for key, ids in self._blocks(shard):
                for first, row_id in enumerate(ids[:step]):
                    if row_id % size == rank:
                        yield ids[first::step], reader.read(key)[first::step]

    def read_into(self, local: Tensor, reader: Reader, rank: int, size: int) -> None:
        for ids, rows in self.read(reader, rank, size):
            local[ids.start // size : ids[-1] // size + 1 : ids.step // size] = rows
