"""Runs `torch-sparsegrad train` as a script. Without --data, it trains on a generated log."""

import sys

from torch_sparsegrad.__main__ import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
