"""The daily loop: train on a day, evict, save, and ship the day's changes to a server.

Each day trains on its first four fifths. The server, a second process, scores the rest.
"""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from click_files import open_log
from click_model import train_step
from click_options import add_column_options, positive, strength
from click_stream import Examples, Stream
from daily_model import DailyModel
from delimited import DataError
from earlier_runs import move_aside
from matplotlib.figure import Figure
from safetensors.torch import save_file

import torch_sparsegrad as tsg

BATCH = 256
GENERATED = "a generated log"


class Day(NamedTuple):
    place: tuple[str, int, int]  # the log, and the day's first row and its end
    training: Iterator[Examples]
    testing: Iterator[Examples]


def parse_arguments(words: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--data", type=Path, nargs="+", help="a log for each day, or one to cut into --days")
    add("--days", type=positive, help="default: 10")
    add_column_options(parser)
    add("--max-rows", type=positive, default=2**22)
    add("--min-count", type=positive, default=2, help="occurrences before a key gets a row")
    add("--l21", type=strength, help="zeroes rows (default: 0.25, or the checkpoint's)")
    add("--idle-days", type=positive, default=3, help="a key goes if unseen for so long")
    add("--out", type=Path, default=Path("runs/daily"), help="default: runs/daily")
    add("--resume", action="store_true", help="go on from --out, with the days that it lacks")
    args = parser.parse_args(words)
    if args.days and args.data and len(args.data) > 1:
        parser.error("--days is given, but --data has a log for each day")
    columns = args.label, args.numeric, args.ignore, args.list, args.cross, args.decimal
    if any(columns) and not args.data:
        parser.error("the options for columns need --data")
    args.label, args.days, args.rows = args.label or "label", args.days or 10, 0  # 0: whole keys
    return args


def generate_days(count: int, examples: int = 20_000, columns: int = 10) -> Iterator[Day]:
    """In half of the columns, a tenth of the values give way to new ones each day."""
    random, column = np.random.default_rng(0), np.arange(columns)
    for day in range(count):
        ranks = random.zipf(1.2, (examples, columns)) % 100_000
        generation = (day + ranks) // 10 * (column % 2)
        keys = tsg.features.fingerprint((generation * 100_000 + ranks) * columns + column)
        effects = (keys % 1000 - 499.5) / 300 * (keys // 1000 % 4 == 0)
        labels = torch.tensor(random.random(examples)).lt((effects.sum(1) - 1).sigmoid()).float()
        batches = [
            Examples(*each, []) for each in zip(keys.split(BATCH), labels.split(BATCH), strict=True)
        ]
        place, cut = (GENERATED, day * examples, (day + 1) * examples), len(batches) * 4 // 5
        yield Day(place, iter(batches[:cut]), iter(batches[cut:]))


def read_days(args: argparse.Namespace, state: dict[str, Any]) -> Iterator[Day]:
    """Every log gets its ids as the run's first did, whose recipe `state` keeps."""
    sources = [open_log(path, args.label) for path in args.data]  # a mistyped name stops it at once
    for path, source in zip(args.data, sources, strict=True):
        stream = Stream(source, args)
        recipe = state["ids"] = state["ids"] or stream.recipe
        if sorted(stream.recipe["columns"]) != sorted(recipe["columns"]):
            raise DataError(f"{path} has other columns than the run's first log")
        stream.follow(recipe)
        days = args.days if len(args.data) == 1 else 1
        if stream.size < 5 * days:
            raise DataError(f"{path} has {stream.size} examples, too few for {days} day(s)")
        for day in range(days):
            begin, end = stream.size * day // days, stream.size * (day + 1) // days
            cut, place = begin + (end - begin) * 4 // 5, (source.identity(), begin, end)
            yield Day(place, stream.batches(BATCH, begin, cut), stream.batches(4096, cut, end))


def untrained(days: Iterator[Day], trained: list[tuple[str, int, int]]) -> Iterator[Day]:
    for day in days:
        log, begin, end = day.place
        if day.place in trained:
            trained.remove(day.place)
        elif any(log == other and begin < last and first < end for other, first, last in trained):
            raise DataError("the checkpoint has cut this log into other days; give its --days")
        else:
            yield day


def resume(args: argparse.Namespace, model: DailyModel, optimizers: list[Any]) -> dict[str, Any]:
    try:
        state = tsg.distributed.load(args.out / "checkpoint", model, optimizers)
    except (OSError, ValueError, RuntimeError) as error:
        raise DataError(str(error)) from None
    if "trained" not in state:
        raise DataError("the checkpoint does not record its logs or ids; start a new run")
    if (state["ids"] is None) != (args.data is None):
        raise DataError(
            f"the checkpoint was trained {'with' if state['ids'] else 'without'} --data"
        )
    if args.l21 is not None:
        optimizers[0].param_groups[0]["l21"] = args.l21
    print(f"Resuming after day {state['day']}.")
    return state


def draw(path: Path, days: list[dict[str, Any]]) -> None:
    figure = Figure(figsize=(12, 3.5), layout="constrained")
    for axes, name in zip(figure.subplots(1, 3), days[0], strict=True):
        axes.plot(range(1, len(days) + 1), [day[name] for day in days], marker="o")
        axes.set(title=name, xlabel="day")
    figure.savefig(path, dpi=120)


def start_server(model: DailyModel) -> Any:
    """Returns the process once it has a copy of the model."""
    with tempfile.TemporaryDirectory() as checkpoint:
        tsg.distributed.save(checkpoint, model)
        command = [sys.executable, str(Path(__file__).with_name("daily_server.py")), checkpoint]
        server = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        ask(server, None)
    return server


def ask(server: Any, folder: Path | None) -> str:
    if folder is not None:
        print(folder, file=server.stdin, flush=True)
    if not (answer := server.stdout.readline()):
        sys.exit("error: the server has stopped")
    return answer


def run(args: argparse.Namespace) -> None:
    model, l21 = DailyModel(args.max_rows, args.min_count), 0.25 if args.l21 is None else args.l21
    optimizers = [
        tsg.optim.FTRL(model.table.parameters(), lr=0.3, l2=1.0, l21=l21),
        tsg.optim.Adagrad(model.head.parameters(), lr=0.02),
    ]
    state: dict[str, Any] = {"day": 0, "trained": [], "lookups": [], "report": [], "ids": None}
    if args.resume:
        state = resume(args, model, optimizers)
    days = read_days(args, state) if args.data else generate_days(args.days)
    tracker = tsg.nn.ChangeTracker(model)
    with start_server(model) as server:
        for place, training, testing in untrained(days, list(state["trained"])):
            state["lookups"].append(0)
            for keys, labels, bags in training:
                train_step(model, optimizers, keys, labels, bags=bags)
                state["lookups"][-1] += 1 + len(bags)
            idle_lookups = sum(state["lookups"][-args.idle_days :])
            evicted = model.table.evict(optimizers, idle_lookups=idle_lookups, zero=True)
            tests = [(keys, labels, list(map(tuple, bags))) for keys, labels, bags in testing]
            if state["day"] == 0:
                move_aside(args.out)
            day = state["day"] = state["day"] + 1
            (folder := args.out / f"day{day}").mkdir(parents=True, exist_ok=True)
            save_file(tracker.take(), changes := folder / "changes.safetensors")
            torch.save(tests, folder / "test.pt")
            held, size = model.table.num_keys, changes.stat().st_size
            loss = float(ask(server, folder))
            state["trained"].append(place)
            state["report"].append(
                {"keys held": held, "bytes shipped": size, "test log loss": loss}
            )
            # Last, so that a run that stops before this trains the day again, to the same changes.
            tsg.distributed.save(args.out / "checkpoint", model, optimizers, extra=state)
            print(
                f"day {day}: {held:,} keys held, {len(evicted):,} evicted, {size:,} bytes shipped, "
                f"test log loss {loss:.4f}"
            )
    draw(args.out / "report.png", state["report"])


def main(words: list[str] | None = None) -> None:
    args = parse_arguments(words)
    torch.manual_seed(0)
    try:
        run(args)
    except DataError as error:
        sys.exit(f"error: {error}")
    print(f"Saved report.png, checkpoint and each day's changes in {args.out}")


if __name__ == "__main__":
    main()
