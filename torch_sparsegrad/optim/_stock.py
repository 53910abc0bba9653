"""Stops torch's optimizers before they step on a deferred gradient.

Left alone, AdamW would decay the weights before it failed, and SparseAdam would advise Adam.
"""

import torch
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from .._gradient.deferred import DeferredGradient

_ABLE = ("SGD", "ASGD", "LBFGS")  # they only add the gradient, or read it


def _refuse_deferred_gradients(optimizer: Optimizer, args: object, kwargs: object) -> None:
    if torch.compiler.is_compiling():
        return
    kind = type(optimizer)
    if kind.__name__ in _ABLE or getattr(torch.optim, kind.__name__, None) is not kind:
        return
    for group in optimizer.param_groups:
        if any(type(parameter.grad) is DeferredGradient for parameter in group["params"]):
            raise RuntimeError(
                f"torch.optim.{kind.__name__} cannot train a table with fused=True. Use "
                "tsg.optim.SparseAdam, Adagrad, RowwiseAdagrad, SGD or FTRL, or fused=False"
            )


register_optimizer_step_pre_hook(_refuse_deferred_gradients)
