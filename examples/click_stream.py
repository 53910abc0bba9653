"""Hashed batches from a log. One thread reads and another hashes, while the caller trains."""

import argparse
import collections
import re
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import torch
from click_features import Bags, Hasher
from click_files import Parquet, Source
from click_log import parse_label
from delimited import DataError, bytes_of, convert
from torch import Tensor

import torch_sparsegrad as tsg

_HASHED_AT_ONCE = 1 << 15
_SAMPLE = 10_000  # the first rows, which give the medians
_OPTION_OF = {
    "rows": "--rows",
    "columns": "the columns, less --ignore",
    "medians": "--numeric",
    "lists": "--list",
    "crosses": "--cross",
    "token_parts": "the format",
}


class Examples(NamedTuple):
    ids: Tensor
    labels: Tensor
    bags: list[Bags]

    def part(self, which: slice, device: str = "cpu") -> "Examples":
        bags = []
        for ids, splits, weights in self.bags:
            rows = torch.arange(len(self.ids))[which]
            bounds, kept = torch.ops.torch_sparsegrad.ragged_take_rows(splits, len(ids), rows)
            own_weights = None if weights is None else weights[kept].to(device)
            bags.append(Bags(ids[kept].to(device), bounds.to(device), own_weights))
        return Examples(
            self.ids[which].contiguous().to(device), self.labels[which].to(device), bags
        )


def _read_ahead(blocks: Iterator[Any], depth: int) -> Iterator[Any]:
    reader = ThreadPoolExecutor(1)
    thread = reader.submit(threading.current_thread).result()
    try:
        pending = collections.deque(reader.submit(next, blocks, None) for _ in range(depth))
        while (block := pending.popleft().result()) is not None:
            pending.append(reader.submit(next, blocks, None))
            yield block
    finally:  # the garbage collector may end this in the reader, which cannot wait for itself
        reader.shutdown(wait=threading.current_thread() is not thread)


def _choose_columns(source: Source, label: str, args: argparse.Namespace) -> dict[str, Any]:
    """The options, with the log's own names for its columns. None of them may be of no effect."""
    if source.token_parts and (args.numeric or args.ignore or args.list or args.cross):
        raise DataError(f"{source.title} has no columns for --numeric, --ignore, --list or --cross")
    numeric = [source.find(name, "--numeric") for name in args.numeric]
    ignored = [source.find(name, "--ignore") for name in args.ignore]
    lists = {source.find(name, "--list"): separator for name, separator in args.list}
    crosses = [[source.find(name, "--cross") for name in each] for each in args.cross]
    roles = [label, *set(numeric), *set(ignored), *(source.find(n, "--list") for n, _ in args.list)]
    clashes = [name for name in roles if roles.count(name) > 1]
    clashes += [name for each in crosses for name in each if name in (label, *ignored)]
    clashes += [name for name in numeric if name in source.lists]
    if clashes:
        raise DataError(f"column {clashes[0]} has two roles: as label, number, list, or ignored")
    source.lists.update({name: lists[name] for name in lists if name in source.lists})
    if isinstance(source, Parquet):
        source.ignored = ignored
    columns = [name for name in source.columns if name and name not in (label, *ignored)]
    if not columns:
        raise DataError(f"{source.title} has no column left to learn from")
    lists = {name: each for name, each in (source.lists | lists).items() if name in columns}
    numeric += [name for name in columns if re.fullmatch(r"I\d+", name) and name not in lists]
    if args.decimal and not numeric:
        raise DataError("--decimal is given, but no column is --numeric")
    return {
        "columns": columns,
        "medians": dict.fromkeys(numeric),
        "lists": lists,
        "crosses": crosses,
    }


class Stream:
    """Reading on from where the last read ended costs nothing, and going back reopens the log."""

    def __init__(self, source: Source, args: argparse.Namespace) -> None:
        self.source, self._label = source, source.find(args.label, "--label")
        self._checks_grouping = args.decimal is None
        self.recipe = _choose_columns(source, self._label, args)
        self.recipe |= {"hash": "fingerprint64", "rows": args.rows, "decimal": args.decimal or "."}
        self.recipe["token_parts"] = source.token_parts
        self._rewind()
        self.size = source.count()
        if self.size * 4 // 5 == 0:
            raise DataError(
                f"{source.title} has {self.size} examples, too few to train and test on"
            )
        sample = self._peek(min(_SAMPLE, self.size))
        for name in self.recipe["medians"]:
            numbers = tsg.features.to_number(sample[name], decimal=self.recipe["decimal"])
            self.recipe["medians"][name] = float(numbers.nanmedian().nan_to_num(0, 0, 0))
        self.hasher = Hasher(self.recipe)

    def follow(self, saved: dict[str, Any]) -> dict[str, Any]:
        """Makes ids as a checkpoint's were made, if the options agree. Returns their recipe."""
        for key, option in _OPTION_OF.items():
            was, now = (
                sorted(r[key]) if key in ("columns", "medians") else r[key]
                for r in (saved, self.recipe)
            )
            if was != now:
                raise DataError(f"{option}: the checkpoint has {was}, but this run has {now}")
        saved = saved | {"decimal": self.recipe["decimal"]}
        self.hasher = Hasher(saved)
        return saved

    def _rewind(self) -> None:
        self._blocks, self._position = _read_ahead(self._checked_blocks(), 4), 0
        self._held: Any = None

    def _parse_label(self, text: str) -> int:
        signs = {"-1": "0", "+1": "1", "-1.0": "0", "+1.0": "1"} if self.source.token_parts else {}
        return parse_label(signs.get(text, text))

    def _checked_blocks(self) -> Iterator[Any]:
        source, done = self.source, 0
        for block in source.blocks():
            for name in self.recipe["medians"] if self._checks_grouping else ():
                self._refuse_grouped_digits(name, block[name], done)
            labels = convert(source.place, self._label, block[self._label], done, self._parse_label)
            done += len(labels)
            yield pa.table(block | {self._label: labels.astype("f4")})

    def _refuse_grouped_digits(self, name: str, cells: Any, first_row: int) -> None:
        """Semicolons come of locales that write a thousand as 1.000, and counts are whole."""
        is_count = re.fullmatch(r"I\d+", name) and not isinstance(self.source, Parquet)
        if (self.source.separator == ";" or is_count) and (bytes_of(cells) == ord(".")).any():
            row = pc.index(
                pc.match_substring_regex(cells, r"^-?[1-9]\d{0,2}\.\d{3}$"), True
            ).as_py()
            if row >= 0:
                cure = "its point may mark thousands; if it does not, pass --decimal ."
                raise self._bad_cell(name, cells, first_row, row, cure)

    def _bad_cell(self, name: str, cells: Any, first_row: int, row: int, why: str) -> DataError:
        text = cells[row].as_py().decode(errors="replace")[:200]
        return DataError(f"{self.source.place(first_row + row)}: {name} is {text!r}, but {why}")

    def _peek(self, count: int) -> Any:
        while self._held is None or len(self._held) < count:
            if (block := next(self._blocks, None)) is None:
                raise DataError(f"{self.source.title} has changed while it was being read")
            self._held = block if self._held is None else pa.concat_tables([self._held, block])
        return self._held.slice(0, count)

    def _take(self, count: int) -> Any:
        rows = self._peek(count)
        self._held, self._position = self._held.slice(count), self._position + count
        return rows

    def _hash(self, rows: Any, first_row: int) -> Examples:
        rows = rows.combine_chunks()
        ids, bags, unreadable = self.hasher([rows[name] for name in self.hasher.columns])
        for name, marks in unreadable.items():
            if marks.any():
                why = "must be a plain number, such as 1234.5. For 1234,5 pass --decimal ,"
                if self.hasher.decimal == ",":
                    why = "must be a plain number, such as 1234,5"
                if parts := self.source.token_parts:
                    why = f"each part must be {'field:' * (parts - 2)}index:number"
                raise self._bad_cell(name, rows[name], first_row, int(marks.byte().argmax()), why)
        return Examples(ids, torch.tensor(rows[self._label].to_numpy()), bags)

    def _hashed_blocks(self, size: int, begin: int, end: int) -> Iterator[list[Examples]]:
        if begin < self._position:
            self._rewind()
        while self._position < begin:
            self._take(min(_HASHED_AT_ONCE, begin - self._position))
        at_once = size * max(1, _HASHED_AT_ONCE // size)
        for first in range(begin, end, at_once):
            examples = self._hash(self._take(min(at_once, end - first)), first)
            yield [examples.part(slice(i, i + size)) for i in range(0, len(examples.ids), size)]

    def batches(self, size: int, begin: int, end: int) -> Iterator[Examples]:
        for block in _read_ahead(self._hashed_blocks(size, begin, end), 2):
            yield from block
