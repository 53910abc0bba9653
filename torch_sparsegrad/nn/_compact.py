"""Copies of a model for serving."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._base.bags import HAS_HOLES
from .._base.library import ops
from .._tables.compact_table import CompactEmbedding, CompactEmbeddingBag
from .._tables.hash_index import MAX_KEYS
from .._tables.hash_store import items_in, non_zero_rows
from .._tables.hash_table import HashTable
from .._tables.store import Blocks, Contents
from .._tables.table import Table, TorchTable, UnpooledTable, tables
from ._hashed import HashEmbedding, HashEmbeddingBag
from ._named_tables import NamedTables
from ._rewriting import copy_with, require_replaceable
from ._stack import EmbeddingStack
from ._stack_input import Stack
from ._stacked_table import Stacked

ContentsOf = Callable[[Table], Contents]
_HASH_OPTIONS = ("init_std", "padding_key", "seed", "fused", "when_full")


def _no_rows(table: Table, device: torch.device | None) -> Tensor:
    return table._parameter().detach().new_empty(0, table.embedding_dim, device=device)


def _compacted(like: Table, contents: Contents, device: torch.device | None) -> Table:
    is_unpooled, empty = isinstance(like, UnpooledTable), _no_rows(like, device)
    if not isinstance(like, HashTable):
        kind = CompactEmbedding if is_unpooled else CompactEmbeddingBag
        return kind(like, contents.blocks("weight"), empty)
    keys, rows = items_in(contents, empty)
    kept, names = non_zero_rows(rows), () if is_unpooled else ("mode", "include_last_offset")
    options = {name: getattr(like, name) for name in (*_HASH_OPTIONS, *names)}
    hashed = HashEmbedding if is_unpooled else HashEmbeddingBag
    table = hashed.from_items(keys[kept], rows[kept], **options)
    table._drops_zero_rows = True
    return table


class CompactStack(Stack):
    """What `compact` puts in place of a stack.

    It has a compacted table for each matrix of plain tables that is read. Each hash table is a
    matrix of its own after those, so that it can grow by itself.
    """

    def __init__(
        self, like: EmbeddingStack, contents_of: ContentsOf, device: torch.device | None
    ) -> None:
        slices = dict(like._slices)
        hashed = [name for name, place in slices.items() if place.padding_idx == HAS_HOLES]
        for i, name in enumerate(hashed, len(like.weights)):
            slices[name] = slices[name]._replace(matrix=i, first_row=0, rows=MAX_KEYS)
        super().__init__(slices, like.features)

        def blocks(matrix: int) -> Blocks:
            for table in like._tables_in(matrix):
                first = table._slice.first_row
                for ids, rows in contents_of(table).blocks("weight"):
                    yield range(first + ids.start, first + ids.stop, ids.step), rows

        self.matrices = torch.nn.ModuleList()
        for i in (matrix for matrix in self._read if matrix < len(like.weights)):
            empty = _no_rows(like._tables_in(i)[0], device)
            self.matrices.append(
                CompactEmbeddingBag(Table(*like.weights[i].shape), blocks(i), empty)
            )
        read = [name for name in hashed if slices[name].matrix in self._read]
        self.tables = NamedTables(
            {n: _compacted(like.tables[n], contents_of(like.tables[n]), device) for n in read}
        )

    def _public_op(
        self, layouts: list[str], ids: Tensor, offsets: Tensor | None, weights: Tensor | None
    ) -> Tensor:
        rows = [matrix.rows for matrix in self.matrices]
        coarse = [matrix.coarse for matrix in self.matrices]
        fine = [matrix.fine for matrix in self.matrices]
        sizes = torch.jit.annotate(list[int], [])
        for matrix in self.matrices:
            sizes.append(matrix.num_embeddings)
        for table in self.tables.values():  # without a bitmap
            rows.append(table.weight)
            sizes.append(table.weight.shape[0])
        none = [ids.new_empty([0], dtype=torch.int64)] * (len(rows) - len(fine))
        return ops.compact_embedding_stack(
            rows, coarse + none, fine + none, sizes, layouts, ids, offsets, weights
        )


def compacted_parts(
    model: torch.nn.Module, contents_of: ContentsOf, device: torch.device | None = None
) -> dict[Any, Any]:
    """A replacement for each of the model's stacks, and for each of our tables outside them."""
    new: dict[Any, Any] = {}
    for path, stack in model.named_modules():
        if isinstance(stack, EmbeddingStack):
            require_replaceable(path, stack)
            new[stack] = CompactStack(stack, contents_of, device)
    for path, table in tables(model).items():
        if not isinstance(table, (TorchTable, Stacked)) and table not in new:
            require_replaceable(path, table)
            new[table] = _compacted(table, contents_of(table), device)
    return new


def compact(model: torch.nn.Module) -> Any:
    """A copy of ``model`` for serving, in evaluation mode, whose tables hold only non-zero rows.

    It gives the same predictions: a dropped row still counts in a mean. It scripts and exports,
    and its tables do not train. They keep their forward hooks and added attributes; one with a
    ``forward`` of its own is refused.

    >>> table = tsg.nn.EmbeddingBag.from_pretrained(torch.tensor([[0.0], [3.0], [0.0]]))
    >>> tsg.nn.compact(table)(torch.tensor([[0, 1]])).tolist()
    [[1.5]]
    """
    for path, table in tables(model).items():
        if table._shard is not None:
            raise TypeError(
                f"{path or 'model'} is sharded; save it, and use tsg.distributed.load_for_serving"
            )
    replacements = compacted_parts(model, lambda table: table._store().contents())
    return copy_with(model, replacements).eval().requires_grad_(False)
