"""Fake kernels and gradients for a stack's lookup of many features into one output matrix."""

from typing import Any

import torch
from torch import Tensor

from .._base.bags import Bags
from .._base.library import ops
from .._base.memory import sum_dtype
from .._base.torch_internals import allow_batch_of_one
from .._gradient.forms import announced_form
from .._gradient.lookup import StackOpLookup
from .lookup import require_length
from .registration import differentiable_form, fake, no_gradient


def _sizes(layout: str, ids: Tensor, offsets: Tensor | None) -> tuple[Any, int, int]:
    """Returns the batch size, the output's column count, and the width of the layout's matrix."""
    features, columns, width = map(int, layout.partition("\n")[0].split()[1:])
    batch = ids.shape[0] if offsets is None else (offsets.shape[0] - 1) // features
    return allow_batch_of_one(batch), columns, width


@fake("embedding_stack")
def _output(
    tables: list[Tensor], layouts: list[str], ids: Tensor, offsets: Tensor | None, *rest: object
) -> Tensor:
    return tables[0].new_empty(_sizes(layouts[0], ids, offsets)[:2])


@differentiable_form("embedding_stack")
def _(tables: list[Tensor], layouts: list[str], *rest: Any) -> Tensor:
    *arrays, sparse = rest
    require_length(len(tables), sparse_gradient=sparse)
    forms, bags = list(map(announced_form, tables, sparse)), Bags(*arrays)
    return StackOpLookup(
        lambda own: ops.embedding_stack(own, layouts, *rest), forms, bags, layouts
    ).record(tables)[0]


@fake("compact_embedding_stack")
def _(rows: list[Tensor], coarse: object, fine: object, sizes: object, *rest: Any) -> Tensor:
    return _output(rows, *rest)


@fake("stored_embedding_stack")
def _(rows: list[Tensor], coarse: object, fine: object, sizes: object, *rest: Any) -> Tensor:
    like, _, *arguments = rest
    return _output(like, *arguments)


@fake("_unstack")
def _(grad: Tensor, num_rows: int, ids: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    offsets, _, layout = rest
    batch, _, width = _sizes(layout, ids, offsets)
    bags = batch * layout.strip().count("\n")
    rows, starts = (ids.new_empty(size, dtype=torch.int64) for size in (ids.numel(), bags))
    gains = grad.new_empty(ids.numel(), dtype=sum_dtype(grad.dtype))
    return grad.new_empty(bags, width), rows, starts, gains


@fake("_embedding_stack_weights_grad")
def _(grad: Tensor, tables: object, layouts: object, ids: Tensor, *rest: object) -> Tensor:
    return ids.new_empty(ids.shape, dtype=sum_dtype(grad.dtype))


@fake("join_features")
def _(
    ids: list[Tensor], offsets: list[Tensor | None], with_last: list[bool], names: object
) -> tuple[Tensor, Tensor]:
    batch = ids[0].shape[0] if offsets[0] is None else offsets[0].shape[0] - int(with_last[0])
    joined = ids[0].new_empty(sum(each.numel() for each in ids), dtype=torch.int64)
    return joined, joined.new_empty(len(ids) * batch + 1)


no_gradient("compact_embedding_stack", "stored_embedding_stack")
no_gradient("_embedding_stack_weights_grad", "_unstack")
