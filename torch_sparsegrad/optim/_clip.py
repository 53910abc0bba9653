"""Gradient clipping for dense, sparse and deferred gradients."""

import math
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from .._base.memory import sum_dtype
from .._base.shards import local_shards
from .._gradient.deferred import DeferredGradient
from .._gradient.terms import sum_to_coo, term_of
from .._tables.table import Table, tables_by_weight


def _norm(values: Tensor, norm_type: float) -> Tensor:
    dtype = sum_dtype(values.dtype)
    if values.numel() == 0:
        return values.new_zeros((), dtype=dtype)
    return torch.linalg.vector_norm(values, norm_type, dtype=dtype)


def _distinct_values(parameter: Tensor) -> Tensor:
    """Returns the gradient's values, after summing repeated rows as a norm or a clamp requires.

    A sparse `.grad` is replaced with its coalesced form.
    """
    gradient = parameter.grad
    assert gradient is not None
    if isinstance(gradient, DeferredGradient):
        return gradient.merge().grad
    if gradient.layout != torch.strided:
        parameter.grad = gradient = sum_to_coo([term_of(gradient)], gradient.shape, gradient.dtype)
    return term_of(gradient).grad


def _writable(parameters: list[Tensor]) -> list[Tensor]:
    """Returns the tensor to modify in place for each gradient, once its rows are distinct."""
    gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    return [term_of(gradient).grad if gradient.is_sparse else gradient for gradient in gradients]


def _of_each_rank(tables: list[Table], norm_of: Callable[[list[Tensor]], Tensor]) -> list[Tensor]:
    """Returns, for each rank, the gradient norm of its shards of tables that share one group."""
    peers, weights = tables[0]._peers(), [table._parameter() for table in tables]
    doing = f"clip_grad_norm_ over sharded tables of {[t._whole_rows() for t in tables]} rows"
    peers.carrier(weights[0].device)
    own = peers.together(doing, lambda: norm_of(weights))
    each = peers.gather_rows(own.double()[None], [1] * peers.size)
    dtype = max((sum_dtype(weight.dtype) for weight in weights), key=lambda each: each.itemsize)
    return list(torch.cat(each).to(dtype))


@torch.no_grad()
@local_shards()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
) -> Tensor:
    """Scales the gradients so that their joint norm is at most ``max_norm``. Returns the old norm.

    It takes dense, sparse and deferred gradients. ``norm_type`` is the order of the norm, and is
    positive or ``inf``. With ``error_if_nonfinite``, a NaN or infinite norm raises. With sharded
    tables among the parameters it is a collective, and every rank gets the norm of the whole model.
    """
    parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    device = parameters[0].device if parameters else None

    def norm_of(some: list[Tensor]) -> Tensor:
        if not max_norm >= 0:
            raise ValueError(f"max_norm is {max_norm}, but must be at least 0")
        if not norm_type > 0:
            raise ValueError(f"norm_type is {norm_type}, but must be positive")
        parts = [
            _norm(_distinct_values(p), norm_type).to(device) for p in some if p.grad is not None
        ]
        return _norm(torch.stack([torch.zeros((), device=device), *parts]), norm_type)

    known, whole = tables_by_weight(sharded_only=True), []
    # The sharded tables by process group. Those without a gradient are listed too, so that all
    # ranks make the same collective calls.
    shards: dict[str, list[Table]] = {}
    for parameter in parameters:
        peers = known[parameter]._peers() if parameter in known else None
        if peers is not None and peers.size > 1:
            shards.setdefault(peers.name, []).append(known[parameter])
        else:
            whole.append(parameter)
    norms = [norm for tables in shards.values() for norm in _of_each_rank(tables, norm_of)]
    total = _norm(torch.stack([norm_of(whole), *norms]), norm_type)
    if error_if_nonfinite and not math.isfinite(total):
        raise RuntimeError(
            f"the gradients' norm is {float(total)}, so they cannot be clipped; skip this step, or "
            "pass error_if_nonfinite=False to scale them anyway"
        )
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
    for parameter in parameters:  # checks every gradient before any is clamped
        if parameter.grad is not None:
            _distinct_values(parameter)
    for values in _writable(parameters):
        if clip_value <= torch.finfo(values.dtype).max:  # torch refuses a larger limit
            values.clamp_(-float(clip_value), float(clip_value))
