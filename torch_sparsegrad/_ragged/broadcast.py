"""Broadcasting between ragged and plain operands."""

from torch import Tensor

from .._base.library import ops
from .layout import Parts, common_splits, rows_below


def broadcast(first: Parts, second: Parts) -> tuple[Tensor, Tensor, list[Tensor]]:
    """The flat values of both, aligned for an elementwise function, and the splits they share.

    Dimensions are matched from the right, and one of size 1 stretches along a ragged one.
    """
    if len(first[1]) < len(second[1]):
        theirs, mine, splits = broadcast(second, first)
        return mine, theirs, splits
    (values, splits), (other, other_splits) = first, second
    missing = values.dim() + len(splits) - other.dim() - len(other_splits)
    if not other_splits and other.dim() < values.dim():
        return values, other, splits
    if missing < 0 or (missing > 0 and other_splits):
        raise ValueError(
            f"the operands have {values.dim() + len(splits)} and "
            f"{other.dim() + len(other_splits)} dimensions, which do not broadcast"
        )
    other = other[(None,) * missing]
    shared = [common_splits(a, b) for a, b in zip(splits, other_splits, strict=False)]
    for level in range(len(shared), len(splits)):
        rows = splits[level].shape[0] - 1
        if other.shape[1] != 1 or other.shape[0] not in (1, rows):
            raise ValueError(
                f"an operand has sizes {other.shape[0]} and {other.shape[1]} at dimensions {level} "
                f"and {level + 1}, but the other has {rows} ragged rows there"
            )
        other = other[:, 0]
        if other.shape[0] != 1:
            other = ops.ragged_expand(other, splits[level], rows_below(values, splits, level))
    return values, other, shared + splits[len(shared) :]
