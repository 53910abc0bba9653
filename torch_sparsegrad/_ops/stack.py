"""The lookup of many features into one matrix."""

from typing import Any

import torch
from torch import Tensor

from .._base.bags import stack_sizes
from .._base.memory import sum_dtype
from .._gradient.forms import announced_form
from .._gradient.stack import look_up_stack
from .lookup import copies_like, require_length
from .registration import differentiable_form, fake, no_gradient, outside_autograd, unknown_size


@fake("embedding_stack")
def _output(
    tables: list[Tensor], layouts: list[str], ids: Tensor, offsets: Tensor | None, *rest: object
) -> Tensor:
    features, columns, _ = stack_sizes(layouts[0])
    batch = ids.shape[0] if offsets is None else (offsets.shape[0] - 1) // features
    return tables[0].new_empty(batch, columns)


@differentiable_form("embedding_stack")
def _(tables: list[Tensor], layouts: list[str], *rest: Any) -> Tensor:
    *arrays, sparse = rest
    require_length(len(tables), sparse_gradient=sparse)
    return look_up_stack(tables, list(map(announced_form, tables, sparse)), layouts, *arrays)


@fake("_look_up_stack")
def _(tables: list[Tensor], layouts: list[str], *rest: Any) -> tuple[Tensor | None, ...]:
    ids, offsets, _, id_type = rest
    return _output(tables, layouts, ids, offsets), *copies_like(id_type, ids, offsets)


@fake("compact_embedding_stack")
def _(rows: list[Tensor], coarse: object, fine: object, sizes: object, *rest: Any) -> Tensor:
    return _output(rows, *rest)


@fake("_embedding_stack_grad")
def _(grad: Tensor, num_rows: int, ids: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    layout, keep_precision = rest[2:]
    rows, dtype = unknown_size(on_meta=0), sum_dtype(grad.dtype) if keep_precision else None
    values = grad.new_empty(rows, stack_sizes(layout)[2], dtype=dtype)
    return values, ids.new_empty(rows, dtype=torch.int64)


@fake("_embedding_stack_dense_grad")
def _(grad: Tensor, num_rows: int, *rest: Any) -> Tensor:
    return grad.new_empty(num_rows, stack_sizes(rest[-1])[2])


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


no_gradient("compact_embedding_stack", "_embedding_stack_weights_grad")
no_gradient("_embedding_stack_grad", "_embedding_stack_dense_grad")
outside_autograd("_look_up_stack")
