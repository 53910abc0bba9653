"""Memory for tables and their state."""

import ctypes
import mmap
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

_HUGE_PAGE = 1 << 21
# The allocator tends to recycle smaller blocks: advice would come too late, and outlive the tensor.
_SMALLEST_ADVISED = 1 << 23


def empty_table(
    shape: Sequence[int], dtype: torch.dtype | None, device: torch.device | str | int | None
) -> Tensor:
    """`torch.empty`, on huge pages where Linux gives them: a random row then misses no TLB."""
    table = torch.empty(shape, dtype=dtype, device=device)
    advisable = type(table) is Tensor and table.is_cpu and hasattr(mmap, "MADV_HUGEPAGE")
    if advisable and table.nbytes >= _SMALLEST_ADVISED:
        begin = -(-table.data_ptr() // _HUGE_PAGE) * _HUGE_PAGE
        length = (table.data_ptr() + table.nbytes - begin) // _HUGE_PAGE * _HUGE_PAGE
        # It is only advice, so a refusal is no error.
        ctypes.CDLL(None).madvise(
            ctypes.c_void_p(begin), ctypes.c_size_t(length), mmap.MADV_HUGEPAGE
        )
    return table


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def row_blocks(table: Tensor, elements: int = 1 << 20) -> Iterator[Tensor]:
    """Views that cover the table, for work that must not allocate in proportion to it."""
    if table.numel() <= elements:
        yield table
        return
    rows = max(1, elements * len(table) // table.numel())
    for first in range(0, len(table), rows):
        yield table[first : first + rows]
