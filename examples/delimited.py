"""Streams a CSV or TSV file as people really save one. Arrow does the parsing."""

import codecs
import csv
import gzip
import re
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

SEPARATORS = "\t,;|"
_HEAD_BYTES = 1 << 18


class DataError(Exception):
    """The file cannot be read. The message says where and why."""


@dataclass(frozen=True)
class Layout:
    path: Path
    encoding: str
    separator: str
    lines_before_data: int
    columns: list[str]  # upper case; an unnamed one, such as a saved index, is ""


def _open(path: Path) -> Any:
    with path.open("rb") as file:
        is_gzip = file.read(2) == b"\x1f\x8b"
    return gzip.open(path) if is_gzip else path.open("rb")


def _decode(path: Path, head: bytes) -> tuple[str, str]:
    if head.startswith((b"PK\x03\x04", b"PAR1", b"BZh", b"\xfd7zXZ")):
        raise DataError(f"{path} is an archive, a workbook or Parquet; save it as CSV or TSV")
    is_utf16 = head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    for encoding in ("utf-16",) if is_utf16 else ("utf-8", "cp1252"):
        try:
            text = codecs.getincrementaldecoder(encoding)().decode(head)
        except UnicodeError:
            continue
        if "\0" not in text:
            return encoding, text.removeprefix("\ufeff")
    raise DataError(f"{path} is not text in UTF-8, UTF-16 with a byte-order mark, or Windows-1252")


def find_layout(
    path: Path,
    is_header: Callable[[list[str]], bool],
    wanted: str,
    headerless: Callable[[list[str]], list[str] | None] = lambda cells: None,
) -> Layout:
    """Looks for the header, below any title. `headerless` may name the columns of a data row."""
    try:
        with _open(path) as file:
            encoding, text = _decode(path, file.read(_HEAD_BYTES))
    except (OSError, EOFError, zlib.error) as error:
        raise DataError(f"{path} cannot be read: {error}") from None
    lines = re.split(r"\r\n|\r|\n", text)[:100]
    for number, line in enumerate(lines):
        for separator in SEPARATORS:
            cells = next(
                csv.reader([line[:100_000]], delimiter=separator, skipinitialspace=True), []
            )
            cells = [cell.strip().upper() for cell in cells]
            if len(cells) > 1 and is_header(cells):
                if repeated := [cell for cell in cells if cell and cells.count(cell) > 1]:
                    raise DataError(
                        f"{path}, line {number + 1}: two columns are named {repeated[0]}"
                    )
                return Layout(path, encoding, separator, number + 1, cells)
            if names := headerless(cells):
                _refuse_skipped_rows(path, lines[:number], separator)
                return Layout(path, encoding, separator, number, names)
    first = next((line for line in lines if line.strip()), "")
    raise DataError(
        f"{path} has no header with {wanted}, split by tabs, commas, semicolons or bars. "
        f"It starts with {first[:80]!r}"
    )


def _refuse_skipped_rows(path: Path, skipped: list[str], separator: str) -> None:
    """A title has few cells. A line with many is a damaged row, or an unknown header."""
    for number, line in enumerate(skipped, 1):
        if sum(bool(cell.strip()) for cell in line.split(separator)) > 8:
            raise DataError(
                f"{path}, line {number}: {line[:80]!r} is neither a known header nor a row"
            )


def read_blocks(layout: Layout) -> Iterator[dict[str, Any]]:
    """Blocks of about a megabyte: each named column as trimmed text, with no blank rows."""
    path, names = layout.path, [str(i) for i in range(len(layout.columns))]

    def skip_if_blank(row: Any) -> str:
        return "error" if row.text.strip(layout.separator + ' \t"\x1a') else "skip"

    try:
        with (
            _open(path) as file,
            pyarrow.csv.open_csv(
                file,
                pyarrow.csv.ReadOptions(
                    use_threads=False,
                    skip_rows=layout.lines_before_data,
                    column_names=names,
                    encoding=layout.encoding,
                ),
                pyarrow.csv.ParseOptions(
                    delimiter=layout.separator,
                    newlines_in_values=True,
                    invalid_row_handler=skip_if_blank,
                ),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
            ) as reader,
        ):
            for block in reader:
                cells = [pc.utf8_trim_whitespace(column) for column in block.columns]
                filled = reduce(pc.or_, (pc.not_equal(column, "") for column in cells))
                yield {n: c.filter(filled) for n, c in zip(layout.columns, cells, strict=True) if n}
    except (pa.ArrowException, OSError, EOFError, UnicodeError, zlib.error) as error:
        raise DataError(f"{path} cannot be read: {error}") from None


def convert(
    layout: Layout, name: str, cells: Any, first_row: int, parse: Callable[[str], Any]
) -> Any:
    """A NumPy array of `parse(cell)`, called once for each distinct cell. It raises ValueError."""
    encoded = cells.dictionary_encode()
    parsed = []
    for text in encoded.dictionary.to_pylist():
        try:
            parsed.append(parse(text))
        except ValueError as error:
            row = first_row + pc.index(cells, text).as_py() + 1
            raise DataError(
                f"{layout.path}, data row {row}: {name} is {text!r}, but {error}"
            ) from None
    return np.array(parsed)[encoded.indices.to_numpy()]


def parse_number(text: str) -> float:
    if (
        not re.fullmatch(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d{1,2})?", text, re.ASCII)
        or len(text) > 99
    ):
        raise ValueError("must be a plain number, such as 1234.5")
    return float(text)
