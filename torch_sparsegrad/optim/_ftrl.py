"""FTRL-proximal. csrc/rules/ftrl_weights.h keeps it from losing weights that other code wrote."""

import math
from collections.abc import Callable, Collection
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from .._base.formats import migrations
from .._base.reserved import in_use, reservation_of, zeros_on_demand
from .._base.shards import ShardParameter
from .._base.torch_internals import version_of
from ._base import Batch, Group, RowOptimizer
from ._ftrl_history import EXTREMES, History, conversion_factor, history_after_step
from ._rule import Rule

# The options for which None means "raise where the choice would matter".
_UNDECIDED = ("warm_start", "multiply_linear_by_lr")
_SAVED_MODE = "saved_multiply_linear_by_lr"  # a group's key during a load that has no history
_FEWEST_ROWS_TO_MARK = 1 << 18  # a smaller table's state is mostly in the CPU's cache


def _has_non_zero(state: Tensor) -> bool:
    """Returns whether any row in use has a non-zero value.

    The infinity norm, unlike `any` and `count_nonzero`, makes no copy on either device.
    """
    parts = [rows for rows in in_use(state) if rows.numel() and not rows.is_meta]
    return any(bool(torch.linalg.vector_norm(rows, math.inf)) for rows in parts)


def _is_worth_marking(rows: Tensor) -> bool:
    """Returns whether a parameter is large enough to gain from `_TrainedRows`, and is on a CPU.

    A hash table never gains: most of its lookups reset some state, which discards all marks.
    """
    return rows.shape[:1] >= (_FEWEST_ROWS_TO_MARK,) and rows.is_cpu and not reservation_of(rows)


class _TrainedRows(NamedTuple):
    """A bitmap of the rows that are known to have state, which the check before a step can skip.

    That check refuses rows that have weights and no state. A stale mark loses nothing: the step
    then keeps the row's weights, where it would have raised.
    """

    linear: Tensor
    version: int  # the version counter of `linear`, which the kernel's own writes do not bump
    marks: Tensor | None

    @classmethod
    def none_yet(cls, linear: Tensor) -> "_TrainedRows":
        words = [-(-len(linear) // 64)] if _is_worth_marking(linear) else None
        marks = zeros_on_demand(words, torch.int64, "cpu") if words else None
        return cls(linear, version_of(linear), marks)


class FTRL(RowOptimizer):
    """FTRL-proximal with TensorFlow's numbers. L1 leaves weights at exactly zero.

    The gradients of one row are summed, and the row is updated once. Rows that are absent from a
    sparse or deferred gradient do not change. ``state[p]["accumulator"]`` and
    ``state[p]["linear"]`` exist from the start, may be written, and are float32 for a 16-bit ``p``.

    Args:
        lr: The learning rate. To change it during training, set ``multiply_linear_by_lr``.
        lr_power: At most 0. With 0 the rate is fixed; with -0.5 it falls as Adagrad's does.
        initial_accumulator_value: The initial value of each sum of squared gradients.
        l1: The L1 strength, which is compared with the *sum* of all gradients so far.
        l2: The L2 strength. As in TensorFlow, ``2 * l2`` enters the denominator.
        l2_shrinkage: An L2 penalty on the rows that a step updates.
        beta: Added to the accumulator's power in the denominator.
        multiply_linear_by_lr: ``True`` keeps ``lr * linear`` as the state, which makes schedules
            safe. With ``False`` a new ``lr`` rescales the weights, as in TensorFlow. ``None``
            computes as ``False`` does, but refuses a new ``lr``.
        clip_weight_min: The lowest value of an updated weight.
        clip_weight_max: The highest value of an updated weight.
        warm_start: ``True`` starts each update from the current weight, by adjusting ``linear``
            wherever the state implies another weight. ``False`` rebuilds the weight from the state,
            as TensorFlow does, and so wipes any weight that FTRL did not write. ``None`` acts as
            ``True``, but refuses a step on a row that has weights and no state yet.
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
        multiply_linear_by_lr: bool | None = None,
        clip_weight_min: float | None = None,
        clip_weight_max: float | None = None,
        warm_start: bool | None = None,
        l21: float = 0.0,
    ) -> None:
        super().__init__(locals())

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restores the optimizer, and adds a history to any trained group that lacks one."""
        super().__setstate__(state)
        if "param_groups" in state and "defaults" not in state:
            return  # torch's own call in load_state_dict, which comes before the state is back
        for group in self.param_groups:
            multiplied = group.pop(_SAVED_MODE, group["multiply_linear_by_lr"])
            if not group.get("history"):
                group.pop("history", None)
                linears = (self.state[p]["linear"] for p in group["params"] if p in self.state)
                if any(map(_has_non_zero, linears)):
                    as_saved = group | {"multiply_linear_by_lr": multiplied}
                    group["history"] = history_after_step(as_saved)

    def add_param_group(self, param_group: Group) -> None:
        if isinstance(param_group, dict):  # torch refuses anything else
            param_group.pop("history", None)
        super().add_param_group(param_group)

    def _check_group(self, group: Group) -> None:
        for name in _UNDECIDED:
            if group[name] not in (None, True, False):
                raise TypeError(f"{name} is {group[name]!r}, but must be True, False or None")
        super()._check_group(group)

    def _merged_group(self, own: Group, saved: Group) -> Group:
        """Merges as usual, but a saved None does not override this run's `_UNDECIDED` options."""
        merged = own | saved
        if saved and "history" not in saved:
            merged = migrations["FTRL's settings"](merged)
            merged |= {"history": None, _SAVED_MODE: merged["multiply_linear_by_lr"]}
        return merged | {name: own[name] for name in _UNDECIDED if merged[name] is None}

    def _start(self) -> None:
        super()._start()
        self._trained_rows: dict[int, _TrainedRows] = {}  # by id(parameter)

    def _settings(self, group: Group) -> list[float]:
        start = group["warm_start"]
        return super()._settings(group | {"warm_start": start is None or start})

    def _step_settings(self, group: Group) -> list[float]:
        try:
            history = history_after_step(group)
        except TypeError:
            self._check_group(group)  # raises an error that names the setting that is no number
            raise
        own = dict(zip(EXTREMES, history["extremes"], strict=False))
        own["refuse_wiping"] = group["warm_start"] is None
        guarded = group["params"] if own["refuse_wiping"] else ()
        self._needs_preparing |= history is not group.get("history") or any(
            type(each) is ShardParameter or _is_worth_marking(each) for each in guarded
        )
        named = zip(self._rule.settings, self._settings(group), strict=True)
        return [own.get(name, value) for name, value in named]

    def _prepare(self, batches: Collection[Batch]) -> Callable[[], None]:
        stepping = [g for g in self.param_groups if any(p.grad is not None for p in g["params"])]
        changed = [
            (g, new) for g in stepping if (new := history_after_step(g)) is not g.get("history")
        ]
        converts = any(conversion_factor(g.get("history"), new) is not None for g, new in changed)
        self._add_marks(batches)
        for peers in (sharing := self._ranks_that_may_refuse()):
            peers.together("a step of FTRL", partial(self._check, batches))
        if not sharing and (converts or len(batches) > 1):
            self._check(batches)
        return partial(self._apply_and_record, batches, changed)

    def _add_marks(self, batches: Collection[Batch]) -> None:
        for batch in batches:
            for parameter, linear in zip(batch.params, batch.slots[1::2], strict=True):
                known = self._trained_rows.get(id(parameter))
                if not known or known.linear is not linear or known.version != version_of(linear):
                    known = self._trained_rows[id(parameter)] = _TrainedRows.none_yet(linear)
                batch.trained_rows.append(known.marks)

    def _ranks_that_may_refuse(self) -> list[Any]:
        """Returns the process groups whose ranks must all pass the warm-start check before a step.

        Only a row's owner can see that the row has weights and no state, but then no rank may step.
        """
        found = {}
        for group in self.param_groups:
            for parameter in group["params"] if group["warm_start"] is None else ():
                if type(parameter) is ShardParameter and parameter.grad is not None:
                    found[parameter._peers.name] = parameter._peers
        return [found[name] for name in sorted(found)]

    def _apply_and_record(
        self, batches: Collection[Batch], changed: list[tuple[Group, History]]
    ) -> None:
        for group, history in changed:
            if (factor := conversion_factor(group.get("history"), history)) is not None:
                for parameter in group["params"]:
                    for rows in in_use(self.state[parameter]["linear"]):
                        rows.mul_(factor)
                group["history"] = history
        self._apply(batches)
        for group, history in changed:
            group["history"] = history
        if changed:  # the next step decides anew whether it needs `_prepare`
            self._needs_preparing = False
            self._known_settings.clear()
