"""Memory for tables and their state."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from .library import services

Device = torch.device | str | int | None


def empty_table(shape: Sequence[int], dtype: torch.dtype | None, device: Device) -> Tensor:
    """`torch.empty`, on huge pages where Linux gives them."""
    table = torch.empty(shape, dtype=dtype, device=device)
    if type(table) is Tensor and table.is_cpu:
        services.advise_huge_pages(table)
    return table


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def row_blocks(table: Tensor, elements: int) -> Iterator[Tensor]:
    """Views that cover the table, for work that must not allocate in proportion to it."""
    if table.numel() <= elements:
        yield table
        return
    rows = max(1, elements * len(table) // table.numel())
    for first in range(0, len(table), rows):
        yield table[first : first + rows]
