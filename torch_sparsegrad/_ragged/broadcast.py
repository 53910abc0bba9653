"""Broadcasting between ragged and plain operands."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._base.library import ops
from .layout import Parts, common_splits, rows_below
from .levels import Levels, parts_of


def _aligned(reference: Parts, operand: Parts) -> Parts:
    """Returns the operand's values, lined up with the reference's, and the splits they share.

    Dimensions are matched from the right, and a dimension of size 1 stretches along a ragged one.
    """
    (values, splits), (other, other_splits) = reference, operand
    missing = values.dim() + len(splits) - other.dim() - len(other_splits)
    if not other_splits and other.dim() < values.dim():
        return other, splits
    if missing < 0 or (missing > 0 and other_splits):
        raise ValueError(
            f"the operands have {values.dim() + len(splits)} and "
            f"{other.dim() + len(other_splits)} dimensions, which do not broadcast"
        )
    other = other[(None,) * missing]
    shared = [common_splits(a, b) for a, b in zip(splits, other_splits, strict=False)]
    for level in range(len(shared), len(splits)):
        rows = splits[level].shape[0] - 1
        if other.shape[1] != 1 or (not other_splits and other.shape[0] not in (1, rows)):
            raise ValueError(
                f"an operand has sizes {other.shape[0]} and {other.shape[1]} at dimensions {level} "
                f"and {level + 1}, but the other has {rows} ragged rows there"
            )
        other = other[:, 0]
        if other_splits or other.shape[0] != 1:
            other = ops.ragged_expand(other, splits[level], rows_below(values, splits, level))
    return other, shared + splits[len(shared) :]


def _as_operand(given: Any) -> Any:
    """Converts a NumPy scalar to a Python number, and a NumPy array to a Tensor."""
    if isinstance(given, (int, float, Tensor, Levels)) or not hasattr(given, "__array_interface__"):
        return given
    return given.item() if given.ndim == 0 else torch.as_tensor(given)


def is_operand(given: Any) -> bool:
    return isinstance(_as_operand(given), (int, float, complex, Tensor, Levels))


def elementwise(
    function: Callable[..., Any], arguments: Sequence[Any], keywords: dict[str, Any]
) -> Any:
    """Calls `function` on the arguments' flat values, broadcast. At least one must be ragged."""
    given = [_as_operand(each) for each in (*arguments, *keywords.values())]
    deepest = next(each for each in given if isinstance(each, Levels))
    for each in given:
        if isinstance(each, Levels) and len(parts_of(each)[1]) > len(parts_of(deepest)[1]):
            deepest = each
    values, splits = parts_of(deepest)
    flat = []
    for each in given:
        if each is deepest:
            flat.append(values)
        elif isinstance(each, (Tensor, Levels)):
            aligned, splits = _aligned((values, splits), parts_of(each))
            flat.append(aligned)
        else:
            flat.append(each)
    named = dict(zip(keywords, flat[len(arguments) :], strict=True))
    return deepest._wrap(function(*flat[: len(arguments)], **named), splits)
