"""Passes over a log. One thread reads and another encodes, while the caller runs the model."""

import os
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from ..data._log import Log, read_ahead, without_negatives
from ..data._rows import Batch, Cursor
from ..features import Category, Encoder, Ids
from .generated import Generated

RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
_SCORED_AT_ONCE = 8192
_SAMPLED_ROWS = 10_000


def say(text: str) -> None:
    if RANK == 0:
        print(text, flush=True)


def progress(purpose: str, total: int | None) -> Any:
    return tqdm(desc=purpose, total=total, unit=" examples", unit_scale=True, disable=RANK > 0)


class Step(NamedTuple):
    """This rank's examples of one batch."""

    ids: Ids
    labels: Tensor
    weights: Tensor
    groups: Tensor | None
    end: int  # the row of the log after the batch's last


class Passes:
    """Runs passes over ranges of a log's rows.

    A pass that starts where the last one ended costs no seeking. Any other start reopens the log.
    """

    def __init__(self, log: Log) -> None:
        self.log = log
        self._position: int | None = None  # the cursor's row, or None while a pass is under way
        self._cursor = Cursor(())

    @property
    def title(self) -> str:
        first, count = self.log.files[0], len(self.log.files)
        if isinstance(first, Generated):
            return first.path
        name = first.path.rpartition("/")[2]
        return f"the log {name}" + (f" and {count - 1:,} more files" if count > 1 else "")

    def identity(self) -> str:
        """Returns a signature of the log's contents, which does not depend on its files' names.

        A checkpoint records it, so that `--resume` can tell whether it is given the same log.
        """
        if isinstance(self.log.files[0], Generated):
            return self.title
        checksum = 0
        for system, path, size in (file.stored for file in self.log.files):
            with system.open_input_file(path) as file:
                for part in range(17):
                    file.seek(max(0, size - 2**16) * part // 16)
                    checksum = zlib.crc32(file.read(2**16), checksum)
        return (
            f"{sum(file.stored.size for file in self.log.files)} bytes, sampled as {checksum:08x}"
        )

    def sample(self) -> Batch:
        """Returns the log's first rows, from which the columns' kinds and medians are chosen."""
        if not (rows := Cursor(self.log.blocks()).take(_SAMPLED_ROWS)):
            raise ValueError(f"{self.title} has 0 examples")
        return self.log.batch(rows)

    def _encoded(
        self, encoder: Encoder, cursor: Cursor, size: int, rank: int, ranks: int, group: str | None
    ) -> Iterator[list[Step]]:
        """Yields lists of steps. Many are encoded at once, to spread the encoder's Python cost."""
        grouper = group and Encoder({"group": Category(group)})
        while rows := cursor.take_batches(size):
            own = self.log.batch(
                rows.take(np.arange(rank, rows.size, ranks)) if ranks > 1 else rows
            )
            ids, groups, steps = encoder(own), grouper(own).values if grouper else None, []
            if groups is not None and len(groups) != len(own):
                raise ValueError(f"--group {group} has lists, but must have one value a row")
            for first in range(0, rows.size, size):
                last = min(first + size, rows.size)
                part = slice(*(-((rank - bound) // ranks) for bound in (first, last)))
                assert own.labels is not None
                labelled = (
                    own.labels[part],
                    own.weights[part],
                    groups if groups is None else groups[part],
                )
                end = int(rows.facts["slot"][last - 1]) + 1
                steps.append(Step(ids._examples(part.start, part.stop), *labelled, end))
            yield steps

    def steps(
        self,
        purpose: str,
        encoder: Encoder,
        rows: range,
        size: int = _SCORED_AT_ONCE,
        *,
        is_shared: bool = False,
        negatives: float = 1.0,
        epoch: int = 0,
        group: str | None = None,
    ) -> Iterator[Step]:
        """Yields these rows in encoded batches of `size`, under a progress bar named `purpose`.

        With `is_shared`, each rank gets only its part of every batch. `negatives` is the share of
        the examples without a click to keep, and `group` the column for `Step.groups`.
        """
        if not rows:
            return
        if self._position != rows.start:
            self._cursor = Cursor(read_ahead(self.log.blocks(rows.start), 2))
        self._position, done = None, rows.start
        parts = self._cursor.parts(len(rows))
        kept = Cursor(without_negatives(each, negatives, 0, epoch) for each in parts)
        share = (RANK, RANKS) if is_shared else (0, 1)
        with progress(purpose, len(rows)) as bar:
            for steps in read_ahead(self._encoded(encoder, kept, size, *share, group), 2):
                yield from steps
                bar.update(steps[-1].end - done)
                done = steps[-1].end
            bar.update(rows.stop - done)
        self._position = rows.stop


def on_device(step: Step, device: str) -> tuple[Ids, Tensor, Tensor]:
    if device == "cpu":
        return step.ids, step.labels, step.weights
    return step.ids.to(torch.device(device)), step.labels.to(device), step.weights.to(device)
