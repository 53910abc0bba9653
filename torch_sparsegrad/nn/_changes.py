"""What has changed in a model, for a server that holds a copy of it."""

import hashlib
from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor

from .._base.commit import commit
from .._base.library import ops
from ._tracked import CompactRows, Difference, Parts, Rows, Snapshot, parts_of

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


def _of_all_ranks(rows: Rows, values: Tensor) -> Tensor:
    peers = rows.table._peers
    return values if peers is None or peers.size == 1 else peers.concatenate(values)


def _read(parts: Parts) -> tuple[dict[str, Snapshot], int]:
    """Each table's snapshot, and the model's digest. A row of zeros counts as no row."""
    snapshots, totals = {}, []
    for name, rows in sorted(parts.tables.items()):
        if (peers := rows.table._peers) is None:
            snapshots[name] = rows.snapshot()
        else:
            peers.carrier(rows.weight.device)
            snapshots[name] = peers.together(f"tracking the changes of {name}", rows.snapshot)
        total = _of_all_ranks(rows, snapshots[name].checksums.sum()[None]).sum()
        totals.append((name, rows.outline, int(total)))
    return snapshots, _digest(totals, _describe(parts.dense))


def _outline(parts: Parts) -> dict[str, object]:
    dense = {name: (tensor.shape, tensor.dtype) for name, tensor in parts.dense.items()}
    return {**{name: rows.outline for name, rows in parts.tables.items()}, **dense}


def _unwrapped(model: torch.nn.Module) -> torch.nn.Module:
    from ..distributed._data_parallel import unwrapped  # which imports this package

    return unwrapped(model)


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
        self._model = _unwrapped(model)
        parts = parts_of(self._model)
        for name, rows in parts.tables.items():
            if isinstance(rows, CompactRows):
                raise TypeError(f"{name or 'model'} is compacted; track the model that trains")
        self._outline = _outline(parts)
        self._snapshots, self._digest = _read(parts)

    def take(self) -> dict[str, Tensor]:
        """What has changed since the last call, or since the tracker was made.

        That is the changed rows of every table, the evicted keys, and the dense parameters and
        buffers whole, as new tensors on the CPU. The names are opaque. On a sharded model it is a
        collective, and gives every rank the whole.
        """
        parts = parts_of(self._model)
        now = _outline(parts)
        for name in sorted(now.keys() | self._outline.keys()):
            if (before := self._outline.get(name)) != now.get(name):
                raise ValueError(
                    f"{name or 'the model'} was {before}, and is now {now.get(name)}; ship the "
                    "whole model, and make a new tracker"
                )
        snapshots, digest = _read(parts)
        changes = {f"dense/{name}": tensor for name, tensor in parts.dense.items()}
        for name, rows in sorted(parts.tables.items()):
            difference = rows.difference(self._snapshots[name], snapshots[name])
            for field, values in difference._asdict().items():
                if len(values := _of_all_ranks(rows, values)):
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
    (before, after), parts = _checked_digests(changes), parts_of(_unwrapped(served))
    for name, rows in parts.tables.items():
        if rows.table._peers is not None and rows.table._peers.size > 1:
            raise TypeError(f"{name or 'served'} is sharded; use tsg.distributed.load_for_serving")
    if (digest := _read(parts)[1]) != before:
        raise ValueError(
            "served has these changes already"
            if digest == after
            else "served is not the model that these changes start from: they are out of order, or "
            "of another model"
        )
    writes = []
    for name, rows in parts.tables.items():
        none = rows.weight.new_empty(0, dtype=torch.int64)
        defaults = Difference(none, rows.weight[:0], none)._asdict()
        fields = [
            changes.get(f"{f}/{name}", empty).to(none.device) for f, empty in defaults.items()
        ]
        if any(map(len, fields)):
            writes.append(rows.prepare(Difference(*fields)))
    for name, tensor in parts.dense.items():
        writes.append(partial(tensor.copy_, changes[f"dense/{name}"].to(tensor.device)))
    commit(lambda: [write() for write in writes])
