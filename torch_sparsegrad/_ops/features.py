"""Hashes, crosses and numbers of raw values."""

import torch
from torch import Tensor

from .registration import fake, unknown_size


@fake("fingerprint", "hash_bucket")
def _(values: Tensor, row_splits: Tensor | None = None, *rest: object) -> Tensor:
    shape = values.shape if row_splits is None else (row_splits.shape[0] - 1,)
    return values.new_empty(shape, dtype=torch.int64)


@fake("to_number")
def _(values: Tensor, row_splits: Tensor, *rest: object) -> Tensor:
    return values.new_empty(row_splits.shape[0] - 1, dtype=torch.float64)


@fake("cross")
def _(values: list[Tensor], splits: list[Tensor | None], *rest: object) -> tuple[Tensor, Tensor]:
    rows = values[0].shape[0] if splits[0] is None else splits[0].shape[0] - 1
    total = rows if all(each is None for each in splits) else unknown_size(on_meta=0)
    ids, row_splits = (values[0].new_empty(size, dtype=torch.int64) for size in (total, rows + 1))
    return ids, row_splits
