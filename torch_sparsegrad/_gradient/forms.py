"""Chooses the form of a table's gradient: dense, sparse or deferred.

torch.compile can add neither two sparse gradients nor trace a storage-free one, so inside a graph
both travel as a `TracedGradient`, which takes its final form as it leaves.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from .._base.bags import Bags
from .._base.memory import private_copies, private_copy
from .._base.reserved import Reservation, reservation_of
from .._base.torch_internals import is_being_traced, is_exporting, is_leaf, is_transformed
from .deferred import DeferredGradient, Ledger
from .modes import last_derivative
from .terms import Term, sum_to_coo, sum_to_dense

_BAG_TENSORS = Bags._fields[:3]


class Form(NamedTuple):
    """What backward needs to know of a table, without keeping it."""

    shape: torch.Size
    dtype: torch.dtype
    sparse: bool
    fused: bool
    traced: bool = False
    numbering: tuple[Reservation, int] | None = None  # of a hash table's rows, at the lookup


def _numbering(table: Tensor) -> tuple[Reservation, int] | None:
    reservation = reservation_of(table)
    return None if reservation is None else (reservation, reservation.renumberings)


def form_of(weight: Tensor, table: Any) -> Form:
    """Returns the form of `weight`'s gradient, which is dense unless `weight` is a leaf."""
    sparse = table.sparse and weight.is_leaf
    numbering = _numbering(weight) if vars(weight) else None
    return Form(weight.shape, weight.dtype, sparse, table.fused, False, numbering)


def require_same_numbering(form: Form) -> None:
    if form.numbering and form.numbering[0].renumberings != form.numbering[1]:
        raise RuntimeError(
            "a hash table has evicted or loaded keys since this lookup, so its gradient would "
            "reach other keys' rows; call backward() first"
        )


def table_gradient(form: Form, terms: Sequence[Term], are_copies: bool = False) -> Tensor:
    """Returns the sum of `terms` as a gradient of the given form.

    A deferred gradient keeps the terms, so nothing else may write to their bags. Their `grad`
    tensors are copied, unless `are_copies` says that they are private already.
    """
    shape, dtype, sparse, fused, traced, numbering = form
    if numbering:
        require_same_numbering(form)
    if not sparse:
        return sum_to_dense(terms, shape)
    if traced:
        return TracedGradient.of(Ledger(terms), shape, dtype, terms[0].grad.device, not fused)
    if not fused:
        return sum_to_coo(terms, shape, dtype)
    if _may_be_differentiated():
        sources = [
            tensor for grad, bags in terms for tensor in (grad, getattr(bags, "weights", None))
        ]
        return last_derivative(lambda *_: _defer(form, _copies(terms)), *sources)
    return _defer(form, terms if are_copies else _copies(terms))


def _may_be_differentiated() -> bool:
    return torch.is_grad_enabled() or is_transformed()


def _copies(terms: Sequence[Term]) -> list[Term]:
    """Copies each term's `grad`, which may also be a parameter's gradient or a user's buffer."""
    return [Term(private_copy(grad), bags) for grad, bags in terms]


def _defer(form: Form, copies: Sequence[Term]) -> Tensor:
    return DeferredGradient.of(Ledger(copies), form.shape, form.dtype, copies[0].grad.device)


def gradients_of_lookups(
    forms: Sequence[Form], terms: Sequence[Sequence[Term]]
) -> list[Tensor | None]:
    """Returns a gradient for each table of one call, or None for a table without terms."""
    copy_together = not _may_be_differentiated()
    tables = [
        (form, own, copy_together and form.sparse and form.fused and not form.traced)
        for form, own in zip(forms, terms, strict=True)
    ]
    grads = [grad for _, own, is_copied in tables if is_copied for grad, _ in own]
    copies = iter(private_copies(grads) if grads else ())
    gradients: list[Tensor | None] = []
    for form, own, is_copied in tables:
        own = [Term(next(copies), bags) for _, bags in own] if is_copied else own
        gradients.append(table_gradient(form, own, is_copied) if own else None)
    return gradients


class _Facts(NamedTuple):
    """What a TracedGradient holds beside its tensors."""

    bag_options: tuple[Any, ...]  # for each term, the fields of its bags that are no tensors
    dtype: torch.dtype
    ends_sparse: bool


class TracedGradient(DeferredGradient):
    """A deferred gradient that the compiler can take apart into its tensors.

    It is a class of its own because recompiling fails if such a tensor is left in `.grad`.
    """

    ends_sparse: bool

    @classmethod
    def of(
        cls,
        ledger: Ledger,
        shape: Sequence[int],
        dtype: torch.dtype,
        device: torch.device,
        ends_sparse: bool = False,
    ) -> "TracedGradient":
        gradient = super().of(ledger, shape, dtype, device)
        gradient.ends_sparse = ends_sparse
        for name, tensor in _named_tensors(ledger.terms).items():
            setattr(gradient, name, tensor)  # the compiler reads them as attributes
        return gradient

    def holding(self, ledger: Ledger) -> DeferredGradient:
        return self.of(ledger, self.shape, self.dtype, self.device, self.ends_sparse)

    def _stable_hash_for_caching(self) -> str:
        """Returns `_ANCHOR`'s key in the compiler's cache. Change it with the traced code."""
        return "torch_sparsegrad anchor 5"

    def __tensor_flatten__(self) -> tuple[list[str], _Facts]:
        terms = self.ledger.terms
        options = tuple(None if bags is None else bags[3:] for _, bags in terms)
        return list(_named_tensors(terms)), _Facts(options, self.dtype, self.ends_sparse)

    @staticmethod
    def __tensor_unflatten__(
        tensors: dict[str, Tensor], facts: _Facts, shape: torch.Size, strides: object
    ) -> Tensor:
        terms = []
        for i, options in enumerate(facts.bag_options):
            offsets, weights = tensors.get(f"offsets{i}"), tensors.get(f"weights{i}")
            bags = None if options is None else Bags(tensors[f"ids{i}"], offsets, weights, *options)
            terms.append(Term(tensors[f"grad{i}"], bags))
        traced = is_being_traced(terms[0].grad) or terms[0].grad.is_meta or terms[0].bags is None
        return table_gradient(Form(shape, facts.dtype, True, not facts.ends_sparse, traced), terms)


def _named_tensors(terms: Sequence[Term]) -> dict[str, Tensor]:
    return {
        f"{name}{i}": tensor
        for i, (grad, bags) in enumerate(terms)
        for name, tensor in (("grad", grad), *zip(_BAG_TENSORS, bags or (), strict=False))
        if isinstance(tensor, Tensor)
    }


# The compiler unwraps a subclass gradient only in a graph that has a subclass among its inputs.
_ANCHOR = TracedGradient.of(
    Ledger([Term(torch.empty(0, device="cpu", dtype=torch.float32))]),
    (0,),
    torch.float32,
    torch.device("cpu"),
)

# The ops' frozen schemas have no `fused`, and a traced table does not know whether it is a leaf. So
# the op `mark` runs just before the lookup, and leaves both facts here for `announced_form`.
_announced = WeakTensorKeyDictionary()


def _mark(table: Tensor, anchor: Tensor, leaf: bool, fused: bool) -> None:
    _announced[table] = leaf, fused


_markers = torch.library.Library("_torch_sparsegrad_tracing", "DEF")
_markers.define("mark(Tensor table, Tensor anchor, bool leaf, bool fused) -> ()")
_markers.impl("mark", _mark, "CompositeImplicitAutograd")


def announce_lookup(table: Tensor, sparse: bool, fused: bool = False) -> None:
    """Call this before an op that reads `table`. It does something only under torch.compile."""
    if not torch.jit.is_scripting():
        compiling = torch.compiler.is_dynamo_compiling() and not is_exporting()
        if compiling and sparse and torch.is_grad_enabled() and table.requires_grad:
            torch.ops._torch_sparsegrad_tracing.mark(table, _ANCHOR, table.is_leaf, fused)


def announced_form(table: Tensor, sparse: bool) -> Form:
    """`form_of`, for an op's gradient formula, which may run while the compiler traces it."""
    if not _announced or table not in _announced:
        return Form(
            table.shape, table.dtype, sparse and is_leaf(table), False, False, _numbering(table)
        )
    leaf, fused = _announced.pop(table)
    return Form(table.shape, table.dtype, sparse and leaf, fused, is_being_traced(table))
