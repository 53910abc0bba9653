"""The lookups, pooled or not, of one table or many."""

from collections.abc import Sequence, Sized

import torch
from torch import Tensor

from .._base.bags import MODES, NO_PADDING, UNPOOLED, Bags, Feature, require_mode
from .._base.memory import sum_dtype
from .._gradient.forms import announced_form
from .._gradient.lookup import look_up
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


@fake("_look_up")
def _(
    tables: list[Tensor], arrays: list[Tensor], layouts: list[int], id_type: torch.dtype | None
) -> tuple[list[Tensor], list[Tensor | None]]:
    outputs: list[Tensor] = []
    copies: list[Tensor | None] = []
    for i in range(len(layouts) // 4):
        ids, offsets = arrays[3 * i : 3 * i + 2]
        table, mode, include_last_offset = layouts[4 * i : 4 * i + 3]
        if mode == len(MODES):
            outputs.append(_unpooled_shape(tables[table], ids))
        else:
            last = bool(include_last_offset)
            outputs.append(pooled_shape(tables[table], ids, offsets, include_last_offset=last))
        if id_type is not None:
            copies.append(ids.new_empty(ids.shape, dtype=id_type))
            copies.append(None if offsets is None else ids.new_empty(offsets.shape).int())
    return outputs, copies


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
outside_autograd("_look_up")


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
    return look_up([table], [announced_form(table, sparse)], [Feature(0, bags)])[0]


@differentiable_form("embedding")
def _(table: Tensor, ids: Tensor, padding_idx: int | None = None, sparse: bool = False) -> Tensor:
    bags = Bags(ids, mode=UNPOOLED, padding_idx=padding_idx)
    return look_up([table], [announced_form(table, sparse)], [Feature(0, bags)])[0]


def _require_length(length: int, **lists: Sized) -> None:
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
    _require_length(len(tables), modes=modes, padding_idx=padding, sparse_gradient=sparse)
    _require_length(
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
    return list(look_up(tables, list(map(announced_form, tables, rest[-1])), features))
