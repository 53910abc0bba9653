"""From a log to a model, and from a model to predictions. docs/command.md is its manual."""

import importlib
import sys
from pathlib import Path

import torch

from .._base.library import library_path
from .options import parse_arguments


def run(words: list[str] | None = None) -> None:
    args = parse_arguments(words)
    places = {
        "library": library_path("cpu"),
        "cuda-library": library_path("cuda"),
        "cmake-dir": Path(__file__).resolve().parents[1] / "cmake",
        "torch-root": Path(torch.__file__).parent,
    }
    if args.command in places:
        print(places[args.command])
        return
    try:  # each subcommand is a module, which imports what only it needs
        importlib.import_module(f"{__name__}.{args.command}").run(args)
    except (OSError, TypeError, ValueError) as error:
        sys.exit(f"error: {error}")
