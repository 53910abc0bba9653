"""Some rows of a log, and the batch that a user sees of them."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from ..features._arrow import LISTS, tensor_over
from ..features._cells import as_text, plain_name, positions_in
from ..features._plan import Use

# What is known of each row beside its cells. `slot` is the row's position in the pass, counting the
# rows that are dropped.
FACTS = np.dtype(
    [("label", "f4"), ("weight", "f4"), ("file", "i8"), ("line", "i8"), ("slot", "i8")]
)


class Rows(NamedTuple):
    """A block of a log's rows: an Arrow `table`, and a record of `FACTS` for each row.

    If `header` is None, the table has the log's columns. Otherwise it has a single column, with
    each row's cells as they lay in the text, and `header` names those cells.
    """

    table: Any
    header: tuple[str, ...] | None
    facts: Any

    @classmethod
    def of(cls, table: Any, lines: Any, header: tuple[str, ...] | None = None) -> "Rows":
        facts = np.zeros(len(lines), FACTS)
        facts["line"], facts["weight"] = lines, 1
        return cls(table, header, facts)

    @property
    def size(self) -> int:
        return len(self.facts)

    @property
    def names(self) -> tuple[str, ...]:
        """The columns' names. An unnamed column, such as a saved index, has an empty name."""
        return self.header or tuple(self.table.column_names)

    def cells(self) -> Any:
        """Returns all cells as one array, row by row. Only rows with a `header` have this form."""
        return _one_array(self.table.column(0)).flatten()

    def column(self, position: int) -> Any:
        if self.header is None:
            return _one_array(self.table.column(position))
        width = len(self.header)
        return trimmed(self.cells().take(np.arange(position, self.size * width, width)))

    def part(self, begin: int, end: int) -> "Rows":
        facts = self.facts[begin:end]
        return Rows(self.table.slice(begin, len(facts)), self.header, facts)

    def take(self, positions: Any) -> "Rows":
        return Rows(self.table.take(positions), self.header, self.facts[positions])


def _one_array(column: Any) -> Any:
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def trimmed(cells: Any) -> Any:
    """Returns binary cells as strings, without the spaces round them."""
    kind = pa.large_string() if cells.type == pa.large_binary() else pa.string()
    return pc.ascii_trim_whitespace(cells.view(kind))


def _in_one_type(name: str, arrays: list[Any]) -> Any:
    """Joins one column's arrays from several files, or returns None if that cannot be done.

    If the arrays differ in type, each value becomes its text, which encodes to the same id.
    """
    kinds = {each.type for each in arrays} - {pa.null()}
    if len(kinds) <= 1:
        return pa.chunked_array([each.cast(*kinds or [pa.null()]) for each in arrays])
    # An all-null array then counts as empty lists.
    if any(isinstance(kind, LISTS) for kind in kinds):
        arrays = [
            each.cast(pa.list_(pa.null())) if each.type == pa.null() else each for each in arrays
        ]
    try:
        return pa.chunked_array([as_text(name, e, Use.ANY).view(pa.large_string()) for e in arrays])
    except TypeError:  # no encoder reads such a column
        return None


def join(parts: Sequence[Rows]) -> Rows:
    """Concatenates blocks of rows. If their columns differ, only the common ones are kept."""
    first, facts = parts[0], np.concatenate([each.facts for each in parts])
    if all(e.header == first.header and e.table.schema == first.table.schema for e in parts):
        table = pa.concat_tables([each.table for each in parts])
        return Rows(table.combine_chunks(), first.header, facts)
    places = [{plain_name(name): i for i, name in enumerate(each.names) if name} for each in parts]
    columns = {}
    for name in first.names:
        if all(plain_name(name) in own for own in places):
            arrays = [e.column(own[plain_name(name)]) for e, own in zip(parts, places, strict=True)]
            columns[name] = _in_one_type(name, arrays)
    table = pa.table({name: each for name, each in columns.items() if each is not None})
    return Rows(table.combine_chunks(), None, facts)


class Cursor:
    """Takes any number of rows at a time from blocks of them."""

    def __init__(self, blocks: Iterable[Rows]) -> None:
        self._blocks, self._rest = iter(blocks), list[Rows]()

    def parts(self, count: int) -> Iterable[Rows]:
        """Yields the next `count` rows, or as many as are left, as slices of the blocks."""
        while count > 0 and (block := self._rest.pop() if self._rest else next(self._blocks, None)):
            if block.size > count:
                block, self._rest = block.part(0, count), [block.part(count, block.size)]
            count -= block.size
            if block.size:
                yield block

    def take_batches(self, size: int) -> Rows | None:
        """Returns as many whole batches of `size` rows as are left in the current block.

        Such rows need no copy. If the block has too few rows, one batch is joined across blocks.
        """
        if not self._rest and (block := next(self._blocks, None)):
            self._rest.append(block)
        return self.take(size * max(1, sum(each.size for each in self._rest) // size))

    def take(self, count: int) -> Rows | None:
        parts = list(self.parts(count))
        return join(parts) if len(parts) > 1 else next(iter(parts), None)


class Batch:
    """Some examples of a log. ``batch[name]`` is a column, as an Arrow array."""

    def __init__(
        self, rows: Rows, places: Sequence[str], has_labels: bool, everyones: Rows | None = None
    ) -> None:
        """`places` has each file's prefix for a line number in errors, such as "a.csv, line".

        `everyones` has the rows of all ranks for the same step.
        """
        self._rows, self._places, self._everyones = rows, places, everyones
        self.labels = torch.from_numpy(rows.facts["label"].copy()) if has_labels else None
        self.weights = torch.from_numpy(rows.facts["weight"].copy())

    @property
    def columns(self) -> list[str]:
        return [name for name in self._rows.names if name]

    def __len__(self) -> int:
        return self._rows.size

    def __contains__(self, name: str) -> bool:
        return plain_name(name) in map(plain_name, self.columns)

    def __getitem__(self, name: str) -> Any:
        if not isinstance(name, str) or name not in self:
            raise KeyError(f"the batch has no column {name!r}; it has {self.columns}")
        return self._rows.column(*positions_in(self._rows.names, (name,)))

    def __repr__(self) -> str:
        return f"<a batch of {len(self)} examples, with the columns {self.columns}>"

    def _whole(self) -> "Batch":
        """Returns this step's examples of all ranks, without labels."""
        return Batch(self._everyones or self._rows, self._places, False)

    def _without_examples(self) -> "Batch":
        return Batch(self._rows.part(0, 0), self._places, self.labels is not None)

    def _packed(self) -> tuple[Tensor, Tensor, tuple[str, ...]] | None:
        """Returns the text, the cells' splits and the header, if the cells still lie row by row."""
        if self._rows.header is None or not len(self):
            return None
        cells = self._rows.cells()
        _, splits, text = cells.buffers()
        bounds = np.frombuffer(splits, "i8", len(cells) + 1, 8 * cells.offset)
        return tensor_over(np.frombuffer(text, "u1")), tensor_over(bounds), self._rows.header

    def _place(self, row: int | None) -> str:
        """Returns a row's file and line for an error, or without `row` the batch's files."""
        facts = self._rows.facts
        if row is not None:
            return f"{self._places[facts['file'][row]]} {facts['line'][row]}"
        files = [self._places[i].rpartition(",")[0] for i in np.unique(facts["file"])]
        return " or ".join(files[:3]) or "the log"
