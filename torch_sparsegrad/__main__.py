"""The command `torch-sparsegrad`, which is also `python -m torch_sparsegrad`."""

import ctypes
import gc

import torch

from . import _command

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # glibc's names for mallopt


def _reuse_freed_blocks() -> None:
    """By default each block of a log gets new pages, which the system must first zero."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_MMAP_THRESHOLD, 32 << 20)
        mallopt(_TRIM_THRESHOLD, 128 << 20)


def main(words: list[str] | None = None) -> None:
    """Runs the command as this process's whole job. `words` are by default its arguments."""
    torch.set_num_threads(max(1, torch.get_num_threads() - 2))  # reading and encoding need cores
    gc.freeze()  # or each collection, and the exit, goes through all that was imported
    gc.set_threshold(100_000)
    _reuse_freed_blocks()
    _command.run(words)


if __name__ == "__main__":
    main()
