"""The sparse matrix that a lookup multiplies its table by, as csrc/core/bags.h has it."""

from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor

MODES = ("sum", "mean", "sqrt_n")
UNPOOLED = "unpooled"  # each id is a bag of its own, and the ids have any shape
STACKED = "stack "  # how a stack's layout starts, which stands in for a mode: each feature has one
NO_PADDING = -1  # in a list of numbers, which cannot hold None
HAS_HOLES = -(2**31)  # as a padding_idx: the ids are a hash table's rows, or stand for none
_MODE_NUMBERS = {mode: number for number, mode in enumerate((*MODES, UNPOOLED, STACKED))}


class Bags(NamedTuple):
    """The fields are in the order of the ops' arguments."""

    ids: Tensor
    offsets: Tensor | None = None
    weights: Tensor | None = None
    mode: str = UNPOOLED
    include_last_offset: bool = False
    padding_idx: int | None = None


class Feature(NamedTuple):
    """Bags, and the position of the table that they read among those of a call."""

    table: int
    bags: Bags


def require_mode(mode: str) -> None:
    if mode not in MODES:
        raise ValueError(f"mode is {mode!r}, but must be 'sum', 'mean' or 'sqrt_n'")


def is_stacked(mode: object) -> bool:
    return mode not in _MODE_NUMBERS and str(mode).startswith(STACKED)


def stack_sizes(layout: str) -> tuple[int, ...]:
    """The features of the input, the columns of the output, and the width of the matrix."""
    return tuple(map(int, layout.partition("\n")[0].split()[1:]))


def listed(features: Iterable[tuple[int, Bags | None]]) -> tuple[list[Tensor | None], list[int]]:
    """The `arrays` and `layouts` that the private ops take. A dense gradient has no bags."""
    arrays: list[Tensor | None] = []
    layouts: list[int] = []
    for table, bags in features:
        if bags is None:
            arrays += None, None, None
            layouts += table, 0, 0, NO_PADDING
            continue
        ids, offsets, weights, mode, include_last_offset, padding = bags
        if mode not in _MODE_NUMBERS:
            if not is_stacked(mode):
                require_mode(mode)
            mode = STACKED
        if padding is None:
            padding = NO_PADDING
        elif padding < 0 and padding != HAS_HOLES:
            raise ValueError(f"padding_idx is {padding}, but must be at least 0")
        arrays += ids, offsets, weights
        layouts += table, _MODE_NUMBERS[mode], 1 if include_last_offset else 0, padding
    return arrays, layouts
