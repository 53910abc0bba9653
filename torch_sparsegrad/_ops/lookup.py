"""Fake kernels and gradients for pooled and unpooled lookups, in one table or many."""

from collections.abc import Sequence, Sized
from typing import Any

import torch
from torch import Tensor

from .._base.bags import NO_PADDING, UNPOOLED, Bags, require_mode
from .._base.library import ops
from .._base.memory import sum_dtype
from .._base.torch_internals import allow_batch_of_one
from .._gradient.forms import announced_form
from .._gradient.lookup import OpLookup
from .registration import (
    differentiable_form,
    fake,
    needs_data,
    no_gradient,
    outside_autograd,
    unknown_size,
)


def result_like(table: Tensor, bags: Bags) -> Tensor:
    ids, offsets = bags[:2]
    if bags.mode == UNPOOLED:
        return table.new_empty((*ids.shape, table.shape[1]))
    count = ids.shape[0] if offsets is None else offsets.shape[0] - int(bags.include_last_offset)
    # With no bags, offsets may be empty even under include_last_offset.
    count = 0 if isinstance(count, int) and count < 0 else count
    return table.new_empty(allow_batch_of_one(count), table.shape[1])


fake("embedding_bag")(lambda table, *rest: result_like(table, Bags(*rest[:-1])))
fake("embedding")(lambda table, ids, *rest: result_like(table, Bags(ids)))


needs_data("_make_plan", "_look_up", "_resolved_grad", "_resolved_weights_grad")
no_gradient("_resolved_grad", "_resolved_weights_grad")


@fake("embedding_bag_grad")
def _(grad: Tensor, num_rows: int, ids: Tensor, *rest: object) -> tuple[Tensor, Tensor]:
    rows, dtype = unknown_size(on_meta=0), sum_dtype(grad.dtype) if rest[-1] else grad.dtype
    values = grad.new_empty(rows, grad.shape[1], dtype=dtype)
    return values, ids.new_empty(rows, dtype=torch.int64)


@fake("_embedding_bag_dense_grad")
def _(grad: Tensor, num_rows: int, *rest: object) -> Tensor:
    return grad.new_empty(num_rows, grad.shape[1])


@fake("_embedding_bag_weights_grad")
def _(grad: Tensor, table: Tensor, ids: Tensor, *rest: object) -> Tensor:
    return ids.new_empty(ids.shape, dtype=sum_dtype(table.dtype))


no_gradient("embedding_bag_grad", "_embedding_bag_dense_grad", "_embedding_bag_weights_grad")
fake("_copy_each")(lambda tensors: [each.new_empty(each.shape) for each in tensors])
outside_autograd("_make_plan", "_look_up", "_copy_each")


@differentiable_form("embedding_bag")
def _(table: Tensor, *rest: Any) -> Tensor:
    bags, sparse = Bags(*rest[:-1]), rest[-1]
    require_mode(bags.mode)
    forms = [announced_form(table, sparse)]
    return OpLookup(lambda own: ops.embedding_bag(*own, *rest), forms, [(0, bags)]).record([table])[
        0
    ]


@differentiable_form("embedding")
def _(table: Tensor, ids: Tensor, padding_idx: int | None, sparse: bool) -> Tensor:
    forms, features = [announced_form(table, sparse)], [(0, Bags(ids, padding_idx=padding_idx))]
    lookup = OpLookup(lambda own: ops.embedding(*own, ids, padding_idx), forms, features)
    return lookup.record([table])[0]


def require_length(length: int, **lists: Sized) -> None:
    for name, values in lists.items():
        if len(values) != length:
            raise ValueError(f"{name} has {len(values)} entries, but must have {length}")


def features_of(
    tables: list[Tensor], feature_tables: list[int], *rest: list
) -> list[tuple[int, Bags]]:
    """Parses embedding_bag_collection's arguments into each feature's table position and bags."""
    ids, offsets, weights, modes, with_last, padding, sparse = rest
    require_length(len(tables), modes=modes, padding_idx=padding, sparse_gradient=sparse)
    require_length(len(feature_tables), ids=ids, offsets=offsets, weights=weights)
    require_length(len(feature_tables), include_last_offset=with_last)
    features = []
    for i, t in enumerate(feature_tables):
        if not 0 <= t < len(tables):
            raise ValueError(f"feature_tables[{i}] is {t}, but there are {len(tables)} tables")
        require_mode(modes[t])
        skipped = None if padding[t] == NO_PADDING else padding[t]
        features.append((t, Bags(ids[i], offsets[i], weights[i], modes[t], with_last[i], skipped)))
    return features


@fake("embedding_bag_collection")
def _(tables: list[Tensor], *rest: list) -> list[Tensor]:
    return [result_like(tables[table], bags) for table, bags in features_of(tables, *rest)]


@differentiable_form("embedding_bag_collection")
def _(tables: list[Tensor], *rest: list) -> Sequence[Tensor]:
    features, forms = features_of(tables, *rest), list(map(announced_form, tables, rest[-1]))
    lookup = OpLookup(lambda own: ops.embedding_bag_collection(own, *rest), forms, features)
    return list(lookup.record(tables))
