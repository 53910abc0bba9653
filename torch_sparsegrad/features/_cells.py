"""The columns of a batch as the op `encode` takes them: text, or integers that stand for it.

Every other type goes through its text, so a value has the same id in a file, a frame and a server.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from .._ragged.tensor import RaggedTensor
from ._arrow import LISTS, as_binary, decoded, is_text, tensor_over, text_piece
from ._plan import Use

END_OF_ITEM = "\x1f"  # ends each item of a list. An empty list is this byte alone
_NULL_INTEGER = -(2**63)
_LARGEST_EXACT_FLOAT = 2**53


class Cells(NamedTuple):
    """The arguments of the op `encode` that hold a batch's cells, in the op's order."""

    values: list[Tensor]
    splits: list[Tensor | None]
    positions: Sequence[int] = ()
    cells_a_row: int = 1


def plain_name(name: object) -> str:
    return str(name).strip().upper()


@functools.lru_cache(256)
def positions_in(names: tuple[Any, ...], wanted: tuple[str, ...]) -> tuple[int, ...]:
    """Returns the position in `names` of each wanted column.

    A name that has no exact match is matched without regard to case or surrounding spaces.
    """
    exact: dict[Any, list[int]] = {}
    loose: dict[str, list[int]] = {}
    for i, name in enumerate(names):
        exact.setdefault(name, []).append(i)
        loose.setdefault(plain_name(name), []).append(i)
    matches = [exact.get(name) or loose.get(plain_name(name), []) for name in wanted]
    for name, found in zip(wanted, matches, strict=True):
        if len(found) != 1:
            count = f"{len(found)} columns named" if found else "no column"
            raise ValueError(f"the batch has {count} {name!r}; it has {[n for n in names if n]}")
    return tuple(found[0] for found in matches)


def _refuse_fraction(name: str, row: int, value: object) -> ValueError:
    why = "has lost digits as a float" if abs(float(str(value))) > 2**53 else "has a fraction"
    return ValueError(
        f"row {row}: {name} is {value}, which {why}, and so is no category. Read the column as a "
        "number (--numeric), or store it as text"
    )


def _object_as_text(name: str, row: int, value: Any, use: Use) -> bytes:
    if isinstance(value, (list, tuple, np.ndarray)):
        items = [_object_as_text(name, row, item, use) for item in value]
        return END_OF_ITEM.encode().join(items) + END_OF_ITEM.encode()
    if isinstance(value, (float, np.floating)) and not math.isnan(value):
        if value.is_integer() and abs(float(value)) <= _LARGEST_EXACT_FLOAT:
            return b"%d" % value
        if use == Use.CATEGORY:
            raise _refuse_fraction(name, row, value)
    if isinstance(value, (str, bytes)):
        return value.encode() if isinstance(value, str) else value
    if isinstance(value, (int, np.integer)):
        return str(value).encode()
    return as_text(name, pa.array([value], from_pandas=True), Use.ANY)[0].as_py()


def _ragged_as_arrow(ragged: RaggedTensor) -> Any:
    values, levels = ragged.flat_values.cpu(), [s.cpu().long() for s in ragged.nested_row_splits]
    if values.dtype == torch.uint8:
        buffers = [pa.py_buffer(each.contiguous().numpy()) for each in (levels.pop(), values)]
        array = pa.Array.from_buffers(pa.large_binary(), buffers[0].size // 8 - 1, [None, *buffers])
    else:
        array = as_arrow("values", values, Use.ANY)
    for splits in reversed(levels):
        array = pa.LargeListArray.from_arrays(splits.contiguous().numpy(), array)
    array.validate(full=True)
    return array


def as_arrow(name: str, values: Any, use: Use) -> Any:
    """Returns a column of any supported library as one Arrow array."""
    if isinstance(values, RaggedTensor):
        return _ragged_as_arrow(values)
    if isinstance(values, Tensor):
        values = (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)
    if isinstance(values, np.ndarray) and values.ndim == 2:
        items, splits = as_arrow(name, values.ravel(), use), np.arange(len(values) + 1)
        return pa.LargeListArray.from_arrays(splits * values.shape[1], items)
    if isinstance(values, (str, bytes)) or not hasattr(values, "__len__"):
        raise TypeError(f"column {name} is {values!r}, but must have a value for each example")
    if hasattr(values, "to_arrow"):
        values = values.to_arrow()
    if not isinstance(values, (pa.Array, pa.ChunkedArray)):
        values = _converted(name, values, use)
    if isinstance(values, pa.ChunkedArray):
        chunks = [decoded(each) for each in values.chunks] or [decoded(values.combine_chunks())]
        return chunks[0] if len(chunks) == 1 else pa.concat_arrays(chunks)
    return decoded(values)


def _converted(name: str, values: Any, use: Use) -> Any:
    """Converts a list, or a NumPy or pandas column, to an Arrow array.

    Python objects of mixed types become text, because Arrow would refuse them or convert some: True
    among floats would become 1.0.
    """
    has_objects = not hasattr(values, "dtype") or values.dtype == object
    if not has_objects and getattr(values.dtype, "kind", "") == "S":
        return pa.array(values.tolist(), pa.large_binary())  # without the padding
    if not has_objects or len(set(map(type, values)) - {type(None)}) <= 1:
        try:
            return pa.array(values, from_pandas=True)
        except (pa.ArrowException, OverflowError):
            pass
    texts = [_object_as_text(name, row, each, use) for row, each in enumerate(values)]
    if any(text.endswith(END_OF_ITEM.encode()) for text in texts):  # a null is then an empty list
        texts = [text or END_OF_ITEM.encode() for text in texts]
    return pa.array(texts, pa.large_binary())


def _whole_numbers(floats: Any) -> tuple[Any, Any]:
    """Returns a mask of the floats that are whole or missing, and the integers if all are."""
    numbers = floats.to_numpy(zero_copy_only=False).astype("f8", copy=False)
    is_missing = np.isnan(numbers)
    fits = is_missing | (np.floor(numbers) == numbers) & (np.abs(numbers) <= _LARGEST_EXACT_FLOAT)
    if not fits.all():
        return fits, None
    return fits, pa.array(np.where(is_missing, 0, numbers).astype("i8"), mask=is_missing)


def as_text(name: str, array: Any, use: Use, rows: Any = None) -> Any:
    """Returns the column's text, as a large binary array without nulls.

    If `array` has the items of lists, `rows` has the row of each item, for errors.
    """
    kind = (array := decoded(array)).type
    if isinstance(kind, LISTS) and rows is None:
        lengths = pc.list_value_length(array).fill_null(0).to_numpy()
        owners = np.repeat(np.arange(len(array)), lengths)
        items = as_text(name, pc.list_flatten(array), use, owners)
        lists = pa.LargeListArray.from_arrays(np.append(0, lengths.cumsum(dtype="i8")), items)
        end, nothing = (pa.scalar(each, pa.large_binary()) for each in (END_OF_ITEM, ""))
        return pc.binary_join_element_wise(pc.binary_join(lists, end), nothing, end)
    if (pa.types.is_floating(kind) or pa.types.is_decimal(kind)) and use != Use.VERBATIM:
        fits, integers = _whole_numbers(array.cast(pa.float64()))
        if integers is None and use == Use.CATEGORY:
            at = int(fits.argmin())
            raise _refuse_fraction(name, at if rows is None else rows[at], array[at].as_py())
        array = array if integers is None else integers
    if pa.types.is_timestamp(kind) and use != Use.VERBATIM:
        array = array.cast(pa.timestamp(kind.unit))  # in UTC, which needs no table of zones
    try:
        return as_binary(array if is_text(kind) else array.cast(pa.large_string())).fill_null(b"")
    except pa.ArrowNotImplementedError:
        raise TypeError(
            f"column {name} holds {kind}, but must hold text, numbers, flags or times, or lists of "
            "them; leave it out (--ignore)"
        ) from None


def _as_tensors(name: str, array: Any, use: Use) -> tuple[Tensor, Tensor | None]:
    if pa.types.is_floating(array.type) and use != Use.VERBATIM:
        integers = _whole_numbers(array)[1]
        array = array if integers is None else integers
    if pa.types.is_integer(array.type) and array.type != pa.uint64():
        array = array if array.type == pa.int64() else array.cast(pa.int64())
        integers = (array.fill_null(_NULL_INTEGER) if array.null_count else array).to_numpy()
        if np.count_nonzero(integers == _NULL_INTEGER) == array.null_count:
            return tensor_over(integers), None
    return text_piece(name, array if is_text(array.type) else as_text(name, array, use))[:2]


def arrays_of(batch: Any, uses: Mapping[str, Use]) -> list[Any]:
    """Returns the columns that `uses` names, from a log's batch, a frame, a table or a dict."""
    if isinstance(batch, Mapping):
        names = tuple(batch)
    elif hasattr(batch, "column_names") or hasattr(batch, "columns"):
        names = tuple(batch.column_names if hasattr(batch, "column_names") else batch.columns)
    else:
        raise TypeError(
            f"batch is a {type(batch).__name__}, but must be one of tsg.data.read, an Arrow table, "
            "a pandas or Polars frame, or a dict of columns"
        )
    positions = positions_in(names, tuple(uses))
    arrays = [as_arrow(n, batch[names[i]], uses[n]) for n, i in zip(uses, positions, strict=True)]
    if len(set(map(len, arrays))) > 1:
        lengths = dict(zip(uses, map(len, arrays), strict=True))
        raise ValueError(f"the columns must have one length, but have {lengths}")
    return arrays


def cells_of(batch: Any, uses: Mapping[str, Use]) -> Cells:
    if (packed := batch._packed() if hasattr(type(batch), "_packed") else None) is not None:
        text, splits, header = packed
        return Cells([text], [splits], positions_in(header, tuple(uses)), len(header))
    pairs = list(map(_as_tensors, uses, arrays_of(batch, uses), uses.values()))
    return Cells([values for values, _ in pairs], [splits for _, splits in pairs])


def pack(batch: Any, uses: Mapping[str, Use]) -> tuple[Tensor, Tensor]:
    columns = list(map(as_text, uses, arrays_of(batch, uses), uses.values()))
    order = np.arange(len(columns) * len(columns[0])).reshape(len(columns), -1).T.ravel()
    text, splits, _ = text_piece("the batch", pa.concat_arrays(columns).take(order))
    assert splits is not None
    return text.clone(), splits.clone()  # Arrow's memory is read-only
