"""Arrow's arrays, read where they lie. Only a caller who has some makes this import pyarrow."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from .._ragged.layout import splits_from_lengths
from ._column import Column, Piece, refuse_type

_LISTS = (
    pa.ListType,
    pa.LargeListType,
    pa.FixedSizeListType,
    pa.ListViewType,
    pa.LargeListViewType,
)
_OFFSETS = {pa.string(): "i4", pa.binary(): "i4", pa.large_string(): "i8", pa.large_binary(): "i8"}


class _Memory:
    """Arrow's buffers are read-only, which torch cannot express, and would warn of."""

    def __init__(self, array: Any) -> None:
        self._owner = array
        self.__array_interface__ = array.__array_interface__ | {"data": (array.ctypes.data, False)}


def _tensor(array: Any) -> Tensor:
    usable = array.size and array.flags.aligned
    return torch.from_numpy(np.asarray(_Memory(array)) if usable else array.copy())


def _checked_binary(array: Any) -> Any:
    """Arrow's own kernels trust offsets. Its full check would also ask a string for valid UTF-8."""
    bytes_of = {pa.string(): pa.binary(), pa.large_string(): pa.large_binary()}
    bytes_of[pa.string_view()] = pa.binary_view()
    array = array.view(bytes_of[array.type]) if array.type in bytes_of else array
    array.validate(full=True)
    return array.cast(pa.large_binary())


def _text(name: str, array: Any) -> Piece:
    if array.type not in _OFFSETS or array.null_count:
        array = _checked_binary(array).fill_null(b"")
    if len(array) == 0:
        return Piece(_tensor(np.empty(0, "u1")), _tensor(np.zeros(1, "i8")))
    _, offsets, data = array.buffers()
    kind = np.dtype(_OFFSETS[array.type])
    splits = np.frombuffer(offsets, kind, len(array) + 1, array.offset * kind.itemsize)
    first, last, text = int(splits[0]), int(splits[-1]), np.frombuffer(data or b"", "u1")
    if not 0 <= first <= last <= len(text):
        raise ValueError(f"{name} has offsets from {first} to {last}, but {len(text)} bytes")
    return Piece(_tensor(text[first:last]), _tensor(splits - first if first else splits))


def _is_text(kind: Any) -> bool:
    views = kind in (pa.string_view(), pa.binary_view(), pa.null())
    return kind in _OFFSETS or views or pa.types.is_fixed_size_binary(kind)


def _piece(name: str, array: Any) -> Piece:
    if pa.types.is_dictionary(array.type):
        if array.null_count or array.dictionary.null_count or len(array.dictionary) > len(array):
            values = array.dictionary
            values = _checked_binary(values) if _is_text(values.type) else values
            return _piece(name, values.take(array.indices))
        codes = _tensor(array.indices.cast(pa.int64()).to_numpy())
        return _piece(name, array.dictionary)._replace(codes=codes)
    if _is_text(array.type):
        return _text(name, array)
    if not pa.types.is_integer(array.type):
        raise refuse_type(name, array.type)
    if array.null_count:
        position = pc.index(array.is_null(), True).as_py()
        raise ValueError(f"{name} has a null integer at position {position}; fill it in first")
    return Piece(_tensor(array.cast(pa.int64()).to_numpy()))


def read_arrow(name: str, values: Any) -> Column:
    """`values` is Arrow's, or converts to it."""
    if not isinstance(values, (pa.Array, pa.ChunkedArray)):
        values = values.to_arrow() if hasattr(values, "to_arrow") else pa.array(values)
    levels = []
    while isinstance(values.type, _LISTS):
        lengths = pc.list_value_length(values).fill_null(0).cast(pa.int64())
        levels.append(splits_from_lengths(_tensor(lengths.to_numpy())))
        values = pc.list_flatten(values)
    chunks = values.chunks if isinstance(values, pa.ChunkedArray) else [values]
    return Column([_piece(name, c) for c in chunks or [pa.array([], values.type)]], tuple(levels))
