"""The formats whose columns have types: Parquet and JSON lines."""

import contextlib
import re
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..features._cells import plain_name
from ._file import READ_ERRORS, LogFile
from ._rows import Rows
from ._text import TextFile

_PARQUET_ROWS = 1 << 16  # rows to read at a time
_MOST_BYTES_UNBUFFERED = 1 << 27


class Parquet(LogFile):
    unit = "row"

    @contextlib.contextmanager
    def _opened(self) -> Iterator[Any]:
        from pyarrow.parquet import ParquetFile

        try:
            with self.stored.system.open_input_file(self.path) as source:
                # Whole chunks of columns read faster, but one row group may fill a large file.
                buffer_size = 1 << 20 if self.stored.size > _MOST_BYTES_UNBUFFERED else 0
                yield ParquetFile(source, buffer_size=buffer_size, pre_buffer=False)
        except READ_ERRORS as error:
            raise ValueError(f"{self.path} cannot be read as Parquet: {error}") from None

    @cached_property
    def _names(self) -> list[str]:
        with self._opened() as file:
            names = [
                name for name in file.schema_arrow.names if not name.startswith("__index_level")
            ]
        self.require_distinct(names)
        return names

    def columns(self) -> Sequence[str]:
        return self._names

    def count(self) -> int:
        with self._opened() as file:
            return file.metadata.num_rows

    def blocks(self) -> Iterator[Rows]:
        ignored, done = set(map(plain_name, self.options.ignored)), 0
        wanted = [name for name in self._names if plain_name(name) not in ignored]
        with self._opened() as file:
            for block in file.iter_batches(_PARQUET_ROWS, columns=wanted, use_threads=False):
                table = pa.Table.from_batches([block]).replace_schema_metadata()
                yield Rows.of(table, np.arange(done + 1, done + 1 + len(table)))
                done += len(table)


def _as_written(kind: Any, values: Any) -> Any:
    """Returns the type that keeps JSON values as they were written, given Arrow's guess `kind`.

    Arrow reads text that looks like a time as a timestamp, and an integer past int64 as a float.
    """
    if pa.types.is_struct(kind):
        parts = zip(kind, values.flatten(), strict=True)
        return pa.struct([(field.name, _as_written(field.type, own)) for field, own in parts])
    if pa.types.is_list(kind):
        return pa.list_(_as_written(kind.value_type, pc.list_flatten(values)))
    if pa.types.is_floating(kind) and 2**63 <= (pc.max(values).as_py() or 0) <= 2**64:
        return pa.uint64()
    return pa.string() if pa.types.is_timestamp(kind) else kind


def _read_json(text: bytes | bytearray, num_lines: int, schema: Any) -> Any:
    """Returns a table with a row for each line, or the reason that there is none."""
    from pyarrow import json

    reading = json.ReadOptions(use_threads=False, block_size=len(text) + 1)
    try:
        table = json.read_json(pa.BufferReader(text), reading, json.ParseOptions(schema))
    except pa.ArrowException as error:
        return re.sub(r" in row \d+", "", str(error)).rstrip(".")
    return table if len(table) == num_lines else "it is not one whole JSON object"


class JsonLines(TextFile):
    """One object a line. The fields of an inner object are columns such as ``user.age``."""

    def columns(self) -> Sequence[str]:
        return next((block.names for block in self.blocks()), ())

    def _parse(self, text: bytearray, numbers: Any, schema: Any = None) -> Any:
        found = _read_json(text, len(numbers), schema)
        if not isinstance(found, str):
            return found
        # Arrow's messages do not always name the line, so search for the shortest prefix that
        # fails. Its last line is the first bad one.
        lines = [line for line in text.splitlines() if line.strip()]

        def read_start(last: int) -> Any:
            return _read_json(b"\n".join(lines[: last + 1]), last + 1, schema)

        bad = bisect_left(range(len(numbers) - 1), True, key=lambda i: type(read_start(i)) is str)
        cure = "Each line must be one JSON object, with null for NaN, and one type a column"
        raise self.error(numbers[bad], f"{read_start(bad)}. {cure}")

    def blocks(self) -> Iterator[Rows]:
        """Yields the rows. A needed or earlier key that a whole block lacks gets a null column."""
        known = {plain_name(name): name for name in self.options.needed}
        for _, numbers, text in self.lines():
            table = self._parse(text, numbers)
            written = pa.schema(
                [(f.name, _as_written(f.type, table[f.name])) for f in table.schema]
            )
            table = table if written == table.schema else self._parse(text, numbers, written)
            while any(map(pa.types.is_struct, table.schema.types)):
                table = table.flatten()
            self.require_distinct(table.column_names)
            own = {plain_name(name): name for name in table.column_names}
            for name in [name for key, name in known.items() if key not in own]:
                table = table.append_column(name, pa.nulls(len(table)))
            known |= own
            yield Rows.of(table.combine_chunks(), numbers)
