"""Two click models and their training step. Copy this file to start your own."""

from typing import Any

import torch
from click_features import Bags
from torch import Tensor, nn

import torch_sparsegrad as tsg


class Table(tsg.nn.EmbeddingBag):
    """A row that no example uses stays zero, and tsg.nn.compact drops it."""

    def __init__(self, rows: int, width: int, device: str | None) -> None:
        super().__init__(
            rows, width, mode="sum", include_last_offset=True, fused=True, device=device
        )

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.weight)


class Wide(nn.Module):
    """Logistic regression. It takes what `Hasher` gives, and returns logits."""

    def __init__(self, rows: int, tables_on: str | None = None) -> None:
        super().__init__()
        self.wide = Table(rows, 1, tables_on)

    def linear(self, ids: Tensor, bags: list[Bags]) -> Tensor:
        logits = self.wide(ids)
        for each in bags:
            logits = logits + self.wide(each.ids, each.splits, each.weights)
        return logits.squeeze(1)

    def forward(self, ids: Tensor, bags: list[Bags] | None = None) -> Tensor:
        return self.linear(ids, bags if bags is not None else torch.jit.annotate(list[Bags], []))


class WideAndDeep(Wide):
    """Adds a network over an embedding for each of `columns`: those of `ids`, and the bags."""

    def __init__(
        self, rows: int, columns: int, width: int = 8, tables_on: str | None = None
    ) -> None:
        layers = nn.Sequential(nn.Linear(columns * width, 64), nn.ReLU(), nn.Linear(64, 1))
        super().__init__(rows, tables_on)
        self.width, self.layers, self.deep = width, layers, Table(rows, width, tables_on)

    def forward(self, ids: Tensor, bags: list[Bags] | None = None) -> Tensor:
        lists = bags if bags is not None else torch.jit.annotate(list[Bags], [])
        one_id_a_bag = self.deep(ids.reshape(-1, 1))
        embedded = [one_id_a_bag.view(ids.shape[0], ids.shape[1] * self.width)]
        for each in lists:
            embedded.append(self.deep(each.ids, each.splits, each.weights))
        return self.linear(ids, lists) + self.layers(torch.cat(embedded, 1)).squeeze(1)


def make_optimizers(model: Wide, l1: float) -> list[torch.optim.Optimizer]:
    ftrl = tsg.optim.FTRL(model.wide.parameters(), lr=0.1, l1=l1, l2=1.0)
    if not isinstance(model, WideAndDeep):
        return [ftrl]
    deep = [*model.deep.parameters(), *model.layers.parameters()]
    return [ftrl, tsg.optim.Adagrad(deep, lr=0.03, initial_accumulator_value=0.1)]


def train_step(
    model: nn.Module,
    optimizers: list[Any],
    ids: Tensor,
    labels: Tensor,
    ranks: int = 1,
    bags: list[Bags] | None = None,
) -> Tensor:
    logits = model(ids, bags) if bags else model(ids)
    # L1 is weighed against the summed loss. A mean over examples or ranks would strengthen it.
    loss = nn.functional.binary_cross_entropy_with_logits(logits, labels, reduction="sum")
    (loss * ranks).backward()
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()
    return loss.detach()
