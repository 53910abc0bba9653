"""The public functions, on any kind of column."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from .._base.library import ops
from .._ragged.layout import even_splits, take_rows
from .._ragged.tensor import RaggedTensor
from . import _scripted
from ._column import Column
from ._reading import read_column

Function = TypeVar("Function", bound=Callable[..., Any])


def _scripts(function: Function) -> Function:
    twin = getattr(_scripted, function.__name__)
    function.__prepare_scriptable__ = lambda: twin  # type: ignore[attr-defined]
    return function


def as_word(name: str, value: Any, limit: int = 2**64) -> int:
    """Returns an int as the int64 that the ops take. Values from 2^63 on keep their bits."""
    if not hasattr(value, "__index__"):
        raise TypeError(f"{name} is {value!r}, but must be an int")
    if not -(2**63) <= (value := operator.index(value)) < limit:
        raise ValueError(f"{name} is {value}, but must be in [{-(2**63)}, {limit})")
    return value - 2**64 if value >= 2**63 else value


def _read_text(values: Any) -> Column:
    column = read_column("values", values)
    if not column.is_text():
        raise TypeError("values holds integers, but must hold strings")
    return column


@_scripts
def strings(values: Any) -> RaggedTensor:
    """Returns a column of strings as a uint8 RaggedTensor, with a row of UTF-8 bytes for each.

    ``values`` is a list of ``str`` or ``bytes``, a NumPy array, a pandas or Polars series, an Arrow
    array, or a result of this function. A null string is empty, and so is a null list. Each level
    of lists in the column adds a ragged level to the result.

    >>> tsg.features.strings(["hi", None, "é"]).to_list()
    [[104, 105], [], [195, 169]]
    """
    if isinstance(values, RaggedTensor) and values.dtype == torch.uint8:
        return values
    column, texts, size = _read_text(values), [], 0
    bounds: list[Tensor] = []
    for text, splits, codes in column.pieces:
        assert splits is not None
        ops._check_row_splits(splits, len(text))
        if codes is not None:
            text, (splits,) = take_rows(text, [splits.long()], codes)
        texts.append(text)
        bounds.append(splits[1 if bounds else 0 :].long() + size)
        size += len(text)
    text, levels = torch.cat(texts), list(column.levels)  # a copy, as Arrow's memory is read-only
    shape = column.shape or ()
    for dim in range(1, len(shape)):
        levels.append(even_splits(torch.Size(shape[:dim]).numel(), shape[dim], text.device))
    return RaggedTensor(text, [*levels, torch.cat(bounds)], False)


@_scripts
def fingerprint(values: Any) -> Any:
    """Returns FarmHash's Fingerprint64 of each string, as the bits of an int64.

    ``values`` is a column of strings, as for `strings`, or of integers, which are hashed as their
    decimal digits. A column of lists gives a RaggedTensor, and any other column a tensor of its own
    shape.

    >>> tsg.features.fingerprint(["7"]).equal(tsg.features.fingerprint([7]))
    True
    """
    return read_column("values", values).map(ops.fingerprint)


@_scripts
def hash_bucket(
    values: Any,
    num_bins: int,
    *,
    mask_value: str | bytes | int | None = None,
    salt: int | Sequence[int] | None = None,
) -> Any:
    """Returns each value's `fingerprint` modulo ``num_bins``, as Keras's ``Hashing`` does.

    ``values`` and the shape of the result are as for `fingerprint`. If ``mask_value`` is given,
    that value alone gets bin 0. ``salt`` is one int or two, and switches the hash from FarmHash to
    SipHash with that key.

    >>> tsg.features.hash_bucket([["A", "B"], [], ["C"]], 3).to_list()
    [[1, 0], [], [1]]
    """
    bins = as_word("num_bins", num_bins, 2**63)
    if mask_value is not None and not isinstance(mask_value, (str, bytes)):
        mask_value = str(as_word("mask_value", mask_value, 2**63))
    if isinstance(mask_value, bytes) and mask_value.isascii():  # torch.export saves no bytes
        mask_value = mask_value.decode()
    if salt is not None:
        salt = [
            as_word("salt", each) for each in (salt if isinstance(salt, Sequence) else [salt] * 2)
        ]
    column = read_column("values", values)
    return column.map(lambda flat, splits: ops.hash_bucket(flat, splits, bins, mask_value, salt))


@_scripts
def to_number(values: Any, *, decimal: str = ".", empty: float | None = None) -> Any:
    """Parses each string as a float64, or as NaN if it is not a plain number such as ``-1.5e3``.

    ``values`` is a column of strings, and the result has its shape. ``decimal`` is the decimal
    mark, ``"."`` or ``","``. An empty string gives ``empty``, if that is not None. For up to 15
    digits, within 22 places of the point, the result is the nearest float64. Beyond that its last
    four bits may differ.

    >>> tsg.features.to_number(["1250,5", "n/a"], decimal=",").tolist()
    [1250.5, nan]
    """
    return _read_text(values).map(lambda text, splits: ops.to_number(text, splits, decimal, empty))


def _rows_to_cross(name: str, values: Any) -> tuple[Tensor, Tensor | None]:
    column = read_column(name, values)
    ids = column.map(ops.fingerprint if column.is_text() else lambda integers, _: integers.long())
    dims = len(ids.shape)
    if dims not in (1, 2):
        raise ValueError(f"{name} has {dims} dimensions, but must have a value or a list a row")
    if isinstance(ids, RaggedTensor):
        return ids.flat_values, ids.row_splits
    is_vector = dims == 1 or ids.shape[1] == 1
    return ids.reshape(-1), None if is_vector else even_splits(len(ids), ids.shape[1], ids.device)


@_scripts
def cross(columns: Sequence[Any], num_bins: int = 0, *, hash_key: int | None = None) -> Any:
    """Hashes each combination of one value from each column of a row.

    This is ``tf.ragged.cross_hashed``. The result is a ``[rows]`` vector, or a RaggedTensor if any
    column has lists or is a matrix of several values a row.

    Args:
        columns: A list of columns, each with a value or a list of values for each row. A string
            counts as its `fingerprint`, and an integer as itself.
        num_bins: The hashes are taken modulo this number, or for 0 modulo ``2**63 - 1``.
        hash_key: The seed of the hash, by default TensorFlow's.

    >>> tsg.features.cross([["a", "b"], [[1, 2], []]], 100).row_lengths().tolist()
    [2, 0]
    """
    if not isinstance(columns, (list, tuple)):
        raise TypeError(f"columns is a {type(columns).__name__}, but must be a list of columns")
    if not columns:
        raise ValueError("columns is empty")
    key = _scripted.default_key() if hash_key is None else as_word("hash_key", hash_key)
    rows = [_rows_to_cross(f"columns[{i}]", column) for i, column in enumerate(columns)]
    values, splits = [each for each, _ in rows], [each for _, each in rows]
    ids, row_splits = ops.cross(values, splits, as_word("num_bins", num_bins, 2**63), key)
    return ids if all(each is None for each in splits) else RaggedTensor(ids, [row_splits], False)
