"""The ops that a deferred gradient computes from its own rows, without a dense copy.

They are the ops that autograd, clipping, loss scaling and torch's SGD apply to a gradient.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._base.shards import require_local_norm
from .._base.torch_internals import amp_unscale, current_backward, pytree, without_memory
from .deferred import HANDLERS, DeferredGradient, Ledger, is_overflowed, terms_of
from .dense_reads import DenseView
from .terms import Term, any_dense, sum_to_coo, sum_to_dense

aten = torch.ops.aten
Op = Any
Gradients = Tensor | list[Tensor]  # the foreach ops take a list


def _is_scalar(value: object) -> bool:
    return not isinstance(value, Tensor) or (value.numel() == 1 and value.dim() <= 2)


def _are_alike(first: object, second: object) -> bool:
    tensors = isinstance(first, Tensor) and isinstance(second, Tensor)
    return tensors and first.shape == second.shape and first.device == second.device  # type: ignore[attr-defined]


def _addend(op: Op, gradient: Tensor, other: Tensor, alpha: float) -> Sequence[Term]:
    if not isinstance(other, DeferredGradient):
        other = other.to(gradient.dtype, copy=True)  # the caller may change `other` later
    scale = -alpha if op.overloadpacket in (aten.sub, aten.sub_) else alpha
    terms = terms_of(other)
    return terms if scale == 1 else [term._replace(grad=term.grad * scale) for term in terms]


def _add(op: Op, first: Any, second: Any, alpha: float = 1) -> Tensor:
    if not _are_alike(first, second) or first.dtype != second.dtype:
        return NotImplemented
    addend = _addend(op, first, second, alpha)
    if not (isinstance(first, DeferredGradient) and isinstance(second, DeferredGradient)):
        terms = [*terms_of(first.clone() if isinstance(first, DenseView) else first), *addend]
        if any_dense(terms):
            return sum_to_dense(terms, first.shape).to(first.dtype)
        return sum_to_coo(terms, first.shape, first.dtype)
    # Outside backward, this may be a user's running total of any number of gradients. The in-place
    # form merges terms, which bounds the memory.
    if current_backward() < 0:
        return _add_in_place(op, _clone(op, first), second, alpha)
    overflowed = is_overflowed(first) or is_overflowed(second)
    ledger = Ledger([*first.terms(), *addend], False, overflowed)
    # If `second` is a TracedGradient that must leave the graph as a sparse tensor, so must the sum.
    return (second if getattr(second, "ends_sparse", False) else first).holding(ledger)


def _add_in_place(op: Op, first: Tensor, second: Any, alpha: float = 1) -> Tensor:
    if not isinstance(first, DeferredGradient):  # if `first` is a DenseView, `op` refuses it
        plain = second._plain() if _are_alike(first, second) else second.dense_copy()
        return op(first, plain, alpha=alpha)
    if not _are_alike(first, second):
        return NotImplemented
    first.add_pass(_addend(op, first, second, alpha))
    first.ledger.overflowed |= is_overflowed(second)
    return first


def _add_to_each(op: Op, firsts: list[Tensor], seconds: Any, alpha: float = 1) -> object:
    if not (isinstance(seconds, list) and all(map(_are_alike, firsts, seconds))):
        return NotImplemented
    for first, second in zip(firsts, seconds, strict=True):
        first.add_(second, alpha=alpha)
    return None


def _clone(op: Op, gradient: DeferredGradient, **options: object) -> Tensor:
    return gradient.holding(gradient.copy_of_ledger())


def _convert(op: Op, gradient: DeferredGradient, **options: Any) -> Tensor:
    dtype = options.get("dtype") or gradient.dtype
    device = options.get("device") or gradient.device
    if dtype not in (torch.float32, torch.float64, torch.float16, torch.bfloat16):
        return NotImplemented
    return gradient.of(gradient.copy_of_ledger(), gradient.shape, dtype, device)


def _new_strided(
    op: Op, like: DeferredGradient, shape: list[int], strides: list[int], **options: object
) -> Tensor:
    """Returns an empty deferred gradient with the given strides, during a backward pass.

    Autograd calls this op and then `copy_` to match a gradient to a table with unusual strides.
    """
    if current_backward() < 0:
        return NotImplemented
    gradient = without_memory(DeferredGradient, shape, strides, like.dtype, like.device)
    gradient.ledger = Ledger([])
    return gradient


def _copy(op: Op, target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    if not (isinstance(target, DeferredGradient) and target.shape == getattr(source, "shape", ())):
        return NotImplemented
    target.ledger.edit(_addend(op, target, source, 1), False)
    target.ledger.overflowed = is_overflowed(source)
    return target


def _zero(op: Op, gradients: Gradients) -> Tensor | None:
    for gradient in gradients if isinstance(gradients, list) else [gradients]:
        if isinstance(gradient, DeferredGradient):
            gradient.ledger.edit([], summed=False)
            gradient.ledger.overflowed = False
        else:
            gradient.zero_()
    return None if isinstance(gradients, list) else gradients


def _norm(op: Op, gradients: Gradients, order: float = 2, *args: Any, **kwargs: Any) -> Gradients:
    """Computes a norm over all elements from only the rows that are present.

    Absent rows are zeros, which add nothing to such a norm unless its order is negative.
    """
    if order < 0 or (args and args[0] is not None):
        return NotImplemented

    def values(gradient: DeferredGradient) -> Tensor:
        if gradient.ledger.is_shard:
            require_local_norm()
        merged = gradient.merge().grad
        return merged if merged.numel() else merged.new_zeros([1] * merged.dim())

    return op(pytree.tree_map_only(DeferredGradient, values, gradients), order, *args, **kwargs)


def _is_nan(op: Op, gradient: DeferredGradient) -> Tensor:
    """Tests only the rows that are present, if anomaly detection is the caller.

    That check asks only whether any NaN exists, so it needs no mask of the table's size.
    """
    if torch.is_anomaly_enabled() and current_backward() >= 0:
        return op(gradient.merge().grad)
    return NotImplemented


def _write_values(op: Op, gradients: Gradients, *args: object, **kwargs: object) -> Tensor | None:
    """Applies an in-place elementwise op that maps zero to zero, to the rows that are present."""
    operands = pytree.tree_leaves((args, kwargs))
    if not all(_is_scalar(each) and not isinstance(each, DeferredGradient) for each in operands):
        return NotImplemented
    changed = []

    def own_values(gradient: DeferredGradient) -> Tensor:
        was_merged = gradient.ledger.summed and len(gradient.ledger.terms) == 1
        term = gradient.merge()
        changed.append((gradient, term._replace(grad=term.grad.clone()) if was_merged else term))
        return changed[-1][1].grad

    op(pytree.tree_map_only(DeferredGradient, own_values, gradients), *args, **kwargs)
    for gradient, term in changed:
        gradient.ledger.edit([term], summed=True)
    return None if isinstance(gradients, list) else gradients


def _write_if_zeros_stay(op: Op, gradients: Gradients, *args: object) -> Tensor | None:
    """Applies an op such as `clamp_` to the rows present, if its arguments map zero to zero."""
    if not all(map(_is_scalar, pytree.tree_leaves(args))):
        return NotImplemented
    zeros = pytree.tree_map(lambda g: torch.zeros(1, 1, device=g.device), gradients)
    op(zeros, *args)
    if any(zero.any() for zero in pytree.tree_leaves(zeros)):
        return NotImplemented
    return _write_values(op, gradients, *args)


def _unscale(op: Op, gradients: list[Tensor], found_inf: Tensor, inverse_scale: Tensor) -> None:
    for gradient in gradients:  # one by one, as the values of 16-bit tables are float32
        _write_values(op, [gradient], found_inf, inverse_scale)
        if is_overflowed(gradient):
            found_inf.fill_(1)


def _scaled(op: Op, gradient: object, *args: object, **kwargs: object) -> Tensor:
    if op is aten.mul.Tensor and not isinstance(gradient, DeferredGradient):
        gradient, args = args[0], (gradient,)
    if not isinstance(gradient, DeferredGradient):
        return NotImplemented
    in_place: dict[object, Callable[..., Tensor]] = {
        aten.mul: Tensor.mul_,
        aten.div: Tensor.div_,
        aten.neg: Tensor.neg_,
    }
    result = _write_values(in_place[op.overloadpacket], _clone(op, gradient), *args, **kwargs)
    assert result is not None
    return result


def _each(names: str, handler: Callable[..., object]) -> dict[object, Callable[..., object]]:
    return {getattr(aten, name): handler for name in names.split()}


HANDLERS |= {
    aten._foreach_add_: _add_to_each,
    aten.clone: _clone,
    aten._to_copy: _convert,
    aten.new_empty_strided: _new_strided,
    aten.copy_: _copy,
    aten.isnan: _is_nan,
    amp_unscale: _unscale,
    **_each("add sub", _add),
    **_each("add_ sub_", _add_in_place),
    **_each("zero_ _foreach_zero_", _zero),
    **_each("linalg_vector_norm _foreach_norm", _norm),
    **_each("mul_ div_ neg_ nan_to_num_ _foreach_mul_ _foreach_div_", _write_values),
    **_each("clamp_ clamp_min_ clamp_max_", _write_if_zeros_stay),
    **_each("_foreach_clamp_min_ _foreach_clamp_max_", _write_if_zeros_stay),
    **_each("mul div neg", _scaled),
}
