"""Builds and reads the two-level bitmap that maps a compacted table's ids to its stored rows.

csrc/index/compact_index.h describes the layout.
"""

import torch
from torch import Tensor

from .._base.library import ops
from .._ragged.layout import splits_from_lengths

_MARKS_A_WORD = 32


def with_spare(count: int) -> int:
    """Returns `count` plus headroom, so a served table's first changes need no reallocation."""
    return count + count // 64


def coarse_size(num_ids: int) -> int:
    return -(-num_ids // _MARKS_A_WORD**2)


def _index_level(present: Tensor) -> tuple[Tensor, Tensor]:
    """Builds one level of the bitmap from the ascending numbers that are present.

    Returns a word for each run of 32 numbers that has any present, and the numbers of those runs.
    """
    numbers, counts = (present // _MARKS_A_WORD).unique_consecutive(return_counts=True)
    splits = splits_from_lengths(counts)
    bits = 1 << (_MARKS_A_WORD - 1 - present % _MARKS_A_WORD)
    marks = ops.ragged_reduce(bits, splits, "sum")
    return marks | (splits[1:] + 1) << 32, numbers


def make_bitmap(ids: Tensor, num_ids: int) -> tuple[Tensor, Tensor]:
    """Returns the `coarse` and `fine` words that map these ascending ids to rows from 1 on."""
    runs, numbers = _index_level(ids)
    words, positions = _index_level(numbers)
    fine = ids.new_zeros(1 + with_spare(len(runs)))
    fine[1 : 1 + len(runs)] = runs
    return ids.new_zeros(coarse_size(num_ids)).index_put_((positions,), words), fine


def _marked(words: Tensor, numbers: Tensor) -> tuple[Tensor, Tensor]:
    """Inverts `_index_level`. Returns the marked numbers, and their positions one level down."""
    bits = 1 << torch.arange(_MARKS_A_WORD - 1, -1, -1, device=words.device)
    is_marked = (words[:, None] & bits) != 0
    which, mark = is_marked.nonzero(as_tuple=True)
    shifts = (words >> 32) - is_marked.sum(1).cumsum(0)
    positions = torch.arange(len(which), device=words.device) + shifts[which]
    return numbers[which] * _MARKS_A_WORD + mark, positions


def read_bitmap(coarse: Tensor, fine: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the ids that have a stored row, in ascending order, and the position of each row."""
    (words,) = coarse.nonzero(as_tuple=True)
    runs, positions = _marked(coarse[words], words)
    return _marked(fine[positions], runs)
