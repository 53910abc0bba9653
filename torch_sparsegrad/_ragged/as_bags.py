"""Ragged or jagged ids and weights, as the plain tensors that a lookup takes."""

from collections.abc import Callable

import torch
from torch import Tensor

from .._base.bags import Bags
from .._base.torch_internals import jagged_like
from .layout import common_splits
from .levels import typed_if_empty
from .tensor import MaybeRagged, RaggedTensor


def _one_level(name: str, bags: MaybeRagged) -> RaggedTensor | None:
    """Returns ragged or jagged bags as a RaggedTensor of rank 1, and None for a plain tensor."""
    if isinstance(bags, Tensor):
        return RaggedTensor.from_nested(bags) if bags.is_nested else None
    if not isinstance(bags, RaggedTensor):
        raise TypeError(f"{name} is a {type(bags).__name__}, but must be a Tensor or ragged")
    if bags.ragged_rank != 1:
        raise ValueError(
            f"{name} has ragged rank {bags.ragged_rank}, but must have 1; pass .values"
        )
    return bags


def plain_bags(given: Bags) -> Bags:
    """Turns ragged or jagged ids and weights, as a caller passed them, into vectors and offsets."""
    ids = _one_level("input", given.ids)
    weights = None if given.weights is None else _one_level("per_sample_weights", given.weights)
    if ids is None:
        if weights is not None:
            raise TypeError(
                "per_sample_weights is ragged, but input is not; make both ragged, or neither"
            )
        return given
    if given.offsets is not None:
        raise ValueError("offsets is given, but ragged input has its own; leave offsets out")
    splits, flat_weights = ids.row_splits, given.weights
    if weights is not None:
        splits, flat_weights = common_splits(splits, weights.row_splits), weights.flat_values
    return Bags(
        typed_if_empty(ids.flat_values), splits, flat_weights, given.mode, True, given.padding_idx
    )


def map_ids(ids: MaybeRagged, look_up: Callable[[Tensor], Tensor]) -> MaybeRagged:
    """Looks up the plain ids within any kind of input, and gives the rows its structure."""
    if isinstance(ids, RaggedTensor):
        return ids.with_flat_values(look_up(typed_if_empty(ids.flat_values)))
    if not isinstance(ids, Tensor):
        raise TypeError(f"input is a {type(ids).__name__}, but must be a Tensor or ragged")
    return jagged_like(ids, look_up(ids.values())) if ids.layout == torch.jagged else look_up(ids)
