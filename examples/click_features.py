"""From a log's cells to ids. Training and the saved model run this same module."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_sparsegrad import RaggedTensor
from torch_sparsegrad.features import cross, fingerprint, strings, to_number

_MISSING = ("NA", "N/A", "#N/A", "NaN", "NULL", "None")


class Bags(NamedTuple):
    """A column with any number of ids for each example."""

    ids: Tensor
    splits: Tensor
    weights: Tensor | None


def _totals(flags: Tensor) -> Tensor:
    """How many are set before each position, and in all."""
    return torch.cat([flags.new_zeros([1], dtype=torch.int64), flags.cumsum(0)])


def split(cells: RaggedTensor, separator: list[int]) -> tuple[RaggedTensor, Tensor]:
    """The parts of all the cells, less the empty ones, and where each cell's parts begin."""
    text, splits = cells.flat_values, cells.row_splits.long()
    size, length = text.shape[0], len(separator)
    padded = torch.nn.functional.pad(text, [0, length])
    opens_cell = torch.zeros_like(padded, dtype=torch.bool).index_fill(0, splits, True)
    found = text == separator[0]
    for i in range(1, length):
        found &= (padded.narrow(0, i, size) == separator[i]) & ~opens_cell.narrow(0, i, size)
    found_before = torch.nn.functional.pad(found, [length, 0])
    dropped = found
    for i in range(1, length):
        dropped = dropped | found_before.narrow(0, i, size)
    follows_gap = torch.nn.functional.pad(dropped, [1, 0]).narrow(0, 0, size)
    opens_part = ~dropped & (opens_cell.narrow(0, 0, size) | follows_gap)
    bounds = _totals(~dropped)[torch.cat([opens_part, opens_part.new_ones([1])])]
    if not torch.jit.is_scripting():
        torch._check(bounds.shape[0] >= 1)  # for torch.export
    return RaggedTensor(text[~dropped], [bounds], False), _totals(opens_part)[splits]


def bucket_numbers(numbers: Tensor, median: float) -> Tensor:
    """Keys that tell numbers apart at any scale, from the leading bits of a float64.

    One part is the power of two, which suits long tails. The other is the distance from the median,
    to half a power of two, which suits values that lie close together far from zero.
    """
    size = torch.view_copy(numbers + 0.0, dtype=torch.int64)  # the sum turns -0.0 into 0.0
    distance = torch.view_copy(numbers - median + 0.0, dtype=torch.int64)
    return (distance >> 51).add_(size >> 52, alpha=1 << 13)


class Hasher(torch.nn.Module):
    """Gives a matrix with an id for each plain column and for the bias, and bags for the rest.

    `recipe` has `rows`, `columns`, `medians` of the numeric ones, `lists` with their separators,
    `crosses`, `decimal`, and `token_parts`. A checkpoint records it.
    """

    separators: list[list[int]]  # TorchScript cannot tell, if all are empty
    missing: Tensor

    def __init__(self, recipe: dict[str, Any]) -> None:
        super().__init__()
        self.rows, self.decimal = recipe["rows"], recipe["decimal"]
        self.columns, self.token_parts = list(recipe["columns"]), recipe["token_parts"]
        self.medians = [recipe["medians"].get(name, math.nan) for name in self.columns]
        self.separators = [list(recipe["lists"].get(name, "").encode()) for name in self.columns]
        # Each feature crosses some columns, or one alone, starting from the hash of its name.
        features = [[name] for name in self.columns] + recipe["crosses"]
        self.features = [[self.columns.index(name) for name in each] for each in features]
        self.keys = fingerprint([",".join(each) for each in features]).tolist()
        spellings = [f(word) for word in _MISSING for f in (str, str.lower, str.upper, str.title)]
        self.register_buffer("missing", fingerprint(spellings), persistent=False)

    def _read_numbers(self, cells: RaggedTensor, median: float) -> tuple[Tensor, Tensor]:
        absent = -1.7e308  # a number of its own, far from any other
        numbers = to_number(cells, decimal=self.decimal, empty=absent)
        unreadable = numbers * 0 != 0
        if torch.compiler.is_compiling() or bool(unreadable.any()):
            spelled_out = torch.isin(fingerprint(cells), self.missing)
            numbers, unreadable = (
                numbers.masked_fill(spelled_out, absent),
                unreadable & ~spelled_out,
            )
        return bucket_numbers(numbers, median), unreadable

    def _read_tokens(self, cells: RaggedTensor) -> tuple[Bags, Tensor]:
        tokens, splits = split(strings(cells), [ord(" ")])
        parts, bounds = split(tokens, [ord(":")])
        # Zeros after the end, so that a token which lacks parts reads something.
        keys = torch.nn.functional.pad(fingerprint(parts), [0, self.token_parts])
        numbers = torch.nn.functional.pad(to_number(parts), [0, self.token_parts])
        first, value = bounds[:-1], bounds[:-1] + self.token_parts - 1
        weights = numbers[value].float()
        unreadable = (bounds.diff() != self.token_parts) | ~weights.isfinite()
        ids = cross([keys[first], keys[value - 1]])
        return Bags(ids, splits, weights), _totals(unreadable)[splits].diff() > 0

    def forward(self, columns: list[RaggedTensor]) -> tuple[Tensor, list[Bags], dict[str, Tensor]]:
        """Outside TorchScript a column may be Arrow's. The dict marks the cells that are bad."""
        values: list[Tensor] = []
        splits: list[Tensor | None] = []
        weights: Tensor | None = None
        unreadable: dict[str, Tensor] = {}
        for i, name in enumerate(self.columns):
            own_splits: Tensor | None = None
            if self.token_parts > 0:
                (keys, own_splits, weights), unreadable[name] = self._read_tokens(columns[i])
            elif len(self.separators[i]) > 0:
                items, own_splits = split(strings(columns[i]), self.separators[i])
                keys = fingerprint(items)
            elif not math.isnan(self.medians[i]):
                keys, unreadable[name] = self._read_numbers(columns[i], self.medians[i])
            else:
                keys = fingerprint(columns[i])
            values.append(keys)
            splits.append(own_splits)
        plain: list[Tensor] = []
        bags: list[Bags] = []
        examples = 0
        for feature, key in zip(self.features, self.keys):  # noqa: B905  (TorchScript has no strict)
            crossed: list[Tensor | None] = [splits[i] for i in feature]
            ids, bounds = torch.ops.torch_sparsegrad.cross(
                [values[i] for i in feature], crossed, self.rows, key
            )
            examples = bounds.shape[0] - 1
            if any([splits[i] is not None for i in feature]):
                bags.append(Bags(ids, bounds, weights))
            else:
                plain.append(ids)
        plain.append(values[0].new_full([examples], self.rows - 1))
        return torch.stack(plain).t(), bags, unreadable


class Served(torch.nn.Module):
    """Takes the cells of `columns`, example by example, as bytes and their splits.

    `header` and `separator` describe a whole row of the log, for a server that is given those.
    """

    def __init__(
        self, hasher: Hasher, model: torch.nn.Module, header: list[str], separator: str
    ) -> None:
        super().__init__()
        self.hasher, self.model = hasher, model
        self.columns, self.header, self.separator = hasher.columns, header, separator

    def forward(self, text: Tensor, splits: Tensor) -> Tensor:
        """Returns each example's probability of a click."""
        cells, count = splits.shape[0] - 1, len(self.columns)
        if cells % count != 0:
            raise ValueError(f"there are {cells} cells, but each example has {count} columns")
        columns: list[RaggedTensor] = []
        for own in torch.arange(cells).view(cells // count, count).unbind(1):
            bounds, positions = torch.ops.torch_sparsegrad.ragged_take_rows(
                splits, text.shape[0], own
            )
            columns.append(RaggedTensor(text[positions], [bounds], False))
        ids, bags, unreadable = self.hasher(columns)
        for name, marks in unreadable.items():
            if not torch.jit.is_scripting():
                torch._check(marks.sum().item() == 0)  # as torch.export keeps it
            elif bool(marks.any()):
                raise ValueError(f"a cell of column {name} is not a plain number")
        return self.model(ids, bags).sigmoid()
