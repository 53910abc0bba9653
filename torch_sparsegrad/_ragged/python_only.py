"""The methods of RaggedTensor that TorchScript cannot compile. It skips those of a base class."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from typing_extensions import Self

from .._base.library import ops
from . import joining, layout
from .across import map_across
from .from_lists import parts_of_lists
from .indexing import Indexing
from .levels import as_index, parts_of
from .operators import Operators


class PythonOnly(Operators, Indexing):
    @classmethod
    def from_list(
        cls,
        rows: Sequence[Any],
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
        ragged_rank: int | None = None,
    ) -> Self:
        """Builds a RaggedTensor from nested lists, or from a list of tensors.

        ``dtype`` and ``device`` are those of the values. By default every level of lists is ragged;
        levels past ``ragged_rank`` are dense.
        """
        return cls(*parts_of_lists(rows, ragged_rank, dtype, device))

    @classmethod
    def from_padded(
        cls,
        padded: Tensor,
        lengths: Tensor | Sequence[int] | None = None,
        padding_value: float | None = None,
    ) -> Self:
        """Builds a RaggedTensor from a ``[rows, length, ...]`` tensor, without its padding.

        Row ``i`` keeps its first ``lengths[i]`` values. Alternatively, each row drops its trailing
        values that equal ``padding_value``. With neither argument, the rows stay whole.
        """
        if padded.dim() < 2:
            raise ValueError(f"padded has shape {list(padded.shape)}, but needs 2 dimensions")
        if lengths is not None and padding_value is not None:
            raise ValueError(f"give lengths or padding_value ({padding_value}), not both")
        if padding_value is not None:
            if not padded.is_floating_point() and float(padding_value).is_integer():
                padding_value = int(padding_value)  # or torch would compare them as float32
            kept = padded == padded if padding_value != padding_value else padded != padding_value
            kept = kept[..., None].flatten(2).any(2)
            lengths = (kept.flip(1).cumsum(1) > 0).sum(1)
        elif lengths is None:
            lengths = torch.full(padded.shape[:1], padded.shape[1], device=padded.device)
        else:
            lengths = layout.require_counts("lengths", as_index(lengths, padded))
        splits = layout.splits_from_lengths(lengths)
        return cls(ops.ragged_from_padded(padded, splits), [splits], False)

    @classmethod
    def from_nested(cls, nested: Tensor) -> Self:
        """Converts a jagged ``torch.nested`` tensor, sharing memory unless its rows have gaps."""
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
    def cat(cls, tensors: Sequence[Self | Tensor], dim: int = 0) -> Self:
        """Concatenates along any dimension: 0 appends rows, and 1 joins them row by row."""
        parts = joining.alike(list(map(parts_of, tensors)), least_rank=1)
        return cls._wrap(*joining.concatenate(parts, cls._wrap(*parts[0])._axis(dim)))

    @classmethod
    def stack(cls, tensors: Sequence[Self | Tensor]) -> Self:
        """Stacks the tensors as the rows of a new outer level. They may differ in length."""
        return cls._wrap(*joining.stack(joining.alike(list(map(parts_of, tensors)), least_rank=0)))

    def value_rowids(self) -> Tensor:
        """Returns a vector with the row that each item of ``values`` is in."""
        splits = self.nested_row_splits[0]
        return self._for_each_value(layout.arange(splits.shape[0] - 1, splits))

    def positions(self) -> Self:
        """Returns the position of each item of ``values`` in its row, from 0, in the same rows."""
        splits = self.nested_row_splits[0]
        starts = self._for_each_value(splits[:-1])
        return self._wrap(layout.arange(starts.shape[0], splits) - starts, [splits])

    def _for_each_value(self, by_row: Tensor) -> Tensor:
        values, splits = parts_of(self)
        return ops.ragged_expand(by_row, splits[0], layout.rows_below(values, splits, 0))

    def cumsum(self, dim: int) -> Self:
        """Returns the running sums along ``dim``. Integers and bools give int64, as in torch."""
        (values, splits), dim = parts_of(self), self._axis(dim)
        if dim > len(splits):
            return self._wrap(values.cumsum(dim - len(splits)), splits)
        values = values if values.is_floating_point() or values.is_complex() else values.long()
        if dim == len(splits):
            return self._wrap(ops.ragged_cumsum(values, splits[-1]), splits)
        return self._wrap(map_across(ops.ragged_cumsum, values, splits, dim), splits)

    def flip(self, dim: int | Sequence[int]) -> Self:
        """Reverses the order along each ``dim``: for a ragged dimension, within each row."""
        dims = [self._axis(each) for each in (dim if isinstance(dim, Sequence) else [dim])]
        if len(set(dims)) < len(dims):
            raise ValueError(f"dim is {dim}, which names a dimension twice")
        parts = parts_of(self)
        for each in dims:
            parts = layout.flip(*parts, each)
        return self._wrap(*parts)

    def to_list(self) -> list[Any]:
        """Returns the values as nested Python lists."""
        rows = self.flat_values.tolist()
        for splits in reversed(self.nested_row_splits):
            rows = [rows[begin:end] for begin, end in pairwise(splits.tolist())]
        return rows

    def to_nested(self) -> Tensor:
        """Returns a jagged ``torch.nested`` view of this tensor, whose ragged rank must be 1."""
        if len(self.nested_row_splits) != 1:
            raise ValueError(
                f"the ragged rank is {len(self.nested_row_splits)}, but torch.nested has 1 level"
            )
        return torch.nested.nested_tensor_from_jagged(self.flat_values, self.nested_row_splits[0])

    def map_flat_values(self, function: Callable[[Tensor], Tensor]) -> Self:
        """Applies ``function``, such as a layer, to ``flat_values``, whose length it must keep."""
        return self.with_flat_values(function(self.flat_values))  # type: ignore[attr-defined]

    def sigmoid(self) -> Self:
        """Returns the sigmoid of each value. ``torch.nn.functional.sigmoid`` calls this."""
        return self.map_flat_values(torch.sigmoid)

    def tanh(self) -> Self:
        """Returns the tanh of each value. ``torch.nn.functional.tanh`` calls this."""
        return self.map_flat_values(torch.tanh)

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Converts the values as ``Tensor.to`` does. The splits move too, but keep their dtype."""
        values = self.flat_values.to(*args, **kwargs)
        non_blocking = kwargs.get("non_blocking", False)
        splits = [s.to(values.device, non_blocking=non_blocking) for s in self.nested_row_splits]
        return self._wrap(values, splits)

    def pin_memory(self) -> Self:
        """Returns a copy in pinned memory. ``DataLoader(pin_memory=True)`` calls this."""
        splits = [level.pin_memory() for level in self.nested_row_splits]
        return self._wrap(self.flat_values.pin_memory(), splits)

    def detach(self) -> Self:
        """Returns the same rows, with values that are detached from autograd."""
        return self.map_flat_values(Tensor.detach)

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
