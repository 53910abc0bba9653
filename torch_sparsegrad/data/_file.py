"""The options and the base class that the readers of all formats share."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from ..features._cells import plain_name
from ._paths import Stored
from ._rows import Rows

COMPRESSIONS = {"gz": "gzip", "bz2": "bz2", "zst": "zstd", "zstd": "zstd", "lz4": "lz4"}
READ_ERRORS = (pa.ArrowException, OSError, UnicodeError)


@dataclass(frozen=True)
class Options:
    """How to read a log's files. The first six fields are arguments of `read`."""

    label: str | None = None
    weight: str | None = None
    format: str | None = None
    names: Sequence[str] | None = None
    separator: str | None = None
    encoding: str | None = None
    # Only the command sets the other fields.
    needed: Sequence[str] = ()  # more columns that a header must have
    ignored: Sequence[str] = ()  # columns that need not be read
    reads_labels: bool = True  # if not, the column `label` may be missing
    checks_text: bool = True  # whether text must be valid UTF-8

    def __post_init__(self) -> None:
        for option in ("label", "weight", "format", "separator", "encoding"):
            if not isinstance(value := getattr(self, option), (str, type(None))):
                raise TypeError(f"{option} is {value!r}, but must be a str or None")
        names, separator = self.names, self.separator
        if names is not None and (isinstance(names, str) or set(map(type, names)) != {str}):
            raise TypeError(f"names is {names!r}, but must be a list of the columns' names")
        if separator is not None and (len(separator.encode()) != 1 or separator in '\r\n"\0'):
            raise ValueError(f"separator is {separator!r}, but must be one ASCII character")


class LogFile:
    """One file of a log."""

    unit = "line"  # what `Rows.facts["line"]` counts, from 1

    def __init__(self, stored: Stored, compression: str | None, options: Options) -> None:
        self.stored, self.compression, self.options = stored, compression, options
        self.path = stored.path

    def columns(self) -> Sequence[str]:
        """Returns the columns' names, with "" for an unnamed column. An empty file has none."""
        raise NotImplementedError

    def blocks(self) -> Iterator[Rows]:
        raise NotImplementedError

    def count(self) -> int:
        return sum(block.size for block in self.blocks())

    def label_and_weight(self) -> tuple[str | None, str | None]:
        """Returns the names of the label's column and the weight's, or None for an absent one."""
        return self.options.label if self.options.reads_labels else None, self.options.weight

    def separator(self) -> str:
        """Returns the character between the cells of a row that is sent to a server as text."""
        return "\t"

    def error(self, line: Any, why: str) -> ValueError:
        return ValueError(f"{self.path}, {self.unit} {line}: {why}")

    def require_distinct(self, names: Sequence[str]) -> None:
        seen = set()
        for name in filter(None, map(plain_name, names)):
            if name in seen:
                raise ValueError(f"{self.path}: two columns are named {name}; rename one")
            seen.add(name)
