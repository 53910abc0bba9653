"""Tables of one kind, whose rows are numbered end to end and travel together."""

import weakref
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._base.bags import HAS_HOLES, Bags
from ..._base.library import ops
from ..._gradient.terms import Term, sum_to_rows
from ..._ranks.parcels import Bytes, Parcel
from ..._ranks.peers import Peers, fingerprint
from ..._tables.table import Table

# What a lane's parcels hold. It is added to the lane's label.
KEYS, LENGTHS, ROWS, FACTS = range(ROLES := 4)
_FEWEST_POOLED_BYTES = 128  # of a row; with fewer, a bag's ids cost about what its rows do

# Ranks know a table by its place in the order of construction within its process group. Its shape
# would not do: two tables may have the same.
_built: Counter[str] = Counter()
_tables: "weakref.WeakValueDictionary[tuple[str, int], Table]" = weakref.WeakValueDictionary()
_members: dict[tuple[str, int], list[int]] = {}


def number_table(table: Table, peers: Peers) -> int:
    _built[peers.name] += 1
    _tables[peers.name, _built[peers.name]] = table
    return _built[peers.name]


class Route(NamedTuple):
    """What a _route op returns. csrc/exchange/route.h explains queries."""

    handle: Tensor
    keys: Tensor
    lengths: Tensor | None
    num_queries: list[int]  # for each owner
    num_keys: list[int]
    parts: list[int]  # the rows of each result

    @classmethod
    def of(cls, returned: tuple[Any, ...], shards: int) -> "Route":
        handle, keys, lengths, sizes = returned
        counts = sizes[:shards], sizes[shards : 2 * shards], sizes[2 * shards :]
        return cls(handle, keys, lengths, *counts)

    def parcels(self, label: int) -> list[Parcel]:
        keys = Parcel(label + KEYS, self.keys, self.num_keys)
        if self.lengths is None:
            return [keys]
        return [keys, Parcel(label + LENGTHS, self.lengths, self.num_queries)]


class Queries(NamedTuple):
    """Those that an owner has received, rank by rank."""

    keys: Tensor
    lengths: Tensor | None
    counts: list[int]

    @classmethod
    def read(cls, arrived: dict[int, Bytes], label: int, rows: int, like: Tensor) -> "Queries":
        """`rows` is the most that a shard has."""
        keys, lengths = arrived[label + KEYS], arrived.get(label + LENGTHS)
        dtype = key_type(rows)
        values = keys.read(dtype, like.device, -1)
        if lengths is None:
            return cls(values, None, keys.counts(dtype.itemsize))
        return cls(values, lengths.read(torch.int32, like.device, -1), lengths.counts(4))

    def term(self, gradients: Tensor) -> Term:
        """From a gradient for each query."""
        if self.lengths is None:
            return Term(gradients, Bags(self.keys[:, None], None, None, "sum", False, HAS_HOLES))
        offsets = self.lengths.cumsum(0) - self.lengths
        return Term(gradients, Bags(self.keys, offsets, None, "sum", False, HAS_HOLES))


def key_type(rows: int) -> torch.dtype:
    return torch.int32 if rows < 2**31 else torch.int64


def kind_of(table: Table) -> tuple[object, ...]:
    """What the tables of a lane agree in."""
    weight, averages = table._parameter(), table._shard and table.average_gradients
    layout = weight.shape[1], weight.dtype, weight.device, weight.requires_grad
    return *layout, table._skipped_id() == HAS_HOLES, averages


class Lane:
    """A table stands for its whole Parameter here, so one of a stack's does for its matrix."""

    def __init__(self, tables: Sequence[Table]) -> None:
        self.tables, first = tables, tables[0]
        self.weights: list[Tensor] = [table._parameter() for table in tables]
        self.like, self.is_keyed = self.weights[0], first._skipped_id() == HAS_HOLES
        self.peers: Peers | None = first._shard and first._shard.peers
        self.shards = self.peers.size if self.peers else 1
        self.rows: list[int] = [table._whole_rows() for table in tables]
        own_rows = (-(-rows // self.shards) for rows in self.rows)
        *self.first_keys, self.num_keys = accumulate(own_rows, initial=0)
        width, dtype = self.like.shape[1], self.like.dtype
        # An answer has the table's type, so in 16 bits a partial sum would lose precision.
        is_wide = width * dtype.itemsize >= _FEWEST_POOLED_BYTES and dtype.itemsize >= 4
        self.may_pool = is_wide and self.shards > 1 and not self.is_keyed
        self.name, self.label = "", 0
        if self.peers:
            numbers = [table._shard.number for table in tables]
            names = ", ".join(f"#{n} ({r} rows)" for n, r in zip(numbers, self.rows, strict=True))
            self.name = f"table {names} of width {width} and {dtype}"
            self.label = ROLES * (1 + fingerprint(self.name))
            _members[self.peers.name, self.label] = numbers

    @classmethod
    def each_in(cls, labels: Iterable[int], peers: Peers) -> Iterator["Lane"]:
        """Those that this rank has looked up, and for which these parcels have come."""
        for label in sorted({label - label % ROLES for label in labels}):
            yield cls([_tables[peers.name, number] for number in _members[peers.name, label]])

    def queries_in(self, arrived: dict[int, Bytes]) -> Queries:
        return Queries.read(arrived, self.label, self.num_keys, self.like)

    def answer(self, keys: Tensor, lengths: Tensor | None) -> Tensor:
        return ops._answer_queries(self.weights, self.first_keys, keys, lengths)

    def by_table(self, term: Term) -> list[Term]:
        """A term over the lane's keys, as one for each table."""
        if len(self.tables) == 1:
            return [term]
        summed = sum_to_rows([term], (self.num_keys, self.like.shape[1]), keep_precision=True)
        keys = summed.rows()
        bounds = keys.new_tensor([*self.first_keys, self.num_keys])
        counts = torch.searchsorted(keys, bounds).diff()
        rows, sizes = keys - bounds[:-1].repeat_interleave(counts), counts.tolist()
        parts = zip(summed.grad.split(sizes), rows.split(sizes), strict=True)
        return [Term(values, Bags(own_rows)) for values, own_rows in parts]
