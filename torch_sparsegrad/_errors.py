"""Defers the errors of input checks, so that the host need not wait for a GPU."""

import contextlib
import gc
import threading
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from ._base import deferral
from ._base.library import device_services
from ._tables.table import Table, tables_by_weight

_lock = threading.Lock()
_CLAIMS, _TABLE = 0, 1  # words of a status: see csrc/device/faults.h


@contextlib.contextmanager
def deferred_errors() -> Iterator[None]:
    """Inside, lookups, fused backward passes and our optimizers' steps never wait for a GPU.

    A bad id reads no row, and our optimizers' steps then do nothing until `check_errors`, or the
    end of the outermost block, has raised it. This holds for all threads of the process. On a CPU,
    errors are raised at once, as ever. A lookup that trains hash tables still waits once, to learn
    how many keys are new, and it raises for bad input at once.

    >>> table = tsg.nn.EmbeddingBag(10, 4, fused=True)
    >>> with tsg.deferred_errors():
    ...     table(torch.tensor([[1, 2]])).sum().backward()
    """
    is_outermost = _nest(1) == 1
    try:
        if is_outermost:
            _prepare_statuses()
        yield
    finally:
        if _nest(-1) == 0 and not deferral.is_capturing():
            check_errors()


def _nest(change: int) -> int:
    with _lock:
        deferral.depth += change
        for services in device_services.values():
            services.defer(deferral.depth > 0)
        return deferral.depth


def _prepare_statuses() -> None:
    """Creates the fault record of each device with a table, to spare its first lookup that wait."""
    known = {status.device for _, status in deferral.statuses()}
    for device in {weight.device for weight in tables_by_weight()} - known:
        if device.type == "cuda" and deferral.is_capturing():
            raise RuntimeError(
                f"deferred_errors is first entered for {device} while a CUDA graph is being "
                "captured; enter it before the capture"
            )
        if device.type in device_services:
            device_services[device.type].prepare_status(torch.empty(0, device=device))


def check_errors() -> None:
    """Waits for the GPUs, and raises the first error that `deferred_errors` has held back.

    Training can go on after it, from ``zero_grad()``. Call it also between replays of a CUDA graph.
    """
    found = []
    for services, status in deferral.statuses():
        if (copy := deferral.read(status))[_CLAIMS] != 0:
            found.append((services.raise_fault, copy))
            deferral.clear(status)
    if found:
        _raise(*found[0])


def _raise(raise_fault: Callable[[Tensor], None], copy: Tensor) -> None:
    try:
        raise_fault(copy)
    except (IndexError, RuntimeError, ValueError) as error:
        raise type(error)(
            f"{_describe(int(copy[_TABLE]))}{error}. deferred_errors held this back, and no "
            "torch_sparsegrad optimizer has changed a parameter since"
        ) from None


def _describe(address: int) -> str:
    """Returns an error's prefix, which names the table whose weight is at `address`.

    A table does not know its name, so this finds its path in the largest model that contains it.
    """
    tables = [t for weight, t in tables_by_weight().items() if _address_of(weight) == address]
    if not tables:
        return ""
    modules = [each for each in gc.get_objects() if issubclass(type(each), torch.nn.Module)]
    paths = [path for module in modules for path in _paths_to(tables[0]._parameter(), module)]
    return f"in {max(paths, key=len, default='weight')!r}, of {_shape_of(tables[0])}: "


def _address_of(weight: Tensor) -> int | None:
    return weight.data_ptr() if weight.numel() and not weight.is_meta else None


def _shape_of(table: Table) -> str:
    return "{} rows of width {}".format(*table._parameter().shape)


def _paths_to(weight: Tensor, module: torch.nn.Module) -> list[str]:
    try:
        return [path for path, each in module.named_parameters() if each is weight]
    except AttributeError:  # its constructor has failed, or is still running
        return []
