"""The pooled lookup of many tables and features."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._library import ops
from .._torch_internals import below_autograd, direct_apply, direct_call
from .lookup import layout_of, lookup_shape, weights_gradient
from .registration import differentiable_form, fake
from .table_gradient import form_of, table_gradient
from .terms import Term

_collection = direct_call(ops.embedding_bag_collection.default)


@fake("embedding_bag_collection")
def _(
    tables: Any,
    feature_tables: Any,
    ids: Any,
    offsets: Any,
    weights: Any,
    modes: Any,
    closed: Any,
    *rest: Any,
) -> list[Tensor]:
    return [
        lookup_shape(tables[table], ids[i], offsets[i], None, "", closed[i])
        for i, table in enumerate(feature_tables)
    ]


class _CollectionLookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rest: Any, *tables_and_weights: Any) -> tuple[Tensor, ...]:
        feature_tables, ids, offsets, modes, closed, padding, sparse, fused = rest
        tables, weights = tables_and_weights[: len(modes)], tables_and_weights[len(modes) :]
        with below_autograd():
            outputs = _collection(
                tables, feature_tables, ids, offsets, weights, modes, closed, padding, sparse
            )
        ctx.forms = list(map(form_of, tables, sparse, fused))
        ctx.features = []
        saved: list[Tensor | None] = []
        constants = []
        for i, t in enumerate(feature_tables):
            ctx.features.append((t, layout_of(modes[t], closed[i], padding[t])))
            weighted = weights[i] is not None and weights[i].requires_grad
            saved += (ids[i], offsets[i], weights[i], tables[t] if weighted else None)
            if not (weighted or tables[t].requires_grad):
                constants.append(outputs[i])
        ctx.mark_non_differentiable(*constants)
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)  # zeros would count as an update of the rows
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        saved = ctx.saved_tensors
        terms: list[list[Term]] = [[] for _ in ctx.forms]
        weight_grads: list[Tensor | None] = [None] * len(grads)
        for i, (t, layout) in enumerate(ctx.features):
            if (grad := grads[i]) is not None:
                ids, offsets, weights, table = saved[4 * i : 4 * i + 4]
                terms[t].append(Term(grad, ids, offsets, weights, layout))
                if table is not None:
                    weight_grads[i] = weights_gradient(terms[t][-1], table)
        table_grads = [
            table_gradient(form, its_terms) if its_terms and needed else None
            for form, its_terms, needed in zip(
                ctx.forms, terms, ctx.needs_input_grad[1:], strict=False
            )
        ]
        return None, *table_grads, *weight_grads


_apply_collection = direct_apply(_CollectionLookup)


@differentiable_form("embedding_bag_collection")
def embedding_bag_collection(
    tables: Sequence[Tensor],
    feature_tables: Sequence[int],
    ids: Sequence[Tensor],
    offsets: Sequence[Tensor | None],
    weights: Sequence[Tensor | None],
    modes: Sequence[str],
    include_last_offset: Sequence[bool],
    padding_idx: Sequence[int],
    sparse: Sequence[bool],
    fused: Sequence[bool] = (),
) -> list[Tensor]:
    """As `embedding_bag` is, for many tables."""
    if len(modes) != len(tables):
        raise ValueError(f"modes has {len(modes)} entries, but must have {len(tables)}")
    fused = fused or [False] * len(tables)
    rest = (feature_tables, ids, offsets, modes, include_last_offset, padding_idx, sparse, fused)
    return list(_apply_collection(rest, *tables, *weights))
