"""The subcommand `explain`. An id is a hash, so its value is found by encoding a log again."""

import argparse
import itertools
import re
from collections import Counter
from typing import Any

import torch
from torch import Tensor

from ..data._rows import Batch
from ..features import Cross, Encoder, Ids, Number, Pairs, Time, to_number
from ..features._cells import END_OF_ITEM, as_text
from ..features._plan import Use
from .passes import RANK
from .predict import encoded_batches
from .runs import load_served, open_for_scoring, read_record

_MOST_DESCRIBED = 100  # an id's commonest value is taken from this many of its occurrences


class _Cells:
    """A batch's values as text, in the order of their ids."""

    def __init__(self, encoder: Encoder, batch: Batch) -> None:
        self._kinds: dict[str, Any] = encoder.features
        self._batch, self._texts = batch, dict[str, Any]()

    def values(self, feature: str, row: int) -> list[str]:
        kind = self._kinds[feature]
        if isinstance(kind, Cross):
            members = [self.values(each, row) for each in kind.features]
            return list(map(",".join, itertools.product(*members)))
        if not hasattr(kind, "column"):
            return [""]
        if (column := kind.column or feature) not in self._texts:
            self._texts[column] = as_text(column, self._batch[column], Use.ANY)
        cell = self._texts[column][row].as_py().decode(errors="replace").strip(" \t\r\n\v\f")
        if isinstance(kind, Pairs):
            return _indexes_of(cell)
        separator = END_OF_ITEM if cell.endswith(END_OF_ITEM) else getattr(kind, "separator", None)
        if separator is None:
            return [cell]
        return [
            item for item in cell.split(separator) if item.strip() or (item and kind._is_verbatim)
        ]


def _indexes_of(pairs: str) -> list[str]:
    indexes, field = [], ""
    for token in re.findall(r"\|?[^\s|]+|\|" if pairs.startswith("|") else r"\S+", pairs):
        if pairs.startswith("|") and token.startswith("|"):
            field = token.partition(":")[0] + " "
        else:
            indexes.append(field + (token.rpartition(":")[0] or token))
    return indexes


def _describe(name: str, kind: Any, values: Counter[str]) -> tuple[str, str]:
    """Returns the column and the value to print for an id that has stood for these values."""
    commonest = values.most_common(1)[0][0]
    if isinstance(kind, Cross):
        return ",".join(kind.features), commonest
    if isinstance(kind, Time) and commonest:
        return kind.column or name, f"the {kind.part} of {commonest}"
    if isinstance(kind, Number):
        numbers = to_number(list(values), decimal=kind.decimal)
        if len(numbers := numbers[numbers.isfinite()].unique()) > 1:
            return name, f"about {numbers[0]:g} to {numbers[-1]:g}"
    return name, commonest or ("" if name == "bias" else "(empty)")


class _Largest:
    """The ids with the largest weights among those seen so far."""

    def __init__(self, table: Any, count: int) -> None:
        self._table, self._count = table, count
        self.ids = torch.empty(0, dtype=torch.int64)
        self.examples, self.values = Counter[int](), dict[int, dict[str, Counter[str]]]()

    def weights(self, ids: Tensor) -> Tensor:
        return self._table(ids[:, None])[:, 0]

    def add(self, ids: Ids, cells: _Cells) -> None:
        sizes = self.weights(ids.values).abs()
        least = self.weights(self.ids[-1:]).abs().sum() if len(self.ids) == self._count else 0
        entries = ((sizes >= least) & (sizes > 0)).nonzero()[:, 0]
        known = torch.cat([self.ids, ids.values[entries]]).unique()
        order = self.weights(known).abs().argsort(descending=True, stable=True)
        self.ids = known[order[: self._count]]
        self.values = {each: self.values.get(each, {}) for each in self.ids.tolist()}
        splits = torch.arange(len(ids.values) + 1) if ids.splits is None else ids.splits
        for each, values in self.values.items():
            own = entries[ids.values[entries] == each]
            described = own[: max(0, _MOST_DESCRIBED - self.examples[each])]
            self.examples[each] += len(own)
            bags = torch.searchsorted(splits, described, right=True) - 1
            for bag, place in zip(bags.tolist(), (described - splits[bags]).tolist(), strict=True):
                row, name = bag // len(ids.names), ids.names[bag % len(ids.names)]
                values.setdefault(name, Counter()).update(
                    cells.values(name, row)[place : place + 1]
                )


def run(args: argparse.Namespace) -> None:
    if RANK > 0:
        return
    record = read_record(args.run)
    encoder, largest = (
        record.recipe.encoder(),
        _Largest(load_served(args.run, record).wide, args.top),
    )
    for batch, ids in encoded_batches("reading", open_for_scoring(record, args), encoder):
        largest.add(ids, _Cells(encoder, batch))
    lines = [("weight", "occurs", "column", "value")]
    for (each, values), weight in zip(
        largest.values.items(), largest.weights(largest.ids), strict=True
    ):
        name = max(values, key=lambda name, values=values: values[name].total())  # type: ignore[misc]
        described = _describe(name, encoder.features[name], values[name])
        lines.append((f"{weight:+.4f}", f"{largest.examples[each]:,}", *described))
    widths = [max(len(line[i]) for line in lines) for i in range(3)]
    for weight, count, column, value in lines:
        print(
            f"{weight:>{widths[0]}}  {count:>{widths[1]}}  {column:{widths[2]}}  {value}".rstrip()
        )
