"""Click logs as batches. pyarrow is imported at the first `read`."""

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
    """An ``IterableDataset`` of the batches of a log, which a thread reads ahead.

    ``batch[name]`` is a column, as an Arrow array, and `features.Encoder` takes the whole batch.
    ``batch.labels`` has 0 or 1 for each example, or is None. ``batch.weights`` has their weights.

    The dataset has ``columns``, ``state_dict()`` and ``load_state_dict(state)``. The first pass
    after a load goes on from the saved place, at any world size, and into any files that have been
    added at the end. Every other pass starts at the first example.

    Args:
        paths: Files, folders, patterns or URIs of Arrow's file systems. The files are read in the
            order of their names, where ``day_2`` goes before ``day_10``.
        batch_size: The examples in one rank's batch.
        label: The column of labels: 0 and 1, -1 and 1, true and false, or yes and no.
        weight: The column of the examples' weights.
        keep_negatives: The chance that an example with the label 0 is kept. The weights of those
            that stay are divided by it, so predictions need no correction.
        shuffle: The size of a window of examples, which is shuffled anew in each pass.
        seed: For both of those. It is the same on every rank.
        format: ``"csv"``, ``"parquet"``, ``"jsonl"``, ``"libsvm"``, ``"libffm"`` or ``"vw"``. By
            default a file's name gives it. A suffix, as in ``"csv.gz"``, gives the compression.
        names: The columns of delimited text that has no header.
        separator: That of delimited text. By default the header's: tab, comma, semicolon or bar.
        group: The process group whose ranks share the examples out, by default the world. All get
            the same number of batches, so a rank's last one may be empty.
        encoding: That of text which is not UTF-8 or UTF-16, such as ``"cp1252"``.
    """
    from ._dataset import LogDataset
    from ._file import Options
    from ._log import Log

    options = Options(label, weight, format, names, separator, encoding)
    return LogDataset(Log.at(paths, options), batch_size, keep_negatives, shuffle, seed, group)
