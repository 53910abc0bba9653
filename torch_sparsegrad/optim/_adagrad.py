"""Adagrad."""

from torch.optim.optimizer import ParamsT

from ._base import RowOptimizer
from ._rule import Rule


class Adagrad(RowOptimizer):
    """``torch.optim.Adagrad``, with its arguments, defaults and state, in the fused kernel.

    ``weight_decay`` also works with sparse gradients, and then decays only the rows that have a
    gradient. A 16-bit parameter has float32 state, and is rounded stochastically so that small
    updates are not lost. ``seed`` determines that rounding, and is saved in the state. The default
    seed is the same in every process, so replicas stay bitwise equal.
    """

    _rule = Rule("adagrad")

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
        super().__init__(locals())
