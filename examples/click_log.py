"""Click logs as blocks of ready-made ids and labels: a generated one, or a file under CRC-32.

A checkpoint that does not record how its ids were made was trained on these.
"""

import math
import re
import unicodedata
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from delimited import DataError, Layout, convert, find_layout, parse_number, place_of, read_blocks
from torch import Tensor

Block = tuple[Tensor, Tensor]  # ids [examples, columns], labels [examples]

CRITEO = ["LABEL", *(f"I{i}" for i in range(1, 14)), *(f"C{i}" for i in range(1, 27))]
_WORDS = {"FALSE": "0", "TRUE": "1", "NO": "0", "YES": "1"}
_LABEL = re.compile(r"[01](\.0*)?(E[+-]?0+)?")
_MISSING = {"", "NA", "N/A", "#N/A", "NAN", "NULL", "NONE"}


def parse_label(text: str) -> int:
    text = _WORDS.get(text.upper(), text.upper())
    if not _LABEL.fullmatch(text):
        raise ValueError("a label must be 0 or 1")
    return int(text[0])


def _hash_cell(column: str, numeric: bool, may_group_digits: bool, text: str) -> int:
    if re.search("[\udc80-\udcff]", text):  # these ids hash the text of Windows-1252, not its bytes
        text = text.encode(errors="surrogateescape").decode("cp1252")
    if (text := text.strip()).upper() in _MISSING:
        text = ""
    elif numeric:  # counts have long tails, so all of one bit length share a weight
        if may_group_digits and re.fullmatch(r"-?[1-9]\d{0,2}\.\d{3}", text):
            raise ValueError("its point may mark thousands; save the file without digit grouping")
        number = math.floor(parse_number(text))
        text = str(number) if number < 4 else f"b{number.bit_length()}"
    return zlib.crc32(unicodedata.normalize("NFC", f"{column}={text}").encode())


def _criteo_names(cells: list[str]) -> list[str] | None:
    spare = cells[len(CRITEO) :]
    is_row = len(cells) >= len(CRITEO) and _LABEL.fullmatch(cells[0]) and not any(spare)
    return CRITEO + spare if is_row else None


def find_click_layout(path: Path, label: str, is_label: Callable[[str], object]) -> Layout:
    wanted = f"a column named {label!r} (see --label), nor Criteo's 40 columns"
    return find_layout(path, lambda cells: any(map(is_label, cells)), wanted, _criteo_names)


def read_log(
    path: Path, rows: int, label: str = "label", numeric: Sequence[str] = ()
) -> Iterator[Block]:
    """Streams Criteo's headerless TSV, or a file whose header has the column `label`.

    An id is the CRC-32 of `COLUMN=value`, modulo `rows`, and every example ends with `bias=1`.
    Columns are categories, apart from those in `numeric` and Criteo's I1, I2, ...
    """
    label, numeric = label.strip().upper(), [name.strip().upper() for name in numeric]
    layout = find_click_layout(path, label, label.__eq__)
    place = partial(place_of, layout)
    for name in (label, *numeric):
        if name not in layout.columns:
            raise DataError(f"{path} has no column {name!r}; it has {layout.columns}")
    done = 0
    for block in read_blocks(layout):
        labels = convert(place, label, block.pop(label), done, parse_label)
        columns = []
        for name, cells in block.items():
            is_count = re.fullmatch(r"I\d+", name) is not None
            # Semicolons come of locales that write a thousand as 1.000.
            parse = partial(
                _hash_cell, name, is_count or name in numeric, is_count or layout.separator == ";"
            )
            columns.append(convert(place, name, cells, done, parse))
        columns.append(np.full(len(labels), zlib.crc32(b"bias=1")))
        done += len(labels)
        if len(labels):
            yield torch.from_numpy(np.stack(columns, 1) % rows), torch.from_numpy(labels).float()


def generate_log(rows: int, examples: int = 200_000, seed: int = 0) -> Iterator[Block]:
    """Twenty skewed columns. A few values in each matter, and the first two columns interact."""
    columns, values, block = 20, 50_000, 10_000
    random = np.random.default_rng(seed)
    id_of = random.integers(rows, size=(columns, values))
    effect = random.normal(0, 0.8, (columns, values)) * (random.random((columns, values)) < 0.15)
    taste = random.choice([-1.0, 1.0], (2, values))
    column = np.arange(columns)
    for first in range(0, examples, block):
        drawn = (random.zipf(1.25, (min(block, examples - first), columns)) - 1) % values
        logit = effect[column, drawn].sum(1) + taste[0, drawn[:, 0]] * taste[1, drawn[:, 1]] - 1.2
        clicked = random.random(len(drawn)) < 1 / (1 + np.exp(-logit))
        ids = np.column_stack([id_of[column, drawn], np.full(len(drawn), rows - 1)])  # the bias
        yield torch.from_numpy(ids), torch.from_numpy(clicked).float()


def batches(blocks: Iterable[Block], size: int, begin: int, end: int) -> Iterator[Block]:
    """Examples `begin` to `end` of a log, `size` at a time."""
    seen, rest = 0, None
    for ids, labels in blocks:
        part = slice(max(begin - seen, 0), end - seen)
        seen += len(ids)
        ids, labels = ids[part], labels[part]
        if rest is not None:
            ids, labels = torch.cat([rest[0], ids]), torch.cat([rest[1], labels])
        whole = len(ids) if seen >= end else len(ids) // size * size
        for first in range(0, whole, size):
            yield ids[first : first + size], labels[first : first + size]
        rest = ids[whole:], labels[whole:]
        if seen >= end:
            return
