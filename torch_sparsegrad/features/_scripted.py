"""The public functions as TorchScript compiles them.

TorchScript has no keyword-only arguments, and allows one type for a result. So these versions take
strings of ragged rank 1 or a tensor of integers, and all but `strings` return a tensor.
"""

from typing import Union

import torch
from torch import Tensor

from .._base.library import ops
from .._ragged.tensor import RaggedTensor

Values = Union[Tensor, RaggedTensor]  # noqa: UP007
Columns = Union[list[Tensor], list[RaggedTensor], list[Values]]  # noqa: UP007


def default_key() -> int:
    """Returns TensorFlow's default key for crosses. TorchScript cannot read a module's constant."""
    return 0xDECAFCAFFE


def _parts(values: Values) -> tuple[Tensor, Tensor | None]:
    if isinstance(values, Tensor):
        return values, None
    if len(values.nested_row_splits) != 1:
        raise ValueError("values is a column of lists; under TorchScript pass its inner level")
    return values.flat_values, values.nested_row_splits[0]


def strings(values: RaggedTensor) -> RaggedTensor:
    return values


def fingerprint(values: Values) -> Tensor:
    return ops.fingerprint(*_parts(values))


def hash_bucket(
    values: Values,
    num_bins: int,
    mask_value: Union[str, int, None] = None,  # noqa: UP007
    salt: Union[int, list[int], None] = None,  # noqa: UP007
) -> Tensor:
    flat, splits = _parts(values)
    mask: str | None = None if mask_value is None else str(mask_value)
    key: list[int] | None = None
    if isinstance(salt, int):
        key = [salt, salt]
    elif salt is not None:
        key = salt
    return ops.hash_bucket(flat, splits, num_bins, mask, key)


def to_number(values: RaggedTensor, decimal: str = ".", empty: float | None = None) -> Tensor:
    flat, splits = _parts(values)
    assert splits is not None
    return ops.to_number(flat, splits, decimal, empty)


def _to_cross(column: Values) -> Tensor:
    flat, splits = _parts(column)
    if splits is not None:
        return ops.fingerprint(flat, splits)
    return flat[:, 0] if flat.dim() == 2 and flat.shape[1] == 1 else flat


def cross(columns: Columns, num_bins: int = 0, hash_key: int | None = None) -> Tensor:
    """Crosses the columns. The branches look alike, but TorchScript needs one for each type."""
    if torch.jit.isinstance(columns, list[Tensor]):  # noqa: SIM114
        integers = [_to_cross(column) for column in columns]
    elif torch.jit.isinstance(columns, list[RaggedTensor]):
        integers = [_to_cross(column) for column in columns]
    else:
        integers = [_to_cross(column) for column in columns]
    no_splits: list[Tensor | None] = [None for _ in integers]
    key = default_key() if hash_key is None else hash_key
    return ops.cross(integers, no_splits, num_bins, key)[0]
