"""ChangeTracker, which finds what has changed in a model, for a server that holds a copy."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._base.digests import digest_of, seal
from .._base.library import ops
from .._ranks.wrappers import unwrapped
from .._tables.store import Change, Store, block_rows
from ._parts import PRECISIONS, Part, outline_of, parts_of

CHANGES_FORMAT = 2
_NO_DIGEST = -1
_ROWS_A_SUM = 16


def _narrower(dtype: torch.dtype) -> list[torch.dtype]:
    """Returns the narrower types in which a served copy may hold a part of type `dtype`."""
    others = filter(None, PRECISIONS) if dtype.is_floating_point else ()
    return [each for each in others if each.itemsize < dtype.itemsize]


def _by_precision(dtype: torch.dtype, digests: Sequence[int]) -> list[int]:
    """Reorders digests from `[dtype, *_narrower(dtype)]` to the order of PRECISIONS."""
    known: dict[object, int] = dict(zip([dtype, *_narrower(dtype)], digests, strict=True))
    known[None] = digests[0]
    return [known.get(each, _NO_DIGEST) for each in PRECISIONS]


class _Reading(NamedTuple):
    """What a tracker remembers of one store."""

    snapshot: Sequence[Tensor]
    # `[groups, narrower types]`: the sum of the checksums of each group of _ROWS_A_SUM rows, after
    # rounding the rows to each narrower type.
    rounded_sums: Tensor

    def digests(self) -> Tensor:
        return torch.cat([self.snapshot[0].sum()[None], self.rounded_sums.sum(0)])


def _rounded_sums(store: Store, snapshot: Sequence[Tensor], old: Tensor, groups: Tensor) -> Tensor:
    """Returns the rounded sums `old`, with those of the given groups of rows recomputed."""
    checksums, weight = snapshot[0], store.weight
    sums = pad(old, (0, 0, 0, max(0, -(-len(checksums) // _ROWS_A_SUM) - len(old))))
    sums[groups] = 0
    within = torch.arange(_ROWS_A_SUM, device=groups.device)
    for some in groups.split(max(1, block_rows(weight.shape) // _ROWS_A_SUM)):
        rows = (some[:, None] * _ROWS_A_SUM + within).flatten()
        rows = rows[rows < len(checksums)]
        rows = rows[checksums[rows] != 0]
        values, ids = weight.index_select(0, rows), store.ids_of(snapshot, rows)
        for i, dtype in enumerate(_narrower(weight.dtype)):
            rounded = ops._row_checksums(values.to(dtype), ids, 0, 0)
            sums[:, i].index_add_(0, rows // _ROWS_A_SUM, rounded)
    return sums


def _first_reading(store: Store) -> _Reading:
    snapshot = store.snapshot()
    none = snapshot[0].new_empty(0, len(_narrower(store.weight.dtype)))
    groups = torch.arange(-(-len(snapshot[0]) // _ROWS_A_SUM), device=none.device)
    return _Reading(snapshot, _rounded_sums(store, snapshot, none, groups))


def _next_reading(store: Store, old: _Reading) -> tuple[_Reading, Change]:
    snapshot = store.snapshot()
    rows, change = store.change(old.snapshot, snapshot)
    groups = (rows // _ROWS_A_SUM).unique_consecutive()
    return _Reading(snapshot, _rounded_sums(store, snapshot, old.rounded_sums, groups)), change


def _digests(part: Part, readings: Sequence[_Reading]) -> list[int]:
    dtype = part.like.dtype
    if part.stores:
        sums = part.stores[0].peers.concatenate(torch.stack([each.digests() for each in readings]))
        return _by_precision(dtype, sums.sum(0).tolist())
    types = dtype, *_narrower(dtype)
    return _by_precision(dtype, [digest_of({"": part.like.to(each)}) for each in types])


class ChangeTracker:
    """Finds what has changed in ``model``, so that `apply_changes` can update a served copy.

    It compares an 8-byte checksum of each row, so it sees a change whatever code made it.

    >>> table = tsg.nn.EmbeddingBag(1000, 4)
    >>> served, tracker = tsg.nn.compact(table), tsg.nn.ChangeTracker(table)
    >>> table.weight.data[7] = 1
    >>> tsg.nn.apply_changes(served, tracker.take())
    >>> served(torch.tensor([[7]])).tolist()
    [[1.0, 1.0, 1.0, 1.0]]
    """

    @torch.no_grad()
    def __init__(self, model: torch.nn.Module) -> None:
        self._model = unwrapped(model)
        parts = parts_of(self._model)
        for part in parts:
            if part.stores and "weight" not in part.stores[0].tensor_names:
                raise TypeError(f"{part.name or 'model'} is compacted; track the model that trains")
        self._described = {part.name: part.describe() for part in parts}
        self._readings = [
            part.together(partial(list, map(_first_reading, part.stores))) for part in parts
        ]
        self._digests = list(map(_digests, parts, self._readings))

    @torch.no_grad()
    def take(self) -> dict[str, Tensor]:
        """Returns what has changed since the last call, or since the tracker was made.

        The result holds the changed rows of every table, the evicted keys, and all dense parameters
        and buffers, as new CPU tensors under opaque names. On a sharded model it is a collective,
        and every rank gets all the changes.
        """
        parts = parts_of(self._model)
        now = {part.name: part.describe() for part in parts}
        for name in sorted(now.keys() | self._described.keys()):
            if (before := self._described.get(name)) != now.get(name):
                raise ValueError(
                    f"{name or 'the model'} was {before}, and is now {now.get(name)}; ship the "
                    "whole model, and make a new tracker"
                )
        changes = {f"dense/{i}": part.like for i, part in enumerate(parts) if not part.stores}
        readings = []
        for i, (part, old) in enumerate(zip(parts, self._readings, strict=True)):
            found = part.together(partial(list, map(_next_reading, part.stores, old)))
            readings.append([reading for reading, _ in found])
            for field in Change._fields if found else ():
                values = torch.cat([getattr(change, field) for _, change in found])
                if len(values := part.stores[0].peers.concatenate(values)):
                    changes[f"{field}/{i}"] = values
        copy = {"device": "cpu", "copy": True, "memory_format": torch.contiguous_format}
        changes = {name: tensor.to(**copy) for name, tensor in changes.items()}  # type: ignore[call-overload]
        digests = list(map(_digests, parts, readings))
        changes = sealed_changes(changes, parts, self._digests, digests)
        self._readings, self._digests = readings, digests
        return changes


def sealed_changes(
    changes: dict[str, Tensor],
    parts: Sequence[Part],
    before: list[list[int]],
    after: list[list[int]],
) -> dict[str, Tensor]:
    """Adds the digests, the model's outline and the header to `changes`.

    `before` and `after` have each part's digest in each of the PRECISIONS.
    """
    digests = torch.tensor([before, after], dtype=torch.int64, device="cpu")
    changes["digests"] = digests.movedim(0, -1).contiguous()
    changes["outline"] = torch.tensor([outline_of(parts)], device="cpu")
    return seal(changes, "header", CHANGES_FORMAT)
