"""Nested Python lists as values and splits."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from .._base.limits import MAX_RAGGED_RANK
from .layout import Parts, common_type, splits_from_lengths


def parts_of_lists(rows: Sequence[Any], ragged_rank: int | None, dtype: Any, device: Any) -> Parts:
    """Returns the values and splits of nested lists, in which tensors may stand for lists.

    Every level of lists is ragged, up to `ragged_rank`.
    """

    def has_length(item: Any) -> bool:
        return isinstance(item, (list, tuple, range)) or getattr(item, "ndim", 0) > 0

    lengths: list[list[int]] = []
    items = list(rows)
    values = None
    while len(lengths) < (MAX_RAGGED_RANK + 1 if ragged_rank is None else ragged_rank):
        if ragged_rank is None and lengths and not any(map(has_length, items)):
            break
        for position, item in enumerate(items):
            if not has_length(item):
                raise ValueError(
                    f"item {position} at depth {len(lengths) + 1} is {item!r}, but must be a list"
                )
        lengths.append([len(item) for item in items])
        is_last = ragged_rank is None or len(lengths) == ragged_rank
        if is_last and items and all(isinstance(item, Tensor) for item in items):
            values = torch.cat(_in_one_type(items, dtype)).to(device)
            break
        items = list(chain.from_iterable(items))
    if values is None:
        values = _tensor_of(items, dtype, device)
    return values, [
        splits_from_lengths(torch.tensor(level, dtype=torch.int64, device=values.device))
        for level in lengths
    ]


def _in_one_type(tensors: list[Tensor], dtype: Any) -> list[Tensor]:
    """Casts each tensor straight to one dtype, as an int64 would lose digits through float32."""
    dtype = dtype or common_type(tensors)
    return [each.to(dtype) for each in tensors]


def _tensor_of(items: list[Any], dtype: Any, device: Any) -> Tensor:
    if items and all(isinstance(item, Tensor) for item in items):
        return torch.stack(_in_one_type(items, dtype)).to(device)
    return torch.tensor(items, dtype=dtype, device=device)
