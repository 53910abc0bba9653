"""The command line of train_click.py."""

import argparse
import sys
from collections.abc import Callable
from pathlib import Path

_FOR_FILES = ("label", "numeric")
_DEFAULTS = {"label": "label", "numeric": [], "examples": 200_000}


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not positive")
    return int(text)


def strength(text: str) -> float:
    if not 0 <= float(text) < float("inf"):
        raise argparse.ArgumentTypeError(f"{text} is not a number of at least 0")
    return float(text)


def list_column(text: str) -> tuple[str, str]:
    column, _, separator = text.partition("=")
    if not (column and separator):
        raise argparse.ArgumentTypeError(f"{text} is not COLUMN=SEPARATOR")
    return column, separator


def crossed_columns(text: str) -> list[str]:
    if len(columns := text.split(",")) < 2:
        raise argparse.ArgumentTypeError(f"{text} is not two columns or more, as in A,B")
    return columns


def add_column_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument

    def add_many(name: str, metavar: str, help: str, type: Callable[[str], object] = str) -> None:
        add(name, nargs="+", action="extend", default=[], metavar=metavar, help=help, type=type)

    add("--label", help="the label's column (default: label)")
    add_many("--numeric", "COLUMN", "numbers, at any scale; other columns are categories")
    add_many("--ignore", "COLUMN", "columns to leave out")
    add_many("--list", "COLUMN=SEPARATOR", "columns with several values a cell", list_column)
    add_many("--cross", "A,B", "columns whose combinations are one more feature", crossed_columns)
    add("--decimal", choices=[".", ","], help="the decimal mark of the numeric columns")


def parse_arguments(description: str | None, words: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    add = parser.add_argument
    add("--data", type=Path, help="CSV, TSV, Parquet, libsvm or libffm; its name gives the format")
    add_column_options(parser)
    add("--model", default="wide-and-deep", choices=["wide-and-deep", "wide"])
    add("--examples", type=positive, help="the size of the generated log (default: 200000)")
    add("--out", type=Path, default=Path("runs/click"), help="default: runs/click")
    add("--device", default="cpu", choices=["cpu", "cuda"])
    add("--rows", type=positive, default=2**20, help="the size of the hashed tables")
    add("--batch-size", type=positive, default=256, help="over all ranks")
    add("--l1", type=strength, help="default: 1, or the checkpoint's")
    add(
        "--sweep",
        nargs="*",
        type=strength,
        default=[0, 0.5, 1, 2, 4, 8, 16],
        metavar="L1",
        help="the strengths of the size chart; give none to skip it",
    )
    add("--checkpoint-every", type=positive, default=10_000, metavar="STEPS")
    add("--stop-after", type=positive, metavar="EXAMPLES", help="end the training early")
    add("--resume", action="store_true", help="go on from the checkpoint in --out")
    add("--from-start", action="store_true", help="with --resume, start at the log's first row")
    args = parser.parse_args(words)
    if args.from_start and not args.resume:
        parser.error("--from-start needs --resume")
    for name in ("examples",) if args.data else _FOR_FILES:
        if getattr(args, name):
            print(
                f"--{name} has no effect {'with' if args.data else 'without'} --data",
                file=sys.stderr,
            )
            setattr(args, name, None)
    for name, value in _DEFAULTS.items():
        setattr(args, name, getattr(args, name) or value)
    return args
