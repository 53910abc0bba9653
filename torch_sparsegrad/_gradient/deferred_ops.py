"""What a deferred gradient does under the ops that autograd, clipping and loss scaling apply."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._base.torch_internals import amp_unscale, make_wrapper_subclass, pytree
from .deferred import HANDLERS, DeferredGradient, Ledger, is_overflowed, refuse, terms_of
from .terms import Term, any_dense, sum_to_coo, sum_to_dense

aten = torch.ops.aten
Op = Callable[..., Tensor]
Gradients = Tensor | list[Tensor]  # the foreach ops take a list


def _addend(op: Op, gradient: Tensor, other: object, alpha: float) -> Sequence[Term]:
    if not isinstance(other, Tensor) or other.shape != gradient.shape:
        refuse(op)
    if not isinstance(other, DeferredGradient):
        other = other.clone()  # its owner may go on to change it
    terms = terms_of(other)
    return terms if alpha == 1 else [term._replace(grad=term.grad * alpha) for term in terms]


def _add(op: Op, first: Tensor, second: Any, alpha: float = 1) -> Tensor:
    terms = [*terms_of(first), *_addend(op, first, second, alpha)]
    if isinstance(first, DeferredGradient) and isinstance(second, DeferredGradient):
        ledger = Ledger(terms, overflowed=is_overflowed(first) or is_overflowed(second))
        # A traced gradient that must end up sparse passes that on.
        return (second if getattr(second, "ends_sparse", False) else first).holding(ledger)
    if any_dense(terms):
        return sum_to_dense(terms, first.shape).to(first.dtype)
    return sum_to_coo(terms, first.shape, first.dtype)


def _add_in_place(op: Op, first: Tensor, second: Any, alpha: float = 1) -> Tensor:
    if not isinstance(first, DeferredGradient):
        return first.add_(second._plain(), alpha=alpha)
    first.add_pass(_addend(op, first, second, alpha))
    first.ledger.overflowed |= is_overflowed(second)
    return first


def _clone(op: Op, gradient: DeferredGradient, **options: object) -> Tensor:
    return gradient.holding(gradient.copy_of_ledger())


def _convert(op: Op, gradient: DeferredGradient, **options: Any) -> Tensor:
    dtype = options.get("dtype") or gradient.dtype
    device = options.get("device") or gradient.device
    return gradient.of(gradient.copy_of_ledger(), gradient.shape, dtype, device)


def _new_strided(
    op: Op, like: DeferredGradient, shape: list[int], strides: list[int], **options: object
) -> Tensor:
    """With `_copy`, this is how autograd matches a gradient to a table with unusual strides."""
    gradient = make_wrapper_subclass(
        DeferredGradient, shape, strides=strides, dtype=like.dtype, device=like.device
    )
    gradient.ledger = Ledger([])
    return gradient


def _copy(op: Op, target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    if not isinstance(target, DeferredGradient):
        return target.copy_(source.to_dense())
    target.ledger.replace(_addend(op, target, source, 1), summed=False)
    return target


def _zero(op: Op, gradients: Gradients) -> Tensor | None:
    for gradient in gradients if isinstance(gradients, list) else [gradients]:
        if isinstance(gradient, DeferredGradient):
            gradient.ledger.replace([], summed=False)
            gradient.ledger.overflowed = False
        else:
            gradient.zero_()
    return None if isinstance(gradients, list) else gradients


def _read_values(op: Op, gradients: Gradients, *args: object, **kwargs: object) -> Gradients:
    """For norms, and anomaly mode's search for a NaN: absent rows add nothing to either."""
    if kwargs.get("dim") is not None or (len(args) > 1 and isinstance(args[1], list)):
        refuse(op)

    def values(gradient: DeferredGradient) -> Tensor:
        merged = gradient.merge().grad
        return merged if merged.numel() else merged.new_zeros(1)

    return op(pytree.tree_map_only(DeferredGradient, values, gradients), *args, **kwargs)


def _write_values(op: Op, gradients: Gradients, *args: object, **kwargs: object) -> Tensor | None:
    """For elementwise changes that leave a zero as it is."""
    if any(isinstance(arg, Tensor) and arg.numel() != 1 for arg in pytree.tree_leaves(args)):
        refuse(op)
    changed = []

    def own_values(gradient: DeferredGradient) -> Tensor:
        was_merged = gradient.ledger.summed and len(gradient.ledger.terms) == 1
        term = gradient.merge()
        changed.append((gradient, term._replace(grad=term.grad.clone()) if was_merged else term))
        return changed[-1][1].grad

    op(pytree.tree_map_only(DeferredGradient, own_values, gradients), *args, **kwargs)
    for gradient, term in changed:
        gradient.ledger.replace([term], summed=True)
    return None if isinstance(gradients, list) else gradients


def _unscale(op: Op, gradients: list[Tensor], found_inf: Tensor, inverse_scale: Tensor) -> None:
    for gradient in gradients:  # one by one, as the values of 16-bit tables are float32
        _write_values(op, [gradient], found_inf, inverse_scale)
        if is_overflowed(gradient):
            found_inf.fill_(1)


def _scaled(op: Any, gradient: object, *args: object) -> Tensor:
    if not isinstance(gradient, DeferredGradient):
        refuse(op)
    in_place: dict[object, Op] = {
        aten.mul: Tensor.mul_,
        aten.div: Tensor.div_,
        aten.neg: Tensor.neg_,
    }
    result = _clone(op, gradient)
    _write_values(in_place[op.overloadpacket], result, *args)
    return result


def _compare(op: Op, *args: object, **kwargs: object) -> Tensor:
    """For debugging, where a dense copy is the expected price."""
    return op(*pytree.tree_map_only(DeferredGradient, lambda g: g.to_dense(), args), **kwargs)


HANDLERS |= {
    aten.add: _add,
    aten.add_: _add_in_place,
    aten.clone: _clone,
    aten._to_copy: _convert,
    aten.new_empty_strided: _new_strided,
    aten.copy_: _copy,
    amp_unscale: _unscale,
    **dict.fromkeys([aten.zero_, aten._foreach_zero_], _zero),
    **dict.fromkeys([aten.linalg_vector_norm, aten._foreach_norm, aten.isnan], _read_values),
    **dict.fromkeys([aten.mul_, aten.div_, aten._foreach_mul_, aten._foreach_div_], _write_values),
    **dict.fromkeys(
        [aten.clamp_, aten._foreach_clamp_min_, aten._foreach_clamp_max_], _write_values
    ),
    **dict.fromkeys([aten.mul, aten.div, aten.neg], _scaled),
    **dict.fromkeys([aten.eq, aten.ne, aten.equal], _compare),
}
