"""Fake kernels for the ops that hash, cross, parse and encode raw feature values."""

from typing import Any

import torch
from torch import Tensor

from .._base.torch_internals import allow_batch_of_one
from .registration import fake, no_gradient, unknown_size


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


@fake("encode")
def _(plan: str, fitted: object, values: list[Tensor], *rest: Any) -> tuple[Tensor, ...]:
    splits, _, cells_a_row, omits_even_splits = rest
    lines = [line.partition(" ")[0] for line in plan.split("\n")[1:]]
    cells = values[0].shape[0] if splits[0] is None else splits[0].shape[0] - 1
    rows = allow_batch_of_one(cells // cells_a_row)
    bags, total = rows * (len(lines) - lines.count("column")), unknown_size(0)
    sizes = total, unknown_size(on_meta=0) if omits_even_splits else bags + 1
    ids, bounds = (values[0].new_empty(size, dtype=torch.int64) for size in sizes)
    return ids, bounds, ids.new_empty(total if "pairs" in lines else 0, dtype=torch.float32)


no_gradient("encode")
