"""Reads Arrow's arrays in place. This module imports pyarrow, so import it only on demand."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from .._ragged.layout import splits_from_lengths
from ._column import Column, Piece, refuse_type

LISTS = (
    pa.ListType,
    pa.LargeListType,
    pa.FixedSizeListType,
    pa.ListViewType,
    pa.LargeListViewType,
)
_OFFSETS = {pa.string(): "i4", pa.binary(): "i4", pa.large_string(): "i8", pa.large_binary(): "i8"}


class _Memory:
    """Presents a read-only buffer as writable, as torch warns about read-only arrays."""

    def __init__(self, array: Any) -> None:
        self._owner = array
        self.__array_interface__ = array.__array_interface__ | {"data": (array.ctypes.data, False)}


def tensor_over(array: Any) -> Tensor:
    usable = array.size and array.flags.aligned
    return torch.from_numpy(np.asarray(_Memory(array)) if usable else array.copy())


def as_binary(array: Any) -> Any:
    """Returns text as a large binary array, after checking its offsets, which Arrow trusts.

    Strings are viewed as bytes first, as Arrow's full check would also demand valid UTF-8.
    """
    bytes_of = {pa.string(): pa.binary(), pa.large_string(): pa.large_binary()}
    bytes_of[pa.string_view()] = pa.binary_view()
    array = array.view(bytes_of[array.type]) if array.type in bytes_of else array
    array.validate(full=True)
    return array.cast(pa.large_binary())


def _splits(array: Any) -> Any:
    kind = np.dtype(_OFFSETS[array.type])
    return np.frombuffer(array.buffers()[1], kind, len(array) + 1, array.offset * kind.itemsize)


def _has_empty_nulls(array: Any) -> bool:
    """Returns whether no null spans any bytes, which Arrow allows though few writers do it.

    A null's bytes count in the offsets, but not in the sum of the lengths.
    """
    splits = _splits(array)
    return (pc.sum(pc.binary_length(array)).as_py() or 0) == splits[-1] - splits[0]


def text_piece(name: str, array: Any) -> Piece:
    if array.type not in _OFFSETS or (array.null_count and not _has_empty_nulls(array)):
        array = as_binary(array).fill_null(b"")
    if len(array) == 0:
        return Piece(tensor_over(np.empty(0, "u1")), tensor_over(np.zeros(1, "i8")))
    splits, data = _splits(array), array.buffers()[2]
    first, last, text = int(splits[0]), int(splits[-1]), np.frombuffer(data or b"", "u1")
    if not 0 <= first <= last <= len(text):
        raise ValueError(f"{name} has offsets from {first} to {last}, but {len(text)} bytes")
    return Piece(tensor_over(text[first:last]), tensor_over(splits - first if first else splits))


def is_text(kind: Any) -> bool:
    views = kind in (pa.string_view(), pa.binary_view(), pa.null())
    return kind in _OFFSETS or views or pa.types.is_fixed_size_binary(kind)


def decoded(array: Any) -> Any:
    """Expands a dictionary-coded array, at a cost in proportion to the array's own length.

    Arrow's `take` trusts a dictionary's offsets, so the offsets that it will read are checked
    first. Any other array is returned as it is.
    """
    if not pa.types.is_dictionary(array.type):
        return array
    values = array.dictionary
    if values.type in _OFFSETS and len(values):
        used, splits = array.indices.drop_null().to_numpy().astype("i8"), _splits(values)
        used = used[(used >= 0) & (used < len(values))]  # `take` itself refuses the other indices
        begins, ends, size = splits[used], splits[used + 1], len(values.buffers()[2] or b"")
        if ((begins < 0) | (begins > ends) | (ends > size)).any():
            raise ValueError(f"a dictionary has offsets that descend, or pass its {size} bytes")
    elif is_text(values.type):
        values = as_binary(values)
    return values.take(array.indices)


def _piece(name: str, array: Any) -> Piece:
    if pa.types.is_dictionary(array.type):
        if array.null_count or len(array.dictionary) > len(array) or array.dictionary.null_count:
            return _piece(name, decoded(array))
        codes = tensor_over(array.indices.cast(pa.int64()).to_numpy())
        return _piece(name, array.dictionary)._replace(codes=codes)
    if is_text(array.type):
        return text_piece(name, array)
    if not pa.types.is_integer(array.type):
        raise refuse_type(name, array.type)
    if array.null_count:
        position = pc.index(array.is_null(), True).as_py()
        raise ValueError(f"{name} has a null integer at position {position}; fill it in first")
    array = array if array.type == pa.uint64() else array.cast(pa.int64())
    return Piece(tensor_over(array.to_numpy()))


def read_arrow(name: str, values: Any) -> Column:
    """Reads an Arrow array, or anything that converts to one, as a `Column`."""
    if not isinstance(values, (pa.Array, pa.ChunkedArray)):
        values = values.to_arrow() if hasattr(values, "to_arrow") else pa.array(values)
    levels = []
    while isinstance(values.type, LISTS):
        lengths = pc.list_value_length(values).fill_null(0).cast(pa.int64())
        levels.append(splits_from_lengths(tensor_over(lengths.to_numpy())))
        values = pc.list_flatten(values)
    chunks = values.chunks if isinstance(values, pa.ChunkedArray) else [values]
    return Column([_piece(name, c) for c in chunks or [pa.array([], values.type)]], tuple(levels))
