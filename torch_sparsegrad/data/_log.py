"""The files of a log, as one sequence of rows with labels and weights."""

import collections
import dataclasses
import re
import threading
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from ..features import cross, to_number
from ..features._cells import as_text, plain_name
from ..features._plan import Use
from ._delimited import Delimited, Quoted, Unquoted
from ._file import COMPRESSIONS, LogFile, Options
from ._paths import Stored, find_files
from ._rows import Batch, Rows, trimmed
from ._tokens import Libffm, Libsvm, VowpalWabbit
from ._typed import JsonLines, Parquet

Item = TypeVar("Item")

_FORMATS: dict[str, type[LogFile]] = {
    **dict.fromkeys(("csv", "tsv", "text"), Delimited),
    **dict.fromkeys(("parquet", "pq"), Parquet),
    **dict.fromkeys(("jsonl", "json", "ndjson"), JsonLines),
    **dict.fromkeys(("libsvm", "svm", "libfm"), Libsvm),
    **dict.fromkeys(("libffm", "ffm"), Libffm),
    **{"vw": VowpalWabbit, "quoted": Quoted, "unquoted": Unquoted},
}
_LABEL_WORDS = {"false": 0, "no": 0, "true": 1, "yes": 1}
_LABEL = re.compile(r"([+-]?[01])([.,]0*)?(e[+-]?0+)?")


def read_ahead(items: Iterable[Item], depth: int) -> Iterator[Item]:
    """Yields `items`, while a thread prepares the next `depth` of them. No item may be None."""
    worker, source = ThreadPoolExecutor(1), iter(items)
    thread = worker.submit(threading.current_thread).result()
    try:
        pending = collections.deque(worker.submit(next, source, None) for _ in range(depth))
        while (item := pending.popleft().result()) is not None:
            pending.append(worker.submit(next, source, None))
            yield item
    # The garbage collector may close this generator in the worker thread, which cannot wait for
    # itself.
    finally:
        worker.shutdown(wait=threading.current_thread() is not thread, cancel_futures=True)


def _open(stored: Stored, options: Options) -> LogFile:
    """Returns a file's reader, by the last two suffixes of its name or of `options.format`."""

    def split(name: str) -> tuple[str, str | None]:
        *rest, last = name.lower().split(".")
        return (
            (rest[-1] if rest else "", COMPRESSIONS[last]) if last in COMPRESSIONS else (last, None)
        )

    suffix, compression = split(stored.path.rpartition("/")[2])
    if options.format is not None:
        suffix, given = split(options.format)
        compression = given or compression
        if suffix not in _FORMATS:
            raise ValueError(f"format is {options.format!r}, but must be one of {list(_FORMATS)}")
    kind = _FORMATS.get(suffix, Delimited)
    if not issubclass(kind, Delimited) and (options.names or options.separator):
        raise ValueError(
            f"names and separator are for delimited text, but {stored.path} is {suffix}"
        )
    return kind(stored, compression, options)


def _text_of(file: LogFile, rows: Rows, name: str) -> Any:
    names = list(map(plain_name, rows.names))
    if plain_name(name) not in names:
        raise ValueError(
            f"{file.path} has no column {name!r}; it has {[n for n in rows.names if n]}"
        )
    return trimmed(as_text(name, rows.column(names.index(plain_name(name))), Use.ANY))


def _refuse_cell(file: LogFile, rows: Rows, name: str, cell: Any, at: int, why: str) -> ValueError:
    text = cell.cast(pa.large_binary()).as_py()[:80].decode(errors="replace")
    return file.error(rows.facts["line"][at], f"{name} is {text!r}, but {why}")


def _read_labels(file: LogFile, rows: Rows, name: str, seen: set[int]) -> Any:
    """Returns the labels as 0 and 1, and adds their original values to the file's `seen`.

    A file with both -1 and 0 is refused, as one of the two may mean "unknown".
    """
    encoded = _text_of(file, rows, name).view(pa.large_binary()).dictionary_encode()
    values: list[bool] = []
    for cell in encoded.dictionary:
        text = cell.as_py().decode(errors="replace").lower()
        value = int(found[1]) if (found := _LABEL.fullmatch(text)) else _LABEL_WORDS.get(text)
        if value is None or {-1, 0} <= seen | {value}:
            at = pc.index(encoded.indices, len(values)).as_py()
            why = "the labels must be 0 and 1, or -1 and 1, or true and false, or yes and no"
            raise _refuse_cell(file, rows, name, cell, at, why)
        seen.add(value)
        values.append(value == 1)
    return np.array(values, "f4")[encoded.indices.to_numpy()]


def _read_weights(file: LogFile, rows: Rows, name: str) -> Any:
    cells = _text_of(file, rows, name)
    weights = to_number(cells).float()
    if len(bad := (~weights.isfinite() | (weights < 0)).nonzero()):
        why = "a weight must be a plain number of at least 0, such as 2.5"
        raise _refuse_cell(file, rows, name, cells[int(bad[0])], int(bad[0]), why)
    return weights.numpy()


class Log:
    """The files of a log, as one sequence of rows.

    `starts` has the number of rows before each file, and then the total. It grows as files are
    counted or read.
    """

    def __init__(self, files: Sequence[LogFile]) -> None:
        self.files, self.starts = files, [0]
        self.places = [f"{file.path}, {file.unit}" for file in files]
        self.first = next((file for file in files if file.columns()), None) or files[0]
        self.header = list(self.first.columns())
        self.columns = [name for name in self.header if name]
        if not self.columns or not any(file.stored.size for file in files):
            raise ValueError(f"{self.first.path} is empty")
        label, weight = self.first.label_and_weight()
        for name in filter(None, (label, weight)):
            if plain_name(name) not in map(plain_name, self.columns):
                raise ValueError(f"{self.first.path} has no column {name!r}; it has {self.columns}")
        self.has_labels = label is not None
        if isinstance(self.first, JsonLines):
            for file in (each for each in files if isinstance(each, JsonLines)):
                needed = (*file.options.needed, *self.columns)
                file.options = dataclasses.replace(file.options, needed=needed)

    @classmethod
    def at(cls, paths: Any, options: Options) -> "Log":
        return cls([_open(stored, options) for stored in find_files(paths)])

    def count(self) -> int:
        for file in self.files[len(self.starts) - 1 :]:
            self.starts.append(self.starts[-1] + file.count())
        return self.starts[-1]

    def blocks(self, begin: int = 0) -> Iterator[Rows]:
        """Yields the rows from row `begin` on. Files known to end before it are not opened."""
        starts = self.starts
        for i, file in enumerate(self.files):
            if i + 1 < len(starts) and starts[i + 1] <= begin:
                continue
            (label, weight), done, labels = file.label_and_weight(), starts[i], set[int]()
            if self.has_labels and label is None:
                raise ValueError(
                    f"{file.path} has no labels, but {self.first.path} has; read them separately"
                )
            for rows in file.blocks():
                rows.facts["file"], rows.facts["slot"] = i, np.arange(done, done + rows.size)
                rows, done = rows.part(max(0, begin - done), rows.size), done + rows.size
                if rows.size and label is not None:
                    rows.facts["label"] = _read_labels(file, rows, label, labels)
                if rows.size and weight is not None:
                    rows.facts["weight"] = _read_weights(file, rows, weight)
                yield rows
            if starts[i + 1 : i + 2] not in ([], [done]):
                raise ValueError(
                    f"{file.path} has changed while the log was being read; read only files that "
                    "are complete"
                )
            starts[i + 1 : i + 2] = [done]

    def batch(self, rows: Rows, everyones: Rows | None = None) -> Batch:
        return Batch(rows, self.places, self.has_labels, everyones)


def without_negatives(rows: Rows, kept_share: float, seed: int, epoch: int) -> Rows:
    """Keeps each negative row with the probability `kept_share`, and divides its weight by that.

    The choice depends on the row's slot, the seed and the epoch, and so not on blocks or ranks.
    """
    if kept_share == 1:
        return rows
    slots = torch.from_numpy(rows.facts["slot"].copy())
    draws = cross([torch.full_like(slots, epoch), slots], 2**53, hash_key=seed).numpy()
    rows = rows.take(np.flatnonzero((rows.facts["label"] > 0) | (draws < kept_share * 2**53)))
    rows.facts["weight"] /= np.where(rows.facts["label"] > 0, 1, kept_share)
    return rows
