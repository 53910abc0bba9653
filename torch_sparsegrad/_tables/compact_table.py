"""A table for serving that keeps only its non-zero rows, which a bitmap finds."""

import copy
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._base.bags import Bags
from .._base.commit import commit
from .._base.library import ops
from .._ragged.layout import splits_from_lengths
from .store import Blocks, Change, Store, Write
from .table import Table, UnpooledTable

_MARKS_A_WORD = 32  # csrc/index/compact_index.h describes the index


def _index_level(present: Tensor) -> tuple[Tensor, Tensor]:
    """The words that mark these ascending numbers, and which words they are."""
    numbers, counts = (present // _MARKS_A_WORD).unique_consecutive(return_counts=True)
    splits = splits_from_lengths(counts)
    bits = 1 << (_MARKS_A_WORD - 1 - present % _MARKS_A_WORD)
    marks = ops.ragged_reduce(bits, splits, "sum")
    return marks | (splits[1:] + 1) << 32, numbers


def _marked(words: Tensor, numbers: Tensor) -> Tensor:
    """The inverse of `_index_level`."""
    bits = 1 << torch.arange(_MARKS_A_WORD - 1, -1, -1, device=words.device)
    which, mark = (words[:, None] & bits).nonzero(as_tuple=True)
    return numbers[which] * _MARKS_A_WORD + mark


class CompactStore(Store):
    """`rows` has the rows that are not zero, by ascending id, after one that is."""

    tensor_names = ("rows", "coarse", "fine")

    @property
    def weight(self) -> Tensor:
        return self.table.rows[1:]

    def _ids(self) -> Tensor:
        (words,) = self.table.coarse.nonzero(as_tuple=True)
        return _marked(self.table.fine[1:], _marked(self.table.coarse[words], words))

    def buffers_for(self, ids: Tensor, rows: Tensor) -> dict[str, Tensor]:
        order = ids.argsort()
        order = order[(rows != 0).any(1)[order]]
        fine, runs = _index_level(ids[order])
        words, positions = _index_level(runs)
        coarse = ids.new_zeros(-(-self.table.num_embeddings // _MARKS_A_WORD**2))
        stored = rows.new_zeros(len(order) + 1, rows.shape[1])
        torch.index_select(rows, 0, order, out=stored[1:])
        fine = torch.cat([fine.new_zeros(1), fine])
        return {"rows": stored, "coarse": coarse.index_put_((positions,), words), "fine": fine}

    def snapshot(self) -> Sequence[Tensor]:
        return [ops._row_checksums(self.weight, self._ids(), 0, 0)]

    def prepare_change(self, change: Change) -> Write:
        buffers = self.buffers_for(*change.applied_to(self._ids(), self.weight))
        return partial(self.set_buffers, buffers)

    def set_buffers(self, buffers: Mapping[str, Tensor]) -> None:
        for name, buffer in buffers.items():
            setattr(self.table, name, buffer)


class CompactEmbeddingBag(Table):
    """What `compact` puts in place of a table that pools."""

    rows: Tensor
    coarse: Tensor
    fine: Tensor

    def __init__(self, like: Table, blocks: Blocks, empty: Tensor) -> None:
        """`blocks` come in any order. `empty` has the rows' width, type and device."""
        super().__init__(like.num_embeddings, like.embedding_dim, padding_idx=like.padding_idx)
        self.mode, self.include_last_offset = like.mode, like.include_last_offset
        self._row_index = copy.deepcopy(like._row_index)
        kept_ids, kept_rows = [empty.new_empty(0, dtype=torch.int64)], [empty]
        for ids, rows in blocks:
            non_zero = (rows != 0).any(1).nonzero()[:, 0]
            kept_ids.append((ids.start + ids.step * non_zero).to(empty.device))
            kept_rows.append(rows[non_zero].to(empty.device))
        buffers = self._store().buffers_for(torch.cat(kept_ids), torch.cat(kept_rows))
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer)

    def _store(self) -> CompactStore:
        return CompactStore(self)

    def _pool(self, bags: Bags) -> Tensor:
        return ops.compact_embedding_bag(
            self.rows, self.coarse, self.fine, self.num_embeddings, *self._resolve(bags)
        )

    def _load_rows(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Another run keeps another number of rows. The three buffers make sense only together."""
        own = {name: getattr(self, name) for name in CompactStore.tensor_names}
        saved = {name: state[prefix + name].shape for name in own if prefix + name in state}
        fitting = {name: (*saved.get(name, (0,))[:1], *own[name].shape[1:]) for name in own}
        if saved and saved != fitting | {"coarse": own["coarse"].shape}:
            raise RuntimeError(
                f"the compacted table {prefix[:-1] or 'itself'} needs rows, coarse and fine from a "
                f"table of [{self.num_embeddings}, {self.embedding_dim}], but got {saved}"
            )
        resized = {name: own[name].new_zeros(saved[name]) for name in saved if name != "coarse"}

        def load() -> None:
            self._store().set_buffers(resized)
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
        kept = len(self.rows) - 1
        return f"{kept} of {self.num_embeddings} rows, {self.embedding_dim}, mode={self.mode!r}"


class CompactEmbedding(UnpooledTable, CompactEmbeddingBag):
    """What `compact` puts in place of an `Embedding`."""

    def _skipped_id(self) -> int | None:
        return None  # padding reads its stored row
