"""What `train` settles before its first step: the logs, and how their columns become ids."""

import argparse
import importlib.util
import threading
from typing import NamedTuple

from ..data._file import Options
from ..data._log import Log
from ..features import Category, Encoder
from .advice import describe_columns, notes_on, require_known_times
from .generated import Generated
from .passes import RANK, Passes, say
from .recipe import choose_recipe, find_column, fit_medians, may_group_digits, require_agreement
from .runs import Record, read_record


class Examples(NamedTuple):
    passes: Passes
    rows: range


class Job(NamedTuple):
    args: argparse.Namespace
    record: Record
    encoder: Encoder
    training: Examples
    testing: Examples


def _options(args: argparse.Namespace, saved: Record | None) -> Options:
    label = args.label or (saved and saved.label) or "label"
    weight = args.weight or (saved.weight if saved else None)
    unused = [name for name in args.ignore or () if name.upper() != (args.group or "").upper()]
    given = (
        args.format,
        args.names or (saved.names if saved else None),
        args.separator,
        args.encoding,
    )
    checks_text = not (saved and saved.recipe.is_verbatim)
    return Options(label, weight, *given, ignored=unused, checks_text=checks_text)


def _cut(data: Passes, test: Passes | None) -> tuple[Examples, Examples]:
    size = data.log.count()
    if test is not None:
        return Examples(data, range(size)), Examples(test, range(test.log.count()))
    if size * 4 // 5 == 0:
        raise ValueError(f"{data.title} has {size} examples, too few to train and test on")
    return Examples(data, range(size * 4 // 5)), Examples(data, range(size * 4 // 5, size))


def plan_job(args: argparse.Namespace) -> Job:
    saved = read_record(args.out) if args.resume else None
    options = _options(args, saved)
    log = Log.at(args.data, options) if args.data else Log([Generated(args.examples or 200_000)])
    data, test = Passes(log), Passes(Log.at(args.test, options)) if args.test else None
    sample = data.sample()
    recipe = choose_recipe(log, sample, args)
    if saved is None:
        fit_medians(recipe, sample)
        record = Record(
            recipe, args.model or "wide-and-deep", options.label, options.weight, args.names
        )
    else:
        require_agreement(saved.recipe, recipe, args)
        if args.model not in (None, saved.model):
            raise ValueError(
                f"--model: the checkpoint has {saved.model}, but this run has {args.model}. Leave "
                "--model out, or train anew without --resume"
            )
        record, recipe = saved, saved.recipe
        record.label, record.weight = options.label, options.weight
        recipe.decimal = args.decimal or recipe.decimal
    if args.decimal and not recipe.medians:
        raise ValueError("--decimal is given, but no column is --numeric")
    encoder = recipe.encoder(may_group_digits(log, recipe, args))
    ids, test_sample = encoder(sample), test.sample() if test else sample
    require_known_times(recipe, sample)
    if test is not None:
        encoder(test_sample)  # so that a test set that does not fit stops the run at once
    if args.group:
        Encoder({"group": Category(find_column(log, args.group, "--group"))})(test_sample)
    # Import matplotlib for the report now, as Python is idle while the rows are counted.
    if RANK == 0 and importlib.util.find_spec("matplotlib"):
        threading.Thread(target=importlib.import_module, args=["matplotlib.figure"]).start()
    training, testing = _cut(data, test)
    say(f"Training on {data.title}: {log.count():,} examples, {len(ids.names) - 1} columns.")
    if args.data:
        say("\n".join(describe_columns(log, recipe)))
        for note in notes_on(recipe, sample, ids):
            say(f"Note: {note}.")
    return Job(args, record, encoder, training, testing)
