"""The base class of RaggedTensor's mixins. TorchScript skips the methods of a base class."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .layout import Parts


class Levels:
    flat_values: Tensor
    nested_row_splits: list[Tensor]

    if TYPE_CHECKING:

        def __init__(self, values: Tensor, splits: list[Tensor], validate: bool = True) -> None: ...
        def __len__(self) -> int: ...
        def _axis(self, dim: int) -> int: ...

    @classmethod
    def _wrap(cls, values: Tensor, splits: list[Tensor]) -> Any:
        """Builds a ragged tensor without checks. With no splits, it returns the plain `values`."""
        return cls(values, splits, False) if splits else values


def parts_of(tensor: Tensor | Levels) -> Parts:
    """Returns the flat values and the splits. A plain tensor has ragged rank 0, and no splits."""
    if isinstance(tensor, Levels):
        return tensor.flat_values, tensor.nested_row_splits
    if not isinstance(tensor, Tensor):
        raise TypeError(f"expected a Tensor or a RaggedTensor, but got {type(tensor).__name__}")
    return tensor, []


def as_index(index: Any, values: Any) -> Tensor:
    if isinstance(index, Tensor):
        return index
    dtype = None if len(index) else torch.int64
    return torch.tensor(index, dtype=dtype, device=parts_of(values)[0].device)


def typed_if_empty(values: Tensor, dtype: torch.dtype = torch.int64) -> Tensor:
    """Casts an empty float tensor to `dtype`, as lists with no values convert to floats."""
    return values.to(dtype) if values.is_floating_point() and values.numel() == 0 else values
