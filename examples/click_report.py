"""Measures a click model on a stream, and draws the results."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import torch
from click_features import Bags
from click_model import train_step
from click_stream import Examples
from matplotlib.figure import Figure
from torch import Tensor

import torch_sparsegrad as tsg

_BINS, _LOGIT_LIMIT = 1 << 17, 16.0


class Scores:
    """Log loss and AUC in constant memory: the AUC comes from a fine histogram of the logits."""

    def __init__(self) -> None:
        self._counts = torch.zeros(2, _BINS, dtype=torch.float64)
        self._loss = 0.0

    def add(self, logits: Tensor, labels: Tensor) -> None:
        logits, labels = logits.detach().cpu().double(), labels.cpu().double()
        loss = torch.nn.functional.binary_cross_entropy_with_logits(logits, labels, reduction="sum")
        self._loss += float(loss)
        bins = ((logits / _LOGIT_LIMIT + 1) * _BINS / 2).long().clamp(0, _BINS - 1)
        self._counts.index_put_((labels.long(), bins), torch.ones_like(labels), accumulate=True)

    @property
    def log_loss(self) -> float:
        return self._loss / float(self._counts.sum())

    @property
    def auc(self) -> float:
        """NaN if the labels are all the same."""
        misses, clicks = self._counts
        return float(
            (clicks * (misses.cumsum(0) - misses / 2)).sum() / (clicks.sum() * misses.sum())
        )

    def describe_auc(self) -> str:
        misses, clicks = self._counts.sum(1).long().tolist()
        if misses and clicks:
            return f"{self.auc:.4f}"
        return (
            f"undefined, as all {misses + clicks:,} test examples have the label "
            f"{int(clicks > 0)}. They are the log's last fifth: if it is sorted by label, "
            "shuffle it"
        )


class WideOnly(torch.nn.Module):
    """One logistic regression for each L1 strength, trained side by side."""

    def __init__(self, rows: int, strengths: Sequence[float], device: str) -> None:
        super().__init__()
        tables = {
            f"l1_{i}": tsg.nn.EmbeddingBag(
                rows, 1, mode="sum", include_last_offset=True, fused=True, device="meta"
            )
            for i in range(len(strengths))
        }
        self.stack = tsg.nn.EmbeddingStack(tables, groups={name: name for name in tables})
        for matrix in self.stack.to_empty(device=device).weights:
            torch.nn.init.zeros_(matrix)

    def forward(self, ids: Tensor, bags: Sequence[Bags] = ()) -> Tensor:
        names = self.stack.features
        logits = self.stack(dict.fromkeys(names, ids))
        for each in bags:
            logits = logits + self.stack(
                *(x if x is None else dict.fromkeys(names, x) for x in each)
            )
        return logits


def sweep_l1(
    rows: int,
    strengths: Sequence[float],
    train: Iterable[Examples],
    test: Iterable[Examples],
    device: str,
) -> list[tuple[float, int, float]]:
    """For each strength: itself, the number of non-zero weights, and the test AUC."""
    model = WideOnly(rows, strengths, device)
    weights = list(model.parameters())
    groups = [{"params": [w], "l1": l1} for w, l1 in zip(weights, strengths, strict=True)]
    optimizer = tsg.optim.FTRL(groups, lr=0.1, l2=1.0)
    for examples in train:
        ids, labels, bags = examples.part(slice(None), device)
        train_step(model, [optimizer], ids, labels[:, None].expand(-1, len(groups)), bags=bags)
    scores = [Scores() for _ in strengths]
    with torch.no_grad():
        for examples in test:
            ids, labels, bags = examples.part(slice(None), device)
            for each, logits in zip(scores, model(ids, bags).t(), strict=True):
                each.add(logits, labels)
    return [
        (l1, int(weight.count_nonzero()), each.auc)
        for l1, weight, each in zip(strengths, weights, scores, strict=True)
    ]


def draw(
    path: Path,
    title: str,
    curve: Sequence[Sequence[float]],
    sweep: Sequence[tuple[float, int, float]],
) -> None:
    figure = Figure(figsize=(11 if sweep else 6, 4), layout="constrained")
    figure.suptitle(title)
    learning, *others = figure.subplots(1, 2 if sweep else 1, squeeze=False)[0]
    learning.plot([seen for seen, _ in curve], [loss for _, loss in curve])
    learning.set(
        title="Learning curve", xlabel="examples", ylabel="log loss, before training on them"
    )
    for size in others:
        size.plot([count for _, count, _ in sweep], [auc for _, _, auc in sweep], marker="o")
        for l1, count, auc in sweep:
            size.annotate(f"l1 = {l1:g}", (count, auc), (4, -12), textcoords="offset points")
        size.set_xscale("symlog")
        size.margins(0.12)
        size.set(
            title="Size against AUC, wide part alone", xlabel="non-zero weights", ylabel="test AUC"
        )
    figure.savefig(path, dpi=120)
