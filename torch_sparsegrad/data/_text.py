"""A text file as blocks of whole lines, in UTF-8."""

import codecs
import contextlib
import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import pyarrow as pa
import torch

from .._base.library import services
from ._file import COMPRESSIONS, READ_ERRORS, LogFile

LONGEST_ROW = 1 << 22  # bytes, which is also the size of a block
_HEAD_BYTES = 1 << 18
_SIGNATURES = {
    rb"PAR1": "is Parquet; pass format='parquet' (--format parquet)",
    rb"\x1f\x8b|BZh\d1AY|\x28\xb5\x2f\xfd|\x04\x22\x4d\x18": (
        f"is compressed, so its name must end in .{', .'.join(COMPRESSIONS)}, or the format must, "
        "as in format='csv.gz' (--format csv.gz)"
    ),
    rb"PK\x03\x04|\xd0\xcf\x11\xe0": "is a workbook or a zip archive; save it as CSV, or unpack it",
    rb"(?s)...\0{5}....\n": "is a TFRecord file, which cannot be read; convert it to Parquet",
}


class Split(NamedTuple):
    """Lines that have been cut into cells."""

    # A large binary array, row by row. The cells are not trimmed, and end in whitespace.
    cells: Any
    lines: Any  # for each row, the number of lines before it
    num_lines: int
    # 0, or the number of cells in a line of the wrong width. Splitting stops at that line, after
    # `num_lines` lines.
    bad_cells: int


def split_lines(text: bytearray, separator: str, columns: int, keeps_empty_rows: bool) -> Split:
    """Cuts `text` into cells in place: separators become spaces, and the cells share its memory."""
    shared = torch.frombuffer(text, dtype=torch.uint8)
    found = services.split_lines(shared, ord(separator), columns, keeps_empty_rows)
    splits, lines, (rows, num_lines, bad_cells) = found
    buffers = [None, pa.py_buffer(splits[: rows * columns + 1].numpy()), pa.py_buffer(text)]
    cells = pa.Array.from_buffers(pa.large_binary(), rows * columns, buffers)
    return Split(cells, lines[:rows].numpy(), num_lines, bad_cells)


class TextFile(LogFile):
    @contextlib.contextmanager
    def _bytes(self) -> Iterator[Any]:
        try:
            with self.stored.system.open_input_stream(self.path, self.compression) as stream:
                yield stream
        except READ_ERRORS as error:
            raise ValueError(f"{self.path} cannot be read: {error}") from None

    def _head_bytes(self) -> tuple[bytes, str]:
        """Returns the start of the file, and its encoding."""
        with self._bytes() as stream:
            head = stream.read(_HEAD_BYTES)
        for signature, cure in _SIGNATURES.items():
            if re.match(signature, head):
                raise ValueError(f"{self.path} {cure}")
        try:
            return head, codecs.lookup(self.options.encoding or json.detect_encoding(head)).name
        except LookupError:
            raise ValueError(
                f"encoding is {self.options.encoding!r}, which Python lacks; name one of its "
                "codecs, such as 'cp1252'"
            ) from None

    def head(self) -> list[str]:
        """Returns the file's first lines, at most 100."""
        head, encoding = self._head_bytes()
        lines = re.split(r"\r\n|\r|\n", head.decode(encoding, "replace").removeprefix("\ufeff"))
        return lines[: min(100, max(1, len(lines) - (len(head) == _HEAD_BYTES)))]

    def require_utf8(self, text: bytearray, first_line: int) -> None:
        """Raises if `text` is not UTF-8. Ids hash bytes, so a server's strings would not match."""
        try:
            if self.options.checks_text and not text.isascii():
                text.decode()
        except UnicodeDecodeError as error:
            line = first_line + len((text[: error.start] + b".").splitlines()) - 1
            raise self.error(
                line,
                f"the byte {text[error.start]:#x} is not UTF-8. Give the file's encoding, such as "
                "encoding='cp1252' (--encoding cp1252) for one that Windows has saved",
            ) from None

    def refuse_long_row(self, line: int) -> ValueError:
        return self.error(line, f"the row is longer than the limit of {LONGEST_ROW:,} bytes")

    def texts(self) -> Iterator[bytearray | None]:
        """Yields blocks of whole lines. If a line is too long, it yields None and stops."""
        encoding, rest, is_first = self._head_bytes()[1], bytearray(), True
        with self._bytes() as raw:
            is_utf8 = encoding.startswith("utf-8")
            stream = raw if is_utf8 else pa.transcoding_input_stream(raw, encoding, "utf-8")
            while len(rest) <= LONGEST_ROW:
                text = bytearray(len(rest) + LONGEST_ROW)
                text[: len(rest)] = rest
                size = stream.readinto(memoryview(text)[len(rest) :])
                del text[len(rest) + size :]
                if is_first and text.startswith(codecs.BOM_UTF8):
                    del text[: len(codecs.BOM_UTF8)]
                if size == 0:
                    yield from [text + b"\n"] if text else []
                    return
                # A final CR may be the first half of a line's end.
                end = text.rfind(b"\n") + 1 or text.rfind(b"\r", 0, -1) + 1
                rest, is_first = text[end:], False
                del text[end:]
                yield from [text] if text else []
        yield None

    def lines(self) -> Iterator[tuple[Any, Any, bytearray]]:
        """Yields, for each block, its lines that are not blank, their numbers, and its text."""
        first_line = 1
        for text in self.texts():
            if text is None:
                raise self.refuse_long_row(first_line)
            self.require_utf8(text, first_line)
            split = split_lines(text, "\n", 1, False)
            if len(split.lines):
                yield split.cells, first_line + split.lines, text
            first_line += split.num_lines
