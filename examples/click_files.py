"""A click log in any format, as blocks of Arrow's columns of text. Its name gives the format."""

import dataclasses
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from click_log import find_click_layout, generate_log
from delimited import (
    COMPRESSIONS,
    READ_ERRORS,
    DataError,
    Layout,
    count_plain_rows,
    place_of,
    read_blocks,
    read_head,
)

_PARTS_OF_A_TOKEN = {".libsvm": 2, ".svm": 2, ".libfm": 2, ".libffm": 3}
_UNIT_SEPARATOR = "\x1f"  # for text that must not be split where its own might be


class Source:
    """Each block has a binary array for each named column."""

    title: str
    columns: list[str]
    separator = "\t"
    token_parts = 0  # of each `index:value` in the column FEATURES, if the file is made of those

    def __init__(self) -> None:
        self.lists: dict[
            str, str
        ] = {}  # the columns that the file marks as lists: their separators

    def blocks(self) -> Iterator[dict[str, Any]]:
        raise NotImplementedError

    def count(self) -> int:
        return sum(len(next(iter(block.values()))) for block in self.blocks())

    def place(self, row: int) -> str:
        return f"{self.title}, row {row + 1}"

    def identity(self) -> str:
        """Tells a log that a checkpoint was trained on from another, whatever their names."""
        return self.title

    def find(self, name: str, option: str) -> str:
        """A letter that is not UTF-8 in the header matches any."""
        wanted = name.strip().upper()
        found = [c for c in self.columns if re.fullmatch(_pattern(c), wanted) and c]
        if wanted not in found and len(found) != 1:
            raise DataError(f"{self.title} has no column {wanted!r} for {option}: {self.columns}")
        return wanted if wanted in found else found[0]


def _pattern(column: str) -> str:
    return re.escape(column).replace("\ufffd", ".{1,2}")


class Generated(Source):
    def __init__(self, examples: int) -> None:
        super().__init__()
        self.title, self._examples = "a generated log, not real clicks", examples
        self.columns = ["LABEL", *(f"C{i}" for i in range(1, 21))]

    def blocks(self) -> Iterator[dict[str, Any]]:
        for ids, labels in generate_log(2**32, self._examples):
            numbers = (labels.long(), *ids.t()[:-1])
            cells = [pa.array(each.numpy()).cast(pa.string()).view(pa.binary()) for each in numbers]
            yield dict(zip(self.columns, cells, strict=True))

    def count(self) -> int:
        return self._examples


class File(Source):
    def __init__(self, path: Path) -> None:
        super().__init__()
        self.path, self.title = path, f"the log {path.name}"

    def identity(self) -> str:
        size, checksum = self.path.stat().st_size, 0
        with self.path.open("rb") as file:
            for part in range(17):
                file.seek(max(0, size - 2**16) * part // 16)
                checksum = zlib.crc32(file.read(2**16), checksum)
        return f"{size} bytes, sampled as {checksum:08x}"


class Delimited(File):
    def __init__(self, layout: Layout) -> None:
        super().__init__(layout.path)
        self._plain_rows = count_plain_rows(layout)
        self.layout = (
            layout if self._plain_rows is None else dataclasses.replace(layout, quoted=False)
        )
        self.columns, self.separator = layout.columns, layout.separator

    def blocks(self) -> Iterator[dict[str, Any]]:
        return read_blocks(self.layout)

    def count(self) -> int:
        return super().count() if self._plain_rows is None else self._plain_rows

    def place(self, row: int) -> str:
        return place_of(self.layout, row)


class Tokens(File):
    """libsvm's `label index:value ...`, or libffm's `label field:index:value ...`."""

    def __init__(self, path: Path, parts: int) -> None:
        super().__init__(path)
        self.layout = Layout(path, read_head(path)[0], _UNIT_SEPARATOR, 0, ["LINE"], quoted=False)
        self.columns, self.token_parts = ["LABEL", "FEATURES"], parts

    def _split_lines(self) -> Iterator[tuple[Any, Any]]:
        """Each line's label and features, and which lines are more than a comment."""
        for block in read_blocks(self.layout):
            lines = pc.replace_substring_regex(block["LINE"], r"\s*#.*|\sqid:\S*", "")
            lines = pc.replace_substring(lines, "\t", " ")
            parts = pc.extract_regex(lines, r"(?P<LABEL>\S*) *(?P<FEATURES>.*)")
            yield parts, pc.not_equal(lines, b"")

    def blocks(self) -> Iterator[dict[str, Any]]:
        for parts, kept in self._split_lines():
            yield dict(zip(self.columns, parts.filter(kept).flatten(), strict=True))

    def place(self, row: int) -> str:
        lines = 0
        for _, kept in self._split_lines():
            if row < len(positions := pc.indices_nonzero(kept)):
                break
            row, lines = row - len(positions), lines + len(kept)
        return place_of(self.layout, lines + positions[row].as_py()).rpartition(",")[0]


class Parquet(File):
    """Numbers become text, and lists are joined, as the saved model takes text alone."""

    def __init__(self, path: Path) -> None:
        from pyarrow.parquet import ParquetFile

        super().__init__(path)
        try:
            self._file = ParquetFile(path, buffer_size=1 << 20, pre_buffer=False)
        except READ_ERRORS as error:
            raise DataError(f"{path} cannot be read as Parquet: {error}") from None
        self.ignored: list[str] = []  # these are not read, so they may have any type
        self._fields = [
            f for f in self._file.schema_arrow if not f.name.startswith("__index_level")
        ]
        self.columns = [field.name.strip().upper() for field in self._fields]
        for name, field in zip(self.columns, self._fields, strict=True):
            if self.columns.count(name) > 1:
                raise DataError(f"{path}: two columns are named {name}")
            if hasattr(field.type, "value_field"):
                self.lists[name] = _UNIT_SEPARATOR

    def _as_text(self, name: str, cells: Any) -> Any:
        try:
            if hasattr(cells.type, "value_field"):
                lists = cells.cast(pa.list_(cells.type.value_type)).fill_null([])
                items = self._as_text(name, lists.flatten())
                offsets = pc.subtract(lists.offsets, lists.offsets[0])
                return pc.binary_join(
                    pa.ListArray.from_arrays(offsets, items), self.lists[name].encode()
                )
            is_bytes = "binary" in str(cells.type)
            return (cells if is_bytes else cells.cast(pa.string())).cast(pa.binary()).fill_null(b"")
        except pa.ArrowException as error:
            raise DataError(
                f"{self.path}: column {name} is {cells.type}, which cannot be hashed ({error}); "
                "leave it out with --ignore"
            ) from None

    def blocks(self) -> Iterator[dict[str, Any]]:
        pairs = zip(self.columns, self._fields, strict=True)
        wanted = {name: field.name for name, field in pairs if name not in self.ignored}
        try:
            for block in self._file.iter_batches(1 << 14, columns=list(wanted.values())):
                yield {name: self._as_text(name, block[own]) for name, own in wanted.items()}
        except READ_ERRORS as error:
            raise DataError(f"{self.path} cannot be read: {error}") from None

    def count(self) -> int:
        return self._file.metadata.num_rows


def open_log(path: Path, label: str) -> File:
    name = path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path
    if (suffix := name.suffix.lower()) in (".parquet", ".pq"):
        return Parquet(path)
    if suffix in _PARTS_OF_A_TOKEN:
        return Tokens(path, _PARTS_OF_A_TOKEN[suffix])
    wanted = label.strip().upper()
    return Delimited(find_click_layout(path, wanted, lambda c: re.fullmatch(_pattern(c), wanted)))
