"""The lookup in a compacted table."""

from typing import Any

from torch import Tensor

from .lookup import pooled_shape
from .registration import fake, no_gradient


@fake("compact_embedding_bag")
def _(rows: Tensor, coarse: Tensor, fine: Tensor, num_embeddings: int, *bags: Any) -> Tensor:
    return pooled_shape(rows, *bags)


no_gradient("compact_embedding_bag")
