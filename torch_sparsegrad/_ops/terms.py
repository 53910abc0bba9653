"""A table's gradient as a list of terms, and their sum."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._library import ops
from .._memory import sum_dtype
from .._torch_internals import coo_parts, make_coo

MODES = ("sum", "mean", "sqrt_n")
NO_PADDING = -1

# The index of the mode in MODES, include_last_offset and padding_idx.
Layout = tuple[int, int, int]
PLAIN: Layout = (0, 0, NO_PADDING)


class Term(NamedTuple):
    """Dense (no ids), rows (a vector of ids alone), or the gradient of pooled bags."""

    grad: Tensor
    ids: Tensor | None = None
    offsets: Tensor | None = None
    weights: Tensor | None = None
    layout: Layout = PLAIN

    def rows(self) -> Tensor:
        """The ids of a term that is not dense."""
        assert self.ids is not None
        return self.ids

    def bag_arguments(self) -> tuple[object, ...]:
        ids = self.rows()
        mode, closed, padding = self.layout
        ids = ids[:, None] if self.offsets is None and ids.dim() == 1 else ids
        padding_idx = None if padding == NO_PADDING else padding
        return ids, self.offsets, self.weights, MODES[mode], bool(closed), padding_idx

    def to(self, device: torch.device, dtype: torch.dtype) -> "Term":
        ids, offsets, weights = (None if each is None else each.to(device) for each in self[1:4])
        return Term(self.grad.to(device, dtype), ids, offsets, weights, self.layout)

    def flat_grad(self) -> Tensor:
        return self.grad.flatten(1) if self.grad.dim() > 1 else self.grad[:, None]


def term_of(gradient: Tensor) -> Term:
    """The term of a dense or sparse COO gradient."""
    if gradient.layout == torch.strided:
        return Term(gradient)
    if not gradient.is_sparse or gradient.sparse_dim() != 1:
        if gradient.is_sparse and coo_parts(gradient)[1].shape[0] == 0:  # as zero_() leaves one
            values = coo_parts(gradient)[1].new_empty(0, *gradient.shape[1:])
            return Term(values, values.new_empty(0, dtype=torch.int64))
        found = f"sparse_dim {gradient.sparse_dim()}" if gradient.is_sparse else gradient.layout
        raise ValueError(
            f"a sparse gradient must be COO and sparse in its rows alone, but has {found}; "
            "to_sparse(1) makes one"
        )
    indices, values = coo_parts(gradient)
    return Term(values, indices[0])


def any_dense(terms: Sequence[Term]) -> bool:
    return any(term.ids is None for term in terms)


def sum_terms(terms: Sequence[Term], table: Tensor) -> Term:
    """One term: dense if any is, and otherwise of distinct rows, in full precision."""
    if not terms:
        return no_rows(table)
    if any_dense(terms):
        return Term(sum_to_dense(terms, table.shape))
    return sum_to_rows(terms, table.shape, keep_precision=True)


def sum_to_rows(terms: Sequence[Term], shape: Sequence[int], keep_precision: bool) -> Term:
    """Distinct, ascending rows. No term is dense, and there is one at least."""
    summed = []
    for term in terms:
        values, rows = ops.embedding_bag_grad.default(
            term.flat_grad(), shape[0], *term.bag_arguments(), keep_precision or len(terms) > 1
        )
        summed.append((values if len(shape) == 2 else values.view(rows.shape[0], *shape[1:]), rows))
    return Term(*merge_rows(summed, shape[0]))


def merge_rows(parts: Sequence[tuple[Tensor, Tensor]], num_rows: int) -> tuple[Tensor, Tensor]:
    """The sum of several (values, distinct ascending rows)."""
    if len(parts) == 1:
        return parts[0]
    values, rows = zip(*parts, strict=True)
    return ops.coalesce.default(torch.cat(rows), torch.cat(values), num_rows)


def sum_to_dense(terms: Sequence[Term], shape: Sequence[int]) -> Tensor:
    """A new tensor. There is one term at least."""
    total: Tensor | None = None
    for term in terms:
        if term.ids is None:
            dense = term.grad.clone() if total is None else term.grad
        else:
            dense = ops._embedding_bag_dense_grad.default(
                term.flat_grad(), shape[0], *term.bag_arguments()
            ).view(shape)
        total = dense if total is None else total + dense
    assert total is not None
    return total


def sum_to_coo(terms: Sequence[Term], shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    summed = sum_to_rows(terms, shape, keep_precision=False)
    return make_coo(summed.rows()[None], summed.grad.to(dtype), shape, coalesced=True)


def no_rows(table: Tensor) -> Term:
    values = torch.empty(0, *table.shape[1:], dtype=sum_dtype(table.dtype), device=table.device)
    return Term(values, torch.empty(0, dtype=torch.int64, device=table.device))
