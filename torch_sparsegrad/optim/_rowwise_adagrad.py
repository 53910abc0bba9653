"""Adagrad with one number of state for each row."""

from torch.optim.optimizer import ParamsT

from ._base import RowOptimizer
from ._rule import Rule


class RowwiseAdagrad(RowOptimizer):
    """FBGEMM's row-wise Adagrad. A row is an index of dimension 0.

    ``state[p]["sum"]`` has one number for each row. It starts at ``initial_accumulator_value``, and
    a step adds the mean of the row's squared gradient. The row then moves by
    ``-lr * gradient / (sqrt(sum) + eps)``. A 16-bit parameter is rounded stochastically, with
    ``seed`` as in `Adagrad`.
    """

    _rule = Rule("rowwise_adagrad")
    _lacks = ("lr_decay", "weight_decay", "maximize")

    def __init__(
        self,
        params: ParamsT,
        lr: float = 0.01,
        *,
        eps: float = 1e-8,
        initial_accumulator_value: float = 0.0,
        seed: int | None = None,
    ) -> None:
        super().__init__(locals())
