"""Reductions across rows: along a dimension that has ragged dimensions inside it.

The rows are laid over each other, and the values at the same position within them are combined.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from .._base.library import ops
from .layout import Parts, arange, even_splits, rows_below, splits_from_lengths


def _overlay(values: Tensor, splits: list[Tensor], dim: int) -> tuple[Tensor, Tensor, list[Tensor]]:
    """Works out which values are combined along `dim`.

    Returns an order of the values in which each set to combine is a consecutive run, the splits of
    those runs, and the row splits of the result.
    """
    if dim == 0:
        outer = even_splits(1, splits[0].shape[0] - 1, values.device)
        order, runs, result = _overlay(values, [outer, *splits], 1)
        return order, runs, result[1:]
    groups = splits[dim - 1].shape[0] - 1
    targets = torch.arange(groups, device=values.device)
    targets = ops.ragged_expand(targets, splits[dim - 1], rows_below(values, splits, dim - 1))
    result = splits[: dim - 1]
    for level in range(dim, len(splits)):
        lengths = splits[level].diff().long()
        longest = lengths.new_zeros(groups).scatter_reduce_(0, targets, lengths, "amax")
        result.append(splits_from_lengths(longest))
        below = rows_below(values, splits, level)
        shift = ops.ragged_expand(result[-1][targets] - splits[level][:-1], splits[level], below)
        targets = torch.arange(below, device=values.device) + shift
        groups = int(result[-1][-1])
    targets, order = targets.sort(stable=True)
    return order, ops.ragged_row_splits(targets, groups), result


def reduce_across(values: Tensor, splits: list[Tensor], dim: int, reduction: str) -> Parts:
    order, runs, result = _overlay(values, splits, dim)
    return ops.ragged_reduce(ops.gather(values, order), runs, reduction), result


def map_across(
    op: Callable[[Tensor, Tensor], Tensor], values: Tensor, splits: list[Tensor], dim: int
) -> Tensor:
    """Applies `op`, which gives a result for each value of a row, across the rows along `dim`."""
    order, runs, _ = _overlay(values, splits, dim)
    back = torch.empty_like(order).scatter_(0, order, arange(order.shape[0], order))
    return ops.gather(op(ops.gather(values, order), runs), back)
