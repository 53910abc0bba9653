"""Reads click logs as batches. pyarrow is imported only at the first call of `read`."""

import os
from collections.abc import Sequence
from typing import Any

from .._ranks.peers import Group

__all__ = ["read"]


def read(
    paths: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
    batch_size: int,
    *,
    label: str | None = None,
    weight: str | None = None,
    keep_negatives: float = 1.0,
    shuffle: int = 0,
    seed: int = 0,
    format: str | None = None,
    names: Sequence[str] | None = None,
    separator: str | None = None,
    group: Group = None,
    encoding: str | None = None,
) -> Any:
    """Returns an ``IterableDataset`` of the batches of a log. A thread reads ahead of the caller.

    ``batch[name]`` is a column, as an Arrow array, and `features.Encoder` takes the whole batch.
    ``batch.labels`` is a float32 vector with 0 or 1 for each example, or None without a column of
    labels. ``batch.weights`` is a float32 vector of the examples' weights.

    The dataset has ``columns``, ``state_dict()`` and ``load_state_dict(state)``. The first pass
    after a load resumes from the saved position, at any world size, and goes on into any files that
    have been added at the end. Every other pass starts at the first example.

    Args:
        paths: Files, folders, patterns or URIs of Arrow's file systems. The files are read in the
            order of their names, where ``day_2`` goes before ``day_10``.
        batch_size: The number of examples in one rank's batch.
        label: The column of labels: 0 and 1, -1 and 1, true and false, or yes and no.
        weight: The column of the examples' weights.
        keep_negatives: The probability that an example with the label 0 is kept. The kept
            negatives' weights are divided by it, so predictions need no correction.
        shuffle: The number of consecutive examples that are shuffled together, anew in each pass.
            With 0 the examples keep their order.
        seed: The seed for ``keep_negatives`` and ``shuffle``. It must be the same on every rank.
        format: ``"csv"``, ``"parquet"``, ``"jsonl"``, ``"libsvm"``, ``"libffm"`` or ``"vw"``. By
            default each file's name decides. A suffix, as in ``"csv.gz"``, gives the compression.
        names: The column names, for delimited text that has no header.
        separator: The character between the cells of delimited text. By default it is whichever of
            tab, comma, semicolon and bar the header has.
        group: The process group whose ranks divide the examples among them, by default the world.
            All ranks get the same number of batches, so a rank's last batch may be empty.
        encoding: The encoding of text that is neither UTF-8 nor UTF-16, such as ``"cp1252"``.
    """
    from ._dataset import LogDataset
    from ._file import Options
    from ._log import Log

    options = Options(label, weight, format, names, separator, encoding)
    return LogDataset(Log.at(paths, options), batch_size, keep_negatives, shuffle, seed, group)
