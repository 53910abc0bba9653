"""A click model with a row for each key that matters."""

from collections.abc import Sequence

from click_features import Bags
from torch import Tensor, nn

import torch_sparsegrad as tsg

WIDTH = 4


class DailyModel(nn.Module):
    def __init__(self, max_rows: int, min_count: int = 1) -> None:
        super().__init__()
        options = {"min_count": min_count, "include_last_offset": True, "fused": True}
        self.table = tsg.nn.HashEmbeddingBag(max_rows, WIDTH, init_std=0, mode="sum", **options)  # type: ignore[arg-type]
        self.head = nn.Linear(WIDTH, 1)

    def forward(self, keys: Tensor, bags: Sequence[Bags] = ()) -> Tensor:
        return self.head(sum((self.table(*each) for each in bags), self.table(keys))).squeeze(1)
