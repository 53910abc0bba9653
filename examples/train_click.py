"""Trains a wide-and-deep click model on the first four fifths of a log, and tests it on the rest.

Under torchrun its tables are sharded over the ranks.
"""

import argparse
import os
import sys
import time
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from click_log import Block, batches, generate_log, read_log
from click_model import WideAndDeep, make_optimizers, train_step
from click_report import Scores, draw, sweep_l1
from delimited import DataError
from tqdm import tqdm

import torch_sparsegrad as tsg

RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
CURVE_POINTS = 40


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not positive")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--data", type=Path, help="Criteo's TSV, or CSV or TSV with a header; may be gzipped")
    add("--label", default="label", help="the label's column (default: label)")
    add("--numeric", nargs="+", default=[], metavar="COLUMN", help="counts; others are categories")
    add("--examples", type=positive, default=200_000, help="the size of the generated log")
    add("--out", type=Path, default=Path("runs/click"), help="default: runs/click")
    add("--device", default="cpu", choices=["cpu", "cuda"])
    add("--rows", type=positive, default=2**20, help="the size of the hashed tables")
    add("--batch-size", type=positive, default=256, help="over all ranks")
    add("--l1", type=float, default=1.0)
    add(
        "--sweep",
        nargs="*",
        type=float,
        default=[0, 0.5, 1, 2, 4, 8, 16],
        metavar="L1",
        help="the strengths of the size chart; give none to skip it",
    )
    add("--checkpoint-every", type=positive, default=10_000, metavar="STEPS")
    add("--stop-after", type=positive, metavar="EXAMPLES", help="end the training early")
    add("--resume", action="store_true", help="go on from the checkpoint in --out")
    return parser.parse_args()


class Log:
    """A log that is read anew for each pass, so that its size does not matter."""

    def __init__(self, args: argparse.Namespace) -> None:
        self._args = args
        self.title = (
            f"the log {args.data.name}" if args.data else "a generated log, not real clicks"
        )
        self.size = self.columns = 0
        for ids, _ in progress(self._blocks(), "checking"):
            self.size, self.columns = self.size + len(ids), ids.shape[1]
        self.train_size = self.size * 4 // 5
        if self.train_size == 0:
            raise DataError(f"{self.title} has {self.size} examples, too few to train and test on")

    def _blocks(self) -> Iterator[Block]:
        args = self._args
        if args.data:
            return read_log(args.data, args.rows, args.label, args.numeric)
        return generate_log(args.rows, args.examples)

    def read(self, purpose: str, begin: int, end: int) -> Iterator[Block]:
        yield from progress(
            batches(self._blocks(), self._args.batch_size, begin, end), purpose, end - begin
        )


def progress(blocks: Iterable[Block], purpose: str, total: int | None = None) -> Iterator[Block]:
    with tqdm(
        desc=purpose, total=total, unit=" examples", unit_scale=True, disable=RANK > 0
    ) as bar:
        for block in blocks:
            yield block
            bar.update(len(block[0]))


def train(args: argparse.Namespace, log: Log, model: WideAndDeep) -> tuple[list[Any], float]:
    """Returns the learning curve and the examples a second, reading included."""
    optimizers, checkpoint = make_optimizers(model, args.l1), args.out / "checkpoint"
    state: dict[str, Any] = {"seen": 0, "curve": []}
    if args.resume:
        try:
            state = tsg.distributed.load(checkpoint, model, optimizers)
        except (OSError, ValueError, RuntimeError) as error:
            sys.exit(f"error: {error}")
        say(f"Resuming after {state['seen']:,} examples.")
    parallel = tsg.distributed.data_parallel(model) if RANKS > 1 else model
    begin = plotted = state["seen"]
    end = max(begin, min(log.train_size, args.stop_after or log.size))
    loss, start = torch.zeros((), device=args.device), time.perf_counter()
    for step, (ids, labels) in enumerate(log.read("training", begin, end), 1):
        mine = [each[RANK::RANKS].to(args.device) for each in (ids, labels)]
        loss += train_step(parallel, optimizers, mine[0], mine[1], RANKS)
        state["seen"] += len(ids)
        if state["seen"] - plotted >= log.train_size / CURVE_POINTS:
            if RANKS > 1:
                dist.all_reduce(loss)
            state["curve"].append((state["seen"], float(loss) / (state["seen"] - plotted)))
            loss, plotted = loss.zero_(), state["seen"]
        if step % args.checkpoint_every == 0:
            tsg.distributed.save(checkpoint, model, optimizers, extra=state)
    speed = (end - begin) / (time.perf_counter() - start)
    tsg.distributed.save(checkpoint, model, optimizers, extra=state)
    return state["curve"], speed


def save_for_serving(model: torch.nn.Module, columns: int, out: Path) -> str:
    """As TorchScript, which examples/serve loads, or by torch.export if torch has none."""
    if hasattr(torch.jit, "script"):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*torch.jit.*")  # its deprecation notice
            torch.jit.script(model).save(out / "model.pt")
        return "model.pt"
    ids, batch = torch.zeros(2, columns, dtype=torch.int64), torch.export.Dim("batch")
    torch.export.save(
        torch.export.export(model, (ids,), dynamic_shapes=({0: batch},)), out / "model.pt2"
    )
    return "model.pt2"


def report(
    args: argparse.Namespace, log: Log, model: WideAndDeep, curve: Any, speed: float
) -> None:
    """Tests the very model that is saved for serving."""
    served = tsg.distributed.load_for_serving(args.out / "checkpoint", model)
    scores = Scores()
    for ids, labels in log.read("testing", log.train_size, log.size):
        scores.add(served(ids), labels)
    saved = save_for_serving(torch.nn.Sequential(served, torch.nn.Sigmoid()), log.columns, args.out)
    sweep = []
    if args.sweep:
        training = log.read("sweeping l1", 0, log.train_size)
        testing = log.read("testing the sweep", log.train_size, log.size)
        sweep = sweep_l1(args.rows, args.sweep, training, testing, args.device)
    draw(args.out / "report.png", f"Trained on {log.title}", curve, sweep)
    say(f"test log loss     {scores.log_loss:.4f}")
    say(f"test AUC          {scores.auc:.4f}")
    say(f"examples a second {speed:,.0f}")
    kept = int(served.wide.rows.count_nonzero())
    say(f"non-zero weights  {kept:,} of {args.rows:,} in the wide part")
    say(f"Saved {saved}, report.png and checkpoint in {args.out}")


def say(text: str) -> None:
    if RANK == 0:
        print(text, flush=True)


def main() -> None:
    args = parse_arguments()
    if args.device == "cuda":
        if not torch.cuda.is_available():
            sys.exit(f"--device is cuda, but torch {torch.__version__} sees no GPU")
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    try:
        log = Log(args)
    except DataError as error:
        sys.exit(f"error: {error}")
    say(f"Training on {log.title}: {log.size:,} examples, {log.columns - 1} columns.")
    if RANKS > 1:
        dist.init_process_group("nccl" if args.device == "cuda" else "gloo")
    torch.manual_seed(0)
    with torch.device(args.device):
        table = tsg.distributed.ShardedEmbeddingBag if RANKS > 1 else tsg.nn.EmbeddingBag
        model = WideAndDeep(args.rows, log.columns, table=table)
    curve, speed = train(args, log, model)
    if RANKS > 1:
        dist.destroy_process_group()
    if RANK == 0:
        report(args, log, model, curve, speed)


if __name__ == "__main__":
    main()
