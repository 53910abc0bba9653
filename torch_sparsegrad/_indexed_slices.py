"""IndexedSlices, a tensor that is sparse in its rows, and `gather`, whose gradient is too."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch import device as Device  # TorchScript resolves no dotted name on a property
from torch import dtype as DType
from typing_extensions import Self

from ._base.library import ops
from ._base.torch_internals import make_coo, register_container
from ._gradient.deferred import DeferredGradient
from ._gradient.forms import announce_lookup
from ._gradient.terms import term_of
from ._ragged.layout import common_type
from ._ragged.levels import typed_if_empty
from ._ragged.tensor import MaybeRagged, RaggedTensor


def gather(params: Tensor, indices: MaybeRagged) -> MaybeRagged:
    """Returns ``params[indices]``, of shape ``[*indices.shape, *params.shape[1:]]``.

    ``indices`` is a tensor or a RaggedTensor of row numbers, none of them negative. A leaf
    ``params`` gets a sparse COO gradient of distinct, ascending rows. If ``params`` is the weight
    of a stacked table, the stack gets the form of gradient that the table's own lookups give.

    >>> ids = tsg.RaggedTensor.from_list([[1, 1], [], [2]])
    >>> tsg.gather(torch.tensor([10, 20, 30]), ids).to_list()
    [[20, 20], [], [30]]
    """
    if not torch.jit.is_scripting():
        if isinstance(indices, RaggedTensor):
            return indices.with_flat_values(gather(params, typed_if_empty(indices.flat_values)))
        if type(params) is not Tensor and hasattr(params, "_stacked_table"):
            if params._stacked_table._shard is None:
                return params._stacked_table._gather(indices)
            raise TypeError("params is one rank's rows of a sharded table; call the table instead")
        announce_lookup(params, True)
    return ops.gather(params, indices, True)


class _PythonOnly:
    """The methods of IndexedSlices that TorchScript cannot compile, and skips in a base class."""

    indices: Tensor
    values: Tensor

    if TYPE_CHECKING:
        dense_shape: Any

        def __init__(
            self, indices: Tensor, values: Tensor, shape: Any, validate: bool = True
        ) -> None: ...
        def _known_shape(self) -> list[int]: ...

    @classmethod
    def from_sparse(cls, coo: Tensor) -> Self:
        """Wraps a COO tensor that is sparse in its rows alone, and shares its memory.

        A tensor that requires a gradient is coalesced first, which may copy it.
        """
        if not coo.is_sparse:
            raise TypeError(f"coo has the layout {coo.layout}, but must be sparse COO")
        # Only the values of a coalesced tensor are differentiable.
        if coo.requires_grad and coo.sparse_dim() == 1:
            coo = coo.coalesce()
            return cls(coo.indices()[0], coo.values(), coo.shape)
        term = term_of(coo)
        return cls(term.rows(), term.grad, coo.shape)

    @classmethod
    def from_dense(cls, tensor: Tensor) -> Self:
        """Returns the rows of ``tensor`` that are not all zero."""
        if tensor.dim() == 0:
            raise ValueError("tensor is a scalar, but must have rows")
        rows = (tensor[..., None] != 0).flatten(1).any(1).nonzero()[:, 0]
        return cls(rows, ops.gather(tensor, rows), tensor.shape, False)

    @classmethod
    def from_grad(cls, parameter: Tensor) -> Self:
        """Converts ``parameter.grad``, whether that is sparse, deferred or dense."""
        gradient = parameter.grad
        if gradient is None:
            raise ValueError("parameter.grad is None; run backward() first")
        if isinstance(gradient, DeferredGradient):
            gradient = gradient.to_sparse()
        return cls.from_sparse(gradient) if gradient.is_sparse else cls.from_dense(gradient)

    def to_sparse(self) -> Tensor:
        """Returns an uncoalesced COO tensor, which can be assigned to ``parameter.grad``."""
        shape = self._known_shape()
        ids, values = self._flat()
        ops._check_indices(ids, shape[0])  # torch's sparse kernels do not check bounds
        if 0 in values.stride():  # torch reads a lone value with a stride of 0 as zero
            values = values.clone(memory_format=torch.contiguous_format)
        return make_coo(ids.long()[None], values, shape, coalesced=False)

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Converts the values as ``Tensor.to`` does. The indices move too, but keep their type."""
        values = self.values.to(*args, **kwargs)
        return type(self)(self.indices.to(values.device), values, self.dense_shape, False)

    def _flat(self) -> tuple[Tensor, Tensor]:
        row_shape = self.values.shape[self.indices.dim() :]
        return self.indices.reshape(-1), self.values.reshape(self.indices.numel(), *row_shape)

    def _with_values(self, values: Tensor) -> Self:
        return type(self)(self.indices, values, self.dense_shape, False)

    def __add__(self, other: Any) -> Self:
        if not isinstance(other, _PythonOnly):
            return self if isinstance(other, int) and other == 0 else NotImplemented  # for sum()
        (ids, values), (other_ids, other_values) = self._flat(), other._flat()
        shapes = [shape for shape in (self.dense_shape, other.dense_shape) if shape is not None]
        if values.shape[1:] != other_values.shape[1:] or (shapes and shapes[0] != shapes[-1]):
            raise ValueError(
                f"cannot add slices of dense_shape {self.dense_shape} with rows of "
                f"{list(values.shape[1:])} to slices of dense_shape {other.dense_shape} with rows "
                f"of {list(other_values.shape[1:])}; the shapes must agree"
            )
        dtype = common_type([values, other_values])
        ids, values = (
            torch.cat([ids, other_ids]),
            torch.cat([values.to(dtype), other_values.to(dtype)]),
        )
        return type(self)(ids, values, shapes[0] if shapes else None, len(shapes) == 1)

    def __neg__(self) -> Self:
        return self._with_values(-self.values)

    def __sub__(self, other: Self) -> Self:
        return self + -other

    def __mul__(self, scalar: float | Tensor) -> Self:
        return self._with_values(self.values * _as_scalar(scalar))

    def __truediv__(self, scalar: float | Tensor) -> Self:
        return self._with_values(self.values / _as_scalar(scalar))

    __radd__ = __add__
    __rmul__ = __mul__

    def __repr__(self) -> str:
        return (
            f"IndexedSlices(indices={self.indices}, values={self.values}, "
            f"dense_shape={self.dense_shape})"
        )


def _as_scalar(scalar: Any) -> Any:
    if isinstance(scalar, (int, float)) or (isinstance(scalar, Tensor) and scalar.dim() == 0):
        return scalar
    found = f"shape {list(scalar.shape)}" if isinstance(scalar, Tensor) else type(scalar).__name__
    raise TypeError(f"IndexedSlices scale by a scalar alone, but got {found}")


class IndexedSlices(_PythonOnly):
    """Some rows of a larger tensor: ``values[j]`` is added to row ``indices[j]``.

    The shape of ``values`` is that of ``indices``, followed by that of a row. Indices may repeat,
    in any order. ``dense_shape`` is the shape of the larger tensor, which ``to_dense`` and
    ``to_sparse`` need. ``validate=False`` skips the checks of shapes and indices. Sums, negation
    and scaling by a scalar stay sparse.

    >>> s = tsg.IndexedSlices(torch.tensor([2, 0, 2]), torch.tensor([1.0, 2.0, 3.0]), (4,))
    >>> s.coalesce().indices.tolist(), s.to_dense().tolist()
    ([0, 2], [2.0, 0.0, 4.0, 0.0])
    """

    __jit_unused_properties__ = ("shape",)

    def __init__(
        self,
        indices: Tensor,
        values: Tensor,
        dense_shape: list[int] | None = None,
        validate: bool = True,
    ) -> None:
        if not torch.jit.is_scripting():
            dense_shape = _as_shape(dense_shape)
        if validate:
            _check_slices(indices, values, dense_shape)
        self.indices = indices
        self.values = values
        self.dense_shape = dense_shape

    @property
    def shape(self) -> torch.Size | None:
        """The dense shape, if it is known."""
        return self.dense_shape

    @property
    def dtype(self) -> DType:
        """The type of the values."""
        return self.values.dtype

    @property
    def device(self) -> Device:
        """The device of the values and the indices."""
        return self.values.device

    def to_dense(self) -> Tensor:
        """Returns a tensor of ``dense_shape``. Repeated rows are summed, and absent rows are 0."""
        return ops.densify(self.indices, self.values, self._known_shape()[0])

    def coalesce(self) -> "IndexedSlices":
        """Returns equivalent slices with distinct, ascending indices, by summing repeated rows."""
        shape = self.dense_shape
        rows = None if shape is None else shape[0]
        values, indices = ops.coalesce(self.indices, self.values, rows)
        return IndexedSlices(indices, values, shape, False)

    def _known_shape(self) -> list[int]:
        shape = self.dense_shape
        if shape is None:
            raise ValueError(
                "dense_shape is None, but this needs the number of rows; pass dense_shape to "
                "IndexedSlices"
            )
        return shape


def _as_shape(shape: Any) -> Any:
    if shape is None:
        return None
    return torch.Size(shape.tolist() if hasattr(shape, "tolist") else shape)


def _check_slices(indices: Tensor, values: Tensor, dense_shape: list[int] | None) -> None:
    if not isinstance(indices, Tensor) or not isinstance(values, Tensor):
        raise TypeError("indices and values must be tensors")
    if list(values.shape[: indices.dim()]) != list(indices.shape):
        raise ValueError(
            f"values has shape {list(values.shape)}, but must start with that of indices, "
            f"{list(indices.shape)}"
        )
    if indices.device != values.device:
        raise ValueError(
            f"indices is on {indices.device}, but values is on {values.device}; move both to one "
            "device"
        )
    rows: int | None = None
    if dense_shape is not None:
        row_shape = list(values.shape[indices.dim() :])
        if len(dense_shape) == 0 or list(dense_shape[1:]) != row_shape:
            raise ValueError(
                f"dense_shape is {list(dense_shape)}, but the rows have shape {row_shape}"
            )
        rows = dense_shape[0]
    ops._check_indices(indices, rows)


def _context(slices: IndexedSlices) -> list[int] | None:
    return None if slices.dense_shape is None else list(slices.dense_shape)


register_container(IndexedSlices, ("indices", "values"), _context)
