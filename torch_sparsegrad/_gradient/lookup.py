"""The one autograd function behind every lookup, and the gradients of the public lookup ops."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._base.bags import HAS_HOLES, UNPOOLED, Bags
from .._base.library import ops
from .._base.memory import raise_in_torchs_kind
from .._base.torch_internals import (
    below_autograd,
    direct_apply,
    is_tracked_by_torch_func,
    keeps_graph,
)
from .forms import Form, gradients_of_lookups, table_gradient
from .modes import ReverseOnly, last_derivative
from .terms import Term, sum_to_dense

Grads = Sequence[Tensor | None]


class Lookup:
    """One call's lookup, which keeps what its backward pass needs.

    `parts` has, for each term that it can make, the matrix that was read and the result that was
    written. Each result has one tensor of weights, or None.
    """

    forms: Sequence[Form]  # for each matrix
    parts: Sequence[tuple[int, int]]
    weights: Sequence[Tensor | None]

    def run(self, matrices: Sequence[Tensor]) -> Sequence[Tensor]:
        raise NotImplementedError

    def term(self, part: int, grad: Tensor) -> Term:
        raise NotImplementedError

    def weights_gradient(self, result: int, grad: Tensor, matrices: Sequence[Any]) -> Tensor:
        raise NotImplementedError

    def weights_gradients(self, grads: Grads, wanted: Sequence[bool], matrices: Any) -> Grads:
        return [
            self.weights_gradient(i, grad, matrices) if wanted[i] and grad is not None else None
            for i, grad in enumerate(grads)
        ]

    def matrix_gradients(self, grads: Grads, wanted: Sequence[bool]) -> Grads:
        if len(self.parts) == len(self.forms) == 1:  # a table or a stack: spare it the loops
            if (grad := grads[0]) is None or not wanted[0]:
                return [None]
            return [table_gradient(self.forms[0], [self.term(0, grad)])]
        terms: list[list[Term]] = [[] for _ in self.forms]
        for part, (matrix, result) in enumerate(self.parts):
            if wanted[matrix] and (grad := grads[result]) is not None:
                terms[matrix].append(self.term(part, grad))
        return gradients_of_lookups(self.forms, terms)

    def needed_for_weights(self, learned: Sequence[bool]) -> set[int]:
        """Returns the matrices to save, given which results have weights that need gradients.

        Only the weights' gradient reads a matrix. An unsaved matrix may change before backward.
        """
        return {matrix for matrix, result in self.parts if learned[result]}

    def record(self, matrices: Sequence[Tensor]) -> Sequence[Tensor]:
        """Runs the lookup under autograd. Backward gives each matrix a gradient of its form."""
        try:
            return record(self, *matrices, *self.weights)
        except RuntimeError as error:
            raise_in_torchs_kind(error)


class _Lookup(torch.autograd.Function):
    """Runs a `Lookup`. The tensor inputs are the matrices, and then each result's weights."""

    @staticmethod
    def forward(ctx: Any, lookup: Lookup, *inputs: Tensor) -> tuple[Tensor, ...]:
        count, needs = len(lookup.forms), ctx.needs_input_grad
        results, ctx.lookup = lookup.run(inputs[:count]), lookup
        learned = needs[1 + count :]
        if True in learned:
            needed = lookup.needed_for_weights(learned)
            ctx.save_for_backward(*(inputs[i] if i in needed else None for i in range(count)))
        if len(results) > 1:
            varying = {result for matrix, result in lookup.parts if needs[1 + matrix]}
            constant = [r for i, r in enumerate(results) if not (learned[i] or i in varying)]
            ctx.mark_non_differentiable(*constant)
        ctx.set_materialize_grads(False)  # zeros would count as an update of the rows
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if (lookup := ctx.lookup) is None:
            raise RuntimeError(
                "Trying to backward through the graph a second time, but a lookup has freed its "
                "ids; specify retain_graph=True"
            )
        ctx.lookup = lookup if keeps_graph() else None
        count, needs = len(lookup.forms), ctx.needs_input_grad
        if torch.is_grad_enabled():  # autograd cannot see that the gradients depend on the weights
            grads = tuple(
                grad if grad is None or own is None else last_derivative(_clone_first, grad, own)
                for grad, own in zip(grads, lookup.weights, strict=True)
            )
        of_weights: list[Tensor | None] = [None] * len(grads)
        if True in needs[1 + count :]:
            flat = lookup.weights_gradients(grads, needs[1 + count :], ctx.saved_tensors)
            pairs = zip(flat, lookup.weights, strict=True)
            of_weights = [each if each is None else each.view(own.shape) for each, own in pairs]
        return None, *lookup.matrix_gradients(grads, needs[1:]), *of_weights


record = direct_apply(_Lookup)


def _clone_first(grad: Tensor, weights: Tensor) -> Tensor:
    return grad.clone()


def _own_copy(bags: Bags) -> Bags:
    """Copies the bags, as the caller may overwrite them before backward, even through NumPy."""
    arrays = [each if each is None else each.detach().clone() for each in bags[:3]]
    return Bags._make((*arrays, *bags[3:]))


def _term(grad: Tensor, bags: Bags) -> Term:
    if bags.mode == UNPOOLED:
        ids = bags.ids.reshape(-1)
        return Term(grad.reshape(ids.shape[0], grad.shape[-1]), bags._replace(ids=ids))
    return Term(grad, bags)


class OpLookup(Lookup):
    """The lookup of a public op, given each feature's matrix and bags. It is fully traceable."""

    def __init__(
        self, op: Callable[..., Any], forms: Sequence[Form], features: Sequence[tuple[int, Bags]]
    ) -> None:
        self._op, self.forms = op, forms
        self.parts = [(matrix, i) for i, (matrix, _) in enumerate(features)]
        self.weights = [bags.weights for _, bags in features]
        self._bags = [_own_copy(bags) for _, bags in features]

    def run(self, matrices: Sequence[Tensor]) -> Sequence[Tensor]:
        with below_autograd():
            results = self._op(matrices)
        del self._op
        return [results] if isinstance(results, Tensor) else results

    def term(self, part: int, grad: Tensor) -> Term:
        return _term(grad, self._bags[part])

    def weights_gradient(self, result: int, grad: Tensor, matrices: Sequence[Any]) -> Tensor:
        matrix = matrices[self.parts[result][0]]
        return ops._embedding_bag_weights_grad(grad, matrix, *self._bags[result])


class StackOpLookup(OpLookup):
    """The lookup of the op `embedding_stack`, whose features share the one input `bags`."""

    def __init__(
        self, op: Callable[..., Any], forms: Sequence[Form], bags: Bags, layouts: list[str]
    ) -> None:
        super().__init__(op, forms, [(0, bags)])
        self.parts, self._layouts = [(matrix, 0) for matrix in range(len(forms))], layouts

    def term(self, part: int, grad: Tensor) -> Term:
        rows, given = self.forms[part].shape[0], self._bags[0][:3]
        grad, ids, offsets, gains = ops._unstack(grad, rows, *given, self._layouts[part])
        return Term(grad, Bags(ids, offsets, gains, "sum", False, HAS_HOLES))

    def weights_gradient(self, result: int, grad: Tensor, matrices: Sequence[Any]) -> Tensor:
        return ops._embedding_stack_weights_grad(grad, matrices, self._layouts, *self._bags[0][:3])


class _TransformedLookup(ReverseOnly):
    """One feature's lookup under torch.func, which accepts only dense gradients."""

    @staticmethod
    def forward(table: Tensor, *fields: Any) -> Tensor:
        bags = Bags(*fields)
        if bags.mode == UNPOOLED:
            return ops.embedding(table, bags.ids, bags.padding_idx)
        return ops.embedding_bag(table, *bags)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[:4])
        ctx.options = inputs[4:]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        def of_table(grad: Tensor, table: Tensor, ids: Tensor, *arrays: Any) -> Tensor:
            bags = Bags(ids.contiguous(), *arrays, *ctx.options)
            return sum_to_dense([_term(grad, bags)], table.shape)

        def of_weights(grad: Tensor, table: Tensor, *arrays: Any) -> Tensor:
            return ops._embedding_bag_weights_grad(grad, table, *arrays, *ctx.options)

        formulas = (of_table, None, None, of_weights, None, None, None)
        return tuple(
            last_derivative(formula, grad, *ctx.saved_tensors) if formula and needed else None
            for formula, needed in zip(formulas, ctx.needs_input_grad, strict=True)
        )


def look_up_transformed(table: Tensor, bags: Bags) -> Tensor | None:
    """Returns the lookup's result if torch.func is differentiating it, and otherwise None."""
    if torch.compiler.is_compiling():
        return None
    inputs = [each for each in (table, bags.weights) if each is not None and each.requires_grad]
    if any(map(is_tracked_by_torch_func, inputs)):
        return _TransformedLookup.apply(table, *bags)
    return None
