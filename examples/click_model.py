"""A wide-and-deep click model and its training step. Copy this file to start your own."""

from typing import Any

import torch
from torch import Tensor, nn

import torch_sparsegrad as tsg


class WideAndDeep(nn.Module):
    """Takes `[examples, columns]` hashed ids below `rows`, and returns logits."""

    def __init__(
        self, rows: int, columns: int, width: int = 8, table: Any = tsg.nn.EmbeddingBag
    ) -> None:
        super().__init__()
        self.inputs = columns * width
        self.layers = nn.Sequential(nn.Linear(self.inputs, 64), nn.ReLU(), nn.Linear(64, 1))
        self.wide = table(rows, 1, mode="sum", fused=True)
        self.deep = table(rows, width, mode="sum", fused=True)
        # A row that no example uses stays zero, and tsg.nn.compact drops it.
        nn.init.zeros_(self.wide.weight)
        nn.init.zeros_(self.deep.weight)

    def forward(self, ids: Tensor) -> Tensor:
        embedded = self.deep(ids.reshape(-1, 1)).view(ids.shape[0], self.inputs)  # one id a bag
        return (self.wide(ids) + self.layers(embedded)).squeeze(1)


def make_optimizers(model: WideAndDeep, l1: float) -> list[torch.optim.Optimizer]:
    deep = [*model.deep.parameters(), *model.layers.parameters()]
    return [
        tsg.optim.FTRL(model.wide.parameters(), lr=0.1, l1=l1, l2=1.0),
        tsg.optim.Adagrad(deep, lr=0.03, initial_accumulator_value=0.1),
    ]


def train_step(
    model: nn.Module, optimizers: list[Any], ids: Tensor, labels: Tensor, ranks: int = 1
) -> Tensor:
    # L1 is weighed against the summed loss. A mean over examples or ranks would strengthen it.
    loss = nn.functional.binary_cross_entropy_with_logits(model(ids), labels, reduction="sum")
    (loss * ranks).backward()
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()
    return loss.detach()
