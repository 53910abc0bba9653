"""The state of `tsg.deferred_errors`, for the code that must not wait inside it."""

from typing import Any

import torch
from torch import Tensor

from .library import device_services

_HAS_CUDA = "cuda" in device_services
depth = 0  # of the blocks that are open


def statuses() -> list[tuple[Any, Tensor]]:
    """Each device's record of its first fault, after the ops of the library that keeps it."""
    return [(each, status) for each in device_services.values() for status in each.statuses()]


def is_deferring(device: torch.device) -> bool:
    return depth > 0 and any(status.device == device for _, status in statuses())


def is_capturing() -> bool:
    return _HAS_CUDA and torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def _finish(status: Tensor) -> None:
    if status.is_cuda:
        torch.cuda.synchronize(status.device)


def read(status: Tensor) -> Tensor:
    """A copy on the host, once every stream of the device has finished."""
    _finish(status)
    return torch.empty_like(status, device="cpu", pin_memory=status.is_cuda).copy_(status)


def clear(status: Tensor) -> None:
    with torch.inference_mode(status.is_inference()):
        status.zero_()
    _finish(status)


def has_fault_beside(device: torch.device) -> bool:
    """A kernel sees its own device's status alone, so this waits for any others'."""
    return any(read(status)[0] != 0 for _, status in statuses() if status.device != device)
