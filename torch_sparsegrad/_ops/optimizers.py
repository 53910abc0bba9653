"""The optimizers' in-place ops."""

import math
from typing import Any

from .registration import fake, outside_autograd


@fake("_ftrl_", "_adagrad_")
def _(*args: Any) -> None:
    return None


outside_autograd("_ftrl_", "_adagrad_")


def ftrl_settings(
    lr: float,
    lr_power: float,
    l1: float,
    l2: float,
    l2_shrinkage: float,
    beta: float,
    clip_min: float | None,
    clip_max: float | None,
    multiply_linear_by_lr: bool,
    warm_start: bool | None,
) -> list[float]:
    """The numbers that `_ftrl_` takes for one parameter."""
    return [
        float(lr),
        lr_power,
        l1,
        l2,
        l2_shrinkage,
        beta,
        -math.inf if clip_min is None else clip_min,
        math.inf if clip_max is None else clip_max,
        1.0 if multiply_linear_by_lr else 0.0,
        1.0 if warm_start else 0.0,
    ]
