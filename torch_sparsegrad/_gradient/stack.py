"""A stack's lookup, as autograd records it. Each matrix's term holds the whole input."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._base.bags import Bags
from .._base.library import ops
from .._base.memory import raise_in_torchs_kind
from .._base.torch_internals import any_requires_grad, direct_apply, direct_call
from .forms import Form, gradients_of_lookups
from .lookup import id_type_for
from .terms import Term

_look_up = direct_call(ops._look_up_stack.default)


class _StackLookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], weights: Tensor | None, *tables: Tensor) -> Tensor:
        forms, layouts, ids, offsets = call
        id_type = id_type_for(max([form.shape for form in forms]))
        out, ids, offsets = _look_up(tables, layouts, ids, offsets, weights, id_type)
        learns_weights = weights is not None and weights.requires_grad
        ctx.save_for_backward(ids, offsets, weights, *(tables if learns_weights else ()))
        ctx.facts = forms, layouts
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (ids, offsets, weights, *tables), (forms, layouts) = ctx.saved_tensors, ctx.facts
        arrays = ids, offsets, weights
        terms = [
            [Term(grad, Bags(*arrays, layout, True))] if needed else []
            for layout, needed in zip(layouts, ctx.needs_input_grad[2:], strict=True)
        ]
        of_tables = gradients_of_lookups(forms, terms)
        if not tables:
            return None, None, *of_tables
        return None, ops._embedding_stack_weights_grad(grad, tables, layouts, *arrays), *of_tables


_record = direct_apply(_StackLookup)


def look_up_stack(
    tables: Sequence[Tensor],
    forms: Sequence[Form],
    layouts: Sequence[str],
    ids: Tensor,
    offsets: Tensor | None,
    weights: Tensor | None,
) -> Tensor:
    """The result, whose backward pass gives each matrix a gradient of its form."""
    try:
        if not (torch.is_grad_enabled() and any_requires_grad(*tables, weights)):
            return _look_up(tables, layouts, ids, offsets, weights, None)[0]
        own_weights = None if weights is None else weights.clone()
        return _record((forms, layouts, ids, offsets), own_weights, *tables)
    except RuntimeError as error:
        raise_in_torchs_kind(error)
