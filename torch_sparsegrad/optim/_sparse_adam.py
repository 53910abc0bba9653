"""Adam on the rows that have a gradient."""

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from ._base import Group, RowOptimizer, State
from ._rule import Rule


class SparseAdam(RowOptimizer):
    """``torch.optim.SparseAdam``, with its formula and state, in the fused kernel.

    ``lr``, ``betas`` and ``eps`` are as in torch. It takes dense gradients too. The moments of a
    row without a gradient do not decay, and steps are counted for each parameter, not for each row.
    ``weight_decay`` first multiplies the rows that have a gradient by ``1 - lr * weight_decay``. A
    16-bit parameter is rounded stochastically, with ``seed`` as in `Adagrad`.
    """

    _rule = Rule("adam")
    _lacks = ("amsgrad", "maximize")

    def __init__(
        self,
        params: ParamsT,
        lr: float = 0.001,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        seed: int | None = None,
    ) -> None:
        super().__init__(locals())

    def _settings(self, group: Group) -> list[float]:
        try:
            first, second = group["betas"]
        except (TypeError, ValueError):
            raise ValueError(f"betas is {group['betas']!r}, but must be two numbers") from None
        betas = {"betas[0]": first, "betas[1]": second}
        named = zip(self._rule.settings, super()._settings(group), strict=True)
        return [betas.get(name, value) for name, value in named]

    def _depends_on_count(self, group: Group, parameter: Tensor) -> str:
        return "Adam corrects its moments by it"

    def _unsaved_state(self, parameter: Tensor) -> State:
        """Returns zero state, because torch's class has none until a parameter's first gradient."""
        zeros = torch.zeros(()).expand(parameter.shape)
        return {"step": 0, "exp_avg": zeros, "exp_avg_sq": zeros}
