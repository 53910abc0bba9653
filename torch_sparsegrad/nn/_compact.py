"""Tables for serving that keep only their non-zero rows."""

import copy
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from .._base.bags import Bags
from .._base.commit import commit
from .._base.library import ops
from .._ragged.layout import splits_from_lengths
from .._table import Table, TorchTable, UnpooledTable, block_rows, tables
from ._collection import EmbeddingBagCollection
from ._hash_embedding_bag import HashEmbeddingBag, serving_copy
from ._rewriting import copy_with, require_replaceable
from ._stack import EmbeddingStack
from ._stack_input import Stack
from ._stacked_table import StackedTable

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


class CompactEmbeddingBag(Table):
    """What `compact` puts in place of a table that pools."""

    rows: Tensor
    coarse: Tensor
    fine: Tensor
    _is_compact = True

    def __init__(
        self, like: Table, blocks: Iterable[tuple[range, Tensor]], device: torch.device
    ) -> None:
        """`blocks` gives rows with their numbers, in any order; `like` gives all else."""
        super().__init__(like.num_embeddings, like.embedding_dim, padding_idx=like.padding_idx)
        self.mode, self.include_last_offset = like.mode, like.include_last_offset
        self._row_index = copy.deepcopy(like._row_index)
        kept_ids = [torch.empty(0, dtype=torch.int64, device=device)]
        kept_rows = [torch.empty(0, self.embedding_dim, dtype=like.weight.dtype, device=device)]
        for numbers, rows in blocks:
            non_zero = (rows != 0).any(1).nonzero()[:, 0]
            kept_ids.append((numbers.start + numbers.step * non_zero).to(device))
            kept_rows.append(rows[non_zero].to(device))
        for name, buffer in self._buffers_for(torch.cat(kept_ids), torch.cat(kept_rows)).items():
            self.register_buffer(name, buffer)
        self.register_load_state_dict_pre_hook(_take_saved_sizes)

    def _load_from_state_dict(self, *arguments: Any) -> None:
        """Its three buffers make sense only together."""
        commit(super()._load_from_state_dict, *arguments)

    def _buffers_for(self, ids: Tensor, rows: Tensor) -> dict[str, Tensor]:
        """They hold those of the rows that are not zero, after one that is."""
        order = ids.argsort()
        order = order[(rows != 0).any(1)[order]]
        fine, runs = _index_level(ids[order])
        words, positions = _index_level(runs)
        coarse = ids.new_zeros(-(-self.num_embeddings // _MARKS_A_WORD**2))
        stored = rows.new_zeros(len(order) + 1, self.embedding_dim)
        torch.index_select(rows, 0, order, out=stored[1:])
        fine = torch.cat([fine.new_zeros(1), fine])
        return {"rows": stored, "coarse": coarse.index_put_((positions,), words), "fine": fine}

    def _stored_ids(self) -> Tensor:
        """Those of `rows[1:]`, which ascend."""
        (words,) = self.coarse.nonzero(as_tuple=True)
        return _marked(self.fine[1:], _marked(self.coarse[words], words))

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            raise AttributeError(
                f"a compacted table has no {name!r}: it keeps neither a whole weight nor a "
                "subclass's methods. Call the table; tsg.nn.Embedding gives a row for each id"
            ) from None

    def _pool(self, bags: Bags) -> Tensor:
        return self._pool_stored(bags)

    def _pool_stored(self, bags: Bags) -> Tensor:
        return ops.compact_embedding_bag(
            self.rows, self.coarse, self.fine, self.num_embeddings, *bags
        )

    def extra_repr(self) -> str:
        kept = len(self.rows) - 1
        return f"{kept} of {self.num_embeddings} rows, {self.embedding_dim}, mode={self.mode!r}"


class CompactEmbedding(UnpooledTable, CompactEmbeddingBag):
    """What `compact` puts in place of an `Embedding`."""

    def _pool(self, bags: Bags) -> Tensor:
        one_id_each = Bags(bags.ids.reshape(-1, 1), None, None, "sum", False, None)
        return self._pool_stored(one_id_each).view(list(bags.ids.shape) + [self.embedding_dim])  # noqa: RUF005


def compacted(like: Table, blocks: Iterable[tuple[range, Tensor]], device: torch.device) -> Table:
    kind = CompactEmbedding if isinstance(like, UnpooledTable) else CompactEmbeddingBag
    return kind(like, blocks, device)


def _take_saved_sizes(module: Table, state: dict[str, Tensor], prefix: str, *rest: object) -> None:
    """Another run of training keeps another number of rows."""
    own = {name: getattr(module, name) for name in ("rows", "coarse", "fine")}
    saved = {name: state[prefix + name].shape for name in own if prefix + name in state}
    if not saved:
        return
    fitting = {name: (*saved.get(name, (0,))[:1], *own[name].shape[1:]) for name in own}
    if saved != fitting | {"coarse": own["coarse"].shape}:
        raise RuntimeError(
            f"the compacted table {prefix[:-1] or 'itself'} needs rows, coarse and fine from a "
            f"table of [{module.num_embeddings}, {module.embedding_dim}], but got {saved}"
        )
    for name, buffer in {n: own[n].new_zeros(saved[n]) for n in ("rows", "fine")}.items():
        setattr(module, name, buffer)


Blocks = Iterator[tuple[range, Tensor]]


class CompactStack(Stack):
    """What `compact` puts in place of a stack: a compacted table for each matrix that is read."""

    def __init__(
        self, like: EmbeddingStack, blocks_of: Callable[[Table], Blocks], device: torch.device
    ) -> None:
        super().__init__(like._slices, like.features)

        def blocks(matrix: int) -> Blocks:
            tables = [t for t in like.tables.values() if t._slice.matrix == matrix]
            for table in {t._slice[:3]: t for t in tables}.values():  # some share their rows
                first = table._slice.first_row
                for own, rows in blocks_of(table):
                    yield range(first + own.start, first + own.stop, own.step), rows

        self.matrices = torch.nn.ModuleList()
        for i in self._read:
            self.matrices.append(CompactEmbeddingBag(like._matrix(i), blocks(i), device))

    def _pool(
        self, layouts: list[str], ids: Tensor, offsets: Tensor | None, weights: Tensor | None
    ) -> Tensor:
        return ops.compact_embedding_stack(
            [matrix.rows for matrix in self.matrices],
            [matrix.coarse for matrix in self.matrices],
            [matrix.fine for matrix in self.matrices],
            [matrix.num_embeddings for matrix in self.matrices],
            layouts,
            ids,
            offsets,
            weights,
        )


def compacted_stacks(
    model: torch.nn.Module, blocks_of: Callable[[Table], Blocks], device: torch.device | None = None
) -> dict[Any, Any]:
    """A replacement for each of the model's stacks."""
    new = {}
    for path, stack in model.named_modules():
        if isinstance(stack, EmbeddingStack):
            require_replaceable(path, stack)
            new[stack] = CompactStack(stack, blocks_of, device or stack.weights[0].device)
    return new


def _own_blocks(table: Table) -> Blocks:
    table._require_declared_shape()
    ids, size = table._own_rows(), block_rows(table.embedding_dim)
    for first in range(0, len(ids), size):
        yield ids[first : first + size], table.weight.detach()[first : first + size]


class CompactCollection(EmbeddingBagCollection):
    """Pickles of format 1 name this class."""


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
        if table._peers is not None:
            raise TypeError(
                f"{path or 'model'} is sharded; save it, and use tsg.distributed.load_for_serving"
            )
    replacements = compacted_stacks(model, _own_blocks)
    for path, table in tables(model).items():
        if not isinstance(table, (TorchTable, StackedTable)) and table not in replacements:
            require_replaceable(path, table)
            if isinstance(table, HashEmbeddingBag):
                replacements[table] = serving_copy(table, *table.items(), compact=True)
            else:
                replacements[table] = compacted(table, _own_blocks(table), table.weight.device)
    return copy_with(model, replacements).eval().requires_grad_(False)
