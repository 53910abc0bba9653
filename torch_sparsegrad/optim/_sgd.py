"""Plain gradient descent."""

from torch.optim.optimizer import ParamsT

from ._base import RowOptimizer
from ._rule import Rule


class SGD(RowOptimizer):
    """``torch.optim.SGD`` without momentum, in the fused kernel: ``w -= lr * gradient``.

    A 16-bit parameter is rounded stochastically, with ``seed`` as in `Adagrad`.
    """

    _rule = Rule("sgd")
    _lacks = ("momentum", "weight_decay", "maximize")

    def __init__(self, params: ParamsT, lr: float = 0.001, *, seed: int | None = None) -> None:
        super().__init__(locals())
