"""The methods of RaggedTensor that TorchScript cannot compile. It skips those of a base class."""

import operator
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor
from typing_extensions import Self

from .._base.library import ops
from . import layout
from .broadcast import broadcast
from .from_lists import parts_of_lists

Ragged = TypeVar("Ragged", bound="PythonOnly")


def _elementwise(function: Callable[[Any, Any], Tensor]) -> Callable[[Ragged, Any], Ragged]:
    def method(self: Ragged, other: Any) -> Ragged:
        if isinstance(other, (int, float)):
            return self._wrap(function(self.flat_values, other), self.nested_row_splits)
        if not isinstance(other, (Tensor, PythonOnly)):
            return NotImplemented
        mine, theirs, splits = broadcast(parts_of(self), parts_of(other))
        return self._wrap(function(mine, theirs), splits)

    return method


class PythonOnly:
    flat_values: Tensor
    nested_row_splits: list[Tensor]

    if TYPE_CHECKING:

        def __init__(self, values: Tensor, splits: list[Tensor], validate: bool = True) -> None: ...
        def __len__(self) -> int: ...
        def _axis(self, dim: int) -> int: ...

    @classmethod
    def _wrap(cls, values: Tensor, splits: list[Tensor]) -> Any:
        """For parts that need no check. Ragged rank 0 gives the plain tensor."""
        return cls(values, splits, False) if splits else values

    @classmethod
    def from_list(
        cls,
        rows: Sequence[Any],
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
        ragged_rank: int | None = None,
    ) -> Self:
        """From nested lists, or a list of tensors. Levels past ``ragged_rank`` are dense."""
        return cls(*parts_of_lists(rows, ragged_rank, dtype, device))

    @classmethod
    def from_padded(
        cls,
        padded: Tensor,
        lengths: Tensor | Sequence[int] | None = None,
        padding_value: float | None = None,
    ) -> Self:
        """Keeps ``lengths[i]`` values of row ``i``, or drops its trailing ``padding_value``."""
        if padded.dim() < 2:
            raise ValueError(f"padded has shape {list(padded.shape)}, but needs 2 dimensions")
        if lengths is not None and padding_value is not None:
            raise ValueError(f"give lengths or padding_value ({padding_value}), not both")
        if padding_value is not None:
            kept = padded == padded if padding_value != padding_value else padded != padding_value
            kept = kept[..., None].flatten(2).any(2)
            lengths = (kept.flip(1).cumsum(1) > 0).sum(1)
        elif lengths is None:
            lengths = torch.full(padded.shape[:1], padded.shape[1], device=padded.device)
        splits = layout.splits_from_lengths(as_index(lengths, padded))
        return cls(ops.ragged_from_padded(padded, splits), [splits], False)

    @classmethod
    def from_nested(cls, nested: Tensor) -> Self:
        """From a jagged ``torch.nested`` tensor, sharing its memory."""
        if not isinstance(nested, Tensor) or nested.layout != torch.jagged:
            found = getattr(nested, "layout", type(nested).__name__)
            raise TypeError(f"nested must have the layout torch.jagged, but has {found}")
        if isinstance(nested.shape[1], int):
            raise ValueError(
                f"nested has shape {nested.shape}, but dimension 1 must be the ragged one"
            )
        jagged: Any = nested
        if jagged.lengths() is not None:  # its rows have gaps between them
            return cls.from_list(jagged.unbind())
        return cls(jagged.values(), [jagged.offsets()])

    @classmethod
    def cat(cls, tensors: Sequence[Self], dim: int = 0) -> Self:
        """Concatenates along any dimension: 0 appends rows, and 1 joins them row by row."""
        if len(tensors) == 0:
            raise ValueError("tensors is empty")
        parts = list(map(parts_of, tensors))
        return tensors[0]._wrap(*layout.concatenate(parts, tensors[0]._axis(dim)))

    def to_list(self) -> list[Any]:
        """Nested Python lists."""
        rows = self.flat_values.tolist()
        for splits in reversed(self.nested_row_splits):
            rows = [rows[begin:end] for begin, end in pairwise(splits.tolist())]
        return rows

    def to_nested(self) -> Tensor:
        """A jagged ``torch.nested`` tensor that shares this one's memory."""
        if len(self.nested_row_splits) != 1:
            raise ValueError(
                f"the ragged rank is {len(self.nested_row_splits)}, but torch.nested has 1 level"
            )
        return torch.nested.nested_tensor_from_jagged(self.flat_values, self.nested_row_splits[0])

    def map_flat_values(self, function: Callable[[Tensor], Tensor]) -> Self:
        """Applies a function that keeps the first dimension, such as a layer or ``torch.exp``."""
        return self.with_flat_values(function(self.flat_values))  # type: ignore[attr-defined]

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """As ``Tensor.to``. The splits follow the device and keep their type."""
        values = self.flat_values.to(*args, **kwargs)
        non_blocking = kwargs.get("non_blocking", False)
        splits = [s.to(values.device, non_blocking=non_blocking) for s in self.nested_row_splits]
        return self._wrap(values, splits)

    def pin_memory(self) -> Self:
        """A copy in pinned memory. ``DataLoader(pin_memory=True)`` calls this."""
        splits = [level.pin_memory() for level in self.nested_row_splits]
        return self._wrap(self.flat_values.pin_memory(), splits)

    def detach(self) -> Self:
        """The same values, outside autograd."""
        return self.map_flat_values(Tensor.detach)

    def __iter__(self) -> Iterator[Any]:
        return (self[i] for i in range(len(self)))

    def __getitem__(self, key: Any) -> Any:
        values, splits = self.flat_values, self.nested_row_splits
        if isinstance(key, tuple):
            return self._index_levels(key)
        if isinstance(key, slice):
            begin, end, step = key.indices(len(self))
            if step == 1:
                return self._wrap(*layout.narrow_rows(values, splits, begin, max(begin, end)))
            key = range(begin, end, step)
        if isinstance(key, (list, range)):
            key = as_index(key, values)
        if isinstance(key, Tensor) and key.dim() > 0:
            return self._wrap(*layout.take_rows(values, splits, self._row_index(key)))
        row = operator.index(key)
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

    def _index_levels(self, keys: tuple[Any, ...]) -> Any:
        if len(keys) <= 1:
            return self[keys[0]] if keys else self
        rows = self[keys[0]]
        if len(parts_of(rows)[1]) < len(self.nested_row_splits):  # the key was one row
            return rows[keys[1:]]
        if not isinstance(keys[1], slice):
            raise IndexError(
                f"a ragged dimension takes only a slice across rows, but got {keys[1]!r}"
            )
        values, splits = rows.flat_values, rows.nested_row_splits
        if keys[1] != slice(None):
            values, splits = layout.slice_each_row(values, splits, keys[1])
        inner = self._wrap(values, splits[1:])[(slice(None), *keys[2:])]
        values, inner_splits = parts_of(inner)
        return self._wrap(values, [splits[0], *inner_splits])

    def __repr__(self) -> str:
        def show(item: Any) -> str:
            if isinstance(item, Tensor) and item.dim() == 0:
                return f"{item.item():.5g}" if item.is_floating_point() else str(item.item())
            count = len(item)
            shown: Any = range(count) if count <= 6 else (0, 1, 2, None, -2, -1)
            return "[" + ", ".join("..." if i is None else show(item[i]) for i in shown) + "]"

        values = self.flat_values
        readable = type(values) in (Tensor, torch.nn.Parameter) and not values.is_meta
        device = "" if values.is_cpu else f", device='{values.device}'"
        return (
            f"RaggedTensor({show(self.detach()) if readable else '...'}, "
            f"shape={self.shape}, dtype={values.dtype}{device})"  # type: ignore[attr-defined]
        )

    def __neg__(self) -> Self:
        return self._wrap(-self.flat_values, self.nested_row_splits)

    def __abs__(self) -> Self:
        return self._wrap(self.flat_values.abs(), self.nested_row_splits)

    __add__ = __radd__ = _elementwise(operator.add)
    __mul__ = __rmul__ = _elementwise(operator.mul)
    __sub__, __rsub__ = _elementwise(operator.sub), _elementwise(lambda a, b: b - a)
    __truediv__, __rtruediv__ = _elementwise(operator.truediv), _elementwise(lambda a, b: b / a)
    __pow__, __rpow__ = _elementwise(operator.pow), _elementwise(lambda a, b: b**a)
    __floordiv__, __mod__ = _elementwise(operator.floordiv), _elementwise(operator.mod)


def parts_of(tensor: Tensor | PythonOnly) -> layout.Parts:
    """A plain tensor is one of ragged rank 0."""
    if isinstance(tensor, PythonOnly):
        return tensor.flat_values, tensor.nested_row_splits
    if not isinstance(tensor, Tensor):
        raise TypeError(f"expected a Tensor or a RaggedTensor, but got {type(tensor).__name__}")
    return tensor, []


def as_index(index: Any, values: Any) -> Tensor:
    if isinstance(index, Tensor):
        return index
    dtype = None if len(index) else torch.int64
    return torch.tensor(index, dtype=dtype, device=parts_of(values)[0].device)
