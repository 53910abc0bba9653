"""Norm clipping for every kind of gradient."""

import math
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .. import _registry
from .._memory import sum_dtype
from .._ops.deferred import DeferredGradient
from .._ops.terms import sum_to_coo, term_of


def _norm(values: Tensor, norm_type: float) -> Tensor:
    dtype = sum_dtype(values.dtype)
    if values.numel() == 0:
        return values.new_zeros((), dtype=dtype)
    return torch.linalg.vector_norm(values, norm_type, dtype=dtype)


def _distinct_values(parameter: Tensor) -> Tensor:
    """A row's gradients are summed before they are squared."""
    gradient = parameter.grad
    assert gradient is not None
    if isinstance(gradient, DeferredGradient):
        return gradient.merge().grad
    if gradient.layout != torch.strided:
        parameter.grad = gradient = sum_to_coo([term_of(gradient)], gradient.shape, gradient.dtype)
    return term_of(gradient).grad


@torch.no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
) -> Tensor:
    """Scales the gradients so that their joint norm is at most ``max_norm``. Returns the old norm.

    It takes dense, sparse and deferred gradients. With sharded tables among the parameters it is
    a collective, and every rank gets the norm of the whole model.
    """
    if not max_norm >= 0:
        raise ValueError(f"max_norm is {max_norm}, but must be at least 0")
    if not norm_type > 0:
        raise ValueError(f"norm_type is {norm_type}, but must be positive")
    parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    if not parameters:
        return torch.zeros(())
    device, groups = parameters[0].device, _registry.shard_groups()
    parts = [torch.zeros((), device=device)]
    norms: dict[Any, list[Tensor]] = {}
    for parameter in parameters:
        # A shard counts even with no gradient, so that all ranks make the same calls.
        values = parameter.new_empty(0) if parameter.grad is None else _distinct_values(parameter)
        joins = norms.setdefault(groups[parameter], []) if parameter in groups else parts
        joins.append(_norm(values, norm_type).to(device))
    for group, local in norms.items():
        of_ranks = [_norm(torch.stack(local), norm_type) for _ in range(dist.get_world_size(group))]
        dist.all_gather(of_ranks, of_ranks[0].clone(), group)
        parts += of_ranks
    total = _norm(torch.stack(parts), norm_type)
    if error_if_nonfinite and not math.isfinite(total):
        raise RuntimeError(f"the gradients' norm is {float(total)}, so they cannot be clipped")
    scale = (max_norm / (total + 1e-6)).clamp(max=1.0)
    for parameter in parameters:
        if (gradient := parameter.grad) is not None:
            target = term_of(gradient).grad if gradient.is_sparse else gradient
            target.mul_(scale.to(gradient.device))
    return total
