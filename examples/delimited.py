"""Streams a CSV or TSV file as people really save one. Arrow does the parsing."""

import csv
import io
import itertools
import json
import re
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
COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}
READ_ERRORS = (pa.ArrowException, OSError, UnicodeError)
_HEAD_BYTES = 1 << 18
_BLOCK_BYTES = 1 << 21


class DataError(Exception):
    """The file cannot be read. The message says where and why."""


@dataclass(frozen=True)
class Layout:
    path: Path
    encoding: str  # "utf-8" stands for any that keeps ASCII as it is: cells stay bytes
    separator: str
    lines_before_data: int
    columns: list[str]  # upper case; an unnamed one, such as a saved index, is ""
    quoted: bool = True  # whether a cell may be in quotes


def open_bytes(path: Path) -> Any:
    return pa.input_stream(str(path), compression=COMPRESSIONS.get(path.suffix.lower()))


def read_head(path: Path) -> tuple[str, list[str]]:
    """The file's encoding, and its first lines."""
    try:
        with open_bytes(path) as file:
            head = file.read(_HEAD_BYTES)
    except READ_ERRORS as error:
        raise DataError(f"{path} cannot be read: {error}") from None
    encoding = json.detect_encoding(head)
    lines = re.split(r"\r\n|\r|\n", head.decode(encoding, "replace"))
    return encoding.removesuffix("-sig"), lines[:100]


def find_layout(
    path: Path,
    is_header: Callable[[list[str]], bool],
    wanted: str,
    headerless: Callable[[list[str]], list[str] | None] = lambda cells: None,
) -> Layout:
    """Looks for the header, below any title. `headerless` may name the columns of a data row."""
    encoding, lines = read_head(path)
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
        f"{path} has no header with {wanted}, split by tabs, commas, semicolons or bars. It starts "
        f"with {first[:80]!r}. A compressed file's name must end in {', '.join(COMPRESSIONS)}, and "
        "a workbook must be saved as CSV"
    )


def _refuse_skipped_rows(path: Path, skipped: list[str], separator: str) -> None:
    """A title has few cells. A line with many is a damaged row, or an unknown header."""
    for number, line in enumerate(skipped, 1):
        if sum(bool(cell.strip()) for cell in line.split(separator)) > 8:
            raise DataError(
                f"{path}, line {number}: {line[:80]!r} is neither a known header nor a row"
            )


def count_plain_rows(layout: Layout) -> int | None:
    """The data rows, many times faster than by parsing. None unless each line is clearly one."""
    lines, last = 0, b"\n"
    try:
        with open_bytes(layout.path) as file:
            while block := file.read(_BLOCK_BYTES // 4):
                text = np.frombuffer(block, np.uint8)
                firsts = text[np.flatnonzero(text[:-1] == ord("\n")) + 1].tobytes()
                firsts += block[:1] if last == b"\n" else b""
                if any(each in block for each in b'"\r\0') or (firsts and not firsts.isalnum()):
                    return None
                lines, last = lines + len(firsts), block[-1:]
    except READ_ERRORS as error:
        raise DataError(f"{layout.path} cannot be read: {error}") from None
    return lines - layout.lines_before_data


def bytes_of(cells: Any) -> Any:
    """The text of all the cells, as a NumPy array, for quick tests of what none of them has."""
    return np.frombuffer(cells.buffers()[2] or b"", np.uint8)


def _trimmed(cells: Any) -> Any:
    if bytes_of(cells).min(initial=255) > ord(" "):
        return cells
    return pc.ascii_trim_whitespace(cells.view(pa.string())).view(pa.binary())


def _without_blank_rows(columns: list[Any]) -> list[Any]:
    lengths = (pc.binary_length(column).to_numpy() for column in columns)
    if (first := next(lengths)).all():
        return columns
    filled = reduce(np.bitwise_or, lengths, first) > 0
    return [column.filter(filled) for column in columns]


def read_blocks(layout: Layout) -> Iterator[dict[str, Any]]:
    """Blocks of some megabytes: each named column as trimmed bytes, with no blank rows."""
    names = [str(i) for i in range(len(layout.columns))]

    def skip_if_blank(row: Any) -> str:
        return "error" if row.text.strip(layout.separator + ' \t"\x1a') else "skip"

    reading = pyarrow.csv.ReadOptions(
        use_threads=False,
        block_size=_BLOCK_BYTES,
        skip_rows=layout.lines_before_data,
        column_names=names,
        encoding=layout.encoding,
    )
    parsing = pyarrow.csv.ParseOptions(
        delimiter=layout.separator,
        quote_char='"' if layout.quoted else False,
        newlines_in_values=layout.quoted,
        invalid_row_handler=skip_if_blank,
    )
    converting = pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.binary()))
    try:
        with (
            open_bytes(layout.path) as file,
            pyarrow.csv.open_csv(file, reading, parsing, converting) as reader,
        ):
            for block in reader:
                cells = _without_blank_rows([_trimmed(column) for column in block.columns])
                yield {name: each for name, each in zip(layout.columns, cells, strict=True) if name}
    except READ_ERRORS as error:
        if "Empty CSV" not in str(error):
            raise DataError(_explain(layout, error)) from None


def _numbered_rows(layout: Layout) -> Iterator[tuple[int, list[str]]]:
    """The data rows with their first lines' numbers, which Arrow does not keep. It is slow."""
    csv.field_size_limit(1 << 30)
    quoting: Any = csv.QUOTE_MINIMAL if layout.quoted else csv.QUOTE_NONE
    with io.TextIOWrapper(open_bytes(layout.path), layout.encoding, "replace", newline="") as file:
        lines = itertools.islice(file, layout.lines_before_data, None)
        reader, done = csv.reader(lines, delimiter=layout.separator, quoting=quoting), 0
        for cells in reader:
            if any(cell.strip(" \t\x1a\ufeff") for cell in cells):
                yield layout.lines_before_data + done + 1, cells
            done = reader.line_num


def _explain(layout: Layout, error: Exception) -> str:
    columns, line = layout.columns, layout.lines_before_data
    try:
        for line, cells in _numbered_rows(layout):
            if len(cells) != len(columns):
                where = "ends before" if len(cells) < len(columns) else "goes on after"
                column = columns[min(len(cells), len(columns) - 1)] or "the last"
                return (
                    f"{layout.path}, line {line}: it {where} column {column}. Expected "
                    f"{len(columns)} columns, got {len(cells)}"
                )
    except (*READ_ERRORS, csv.Error):
        return f"{layout.path} cannot be read past line {line}: {error}"
    return f"{layout.path} cannot be read: {error}"


def place_of(layout: Layout, row: int) -> str:
    """For a message about the data row with this index."""
    line, _ = next(itertools.islice(_numbered_rows(layout), row, None))
    return f"{layout.path}, line {line}, data row {row + 1}"


def convert(
    place: Callable[[int], str], name: str, cells: Any, first_row: int, parse: Callable[[str], Any]
) -> Any:
    """A NumPy array of `parse(cell)`, called once for each distinct cell. It raises ValueError."""
    encoded = cells.dictionary_encode()
    parsed = []
    for cell in encoded.dictionary.to_pylist():
        text = cell.decode(errors="surrogateescape")
        try:
            parsed.append(parse(text))
        except ValueError as error:
            row = first_row + pc.index(cells, cell).as_py()
            raise DataError(f"{place(row)}: {name} is {text[:80]!r}, but {error}") from None
    return np.array(parsed)[encoded.indices.to_numpy()]


def parse_number(text: str) -> float:
    if (
        not re.fullmatch(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d{1,2})?", text, re.ASCII)
        or len(text) > 99
    ):
        raise ValueError("must be a plain number, such as 1234.5")
    return float(text)
