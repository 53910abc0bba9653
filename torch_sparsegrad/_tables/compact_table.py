"""A table for serving that keeps only its non-zero rows, and finds them through a bitmap."""

import copy
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from .._base.bags import Bags
from .._base.commit import commit
from .._base.library import ops
from .._base.memory import empty_table
from .bitmap import coarse_size, make_bitmap, read_bitmap, with_spare
from .store import Array, Holding, Store
from .table import Stored, Table, UnpooledTable

Items = Iterable[tuple[Tensor, Tensor]]  # distinct ids with their rows, in any order


class CompactStore(Store):
    """The store of a compacted table. Every id that the bitmap lacks reads row 0, which is zeros.

    If dropping rows would save no memory, there is no bitmap, and `rows` has a row for every id.
    """

    tensor_names: tuple[str, ...] = ("rows", "coarse", "fine")

    @property
    def weight(self) -> Tensor:
        return self.table.rows

    def located(self) -> tuple[Tensor, Tensor] | None:
        return read_bitmap(self.table.coarse, self.table.fine) if len(self.table.fine) else None

    def holding(self) -> Holding:
        rows, coarse, fine = self.table.rows, self.table.coarse, self.table.fine
        if len(fine) == 0:
            return Holding("plain", rows, drops_zeros=True)
        return Holding("bitmap", rows, (coarse, fine), drops_zeros=True, may_grow=True)

    def digest(self) -> Tensor:
        if (located := self.located()) is None:
            return ops._row_checksums(self.weight, None, 0, 1).sum()[None]
        ids, positions = located
        total, first = ids.new_zeros(1), 0
        for rows in Array(self.weight, positions).blocks():
            total += ops._row_checksums(rows, ids[first : (first := first + len(rows))], 0, 0).sum()
        return total


def non_zero_items(items: Items, device: torch.device) -> Items:
    for ids, rows in items:
        kept = (rows != 0).any(1)
        yield ids[kept].to(device), rows[kept].to(device)


def compact_buffers(items: Items, num_ids: int, empty: Tensor) -> dict[str, Tensor]:
    """Returns the buffers `rows`, `coarse` and `fine` of a table that holds `items`.

    `empty` is a tensor with no rows, which gives the width, type and device.
    """
    blocks = list(items)
    ids = torch.cat([empty.new_empty(0, dtype=torch.int64), *(ids for ids, _ in blocks)])
    ordered, order = ids.sort()
    coarse, fine = make_bitmap(ordered, num_ids)
    size = 1 + with_spare(len(ids))
    if (num_ids - size) * empty.shape[1] * empty.itemsize > coarse.nbytes + fine.nbytes:
        positions = torch.empty_like(ids)
        positions[order] = torch.arange(1, len(ids) + 1, device=ids.device)
    else:
        size, positions, coarse, fine = num_ids, ids, ids.new_empty(0), ids.new_empty(0)
    stored = empty_table((size, empty.shape[1]), empty.dtype, empty.device).zero_()
    for own, (_, rows) in zip(positions.split([len(b[0]) for b in blocks]), blocks, strict=True):
        stored.index_copy_(0, own, rows)
    return {"rows": stored, "coarse": coarse, "fine": fine}


def by_field(
    tables: list[Stored],
) -> tuple[list[Tensor], list[Tensor], list[Tensor], list[int], list[Tensor], list[str]]:
    """Transposes the tables into the ops' one list for each field. TorchScript has no `zip(*x)`."""
    return (
        [each[0] for each in tables],
        [each[1] for each in tables],
        [each[2] for each in tables],
        [each[3] for each in tables],
        [each[4] for each in tables],
        [each[5] for each in tables],
    )


class CompactEmbeddingBag(Table):
    """The module that `compact` puts in place of an `EmbeddingBag`."""

    rows: Tensor
    coarse: Tensor
    fine: Tensor

    def __init__(self, like: Table, items: Items, empty: Tensor) -> None:
        """Takes its options from `like`, and its rows' width, type and device from `empty`."""
        super().__init__(like.num_embeddings, like.embedding_dim, padding_idx=like.padding_idx)
        self.mode, self.include_last_offset = like.mode, like.include_last_offset
        for name, buffer in self._build(like, non_zero_items(items, empty.device), empty).items():
            self.register_buffer(name, buffer)

    def _build(self, like: Table, items: Items, empty: Tensor) -> dict[str, Tensor]:
        self._row_index = copy.deepcopy(like._row_index)
        return compact_buffers(items, self.num_embeddings, empty)

    def _store(self) -> CompactStore:
        return CompactStore(self)

    def _stored(self) -> Stored:
        rows = self.rows
        return rows, self.coarse, self.fine, self.num_embeddings, rows, ""

    def _pool(self, bags: Bags) -> Tensor:
        ids, offsets, weights, mode, with_last, padding = self._resolve(bags)
        own_offsets: list[Tensor | None] = [offsets]
        own_weights: list[Tensor | None] = [weights]
        table = by_field([self._stored()])
        pooling = [mode], [with_last], [-1 if padding is None else padding]
        return ops.stored_embedding_bags(*table, [0], [ids], own_offsets, own_weights, *pooling)[0]

    def _require_fitting(self, saved: dict[str, Tensor], prefix: str) -> None:
        """Raises unless the three saved buffers fit each other and this table.

        Their lengths may differ from the current ones, as another run keeps another number of rows.
        """
        shapes = {name: list(tensor.shape) for name, tensor in saved.items()}
        count, words = (shapes.get(name, [0])[:1] for name in ("rows", "fine"))
        has_bitmap = words != [0]
        fitting = {
            "rows": [*(count if has_bitmap else [self.num_embeddings]), self.rows.shape[1]],
            "coarse": [coarse_size(self.num_embeddings) * has_bitmap],
            "fine": words,
        }
        if shapes != fitting:
            raise RuntimeError(
                f"the compacted table {prefix[:-1] or 'itself'} needs rows, coarse and fine from a "
                f"table of [{self.num_embeddings}, {self.embedding_dim}], but got {shapes}"
            )
        if saved["rows"].is_floating_point() != self.rows.is_floating_point():
            raise RuntimeError(
                f"the compacted table {prefix[:-1] or 'itself'} has rows of {self.rows.dtype}, but "
                f"got {saved['rows'].dtype}; compact both models with the same dtype"
            )

    def _load_rows(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        names = [name for name in CompactStore.tensor_names if prefix + name in state]
        saved = {name: state[prefix + name] for name in names}
        if saved:
            self._require_fitting(saved, prefix)
        resized = {name: getattr(self, name).new_empty(saved[name].shape) for name in saved}

        def load() -> None:
            for name, buffer in resized.items():
                setattr(self, name, buffer)
            Table._load_rows(self, state, prefix, *rest)

        commit(load)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            raise AttributeError(
                f"a compacted table has no {name!r}: it keeps neither a whole weight nor a "
                "subclass's methods. Call the table; tsg.nn.Embedding gives a row for each id"
            ) from None

    def extra_repr(self) -> str:
        located = None if self.rows.is_meta else self._store().located()
        kept = len(self.rows if located is None else located[0])
        return f"{kept} of {self.num_embeddings} rows, {self.embedding_dim}, mode={self.mode!r}"


class CompactEmbedding(UnpooledTable, CompactEmbeddingBag):
    """The module that `compact` puts in place of an `Embedding`."""

    def _skipped_id(self) -> int | None:
        return None  # as in Embedding, padding_idx reads its stored row
