"""Concatenating and stacking ragged and plain tensors."""

from collections.abc import Sequence

import torch

from .._base.library import ops
from .layout import Parts, common_splits, common_type, deepen, take_rows


def alike(parts: Sequence[Parts], least_rank: int) -> list[Parts]:
    """Brings the tensors to one dtype and one ragged rank, which is at least `least_rank`."""
    if len(parts) == 0:
        raise ValueError("tensors is empty")
    rank = max(least_rank, *(len(splits) for _, splits in parts))
    for i, (values, splits) in enumerate(parts):
        if (dims := values.dim() + len(splits)) <= rank:
            raise ValueError(f"tensors[{i}] has {dims} dimension(s), but needs {rank + 1}")
    dtype = common_type([values for values, _ in parts])
    return [deepen((values.to(dtype), splits), rank) for values, splits in parts]


def stack(parts: Sequence[Parts]) -> Parts:
    all_splits = [level.long() for _, splits in parts for level in splits]
    return ops.ragged_tensor_from_variant([values for values, _ in parts], all_splits)


def common_rank(name: str, parts: Sequence[Parts]) -> int:
    rank = len(parts[0][1])
    for i, (_, splits) in enumerate(parts):
        if len(splits) != rank:
            raise ValueError(f"{name}[{i}] has ragged rank {len(splits)}, but {name}[0] has {rank}")
    return rank


def concatenate(parts: Sequence[Parts], dim: int) -> Parts:
    rank = len(parts[0][1])
    if dim > 1 and rank > 0:  # the outermost level is shared
        outer = parts[0][1][0]
        for _, splits in parts[1:]:
            outer = common_splits(outer, splits[0])
        values, inner = concatenate([(values, splits[1:]) for values, splits in parts], dim - 1)
        return values, [outer, *inner]
    if rank == 0:
        return torch.cat([values for values, _ in parts], dim), []
    values, (_, *joined) = stack(parts)
    if dim == 0:
        return values, joined
    rows = parts[0][1][0].shape[0] - 1
    for i, (_, splits) in enumerate(parts):
        if splits[0].shape[0] - 1 != rows:
            raise ValueError(
                f"tensors[{i}] has {splits[0].shape[0] - 1} rows, but tensors[0] has {rows}"
            )
    order = torch.arange(rows * len(parts), device=values.device).view(len(parts), rows).t()
    values, (interleaved, *inner) = take_rows(values, joined, order.reshape(-1))
    return values, [interleaved[:: len(parts)].contiguous(), *inner]
