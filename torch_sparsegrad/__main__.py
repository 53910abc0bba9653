"""The command `torch-sparsegrad`, which is also `python -m torch_sparsegrad`."""

import ctypes
import gc

import torch

from . import _command

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # glibc's M_TRIM_THRESHOLD and M_MMAP_THRESHOLD


def _reuse_freed_blocks() -> None:
    """Makes glibc's malloc keep large freed blocks for reuse.

    By default each block that is read from a log gets new pages, which the system must first zero.
    """
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_MMAP_THRESHOLD, 32 << 20)
        mallopt(_TRIM_THRESHOLD, 128 << 20)


def main(words: list[str] | None = None) -> None:
    """Tunes the whole process for the command, and runs it. `words` defaults to `sys.argv[1:]`."""
    torch.set_num_threads(max(1, torch.get_num_threads() - 2))  # reading and encoding need cores
    # Keeps garbage collections, including the one at exit, from scanning all imported objects.
    gc.freeze()
    gc.set_threshold(100_000)
    _reuse_freed_blocks()
    _command.run(words)


if __name__ == "__main__":
    main()
