"""`compact`, which copies a model for serving with only its tables' non-zero rows."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._base.bags import HAS_HOLES
from .._base.library import ops
from .._base.torch_internals import direct_call, is_eager
from .._tables.bitmap import with_spare
from .._tables.compact_table import (
    CompactEmbedding,
    CompactEmbeddingBag,
    Items,
    by_field,
    non_zero_items,
)
from .._tables.hash_index import MAX_KEYS
from .._tables.hash_store import items_in
from .._tables.hash_table import HashTable
from .._tables.plan import Plan
from .._tables.quantized_table import (
    QuantizedEmbedding,
    QuantizedEmbeddingBag,
    format_for,
    gains_from,
)
from .._tables.store import ROW_FORMATS, Contents
from .._tables.table import Stored, Table, TorchTable, UnpooledTable, tables
from ._changes import ready_for_changes
from ._hashed import HashEmbedding, HashEmbeddingBag
from ._named_tables import NamedTables
from ._rewriting import copy_with, require_replaceable
from ._stack import EmbeddingStack
from ._stack_input import Stack
from ._stacked_table import Stacked

ContentsOf = Callable[[Table], Contents]
_HASH_OPTIONS = ("init_std", "padding_key", "seed", "fused", "when_full")
_look_up_stored = direct_call(ops._look_up_stored.default)


def _frozen_hash_table(like: HashTable, items: Items, empty: Tensor) -> HashTable:
    none = empty.new_empty(0, dtype=torch.int64), empty
    keys, rows = map(torch.cat, zip(none, *non_zero_items(items, empty.device), strict=True))
    is_unpooled = isinstance(like, UnpooledTable)
    names = () if is_unpooled else ("mode", "include_last_offset")
    options = {name: getattr(like, name) for name in (*_HASH_OPTIONS, *names)}
    kind = HashEmbedding if is_unpooled else HashEmbeddingBag
    table = kind.from_items(keys, rows, max_rows=with_spare(len(keys)), **options)
    table._drops_zero_rows = True
    return table


class Compactor(NamedTuple):
    """Builds tables for serving: reads rows with `contents_of`, and stores them in `row_format`."""

    contents_of: ContentsOf
    row_format: str | None
    device: torch.device | None = None

    def items(self, table: Table) -> Iterator[tuple[Tensor, Tensor]]:
        """Yields blocks of ids with their rows. A stacked table's ids are rows of its matrix."""
        if isinstance(table, HashTable):
            yield from items_in(self.contents_of(table))
            return
        for ids, rows in self.contents_of(table).blocks("weight"):
            numbers = torch.arange(len(ids), device=rows.device)
            yield table._first_id() + ids.start + ids.step * numbers, rows

    def table(self, name: str, like: Table, sources: list[Any] | None = None) -> Table:
        """Returns the serving form of `like`, with the rows of `sources`, by default its own."""
        sources = sources or [like]
        items = (block for source in sources for block in self.items(source))
        empty = (
            sources[0]._parameter().detach().new_empty(0, like.embedding_dim, device=self.device)
        )
        is_unpooled = isinstance(like, UnpooledTable)
        if self.row_format and gains_from(self.row_format, empty):
            kind = QuantizedEmbedding if is_unpooled else QuantizedEmbeddingBag
            try:
                return kind(like, items, empty, self.row_format)
            except ValueError as error:
                raise ValueError(f"{name or 'model'}: {error}") from None
        if isinstance(like, HashTable):
            return _frozen_hash_table(like, items, empty)
        return (CompactEmbedding if is_unpooled else CompactEmbeddingBag)(like, items, empty)


class CompactStack(Stack):
    """The module that `compact` puts in place of an `EmbeddingStack`.

    Each matrix of plain tables that a feature reads becomes one compacted table. Each hash table
    becomes a separate matrix, numbered after those, so that it can grow independently.
    """

    def __init__(self, path: str, like: EmbeddingStack, compactor: Compactor) -> None:
        slices = dict(like._slices)
        hashed = [name for name, place in slices.items() if place.padding_idx == HAS_HOLES]
        for i, name in enumerate(hashed, len(like.weights)):
            slices[name] = slices[name]._replace(matrix=i, first_row=0, rows=MAX_KEYS)
        super().__init__(slices, like.features)
        self.matrices = torch.nn.ModuleList(
            compactor.table(
                f"{path}.weights.{i}".lstrip("."), Table(*like.weights[i].shape), like._tables_in(i)
            )
            for i in self._read
            if i < len(like.weights)
        )
        read = [name for name in hashed if slices[name].matrix in self._read]
        self.tables = NamedTables(
            {n: compactor.table(f"{path}.tables.{n}".lstrip("."), like.tables[n]) for n in read}
        )

    def _tables_in(self, matrix: int) -> list[Any]:
        """Returns, in a list, the one compacted table that replaces a matrix of plain tables."""
        return [self.matrices[self._read.index(matrix)]]

    def _public_op(
        self, layouts: list[str], ids: Tensor, offsets: Tensor | None, weights: Tensor | None
    ) -> Tensor:
        stored: list[Stored] = []
        for matrix in self.matrices:
            stored.append(matrix._stored())  # type: ignore[operator]
        for table in self.tables.values():
            stored.append(table._stored())
        return ops.stored_embedding_stack(*by_field(stored), layouts, ids, offsets, weights)

    def _for_look_up(self, keys: list[str]) -> tuple[Any, ...]:
        """Returns the plan, each feature's hash index or -1, and the compacted tables.

        The plan names no hash tables, because `_find_keys` has mapped keys to rows beforehand.
        """
        plan, _, _, indexes = self._arrange(keys, self._slices)
        features = [feature._replace(hash_table=-1) for feature in plan.features]
        own = [*self.matrices, *self.tables.values()]
        return Plan(features, plan.widths, plan.num_inputs), indexes, own

    def _pool_planned(self, keys: list[str] | None, arrays: list[Any]) -> Tensor | None:
        """Pools with a cached plan, or returns None where the public op is needed.

        The public op is slower: it parses its layouts at each call, and guards against a backward
        pass.
        """
        ids, offsets, weights = arrays
        if weights is not None or not is_eager(ids):
            return None
        plan, indexes, own = self._remembered(keys, self._for_look_up)
        tensors, numbers = [], []
        for table in own:
            rows, coarse, fine, num_ids, like, row_format = table._stored()
            tensors += [rows, coarse, fine, like]
            numbers += [num_ids, ROW_FORMATS.index(row_format)]
        if rows.is_meta or like.requires_grad:
            return None
        if self._has_keys:
            ids = self._find_keys(indexes, ids, offsets)
        return _look_up_stored(plan.handle(rows), tensors, numbers, ids, offsets)


def compacted_parts(model: torch.nn.Module, compactor: Compactor) -> dict[Any, Any]:
    """Maps the model's stacks, and this package's tables outside them, to their replacements."""
    new: dict[Any, Any] = {}
    for path, module in model.named_modules():
        if isinstance(module, CompactEmbeddingBag) and compactor.row_format:
            raise TypeError(
                f"{path or 'model'} is compacted already; give dtype with the model that trains"
            )
        if isinstance(module, EmbeddingStack):
            require_replaceable(path, module)
            new[module] = CompactStack(path, module, compactor)
    for path, table in tables(model).items():
        if not isinstance(table, (TorchTable, Stacked)) and table not in new:
            require_replaceable(path, table)
            new[table] = compactor.table(path, table)
    return new


@torch.inference_mode(False)  # an inference tensor would not show that it has been written to
@torch.no_grad()
def compact(model: torch.nn.Module, *, dtype: str | torch.dtype | None = None) -> Any:
    """Returns a copy of ``model`` for serving, whose tables hold only their non-zero rows.

    The copy is in evaluation mode and does not train. It can be scripted and exported. It gives the
    same predictions: a dropped row still counts in a mean. Tables keep their forward hooks and
    added attributes, but a table that overrides ``forward`` is refused.

    With a ``dtype`` of ``"int8"``, ``"int4"``, ``torch.float16`` or ``torch.bfloat16``, each table
    quantises its rows to that type, unless they would get no smaller. Results keep the model's
    type.

    >>> table = tsg.nn.EmbeddingBag.from_pretrained(torch.tensor([[0.0], [3.0], [0.0]]))
    >>> tsg.nn.compact(table)(torch.tensor([[0, 1]])).tolist()
    [[1.5]]
    """
    compactor = Compactor(lambda table: table._store().contents(), format_for(dtype))
    for path, table in tables(model).items():
        if table._shard is not None:
            raise TypeError(
                f"{path or 'model'} is sharded; save it, and use tsg.distributed.load_for_serving"
            )
    served = copy_with(model, compacted_parts(model, compactor))
    return ready_for_changes(served.eval().requires_grad_(False))
