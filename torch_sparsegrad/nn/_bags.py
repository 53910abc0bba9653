"""The arguments that all the table modules share."""

import operator
from typing import Any

import torch
from torch import Tensor

from .._limits import MAX_ROWS
from .._ops.terms import MODES
from .._ragged.layout import common_splits
from .._ragged.tensor import RaggedTensor

_FLOAT_TYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16)


def check_table_options(
    rows: int, width: int, mode: str, padding_idx: int | None, sparse: bool, fused: bool, dtype: Any
) -> None:
    for name, size in (("num_embeddings", rows), ("embedding_dim", width)):
        if not hasattr(size, "__index__"):
            raise TypeError(f"{name} is {size!r}, but must be an int")
        if not 0 <= size <= MAX_ROWS:
            raise ValueError(f"{name} is {size}, but must be in [0, {MAX_ROWS}]")
    if mode not in MODES:
        raise ValueError(f"mode is {mode!r}, but must be 'sum', 'mean' or 'sqrt_n'")
    if padding_idx is not None and not -rows <= operator.index(padding_idx) < rows:
        raise ValueError(f"padding_idx is {padding_idx}, but the table has {rows} rows")
    if fused and not sparse:
        raise ValueError("fused is True and sparse is False, but a fused gradient is never dense")
    if dtype is not None and dtype not in _FLOAT_TYPES:
        raise TypeError(f"dtype is {dtype}, but must be float32, float64, float16 or bfloat16")


def require_matrix(name: str, table: Tensor) -> None:
    if table.dim() != 2:
        raise ValueError(f"{name} has shape {list(table.shape)}, but must have 2 dimensions")


def _one_level(name: str, bags: Any) -> tuple[Tensor, Tensor] | None:
    if isinstance(bags, Tensor) and bags.is_nested:
        bags = RaggedTensor.from_nested(bags)
    if not isinstance(bags, RaggedTensor):
        if not isinstance(bags, Tensor):
            raise TypeError(f"{name} is a {type(bags).__name__}, but must be a Tensor or ragged")
        return None
    if bags.ragged_rank != 1:
        raise ValueError(
            f"{name} has ragged rank {bags.ragged_rank}, but must have 1; pass .values"
        )
    return bags.flat_values, bags.row_splits


def plain_bags(
    ids: Any, offsets: Tensor | None, weights: Any, include_last_offset: bool
) -> tuple[Tensor, Tensor | None, Tensor | None, bool]:
    """Turns ragged or jagged ids and weights into the ops' plain arguments."""
    if type(ids) is Tensor and weights is None:
        return ids, offsets, None, include_last_offset
    ragged_ids = _one_level("input", ids)
    ragged_weights = None if weights is None else _one_level("per_sample_weights", weights)
    if ragged_ids is None:
        if ragged_weights is not None:
            raise TypeError("per_sample_weights is ragged, but input is not")
        return ids, offsets, weights, include_last_offset
    if offsets is not None:
        raise ValueError("offsets is given, but ragged input has its own")
    ids, splits = ragged_ids
    if ragged_weights is not None:
        weights, splits = ragged_weights[0], common_splits(splits, ragged_weights[1])
    return ids, splits, weights, True
