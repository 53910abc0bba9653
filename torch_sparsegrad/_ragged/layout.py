"""Checks and rearranges a ragged tensor's levels. The functions up to `pad` also script."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._base.library import ops
from .._base.limits import MAX_IDS, MAX_RAGGED_RANK

Parts = tuple[Tensor, list[Tensor]]


def rows_below(values: Tensor, splits: list[Tensor], level: int) -> int:
    """Returns the number of items that the splits of `level` divide into rows."""
    return values.shape[0] if level + 1 == len(splits) else splits[level + 1].shape[0] - 1


def check_levels(values: Tensor, splits: list[Tensor], max_rank: int = MAX_RAGGED_RANK) -> None:
    if len(splits) == 0 or len(splits) > max_rank:
        raise ValueError(f"the ragged rank is {len(splits)}, but must be in [1, {max_rank}]")
    if values.dim() == 0:
        raise ValueError("values is a scalar, but must have at least 1 dimension")
    for level in range(len(splits) - 1, -1, -1):
        if splits[level].device != values.device:
            raise ValueError(
                f"row_splits is on {splits[level].device}, but values is on {values.device}"
            )
        ops._check_row_splits(splits[level], rows_below(values, splits, level))


def splits_from_lengths(lengths: Tensor) -> Tensor:
    if lengths.dim() != 1 or lengths.dtype not in [torch.int32, torch.int64]:
        raise ValueError(
            f"row_lengths must be an int32 or int64 vector, but is {lengths.dtype} with shape "
            f"{list(lengths.shape)}"
        )
    return torch.cat([lengths.new_zeros([1]), lengths.cumsum(0, dtype=lengths.dtype)])


def pad(
    values: Tensor, splits: list[Tensor], padding: Tensor, length: int | None, side: str, cut: bool
) -> Tensor:
    if side not in ["left", "right"]:
        raise ValueError(f"side is '{side}', but must be 'left' or 'right'")
    if cut and length is not None and len(splits) > 1 and not torch.jit.is_scripting():
        # Truncate first, so that the dropped items do not set the lengths of the inner levels.
        kept = slice(-length, None) if side == "left" and length > 0 else slice(max(length, 0))
        values, splits = slice_each_row(values, splits, kept)
    for level in range(len(splits) - 1, -1, -1):
        own_length = length if level == 0 else None
        values = ops.ragged_fit(values, splits[level], own_length, padding, side == "left", cut)
    return values


def require_counts(name: str, lengths: Tensor) -> Tensor:
    """Returns `lengths`, or raises if any is negative.

    The check of the splits would catch that too, but its error would not name this argument.
    """
    readable = (
        not torch.compiler.is_compiling() and not torch.jit.is_tracing() and not lengths.is_meta
    )
    if readable and lengths.dim() == 1 and len(negative := (lengths < 0).nonzero()):
        at = int(negative[0])
        raise ValueError(f"{name}[{at}] = {int(lengths[at])}, but must be at least 0")
    return lengths


def common_type(tensors: Sequence[Tensor]) -> torch.dtype:
    """Returns the promoted dtype of the tensors that are not empty, or of all if all are empty.

    An empty tensor has no say, as `torch.tensor([])` is float32 whatever it was meant to hold.
    """
    dtypes = [each.dtype for each in tensors]
    if all(dtype == dtypes[0] for dtype in dtypes):
        return dtypes[0]
    filled = [each.dtype for each in tensors if each.numel() > 0]
    return functools.reduce(torch.promote_types, filled or dtypes)


def arange(count: int, like: Tensor) -> Tensor:
    return torch.arange(count, dtype=like.dtype, device=like.device)


def even_splits(rows: int, length: int, device: torch.device) -> Tensor:
    return torch.arange(rows + 1, device=device) * length


def deepen(parts: Parts, rank: int) -> Parts:
    """Makes dense dimensions ragged, until there are `rank` ragged ones at least."""
    values, splits = parts
    while len(splits) < rank:
        splits = [*splits, even_splits(values.shape[0], values.shape[1], values.device)]
        values = values.flatten(0, 1)
    return values, splits


def take_rows(values: Tensor, splits: list[Tensor], index: Tensor) -> Parts:
    taken = []
    for level, row_splits in enumerate(splits):
        row_splits, index = ops.ragged_take_rows(
            row_splits, rows_below(values, splits, level), index
        )
        taken.append(row_splits)
    return ops.gather(values, index), taken


def take_from_each_row(values: Tensor, splits: list[Tensor], index: int) -> Parts:
    positions = ops.ragged_index(splits[0], rows_below(values, splits, 0), index)
    return take_rows(values, splits[1:], positions)


def narrow_rows(values: Tensor, splits: list[Tensor], begin: int, end: int) -> Parts:
    """Returns the rows from `begin` to `end`, whose values are a view."""
    narrowed = []
    for row_splits in splits:
        window = row_splits[begin : end + 1]
        begin, end = int(window[0]), int(window[-1])
        narrowed.append(window - begin)
    return values[begin:end], narrowed


def slice_each_row(values: Tensor, splits: list[Tensor], part: slice) -> Parts:
    step = 1 if part.step is None else part.step
    if step < 0:  # the same slice of the reversed rows
        start, stop = (None if each is None else -1 - each for each in (part.start, part.stop))
        return slice_each_row(*flip(values, splits, 1), slice(start, stop, -step))
    if step == 0:
        raise ValueError("the step within ragged rows is 0")
    # No row is longer than MAX_IDS, which fits int32.
    lengths, step = splits[0].diff(), min(step, MAX_IDS)

    def bound(value: int) -> Tensor:
        if value < 0:
            return (lengths + max(value, -MAX_IDS)).clamp(min=0)
        return lengths.clamp(max=min(value, MAX_IDS))

    first = bound(part.start or 0)
    end = lengths if part.stop is None else bound(part.stop)
    kept = splits_from_lengths(((end - first - 1) // step + 1).clamp(min=0))
    total: Any = kept[-1].item()  # `int` would stop an export
    shift = ops.ragged_expand(splits[0][:-1] + first - kept[:-1].long() * step, kept, total)
    values, inner = take_rows(
        values, splits[1:], torch.arange(total, device=kept.device) * step + shift
    )
    return values, [kept, *inner]


def common_splits(first: Tensor, second: Tensor) -> Tensor:
    if first is second:
        return first
    checked = ops._common_row_splits(first, second)
    return checked if torch.compiler.is_compiling() else first


def flip(values: Tensor, splits: list[Tensor], dim: int) -> Parts:
    if dim > len(splits):
        return values.flip(dim - len(splits)), splits
    if dim == len(splits):
        return ops.ragged_flip(values, splits[-1]), splits
    rows = arange(splits[dim].shape[0] - 1, splits[dim])
    order = rows.flip(0) if dim == 0 else ops.ragged_flip(rows, splits[dim - 1])
    values, inner = take_rows(values, splits[dim:], order)
    return values, [*splits[:dim], *inner]


def keep_masked(given: Parts, mask: Parts) -> Parts:
    """Keeps the items for which `mask` is true.

    The mask covers the leading dimensions. Any dense dimension among those becomes ragged.
    """
    if mask[0].dtype != torch.bool:
        raise IndexError(f"a ragged index is {mask[0].dtype}, but must be a mask of torch.bool")
    rank, dims = len(mask[1]) + mask[0].dim() - 1, len(given[1]) + given[0].dim()
    if rank >= dims:
        raise IndexError(f"the mask has {rank + 1} dimensions, but the ragged tensor has {dims}")
    (values, splits), (flags, mask_splits) = deepen(given, rank), deepen(mask, rank)
    *outer, last = (common_splits(a, b) for a, b in zip(splits, mask_splits, strict=False))
    if rank == len(splits):
        values, last = ops.ragged_mask(values, last, flags)
        return values, [*outer, last]
    rows, last = ops.ragged_mask(arange(flags.shape[0], last), last, flags)
    values, inner = take_rows(values, splits[rank:], rows)
    return values, [*outer, last, *inner]
