"""Tables built only from torch ops that ONNX has too. They are meant for export, not for speed."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from .._base.bags import HAS_HOLES, Bags
from .._base.memory import sum_dtype
from .._base.torch_internals import assume
from .._ranks.wrappers import unwrapped
from .._tables.hash_index import HashIndex
from .._tables.table import Table, UnpooledTable
from ..features import Encoder
from ..nn import compact
from ..nn._compact import CompactStack
from ..nn._rewriting import copy_with
from ..nn._stack_input import Stack, _as_dict


def _zero_if(holds: Tensor) -> Tensor:
    """Returns zeros shaped like `holds`, or causes an index error if any of it is false.

    This stands in for an assertion, which ONNX lacks. ONNX also wraps negative indices silently.
    """
    zero = holds.new_zeros(1, dtype=torch.int64)
    return zero.index_select(0, (~holds).long().reshape(-1)).reshape(holds.shape)


class _Rows(Module):
    """Looks up each id's row, or zeros if it has none. Only the rows read are dequantised."""

    keys: Tensor | None
    values: Tensor
    scales: Tensor | None
    like: Tensor  # has the results' dtype

    def __init__(self, table: Table) -> None:
        super().__init__()
        store = table._store()
        held, located = store.holding(), store.located()
        rows, row_format = held.rows, held.row_format
        keys, self.width = None, table.embedding_dim
        # Append a row of zeros for absent ids, and a largest key at which every search stops.
        if located is not None:
            keys = torch.cat([located[0], located[0].new_full([1], 2**63 - 1)])
            rows = torch.cat([rows[located[1]], rows.new_zeros(1, rows.shape[1])])
        has_codes, self.has_nibbles = row_format in ("int8", "int4"), row_format == "int4"
        scales = rows[:, :4].clone(memory_format=torch.contiguous_format) if has_codes else None
        if row_format:
            rows = rows[:, 4:].clone() if has_codes else rows.view(getattr(torch, row_format))
        self.register_buffer("keys", keys)
        self.register_buffer("values", rows.detach())
        self.register_buffer("scales", None if scales is None else scales.view(torch.float16))
        self.register_buffer("like", store.weight.new_zeros(1))

    def _search(self, keys: Tensor, ids: Tensor) -> Tensor:
        """Returns each id's position in the sorted `keys`, or the last position if it is absent.

        The binary search is written out, as ONNX has no such op.
        """
        last, found = len(keys) - 1, torch.zeros_like(ids)
        for bit in reversed(range(last.bit_length())):
            probe = (found + (2**bit - 1)).clamp(max=last)
            found = torch.where(keys.index_select(0, probe) < ids, probe + 1, found)
        return torch.where(keys.index_select(0, found) == ids, found, last)

    def forward(self, ids: Tensor) -> Tensor:
        """Takes a vector of ids, and returns `[ids, width]` in the dtype for accumulating sums."""
        positions = ids if self.keys is None else self._search(self.keys, ids)
        rows, dtype = self.values.index_select(0, positions), sum_dtype(self.like.dtype)
        if self.scales is None:
            return rows.to(dtype)
        codes, scales = rows.float(), self.scales.index_select(0, positions).float()
        if self.has_nibbles:
            high = (codes / 16).floor()
            codes = torch.stack([codes - 16 * high, high], 2).flatten(1)[:, : self.width]
        return (codes * scales[:, :1] + scales[:, 1:]).to(dtype)


def _bag_of_each_entry(offsets: Tensor, count: Any) -> Tensor:
    """Returns the bag of each of `count` entries. `offsets` must include the last offset."""
    is_valid = (offsets[1:] >= offsets[:-1]).all() & (offsets[0] == 0) & (offsets[-1] == count)
    ends = offsets[1:] + _zero_if(is_valid)
    return ends.new_zeros(count + 1).scatter_add(0, ends, torch.ones_like(ends)).cumsum(0)[:-1]


def _pool(rows: _Rows, bags: Bags, num_ids: int | None, first_row: int = 0) -> Tensor:
    """Pools the bags' rows. Ids must be below `num_ids`, unless that is None.

    `bags.padding_idx` may be any key, even a negative one.
    """
    ids = bags.ids.reshape(-1).long()
    checked = ids if num_ids is None else ids + _zero_if((ids >= 0) & (ids < num_ids))
    values = rows(checked + first_row if first_row else checked)
    gains = torch.ones_like(ids) if bags.weights is None else bags.weights.reshape(-1)
    gains = gains.to(values.dtype)[:, None]
    terms = torch.cat([values * gains, gains * gains if bags.mode == "sqrt_n" else gains], 1)
    if bags.padding_idx is not None:
        terms = torch.where((ids != bags.padding_idx)[:, None], terms, 0)
    if bags.offsets is None:
        sums = terms.reshape(*bags.ids.shape, rows.width + 1).sum(1)
    else:
        offsets = bags.offsets.long()
        if not bags.include_last_offset:
            offsets = torch.cat([offsets, offsets.new_full([1], ids.shape[0])])
        owners = _bag_of_each_entry(offsets, ids.shape[0])[:, None].expand_as(terms)
        sums = terms.new_zeros(offsets.shape[0] - 1, rows.width + 1).scatter_add(0, owners, terms)
    pooled, totals = sums[:, :-1], sums[:, -1:]
    if bags.mode in ("mean", "sqrt_n"):
        divisors = totals.sqrt() if bags.mode == "sqrt_n" else totals
        pooled = pooled * torch.where(totals == 0, 0, 1 / divisors)
    return pooled.to(rows.like.dtype)


class TorchOpsBag(Table):
    def __init__(self, like: Table) -> None:
        super().__init__(like.num_embeddings, like.embedding_dim)
        self.mode, self.include_last_offset = like.mode, like.include_last_offset
        self._rows, has_keys = _Rows(like), isinstance(like._row_index, HashIndex)
        self._padding = like._row_index.settings.padding_key if has_keys else like._skipped_id()
        self._num_ids = None if has_keys else like.num_embeddings
        self._row_index = None if has_keys else copy.deepcopy(like._row_index)

    def _skipped_id(self) -> int | None:
        return self._padding

    def _pool(self, bags: Bags) -> Tensor:
        return _pool(self._rows, self._resolve(bags), self._num_ids)


class TorchOpsEmbedding(UnpooledTable, TorchOpsBag):
    """A `TorchOpsBag` for a table that does not pool, but returns a row for each id."""


class TorchOpsStack(Stack):
    """A stack on torch's own ops, which pools its features one by one."""

    def __init__(self, like: CompactStack) -> None:
        super().__init__(like._slices, like.features)
        hashed = [table for _, table in like.tables.items()]
        self.matrices: Any = torch.nn.ModuleList(map(TorchOpsBag, (*like.matrices, *hashed)))
        self._has_keys = False  # no table here admits new keys

    def _pool_features(self, features: list[Bags]) -> Tensor:
        pooled = []
        for name, bags in zip(self._table_of.values(), features, strict=True):
            place = self._slices[name]
            matrix, bags = (
                self.matrices[self._read.index(place.matrix)],
                bags._replace(mode=place.mode),
            )
            if place.padding_idx == HAS_HOLES:
                pooled.append(_pool(matrix._rows, bags._replace(padding_idx=matrix._padding), None))
            else:
                bags = bags._replace(padding_idx=place.padding_idx)
                pooled.append(_pool(matrix._rows, bags, place.rows, place.first_row))
        return torch.cat(pooled, 1)

    def _look_up(self, input: Any, offsets: Any, per_sample_weights: Any) -> Tensor:
        if not isinstance(input, Mapping):
            return super()._look_up(input, offsets, per_sample_weights)
        beside = _as_dict("offsets", offsets), _as_dict("per_sample_weights", per_sample_weights)
        return self._pool_features(self._parse_dict(dict(input), *beside))

    def _pool(
        self, keys: list[str] | None, ids: Tensor, offsets: Tensor | None, weights: Tensor | None
    ) -> Tensor:
        keys, features = keys or self._names, []
        if offsets is None and (ids.dim() != 2 or ids.shape[1] != len(keys)):
            raise ValueError(f"ids has shape {list(ids.shape)}, but needs {len(keys)} columns")
        for i in map(keys.index, self._names):
            if offsets is None:
                own_weights = None if weights is None else weights[:, i : i + 1]
                features.append(Bags(ids[:, i : i + 1], None, own_weights))
            else:
                entries, own = _entries_of(i, len(keys), offsets.long(), ids.shape[0])
                own_weights = None if weights is None else weights.index_select(0, entries)
                features.append(Bags(ids.index_select(0, entries), own, own_weights, "sum", True))
        return self._pool_features(features)


def _entries_of(feature: int, features: int, offsets: Tensor, count: Any) -> tuple[Tensor, Tensor]:
    """Returns the positions of one feature's ids in a stack's input, and its offsets into them."""
    bags = offsets.shape[0] - 1
    is_whole = offsets.new_full([], bags) % features == 0
    is_valid = is_whole & (offsets[0] == 0) & (offsets[-1] == count)
    positions = torch.arange(bags // features + 1, device=offsets.device)
    own = offsets.index_select(0, positions + feature * (bags // features) + _zero_if(is_valid))
    size = (own[-1] - own[0]).item()
    assume(size >= 0)
    return own[0] + torch.arange(size, device=offsets.device), own - own[0]


def to_torch(model: torch.nn.Module) -> Any:
    """Returns a copy of ``model`` whose tables use only torch's ops, for ``torch.onnx.export``.

    Every kind of table is converted, compacted and quantised ones too. The copy is in evaluation
    mode, and never changes its tables. An id or an offset that is out of range causes an index
    error, in ONNX Runtime too.

    >>> table = tsg.nn.HashEmbeddingBag.from_items(torch.tensor([2**60]), torch.tensor([[3.0]]))
    >>> tsg.serving.to_torch(table)(torch.tensor([[2**60, 5]])).tolist()
    [[1.5]]
    """
    for path, module in (model := unwrapped(model)).named_modules():
        if isinstance(module, Encoder):
            raise TypeError(
                f"{path or 'model'} is an Encoder, but ONNX has no FarmHash. Pass the part of the "
                "model that takes ids, and run the encoder before it; or serve the whole model "
                "with tsg.serving.save"
            )
    served = compact(model)
    new: dict[Any, Any] = {
        s: TorchOpsStack(s) for s in served.modules() if isinstance(s, CompactStack)
    }
    stacked = {part for stack in new for part in stack.modules()}
    for table in (each for each in served.modules() if isinstance(each, Table)):
        if table not in stacked:
            new[table] = (TorchOpsEmbedding if isinstance(table, UnpooledTable) else TorchOpsBag)(
                table
            )
    return copy_with(served, new).eval()
