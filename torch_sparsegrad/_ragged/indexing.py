"""Indexing and iterating over a RaggedTensor."""

import operator
import sys
import threading
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from . import layout
from .levels import Levels, as_index, parts_of, typed_if_empty

_last = threading.local()  # `length_query` is the `_call_site` of this thread's last len(rt)


def _call_site(rt: object) -> tuple[int, int, int] | None:
    """Identifies the Python instruction that invoked `rt`'s `__len__` or `__getitem__`.

    The frames are counted, so that method must call this through exactly one other function.
    """
    frame = sys._getframe(2).f_back
    return None if frame is None else (id(rt), id(frame), frame.f_lasti)


def note_length_query(rt: object) -> None:
    if not torch.compiler.is_dynamo_compiling():
        _last.length_query = _call_site(rt)


def _refuse_probe(rt: object) -> None:
    """Raises if the instruction that asks for the first row has just asked for the length.

    That is how `table[rt]` finds out whether `rt` is a tuple of indices, one for each dimension. On
    an error torch decides that it is not, and hands the indexing to `__torch_function__`.
    """
    if torch.compiler.is_dynamo_compiling():
        return
    query, _last.length_query = getattr(_last, "length_query", None), None
    if query is not None and query == _call_site(rt):
        raise TypeError("a RaggedTensor is no plain sequence; call to_list() or to_padded()")


def _is_everything(key: Any) -> bool:
    return isinstance(key, slice) and key.start is None and key.stop is None and key.step is None


def _as_position(key: Any) -> int:
    if isinstance(key, bool) or getattr(key, "dtype", None) is torch.bool:
        raise IndexError(f"the index is {key}, but a mask must have an entry for each row")
    return operator.index(key)


def _is_position(key: Any) -> bool:
    """Returns whether `key` is one integer, of any library, and not an array of integers."""
    if isinstance(key, slice):  # the compiler cannot ask a slice for an attribute
        return False
    return hasattr(key, "__index__") and getattr(key, "ndim", 0) == 0


def _of_ints(part: slice) -> slice:
    bounds = []
    for each in (part.start, part.stop, part.step):
        is_plain = each is None or isinstance(each, (int, torch.SymInt))
        if not is_plain and not _is_position(each):
            raise TypeError(
                f"a slice within rows has the bound {each!r}, but takes ints; for a length for "
                "each row, use rt[rt.positions() < lengths[:, None]]"
            )
        bounds.append(each if is_plain else operator.index(each))
    return slice(*bounds)


class Indexing(Levels):
    def __iter__(self) -> Iterator[Any]:
        # Split once, as the gradient of each separate slice would be as large as the whole tensor.
        bounds = self.nested_row_splits[0].tolist()
        levels = []
        for splits in self.nested_row_splits[1:]:
            levels.append((splits, bounds))
            bounds = splits[bounds].tolist()
        parts = self.flat_values.split([end - begin for begin, end in pairwise(bounds)])
        for row, values in enumerate(parts):
            windows = [splits[own[row] : own[row + 1] + 1] for splits, own in levels]
            yield self._wrap(values, [window - window[0] for window in windows])

    def __reversed__(self) -> Any:
        return self[::-1]

    def __getitem__(self, key: Any) -> Any:
        values, splits = self.flat_values, self.nested_row_splits
        if isinstance(key, tuple):
            return self._index_levels(key)
        if key is Ellipsis or _is_everything(key):
            return self._wrap(values, splits)
        if key is None:
            one_row = layout.even_splits(1, splits[0].shape[0] - 1, values.device)
            return self._wrap(values, [one_row, *splits])
        if isinstance(key, Levels):
            mask = typed_if_empty(key.flat_values, torch.bool), key.nested_row_splits
            return self._wrap(*layout.keep_masked((values, splits), mask))
        if isinstance(key, slice):
            begin, end, step = key.indices(len(self))
            if step == 1:
                return self._wrap(*layout.narrow_rows(values, splits, begin, max(begin, end)))
            key = range(begin, end, step)
        if isinstance(key, (list, range)) or getattr(key, "ndim", 0) > 0:
            index = self._row_index(as_index(key, values))
            return self._wrap(*layout.take_rows(values, splits, index))
        if (row := _as_position(key)) == 0:
            _refuse_probe(self)
        if not -len(self) <= row < len(self):
            raise IndexError(f"row {row} is outside a ragged tensor of {len(self)} rows")
        values, splits = layout.narrow_rows(values, splits, row % len(self), row % len(self) + 1)
        return self._wrap(values, splits[1:])

    def _row_index(self, key: Tensor) -> Tensor:
        rows = self.nested_row_splits[0].shape[0] - 1
        key = key.to(self.flat_values.device)
        if key.dtype != torch.bool:
            return torch.where((key < 0) & (key >= -rows), key + rows, key)
        if key.shape != (rows,):
            raise IndexError(f"the mask has shape {list(key.shape)}, but there are {rows} rows")
        return key.nonzero()[:, 0]

    def _without_ellipsis(self, keys: tuple[Any, ...]) -> tuple[Any, ...]:
        dims = self.flat_values.dim() + len(self.nested_row_splits)
        places = [i for i, key in enumerate(keys) if key is Ellipsis]
        used = len([key for key in keys if key is not None]) - len(places)
        if len(places) > 1 or used > dims:
            raise IndexError(f"the index is {keys}, but the ragged tensor has {dims} dimensions")
        if not places:
            return keys
        return (*keys[: places[0]], *[slice(None)] * (dims - used), *keys[places[0] + 1 :])

    def _index_levels(self, keys: tuple[Any, ...]) -> Any:
        if any(isinstance(key, Levels) for key in keys) and len(keys) > 1:
            raise IndexError("a ragged mask must be the only index")
        keys = self._without_ellipsis(keys)
        if len(keys) <= 1:
            return self[keys[0]] if keys else self
        if keys[0] is None:
            return self[keys[1:]][None]
        rows = self[keys[0]]
        if _is_position(keys[0]):
            return rows[keys[1:]]
        values, splits = parts_of(rows)
        rest = (slice(None), *keys[2:])
        if keys[1] is None:
            values, splits = parts_of(rows[rest])
            if not splits:
                return values[:, None]
            one_each = layout.even_splits(splits[0].shape[0] - 1, 1, values.device)
            return self._wrap(values, [one_each, *splits])
        if _is_position(keys[1]):
            items = layout.take_from_each_row(values, splits, _as_position(keys[1]))
            return self._wrap(*items)[rest]
        if not isinstance(keys[1], slice):
            raise IndexError(
                f"a ragged dimension takes only a slice or an int across rows, but got {keys[1]!r}"
            )
        if not _is_everything(keys[1]):
            values, splits = layout.slice_each_row(values, splits, _of_ints(keys[1]))
        values, inner_splits = parts_of(self._wrap(values, splits[1:])[rest])
        return self._wrap(values, [splits[0], *inner_splits])
