"""What every part of RaggedTensor builds on. TorchScript skips the methods of a base class."""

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
        """For parts that need no check. Ragged rank 0 gives the plain tensor."""
        return cls(values, splits, False) if splits else values


def parts_of(tensor: Tensor | Levels) -> Parts:
    """A plain tensor is one of ragged rank 0."""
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
    """Lists with no value in them give floats, whatever they were meant to hold."""
    return values.to(dtype) if values.is_floating_point() and values.numel() == 0 else values
