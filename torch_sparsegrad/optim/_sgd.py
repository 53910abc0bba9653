"""Plain gradient descent."""

from torch.optim.optimizer import ParamsT

from ._base import RowOptimizer
from ._rule import Rule


class SGD(RowOptimizer):
    """``torch.optim.SGD`` without momentum, in the fused kernel.

    A 16-bit parameter is rounded as in `Adagrad`, by ``seed``.
    """

    _rule = Rule("sgd")
    _lacks = ("momentum", "weight_decay", "maximize")

    def __init__(self, params: ParamsT, lr: float = 0.001, *, seed: int | None = None) -> None:
        super().__init__(locals())
