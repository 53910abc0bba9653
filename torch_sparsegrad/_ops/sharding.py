"""The local halves of a sharded lookup."""

from typing import Any

import torch
from torch import Tensor

from .registration import fake, unknown_size


@fake("_route_ids")
def _(rows: Any, feature_tables: Any, ids: list[Tensor], *rest: Any) -> tuple[Tensor, list[Tensor]]:
    keys = ids[0].new_empty(unknown_size(on_meta=0), dtype=torch.int64)
    return keys, [each.new_empty(each.shape, dtype=torch.int32) for each in ids]


@fake("_normal_rows_")
def _(*args: Any) -> None:
    return None
