"""The two click models, their training step, and the form in which they are served."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .. import optim
from ..features import Encoder, Ids
from ..nn import EmbeddingBag
from .recipe import Recipe

_WIDTH, _HIDDEN = 8, 64


class ZeroTable(EmbeddingBag):
    """A table that starts at zero, so that `compact` drops the rows that no example has used."""

    def __init__(self, rows: int, width: int, device: str | None) -> None:
        options: Any = {"mode": "sum", "include_last_offset": True, "fused": True}
        super().__init__(rows, width, device=device, **options)

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.weight)


def damped(ids: Ids) -> Ids:
    """Makes the ids' weights grow logarithmically beyond 2, as a raw count would swamp the rest."""
    weights = ids.weights
    if weights is None:
        return ids
    excess = (weights.abs() / 2).clamp(min=1).log() * weights.sign()
    return Ids(ids.values, ids.splits, weights.clamp(-2, 2) + excess, ids.names)


class Wide(nn.Module):
    """Logistic regression. It returns logits."""

    def __init__(self, recipe: Recipe, tables_on: str | None) -> None:
        super().__init__()
        self.wide, self.damps = ZeroTable(recipe.rows, 1, tables_on), not recipe.is_verbatim

    def forward(self, ids: Ids) -> Tensor:
        return self.wide(damped(ids) if self.damps else ids).squeeze(1)


class WideAndDeep(Wide):
    """Adds to `Wide` a network over an embedding of each feature, with the list features last."""

    def __init__(self, recipe: Recipe, tables_on: str | None) -> None:
        is_list = recipe.is_list()
        layers = nn.Linear(len(is_list) * _WIDTH, _HIDDEN), nn.ReLU(), nn.Linear(_HIDDEN, 1)
        super().__init__(recipe, tables_on)
        self.layers, self.deep = nn.Sequential(*layers), ZeroTable(recipe.rows, _WIDTH, tables_on)
        self.order = sorted(range(len(is_list)), key=is_list.__getitem__)
        self.has_lists, self.width = any(is_list), _WIDTH

    def forward(self, ids: Ids) -> Tensor:
        ids = damped(ids) if self.damps else ids
        splits = ids.splits
        if splits is None:
            rows = self.deep(ids.values.view(-1, 1))
        else:
            rows = self.deep(ids.values, splits, ids.weights)
        rows = rows.view(-1, len(self.order), self.width)
        if self.has_lists:
            rows = rows.index_select(1, torch.tensor(self.order, device=rows.device))
        return (self.wide(ids) + self.layers(rows.flatten(1))).squeeze(1)


MODELS = {"wide": Wide, "wide-and-deep": WideAndDeep}


def wide_optimizer(parameters: Any, l1: float = 0.0) -> optim.FTRL:
    """Returns FTRL for a linear model.

    The weights start at zero and only FTRL writes them, so it needs no warm start.
    """
    return optim.FTRL(parameters, lr=0.1, l1=l1, l2=1.0, warm_start=False)


def make_optimizers(model: Wide, l1: float) -> list[torch.optim.Optimizer]:
    ftrl = wide_optimizer(model.wide.parameters(), l1)
    if not isinstance(model, WideAndDeep):
        return [ftrl]
    deep = [*model.deep.parameters(), *model.layers.parameters()]
    return [ftrl, optim.Adagrad(deep, lr=0.03, initial_accumulator_value=0.1)]


def train_step(
    logits: Tensor, labels: Tensor, weights: Tensor, optimizers: Sequence[Any], ranks: int = 1
) -> Tensor:
    """Runs backward and the optimizers, and returns this rank's summed loss.

    FTRL weighs L1 against the summed loss, so a mean over examples or ranks would strengthen L1.
    The factor `ranks` undoes the averaging of gradients over the ranks.
    """
    loss = nn.functional.binary_cross_entropy_with_logits(logits, labels, weights, reduction="sum")
    (loss * ranks if ranks > 1 else loss).backward()
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()
    return loss.detach()


class Served(nn.Module):
    """An encoder and a model as one module, which is what a run saves for servers.

    It takes the cells of `columns`, example by example, as bytes and their splits. `header` and
    `separator` describe a whole row of the log, for a server that is sent whole rows.
    """

    def __init__(
        self, encoder: Encoder, model: nn.Module, header: list[str], separator: str
    ) -> None:
        super().__init__()
        self.encoder, self.model = encoder, model
        self.columns, self.header, self.separator = encoder.columns, header, separator

    def forward(self, text: Tensor, splits: Tensor) -> Tensor:
        """Returns each example's probability of a click."""
        return self.model(self.encoder(text, splits)).sigmoid()
