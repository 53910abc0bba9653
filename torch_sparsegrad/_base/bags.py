"""Bags of ids: the sparse matrix by which a lookup multiplies its table. See csrc/core/bags.h."""

from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor

MODES = ("sum", "mean", "sqrt_n")
UNPOOLED = "unpooled"  # each id is a bag of its own, and the ids have any shape
NO_PADDING = -1  # stands for padding_idx=None in an op's list of ints
# A padding_idx which says that the ids are rows that a hash index has found. A negative row then
# marks padding, or a key that has no row.
HAS_HOLES = -(2**31)
_MODE_NUMBERS = {mode: number for number, mode in enumerate((*MODES, UNPOOLED))}
_RESOLVED = len(_MODE_NUMBERS)


class Bags(NamedTuple):
    """One lookup's ids and pooling options. The fields are in the order of the ops' arguments."""

    ids: Tensor
    offsets: Tensor | None = None
    weights: Tensor | None = None
    mode: str = UNPOOLED
    include_last_offset: bool = False
    padding_idx: int | None = None


class Resolved(NamedTuple):
    """A reference to bags that a module's lookup has checked, copied and mapped to rows.

    The bags stay in C++, as the ResolvedBags of csrc/ops/plan.h. `part` selects the bags of one
    feature, or of one of a stack's matrices.
    """

    handle: Tensor
    part: int


def require_mode(mode: str) -> None:
    if mode not in MODES:
        raise ValueError(f"mode is {mode!r}, but must be 'sum', 'mean' or 'sqrt_n'")


def as_numbers(mode: str, include_last_offset: bool, padding: int | None) -> tuple[int, int, int]:
    """Encodes the pooling options as the three ints that the private ops take."""
    if mode not in _MODE_NUMBERS:
        require_mode(mode)
    if padding is not None and padding < 0 and padding != HAS_HOLES:
        raise ValueError(f"padding_idx is {padding}, but must be at least 0")
    return _MODE_NUMBERS[mode], int(include_last_offset), NO_PADDING if padding is None else padding


def listed(
    features: Iterable[tuple[int, Bags | Resolved | None]],
) -> tuple[list[Tensor | None], list[int]]:
    """Flattens (table position, bags) pairs into the private ops' `arrays` and `layouts`.

    Each pair adds three tensors and four ints. The bags of a dense gradient are None.
    """
    arrays: list[Tensor | None] = []
    layouts: list[int] = []
    for table, bags in features:
        if isinstance(bags, Resolved):
            arrays += bags.handle, None, None
            layouts += table, _RESOLVED, 0, bags.part
        elif bags is None:
            arrays += None, None, None
            layouts += table, 0, 0, NO_PADDING
        else:
            arrays += bags[:3]
            layouts += table, *as_numbers(*bags[3:])
    return arrays, layouts
