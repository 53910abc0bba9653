"""The sparse matrix that a lookup multiplies its table by, as csrc/core/bags.h has it."""

from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor

MODES = ("sum", "mean", "sqrt_n")
UNPOOLED = "unpooled"  # each id is a bag of its own, and the ids have any shape
NO_PADDING = -1  # in a list of numbers, which cannot hold None
HAS_HOLES = -(2**31)  # as a padding_idx: the ids are a hash table's rows, or stand for none
_MODE_NUMBERS = {mode: number for number, mode in enumerate((*MODES, UNPOOLED))}
_RESOLVED = len(_MODE_NUMBERS)


class Bags(NamedTuple):
    """The fields are in the order of the ops' arguments."""

    ids: Tensor
    offsets: Tensor | None = None
    weights: Tensor | None = None
    mode: str = UNPOOLED
    include_last_offset: bool = False
    padding_idx: int | None = None


class Resolved(NamedTuple):
    """Bags that a module's lookup has checked and keeps in C++: see csrc/ops/plan.h."""

    handle: Tensor
    part: int


def require_mode(mode: str) -> None:
    if mode not in MODES:
        raise ValueError(f"mode is {mode!r}, but must be 'sum', 'mean' or 'sqrt_n'")


def as_numbers(mode: str, include_last_offset: bool, padding: int | None) -> tuple[int, int, int]:
    """How the private ops take the options of bags."""
    if mode not in _MODE_NUMBERS:
        require_mode(mode)
    if padding is not None and padding < 0 and padding != HAS_HOLES:
        raise ValueError(f"padding_idx is {padding}, but must be at least 0")
    return _MODE_NUMBERS[mode], int(include_last_offset), NO_PADDING if padding is None else padding


def listed(
    features: Iterable[tuple[int, Bags | Resolved | None]],
) -> tuple[list[Tensor | None], list[int]]:
    """The `arrays` and `layouts` of the private ops, from bags with the positions of their tables.

    A dense gradient has no bags.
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
