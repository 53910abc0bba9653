"""How well a model predicts clicks."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._ranks.peers import Group, Peers
from .features import fingerprint

__all__ = ["ClickMetrics"]

_BIN_BITS = 18
_WIDEST_LOGIT = math.asinh(1e4)
_MOST_ENTRIES = 1 << 21  # the most entries that a merged `_Groups` may have
_MOST_DROPPED_BITS = 6


def _bins_of(logits: Tensor) -> Tensor:
    """Returns each logit's bin. A bin is 0.00008 wide near 0, and widens with the logit's size."""
    places = (logits.asinh() / _WIDEST_LOGIT + 1) * 2 ** (_BIN_BITS - 1)
    return places.clamp(0, 2**_BIN_BITS - 1).long()


class _Groups(NamedTuple):
    """The total weights of the negative and the positive examples in each bin of each group.

    When there are too many entries, `merged` first makes the bins coarser, and then keeps only the
    groups whose hash ends in enough zeros. That is a random sample, the same on every rank.
    `halvings` counts the steps of both kinds.
    """

    keys: Tensor  # [entries, 2]: the group's hash, and the bin
    weights: Tensor  # [entries, 2]
    halvings: int = 0

    def merged(self) -> "_Groups":
        """Returns the entries sorted, with equal keys summed, and thinned if there are too many."""
        coarser = min(self.halvings, _MOST_DROPPED_BITS)
        kept = self.keys[:, 0] % 2 ** (self.halvings - coarser) == 0
        groups, bins = self.keys[kept].unbind(1)
        hashes, numbers = groups.unique(return_inverse=True)
        codes, entries = (numbers << _BIN_BITS | bins >> coarser << coarser).unique(
            return_inverse=True
        )
        weights = self.weights.new_zeros(len(codes), 2).index_add_(0, entries, self.weights[kept])
        keys = torch.stack([hashes[codes >> _BIN_BITS], codes % 2**_BIN_BITS], 1)
        merged = _Groups(keys, weights, self.halvings)
        is_small = len(keys) <= _MOST_ENTRIES
        return merged if is_small else merged._replace(halvings=self.halvings + 1).merged()

    def mean_auc(self) -> float:
        """Returns the mean AUC of the groups that have both labels, each counted by its weight."""
        _, group, sizes = self.keys[:, 0].unique_consecutive(
            return_inverse=True, return_counts=True
        )
        totals = self.weights.new_zeros(len(sizes), 2).index_add_(0, group, self.weights)
        misses, clicks = self.weights.unbind(1)
        lower = misses.cumsum(0) - (totals[:, 0].cumsum(0) - totals[:, 0])[group] - misses / 2
        ordered = torch.zeros_like(totals[:, 0]).index_add_(0, group, clicks * lower)
        counts = totals.prod(1) > 0
        shares = totals.sum(1)[counts]
        return float((ordered[counts] / totals.prod(1)[counts] * shares).sum() / shares.sum())


def _vector(name: str, values: Any, size: int | None = None) -> Tensor:
    if values is None:
        raise TypeError(f"{name} is None, but must have a value for each example")
    given = torch.as_tensor(values).detach()
    if given.numel() != (len(given) if given.dim() else 1) or size not in (None, given.numel()):
        raise ValueError(
            f"{name} has shape {list(given.shape)}, but must have one value for each example"
            + ("" if size is None else f", of which logits has {size}")
        )
    return given.reshape(-1).cpu()


def _require_all(name: str, values: Tensor, are_good: Tensor, demand: str) -> None:
    if not are_good.all():
        at = int(are_good.byte().argmin())
        raise ValueError(f"{name}[{at}] = {values[at].item()}, but must be {demand}")


class ClickMetrics:
    """Accumulates the metrics of a click model's predictions, batch by batch, in bounded memory.

    ``group`` is the process group whose examples `compute` covers, by default the world.

    The AUCs come from 2^18 bins of the logits, so two logits that differ by less than about 0.0001
    may count as tied. Past 2 million pairs of a group of examples and a bin, ``group_auc`` is
    computed from coarser bins, and then from a random sample of the groups.

    >>> metrics = tsg.metrics.ClickMetrics()
    >>> metrics.update(torch.tensor([-1.0, 0.5, 2.0]), torch.tensor([0, 1, 0]))
    >>> metrics.compute()["auc"]
    0.5
    """

    def __init__(self, group: Group = None) -> None:
        self._group = group
        self.reset()

    def reset(self) -> None:
        """Forgets every example."""
        self._bins = torch.zeros(2, 2**_BIN_BITS, dtype=torch.float64, device="cpu")  # by label
        self._sums = torch.zeros(2, dtype=torch.float64, device="cpu")  # losses and predictions
        self._has_groups: bool | None = None
        self._groups = [_Groups(self._bins.new_zeros(0, 2).long(), self._bins.new_zeros(0, 2))]
        self._unmerged = 0

    def update(
        self, logits: Tensor, labels: Tensor, weights: Tensor | None = None, groups: Any = None
    ) -> None:
        """Adds a batch of examples.

        ``logits``, ``labels`` and ``weights`` have shape ``[batch]`` or ``[batch, 1]``. Labels are
        0 and 1, and weights are 1 by default. ``groups`` is a column of integers or strings, such
        as user ids, within which ``group_auc`` is measured. Give it in every call or in none.
        """
        logits = _vector("logits", logits).double()
        labels = _vector("labels", labels, len(logits)).double()
        weights = torch.ones_like(labels) if weights is None else weights
        weights = _vector("weights", weights, len(logits)).double()
        _require_all("logits", logits, ~logits.isnan(), "a number")
        _require_all("labels", labels, (labels == 0) | (labels == 1), "0 or 1")
        _require_all(
            "weights", weights, weights.isfinite() & (weights >= 0), "finite, and at least 0"
        )
        if self._has_groups not in (None, groups is not None):
            raise ValueError("groups must be given in every call of update, or in none")
        bins = _bins_of(logits)
        if groups is not None:
            keys = torch.stack([_vector("groups", fingerprint(groups), len(logits)), bins], 1)
            self._add_groups(_Groups(keys, torch.stack([1 - labels, labels], 1) * weights[:, None]))
        self._has_groups = groups is not None
        self._bins.view(-1).index_add_(0, labels.long() << _BIN_BITS | bins, weights)
        losses = -torch.nn.functional.logsigmoid(logits * (2 * labels - 1))
        self._sums += torch.stack([losses.where(weights > 0, 0), logits.sigmoid()]) @ weights

    def _add_groups(self, groups: _Groups) -> None:
        self._groups.append(groups)
        self._unmerged += len(groups.keys)
        if self._unmerged > _MOST_ENTRIES:
            self._groups, self._unmerged = [self._joined_groups()], 0

    def _joined_groups(self) -> _Groups:
        keys, weights, halvings = zip(*self._groups, strict=True)
        return _Groups(torch.cat(keys), torch.cat(weights), halvings[0]).merged()

    def compute(self) -> dict[str, float]:
        """Returns a dict of the metrics over all examples so far. An undefined metric is NaN.

        ``log_loss`` and ``auc`` count each example by its weight. ``normalized_entropy`` is the log
        loss divided by that of always predicting the click rate. ``calibration`` is the predicted
        clicks divided by the real clicks. If `update` was given ``groups``, ``group_auc`` is the
        mean AUC of the groups that have both labels, each counted by its weight. In a process group
        this method is a collective, and covers the examples of all ranks.
        """
        peers, own = Peers(self._group), self._joined_groups()
        peers.meet("ClickMetrics.compute")
        bins, sums = self._bins, self._sums
        if peers.size > 1:
            bins, sums = peers.add_up(bins.clone()), peers.add_up(sums.clone())
        totals = bins.sum(1)
        entropy = -torch.xlogy(totals, totals / totals.sum()).sum()
        results = {
            "log_loss": float(sums[0] / totals.sum()),
            "auc": float((bins[1] * (bins[0].cumsum(0) - bins[0] / 2)).sum() / totals.prod()),
            "normalized_entropy": float(sums[0] / entropy) if entropy > 0 else math.nan,
            "calibration": float(sums[1] / totals[1]) if totals[1] > 0 else math.nan,
        }
        has_groups, halvings = zip(*peers.gather((self._has_groups, own.halvings)), strict=True)
        if True in has_groups:
            everyones = _Groups(
                peers.concatenate(own.keys), peers.concatenate(own.weights), max(halvings)
            )
            results["group_auc"] = everyones.merged().mean_auc()
        return results
