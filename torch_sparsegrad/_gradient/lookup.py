"""The lookup behind every module and op, as autograd records it.

The ops copy the ids and offsets for the backward pass, since their owner may refill them before it,
through NumPy too, which no check would see.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._base.bags import UNPOOLED, Bags, Feature, listed
from .._base.library import ops
from .._base.memory import raise_in_torchs_kind
from .._base.torch_internals import (
    any_requires_grad,
    direct_apply,
    direct_call,
    is_tracked_by_torch_func,
)
from .forms import Form, gradients_of_lookups, table_gradient
from .modes import ReverseOnly, last_derivative
from .terms import Term, sum_to_dense

_look_up = direct_call(ops._look_up.default)
_look_up_many = direct_call(ops._look_up_many.default)


def id_type_for(table_shape: torch.Size) -> torch.dtype:
    """The type of the ids' copies. 32 bits halve their traffic, from here to the update."""
    return torch.int64 if table_shape and table_shape[0] > 1 << 31 else torch.int32


def _own_weights(bags: Bags) -> Bags:
    """This copy is made before the op, so that it stays differentiable."""
    return bags if bags.weights is None else bags._replace(weights=bags.weights.clone())


def _term(grad: Tensor, bags: Bags) -> Term:
    if bags.mode == UNPOOLED:
        ids = bags.ids.view(-1)
        return Term(grad.reshape(ids.shape[0], grad.shape[-1]), bags._replace(ids=ids))
    return Term(grad, bags)


def _table_for_weights(table: Tensor, weights: Tensor | None) -> Tensor | None:
    """Only the weights' gradient reads the table. Unsaved, it may change before backward."""
    return table if weights is not None and weights.requires_grad else None


def _weights_gradient(grad: Tensor, table: Tensor | None, bags: Bags) -> Tensor | None:
    return None if table is None else ops._embedding_bag_weights_grad.default(grad, table, *bags)


class _Lookup(torch.autograd.Function):
    """One feature. The lists of `_ManyLookups` would make a step of 64 bags a quarter slower."""

    @staticmethod
    def forward(ctx: Any, table: Tensor, weights: Tensor | None, form: Form, bags: Bags) -> Tensor:
        out, ids, offsets = _look_up(table, *bags, id_type_for(form.shape))
        ctx.save_for_backward(ids, offsets, weights, table if ctx.needs_input_grad[1] else None)
        ctx.facts = form, bags[3:]
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (ids, offsets, weights, table), (form, options) = ctx.saved_tensors, ctx.facts
        bags = Bags(ids, offsets, weights, *options)
        of_table = None
        if ctx.needs_input_grad[0]:
            of_table = table_gradient(form, [_term(grad, bags)], form.shape[0])
        return of_table, None if table is None else _weights_gradient(grad, table, bags), None, None


class _ManyLookups(torch.autograd.Function):
    """Its inputs are the tables, and then each feature's weights."""

    @staticmethod
    def forward(
        ctx: Any, forms: Sequence[Form], features: Sequence[Feature], *inputs: Tensor
    ) -> tuple[Tensor, ...]:
        tables, id_type = inputs[: len(forms)], id_type_for(max(form.shape for form in forms))
        outputs, copies = _look_up_many(tables, *listed(features), id_type)
        ctx.forms, ctx.features, saved, constants = forms, [], [copies], []
        for out, (t, bags) in zip(outputs, features, strict=True):
            ids, offsets, weights = bags[:3]
            saved += weights, (table := _table_for_weights(tables[t], weights))
            ctx.features.append(
                (t, ids.shape, None if offsets is None else offsets.numel(), bags[3:])
            )
            if table is None and not tables[t].requires_grad:
                constants.append(out)
        ctx.save_for_backward(*saved)
        ctx.mark_non_differentiable(*constants)
        ctx.set_materialize_grads(False)  # zeros would count as an update of the rows
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        copies, *saved = ctx.saved_tensors
        sizes = [
            size for _, shape, count, _ in ctx.features for size in (math.prod(shape), count or 0)
        ]
        parts = copies.split_with_sizes(sizes)
        terms: list[list[Term]] = [[] for _ in ctx.forms]
        of_weights: list[Tensor | None] = [None] * len(grads)
        for i, (t, shape, count, options) in enumerate(ctx.features):
            if (grad := grads[i]) is not None:
                ids, offsets = (
                    (parts[2 * i].view(shape), None) if count is None else parts[2 * i : 2 * i + 2]
                )
                bags = Bags(ids, offsets, saved[2 * i], *options)
                if ctx.needs_input_grad[2 + t]:
                    terms[t].append(_term(grad, bags))
                of_weights[i] = _weights_gradient(grad, saved[2 * i + 1], bags)
        return None, None, *gradients_of_lookups(ctx.forms, terms), *of_weights


class _TransformedLookup(ReverseOnly):
    """One feature, under torch.func, which takes dense gradients alone."""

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
    """The result, if torch.func is differentiating this lookup."""
    if torch.compiler.is_compiling():
        return None
    inputs = [each for each in (table, bags.weights) if each is not None and each.requires_grad]
    if any(map(is_tracked_by_torch_func, inputs)):
        return _TransformedLookup.apply(table, *bags)
    return None


_record, _record_many = direct_apply(_Lookup), direct_apply(_ManyLookups)


def read_rows(table: Tensor, bags: Bags) -> Tensor:
    """The result, outside autograd."""
    try:
        return _look_up(table, *bags, None)[0]
    except RuntimeError as error:
        raise_in_torchs_kind(error)


def look_up(table: Tensor, form: Form, bags: Bags) -> Tensor:
    """The result, whose backward pass gives the table a gradient of this form."""
    bags = bags if bags.weights is None else _own_weights(bags)
    try:
        return _record(table, bags.weights, form, bags)
    except RuntimeError as error:
        raise_in_torchs_kind(error)


def look_up_many(
    tables: Sequence[Tensor], forms: Sequence[Form], features: Sequence[Feature]
) -> Sequence[Tensor]:
    """Each feature's result, from one call of the kernel."""
    weights = [bags.weights for _, bags in features]
    try:
        if not (torch.is_grad_enabled() and any_requires_grad(*tables, *weights)):
            return _look_up_many(tables, *listed(features), None)[0]
        if any(each is not None for each in weights):
            features = [Feature(table, _own_weights(bags)) for table, bags in features]
            weights = [bags.weights for _, bags in features]
        return _record_many(forms, features, *tables, *weights)
    except RuntimeError as error:
        raise_in_torchs_kind(error)
