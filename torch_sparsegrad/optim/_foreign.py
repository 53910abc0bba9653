"""A global hook that stops other libraries' optimizers before a step that they would get wrong."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from .._base.reserved import follow_keys
from .._base.shards import ShardParameter
from .._gradient.deferred import DeferredGradient
from .._tables.table import require_in_use, stacked_away
from ._base import RowOptimizer, guard_state_dict

_TAKE_DEFERRED = ("SGD", "ASGD", "LBFGS")  # they only add the gradient, or read it
_MIX_ROWS = ("Adafactor", "LBFGS", "Muon")  # a row's update depends on the other rows
_USE_OURS = "Use tsg.optim.SparseAdam, Adagrad, RowwiseAdagrad, SGD or FTRL"


@functools.cache
def _torchs_base(kind: type) -> str | None:
    """Returns the name of the torch.optim class that `kind` is or derives from, or None."""
    bases = (base for base in kind.__mro__ if base is not Optimizer)
    return next((b.__name__ for b in bases if getattr(torch.optim, b.__name__, None) is b), None)


def _refuse_deferred(optimizer: Optimizer, base: str) -> None:
    """Raises if one of torch's optimizers has a deferred gradient that it cannot apply.

    Without this check, AdamW would decay the weights before it failed, and SparseAdam's error would
    recommend Adam.
    """
    for group in optimizer.param_groups:
        is_able = base in _TAKE_DEFERRED and not group.get("fused")
        if not is_able and any(type(p.grad) is DeferredGradient for p in group["params"]):
            raise RuntimeError(
                f"torch.optim.{base} cannot train a table with fused=True, nor can its subclasses. "
                f"{_USE_OURS}, or fused=False"
            )


def _before_step(optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> Any:
    if torch.compiler.is_compiling() or isinstance(optimizer, RowOptimizer):
        return None
    base = _torchs_base(type(optimizer))  # type: ignore[arg-type]
    if stacked_away:
        require_in_use(optimizer.param_groups)
    follow_keys(optimizer)
    if any(type(p) is ShardParameter for group in optimizer.param_groups for p in group["params"]):
        if base in _MIX_ROWS:
            raise RuntimeError(
                f"torch.optim.{base} needs all rows of a table, but has one rank's shard. "
                f"{_USE_OURS}"
            )
        guard_state_dict(optimizer)
    if base is None:
        return None
    closure: Callable[[], Any] | None = args[1] if args[1:] else kwargs.get("closure")
    if not callable(closure):
        return _refuse_deferred(optimizer, base)

    def checked_closure() -> Any:
        """Checks the gradients after the closure, which is what creates them under Lightning."""
        loss = closure()
        _refuse_deferred(optimizer, base)
        return loss

    if args[1:]:
        return (args[0], checked_closure, *args[2:]), kwargs
    return args, kwargs | {"closure": checked_closure}


register_optimizer_step_pre_hook(_before_step)
