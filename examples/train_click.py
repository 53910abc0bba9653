"""Trains a click model on the first four fifths of a log, and tests it on the rest.

Under torchrun its tables are sharded over the ranks.
"""

import argparse
import gc
import os
import sys
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click_log
import torch
import torch.distributed as dist
from click_features import Served
from click_files import Generated, open_log
from click_model import Wide, WideAndDeep, make_optimizers, train_step
from click_options import parse_arguments
from click_report import Scores, draw, sweep_l1
from click_stream import Examples, Stream
from delimited import DataError
from earlier_runs import move_aside
from tqdm import tqdm

import torch_sparsegrad as tsg

RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
CURVE_POINTS = 40
TESTED_AT_ONCE = 4096
CRC_IDS = {"hash": "crc32"}  # the recipe of click_log.py


class Log:
    """A log that is read anew for each pass, so that its size does not matter."""

    def __init__(self, args: argparse.Namespace) -> None:
        self._args = args
        self.source = open_log(args.data, args.label) if args.data else Generated(args.examples)
        self.stream = Stream(self.source, args)
        self.recipe, self.size = self.stream.recipe, self.stream.size
        self.train_size, self.columns = self.size * 4 // 5, len(self.stream.hasher.features) + 1

    def follow(self, saved: dict[str, Any]) -> None:
        """Makes ids as the checkpoint's were made, if the options agree with that."""
        args, own = self._args, self.recipe
        if saved == CRC_IDS:
            if own["lists"] or own["token_parts"] or args.ignore or args.cross or args.decimal:
                raise DataError(
                    "the checkpoint has CRC-32 ids, which are for delimited text without --ignore, "
                    "--list, --cross or --decimal"
                )
        else:
            saved = self.stream.follow(saved)
        self.recipe = saved

    def _batches(self, size: int, begin: int, end: int) -> Iterator[Examples]:
        args = self._args
        if self.recipe != CRC_IDS:
            return self.stream.batches(size, begin, end)
        blocks = click_log.generate_log(args.rows, args.examples)
        if args.data:
            blocks = click_log.read_log(args.data, args.rows, args.label, args.numeric)
        return (Examples(*each, []) for each in click_log.batches(blocks, size, begin, end))

    def read(self, purpose: str, begin: int, end: int) -> Iterator[Examples]:
        size = self._args.batch_size if end <= self.train_size else TESTED_AT_ONCE
        options = {"unit": " examples", "unit_scale": True, "disable": RANK > 0}
        with tqdm(desc=purpose, total=end - begin, **options) as bar:
            for examples in self._batches(size, begin, end):
                yield examples
                bar.update(len(examples.ids))


def resume(args: argparse.Namespace, log: Log, model: Wide, optimizers: Any) -> dict[str, Any]:
    try:
        state = tsg.distributed.load(args.out / "checkpoint", model, optimizers)
    except (OSError, ValueError, RuntimeError) as error:
        cure = ". Give the --model, --rows and column options that it was trained with"
        sys.exit(f"error: {error}{cure if 'does not fit' in str(error) else ''}")
    log.follow(state.get("ids", CRC_IDS))
    if args.l1 is not None:
        optimizers[0].param_groups[0]["l1"] = args.l1
    if args.from_start or state.get("log") not in (None, log.source.identity()):
        say(f"Resuming on {log.source.title}, from its first row.")
        return {"seen": 0, "curve": []}
    say(f"Resuming after {state['seen']:,} examples.")
    if "log" not in state:
        say("The checkpoint does not record its log. If this is another, pass --from-start.")
    return state


def train(args: argparse.Namespace, log: Log, model: Wide) -> tuple[list[Any], float]:
    """Returns the learning curve and the examples a second, reading included."""
    optimizers = make_optimizers(model, 1.0 if args.l1 is None else args.l1)
    state: dict[str, Any] = {"seen": 0, "curve": []}
    if args.resume:
        state = resume(args, log, model, optimizers)
    state |= {"ids": log.recipe, "log": log.source.identity()}
    is_own_folder = args.resume

    def save() -> None:
        nonlocal is_own_folder
        if not is_own_folder and RANK == 0:
            move_aside(args.out)
        is_own_folder = True
        tsg.distributed.save(args.out / "checkpoint", model, optimizers, extra=state)

    parallel = tsg.distributed.data_parallel(model) if RANKS > 1 else model
    begin = plotted = state["seen"]
    end = max(begin, min(log.train_size, args.stop_after or log.size))
    loss, start = torch.zeros((), device=args.device), time.perf_counter()
    for step, examples in enumerate(log.read("training", begin, end), 1):
        ids, labels, bags = examples.part(slice(RANK, None, RANKS), args.device)
        loss += train_step(parallel, optimizers, ids, labels, RANKS, bags)
        state["seen"] += len(examples.ids)
        if state["seen"] - plotted >= log.train_size / CURVE_POINTS:
            if RANKS > 1:
                dist.all_reduce(loss)
            state["curve"].append((state["seen"], float(loss) / (state["seen"] - plotted)))
            loss, plotted = loss.zero_(), state["seen"]
        if step % args.checkpoint_every == 0:
            save()
    speed = (end - begin) / (time.perf_counter() - start)
    save()
    return state["curve"], speed


def save_for_serving(model: torch.nn.Module, log: Log, out: Path) -> str:
    """As TorchScript, which examples/serve loads, or by torch.export if torch has none."""
    if log.recipe == CRC_IDS:
        model = torch.nn.Sequential(model, torch.nn.Sigmoid())
        example: Any = (torch.zeros(2, log.columns, dtype=torch.int64),)
    else:
        model = Served(log.stream.hasher, model, log.source.columns, log.source.separator)
        cells = tsg.features.strings(["1"] * 2 * len(model.columns))
        example = cells.flat_values, cells.row_splits
    if hasattr(torch.jit, "script"):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*torch.jit.*")  # its deprecation notice
            torch.jit.script(model).save(out / "model.pt")
        return "model.pt"
    any_size = tuple({0: torch.export.Dim.DYNAMIC} for _ in example)
    torch.export.save(
        torch.export.export(model, example, dynamic_shapes=any_size), out / "model.pt2"
    )
    return "model.pt2"


def report(args: argparse.Namespace, log: Log, model: Wide, curve: Any, speed: float) -> None:
    """Tests the very model that is saved for serving."""
    served = tsg.distributed.load_for_serving(args.out / "checkpoint", model)
    scores = Scores()
    for ids, labels, bags in log.read("testing", log.train_size, log.size):
        scores.add(served(ids, bags), labels)
    saved = save_for_serving(served, log, args.out)
    sweep = []
    if args.sweep:
        training = log.read("sweeping l1", 0, log.train_size)
        testing = log.read("testing the sweep", log.train_size, log.size)
        sweep = sweep_l1(args.rows, args.sweep, training, testing, args.device)
    draw(args.out / "report.png", f"Trained on {log.source.title}", curve, sweep)
    say(f"test log loss     {scores.log_loss:.4f}")
    say(f"test AUC          {scores.describe_auc()}")
    say(f"examples a second {speed:,.0f}")
    kept = int(served.wide.rows.count_nonzero())
    say(f"non-zero weights  {kept:,} of {args.rows:,} in the wide part")
    say(f"Saved {saved}, report.png and checkpoint in {args.out}")


def say(text: str) -> None:
    if RANK == 0:
        print(text, flush=True)


def run(args: argparse.Namespace) -> None:
    log = Log(args)
    say(f"Training on {log.source.title}: {log.size:,} examples, {log.columns - 1} columns.")
    if RANKS > 1:
        dist.init_process_group("nccl" if args.device == "cuda" else "gloo")
    torch.manual_seed(0)
    with torch.device(args.device):
        on = "meta" if RANKS > 1 else None  # so that no rank ever holds a whole table
        is_wide = args.model == "wide"
        model = (
            Wide(args.rows, on) if is_wide else WideAndDeep(args.rows, log.columns, tables_on=on)
        )
        if RANKS > 1:
            tsg.distributed.shard(model)
    curve, speed = train(args, log, model)
    if RANKS > 1:
        dist.destroy_process_group()
    if RANK == 0:
        report(args, log, model, curve, speed)


def main(words: list[str] | None = None) -> None:
    args = parse_arguments(__doc__, words)
    if args.device == "cuda":
        if not torch.cuda.is_available():
            sys.exit(f"--device is cuda, but torch {torch.__version__} sees no GPU")
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    try:
        run(args)
    except DataError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    torch.set_num_threads(max(1, torch.get_num_threads() - 2))  # reading and hashing need cores
    gc.freeze()  # or each collection, and the exit, goes through all that was imported
    main()
