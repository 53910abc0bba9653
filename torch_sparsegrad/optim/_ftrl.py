"""FTRL-proximal, and warnings for its three traps."""

import functools
import math
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from .._base import deferral
from .._base.reserved import in_use
from .._gradient.terms import Term
from .._table import tables_by_weight
from ._base import Group, RowOptimizer
from ._rule import Rule

_TRAPS = {
    "wipe": (
        "FTRL rebuilds each weight from its 'linear' state, which is all zero, so this step wipes "
        "the non-zero weights that it updates. Pass warm_start=True to keep them, or "
        "warm_start=False for TensorFlow's behaviour without this warning."
    ),
    "lr": (
        "FTRL's lr changed between steps, which rescales every weight that is updated next. Pass "
        "multiply_linear_by_lr=True to use a schedule."
    ),
    "dense": (
        "FTRL got a dense gradient for an embedding table, so it updates every row, and wipes the "
        "unused ones. Keep sparse=True, and use FTRL's l2 in place of a term in the loss."
    ),
}


def _has_non_zero(tensor: Tensor) -> Tensor:
    """This reduction, unlike `any` and `count_nonzero`, makes no copy on either device."""
    return torch.linalg.vector_norm(in_use(tensor).detach(), math.inf) != 0


class FTRL(RowOptimizer):
    """FTRL-proximal with TensorFlow's numbers. L1 leaves weights at exactly zero.

    The gradients of one row are summed, and the row is updated once. Rows that a sparse or
    deferred gradient does not name keep their bits. ``state[p]["accumulator"]`` and
    ``state[p]["linear"]`` exist from the start, may be written, and are float32 for a 16-bit ``p``.

    Args:
        lr: The learning rate. To change it during training, set ``multiply_linear_by_lr``.
        lr_power: At most 0. With 0 the rate is fixed; with -0.5 it falls as Adagrad's does.
        initial_accumulator_value: Where each sum of squared gradients starts.
        l1: The L1 strength, against the *sum* of all gradients so far.
        l2: The L2 strength. As in TensorFlow, ``2 * l2`` enters the denominator.
        l2_shrinkage: An L2 penalty on the rows that a step updates.
        beta: Added to the accumulator's power in the denominator.
        multiply_linear_by_lr: Keeps ``lr * linear`` as the state, which makes schedules safe.
        clip_weight_min: The lowest value of an updated weight.
        clip_weight_max: The highest.
        warm_start: ``True`` first sets ``linear``, wherever it is 0, to the value that reproduces
            the weight. ``False`` is TensorFlow's behaviour: the first update wipes the weight.
            ``None`` is too, with a warning if there is something to wipe.
        l21: The strength of a penalty on each row's norm, which leaves whole rows at exactly zero.
    """

    _rule = Rule("ftrl")

    def __init__(
        self,
        params: ParamsT,
        lr: float = 0.001,
        *,
        lr_power: float = -0.5,
        initial_accumulator_value: float = 0.1,
        l1: float = 0.0,
        l2: float = 0.0,
        l2_shrinkage: float = 0.0,
        beta: float = 0.0,
        multiply_linear_by_lr: bool = False,
        clip_weight_min: float | None = None,
        clip_weight_max: float | None = None,
        warm_start: bool | None = None,
        l21: float = 0.0,
    ) -> None:
        self._forget_steps()
        super().__init__(locals())

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for settings in (self.defaults, *self.param_groups):
            settings.setdefault("l21", 0.0)  # which a pickle of format 1 lacks
        self._forget_steps()

    def _forget_steps(self) -> None:
        self._warned: set[str] = getattr(self, "_warned", set())
        # Both are by id(parameter).
        self._last_lr: dict[int, float] = {}
        self._is_table: dict[int, bool] = {}
        self._has_new_lr = False
        self._may_be_wiped: list[Tensor] = []

    def _before_update(self, group: Group, parameter: Tensor, terms: Sequence[Term]) -> None:
        key, is_dense = id(parameter), terms[0].bags is None
        last_lr = self._last_lr.get(key)
        if last_lr is None:
            self._has_new_lr = True
            if key not in self._is_table:  # all at once, as each search covers every table
                known = tables_by_weight()
                self._is_table = {id(p): p in known for p in self.state} | self._is_table
            self._is_table[key] |= not is_dense
            unsure = group["warm_start"] is None and "wipe" not in self._warned
            if unsure and not parameter.is_meta and in_use(parameter).numel():
                self._may_be_wiped.append(parameter)
        elif last_lr != group["lr"]:
            self._has_new_lr = True
            if group["lr"] > 0 and not group["multiply_linear_by_lr"]:
                self._warn("lr")
        if is_dense and self._is_table[key]:
            self._warn("dense")

    def _before_step(self) -> None:
        if not self._may_be_wiped:
            return
        parameters, self._may_be_wiped = self._may_be_wiped, []
        if deferral.is_capturing():  # each replay would scan the tables
            return
        wiped: dict[torch.device, Tensor] = {}
        for parameter in parameters:
            found = _has_non_zero(parameter) & ~_has_non_zero(self.state[parameter]["linear"])
            wiped[parameter.device] = found | wiped.get(parameter.device, False)
        for device, found in wiped.items():
            if deferral.is_deferring(device):
                deferral.postponed.append(functools.partial(self._warn_if_wiped, found))
            elif found:
                self._warn("wipe")

    def _warn_if_wiped(self, found: Tensor) -> None:
        if found:
            self._warn("wipe")

    def _after_update(self, parameters: list[Tensor]) -> None:
        if self._has_new_lr:
            for group in self.param_groups:
                updated = [id(p) for p in group["params"] if p.grad is not None]
                self._last_lr.update(dict.fromkeys(updated, float(group["lr"])))
            self._has_new_lr = False

    def _warn(self, trap: str) -> None:
        if trap not in self._warned:
            self._warned.add(trap)
            warnings.warn(_TRAPS[trap], stacklevel=5)
