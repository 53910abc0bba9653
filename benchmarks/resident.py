"""Measures the process's resident memory, as Linux counts it."""

import ctypes
import re
from collections.abc import Callable
from pathlib import Path

_MMAP_THRESHOLD = -3  # glibc's M_MMAP_THRESHOLD, for mallopt


def _status(field: str) -> int:
    found = re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    assert found
    return int(found[1]) * 1024


def release_freed_memory_at_once() -> None:
    """Makes malloc return large freed blocks to the system at once, which slows allocation.

    Memory that malloc kept would hide a later allocation, or be counted as one.
    """
    ctypes.CDLL(None).mallopt(_MMAP_THRESHOLD, 1 << 16)


def resident() -> int:
    ctypes.CDLL(None).malloc_trim(0)
    return _status("VmRSS")


def peak_during(action: Callable[[], object]) -> int:
    resident()
    Path("/proc/self/clear_refs").write_text("5")
    action()
    return _status("VmHWM")
