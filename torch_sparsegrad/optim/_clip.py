"""Clipping, for every kind of gradient."""

import math
from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor

from .._base.memory import sum_dtype
from .._gradient.deferred import DeferredGradient
from .._gradient.terms import sum_to_coo, term_of
from .._table import tables_by_weight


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


def _writable(parameters: list[Tensor]) -> list[Tensor]:
    """What takes an in-place op for each gradient, once its rows are distinct."""
    gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    return [term_of(gradient).grad if gradient.is_sparse else gradient for gradient in gradients]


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
    device = parameters[0].device
    shared_out = ((weight, table._peers) for weight, table in tables_by_weight().items())
    groups = {weight: peers.group for weight, peers in shared_out if peers and peers.size > 1}
    parts = [torch.zeros((), device=device)]
    norms: dict[dist.ProcessGroup | None, list[Tensor]] = {}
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
    for values in _writable(parameters):
        values.mul_(scale.to(values.device))
    return total


@torch.no_grad()
def clip_grad_value_(parameters: Tensor | Iterable[Tensor], clip_value: float) -> None:
    """Clamps each element of the gradients to ``[-clip_value, clip_value]``.

    It takes dense, sparse and deferred gradients. A row's gradients are summed first.
    """
    if not clip_value >= 0:
        raise ValueError(f"clip_value is {clip_value}, but must be at least 0")
    parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    for parameter in parameters:  # all of them first, as one may be refused
        if parameter.grad is not None:
            _distinct_values(parameter)
    for values in _writable(parameters):
        if clip_value <= torch.finfo(values.dtype).max:  # torch refuses a larger limit
            values.clamp_(-float(clip_value), float(clip_value))
