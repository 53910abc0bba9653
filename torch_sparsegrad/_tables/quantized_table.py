"""A table for serving whose rows have 4, 8 or 16 bits a value: see csrc/core/quantized.h."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .._base.commit import commit
from .._base.digests import digest_of
from .._base.library import ops
from .._base.torch_internals import own_buffers
from .bitmap import with_spare
from .compact_table import CompactEmbeddingBag, CompactStore, Items
from .hash_index import Entries, HashIndex, Settings
from .store import Holding
from .table import Stored, Table, UnpooledTable

_FORMATS: dict[object, str] = {"int8": "int8", "int4": "int4", torch.int8: "int8"}
_FORMATS |= {
    dtype: name for name in ("float16", "bfloat16") for dtype in (name, getattr(torch, name))
}


def format_for(dtype: object) -> str | None:
    """Returns the name of the row format that `compact`'s `dtype` asks for, or None for None."""
    if dtype is not None and not (isinstance(dtype, (str, torch.dtype)) and dtype in _FORMATS):
        raise ValueError(
            f"dtype is {dtype!r}, but must be None, 'int8', 'int4', torch.float16 or torch.bfloat16"
        )
    return _FORMATS.get(dtype)


def gains_from(row_format: str, empty: Tensor) -> bool:
    """Returns whether `row_format` makes rows of the width and type of `empty` smaller."""
    return ops._quantize_rows(empty, None, row_format).shape[1] < empty.shape[1] * empty.itemsize


def _index_with(settings: Settings, rows: int, keys: Tensor, places: Tensor) -> HashIndex:
    index = HashIndex(settings._replace(rows=rows, lines=0, shards=1, min_count=1), keys.device)
    index.replace(Entries(keys, places, torch.zeros_like(keys)))
    return index


class QuantizedStore(CompactStore):
    """The store of a quantised table, whose `rows` are bytes.

    The digest of the original rows cannot be computed from those bytes, so the table keeps it in
    `source_digest`.
    """

    tensor_names = (*CompactStore.tensor_names, "source_digest")

    def __init__(self, table: Any) -> None:
        super().__init__(table)
        self.size = None if table._has_keys else self.size

    @property
    def weight(self) -> Tensor:
        return self.table._like

    def located(self) -> tuple[Tensor, Tensor] | None:
        return self.table._row_index.located() if self.table._has_keys else super().located()

    def holding(self) -> Holding:
        table, own = self.table, super().holding()
        if table._has_keys:
            own = own._replace(kind="hashed", indexes=(table._row_index.words,), may_grow=True)
        return own._replace(row_format=table._row_format)

    def digest(self) -> Tensor:
        return self.table.source_digest

    def note_growth(self) -> None:
        if self.table._has_keys:
            self.table._row_index.note_rows(len(self.table.rows))
            self.table.num_embeddings = len(self.table.rows)


class QuantizedEmbeddingBag(CompactEmbeddingBag):
    """The module that `compact` with a `dtype` puts in place of a pooling table, hashed or not."""

    source_digest: Tensor
    _like: Tensor  # an empty buffer that follows Module.to, and gives the results their type

    def __init__(self, like: Table, items: Items, empty: Tensor, row_format: str) -> None:
        has_keys = isinstance(like._row_index, HashIndex)
        vars(self).update(_row_format=row_format, _has_keys=has_keys)
        super().__init__(like, items, empty)
        self.register_buffer("_like", empty, persistent=False)

    def _build(self, like: Table, items: Items, empty: Tensor) -> dict[str, Tensor]:
        digest, blocks = empty.new_zeros(1, dtype=torch.int64), []
        for ids, rows in items:
            digest += ops._row_checksums(rows, ids, 0, 0).sum()
            blocks.append((ids, ops._quantize_rows(rows, ids, self._row_format)))
        no_bytes = ops._quantize_rows(empty, None, self._row_format)
        if not self._has_keys:
            return super()._build(like, blocks, no_bytes) | {"source_digest": digest}
        keys = torch.cat([digest[:0], *(ids for ids, _ in blocks)])
        self.num_embeddings = with_spare(len(keys))
        spare = no_bytes.new_zeros(self.num_embeddings - len(keys), no_bytes.shape[1])
        places = torch.arange(len(keys), device=keys.device)
        self._row_index = _index_with(like._row_index.settings, self.num_embeddings, keys, places)
        buffers = {"rows": torch.cat([*(rows for _, rows in blocks), spare])}
        return buffers | {
            "coarse": keys.new_empty(0),
            "fine": keys.new_empty(0),
            "source_digest": digest,
        }

    def _store(self) -> QuantizedStore:
        return QuantizedStore(self)

    def _stored(self) -> Stored:
        num_ids = -1 if self._has_keys else self.num_embeddings
        if not torch.jit.is_scripting():
            own = own_buffers(self)
            return own["rows"], own["coarse"], own["fine"], num_ids, own["_like"], self._row_format
        return self.rows, self.coarse, self.fine, num_ids, self._like, self._row_format

    def _skipped_id(self) -> int | None:
        # HAS_HOLES, which TorchScript cannot read
        return -0x80000000 if self._has_keys else self.padding_idx

    def _saved_tensors(self) -> dict[str, Tensor]:
        saved = {name: getattr(self, name) for name in QuantizedStore.tensor_names}
        if self._has_keys:
            saved["keys"], saved["key_rows"], _ = self._row_index.entries()
        return saved

    def _checksum(self, saved: Mapping[str, Tensor]) -> int:
        """Returns a checksum of the saved tensors, the row format and the table's shape.

        Any bytes decode as valid rows, so nothing else would reveal damage or a wrong format.
        """
        size = "hashed" if self._has_keys else self.num_embeddings
        facts = f"{self._row_format} {size} {self.embedding_dim}"
        return 0 if saved["rows"].is_meta else digest_of(saved, facts)

    def _refuse(self, name: str) -> RuntimeError:
        return RuntimeError(
            f"what was saved for the quantised table {name} is cut short, altered, or not from "
            f"a table like this one ({self.extra_repr()}); compact the trained model again"
        )

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep)
        saved = self._saved_tensors()
        saved["checksum"] = torch.tensor([self._checksum(saved)], device="cpu")
        destination.update({prefix + name: tensor for name, tensor in saved.items()})

    def _load_rows(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        keyed = ("keys", "key_rows") if self._has_keys else ()
        names = (*QuantizedStore.tensor_names, *keyed, "checksum")
        saved = {name: state[prefix + name] for name in names if prefix + name in state}
        if not saved and f"{prefix}weight" not in state:
            return Table._load_rows(self, state, prefix, *rest)
        if len(saved) < len(names) or saved.pop("checksum").tolist() != [self._checksum(saved)]:
            raise self._refuse(prefix[:-1] or "itself")
        assigns = rest[0].get("assign_to_params_buffers", False)
        device = (saved["rows"] if assigns else self.rows).device
        own: dict[str, Any] = {n: each.to(device, copy=not assigns) for n, each in saved.items()}
        own["_like"] = self._like.new_empty(self._like.shape, device=device)
        if self._has_keys:
            own["num_embeddings"] = rows = len(own["rows"])
            own["_row_index"] = _index_with(self._row_index.settings, rows, *map(own.pop, keyed))
        others = {key: each for key, each in state.items() if key.removeprefix(prefix) not in names}

        def load() -> None:
            for name, value in own.items():
                setattr(self, name, value)
            buffers = {prefix + name: own[name] for name in QuantizedStore.tensor_names}
            Table._load_rows(self, others | buffers, prefix, *rest)

        return commit(load)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"checksum": self._checksum(self._saved_tensors())}

    def __setstate__(self, state: dict[str, Any]) -> None:
        checksum = state.pop("checksum")
        super().__setstate__(state)
        if not self.rows.is_meta and checksum != self._checksum(self._saved_tensors()):
            raise self._refuse("in this pickle")

    def extra_repr(self) -> str:
        size = "hashed" if self._has_keys else self.num_embeddings
        return f"{size}, {self.embedding_dim}, mode={self.mode!r}, {self._row_format}"


class QuantizedEmbedding(UnpooledTable, QuantizedEmbeddingBag):
    """The module that `compact` with a `dtype` puts in place of `Embedding` or `HashEmbedding`."""

    def _skipped_id(self) -> int | None:
        return -0x80000000 if self._has_keys else None
