"""The daily loop: train on a day, evict, save, and ship the day's changes to a server.

Each day trains on its first four fifths. The server, a second process, scores the rest.
"""

import argparse
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from click_files import open_log
from click_model import train_step
from click_options import add_column_options, positive, strength
from click_stream import Examples, Stream
from daily_model import DailyModel
from delimited import DataError
from matplotlib.figure import Figure
from safetensors.torch import save_file

import torch_sparsegrad as tsg

BATCH = 256
Day = tuple[Iterator[Examples], Iterator[Examples]]  # to train on, and then to test on


def parse_arguments(words: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--data", type=Path, nargs="+", help="a log for each day, or one to cut into --days")
    add("--days", type=positive, help="default: 10")
    add_column_options(parser)
    add("--max-rows", type=positive, default=2**22)
    add("--min-count", type=positive, default=2, help="occurrences before a key gets a row")
    add("--l21", type=strength, default=0.25, help="zeroes the rows that do not matter")
    add("--idle-days", type=positive, default=3, help="a key goes if unseen for so long")
    add("--out", type=Path, default=Path("runs/daily"), help="default: runs/daily")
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
        yield iter(batches[: len(batches) * 4 // 5]), iter(batches[len(batches) * 4 // 5 :])


def read_days(args: argparse.Namespace) -> Iterator[Day]:
    first = None
    for path in args.data:
        stream = Stream(open_log(path, args.label), args)
        first = first or stream
        if sorted(stream.hasher.columns) != sorted(first.hasher.columns):
            raise DataError(f"{path} has other columns than {args.data[0]}")
        stream.hasher, days = first.hasher, args.days if len(args.data) == 1 else 1
        if stream.size < 5 * days:
            raise DataError(f"{path} has {stream.size} examples, too few for {days} day(s)")
        for day in range(days):
            begin, end = stream.size * day // days, stream.size * (day + 1) // days
            cut = begin + (end - begin) * 4 // 5
            yield stream.batches(BATCH, begin, cut), stream.batches(4096, cut, end)


def draw(path: Path, days: list[dict[str, Any]]) -> None:
    figure = Figure(figsize=(12, 3.5), layout="constrained")
    for axes, name in zip(figure.subplots(1, 3), days[0], strict=True):
        axes.plot(range(1, len(days) + 1), [day[name] for day in days], marker="o")
        axes.set(title=name, xlabel="day")
    figure.savefig(path, dpi=120)


def run(args: argparse.Namespace, model: DailyModel, server: Any) -> list[dict[str, Any]]:
    optimizers = [
        tsg.optim.FTRL(model.table.parameters(), lr=0.3, l2=1.0, l21=args.l21),
        tsg.optim.Adagrad(model.head.parameters(), lr=0.02),
    ]
    tracker, lookups, days = tsg.nn.ChangeTracker(model), [], []
    for day, (training, testing) in enumerate(
        read_days(args) if args.data else generate_days(args.days), 1
    ):
        lookups.append(0)
        for keys, labels, bags in training:
            train_step(model, optimizers, keys, labels, bags=bags)
            lookups[-1] += 1 + len(bags)
        evicted = model.table.evict(
            optimizers, idle_lookups=sum(lookups[-args.idle_days :]), zero=True
        )
        (folder := args.out / f"day{day}").mkdir(exist_ok=True)
        save_file(tracker.take(), changes := folder / "changes.safetensors")
        tsg.distributed.save(args.out / "checkpoint", model, optimizers, extra={"day": day})
        tests = [(keys, labels, list(map(tuple, bags))) for keys, labels, bags in testing]
        torch.save(tests, folder / "test.pt")
        print(folder, file=server.stdin, flush=True)
        if not (answer := server.stdout.readline()):
            sys.exit("error: the server has stopped")
        held, size, loss = model.table.num_keys, changes.stat().st_size, float(answer)
        days.append({"keys held": held, "bytes shipped": size, "test log loss": loss})
        print(
            f"day {day}: {held:,} keys held, {len(evicted):,} evicted, {size:,} bytes shipped, "
            f"test log loss {loss:.4f}"
        )
    return days


def main(words: list[str] | None = None) -> None:
    args = parse_arguments(words)
    torch.manual_seed(0)
    model, checkpoint = DailyModel(args.max_rows, args.min_count), args.out / "checkpoint"
    tsg.distributed.save(checkpoint, model)
    command = [sys.executable, str(Path(__file__).with_name("daily_server.py")), str(checkpoint)]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as server:
        assert server.stdout is not None
        server.stdout.readline()  # it has read the checkpoint, which the first day replaces
        try:
            draw(args.out / "report.png", run(args, model, server))
        except DataError as error:
            sys.exit(f"error: {error}")
    print(f"Saved report.png, checkpoint and each day's changes in {args.out}")


if __name__ == "__main__":
    main()
