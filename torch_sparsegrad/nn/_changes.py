"""What has changed in a model, for a server that holds a copy of it."""

import hashlib
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._base.commit import commit
from .._base.library import ops
from .._base.torch_internals import is_saved_buffer
from .._ranks.wrappers import unwrapped
from .._tables.store import Change, Store
from .._tables.table import Table, TorchTable
from ._compact import CompactStack
from ._stack_input import Stack

_FORMAT = 1
_HEADER = "header"  # the format, the digests before and after, and that of all else
_BYTES_AT_ONCE = 1 << 24


def _digest(*facts: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(facts).encode()).digest()[:8], "little", signed=True)


def _describe(tensors: Mapping[str, Tensor]) -> list[object]:
    described: list[object] = []
    for name, tensor in sorted(tensors.items()):
        described += name, list(tensor.shape), str(tensor.dtype)
        for part in tensor.reshape(-1).contiguous().view(torch.uint8).split(_BYTES_AT_ONCE):
            splits = torch.tensor([0, len(part)], device=part.device)
            described.append(ops.fingerprint(part, splits).item())
    return described


class _Parts:
    """A model as dense tensors, and tables of rows by id. It looks the same compacted or not.

    The plain tables in one of a stack's matrices count as one table, with a store for each.
    """

    def __init__(self, model: torch.nn.Module) -> None:
        if not isinstance(model, torch.nn.Module) or isinstance(model, torch.jit.ScriptModule):
            raise TypeError(f"the model is a {type(model).__name__}, but must be an eager Module")
        self.tables: dict[str, list[Store]] = {}
        self.dense: dict[str, Tensor] = {}
        self.outlines: dict[str, object] = {}
        inside_stacks: set[torch.nn.Module] = set()
        for path, module in model.named_modules():
            if module not in inside_stacks:
                self._add_dense(path, module, self._add_rows(path, module))
            if isinstance(module, Stack):
                holders = (
                    getattr(module, name, None) for name in ("weights", "tables", "matrices")
                )
                inside_stacks.update(part for each in holders if each for part in each.modules())
        rows = [(name, stores[0].weight) for name, stores in self.tables.items()]
        for name, tensor in (*self.dense.items(), *rows):
            if tensor.is_meta or tensor.layout != torch.strided:
                raise ValueError(f"{name or 'the model'} is sparse or on the meta device")

    def _add_table(self, name: str, stores: list[Store], pooling: str) -> None:
        size = "hashed" if stores[0].size is None else sum(each.size or 0 for each in stores)
        like = stores[0].weight
        self.tables[name] = stores
        self.outlines[name] = f"{size} x {like.shape[1]} {like.dtype}{pooling}"

    def _add_rows(self, path: str, module: Any) -> Sequence[str]:
        """Returns the names of the module's own tensors that hold rows."""
        if isinstance(module, Stack):
            self._add_stack(path, module)
        if not isinstance(module, (Table, torch.nn.Embedding, torch.nn.EmbeddingBag)):
            return ()
        weight = getattr(module, "weight", None)
        if isinstance(weight, Tensor) and not isinstance(weight, torch.nn.Parameter):
            raise TypeError(f"the weight of {path or 'model'} is computed, but must be a Parameter")
        table = module if isinstance(module, Table) else TorchTable(module)
        store = table._store()
        self._add_table(path, [store], f" {table.mode}" if table is module else "")
        return store.tensor_names

    def _add_stack(self, path: str, stack: Any) -> None:
        features_of: dict[str, list[object]] = {}
        for feature, columns in stack.columns.items():
            features_of.setdefault(stack.features[feature], []).append((feature, columns.start))
        matrices = set(stack._read)
        for name in features_of.keys() & set(stack.tables):
            if (table := stack.tables[name])._row_index:
                matrices.discard(stack._slices[name].matrix)
                pooling = f" {table.mode} {table.padding_key} {features_of[name]}"
                self._add_table(f"{path}.tables.{name}", [table._store()], pooling)
        for position, i in enumerate(sorted(matrices)):
            is_compact = isinstance(stack, CompactStack)
            tables = [stack.matrices[position]] if is_compact else stack._tables_in(i)
            stores = [table._store() for table in tables]
            layout = stack._layouts[stack._read.index(i)]
            self._add_table(f"{path}.weights.{i}", stores, f" mean {layout}")

    def _add_dense(self, path: str, module: torch.nn.Module, apart: Sequence[str]) -> None:
        buffers = [b for b in module.named_buffers(recurse=False) if is_saved_buffer(module, b[0])]
        for name, tensor in (*module.named_parameters(recurse=False), *buffers):
            if name not in apart:
                self.dense[f"{path}.{name}"] = tensor.detach()
                self.outlines[f"{path}.{name}"] = tensor.shape, tensor.dtype

    def read(self) -> tuple[dict[str, list[Sequence[Tensor]]], int]:
        """Each store's snapshot, and the model's digest. A row of zeros counts as no row."""
        snapshots, totals = {}, []
        for name, stores in sorted(self.tables.items()):
            snapshots[name] = stores[0].table._together(
                f"tracking the changes of {name}",
                lambda own=stores: [store.snapshot() for store in own],
            )
            sums = torch.stack([checksums.sum() for checksums, *_ in snapshots[name]])
            totals.append((name, self.outlines[name], int(stores[0].peers.concatenate(sums).sum())))
        return snapshots, _digest(totals, _describe(self.dense))


class ChangeTracker:
    """Finds what has changed in ``model``, whoever wrote it, by an 8-byte checksum for each row.

    >>> table = tsg.nn.EmbeddingBag(1000, 4)
    >>> served, tracker = tsg.nn.compact(table), tsg.nn.ChangeTracker(table)
    >>> table.weight.data[7] = 1
    >>> tsg.nn.apply_changes(served, tracker.take())
    >>> served(torch.tensor([[7]])).tolist()
    [[1.0, 1.0, 1.0, 1.0]]
    """

    def __init__(self, model: torch.nn.Module) -> None:
        self._model = unwrapped(model)
        parts = _Parts(self._model)
        for name, (store, *_) in parts.tables.items():
            if "weight" not in store.tensor_names:
                raise TypeError(f"{name or 'model'} is compacted; track the model that trains")
        self._outline = parts.outlines
        self._snapshots, self._digest = parts.read()

    def take(self) -> dict[str, Tensor]:
        """What has changed since the last call, or since the tracker was made.

        That is the changed rows of every table, the evicted keys, and the dense parameters and
        buffers whole, as new tensors on the CPU. The names are opaque. On a sharded model it is a
        collective, and gives every rank the whole.
        """
        parts = _Parts(self._model)
        now = parts.outlines
        for name in sorted(now.keys() | self._outline.keys()):
            if (before := self._outline.get(name)) != now.get(name):
                raise ValueError(
                    f"{name or 'the model'} was {before}, and is now {now.get(name)}; ship the "
                    "whole model, and make a new tracker"
                )
        snapshots, digest = parts.read()
        changes = {f"dense/{name}": tensor for name, tensor in parts.dense.items()}
        for name, stores in sorted(parts.tables.items()):
            own = zip(stores, self._snapshots[name], snapshots[name], strict=True)
            fields = zip(*(store.change(old, new) for store, old, new in own), strict=True)
            for field, each in zip(Change._fields, fields, strict=True):
                if len(values := stores[0].peers.concatenate(torch.cat(each))):
                    changes[f"{field}/{name}"] = values
        copy = {"device": "cpu", "copy": True, "memory_format": torch.contiguous_format}
        changes = {name: tensor.to(**copy) for name, tensor in changes.items()}  # type: ignore[call-overload]
        header = [_FORMAT, self._digest, digest]
        changes[_HEADER] = torch.tensor(
            [*header, _digest(header, _describe(changes))], device="cpu"
        )
        self._snapshots, self._digest = snapshots, digest
        return changes


def _checked_digests(changes: Mapping[str, Tensor]) -> list[int]:
    if not isinstance(changes, Mapping) or not all(isinstance(t, Tensor) for t in changes.values()):
        raise TypeError("changes must be a dict of tensors, as ChangeTracker.take returns")
    header = changes.get(_HEADER)
    if header is not None and header.dim() == 1 and len(header) and header[0] > _FORMAT:
        raise ValueError(
            f"the changes have format {int(header[0])}, but this version reads up to {_FORMAT}"
        )
    rest = {name: tensor for name, tensor in changes.items() if name != _HEADER}
    *facts, seal = [0] if header is None or header.shape != (4,) else header.tolist()
    if seal != _digest(facts, _describe(rest)):
        raise ValueError("the changes are damaged: a part of them is missing or altered")
    return facts[1:]


@torch.no_grad()
def apply_changes(served: torch.nn.Module, changes: Mapping[str, Tensor]) -> None:
    """Gives ``served`` the values that the tracked model had at that `ChangeTracker.take`.

    ``served`` is an eager copy of the model as it was at the one before, compacted or not, which
    nobody calls meanwhile. Any other model is refused, and so are damaged changes. Nothing has
    then changed.
    """
    (before, after), parts = _checked_digests(changes), _Parts(unwrapped(served))
    for name, stores in parts.tables.items():
        if stores[0].peers.size > 1:
            raise TypeError(f"{name or 'served'} is sharded; use tsg.distributed.load_for_serving")
    if (digest := parts.read()[1]) != before:
        raise ValueError(
            "served has these changes already"
            if digest == after
            else "served is not the model that these changes start from: they are out of order, or "
            "of another model"
        )
    writes: list[Any] = []
    for name, stores in parts.tables.items():
        none = stores[0].weight.new_empty(0, dtype=torch.int64)
        empty = Change(none, stores[0].weight[:0], none)._asdict()
        change = Change(*(changes.get(f"{f}/{name}", e).to(none.device) for f, e in empty.items()))
        writes += [store.prepare_change(change) for store in stores if any(map(len, change))]
    for name, tensor in parts.dense.items():
        writes.append(partial(tensor.copy_, changes[f"dense/{name}"].to(tensor.device)))
    commit(lambda: [write() for write in writes])
