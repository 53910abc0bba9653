"""The state of `tsg.deferred_errors`, for the code that must not wait inside it."""

from typing import Any

import torch
from torch import Tensor

from .library import device_services

_HAS_CUDA = "cuda" in device_services
depth = 0  # the number of open `deferred_errors` blocks


def statuses() -> list[tuple[Any, Tensor]]:
    """Returns each device's fault record, as pairs of its library's ops and the record."""
    return [(each, status) for each in device_services.values() for status in each.statuses()]


def is_deferring(device: torch.device) -> bool:
    return depth > 0 and any(status.device == device for _, status in statuses())


def is_capturing() -> bool:
    return _HAS_CUDA and torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def _finish(status: Tensor) -> None:
    if status.is_cuda:
        torch.cuda.synchronize(status.device)


def read(status: Tensor) -> Tensor:
    """Waits for every stream of the record's device, and returns a copy on the host."""
    _finish(status)
    return torch.empty_like(status, device="cpu", pin_memory=status.is_cuda).copy_(status)


def clear(status: Tensor) -> None:
    with torch.inference_mode(status.is_inference()):
        status.zero_()
    _finish(status)


def has_fault_beside(device: torch.device) -> bool:
    """Returns whether a device other than `device` has recorded a fault.

    A kernel sees only its own device's record, so the host must wait to read the others.
    """
    return any(read(status)[0] != 0 for _, status in statuses() if status.device != device)
