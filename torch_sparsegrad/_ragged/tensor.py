"""RaggedTensor. What this class itself defines also compiles under TorchScript."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch import device as Device  # TorchScript resolves no dotted name on a property
from torch import dtype as DType

from .. import _ops  # noqa: F401  (registers the gradients)
from .._base.library import ops
from .._base.torch_internals import register_collation, register_container
from .across import map_across, reduce_across
from .indexing import note_length_query
from .layout import check_levels, pad, require_counts, splits_from_lengths
from .levels import as_index, parts_of
from .python_only import PythonOnly

if TYPE_CHECKING:
    MaybeRagged = Any
else:
    MaybeRagged = Tensor  # TorchScript gets the plain case alone

_NARROW_INTEGERS = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32)


class RaggedTensor(PythonOnly):
    """A tensor whose rows differ in length, at any number of levels.

    Everything is differentiable in the values. Operators, comparisons, elementwise functions of
    torch, and layers that act on the last dimension work as on a Tensor. So does indexing, also
    within rows (``rt[:, -5:]``, ``rt[:, -1]``) and by a ragged mask.

    Args:
        flat_values: All values, with shape ``[count, ...]``. Any further dimensions are dense.
        nested_row_splits: A vector of ``rows + 1`` splits for each ragged level, outermost first.
            Row ``i`` of a level is the items ``splits[i]:splits[i + 1]`` of the level below.
        validate: Whether to check the splits against each other and the values.

    >>> rt = tsg.RaggedTensor.from_list([[1.0, 2.0], [], [3.0]])
    >>> rt.mean(1).tolist()
    [1.5, 0.0, 3.0]
    >>> (rt * 2)[:, -1:].to_list()
    [[4.0], [], [6.0]]
    """

    __jit_unused_properties__ = ("values", "shape")

    def __init__(
        self, flat_values: Tensor, nested_row_splits: list[Tensor], validate: bool = True
    ) -> None:
        if validate:
            if not torch.jit.is_scripting():
                _require_tensors(flat_values, nested_row_splits)
            check_levels(flat_values, nested_row_splits)
        self.flat_values = flat_values
        self.nested_row_splits = nested_row_splits

    @staticmethod
    def from_nested_row_splits(flat_values: Tensor, splits: list[Tensor]) -> "RaggedTensor":
        """Builds a RaggedTensor from its flat values and each level's splits, outermost first."""
        if not torch.jit.is_scripting():
            splits = [as_index(level, flat_values) for level in splits]
        return RaggedTensor(flat_values, splits, True)

    @staticmethod
    def from_row_splits(values: MaybeRagged, row_splits: Tensor) -> "RaggedTensor":
        """Builds a RaggedTensor whose row ``i`` is ``values[row_splits[i]:row_splits[i + 1]]``.

        ``values`` may itself be ragged.
        """
        if not torch.jit.is_scripting():
            flat_values, inner = parts_of(values)
            return RaggedTensor(flat_values, [as_index(row_splits, values), *inner], True)
        return RaggedTensor(values, [row_splits], True)

    @staticmethod
    def from_row_lengths(values: MaybeRagged, row_lengths: Tensor) -> "RaggedTensor":
        """Builds a RaggedTensor whose row ``i`` is the next ``row_lengths[i]`` of ``values``."""
        if not torch.jit.is_scripting():
            row_lengths = require_counts("row_lengths", as_index(row_lengths, values))
        return RaggedTensor.from_row_splits(values, splits_from_lengths(row_lengths))

    @staticmethod
    def from_value_rowids(
        values: MaybeRagged, value_rowids: Tensor, nrows: int | None = None
    ) -> "RaggedTensor":
        """Builds a RaggedTensor that has ``values[j]`` in row ``value_rowids[j]``.

        The row ids must be sorted. ``nrows`` is the number of rows, by default the last id plus 1.
        """
        if not torch.jit.is_scripting():
            value_rowids = as_index(value_rowids, values)
        splits = ops.ragged_row_splits(value_rowids, nrows)
        return RaggedTensor.from_row_splits(values, splits)

    @property
    def values(self) -> Any:
        """The level below: a Tensor at ragged rank 1, and otherwise a RaggedTensor."""
        return self._wrap(self.flat_values, self.nested_row_splits[1:])

    @property
    def shape(self) -> tuple[int | None, ...]:
        """The sizes, with ``None`` for each ragged dimension."""
        rows = self.row_splits.shape[0] - 1
        return (rows, *[None] * self.ragged_rank, *self.flat_values.shape[1:])

    @property
    def row_splits(self) -> Tensor:
        """The outermost splits."""
        return self.nested_row_splits[0]

    @property
    def ragged_rank(self) -> int:
        """The number of ragged dimensions."""
        return len(self.nested_row_splits)

    @property
    def dtype(self) -> DType:
        """The type of the values."""
        return self.flat_values.dtype

    @property
    def device(self) -> Device:
        """The device of the values and the splits."""
        return self.flat_values.device

    def __len__(self) -> int:
        if not torch.jit.is_scripting():
            note_length_query(self)
        return self.nested_row_splits[0].shape[0] - 1

    def row_lengths(self) -> Tensor:
        """Returns a vector with the length of each outermost row."""
        return self.nested_row_splits[0].diff()

    def with_flat_values(self, values: Tensor) -> "RaggedTensor":
        """Returns the same rows over other flat values, whose dense dimensions may differ."""
        if values.dim() == 0 or values.shape[0] != self.flat_values.shape[0]:
            raise ValueError(
                f"values has shape {list(values.shape)}, but must have "
                f"{self.flat_values.shape[0]} rows"
            )
        return RaggedTensor(values, self.nested_row_splits, False)

    def to_padded(
        self,
        padding_value: float = 0.0,
        length: int | None = None,
        side: str = "right",
        truncate: bool = False,
    ) -> Tensor:
        """Returns a dense tensor, with each level padded with ``padding_value`` to its longest row.

        ``length`` fixes the size of dimension 1 instead. A longer row is then refused, or cut if
        ``truncate`` is set. ``side`` says where rows are padded and cut: ``"right"`` at the end, or
        ``"left"`` at the start.
        """
        padding = torch.full([], padding_value, dtype=self.dtype, device=self.device)
        return pad(self.flat_values, self.nested_row_splits, padding, length, side, truncate)

    def sum(self, dim: int) -> MaybeRagged:
        """Sums along ``dim``. The result is a Tensor if no ragged dimension is left."""
        return self._reduce(dim, "sum")

    def mean(self, dim: int) -> MaybeRagged:
        """Returns the mean of the values that are present along ``dim``. An empty row gives 0."""
        return self._reduce(dim, "mean")

    def max(self, dim: int) -> MaybeRagged:
        """Returns the maxima along ``dim``, without their positions.

        An empty row gives 0. Tied values share the gradient.
        """
        return self._reduce(dim, "max")

    def min(self, dim: int) -> MaybeRagged:
        """Returns the minima along ``dim``, without their positions.

        An empty row gives 0. Tied values share the gradient.
        """
        return self._reduce(dim, "min")

    def softmax(self, dim: int) -> "RaggedTensor":
        """Returns the softmax of the values that are present along ``dim``."""
        dim = self._axis(dim)
        values, splits = self.flat_values, self.nested_row_splits
        if dim > len(splits):
            values = values.softmax(dim - len(splits))
        elif dim == len(splits):
            values = ops.ragged_softmax(values, splits[-1])
        elif torch.jit.is_scripting():
            raise ValueError(f"dim is {dim}, but TorchScript has no softmax across ragged rows")
        else:
            values = map_across(ops.ragged_softmax, values, splits, dim)
        return RaggedTensor(values, splits, False)

    def _axis(self, dim: int) -> int:
        if not torch.jit.is_scripting() and (dim is None or isinstance(dim, (list, tuple))):
            raise TypeError(f"dim is {dim}, but must be one int")
        dims = self.flat_values.dim() + len(self.nested_row_splits)
        if dim < -dims or dim >= dims:
            raise IndexError(f"dim is {dim}, but the ragged tensor has {dims} dimensions")
        return dim % dims

    def _reduce(self, dim: int, reduction: str) -> MaybeRagged:
        dim = self._axis(dim)
        values, splits = self.flat_values, self.nested_row_splits
        if not torch.jit.is_scripting():
            return self._wrap(*_reduce_any(values, splits, dim, reduction))
        if dim != 1 or len(splits) != 1:
            raise ValueError(f"dim is {dim}, but TorchScript reduces only dim 1 at ragged rank 1")
        return ops.ragged_reduce(values, splits[0], reduction)


def _reduce_any(values: Tensor, splits: list[Tensor], dim: int, reduction: str) -> Any:
    if dim > len(splits):
        dense = {"sum": Tensor.sum, "mean": Tensor.mean, "max": Tensor.amax, "min": Tensor.amin}[
            reduction
        ]
        if values.shape[dim - len(splits)] == 0:
            dense = Tensor.sum  # zeros, as for an empty row
        return dense(values, dim - len(splits)), splits  # type: ignore[operator]
    if reduction == "sum" and values.dtype == torch.bool:
        values = values.long()
    elif reduction in ("max", "min") and values.dtype in _NARROW_INTEGERS:
        reduced, splits = _reduce_any(values.long(), splits, dim, reduction)
        return reduced.to(values.dtype), splits
    if dim == len(splits):
        return ops.ragged_reduce(values, splits[-1], reduction), splits[:-1]
    return reduce_across(values, splits, dim, reduction)


def _require_tensors(values: Any, splits: Any) -> None:
    for name, each in (("values", values), *[("row_splits", level) for level in splits]):
        if not isinstance(each, Tensor):
            raise TypeError(f"{name} is a {type(each).__name__}, but must be a Tensor")


register_container(RaggedTensor, ("flat_values", "nested_row_splits"))
register_collation(RaggedTensor, RaggedTensor.stack)
