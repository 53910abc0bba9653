"""The command line."""

import argparse
import math
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..serving._package import require_torch_for_packages

_FOR_FILES = ("label", "numeric", "time", "weight", "format", "names", "separator", "encoding")


def _positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not positive")
    return int(text)


def _strength(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text} is not a number of at least 0")
    return float(text)


def _share(text: str) -> float:
    if not 0 < float(text) <= 1:
        raise argparse.ArgumentTypeError(f"{text} is not above 0 and at most 1")
    return float(text)


def _list_column(text: str) -> tuple[str, str]:
    column, _, separator = text.partition("=")
    if not (column and separator):
        raise argparse.ArgumentTypeError(f"{text} is not COLUMN=SEPARATOR")
    return column, separator


def _crossed_columns(text: str) -> list[str]:
    if len(columns := text.split(",")) < 2:
        raise argparse.ArgumentTypeError(f"{text} is not two columns or more, as in A,B")
    return columns


def _character(text: str) -> str:
    return "\t" if text.lower() in ("\\t", "tab") else text


def _add_many(
    group: Any, name: str, metavar: str, help: str, type: Callable[..., Any] = str
) -> None:
    group.add_argument(name, nargs="+", action="extend", metavar=metavar, help=help, type=type)


def _add_file_options(parser: argparse.ArgumentParser, needs_data: bool) -> None:
    group = parser.add_argument_group("files")
    add = group.add_argument
    about = "files, folders or patterns, which are read in the order of their names"
    add("--data", nargs="+", action="extend", metavar="PATH", required=needs_data, help=about)
    about = "csv, parquet, jsonl, libsvm, libffm or vw (default: by each file's name)"
    add("--format", metavar="NAME", help=about)
    _add_many(group, "--names", "COLUMN", "the column names of a file that has no header")
    about = "the character between cells (default: the header's tab, comma, semicolon or bar)"
    add("--separator", metavar="CHARACTER", type=_character, help=about)
    about = "the encoding of text that is neither UTF-8 nor UTF-16, such as cp1252"
    add("--encoding", metavar="NAME", help=about)


def _add_column_options(parser: argparse.ArgumentParser) -> None:
    about = (
        "Any other column is a category, unless Parquet or JSON stores it as fractions, times or "
        "lists, or it is one of Criteo's counts I1, I2, ..."
    )
    group = parser.add_argument_group("columns", about)
    add = group.add_argument
    add("--label", metavar="COLUMN", help="the column of labels, such as 0 and 1 (default: label)")
    add("--weight", metavar="COLUMN", help="the column with each example's weight")
    about = "also report the mean AUC within the groups that this column defines, such as users"
    add("--group", metavar="COLUMN", help=about)
    _add_many(group, "--numeric", "COLUMN", "columns of numbers, at any scale")
    _add_many(group, "--time", "COLUMN", "columns of times, whose hour and weekday become features")
    about = "columns with several values in a cell, each with the text that separates them"
    _add_many(group, "--list", "COLUMN=SEPARATOR", about, _list_column)
    about = "columns whose combinations of values become one more feature"
    _add_many(group, "--cross", "A,B", about, _crossed_columns)
    _add_many(group, "--ignore", "COLUMN", "columns to leave out")
    add("--decimal", choices=[".", ","], help="the decimal mark of the numeric columns")


def _add_training_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    _add_many(parser, "--test", "PATH", "the test set (default: the last fifth of --data)")
    about = "the number of examples to generate if there is no --data (default: 200000)"
    add("--examples", type=_positive, help=about)
    about = "the folder for the model, its checkpoints and its report (default: runs/click)"
    add("--out", type=Path, default=Path("runs/click"), metavar="RUN", help=about)
    about = "the model to train; wide is logistic regression alone (default: wide-and-deep)"
    add("--model", choices=["wide-and-deep", "wide"], help=about)
    add("--rows", type=_positive, help="the number of rows in each table (default: 1048576)")
    add("--device", default="cpu", choices=["cpu", "cuda"], help="where to train (default: cpu)")
    about = "the number of examples in a step, over all ranks (default: 256)"
    add("--batch-size", type=_positive, default=256, help=about)
    about = "the number of passes; the one with the lowest test loss is kept (default: 1)"
    add("--epochs", type=_positive, metavar="N", help=about)
    about = "train on only this share of the examples without a click, weighted up (default: 1)"
    add("--keep-negatives", type=_share, default=1.0, metavar="RATE", help=about)
    about = "the strength of the linear part's L1 penalty (default: 1, or the checkpoint's)"
    add("--l1", type=_strength, help=about)
    about = "the L1 strengths to try for the chart of size against AUC; give none to skip it"
    strengths = [0, 0.5, 1, 2, 4, 8, 16]
    add("--sweep", nargs="*", type=_strength, default=strengths, metavar="L1", help=about)
    about = "also compile model.tsg for a server, with rows in this type (default: float32)"
    types = ["float32", "float16", "bfloat16", "int8", "int4"]
    add("--package", nargs="?", const="float32", choices=types, help=about)
    about = "the number of steps between checkpoints (default: 10000)"
    add("--checkpoint-every", type=_positive, default=10_000, metavar="STEPS", help=about)
    about = "end the training after this many examples, counted over all epochs"
    add("--stop-after", type=_positive, metavar="EXAMPLES", help=about)
    add("--resume", action="store_true", help="go on from the checkpoint in --out")
    add("--from-start", action="store_true", help="with --resume, start at the log's first row")


def _parser() -> argparse.ArgumentParser:
    about = "Trains click models on logs. Under torchrun, their tables are sharded over the ranks."
    parser = argparse.ArgumentParser("torch-sparsegrad", description=about)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add_command(name: str, about: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=about, description=about)

    train = add_command("train", "train a model on a log, test it, and save it")
    _add_file_options(train, needs_data=False)
    _add_column_options(train)
    _add_training_options(train)
    predict = add_command("predict", "write each row's probability of a click, one a line")
    explain = add_command("explain", "list the linear part's largest weights, by column and value")
    for each in (predict, explain):
        each.add_argument("run", type=Path, metavar="RUN", help="the folder that train wrote")
        _add_file_options(each, needs_data=True)
    about = "the file to write the probabilities to"
    predict.add_argument("--out", type=Path, required=True, metavar="FILE", help=about)
    about = "the number of weights to list (default: 20)"
    explain.add_argument("--top", type=_positive, default=20, metavar="N", help=about)
    add_command("library", "print the path of the library that a C++ program links")
    add_command("cuda-library", "print the path of the library with the CUDA kernels")
    add_command("cmake-dir", "print the folder in which CMake finds the C++ server")
    add_command("torch-root", "print torch's folder, which has its headers and libraries")
    return parser


def parse_arguments(words: list[str] | None) -> argparse.Namespace:
    args = (parser := _parser()).parse_args(words)
    if args.command == "train":
        if args.from_start and not args.resume:
            parser.error("--from-start needs --resume")
        if args.test and not args.data:
            parser.error("--test needs --data")
        if args.package:
            try:
                require_torch_for_packages()  # now, and not after hours of training
            except RuntimeError as error:
                parser.error(f"--package: {error}")
        for name in ("examples",) if args.data else _FOR_FILES:
            if getattr(args, name):
                word = "with" if args.data else "without"
                print(f"--{name} has no effect {word} --data", file=sys.stderr)
                setattr(args, name, None)
    return args
