"""Memory for tables and their state."""

from collections.abc import Sequence
from typing import NoReturn

import torch
from torch import Tensor

from .library import ops, services
from .torch_internals import copy_on_write

Device = torch.device | str | int | None
_has_process_group = torch.distributed.is_initialized if torch.distributed.is_available() else bool


def empty_table(shape: Sequence[int], dtype: torch.dtype | None, device: Device) -> Tensor:
    """`torch.empty`, on huge pages where Linux gives them."""
    table = torch.empty(shape, dtype=dtype, device=device)
    if type(table) is Tensor and table.is_cpu:
        services.advise_huge_pages(table)
    return table


def _only_torch_writes(tensor: Tensor) -> bool:
    """torch forbids resizing memory that NumPy, a file or another process can also write."""
    return tensor.untyped_storage().resizable()


def _lazy_copy(tensor: Tensor) -> Tensor | None:
    """A copy that takes no time or memory until either is written, where that is safe.

    It is not on a GPU, as a CUDA graph writes where torch does not see it. Nor is it beside a
    process group, whose threads free the tensors that they have filled: torch may hang if two
    threads free such a pair at once.
    """
    if type(tensor) is Tensor and tensor.is_cpu and not _has_process_group():
        try:
            if _only_torch_writes(tensor):
                return copy_on_write(tensor)
        except RuntimeError:  # it has no storage, or one from an unusual allocator
            pass
    return None


def private_copy(tensor: Tensor) -> Tensor:
    return tensor.clone() if (copy := _lazy_copy(tensor)) is None else copy


def private_copies(matrices: Sequence[Tensor]) -> list[Tensor]:
    """Copies outside autograd, of tensors on one device, in one launch."""
    distinct = {id(each): each for each in matrices}
    copies = {key: copy for key, each in distinct.items() if (copy := _lazy_copy(each)) is not None}
    if rest := [each for key, each in distinct.items() if key not in copies]:
        are_plain = len(rest) > 1 and all(type(each) is Tensor for each in rest)
        made = ops._copy_each(rest) if are_plain else map(Tensor.clone, rest)
        copies.update(zip(map(id, rest), made, strict=True))
    return [copies[id(each)] for each in matrices]


def safe_to_save(tensor: Tensor) -> Tensor:
    """The tensor, or a copy if it could be refilled before backward without autograd noticing."""
    return tensor if type(tensor) is not Tensor or _only_torch_writes(tensor) else tensor.clone()


def raise_in_torchs_kind(error: RuntimeError) -> NoReturn:
    """The stable ABI cannot raise the type that batch-size finders catch for a full GPU."""
    if type(error) is RuntimeError and "CUDA out of memory." in str(error):
        raise torch.OutOfMemoryError(*error.args) from None
    raise error


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32
