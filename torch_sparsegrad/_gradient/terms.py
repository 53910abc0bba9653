"""A table's gradient as a list of terms, one for each lookup, and the ways to sum them."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._base.bags import UNPOOLED, Bags, Resolved
from .._base.library import ops
from .._base.memory import sum_dtype
from .._base.torch_internals import coo_parts, make_coo


class Term(NamedTuple):
    """One lookup's share of a table's gradient: the gradient of the lookup's result, and its bags.

    `grad` usually has one row for each bag. If `bags` is None, `grad` is a dense gradient of the
    whole table. If `bags` is an unpooled vector of ids, the term is a sparse gradient of those
    rows. With a stack's resolved bags, `grad` has a row for each sample, and the bags record which
    columns belong to each.
    """

    grad: Tensor
    bags: Bags | Resolved | None = None

    def rows(self) -> Tensor:
        """Returns the row ids of a sparse term."""
        assert isinstance(self.bags, Bags)
        return self.bags.ids

    def to(self, device: torch.device, dtype: torch.dtype, shape: Sequence[int]) -> "Term":
        """Converts the term's device and type. Bags cannot move, so it is first summed by row."""
        if self.bags is None:
            return Term(self.grad.to(device, dtype))
        summed = sum_to_rows([self], shape, keep_precision=True)
        return Term(summed.grad.to(device, dtype), Bags(summed.rows().to(device)))

    def pooled(self) -> tuple[Tensor, Bags]:
        """Returns the term as the gradient ops take it: a matrix, and bags with a pooling mode."""
        grad, bags = self
        assert isinstance(bags, Bags)
        if bags.mode == UNPOOLED:
            bags = bags._replace(ids=bags.ids[:, None], mode="sum")
        return grad.flatten(1) if grad.dim() > 1 else grad[:, None], bags


def term_of(gradient: Tensor) -> Term:
    """Returns a dense or sparse COO gradient as a term."""
    if gradient.layout == torch.strided:
        return Term(gradient)
    if not gradient.is_sparse or gradient.sparse_dim() != 1:
        # `zero_()` leaves a COO tensor with no entries, which is accepted at any sparse_dim.
        if gradient.is_sparse and coo_parts(gradient)[1].shape[0] == 0:
            return no_rows(gradient, gradient.dtype)
        found = f"sparse_dim {gradient.sparse_dim()}" if gradient.is_sparse else gradient.layout
        raise ValueError(
            f"a sparse gradient must be COO and sparse in its rows alone, but has {found}; "
            "to_sparse(1) makes one"
        )
    indices, values = coo_parts(gradient)
    return Term(values, Bags(indices[0]))


def any_dense(terms: Sequence[Term]) -> bool:
    return any(term.bags is None for term in terms)


def sum_terms(terms: Sequence[Term], table: Tensor) -> Term:
    """Sums terms into one: dense if any term is dense, or else distinct rows in full precision."""
    if not terms:
        return no_rows(table, sum_dtype(table.dtype))
    if any_dense(terms):
        return Term(sum_to_dense(terms, table.shape))
    return sum_to_rows(terms, table.shape, keep_precision=True)


def sum_to_rows(terms: Sequence[Term], shape: Sequence[int], keep_precision: bool) -> Term:
    """Sums one or more terms, none of them dense, into a term of distinct, ascending rows."""
    summed, keep_precision = [], keep_precision or len(terms) > 1
    for term in terms:
        if isinstance(term.bags, Resolved):
            values, rows = ops._resolved_grad(term.grad, *term.bags, False, keep_precision)
        else:
            grad, bags = term.pooled()
            values, rows = ops.embedding_bag_grad.default(grad, shape[0], *bags, keep_precision)
        values = values if len(shape) == 2 else values.view(rows.shape[0], *shape[1:])
        summed.append(Term(values, Bags(rows)))
    return merge_rows(summed, shape[0])


def merge_rows(terms: Sequence[Term], num_rows: int) -> Term:
    """Sums terms that each have distinct, ascending rows into one such term."""
    if len(terms) == 1:
        return terms[0]
    rows, values = torch.cat([t.rows() for t in terms]), torch.cat([t.grad for t in terms])
    values, rows = ops.coalesce.default(rows, values, num_rows)
    return Term(values, Bags(rows))


def sum_to_dense(terms: Sequence[Term], shape: Sequence[int]) -> Tensor:
    """Sums one or more terms into a new dense tensor."""
    total: Tensor | None = None
    for term in terms:
        if term.bags is None:
            dense = term.grad.clone() if total is None else term.grad
        elif isinstance(term.bags, Resolved):
            dense = ops._resolved_grad(term.grad, *term.bags, True, False)[0]
        else:
            grad, bags = term.pooled()
            dense = ops._embedding_bag_dense_grad.default(grad, shape[0], *bags).view(shape)
        total = dense if total is None else total + dense
    assert total is not None
    return total


def sum_to_coo(terms: Sequence[Term], shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    summed = sum_to_rows(terms, shape, keep_precision=False)
    return make_coo(summed.rows()[None], summed.grad.to(dtype), shape, coalesced=True)


def no_rows(table: Tensor, dtype: torch.dtype) -> Term:
    values = torch.empty(0, *table.shape[1:], dtype=dtype, device=table.device)
    return Term(values, Bags(torch.empty(0, dtype=torch.int64, device=table.device)))
