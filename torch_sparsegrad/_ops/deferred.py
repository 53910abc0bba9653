"""The gradient of a fused table: a tensor with no storage, which holds its terms unsummed."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._memory import sum_dtype
from .._torch_internals import (
    amp_unscale,
    count_writes,
    make_wrapper_subclass,
    no_torch_function,
    pytree,
)
from .terms import Term, no_rows, sum_to_coo, sum_to_dense, sum_to_rows, term_of

aten = torch.ops.aten


class Ledger:
    """The terms that a deferred gradient and its detached aliases share."""

    __slots__ = ("merged", "overflowed", "terms", "writes")

    def __init__(
        self, terms: Sequence[Term], merged: bool = False, overflowed: bool = False
    ) -> None:
        self.terms = terms
        self.merged = merged
        self.overflowed = overflowed  # on another rank, which a loss scaler here must hear of
        # Copying the terms' gradients would double the step's largest tensor, so they are watched.
        self.writes = count_writes(terms)

    def replace(self, terms: Sequence[Term], merged: bool) -> None:
        self.terms, self.merged, self.writes = terms, merged, count_writes(terms)


class DeferredGradient(Tensor):
    """What `.grad` holds for a table with `fused=True`. `to_sparse` and `to_dense` read it."""

    ledger: Ledger
    __torch_function__ = no_torch_function

    @classmethod
    def of(
        cls, ledger: Ledger, shape: Sequence[int], dtype: torch.dtype, device: torch.device
    ) -> Any:
        gradient = make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        gradient.ledger = ledger
        return gradient

    def holding(self, ledger: Ledger) -> "DeferredGradient":
        return self.of(ledger, self.shape, self.dtype, self.device)

    def terms(self) -> Sequence[Term]:
        ledger, dtype, device = self.ledger, self.dtype, self.device
        if count_writes(ledger.terms) != ledger.writes:
            raise RuntimeError(
                "the gradient of a fused table's output was changed in place between "
                "backward() and its use; pass backward() a copy, or use fused=False"
            )
        for grad, _, _, _, _ in ledger.terms:
            # Module.to changes this tensor's type and device behind its back.
            if grad.device != device or (
                grad.dtype is not dtype and grad.dtype is not sum_dtype(dtype)
            ):
                moved = [term.to(device, sum_dtype(dtype)) for term in ledger.terms]
                ledger.replace(moved, ledger.merged)
                break
        return ledger.terms

    def copy_of_ledger(self) -> Ledger:
        return Ledger(self.terms(), self.ledger.merged, self.ledger.overflowed)

    def is_dense(self) -> bool:
        return any(term.ids is None for term in self.ledger.terms)

    def as_one_term(self) -> Term:
        """What an optimizer takes. A lone term stays unsummed, for the fused kernel."""
        terms = self.terms()
        return terms[0] if len(terms) == 1 else self.merge()

    def merge(self) -> Term:
        """Sums the terms into one: dense, or of distinct rows. Nobody may write to it."""
        terms = self.terms()
        if self.ledger.merged:
            return terms[0]
        if self.is_dense():
            term = Term(sum_to_dense(terms, self.shape))
        elif terms:
            term = sum_to_rows(terms, self.shape, keep_precision=True)
        else:
            term = no_rows(self.shape, self.dtype, self.device)
        self.ledger.replace([term], merged=True)
        return term

    def to_dense(self, dtype: Any = None, *, masked_grad: Any = None) -> Tensor:
        return sum_to_dense([self.merge()], self.shape).to(dtype or self.dtype)

    def to_sparse(self, *args: Any, **kwargs: Any) -> Tensor:
        if self.is_dense():
            return self.to_dense().to_sparse(1)
        return sum_to_coo([self.merge()], self.shape, self.dtype)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"DeferredGradient(shape={tuple(self.shape)}, dtype={self.dtype})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()

    def _plain(self) -> Tensor:
        return self.to_dense() if self.is_dense() else self.to_sparse()

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if op is _DETACH:
            return args[0].holding(args[0].ledger)
        handler = _HANDLERS.get(op.overloadpacket)
        if handler is None:
            _refuse(op)
        return handler(op, *args, **(kwargs or {}))  # type: ignore[misc]


def _refuse(op: Any) -> None:
    raise RuntimeError(
        f"{op} cannot take the deferred gradient of a table with fused=True. Train it with "
        "tsg.optim.FTRL or tsg.optim.Adagrad, wrap it with tsg.distributed.data_parallel, read it "
        "with tsg.IndexedSlices.from_grad, or build it with fused=False"
    )


def terms_of(gradient: Tensor) -> Sequence[Term]:
    """The terms of a dense, sparse or deferred gradient."""
    if isinstance(gradient, DeferredGradient):
        return gradient.terms()
    return [term_of(gradient)]


def _addend(op: Any, gradient: Tensor, other: Any, alpha: float) -> Sequence[Term]:
    if not isinstance(other, Tensor) or other.shape != gradient.shape:
        _refuse(op)
    if not isinstance(other, DeferredGradient):
        other = other.clone()  # its owner may go on to change it
    terms = terms_of(other)
    return terms if alpha == 1 else [term._replace(grad=term.grad * alpha) for term in terms]


def is_overflowed(gradient: Tensor) -> bool:
    return isinstance(gradient, DeferredGradient) and gradient.ledger.overflowed


def _add(op: Any, first: Tensor, second: Any, alpha: float = 1) -> Tensor:
    terms = [*terms_of(first), *_addend(op, first, second, alpha)]
    if isinstance(first, DeferredGradient) and isinstance(second, DeferredGradient):
        ledger = Ledger(terms, overflowed=is_overflowed(first) or is_overflowed(second))
        # A traced gradient that must end up sparse passes that on.
        return (second if getattr(second, "ends_sparse", False) else first).holding(ledger)
    if any(term.ids is None for term in terms):
        return sum_to_dense(terms, first.shape).to(first.dtype)
    return sum_to_coo(terms, first.shape, first.dtype)


def _add_in_place(op: Any, first: Tensor, second: Any, alpha: float = 1) -> Tensor:
    if not isinstance(first, DeferredGradient):
        return first.add_(second._plain(), alpha=alpha)
    first.ledger.replace([*terms_of(first), *_addend(op, first, second, alpha)], merged=False)
    first.ledger.overflowed |= is_overflowed(second)
    return first


def _clone(op: Any, gradient: DeferredGradient, **options: Any) -> Tensor:
    return gradient.holding(gradient.copy_of_ledger())


def _convert(op: Any, gradient: DeferredGradient, **options: Any) -> Tensor:
    dtype = options.get("dtype") or gradient.dtype
    device = options.get("device") or gradient.device
    return gradient.of(gradient.copy_of_ledger(), gradient.shape, dtype, device)


def _new_strided(
    op: Any, like: DeferredGradient, shape: Any, strides: Any, **options: Any
) -> Tensor:
    """With `_copy`, this is how autograd matches a gradient to a table with unusual strides."""
    gradient = make_wrapper_subclass(
        DeferredGradient, shape, strides=strides, dtype=like.dtype, device=like.device
    )
    gradient.ledger = Ledger([])
    return gradient


def _copy(op: Any, target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    if not isinstance(target, DeferredGradient):
        return target.copy_(source.to_dense())
    target.ledger.replace(_addend(op, target, source, 1), merged=False)
    return target


def _zero(op: Any, gradients: Any) -> Any:
    for gradient in gradients if isinstance(gradients, list) else [gradients]:
        if isinstance(gradient, DeferredGradient):
            gradient.ledger.replace([], merged=False)
            gradient.ledger.overflowed = False
        else:
            gradient.zero_()
    return None if isinstance(gradients, list) else gradients


def _read_values(op: Any, gradients: Any, *args: Any, **kwargs: Any) -> Any:
    """For norms, and anomaly mode's search for a NaN: absent rows add nothing to either."""
    if kwargs.get("dim") is not None or (len(args) > 1 and isinstance(args[1], list)):
        _refuse(op)

    def values(gradient: DeferredGradient) -> Tensor:
        merged = gradient.merge().grad
        return merged if merged.numel() else merged.new_zeros(1)

    return op(pytree.tree_map_only(DeferredGradient, values, gradients), *args, **kwargs)


def _write_values(op: Any, gradients: Any, *args: Any, **kwargs: Any) -> Any:
    """For elementwise changes that leave a zero as it is."""
    if any(isinstance(arg, Tensor) and arg.numel() != 1 for arg in pytree.tree_leaves(args)):
        _refuse(op)
    changed = []

    def own_values(gradient: DeferredGradient) -> Tensor:
        was_merged = gradient.ledger.merged
        term = gradient.merge()
        changed.append((gradient, term._replace(grad=term.grad.clone()) if was_merged else term))
        return changed[-1][1].grad

    op(pytree.tree_map_only(DeferredGradient, own_values, gradients), *args, **kwargs)
    for gradient, term in changed:
        gradient.ledger.replace([term], merged=True)
    return None if isinstance(gradients, list) else gradients


def _unscale(op: Any, gradients: list[Tensor], found_inf: Tensor, inverse_scale: Tensor) -> None:
    for gradient in gradients:  # one by one, as the values of 16-bit tables are float32
        _write_values(op, [gradient], found_inf, inverse_scale)
        if is_overflowed(gradient):
            found_inf.fill_(1)


def _scaled(op: Any, gradient: Any, *args: Any) -> Tensor:
    if not isinstance(gradient, DeferredGradient):
        _refuse(op)
    in_place = {aten.mul: Tensor.mul_, aten.div: Tensor.div_, aten.neg: Tensor.neg_}
    return _write_values(in_place[op.overloadpacket], _clone(op, gradient), *args)


def _compare(op: Any, *args: Any, **kwargs: Any) -> Any:
    """For debugging, where a dense copy is the expected price."""
    return op(*pytree.tree_map_only(DeferredGradient, lambda g: g.to_dense(), args), **kwargs)


_DETACH = aten.detach.default
_HANDLERS: dict[Any, Callable[..., Any]] = {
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
