"""Allocating and copying tables, their gradients and their optimizer state."""

from collections.abc import Sequence
from typing import NoReturn

import torch
from torch import Tensor

from .library import ops, services
from .torch_internals import copy_on_write

Device = torch.device | str | int | None
_has_process_group = torch.distributed.is_initialized if torch.distributed.is_available() else bool


def empty_table(shape: Sequence[int], dtype: torch.dtype | None, device: Device) -> Tensor:
    """Returns `torch.empty(shape)`, backed by huge pages where Linux grants them."""
    table = torch.empty(shape, dtype=dtype, device=device)
    if type(table) is Tensor and table.is_cpu:
        services.advise_huge_pages(table)
    return table


def _only_torch_writes(tensor: Tensor) -> bool:
    """Returns whether the tensor's memory can change only through torch.

    torch marks a storage as not resizable if NumPy, a file or another process can also write to it.
    """
    return tensor.untyped_storage().resizable()


def _lazy_copy(tensor: Tensor) -> Tensor | None:
    """Returns a copy-on-write clone of the tensor, or None where that would be unsafe.

    It is unsafe on a GPU, where a CUDA graph writes without torch seeing it. It is also unsafe
    while a process group exists: the group's threads free the tensors that they have filled, and
    torch may hang if two threads free a tensor and its clone at once.
    """
    if type(tensor) is Tensor and tensor.is_cpu and not _has_process_group():
        try:
            if _only_torch_writes(tensor):
                return copy_on_write(tensor)
        except RuntimeError:  # the tensor has no storage, or its allocator is an unusual one
            pass
    return None


def _clone(tensor: Tensor) -> Tensor:
    """Clones only the distinct values of a broadcast tensor, such as the gradient of a sum."""
    if type(tensor) is not Tensor or 0 not in tensor.stride():
        return tensor.clone()
    distinct = tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]
    return distinct.clone().expand(tensor.shape)


def private_copy(tensor: Tensor) -> Tensor:
    """Returns the tensor's values in memory that nobody else can write."""
    return _clone(tensor) if (copy := _lazy_copy(tensor)) is None else copy


def private_copies(matrices: Sequence[Tensor]) -> list[Tensor]:
    """Copies tensors of one device outside autograd, lazily or in one kernel launch."""
    distinct = {id(each): each for each in matrices}
    copies = {key: copy for key, each in distinct.items() if (copy := _lazy_copy(each)) is not None}
    if rest := [each for key, each in distinct.items() if key not in copies]:
        are_plain = len(rest) > 1 and all(type(each) is Tensor for each in rest)
        made = ops._copy_each(rest) if are_plain else map(_clone, rest)
        copies.update(zip(map(id, rest), made, strict=True))
    return [copies[id(each)] for each in matrices]


def safe_to_save(tensor: Tensor) -> Tensor:
    """Returns the tensor, or a clone if it could change before backward unnoticed by autograd."""
    return tensor if type(tensor) is not Tensor or _only_torch_writes(tensor) else tensor.clone()


def raise_in_torchs_kind(error: RuntimeError) -> NoReturn:
    """Re-raises `error`, as torch.OutOfMemoryError if it reports that the GPU is full.

    Batch-size finders catch that type, which a kernel cannot raise through the stable ABI.
    """
    if type(error) is RuntimeError and "CUDA out of memory." in str(error):
        raise torch.OutOfMemoryError(*error.args) from None
    raise error


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    """Returns the type in which values of `dtype` are accumulated."""
    return torch.float64 if dtype == torch.float64 else torch.float32
