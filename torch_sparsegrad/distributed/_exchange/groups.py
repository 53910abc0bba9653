"""Groups of similar tables, whose rows are numbered end to end and exchanged together."""

import functools
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from ..._base.bags import HAS_HOLES, Bags, Resolved
from ..._base.library import ops
from ..._gradient.terms import Term, sum_to_rows
from ..._ranks.channel import Payload
from ..._ranks.peers import Peers, fingerprint
from ..._tables.table import Table
from .queries import FACTS, ROLES, Queries, joined_queries

# Owners pool bags only if a row has this many bytes. For narrower rows, sending a bag's ids costs
# about as much as sending its rows.
_FEWEST_POOLED_BYTES = 128

# Ranks identify a table by its place in the order of construction within its process group. Its
# shape would not do, as two tables may have the same shape.
_built: Counter[str] = Counter()
_tables: "weakref.WeakValueDictionary[tuple[str, int], Table]" = weakref.WeakValueDictionary()
_members: dict[tuple[str, int], tuple[int, ...]] = {}


def number_table(table: Table, peers: Peers) -> int:
    _built[peers.name] += 1
    _tables[peers.name, _built[peers.name]] = table
    return _built[peers.name]


@functools.lru_cache(1024)
def _identify(
    peers: str, numbers: tuple[int, ...], rows: tuple[int, ...], width: int, dtype: torch.dtype
) -> tuple[str, int]:
    """Returns a group's name, for errors, and its label, for the messages between ranks."""
    names = ", ".join(f"#{n} ({r} rows)" for n, r in zip(numbers, rows, strict=True))
    name = f"table {names} of width {width} and {dtype}"
    label = ROLES * (1 + fingerprint(name))
    _members[peers, label] = numbers
    return name, label


def kind_of(table: Table) -> tuple[object, ...]:
    """Returns the properties that tables must share to be in one group."""
    weight, averages = table._parameter(), table._shard and table.average_gradients
    layout = weight.shape[1], weight.dtype, weight.device, weight.requires_grad
    return *layout, table._skipped_id() == HAS_HOLES, averages


class TableGroup:
    """Tables of one `kind_of`, which a lookup treats as a single table.

    Each table stands for its whole Parameter, so any table of a stack stands for its matrix.
    """

    def __init__(self, tables: Sequence[Table]) -> None:
        self.tables, first = tables, tables[0]
        self.weights: list[Tensor] = [table._parameter() for table in tables]
        self.like, self.is_keyed = self.weights[0], first._skipped_id() == HAS_HOLES
        self.peers: Peers | None = first._shard and first._shard.peers
        self.rank: int = self.peers.rank if self.peers else 0
        self.shards: int = self.peers.size if self.peers else 1
        self.rows: list[int] = [table._whole_rows() for table in tables]
        own_rows = [-(-rows // self.shards) for rows in self.rows]
        *self.first_keys, self.num_keys = accumulate(own_rows, initial=0)
        width, dtype = self.like.shape[1], self.like.dtype
        # Owners answer in the table's dtype, so a partial sum in 16 bits would lose precision.
        is_wide = width * dtype.itemsize >= _FEWEST_POOLED_BYTES and dtype.itemsize >= 4
        self.may_pool = is_wide and self.shards > 1
        self.routing = self.may_pool, self.shards, self.rank  # a _route op's last arguments
        self.name, self.label = "", 0
        if self.peers:
            numbers, rows = tuple([table._shard.number for table in tables]), tuple(self.rows)
            self.name, self.label = _identify(self.peers.name, numbers, rows, width, dtype)

    @classmethod
    def each_in(cls, labels: Iterable[int], peers: Peers) -> Iterator["TableGroup"]:
        """Yields the groups that the labels name. This rank must have looked each of them up."""
        for label in sorted({label - label % ROLES for label in labels}):
            yield cls([_tables[peers.name, number] for number in _members[peers.name, label]])

    def facts_payload(self, rows: Tensor) -> dict[int, Payload]:
        """Returns a payload that gives one row of `rows` to the host of each rank, this one too."""
        return {self.label + FACTS: Payload(rows, [1] * self.shards, for_host=True)}

    def answer(self, queries: Queries, out: Tensor | None = None) -> Tensor:
        return ops._answer_queries_(self.weights, self.first_keys, *queries, out)

    def terms_by_table(
        self, queries: Sequence[Queries], sums: Sequence[Tensor]
    ) -> list[list[Term]]:
        """Returns the terms of each table's gradient, given in `sums` a gradient for each query."""
        is_alone, first = len(self.tables) == 1, self.tables[0]
        if len(sums) > 1 and not (is_alone and first.sparse and first.fused):
            # Only a fused update takes several terms in one pass.
            queries, sums = [joined_queries(queries)], [torch.cat(list(sums))]
        rows = len(self.like) if is_alone else self.num_keys
        handle = ops._resolve_queries(self.like, rows, *zip(*queries, strict=True))
        terms = [Term(each, Resolved(handle, i)) for i, each in enumerate(sums)]
        if is_alone:
            return [terms]
        summed = sum_to_rows(terms, (rows, self.like.shape[1]), keep_precision=True)
        keys = summed.rows()
        bounds = torch.tensor([*self.first_keys, self.num_keys], dtype=keys.dtype, device="cpu")
        bounds = bounds.to(keys.device, non_blocking=True)
        counts = torch.searchsorted(keys, bounds).diff()
        own_rows = keys - bounds[:-1].repeat_interleave(counts, output_size=len(keys))
        sizes = counts.tolist()
        parts = zip(summed.grad.split(sizes), own_rows.split(sizes), strict=True)
        return [[Term(values, Bags(ids))] for values, ids in parts]
