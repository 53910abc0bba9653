"""The recipe by which a run makes ids of a log's columns, and which its checkpoint records."""

import argparse
import dataclasses
import re
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from ..data._log import Log
from ..data._rows import Batch
from ..data._tokens import Tokens
from ..data._typed import JsonLines, Parquet
from ..features import Category, Cross, Encoder, Number, Pairs, Time
from ..features._arrow import LISTS, decoded
from ..features._cells import END_OF_ITEM, plain_name
from ..features._kinds import Bias, Kind

_COUNT = re.compile(r"I\d+")  # the names of Criteo's count columns


class _VerbatimCategory(Category):
    _is_verbatim = True


class _UngroupedNumber(Number):
    _refuses_grouping = True


@dataclasses.dataclass
class Recipe:
    """The kind of each of a log's columns, which go by their names in upper case.

    A column that is not in `medians`, `lists` or `times` is a category, unless `has_pairs` is set.
    """

    columns: list[str]
    medians: dict[str, float]  # the median of each numeric column
    lists: dict[str, str]  # the separator of each column of lists
    times: list[str]
    crosses: list[list[str]]
    rows: int
    decimal: str
    has_pairs: bool  # whether the only column holds index:value pairs
    # Whether each spelling of a value has its own id, and the values of pairs are not damped.
    is_verbatim: bool = False

    def features(self, ungrouped: tuple[str, ...] = ()) -> dict[str, Kind]:
        """Returns the encoder's features, by name.

        A feature that is not named after a column has lower-case letters, so its name cannot clash.
        """
        category = _VerbatimCategory if self.is_verbatim else Category
        features: dict[str, Kind] = {}
        for name in self.columns:
            if name in self.medians:
                features[name] = (_UngroupedNumber if name in ungrouped else Number)(
                    decimal=self.decimal
                )
            elif name in self.times:
                features[name] = Time(part="hour")
                features[f"{name} weekday"] = Time(name, part="weekday")
            else:
                features[name] = (
                    Pairs() if self.has_pairs else category(separator=self.lists.get(name))
                )
        features |= {f"cross {i + 1}": Cross(*each) for i, each in enumerate(self.crosses)}
        return features | {"bias": Bias()}

    def encoder(self, ungrouped: tuple[str, ...] = ()) -> Encoder:
        """Returns the encoder. In the `ungrouped` columns it refuses a number such as 1.250."""
        encoder = Encoder(self.features(ungrouped), self.rows)
        for name, median in self.medians.items():
            encoder._fitted_values(name).fill_(median)
        return encoder

    def is_list(self) -> list[bool]:
        """Returns, for each feature, whether an example may have any number of its ids."""
        return [
            isinstance(kind, Pairs) or bool(self.lists.keys() & getattr(kind, "features", [name]))
            for name, kind in self.features().items()
        ]

    def kind_of(self, column: str) -> str:
        """Returns the column's kind in words, for the user."""
        if column in self.lists:
            separator = self.lists[column]
            return "list" if separator == END_OF_ITEM else f"list, split at {separator!r}"
        if self.has_pairs:
            return "pairs of an index and a value"
        if column in self.times:
            return "time: its hour and its weekday"
        return "number" if column in self.medians else "category"


def find_column(log: Log, name: str, option: str) -> str:
    columns = list(map(plain_name, log.columns))
    if plain_name(name) not in columns:
        raise ValueError(
            f"{log.first.path} has no column {plain_name(name)!r} for {option}: {columns}"
        )
    return plain_name(name)


def may_group_digits(log: Log, recipe: Recipe, args: argparse.Namespace) -> tuple[str, ...]:
    """Returns the numeric columns in which the dot of 1.250 could separate thousands.

    Files with semicolons come from locales that write a thousand as 1.000. Criteo's counts are
    whole numbers, so a dot in them is doubtful in any text file.
    """
    if args.decimal or recipe.decimal == "," or isinstance(log.first, (Parquet, JsonLines)):
        return ()
    has_semicolons = log.first.separator() == ";"
    return tuple(name for name in recipe.medians if has_semicolons or _COUNT.fullmatch(name))


def _kind_by_type(values: Any) -> str | None:
    """Returns the role that a typed column has by default, or None for a category.

    Whole floats stay a category, because integer ids become floats in a column with a null.
    """
    if isinstance(values.type, LISTS):
        return "numeric" if _kind_by_type(pc.list_flatten(values)) == "numeric" else "list"
    kind = (values := decoded(values)).type
    if pa.types.is_floating(kind) or pa.types.is_decimal(kind):
        floats = values.cast(pa.float64())
        return "numeric" if pc.any(pc.less(pc.floor(floats), floats)).as_py() else None
    return "time" if pa.types.is_timestamp(kind) else None


def _given_roles(log: Log, args: argparse.Namespace) -> dict[str, str]:
    """Returns, for each column that an option names, that option."""
    label, weight = log.first.label_and_weight()
    named = [("label", label), ("weight", weight)]
    named += [
        (role, name)
        for role in ("numeric", "time", "ignore")
        for name in dict.fromkeys(map(plain_name, getattr(args, role) or ()))
    ]
    named += [("list", name) for name, _ in args.list or ()]
    roles: dict[str, str] = {}
    for role, name in named:
        if name is not None:
            if (column := find_column(log, name, f"--{role}")) in roles:
                raise ValueError(f"column {column} has two roles: --{roles[column]} and --{role}")
            roles[column] = role
    return roles


def choose_recipe(log: Log, sample: Batch, args: argparse.Namespace) -> Recipe:
    """Returns the recipe that the options and the columns' types give, with medians of 0."""
    has_pairs = isinstance(log.first, Tokens)
    if has_pairs and any((args.numeric, args.time, args.ignore, args.list, args.cross)):
        raise ValueError(
            f"{log.first.path} has no columns for --numeric, --time, --ignore, --list or --cross"
        )
    roles, offered = _given_roles(log, args), ["FEATURES"] if has_pairs else log.columns
    left_out = {name for name, role in roles.items() if role in ("label", "weight", "ignore")}
    if not (columns := [name for name in map(plain_name, offered) if name not in left_out]):
        raise ValueError(f"{log.first.path} has no column left to learn from")
    crosses = [[find_column(log, name, "--cross") for name in each] for each in args.cross or ()]
    for name in left_out & {name for each in crosses for name in each}:
        raise ValueError(f"column {name} has two roles: --{roles[name]} and --cross")
    for name in (name for name in columns if name not in roles and name in sample):
        roles[name] = _kind_by_type(sample[name]) or ("numeric" if _COUNT.fullmatch(name) else "")
    separators = {plain_name(name): separator for name, separator in args.list or ()}
    medians = {name: 0.0 for name in columns if roles.get(name) == "numeric"}
    lists = {n: separators.get(n, END_OF_ITEM) for n in columns if roles.get(n) == "list"}
    times = [name for name in columns if roles.get(name) == "time"]
    return Recipe(
        columns, medians, lists, times, crosses, args.rows or 2**20, args.decimal or ".", has_pairs
    )


def fit_medians(recipe: Recipe, sample: Batch) -> None:
    encoder = recipe.encoder().fit(sample)
    recipe.medians = {name: float(encoder._fitted_values(name)) for name in recipe.medians}


def require_agreement(saved: Recipe, new: Recipe, args: argparse.Namespace) -> None:
    """Raises if an option differs from the checkpoint's recipe. An omitted option follows it."""

    def given(option: str) -> set[str]:
        return {
            plain_name(each if isinstance(each, str) else each[0])
            for each in getattr(args, option) or ()
        }

    comparisons = {
        "--rows": (saved.rows, args.rows or saved.rows),
        "the format's pairs": (saved.has_pairs, new.has_pairs),
        "--numeric": (sorted(saved.medians), sorted(given("numeric") | saved.medians.keys())),
        "--time": (sorted(saved.times), sorted(given("time") | set(saved.times))),
        "--list": (saved.lists, saved.lists | {name: new.lists[name] for name in given("list")}),
        "--cross": (saved.crosses, new.crosses or saved.crosses),
        "the columns, less --ignore": (
            sorted(saved.columns),
            sorted(set(saved.columns) & set(new.columns)),
        ),
    }
    for option, (was, now) in comparisons.items():
        if was != now:
            raise ValueError(
                f"{option}: the checkpoint has {was}, but this run has {now}. Make them agree, or "
                "train anew without --resume"
            )
