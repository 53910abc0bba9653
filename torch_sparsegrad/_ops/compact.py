"""The lookup in a compacted table."""

from typing import Any

from torch import Tensor

from .._base.bags import Bags
from .lookup import features_of, result_like
from .registration import fake, no_gradient


@fake("compact_embedding_bag")
def _(rows: Tensor, coarse: Tensor, fine: Tensor, num_embeddings: int, *bags: Any) -> Tensor:
    return result_like(rows, Bags(*bags))


@fake("compact_embedding_bag_collection")
def _(rows: list[Tensor], coarse: object, fine: object, sizes: object, *rest: list) -> list[Tensor]:
    features = features_of(rows, *rest, [False] * len(rows))
    return [result_like(rows[table], bags) for table, bags in features]


no_gradient("compact_embedding_bag", "compact_embedding_bag_collection")
