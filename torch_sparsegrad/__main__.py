"""Tells a C++ build where things are: `python -m torch_sparsegrad library`."""

import argparse
from pathlib import Path

import torch

from . import library_path

if __name__ == "__main__":
    _answers = {
        "library": library_path("cpu"),
        "cuda-library": library_path("cuda"),
        "torch-root": Path(torch.__file__).parent,
    }
    _parser = argparse.ArgumentParser("python -m torch_sparsegrad", description=__doc__)
    _parser.add_argument("what", choices=list(_answers))
    print(_answers[_parser.parse_args().what])
