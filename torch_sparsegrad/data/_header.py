"""Finds the header of delimited text, below any title, or says what the file is instead."""

import csv
import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from ..features._cells import plain_name
from ._file import Options

CRITEO = ("LABEL", *(f"I{i}" for i in range(1, 14)), *(f"C{i}" for i in range(1, 27)))
_SEPARATORS = "\t,;|"
_MOST_TITLE_CELLS = 8
_NUMBER = r"[+-]?\d+(\.\d*)?([eE][+-]?\d+)?"
_OTHER_FORMATS = {
    "jsonl": r"\s*[{[]\s*[\"{].*",
    "libffm": rf"{_NUMBER}(\s+[^\s:,]+:[^\s:,]+:{_NUMBER})+\s*",
    "libsvm": rf"{_NUMBER}(:\S+)?\s+[^\s:,]+:{_NUMBER}(\s.*)?",
    "vw": rf"{_NUMBER} [^,;\t|]*\|\S* .*",
}


class Header(NamedTuple):
    names: tuple[str, ...]
    separator: str
    lines_before_data: int


def _cells(line: str, separator: str) -> tuple[str, ...]:
    cells = csv.reader(
        [line[:100_000].replace("\0", "")], delimiter=separator, skipinitialspace=separator != " "
    )
    return tuple(cell.strip() for cell in next(cells, []))


def _filled(cells: Sequence[str]) -> int:
    return sum(map(bool, cells))


def _criteo_names(cells: tuple[str, ...]) -> tuple[str, ...] | None:
    """Returns Criteo's column names if `cells` look like a row of its logs, or else None.

    Criteo's logs have no header, and their test sets have no label.
    """
    spare = cells[len(CRITEO) :]
    if len(cells) >= len(CRITEO) and re.fullmatch(r"[01](\.0*)?", cells[0]) and not any(spare):
        has_counts = all(re.fullmatch(_NUMBER, cell) for cell in cells[1:14] if cell)
        return CRITEO + spare if has_counts else None
    is_row = len(cells) == len(CRITEO) - 1 and re.fullmatch(r"[0-9a-f]{8}", cells[13])
    return CRITEO[1:] if is_row else None


def _commonest_shape(rows: dict[str, list[tuple[str, ...]]]) -> tuple[str, int]:
    """Returns the separator and the number of cells on which the most lines agree."""
    shapes = Counter((sep, len(cells)) for sep in rows for cells in rows[sep] if _filled(cells))
    several = [shape for shape in shapes if shape[1] > 1]
    return max(several or shapes, key=lambda shape: (shapes[shape], shape[1]))


def find_header(path: str, lines: list[str], options: Options) -> Header:
    """Finds the header among a file's first `lines`. If all are blank, it has no names."""
    rows = {sep: [_cells(line, sep) for line in lines] for sep in options.separator or _SEPARATORS}
    first = next((line for line in lines if line.strip(" \t\x1a")), None)
    if first is None or not any(_filled(cells) for each in rows.values() for cells in each):
        return Header((), "\t", 0)
    separator, width = _commonest_shape(rows)
    if options.names is not None:
        names, at = tuple(options.names), lines.index(first)
        separator = next((sep for sep in rows if len(rows[sep][at]) == len(names)), separator)
        is_header = list(map(plain_name, rows[separator][at])) == list(map(plain_name, names))
        return Header(names, separator, at + is_header)
    label = options.label if options.reads_labels else None
    wanted = {plain_name(name) for name in (label, options.weight, *options.needed) if name}
    for at in range(len(lines)):
        for sep in sorted(rows, key=lambda each: -len(rows[each][at])):
            cells = rows[sep][at]
            if wanted and wanted <= set(map(plain_name, cells)) and len(cells) >= min(2, width):
                return Header(cells, sep, at + 1)
            if criteo := _criteo_names(cells):
                return _below_title(path, Header(criteo, sep, at), rows[sep][:at])
    for name, pattern in _OTHER_FORMATS.items():
        if any(
            re.fullmatch(pattern, line[:2000].rpartition(" ")[0] if len(line) > 2000 else line)
            for line in lines[:5]
        ):
            raise ValueError(f"{path} looks like {name}; pass format={name!r} (--format {name})")
    own = rows[separator]
    whole = (i for i, row in enumerate(own) if len(row) == width and _filled(row) >= min(2, width))
    at = next(whole, lines.index(first))
    if any(re.fullmatch(_NUMBER, cell) for cell in own[at]):
        raise ValueError(
            f"{path} has no header: it starts with {lines[at][:80]!r}. Pass the columns' names as "
            "names=[...] (--names NAME...)"
        )
    if missing := sorted(wanted - set(map(plain_name, own[at]))):
        raise ValueError(
            f"{path} has no column {missing[0]!r}: its header has {list(own[at])[:100]}. Pass the "
            "right label= (--label), or separator= (--separator), or if that line is no header, "
            "names= (--names)"
        )
    return _below_title(path, Header(own[at], separator, at + 1), own[:at])


def _below_title(path: str, header: Header, above: list[tuple[str, ...]]) -> Header:
    """Returns `header`, after checking that the lines `above` it could be a title.

    A title has few cells. A line with many cells is a damaged row, or an unknown header.
    """
    for number, cells in enumerate(above, 1):
        if _filled(cells) > min(_MOST_TITLE_CELLS, max(2, len(header.names) - 2)):
            raise ValueError(
                f"{path}, line {number}: it has {len(cells)} cells, but the lines after it have "
                f"{len(header.names)}, so it is neither a title, a header nor a row. Repair or "
                "delete that line"
            )
    return header
