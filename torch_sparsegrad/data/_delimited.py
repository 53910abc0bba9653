"""CSV, TSV and the like. Arrow parses blocks that have quotes; other blocks are cut in place."""

import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from ..features._cells import plain_name
from ._header import Header, find_header
from ._rows import Rows, trimmed
from ._text import LONGEST_ROW, TextFile, split_lines

_LINE_END = r"\r\n|\r|\n"
_IF_PLAIN = (
    "If quotes are ordinary characters in this file, pass format='unquoted' (--format unquoted)"
)


class Delimited(TextFile):
    @cached_property
    def header(self) -> Header:
        header = find_header(self.path, self.head(), self.options)
        self.require_distinct(header.names)
        return header

    def columns(self) -> Sequence[str]:
        return self.header.names

    def separator(self) -> str:
        return self.header.separator

    @cached_property
    def _keeps_empty_rows(self) -> bool:
        """Whether a row of empty cells counts as an example, as it does in a log without labels."""
        label = self.options.label
        return label is None or plain_name(label) not in map(plain_name, self.header.names)

    def _has_quotes(self, text: bytearray) -> bool:
        return b'"' in text

    def count(self) -> int:
        """Returns the number of rows.

        Counting lines is quicker than cutting them into cells. It is enough unless some line could
        be an empty row, or a part of a row with quotes.
        """
        count, doubtful = (
            0,
            list(f" \t\x1a{self.separator()}".encode()) if self.header.names else [],
        )
        skipped = sum(
            bool(line.strip(" \t\x1a")) for line in self.head()[: self.header.lines_before_data]
        )
        for text in self.texts():
            if text is None or self._has_quotes(text) or not doubtful:
                return super().count()
            starts = np.frombuffer(split_lines(text, "\n", 1, False).cells.buffers()[1], "i8")[:-1]
            if np.isin(
                np.frombuffer(text, "u1")[starts[max(0, skipped - count) :]], doubtful
            ).any():
                return super().count()
            count += len(starts)
        return count - skipped

    def blocks(self) -> Iterator[Rows]:
        line, unfinished = 1, bytearray()
        for text in self.texts() if self.header.names else ():
            if text is None:
                raise self.refuse_long_row(line)
            text = unfinished + text if unfinished else text
            self.require_utf8(text, line)
            while line <= self.header.lines_before_data and (
                end := re.search(_LINE_END.encode(), text)
            ):
                text, line = text[end.end() :], line + 1
            if self._has_quotes(text):
                rows, line, unfinished = self._parse(text, line)
                yield rows
            elif text:
                rows, line = self._cut(text, line)
                yield rows
            if len(unfinished) > LONGEST_ROW:
                break
        if unfinished:
            why = f"it opens a quote that is not closed within {LONGEST_ROW:,} bytes"
            raise self.error(line, f"{why}. {_IF_PLAIN}")

    def _refuse_width(self, line: int, cells: int, has_quotes: bool = False) -> ValueError:
        names = self.header.names
        where = "ends before" if cells < len(names) else "goes on after"
        column = names[min(cells, len(names) - 1)] or "the last"
        why = f"it {where} column {column}. Expected {len(names)} columns, got {cells}"
        return self.error(line, f"{why}. {_IF_PLAIN}" if has_quotes else why)

    def _cut(self, text: bytearray, first_line: int) -> tuple[Rows, int]:
        names, separator, _ = self.header
        split = split_lines(text, separator, len(names), self._keeps_empty_rows)
        if split.bad_cells:
            raise self._refuse_width(first_line + split.num_lines, split.bad_cells)
        table = pa.table([pa.FixedSizeListArray.from_arrays(split.cells, len(names))], ["cells"])
        return Rows.of(table, first_line + split.lines, names), first_line + split.num_lines

    def _parse(self, text: bytearray, first_line: int) -> tuple[Rows, int, bytearray]:
        """Parses quoted text. Returns the rows, the next line's number, and any unfinished row.

        A row is unfinished if its quotes are still open at the end of `text`. A sentinel line is
        appended, so that Arrow's last record is always either the sentinel or that row.
        """
        names, separator, _ = self.header
        numbers, others = [str(i) for i in range(len(names))], dict[int, Any]()

        def set_aside(record: Any) -> str:
            others[record.number - 1] = record
            return "skip"

        try:
            table = pyarrow.csv.read_csv(
                pa.BufferReader(text + b".\n"),
                pyarrow.csv.ReadOptions(
                    use_threads=False, block_size=len(text) + 8, column_names=numbers
                ),
                pyarrow.csv.ParseOptions(
                    delimiter=separator,
                    newlines_in_values=True,
                    ignore_empty_lines=False,
                    invalid_row_handler=set_aside,
                ),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(numbers, pa.large_binary())),
            ).combine_chunks()
        except pa.ArrowException as error:
            raise self.error(first_line, f"the rows from here on cannot be read: {error}") from None
        lines = bytes(text).splitlines(keepends=True)
        spans = np.ones(len(table) + len(others), "i8")  # the number of lines in each record
        whole = np.delete(np.arange(len(spans)), list(others))
        if len(spans) != len(lines) + 1:
            for column in table.columns:
                spans[whole] += pc.count_substring_regex(column, _LINE_END).to_numpy()
            for i, record in others.items():
                spans[i] += len(re.findall(_LINE_END, record.text))
        starts, last = spans.cumsum() - spans, len(spans) - 1
        blank = b" \t\r\n\x1a".replace(separator.encode(), b""), f' \t\r\n\x1a"{separator}'.encode()
        for i in sorted(others.keys() - {last}):
            if spans[i] > 1 or lines[starts[i]].strip(blank[1]):
                has_quotes = '"' in others[i].text
                raise self._refuse_width(
                    first_line + starts[i], others[i].actual_columns, has_quotes
                )
        whole, nothing = whole[whole < last], blank[not self._keeps_empty_rows]
        for row in np.flatnonzero(spans[whole] > 1):
            self._require_meant_quote(table, row, first_line + starts[whole[row]])
        is_filled = [bool(lines[start].strip(nothing)) for start in starts[whole].tolist()]
        kept = np.flatnonzero(np.array(is_filled, bool) | (spans[whole] > 1))
        table = table.slice(0, len(whole)) if len(kept) == len(whole) else table.take(kept)
        columns = [trimmed(column.combine_chunks()) for column in table.columns]
        rows = Rows.of(pa.table(columns, list(names)), first_line + starts[whole[kept]])
        return rows, first_line + int(starts[last]), bytearray().join(lines[starts[last] :])

    def _require_meant_quote(self, table: Any, row: Any, line: int) -> None:
        """Refuses a quoted cell of several lines that looks like the work of a stray quote.

        The sign is that the cell's first two lines would be whole rows without the quotes.
        """
        separator, gaps = self.header.separator.encode(), table.num_columns - 1
        for position, column in enumerate(table.columns if gaps else ()):
            first, *later = filter(None, (b"." + column[int(row)].as_py() + b".").splitlines())
            counts = [each.count(separator) for each in (first, *later[:1])]
            if later and counts == [gaps - position, gaps if later[1:] else position]:
                raise self.error(
                    line,
                    f"a quote in column {self.header.names[position]} takes in the next lines, "
                    f"which look like rows. {_IF_PLAIN}. If the cell is meant, pass 'quoted'",
                )


class Quoted(Delimited):
    """Delimited text whose quotes are all trusted, even where a cell looks like several rows."""

    def _require_meant_quote(self, table: Any, row: Any, line: int) -> None:
        pass


class Unquoted(Delimited):
    """Delimited text in which a quote is a character like any other."""

    def _has_quotes(self, text: bytearray) -> bool:
        return False
