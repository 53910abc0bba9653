"""The command `torch-sparsegrad`, which is also `python -m torch_sparsegrad`."""

import gc

import torch

from . import _command


def main(words: list[str] | None = None) -> None:
    """Runs the command as this process's whole job. `words` are by default its arguments."""
    torch.set_num_threads(max(1, torch.get_num_threads() - 2))  # reading and encoding need cores
    gc.freeze()  # or each collection, and the exit, goes through all that was imported
    _command.run(words)


if __name__ == "__main__":
    main()
