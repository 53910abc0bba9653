"""Converts a list, a tensor, or an array of any supported library to a `Column`."""

import itertools
import numbers
import sys
from typing import Any

import torch
from torch import Tensor

from .._base.limits import MAX_RAGGED_RANK
from .._ragged.levels import typed_if_empty
from .._ragged.tensor import RaggedTensor
from ._column import Column, Piece, refuse_type


def _integers(name: str, values: Tensor) -> Piece:
    if values.is_floating_point() or values.is_complex() or values.dtype == torch.bool:
        raise refuse_type(name, values.dtype)
    return Piece(values)


def _read_ragged(name: str, values: RaggedTensor) -> Column:
    flat, levels = typed_if_empty(values.flat_values), tuple(values.nested_row_splits)
    if flat.dtype == torch.uint8:
        return Column([Piece(flat, levels[-1])], levels[:-1])
    return Column([_integers(name, flat)], levels)


def _splits(items: list[Any]) -> Tensor:
    return torch.tensor([0, *itertools.accumulate(map(len, items))], device="cpu")


def _is_list(item: object) -> bool:
    return isinstance(item, (list, tuple)) or getattr(item, "ndim", 0) > 0


def _read_list(name: str, items: list[Any]) -> Column:
    levels: list[Tensor] = []
    while not (kinds := set(map(type, items))) <= {str, bytes, int} and any(map(_is_list, items)):
        items = [() if item is None else item for item in items]
        if not all(map(_is_list, items)) or len(levels) == MAX_RAGGED_RANK:
            raise ValueError(f"{name} mixes lists with single values, or is nested too deeply")
        levels.append(_splits(items))
        items = list(itertools.chain.from_iterable(items))
    if all(issubclass(kind, (str, bytes, type(None))) for kind in kinds):
        encoded = [item.encode() if isinstance(item, str) else item or b"" for item in items]
        text = torch.frombuffer(bytearray().join([*encoded, b"\0"]), dtype=torch.uint8)[:-1]
        return Column([Piece(text, _splits(encoded))], tuple(levels))
    for position, item in enumerate(items if kinds != {int} else ()):
        if item is None:
            raise ValueError(f"{name} has a null integer at position {position}; fill it in first")
        if isinstance(item, bool) or not isinstance(item, numbers.Integral):
            raise refuse_type(name, f"{item!r} among {sorted(kind.__name__ for kind in kinds)}")
    dtype = torch.int64 if max(items) < 2**63 else torch.uint64
    if not torch.iinfo(dtype).min <= min(items) <= max(items) <= torch.iinfo(dtype).max:
        raise ValueError(
            f"{name} holds {min(items)} and {max(items)}, but must fit int64 or uint64; pass text"
        )
    values = torch.tensor(list(map(int, items)), dtype=dtype, device="cpu")
    return Column([Piece(values)], tuple(levels))


def _read_numpy(name: str, values: Any) -> Column:
    if values.dtype.kind in "iu":
        if getattr(values, "mask", None) is not None and values.mask.any():
            raise ValueError(f"{name} has a null integer; fill it in first")
        wide = values.astype(f"={values.dtype.kind}8", order="C", subok=False)
        return Column([Piece(torch.from_numpy(wide))])
    if values.dtype.kind not in "OSTU":
        raise refuse_type(name, values.dtype)
    column = _read_list(name, values.ravel().tolist())
    if column.levels and values.ndim != 1:
        raise ValueError(f"{name} holds lists, so must be a vector, but has shape {values.shape}")
    return column if column.levels else column._replace(shape=values.shape)


def _is_a(value: object, package: str, *classes: str) -> bool:
    """Does `isinstance` without importing `package`: if nobody has, no value is of its classes."""
    module = sys.modules.get(package)
    return module is not None and isinstance(value, tuple(getattr(module, c) for c in classes))


def read_column(name: str, values: Any) -> Column:
    if isinstance(values, RaggedTensor):
        return _read_ragged(name, values)
    if isinstance(values, Tensor):
        if values.is_nested:
            return _read_ragged(name, RaggedTensor.from_nested(values))
        return Column([_integers(name, values)])
    if isinstance(values, (list, tuple)):
        return _read_list(name, list(values))
    if _is_a(values, "numpy", "ndarray"):
        return _read_numpy(name, values)
    is_pandas = _is_a(values, "pandas", "Series", "Index")
    if is_pandas and _is_a(values.dtype, "numpy", "dtype"):
        nulls = {"na_value": None} if values.dtype.kind == "O" else {}
        return _read_numpy(name, values.to_numpy(**nulls))
    is_arrow = _is_a(values, "pyarrow", "Array", "ChunkedArray")
    if not (is_arrow or is_pandas or _is_a(values, "polars", "Series")):
        raise TypeError(
            f"{name} is a {type(values).__name__}, but must be a column: a list, a tensor, or an "
            "array or series of NumPy, pandas, Polars or Arrow"
        )
    from ._arrow import read_arrow

    return read_arrow(name, values)
