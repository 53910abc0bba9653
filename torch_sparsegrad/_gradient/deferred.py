"""The gradient of a fused table: a tensor with no storage, which holds its terms unsummed."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from typing_extensions import Self

from .._base import deferral
from .._base.memory import sum_dtype
from .._base.torch_internals import without_memory
from .dense_reads import Storageless, read_densely, refuse
from .modes import last_derivative
from .terms import Term, any_dense, merge_rows, sum_terms, sum_to_coo, sum_to_dense, term_of

# The handler of each op, which deferred_ops.py registers. If a handler returns NotImplemented, the
# op runs on a dense copy of the gradient.
HANDLERS: dict[object, Callable[..., object]] = {}
_DETACH, _ALIAS = torch.ops.aten.detach.default, torch.ops.aten.alias.default
_MOST_PASSES_APART = 64


class Ledger:
    """The terms that a deferred gradient shares with its detached aliases.

    Clones share the terms' tensors too, so an edit replaces the terms and never writes to them.
    """

    __slots__ = ("edits", "is_shard", "overflowed", "summed", "terms")

    def __init__(
        self, terms: Sequence[Term], summed: bool = False, overflowed: bool = False
    ) -> None:
        self.terms = terms
        self.summed = summed  # whether each term is the result of `sum_terms`
        # Whether the gradient overflowed on another rank, which this rank's loss scaler must be
        # told.
        self.overflowed = overflowed
        self.edits = 0
        self.is_shard = False  # whether other ranks hold the gradient of the table's other rows

    def edit(self, terms: Sequence[Term], summed: bool) -> None:
        """Replaces the terms, and counts the edit so that older views know that they are stale."""
        self.terms, self.summed, self.edits = terms, summed, self.edits + 1


class DeferredGradient(Storageless):
    """The `.grad` of a table with `fused=True`. Read its values with `to_sparse` or `to_dense`."""

    ledger: Ledger

    @classmethod
    def of(
        cls, ledger: Ledger, shape: Sequence[int], dtype: torch.dtype, device: torch.device
    ) -> Self:
        gradient = without_memory(cls, shape, None, dtype, device)
        gradient.ledger = ledger
        return gradient

    def holding(self, ledger: Ledger) -> "DeferredGradient":
        return self.of(ledger, self.shape, self.dtype, self.device)

    def terms(self) -> Sequence[Term]:
        """Returns the terms, first converted to this tensor's device and type if those changed."""
        ledger, dtype, is_cpu = self.ledger, self.dtype, self.is_cpu
        for grad, _ in ledger.terms:
            # Module.to changes this tensor's type and device without converting its terms.
            has_moved = not (is_cpu and grad.is_cpu) and grad.device != self.device
            if has_moved or (grad.dtype is not dtype and grad.dtype is not sum_dtype(dtype)):
                place = self.device, sum_dtype(dtype), self.shape
                ledger.terms = [term.to(*place) for term in ledger.terms]
                break
        return ledger.terms

    def copy_of_ledger(self) -> Ledger:
        ledger = self.ledger
        copy = Ledger(self.terms(), ledger.summed, ledger.overflowed)
        copy.is_shard = ledger.is_shard
        return copy

    def is_dense(self) -> bool:
        return any_dense(self.ledger.terms)

    def terms_to_apply(self) -> Sequence[Term]:
        """Returns the terms for an optimizer step: one dense term, or any number with ids.

        Terms with ids stay unsummed, because the fused kernel sums them as it updates.
        """
        terms = self.terms()
        return terms if len(terms) == 1 or (terms and not any_dense(terms)) else [self.merge()]

    def merge(self) -> Term:
        """Sums the terms into one term, dense or of distinct rows, and returns it as read-only."""
        terms, summed = self.terms(), self.ledger.summed
        if summed and len(terms) == 1:
            return terms[0]
        as_rows = summed and not any_dense(terms)
        term = merge_rows(terms, self.shape[0]) if as_rows else sum_terms(terms, self)
        self.ledger.terms, self.ledger.summed = [term], True
        return term

    def add_pass(self, terms: Sequence[Term]) -> None:
        """Accumulates the terms of another backward pass.

        They are summed by row, so that memory grows with the distinct rows and not with the ids.
        """
        if not self.terms():
            return self.ledger.edit(terms, False)
        # Summing by row would wait for the device, which deferred_errors must avoid.
        if deferral.is_deferring(self.device):
            return self.ledger.edit([*self.terms(), *terms], False)
        first, *later = self.terms() if self.ledger.summed else [self.merge()]
        later.append(sum_terms(terms, self))
        self.ledger.edit([first, *later], summed=True)
        # A merge reads every row, so it is put off until there are as many new rows as old ones.
        if sum(len(t.grad) for t in later) >= len(first.grad) or len(later) > _MOST_PASSES_APART:
            self.merge()
        return None

    def dense_copy(self) -> Tensor:
        return sum_to_dense([self.merge()], self.shape).to(self.dtype)

    def edits(self) -> tuple[int, int]:
        return id(self.ledger), self.ledger.edits

    def to_dense(
        self, dtype: torch.dtype | None = None, *, masked_grad: bool | None = None
    ) -> Tensor:
        return self._read(lambda: sum_to_dense([self.merge()], self.shape).to(dtype or self.dtype))

    def to_sparse(self, *args: Any, **kwargs: Any) -> Tensor:
        if (*args, *kwargs.values()) not in ((), (1,)):
            return self.to_dense().to_sparse(*args, **kwargs)
        if self.is_dense():
            return self.to_dense().to_sparse(1)
        return self._read(lambda: sum_to_coo([self.merge()], self.shape, self.dtype))

    def _read(self, compute: Callable[[], Tensor]) -> Tensor:
        """Returns `compute()`. After create_graph=True, differentiating the result raises.

        Autograd does not see the terms, and would otherwise treat the result as a constant.
        """
        return last_derivative(lambda _: compute(), self) if self.requires_grad else compute()

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, other: Tensor) -> None:
        if not isinstance(other, DeferredGradient):
            refuse("assigning a plain tensor to .data")
        Tensor.data.__set__(self, other)  # type: ignore[attr-defined]
        self.ledger = other.ledger

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        return f"DeferredGradient(shape={tuple(self.shape)}, dtype={self.dtype})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: object) -> Tensor:
        return self.clone()

    def _plain(self) -> Tensor:
        return self.to_dense() if self.is_dense() else self.to_sparse()

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if op is _DETACH or op is _ALIAS:
            return args[0].holding(args[0].ledger)
        kwargs, handler = kwargs or {}, HANDLERS.get(op.overloadpacket)
        result = handler(op, *args, **kwargs) if handler and "out" not in kwargs else NotImplemented
        return read_densely(op, args, kwargs) if result is NotImplemented else result


def terms_of(gradient: Tensor) -> Sequence[Term]:
    """Returns the terms of a dense, sparse or deferred gradient."""
    if isinstance(gradient, DeferredGradient):
        return gradient.terms()
    return [term_of(gradient)]


def is_overflowed(gradient: Tensor) -> bool:
    return isinstance(gradient, DeferredGradient) and gradient.ledger.overflowed
