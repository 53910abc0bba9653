"""Checking and rearranging the levels of a ragged tensor. The first part also scripts."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._base.library import ops
from .._base.limits import MAX_RAGGED_RANK

Parts = tuple[Tensor, list[Tensor]]


def rows_below(values: Tensor, splits: list[Tensor], level: int) -> int:
    """What the splits of `level` count."""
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


def pad(values: Tensor, splits: list[Tensor], padding: Tensor, length: int | None) -> Tensor:
    for level in range(len(splits) - 1, -1, -1):
        values = ops.ragged_to_padded(
            values, splits[level], length if level == 0 else None, padding
        )
    return values


def take_rows(values: Tensor, splits: list[Tensor], index: Tensor) -> Parts:
    taken = []
    for level, row_splits in enumerate(splits):
        row_splits, index = ops.ragged_take_rows(
            row_splits, rows_below(values, splits, level), index
        )
        taken.append(row_splits)
    return ops.gather(values, index), taken


def narrow_rows(values: Tensor, splits: list[Tensor], begin: int, end: int) -> Parts:
    """Rows `begin` to `end`, with values that are a view."""
    narrowed = []
    for row_splits in splits:
        window = row_splits[begin : end + 1]
        begin, end = int(window[0]), int(window[-1])
        narrowed.append(window - begin)
    return values[begin:end], narrowed


def slice_each_row(values: Tensor, splits: list[Tensor], part: slice) -> Parts:
    step = 1 if part.step is None else part.step
    if step <= 0:
        raise ValueError(f"the step within ragged rows is {step}, but must be positive")
    lengths = splits[0].diff()

    def bound(value: int) -> Tensor:
        return (
            (lengths + value).clamp(min=0)
            if value < 0
            else lengths.clamp(max=min(value, 2**31 - 1))
        )

    start = bound(part.start or 0)
    stop = lengths if part.stop is None else bound(part.stop)
    kept = splits_from_lengths((stop - start + step - 1).clamp(min=0) // step)
    total = int(kept[-1])
    shift = ops.ragged_expand(splits[0][:-1] + start - kept[:-1].long() * step, kept, total)
    values, inner = take_rows(
        values, splits[1:], torch.arange(total, device=kept.device) * step + shift
    )
    return values, [kept, *inner]


def common_splits(first: Tensor, second: Tensor) -> Tensor:
    if first is second:
        return first
    checked = ops._common_row_splits(first, second)
    return checked if torch.compiler.is_compiling() else first


def common_rank(name: str, parts: Sequence[Parts]) -> int:
    rank = len(parts[0][1])
    for i, (_, splits) in enumerate(parts):
        if len(splits) != rank:
            raise ValueError(f"{name}[{i}] has ragged rank {len(splits)}, but {name}[0] has {rank}")
    return rank


def concatenate(parts: Sequence[Parts], dim: int) -> Parts:
    rank = common_rank("tensors", parts)
    if dim > 1 and rank > 0:  # the outermost level is shared
        outer = parts[0][1][0]
        for _, splits in parts[1:]:
            outer = common_splits(outer, splits[0])
        values, inner = concatenate([(values, splits[1:]) for values, splits in parts], dim - 1)
        return values, [outer, *inner]
    if rank == 0:
        return torch.cat([values for values, _ in parts], dim), []
    all_splits = [level.long() for _, splits in parts for level in splits]
    values, (_, *joined) = ops.ragged_tensor_from_variant(
        [values for values, _ in parts], all_splits
    )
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
