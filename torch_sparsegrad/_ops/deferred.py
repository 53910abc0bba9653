"""The gradient of a fused table: a tensor with no storage, which holds its terms unsummed."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._memory import sum_dtype
from .._torch_internals import (
    count_writes,
    make_wrapper_subclass,
    no_torch_function,
)
from .terms import Term, any_dense, sum_terms, sum_to_coo, sum_to_dense, term_of

HANDLERS: dict[Any, Callable[..., Any]] = {}  # by op; deferred_ops.py fills it
_DETACH = torch.ops.aten.detach.default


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
        return any_dense(self.ledger.terms)

    def as_one_term(self) -> Term:
        """What an optimizer takes. A lone term stays unsummed, for the fused kernel."""
        terms = self.terms()
        return terms[0] if len(terms) == 1 else self.merge()

    def merge(self) -> Term:
        """Sums the terms into one: dense, or of distinct rows. Nobody may write to it."""
        terms = self.terms()
        if self.ledger.merged:
            return terms[0]
        term = sum_terms(terms, self)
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
        handler = HANDLERS.get(op.overloadpacket)
        if handler is None:
            refuse(op)
        return handler(op, *args, **(kwargs or {}))  # type: ignore[misc]


def refuse(op: Any) -> None:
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


def is_overflowed(gradient: Tensor) -> bool:
    return isinstance(gradient, DeferredGradient) and gradient.ledger.overflowed
