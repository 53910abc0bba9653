"""The one lookup, for any number of tables and features, as autograd records it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._base.bags import UNPOOLED, Bags, Feature, listed
from .._base.library import ops
from .._base.torch_internals import any_requires_grad, direct_apply, direct_call
from .forms import Form, table_gradient
from .terms import Term

_look_up = direct_call(ops._look_up.default)
_MOST_INT32_ROWS = 1 << 31


class _Lookup(torch.autograd.Function):
    """Its inputs are the tables, and then the weights of the features that have some."""

    @staticmethod
    def forward(
        ctx: Any, forms: Sequence[Form], features: Sequence[Feature], *inputs: Tensor
    ) -> tuple[Tensor, ...]:
        tables = inputs[: len(forms)]
        id_type = torch.int32  # which halves the traffic of the ids from here to the update
        for form in forms:
            if form.shape and form.shape[0] > _MOST_INT32_ROWS:
                id_type = torch.int64
        outputs, copies = _look_up(tables, *listed(features), id_type)
        ctx.forms, ctx.options, saved, constants = forms, [], [], []
        for i, (table, bags) in enumerate(features):
            # Only the weights' gradient reads the table. Unsaved, it may change before backward.
            learned = bags.weights is not None and bags.weights.requires_grad
            saved += (
                copies[2 * i],
                copies[2 * i + 1],
                bags.weights,
                tables[table] if learned else None,
            )
            ctx.options.append((table, bags[3:]))
            if not (learned or tables[table].requires_grad):
                constants.append(outputs[i])
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)  # zeros would count as an update of the rows
        if constants:
            ctx.mark_non_differentiable(*constants)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        saved, needed = ctx.saved_tensors, ctx.needs_input_grad
        terms: dict[int, list[Term]] = {}
        results: list[Tensor | None] = [None] * (2 + len(ctx.forms))
        for i, (table, options) in enumerate(ctx.options):
            grad, (ids, offsets, weights, rows) = grads[i], saved[4 * i : 4 * i + 4]
            if weights is not None:
                results.append(None)
            if grad is None:
                continue
            if options[0] == UNPOOLED:
                grad, ids = grad.reshape(ids.numel(), grad.shape[-1]), ids.view(-1)
            bags = Bags(ids, offsets, weights, *options)
            if needed[2 + table]:
                terms.setdefault(table, []).append(Term(grad, bags))
            if rows is not None:
                results[-1] = ops._embedding_bag_weights_grad.default(grad, rows, *bags)
        for table, its_terms in terms.items():
            results[2 + table] = table_gradient(ctx.forms[table], its_terms)
        return tuple(results)


_record = direct_apply(_Lookup)


def read_rows(tables: Sequence[Tensor], features: Sequence[Feature]) -> Sequence[Tensor]:
    """Each feature's result, outside autograd."""
    return _look_up(tables, *listed(features), None)[0]


def look_up(
    tables: Sequence[Tensor], forms: Sequence[Form], features: Sequence[Feature]
) -> Sequence[Tensor]:
    """Each feature's result. `forms` says what kind of gradient each table is to get."""
    inputs, owned = list(tables), list(features)
    for i, (table, bags) in enumerate(features):
        if bags.weights is not None:
            # The op copies the ids. This copy is made here, so that it stays differentiable.
            inputs.append(bags.weights.clone())
            owned[i] = Feature(table, bags._replace(weights=inputs[-1]))
    if torch.is_grad_enabled() and any_requires_grad(*inputs):
        return _record(forms, owned, *inputs)
    return read_rows(tables, features)
