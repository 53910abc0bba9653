"""Chooses the form of a table's gradient: dense, sparse or deferred.

torch.compile can add neither two sparse gradients nor trace a storage-free one, so inside a graph
both travel as a `TracedGradient`, which takes its final form as it leaves.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._torch_internals import is_being_traced, is_exporting, is_leaf
from .deferred import DeferredGradient, Ledger
from .terms import Term, sum_to_coo, sum_to_dense

_MARK = "_torch_sparsegrad_mark"
_TENSOR_FIELDS = Term._fields[:4]


class Form(NamedTuple):
    """What backward needs to know of a table, without keeping it."""

    shape: torch.Size
    dtype: torch.dtype
    sparse: bool
    fused: bool
    traced: bool


def form_of(table: Tensor, sparse: bool, fused: bool = False) -> Form:
    """Only a leaf can take a gradient that is not dense."""
    mark = table.__dict__.pop(_MARK, None)
    if mark is None:
        return Form(table.shape, table.dtype, sparse and is_leaf(table), fused, False)
    leaf, fused = mark
    return Form(table.shape, table.dtype, sparse and leaf, fused, is_being_traced(table))


def table_gradient(form: Form, terms: Sequence[Term]) -> Tensor:
    shape, dtype, sparse, fused, traced = form
    if not sparse:
        return sum_to_dense(terms, shape)
    if traced:
        return TracedGradient.of(Ledger(terms), shape, dtype, terms[0].grad.device, not fused)
    if not fused:
        return sum_to_coo(terms, shape, dtype)
    owned = [_with_own_inputs(term, shape[0]) for term in terms]
    return DeferredGradient.of(Ledger(owned), shape, dtype, terms[0].grad.device)


def _with_own_inputs(term: Term, rows: int) -> Term:
    """A loader may refill its buffers before the step, through NumPy too, which no check sees."""
    grad, ids, offsets, weights, layout = term
    if ids is not None:
        ids = _narrow_copy(ids) if rows <= 1 << 31 else ids.clone()
    offsets = None if offsets is None else _narrow_copy(offsets)
    return Term(grad, ids, offsets, None if weights is None else weights.clone(), layout)


def _narrow_copy(indices: Tensor) -> Tensor:
    """The lookup has checked the values, and 32 bits halve the step's traffic."""
    return indices.int() if indices.dtype is torch.int64 else indices.clone()


class TracedGradient(DeferredGradient):
    """A class apart, as the compiler fails to recompile with a traceable one left in `.grad`."""

    ends_sparse: bool

    @classmethod
    def of(
        cls,
        ledger: Ledger,
        shape: Sequence[int],
        dtype: torch.dtype,
        device: torch.device,
        ends_sparse: bool = False,
    ) -> Any:
        gradient = super().of(ledger, shape, dtype, device)
        gradient.ends_sparse = ends_sparse
        gradient.__dict__.update(_named_tensors(ledger.terms))
        return gradient

    def holding(self, ledger: Ledger) -> DeferredGradient:
        return self.of(ledger, self.shape, self.dtype, self.device, self.ends_sparse)

    def _stable_hash_for_caching(self) -> str:
        """The compiler's cache asks this of the anchor. Change it when the traced code changes."""
        return "torch_sparsegrad anchor 1"

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        layouts = tuple(term.layout for term in self.ledger.terms)
        return list(_named_tensors(self.ledger.terms)), (layouts, self.dtype, self.ends_sparse)

    @staticmethod
    def __tensor_unflatten__(tensors: Any, facts: Any, shape: Any, strides: Any) -> Tensor:
        layouts, dtype, ends_sparse = facts
        terms = [
            Term(*(tensors.get(f"{field}{i}") for field in _TENSOR_FIELDS), layout)  # type: ignore[call-arg]
            for i, layout in enumerate(layouts)
        ]
        traced = is_being_traced(terms[0].grad) or terms[0].grad.is_meta or terms[0].ids is None
        return table_gradient(Form(shape, dtype, True, not ends_sparse, traced), terms)


def _named_tensors(terms: Sequence[Term]) -> dict[str, Tensor]:
    return {
        f"{field}{i}": getattr(term, field)
        for i, term in enumerate(terms)
        for field in _TENSOR_FIELDS
        if getattr(term, field) is not None
    }


# The compiler unwraps a subclass gradient only in a graph that has a subclass among its inputs.
_ANCHOR = TracedGradient.of(
    Ledger([Term(torch.empty(0, device="cpu", dtype=torch.float32))]),
    (0,),
    torch.float32,
    torch.device("cpu"),
)


def _mark(table: Tensor, anchor: Tensor, leaf: bool, fused: bool) -> None:
    table.__dict__[_MARK] = leaf, fused


_markers = torch.library.Library("_torch_sparsegrad_tracing", "DEF")
_markers.define("mark(Tensor table, Tensor anchor, bool leaf, bool fused) -> ()")
_markers.impl("mark", _mark, "CompositeImplicitAutograd")


def announce_lookup(table: Tensor, sparse: bool, fused: bool = False) -> None:
    """Call this before an op that reads `table`. It does something only under torch.compile."""
    compiling = torch.compiler.is_dynamo_compiling() and not is_exporting()
    if compiling and sparse and torch.is_grad_enabled() and table.requires_grad:
        torch.ops._torch_sparsegrad_tracing.mark(table, _ANCHOR, table.is_leaf, fused)
