"""The subcommand `predict`."""

import argparse
import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import pyarrow as pa
import pyarrow.csv

from ..data._log import Log, read_ahead
from ..data._rows import Batch
from ..features import Encoder, Ids
from .passes import RANK, progress
from .runs import load_served, open_for_scoring, read_record


def encoded_batches(purpose: str, log: Log, encoder: Encoder) -> Iterator[tuple[Batch, Ids]]:
    batches = (log.batch(rows) for rows in read_ahead(log.blocks(), 2) if rows.size)
    with progress(purpose, None) as bar:
        for batch, ids in read_ahead(((each, encoder(each)) for each in batches), 2):
            yield batch, ids
            bar.update(len(batch))


@contextlib.contextmanager
def _written_whole(path: Path) -> Iterator[IO[bytes]]:
    """Opens a file that appears at `path` only once it is complete, unless `path` is a stream.

    A file that stopped short would pass for the predictions of a shorter log.
    """
    is_stream = path.exists() and not path.is_file()
    target = path if is_stream else path.resolve()
    draft = path if is_stream else target.with_name(f".unfinished-{target.name}")
    draft.parent.mkdir(parents=True, exist_ok=True)
    try:
        with draft.open("wb") as file:
            yield file
        if not is_stream:
            draft.replace(target)
    finally:
        if not is_stream:
            draft.unlink(missing_ok=True)


def run(args: argparse.Namespace) -> None:
    if RANK > 0:
        return
    record = read_record(args.run)
    log, model = open_for_scoring(record, args), load_served(args.run, record)
    if any(Path(file.path).resolve() == args.out.resolve() for file in log.files):
        raise ValueError(f"--out is {args.out}, which is one of the log's files; name another")
    no_header = pyarrow.csv.WriteOptions(include_header=False)
    with _written_whole(args.out) as file:
        for _, ids in encoded_batches("predicting", log, record.recipe.encoder()):
            probabilities = model(ids).double().sigmoid().numpy()  # float32 would round some to 1
            pyarrow.csv.write_csv(pa.table([probabilities], ["probability"]), file, no_header)
