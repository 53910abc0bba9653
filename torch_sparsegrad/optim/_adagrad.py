"""Adagrad."""

from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from .._library import ops
from .._torch_internals import direct_call
from ._base import Group, RowOptimizer

_SEEDS = 1 << 48  # the op takes its settings as doubles


class Adagrad(RowOptimizer):
    """``torch.optim.Adagrad``, with its arguments, defaults and state, in the fused kernel.

    ``weight_decay`` also works with sparse gradients, on the rows that they name. A 16-bit
    parameter has float32 state and is rounded stochastically, or small updates would be lost. The
    rounding follows from ``seed``, by default ``torch.initial_seed()``, and is saved in the state.
    """

    _op = staticmethod(direct_call(ops._adagrad_.default))
    _slots = ("sum",)

    def __init__(
        self,
        params: ParamsT,
        lr: float = 0.01,
        lr_decay: float = 0.0,
        weight_decay: float = 0.0,
        initial_accumulator_value: float = 0.0,
        eps: float = 1e-10,
        *,
        maximize: bool = False,
        seed: int | None = None,
    ) -> None:
        defaults = {
            "lr": lr,
            "lr_decay": lr_decay,
            "weight_decay": weight_decay,
            "initial_accumulator_value": initial_accumulator_value,
            "eps": eps,
            "maximize": maximize,
            "seed": torch.initial_seed() if seed is None else seed,
        }
        super().__init__(params, defaults)

    def _new_counters(self, group: Group, position: int) -> dict[str, int]:
        if not isinstance(group["seed"], int):
            raise TypeError(f"seed is {group['seed']!r}, but must be an int")
        return {"step": 0, "seed": (group["seed"] * 1_000_003 + position) % _SEEDS}

    def _group_settings(self, group: Group) -> list[float]:
        maximize = 1.0 if group["maximize"] else 0.0
        return [
            float(group["lr"]),
            group["lr_decay"],
            group["weight_decay"],
            group["eps"],
            maximize,
        ]

    def _counters(self, state: dict[str, Any]) -> list[float]:
        return [state["step"] + 1.0, float(state["seed"])]

    def _after_update(self) -> None:
        for _, parameter in self._updated():
            self.state[parameter]["step"] += 1
