"""What the command says about the columns before it trains."""

from collections.abc import Iterator

import pyarrow.compute as pc
import torch
from torch import Tensor

from ..data._log import Log
from ..data._rows import Batch, trimmed
from ..features import Ids, to_number
from ..features._cells import as_text, plain_name
from ..features._plan import Use
from .recipe import Recipe

_FEWEST_NUMBERS = 30  # with fewer distinct whole numbers, a column loses little as a category
_FEWEST_OF_A_LABEL = 10
# A column leaks the label if it leaves less than this share of its variance unexplained.
_LEAK = 0.05
_SPREADSHEET_DAYS = 20_000, 80_000  # the years 1954 to 2119


def require_known_times(recipe: Recipe, sample: Batch) -> None:
    """Refuses a time column that seems to hold a spreadsheet's day counts.

    One cell could as well be Unix seconds, but the range of a whole column tells the two apart.
    """
    for name in recipe.times:
        numbers = to_number(trimmed(as_text(name, sample[name], Use.ANY)))
        numbers, (first, last) = numbers[numbers.isfinite()], _SPREADSHEET_DAYS
        if len(numbers) and first <= numbers.min() and numbers.max() < last:
            raise ValueError(
                f"{name} has numbers such as {float(numbers[0]):g}, which look like a "
                "spreadsheet's days, but would be read as Unix seconds. Save them as ISO 8601, "
                "such as 2024-01-31T10:15"
            )


def describe_columns(log: Log, recipe: Recipe) -> Iterator[str]:
    label, weight = (name and plain_name(name) for name in log.first.label_and_weight())
    kinds = {plain_name(name): "left out" for name in log.columns}
    kinds |= {name: role for name, role in ((label, "label"), (weight, "weight")) if name}
    kinds |= {name: recipe.kind_of(name) for name in recipe.columns}
    kinds |= {",".join(each): "cross" for each in recipe.crosses}
    width = max(map(len, kinds))
    return (f"  {name:{width}}  {kind}" for name, kind in kinds.items())


def _looks_numeric(name: str, sample: Batch, decimal: str) -> bool:
    distinct = pc.unique(trimmed(as_text(name, sample[name], Use.ANY)))
    numbers = to_number(distinct, decimal=decimal, empty=0)
    numbers = numbers[numbers.isfinite()]
    is_varied = len(numbers) >= _FEWEST_NUMBERS or bool((numbers != numbers.round()).sum() > 2)
    return is_varied and len(numbers) >= 0.9 * len(distinct)


def _unexplained(ids: Ids, labels: Tensor) -> Tensor:
    """Returns, for each feature, the share of the labels' variance that it leaves unexplained.

    The click rate of each id is measured on the even rows, and predicts the odd rows. The result is
    the squared error of those predictions, divided by that of the overall click rate.
    """
    count, width = len(ids), len(ids.names)
    bags = torch.arange(count * width)
    bags = bags if ids.splits is None else bags.repeat_interleave(ids.splits.diff())
    distinct, number = (ids.values * width + bags % width).unique(return_inverse=True)
    is_even = (bags // width % 2 == 0).float()
    seen = torch.zeros(len(distinct)).index_add_(0, number, is_even)
    excess = is_even * (labels - labels.mean())[bags // width]
    shifts = torch.zeros(len(distinct)).index_add_(0, number, excess) / seen.clamp(min=1)
    sums = torch.zeros(count * width).index_add_(0, bags, shifts[number])
    means = sums / bags.bincount(minlength=count * width).clamp(min=1)
    errors = (labels - labels.mean())[:, None] - means.view(count, width)
    return errors[1::2].square().mean(0) / labels.var()


def notes_on(recipe: Recipe, sample: Batch, ids: Ids) -> Iterator[str]:
    for name in recipe.columns:
        if recipe.kind_of(name) == "category" and _looks_numeric(name, sample, recipe.decimal):
            cure = f"If they are amounts, pass --numeric {name}"
            yield f"{name} holds numbers, but is read as a category. {cure}"
    labels = sample.labels
    if labels is not None and min(labels.sum(), (1 - labels).sum()) >= _FEWEST_OF_A_LABEL:
        for name, error in zip(ids.names, _unexplained(ids, labels).tolist(), strict=True):
            if error < _LEAK and name in recipe.columns and not recipe.has_pairs:
                cure = f"If it is not known before the click, pass --ignore {name}"
                yield f"{name} gives the label away. {cure}"
