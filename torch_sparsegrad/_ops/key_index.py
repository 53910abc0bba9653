"""The index of a hash table, and the checksums of rows."""

import torch
from torch import Tensor

from .registration import fake, outside_autograd, unknown_size, without_results


@fake("find_rows")
def _rows(slots: Tensor, keys: Tensor, *rest: object) -> Tensor:
    return keys.new_empty(keys.shape, dtype=torch.int32)


@fake("_see_keys_")
def _(slots: Tensor, keys: Tensor, *rest: object) -> tuple[Tensor, Tensor]:
    return _rows(slots, keys), slots.new_empty(())


@fake("_new_keys")
def _(keys: Tensor, rows: Tensor, counted: bool) -> tuple[Tensor, Tensor | None]:
    distinct = keys.new_empty(unknown_size(on_meta=0), dtype=torch.int64)
    return distinct, torch.empty_like(distinct) if counted else None


@fake("_count_keys_")
def _(counters: Tensor, keys: Tensor, *rest: object) -> Tensor:
    return keys.new_empty(keys.shape, dtype=torch.bool)


without_results("_insert_keys_", "_draw_rows_", "_check_bags")


@fake("_row_checksums")
def _(table: Tensor, *rest: object) -> Tensor:
    return table.new_empty(table.shape[0], dtype=torch.int64)


outside_autograd("_draw_rows_", "_check_bags", "_row_checksums")
