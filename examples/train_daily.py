"""The daily loop: train on a day, evict, save, and ship the day's changes to a served copy.

The model trains on the first four fifths of each day's log. The served copy receives only the
changed rows, and is tested on the last fifth.
"""

import argparse
import itertools
import re
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file, save_file

import torch_sparsegrad as tsg
from torch_sparsegrad.features import Category, Cross, Encoder, Number

# A day's identity, its training batches and its test batches. The identity is the file's name and
# size, the number of days in the file, and this day's index among them.
Day = tuple[list[Any], Iterator[Any], Iterator[Any]]


class DailyModel(torch.nn.Module):
    """Sums the rows of an example's keys in a hash table, and maps the sum to a click's logit."""

    def __init__(self, encoder: Encoder, max_rows: int, min_count: int) -> None:
        super().__init__()
        self.encoder, self.head = encoder, torch.nn.Linear(4, 1)
        self.table = tsg.nn.HashEmbeddingBag(
            max_rows, 4, init_std=0, mode="sum", min_count=min_count, fused=True
        )

    def forward(self, batch: Any) -> torch.Tensor:
        return self.head(self.table(self.encoder(batch))).squeeze(1)


def parse_arguments(words: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--data", type=Path, nargs="+", help="a log for each day, or one to cut into --days")
    add("--days", type=int, default=10)
    add("--label", default="label")
    for name in ("numeric", "ignore", "list", "cross"):
        add(
            f"--{name}", nargs="+", action="extend", default=[], help="as in torch-sparsegrad train"
        )
    add("--decimal", default=".")
    add("--max-rows", type=int, default=2**22)
    add("--min-count", type=int, default=2, help="occurrences before a key gets a row")
    add("--l21", type=float, help="zeroes rows (default: 0.25, or the checkpoint's)")
    add("--idle-days", type=int, default=3, help="a key goes if unseen for so long")
    add(
        "--package", action="store_true", help="write model.tsg, which takes the changes from day 1"
    )
    add("--out", type=Path, default=Path("runs/daily"))
    add("--resume", action="store_true", help="go on from --out, with the days that it lacks")
    args = parser.parse_args(words)
    if args.package and torch.__version__ < "2.13":
        parser.error(f"--package needs torch 2.13 or later, but this is {torch.__version__}")
    return args


def generate_days(folder: Path, count: int, examples: int = 20_000) -> Iterator[Path]:
    """Writes a CSV log for each day, and yields its path.

    In five of the ten columns, new values replace a tenth of the old ones each day.
    """
    random, column = np.random.default_rng(0), np.arange(10)
    for day in range(count):
        ranks = random.zipf(1.2, (examples, len(column))) % 100_000
        values = (day + ranks) // 10 * (column % 2) * 100_000 + ranks
        keys = tsg.features.fingerprint(values * len(column) + column).numpy()
        logits = ((keys % 1000 - 499.5) / 300 * (keys // 1000 % 4 == 0)).sum(1) - 1
        rows = np.column_stack([random.random(examples) < 1 / (1 + np.exp(-logits)), values])
        header = ",".join(["label", *(f"c{i}" for i in column)])
        np.savetxt(path := folder / f"day{day}.csv", rows, "%d", ",", header=header, comments="")
        yield path


def choose_kinds(columns: list[str], args: argparse.Namespace) -> dict[str, Any]:
    """Returns the encoder's features. A column is a category unless an option says otherwise."""
    kinds: dict[str, Any] = {name.upper(): Category() for name in sorted(columns, key=str.upper)}
    # Criteo's logs name their numeric columns I1 to I13.
    numeric = [*args.numeric, *(name for name in kinds if re.fullmatch(r"I\d+", name))]
    kinds |= {name.upper(): Number(decimal=args.decimal) for name in numeric}
    for name, _, separator in (each.partition("=") for each in args.list):
        kinds[name.upper()] = Category(separator=separator)
    if columns[-1] == "features":  # the one column of libsvm, libffm and Vowpal Wabbit files
        kinds = {"FEATURES": tsg.features.Pairs(), args.label.upper(): None}
    for name in (args.label, *args.ignore):
        if kinds.pop(name.upper(), "absent") == "absent":
            raise ValueError(f"the log has no column {name!r}; it has {columns}")
    return kinds | {each.upper(): Cross(*each.upper().split(",")) for each in args.cross}


def read_days(path: Path, label: str, days: int) -> Iterator[Day]:
    """Cuts one log into equal days. The days share a reader, so consume their batches in order."""
    examples = sum(map(len, tsg.data.read(path, 2**14, label=label)))
    if (size := min(256, examples // (5 * days))) == 0:
        raise ValueError(f"{path} has {examples} examples, too few for {days} day(s)")
    batches, count = iter(tsg.data.read(path, size, label=label)), -(-examples // size)
    for day in range(days):
        own = count * (day + 1) // days - count * day // days
        parts = own * 4 // 5, own - own * 4 // 5
        training, testing = (itertools.islice(batches, part) for part in parts)
        yield [path.name, path.stat().st_size, days, day], training, testing


def untrained(days: Iterator[Day], trained: list[Any]) -> Iterator[Day]:
    """Yields the days whose identity is not in `trained`, the checkpoint's list."""
    for place, training, testing in days:
        if place in trained:
            sum(1 for _ in itertools.chain(training, testing))  # moves the reader past this day
        elif any(other[:2] == place[:2] and other[2] != place[2] for other in trained):
            raise ValueError("the checkpoint has cut this log into other days; give its --days")
        else:
            yield place, training, testing


def move_aside(out: Path) -> None:
    """Moves an earlier run's files to `out/earlier-N`, so that a new run cannot overwrite them."""
    names = "checkpoint", "day[0-9]*/", "report.png", "model.tsg"
    if parts := [part for name in names for part in out.glob(name)]:
        folder = next(f for n in itertools.count(1) if not (f := out / f"earlier-{n}").exists())
        folder.mkdir()
        for part in parts:
            part.rename(folder / part.name)


def draw(path: Path, days: list[dict[str, Any]]) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    def whole_numbers() -> MaxNLocator:
        return MaxNLocator(6, steps=[1, 2, 5, 10], integer=True, min_n_ticks=1)

    figure = Figure(figsize=(12, 3.5), layout="constrained")
    for axes, name in zip(figure.subplots(1, 3), days[0], strict=True):
        axes.plot(range(1, len(days) + 1), [day[name] for day in days], marker=".")
        axes.set(title=name, xlabel="day")
        axes.xaxis.set_major_locator(whole_numbers())
        axes.ticklabel_format(style="plain", useOffset=False)
        if isinstance(days[0][name], int):
            axes.yaxis.set_major_locator(whole_numbers())
            axes.yaxis.set_major_formatter("{x:,.0f}")
    figure.savefig(path, dpi=120)


def run(args: argparse.Namespace, paths: list[Path], days_a_file: int) -> None:
    # Opening every log now reports a wrong path before any training.
    logs = [tsg.data.read(path, 10_000, label=args.label) for path in paths]
    encoder = Encoder(choose_kinds(logs[0].columns, args))
    model = DailyModel(encoder, args.max_rows, args.min_count)
    optimizers = [
        tsg.optim.FTRL(model.table.parameters(), lr=0.3, l2=1.0, l21=0.25),
        tsg.optim.Adagrad(model.head.parameters(), lr=0.02),
    ]
    state: dict[str, Any] = {
        "kinds": str(encoder.features),
        "days": [],
        "lookups": [],
        "report": [],
    }
    if args.resume:
        state = tsg.distributed.load(args.out / "checkpoint", model, optimizers)
        if state.get("kinds") != str(encoder.features):
            raise ValueError(f"the checkpoint was trained on other columns: {state.get('kinds')}")
        print(f"Resuming after day {len(state['days'])}.")
    else:
        encoder.fit(itertools.islice(logs[0], 1))
    if args.l21 is not None:
        optimizers[0].param_groups[0]["l21"] = args.l21
    served, tracker = tsg.nn.compact(model), tsg.nn.ChangeTracker(model)
    days = (day for path in paths for day in read_days(path, args.label, days_a_file))
    for place, training, testing in untrained(days, state["days"]):
        state["lookups"].append(0)
        for batch in training:
            criterion = torch.nn.BCEWithLogitsLoss(batch.weights, reduction="sum")
            criterion(model(batch), batch.labels).backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
            state["lookups"][-1] += 1
        idle_lookups = sum(state["lookups"][-args.idle_days :])
        evicted = model.table.evict(optimizers, idle_lookups=idle_lookups, zero=True)
        if not state["days"]:
            move_aside(args.out)
        state["days"].append(place)
        (folder := args.out / f"day{len(state['days'])}").mkdir(parents=True, exist_ok=True)
        save_file(tracker.take(), changes := folder / "changes.safetensors")
        if args.package and len(state["days"]) == 1:
            tsg.serving.save(served, batch, args.out / "model.tsg")

        tsg.nn.apply_changes(served, load_file(changes))  # a server would make this call
        metrics = tsg.metrics.ClickMetrics()
        for batch in testing:
            metrics.update(served(batch), batch.labels, batch.weights)

        held, size, loss = (
            model.table.num_keys,
            changes.stat().st_size,
            metrics.compute()["log_loss"],
        )
        state["report"].append({"keys held": held, "bytes shipped": size, "test log loss": loss})
        # The checkpoint is saved last. A run that stops earlier trains this day again when it
        # resumes, and writes the same changes.
        tsg.distributed.save(args.out / "checkpoint", model, optimizers, extra=state)
        print(
            f"day {len(state['days'])}: {held:,} keys held, {len(evicted):,} evicted, "
            f"{size:,} bytes shipped, test log loss {loss:.4f}"
        )
    draw(args.out / "report.png", state["report"])
    print(f"Saved report.png, checkpoint and each day's changes in {args.out}")


def main(words: list[str] | None = None) -> None:
    args = parse_arguments(words)
    if min(args.days, args.idle_days) < 1:
        sys.exit("error: --days and --idle-days must be at least 1")
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        paths = args.data or list(generate_days(Path(folder), args.days))
        try:
            run(args, paths, args.days if args.data and len(paths) == 1 else 1)
        except (OSError, ValueError) as error:
            sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
