"""The lookups, pooled or not, of one table or many."""

from collections.abc import Sequence, Sized
from typing import Any

import torch
from torch import Tensor

from .._base.bags import MODES, NO_PADDING, UNPOOLED, Bags, Feature, require_mode
from .._base.memory import sum_dtype
from .._gradient.forms import announced_form
from .._gradient.lookup import look_up, look_up_many
from .registration import differentiable_form, fake, no_gradient, outside_autograd, unknown_size


@fake("embedding_bag")
def pooled_shape(
    table: Tensor,
    ids: Tensor,
    offsets: Tensor | None = None,
    weights: Tensor | None = None,
    mode: str = "mean",
    include_last_offset: bool = False,
    *rest: object,
) -> Tensor:
    bags = ids.shape[0] if offsets is None else offsets.shape[0] - int(include_last_offset)
    return table.new_empty(bags, table.shape[1])


@fake("embedding")
def _unpooled_shape(table: Tensor, ids: Tensor, *rest: object) -> Tensor:
    return table.new_empty((*ids.shape, table.shape[1]))


def _shape_of(table: Tensor, bags: Bags) -> Tensor:
    return (_unpooled_shape if bags.mode == UNPOOLED else pooled_shape)(table, *bags)


@fake("_look_up")
def _(table: Tensor, *rest: Any) -> tuple[Tensor | None, ...]:
    bags, id_type = Bags(*rest[:-1]), rest[-1]
    copies = [
        None if each is None or id_type is None else each.new_empty(each.shape, dtype=id_type)
        for each in (bags.ids, bags.offsets)
    ]
    return _shape_of(table, bags), *copies


@fake("_look_up_many")
def _(
    tables: list[Tensor], arrays: list[Tensor], layouts: list[int], id_type: torch.dtype | None
) -> tuple[list[Tensor], Tensor | None]:
    outputs, copied = [], 0
    for i in range(len(layouts) // 4):
        ids, offsets, weights = arrays[3 * i : 3 * i + 3]
        table, mode, last = layouts[4 * i : 4 * i + 3]
        bags = Bags(ids, offsets, weights, (*MODES, UNPOOLED)[mode], bool(last))
        outputs.append(_shape_of(tables[table], bags))
        copied += ids.numel() + (0 if offsets is None else offsets.numel())
    return outputs, None if id_type is None else arrays[0].new_empty(copied, dtype=id_type)


@fake("embedding_bag_grad")
def _(grad: Tensor, num_rows: int, ids: Tensor, *rest: object) -> tuple[Tensor, Tensor]:
    keep_precision = len(rest) == 6 and rest[5]
    rows = unknown_size(on_meta=0)
    values = grad.new_empty(
        rows, grad.shape[1], dtype=sum_dtype(grad.dtype) if keep_precision else None
    )
    return values, ids.new_empty(rows, dtype=torch.int64)


@fake("_embedding_bag_dense_grad")
def _(grad: Tensor, num_rows: int, *rest: object) -> Tensor:
    return grad.new_empty(num_rows, grad.shape[1])


@fake("_embedding_bag_weights_grad")
def _(grad: Tensor, table: Tensor, ids: Tensor, *rest: object) -> Tensor:
    return ids.new_empty(ids.shape, dtype=sum_dtype(table.dtype))


no_gradient("embedding_bag_grad", "_embedding_bag_dense_grad", "_embedding_bag_weights_grad")
outside_autograd("_look_up", "_look_up_many")


@differentiable_form("embedding_bag")
def _(
    table: Tensor,
    ids: Tensor,
    offsets: Tensor | None = None,
    weights: Tensor | None = None,
    mode: str = "mean",
    include_last_offset: bool = False,
    padding_idx: int | None = None,
    sparse: bool = False,
) -> Tensor:
    require_mode(mode)
    bags = Bags(ids, offsets, weights, mode, include_last_offset, padding_idx)
    return look_up(table, announced_form(table, sparse), bags)


@differentiable_form("embedding")
def _(table: Tensor, ids: Tensor, padding_idx: int | None = None, sparse: bool = False) -> Tensor:
    bags = Bags(ids, mode=UNPOOLED, padding_idx=padding_idx)
    return look_up(table, announced_form(table, sparse), bags)


def require_length(length: int, **lists: Sized) -> None:
    for name, values in lists.items():
        if len(values) != length:
            raise ValueError(f"{name} has {len(values)} entries, but must have {length}")


def _features_of(
    tables: list[Tensor],
    feature_tables: list[int],
    ids: list[Tensor],
    offsets: list[Tensor | None],
    weights: list[Tensor | None],
    modes: list[str],
    with_last: list[bool],
    padding: list[int],
    sparse: list[bool],
) -> list[Feature]:
    """From the arguments of embedding_bag_collection."""
    require_length(len(tables), modes=modes, padding_idx=padding, sparse_gradient=sparse)
    require_length(
        len(feature_tables),
        ids=ids,
        offsets=offsets,
        weights=weights,
        include_last_offset=with_last,
    )
    features = []
    for i, t in enumerate(feature_tables):
        if not 0 <= t < len(tables):
            raise ValueError(f"feature_tables[{i}] is {t}, but there are {len(tables)} tables")
        require_mode(modes[t])
        skipped = None if padding[t] == NO_PADDING else padding[t]
        features.append(
            Feature(t, Bags(ids[i], offsets[i], weights[i], modes[t], with_last[i], skipped))
        )
    return features


@fake("embedding_bag_collection")
def _(tables: list[Tensor], *rest: list) -> list[Tensor]:
    return [pooled_shape(tables[table], *bags) for table, bags in _features_of(tables, *rest)]


@differentiable_form("embedding_bag_collection")
def _(tables: list[Tensor], *rest: list) -> Sequence[Tensor]:
    features = _features_of(tables, *rest)
    return list(look_up_many(tables, list(map(announced_form, tables, rest[-1])), features))
