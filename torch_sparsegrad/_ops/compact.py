"""The lookup in a compacted table."""

from typing import Any

from torch import Tensor

from .._base.bags import Bags
from .lookup import result_like
from .registration import fake, no_gradient


@fake("compact_embedding_bag")
def _(rows: Tensor, coarse: Tensor, fine: Tensor, num_embeddings: int, *bags: Any) -> Tensor:
    return result_like(rows, Bags(*bags))


no_gradient("compact_embedding_bag")
