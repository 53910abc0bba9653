"""The local halves of a sharded lookup."""

import torch
from torch import Tensor

from .registration import fake, unknown_size, without_results


@fake("_route_ids")
def _(table_rows: list[int], arrays: list[Tensor], *rest: object) -> tuple[Tensor, list[Tensor]]:
    keys = arrays[0].new_empty(unknown_size(on_meta=0), dtype=torch.int64)
    return keys, [ids.new_empty(ids.shape, dtype=torch.int32) for ids in arrays[::3]]


without_results("_normal_rows_")
