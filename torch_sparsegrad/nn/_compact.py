"""Tables for serving that keep only their non-zero rows."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from .. import _registry
from .._memory import row_blocks
from .._ragged.layout import splits_from_lengths
from .._ragged.tensor import MaybeRagged
from ._bags import plain_bags
from ._collection import Collection
from ._embedding_bag import EmbeddingBag

_MARKS_A_WORD = 32  # csrc/kernels/compact_index.h describes the index


def _index_level(present: Tensor) -> tuple[Tensor, Tensor]:
    """The words that mark these ascending numbers, and which words they are."""
    numbers, counts = (present // _MARKS_A_WORD).unique_consecutive(return_counts=True)
    splits = splits_from_lengths(counts)
    bits = 1 << (_MARKS_A_WORD - 1 - present % _MARKS_A_WORD)
    marks = torch.ops.torch_sparsegrad.ragged_reduce(bits, splits, "sum")
    return marks | (splits[1:] + 1) << 32, numbers


class CompactEmbeddingBag(torch.nn.Module):
    """What `compact` puts in place of an `EmbeddingBag`."""

    rows: Tensor
    coarse: Tensor
    fine: Tensor

    def __init__(
        self, like: Any, blocks: Iterable[tuple[Tensor, Tensor]], device: torch.device
    ) -> None:
        """`blocks` gives ids with their rows, in any order; `like` gives the options."""
        super().__init__()
        self.num_embeddings = like.num_embeddings
        self.embedding_dim = like.embedding_dim
        self.mode = like.mode
        self.include_last_offset = like.include_last_offset
        self.padding_idx = like.padding_idx
        kept_ids = [torch.tensor([-1], device=device)]  # sorts the row of zeros first
        kept_rows = [torch.zeros(1, self.embedding_dim, dtype=like.weight.dtype, device=device)]
        for ids, rows in blocks:
            non_zero = (rows != 0).any(1)
            kept_ids.append(ids[non_zero].to(device))
            kept_rows.append(rows[non_zero].to(device))
        ids, order = torch.cat(kept_ids).sort()
        fine, runs = _index_level(ids[1:])
        words, numbers = _index_level(runs)
        coarse = ids.new_zeros(-(-self.num_embeddings // _MARKS_A_WORD**2))
        self.register_buffer("rows", torch.cat(kept_rows)[order])
        self.register_buffer("coarse", coarse.index_put_((numbers,), words))
        self.register_buffer("fine", torch.cat([fine.new_zeros(1), fine]))
        self.register_load_state_dict_pre_hook(_take_saved_sizes)

    def forward(
        self,
        input: MaybeRagged,
        offsets: Tensor | None = None,
        per_sample_weights: MaybeRagged | None = None,
    ) -> Tensor:
        closed = self.include_last_offset
        if not torch.jit.is_scripting():
            input, offsets, per_sample_weights, closed = plain_bags(
                input, offsets, per_sample_weights, closed
            )
        return torch.ops.torch_sparsegrad.compact_embedding_bag(
            self.rows,
            self.coarse,
            self.fine,
            self.num_embeddings,
            input,
            offsets,
            per_sample_weights,
            self.mode,
            closed,
            self.padding_idx,
        )

    def extra_repr(self) -> str:
        kept = len(self.rows) - 1
        return f"{kept} of {self.num_embeddings} rows, {self.embedding_dim}, mode={self.mode!r}"


def _take_saved_sizes(module: Any, state: dict[str, Tensor], prefix: str, *rest: Any) -> None:
    """Another run of training keeps another number of rows."""
    for name in ("rows", "fine"):
        buffer, saved = getattr(module, name), state.get(prefix + name)
        if saved is not None and saved.shape[1:] == buffer.shape[1:]:
            setattr(module, name, buffer.new_zeros(saved.shape))


class CompactCollection(Collection):
    """What `compact` puts in place of an `EmbeddingBagCollection`."""

    def __init__(
        self, tables: Mapping[str, CompactEmbeddingBag], features: Mapping[str, str]
    ) -> None:
        super().__init__(tables, features, CompactEmbeddingBag)

    def forward(
        self,
        inputs: dict[str, MaybeRagged],
        offsets: dict[str, Tensor] | None = None,
        per_sample_weights: dict[str, MaybeRagged] | None = None,
    ) -> dict[str, Tensor]:
        self._check_features(inputs, offsets, per_sample_weights)
        outputs: dict[str, Tensor] = {}
        for feature, ids in inputs.items():
            its_offsets = None if offsets is None else offsets.get(feature)
            its_weights = None if per_sample_weights is None else per_sample_weights.get(feature)
            for name, table in self.tables.items():  # TorchScript cannot look a module up by name
                if name == self.features[feature]:
                    outputs[feature] = table(ids, its_offsets, its_weights)
        return outputs


def _blocks_of(table: Tensor) -> Iterable[tuple[Tensor, Tensor]]:
    first = 0
    for rows in row_blocks(table.detach()):
        yield torch.arange(first, first + len(rows), device=table.device), rows
        first += len(rows)


def copy_with_tables(model: torch.nn.Module, tables: dict[int, Any], collection_type: Any) -> Any:
    """A deep copy that has `tables[id(table)]` for each table, which is never copied itself."""
    memo = dict(tables)
    for module in model.modules():
        if isinstance(module, Collection) and all(id(t) in tables for t in module.tables.values()):
            replaced = {name: tables[id(table)] for name, table in module.tables.items()}
            memo[id(module)] = collection_type(replaced, module.features)
    return copy.deepcopy(model, memo)


def compact(model: torch.nn.Module) -> Any:
    """A copy of ``model`` for serving, in evaluation mode, whose tables hold only non-zero rows.

    It gives the same predictions: a dropped row still counts in a mean. It scripts and exports,
    and its tables do not train.

    >>> table = tsg.nn.EmbeddingBag.from_pretrained(torch.tensor([[0.0], [3.0], [0.0]]))
    >>> tsg.nn.compact(table)(torch.tensor([[0, 1]])).tolist()
    [[1.5]]
    """
    tables = {}
    for name, module in model.named_modules():
        if module in _registry.sharded_tables:
            raise TypeError(
                f"{name or 'model'} is sharded; save it, and use tsg.distributed.load_for_serving"
            )
        if isinstance(module, EmbeddingBag):
            blocks = _blocks_of(module.weight)
            tables[id(module)] = CompactEmbeddingBag(module, blocks, module.weight.device)
    return copy_with_tables(model, tables, CompactCollection).eval().requires_grad_(False)
