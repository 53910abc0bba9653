"""Fake kernels for lookups in compacted and quantised tables, and for quantising rows."""

from typing import Any

import torch
from torch import Tensor

from .._base.bags import Bags
from .lookup import features_of, result_like
from .registration import fake, needs_data, no_gradient, outside_autograd


@fake("compact_embedding_bag")
def _(rows: Tensor, coarse: Tensor, fine: Tensor, num_embeddings: int, *bags: Any) -> Tensor:
    return result_like(rows, Bags(*bags))


@fake("compact_embedding_bag_collection")
def _(rows: list[Tensor], coarse: object, fine: object, sizes: object, *rest: list) -> list[Tensor]:
    features = features_of(rows, *rest, [False] * len(rows))
    return [result_like(rows[table], bags) for table, bags in features]


@fake("stored_embedding_bags")
def _(rows: list[Tensor], coarse: object, fine: object, sizes: object, *rest: list) -> list[Tensor]:
    like, _, *bags = rest
    features = features_of(like, *bags, [False] * len(like))
    return [result_like(like[table], bags) for table, bags in features]


@fake("_quantize_rows")
def _(rows: Tensor, ids: object, row_format: str) -> Tensor:
    width = rows.shape[1]
    size = {"int8": 4 + width, "int4": 4 + (width + 1) // 2}.get(row_format, 2 * width)
    return rows.new_empty(rows.shape[0], size, dtype=torch.uint8)


no_gradient("compact_embedding_bag", "compact_embedding_bag_collection", "stored_embedding_bags")
needs_data("_look_up_stored")
outside_autograd("_quantize_rows", "_look_up_stored")
