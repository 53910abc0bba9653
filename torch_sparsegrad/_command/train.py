"""The subcommand `train`."""

import argparse
import os
import time
from collections.abc import Iterator

import torch
import torch.distributed as dist

from .. import distributed
from .._ranks.peers import Peers
from ..metrics import ClickMetrics
from .job import Job, plan_job
from .models import MODELS, make_optimizers, train_step
from .passes import RANK, RANKS, Step, on_device, say
from .report import report
from .runs import BEST, LATEST, move_aside

_CURVE_POINTS = 40


class _Trainer:
    def __init__(self, job: Job) -> None:
        self.job, self.args, self.record = job, job.args, job.record
        torch.manual_seed(0)
        with torch.device(self.args.device):
            tables_on = "meta" if RANKS > 1 else None  # so that no rank ever holds a whole table
            self.model = MODELS[self.record.model](self.record.recipe, tables_on)
            if RANKS > 1:
                distributed.shard(self.model)
        self.optimizers = make_optimizers(self.model, 1.0)
        self._owns_folder = self.args.resume
        identity = job.training.passes.identity()
        if self.args.resume:
            self._resume(identity)
        if self.args.l1 is not None:
            self.optimizers[0].param_groups[0]["l1"] = self.args.l1
        self.record.log = identity
        self.record.epochs = max(self.args.epochs or self.record.epochs, self.record.epoch + 1)
        self.parallel = distributed.data_parallel(self.model) if RANKS > 1 else self.model
        self.examples, self.seconds = 0, 0.0

    def _resume(self, identity: str) -> None:
        record = self.record
        distributed.load(self.args.out / LATEST, self.model, self.optimizers)
        if self.args.from_start or record.log != identity:
            say(f"Resuming on {self.job.training.passes.title}, from its first row.")
            record.epoch, record.seen, record.curve, record.best = 0, 0, [], None
        else:
            epoch = f" of epoch {record.epoch + 1}" if record.epoch else ""
            say(f"Resuming after {record.seen:,} examples{epoch}.")

    def _require_finite(self, is_finite: bool) -> None:
        if not all(Peers().gather(is_finite)):
            raise ValueError(
                f"the model is no longer finite after {self.record.seen:,} examples, so it is not "
                "saved. Look for huge weights of examples, or huge values of pairs, before there"
            )

    def _save(self, name: str) -> None:
        extremes = [each for p in self.model.parameters() if p.numel() for each in p.aminmax()]
        self._require_finite(bool(torch.stack(extremes).isfinite().all()))
        if not self._owns_folder and RANK == 0:
            move_aside(self.args.out)
        self._owns_folder = True
        optimizers = self.optimizers if name == LATEST else None
        distributed.save(self.args.out / name, self.model, optimizers, extra=self.record.as_extra())

    def _steps(self, end: int) -> Iterator[Step]:
        record, args = self.record, self.args
        purpose = f"epoch {record.epoch + 1}" if record.epochs > 1 else "training"
        return self.job.training.passes.steps(
            purpose,
            self.job.encoder,
            range(record.seen, end),
            args.batch_size,
            is_shared=True,
            negatives=args.keep_negatives,
            epoch=record.epoch,
        )

    def _train_to(self, end: int) -> None:
        """Trains from `record.seen` up to row `end` of the log, within the current epoch."""
        record, size = self.record, len(self.job.training.rows)
        begin = plotted = record.seen
        start, sums = time.perf_counter(), torch.zeros(2, device=self.args.device)
        for count, step in enumerate(self._steps(end), 1):
            ids, labels, weights = on_device(step, self.args.device)
            loss = train_step(self.parallel(ids), labels, weights, self.optimizers, RANKS)
            sums += torch.stack([loss, weights.sum()])
            record.seen = step.end
            if record.seen - plotted >= size * record.epochs / _CURVE_POINTS:
                total_loss, total_weight = (Peers().add_up(sums) if RANKS > 1 else sums).tolist()
                self._require_finite(total_loss * 0 == 0)
                if total_weight > 0:
                    record.curve.append(
                        (record.epoch * size + record.seen, total_loss / total_weight)
                    )
                sums, plotted = sums.zero_(), record.seen
            if count % self.args.checkpoint_every == 0:
                self._save(LATEST)
        record.seen = max(begin, end)
        self.examples += record.seen - begin
        self.seconds += time.perf_counter() - start

    @torch.no_grad()
    def _keep_if_best(self) -> None:
        (passes, rows), record, metrics = self.job.testing, self.record, ClickMetrics()
        for step in passes.steps("testing", self.job.encoder, rows, is_shared=True):
            ids, labels, weights = on_device(step, self.args.device)
            metrics.update(self.model(ids), labels, weights)
        loss = metrics.compute()["log_loss"]
        say(f"Epoch {record.epoch + 1} has a test loss of {loss:.4f}.")
        if record.best is None or loss <= record.best[1]:
            record.best = record.epoch, loss
            self._save(BEST)

    def train(self) -> None:
        record, size = self.record, len(self.job.training.rows)
        while True:
            last = (self.args.stop_after or size * record.epochs) - size * record.epoch
            self._train_to(min(size, last))
            if record.epochs > 1 and record.seen >= size:
                self._keep_if_best()
            self._save(LATEST)
            if last <= size or record.epoch + 1 == record.epochs:
                return
            record.epoch, record.seen = record.epoch + 1, 0


def run(args: argparse.Namespace) -> None:
    if args.device == "cuda":
        if not torch.cuda.is_available():
            raise ValueError(
                f"--device is cuda, but torch {torch.__version__} sees no GPU; pass --device cpu"
            )
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    existing = next(each for each in (args.out, *args.out.absolute().parents) if each.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise ValueError(f"--out is {args.out}, but {existing} is no folder that can be written")
    job = plan_job(args)
    if RANKS > 1:
        dist.init_process_group("nccl" if args.device == "cuda" else "gloo")
    (trainer := _Trainer(job)).train()
    speed = trainer.examples / trainer.seconds
    del trainer  # the report loads the model again, compacted
    if RANKS > 1:
        dist.destroy_process_group()
    if RANK == 0:
        report(job, speed)
