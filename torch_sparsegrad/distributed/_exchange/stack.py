"""Sharded tables of one width and type, which share an exchange."""

import weakref
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ..._base.library import ops
from .._peers import Peers, fingerprint

if TYPE_CHECKING:
    from .._modules import ShardedEmbeddingBag as Sharded

# Ranks know a table by its place in the order of construction within its process group. Its shape
# would not do: two tables may have the same.
_built: Counter[str] = Counter()
_tables: "weakref.WeakValueDictionary[tuple[str, int], Sharded]" = weakref.WeakValueDictionary()
_members: dict[tuple[str, int], list[int]] = {}


def number_table(table: "Sharded", peers: Peers) -> int:
    _built[peers.name] += 1
    _tables[peers.name, _built[peers.name]] = table
    return _built[peers.name]


class Stack:
    """Each rank's rows of the tables lie end to end, as _route_ids numbers them."""

    def __init__(self, tables: Sequence["Sharded"]) -> None:
        self.tables = tables
        self.peers: Peers = tables[0]._peers
        sizes = [-(-table.num_embeddings // self.peers.size) for table in tables]
        *self._first_rows, self.shard_rows = accumulate(sizes, initial=0)
        names = ", ".join(f"#{t._number} ({t.num_embeddings} rows)" for t in tables)
        weight = tables[0].weight
        self.name = f"table {names} of width {weight.shape[1]} and {weight.dtype}"
        self.id = fingerprint(self.name)
        _members[self.peers.name, self.id] = [table._number for table in tables]

    @classmethod
    def by_id(cls, peers: Peers, stack_id: int) -> "Stack":
        """A stack that this rank has looked up, and for which another has a gradient."""
        return cls([_tables[peers.name, number] for number in _members[peers.name, stack_id]])

    def split(self, rows: Tensor) -> Iterator[tuple["Sharded", Tensor, Tensor | None]]:
        """Each table, with its own numbers for its part of `rows` and their positions there."""
        if len(self.tables) == 1:
            yield self.tables[0], rows, None
            return
        later = torch.tensor(self._first_rows[1:], device=rows.device)
        owners = torch.bucketize(rows, later, right=True)
        counts = torch.bincount(owners, minlength=len(self.tables)).tolist()
        parts = owners.argsort(stable=True).split(counts)
        for table, first, positions in zip(self.tables, self._first_rows, parts, strict=True):
            yield table, rows[positions] - first, positions

    def read(self, rows: Tensor) -> Tensor:
        weight = self.tables[0].weight.detach()
        if len(self.tables) == 1:
            return ops.gather(weight, rows)
        out = weight.new_empty(len(rows), weight.shape[1])
        for table, own_rows, positions in self.split(rows):
            out[positions] = ops.gather(table.weight.detach(), own_rows)
        return out
