"""The kinds of feature that an encoder makes of a column."""

import math
import operator
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from itertools import pairwise
from typing import Any, ClassVar

_PARTS = ("hour", "weekday", "day", "month")
_LONGEST_SEPARATOR = 16  # bytes, as in csrc/features/feature.h
_MOST_QUANTILES = 1 << 16


def _require_int(name: str, value: Any, least: int, most: int) -> None:
    if value is None:
        return
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} is {value!r}, but must be an int or None")
    if not least <= operator.index(value) <= most:
        raise ValueError(f"{name} is {value}, but must be in [{least}, {most}]")


@dataclass(frozen=True)
class ColumnKind:
    column: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.column, (str, type(None))):
            raise TypeError(f"column is {self.column!r}, but must be a column's name or None")

    def _plan_words(self) -> tuple[object, ...]:
        """Returns the kind's name and options in the plan of the op `encode`; see docs/ops.md."""
        raise NotImplementedError


@dataclass(frozen=True)
class Category(ColumnKind):
    """A feature with an id for each distinct value of a column.

    A value has one id however it arrives: 101, 101.0, ``" 101"`` and ``"101.0"`` are one value, and
    so are ``True`` and ``"true"``. Null and empty are one value too. A float with a fraction is
    refused. A column of lists gives an id for each item that is not empty.

    Args:
        column: The column to read, by default the one with the feature's name.
        separator: If given, each cell's text is split at this string into a list.
        last: If given, only this many items are kept from the end of each list.
    """

    _: KW_ONLY
    separator: str | None = None
    last: int | None = None
    _is_verbatim: ClassVar[bool] = False  # whether each spelling of a value has an id of its own

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_int("last", self.last, 1, 2**31 - 1)
        if self.separator is not None and not (
            isinstance(self.separator, str)
            and 0 < len(self.separator.encode()) <= _LONGEST_SEPARATOR
        ):
            raise ValueError(
                f"separator is {self.separator!r}, but must be a str of 1 to {_LONGEST_SEPARATOR} "
                "bytes"
            )

    def _plan_words(self) -> tuple[object, ...]:
        separator = (self.separator or "").encode()
        return "category", int(self.last or 0), int(self._is_verbatim), *separator


@dataclass(frozen=True)
class Number(ColumnKind):
    """A feature with an id for the bucket of each number in a column, or in a column of lists.

    By default a bucket is the number's power of two and its distance from the median, which suits
    any scale. `Encoder.fit` finds the median or the quantiles. Missing numbers share one more
    bucket: nulls, NaN, infinities, and words such as ``NA``, ``\\N`` and ``#DIV/0!``.

    Args:
        column: The column to read, by default the one with the feature's name.
        quantiles: If given, the numbers fall into this many equally full buckets.
        boundaries: If given, these ascending numbers each start a bucket.
        decimal: The decimal mark in text, ``"."`` or ``","``.
    """

    _: KW_ONLY
    quantiles: int | None = None
    boundaries: Sequence[float] | None = None
    decimal: str = "."
    # Whether to refuse a number such as 1.250, whose dot could separate thousands.
    _refuses_grouping: ClassVar[bool] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_int("quantiles", self.quantiles, 2, _MOST_QUANTILES)
        if self.decimal not in (".", ","):
            raise ValueError(f"decimal is {self.decimal!r}, but must be '.' or ','")
        if self.boundaries is None:
            return
        if self.quantiles is not None:
            raise ValueError("give quantiles or boundaries, not both")
        own = tuple(map(float, self.boundaries))
        if not own or not all(a < b for a, b in pairwise((-math.inf, *own, math.inf))):
            raise ValueError(f"boundaries is {list(own)}, but must be finite numbers that ascend")
        object.__setattr__(self, "boundaries", own)

    def _plan_words(self) -> tuple[object, ...]:
        kind = "buckets" if self.quantiles or self.boundaries else "scale"
        return kind, self.decimal, int(self._refuses_grouping)


@dataclass(frozen=True)
class Time(ColumnKind):
    """A feature with an id for one part of a time, in UTC.

    The column has timestamps, dates, ISO 8601 text or Unix seconds. A time without a zone is in
    UTC. Eight digits that spell a date, such as 20240131, are that date.

    Args:
        column: The column to read, by default the one with the feature's name.
        part: ``"hour"``, ``"weekday"``, ``"day"`` or ``"month"``.
    """

    _: KW_ONLY
    part: str

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.part not in _PARTS:
            raise ValueError(f"part is {self.part!r}, but must be one of {_PARTS}")

    def _plan_words(self) -> tuple[object, ...]:
        return "time", self.part


@dataclass(frozen=True)
class Pairs(ColumnKind):
    """A feature with a weighted id for each token of a cell such as ``"3:1 17:0.5"``.

    A token is ``index:value`` as in libsvm, ``field:index:value`` as in libffm, or a bare index of
    value 1. The value is the id's weight. A cell that starts with ``|`` has Vowpal Wabbit's
    namespaces. ``column`` is the column to read, by default the one with the feature's name.
    """

    def _plan_words(self) -> tuple[object, ...]:
        return ("pairs",)


@dataclass(frozen=True, init=False)
class Cross:
    """A feature with an id for each combination of one value from each of some other features.

    ``features`` are the names of two or more features of the same encoder. An id's weight is the
    product of its values' weights.
    """

    features: tuple[str, ...]

    def __init__(self, *features: str) -> None:
        if len(features) < 2 or not all(isinstance(each, str) for each in features):
            raise ValueError(f"features is {features}, but must be the names of two or more")
        object.__setattr__(self, "features", features)


@dataclass(frozen=True)
class Bias:
    """A feature that gives every example the last bin. The command's models use it as a bias."""


Kind = ColumnKind | Cross | Bias
