"""A model as tables of rows by id, and dense tensors. It looks the same compacted or not."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._base.library import ops
from .._base.torch_internals import increment_versions, is_saved_buffer
from .._table import Table, TorchTable
from ._compact import CompactEmbeddingBag, CompactStack
from ._hash_embedding_bag import HashEmbeddingBag, serving_copy
from ._stack import EmbeddingStack

Write = Callable[[], object]  # it allocates nothing, and cannot fail
_BLOCK = 256


class Snapshot(NamedTuple):
    checksums: Tensor
    keys: Tensor | None = None  # of a hash table's rows, with a mark on those in use
    used: Tensor | None = None


class Difference(NamedTuple):
    ids: Tensor
    rows: Tensor
    evicted: Tensor


def _differing(old: Tensor, new: Tensor) -> Tensor:
    """Where two vectors of checksums differ. Summing blocks is quicker than comparing each pair."""
    whole = len(new) - len(new) % _BLOCK
    old_sums, new_sums = (each[:whole].view(-1, _BLOCK).sum(1) for each in (old, new))
    blocks = (old_sums != new_sums).nonzero() * _BLOCK + torch.arange(_BLOCK, device=new.device)
    suspects = torch.cat([blocks.flatten(), torch.arange(whole, len(new), device=new.device)])
    return suspects[old[suspects] != new[suspects]]


class Rows:
    """A plain table, or one rank's part of one."""

    def __init__(self, table: Table, weight: Tensor) -> None:
        self.table, self.weight = table, weight.detach()
        size = "hashed" if table._is_keyed else table.num_embeddings
        self.outline = f"{size} x {table.embedding_dim} {weight.dtype}"
        self.outline += "" if isinstance(table, TorchTable) else f" {table.mode}"

    def snapshot(self) -> Snapshot:
        if (ids := self.table._ids_of_rows()) is not None:
            return Snapshot(ops._row_checksums(self.weight, ids, 0, 0) * (ids >= 0))
        self.table._require_declared_shape()
        own = self.table._own_rows()
        return Snapshot(ops._row_checksums(self.weight, None, own.start, own.step))

    def difference(self, old: Snapshot, new: Snapshot) -> Difference:
        changed, own = _differing(old.checksums, new.checksums), self.table._own_rows()
        ids = self.table._ids_of_rows()
        ids = own.start + own.step * changed if ids is None else ids[changed]
        return Difference(ids, self.weight[changed], changed[:0])

    def prepare(self, change: Difference) -> Write:
        def write() -> None:
            self.weight.index_copy_(0, change.ids, change.rows)

        return write


def _merged(ids: Tensor, rows: Tensor, change: Difference) -> tuple[Tensor, Tensor]:
    kept = ~torch.isin(ids, torch.cat([change.ids, change.evicted]))
    return torch.cat([ids[kept], change.ids]), torch.cat([rows[kept], change.rows])


class CompactRows(Rows):
    table: CompactEmbeddingBag

    def snapshot(self) -> Snapshot:
        return Snapshot(ops._row_checksums(self.weight[1:], self.table._stored_ids(), 0, 0))

    def prepare(self, change: Difference) -> Write:
        buffers = self.table._buffers_for(
            *_merged(self.table._stored_ids(), self.weight[1:], change)
        )

        def write() -> None:
            for name, buffer in buffers.items():
                setattr(self.table, name, buffer)

        return write


class KeyedRows(Rows):
    table: HashEmbeddingBag

    def snapshot(self) -> Snapshot:
        index = self.table._row_index
        keys, last_seen = index.by_row().unbind(1)
        keys, used = keys.contiguous(), last_seen >= 0
        return Snapshot(ops._row_checksums(self.weight[: index.end], keys, 0, 0) * used, keys, used)

    def difference(self, old: Snapshot, new: Snapshot) -> Difference:
        size = max(len(old.checksums), len(new.checksums))
        (old_sums, old_keys, was_used), (sums, keys, used) = (
            [
                torch.nn.functional.pad(each, (0, size - len(each)))
                for each in one
                if each is not None
            ]
            for one in (old, new)
        )
        stays = was_used & used & (old_keys == keys)
        changed = (used & ~(stays & (old_sums == sums))).nonzero()[:, 0]
        return Difference(keys[changed], self.weight[changed], old_keys[was_used & ~stays])

    def prepare(self, change: Difference) -> Write:
        table = self.table
        new = serving_copy(table, *_merged(*table.items(), change), table._drops_zero_rows)

        def write() -> None:
            table.weight.data, table.num_embeddings = new.weight.data, new.num_embeddings
            table._row_index.take_over(new._row_index)
            table._reservation().rows = new._row_index.end
            table._reservation().renumberings += 1
            increment_versions([table.weight])

        return write


def _rows_of(path: str, table: Table) -> Rows:
    if isinstance(table, CompactEmbeddingBag):
        return CompactRows(table, table.rows)
    if not isinstance(table.weight, torch.nn.Parameter):
        raise TypeError(f"the weight of {path or 'model'} is computed, but must be a Parameter")
    return (KeyedRows if table._is_keyed else Rows)(table, table.weight)


def _matrices_of(path: str, stack: Any) -> Iterator[tuple[str, Rows]]:
    for position, i in enumerate(stack._read):
        is_compact = isinstance(stack, CompactStack)
        table = stack.matrices[position] if is_compact else stack._matrix(i)
        rows = _rows_of(path, table)
        rows.outline += f" {stack._layouts[position]}"
        yield f"{path}.weights.{i}", rows


class Parts(NamedTuple):
    tables: dict[str, Rows]
    dense: dict[str, Tensor]


def parts_of(model: torch.nn.Module) -> Parts:
    if not isinstance(model, torch.nn.Module) or isinstance(model, torch.jit.ScriptModule):
        raise TypeError(f"the model is a {type(model).__name__}, but must be an eager Module")
    parts = Parts({}, {})
    inside_stacks: set[torch.nn.Module] = set()
    for path, module in model.named_modules():
        own: tuple[str, ...] = ()
        if module in inside_stacks:
            continue
        if isinstance(module, (EmbeddingStack, CompactStack)):
            parts.tables.update(_matrices_of(path, module))
            for name in ("weights", "tables", "matrices"):
                inside_stacks.update(
                    getattr(module, name).modules() if hasattr(module, name) else ()
                )
        elif isinstance(module, Table):
            parts.tables[path] = _rows_of(path, module)
            own = (
                ("rows", "coarse", "fine")
                if isinstance(module, CompactEmbeddingBag)
                else ("weight",)
            )
        elif isinstance(module, (torch.nn.Embedding, torch.nn.EmbeddingBag)):
            parts.tables[path], own = _rows_of(path, TorchTable(module)), ("weight",)
        buffers = [
            each for each in module.named_buffers(recurse=False) if is_saved_buffer(module, each[0])
        ]
        for name, tensor in (*module.named_parameters(recurse=False), *buffers):
            if name not in own:
                parts.dense[f"{path}.{name}"] = tensor.detach()
    for name, tensor in (*parts.dense.items(), *((n, t.weight) for n, t in parts.tables.items())):
        if tensor.is_meta or tensor.layout != torch.strided:
            raise ValueError(f"{name or 'the model'} is sparse or on the meta device")
    return parts
