"""A log of made-up clicks, for a first run."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from ..data._file import LogFile, Options
from ..data._paths import Stored
from ..data._rows import Rows

_COLUMNS, _VALUES, _BLOCK = 20, 50_000, 10_000


class Generated(LogFile):
    """Twenty skewed columns. A few values in each matter, and the first two columns interact."""

    unit = "row"

    def __init__(self, examples: int) -> None:
        stored = Stored(None, "a generated log, not real clicks", examples)
        super().__init__(stored, None, Options(label="LABEL"))
        self._examples = examples

    def columns(self) -> Sequence[str]:
        return ["LABEL", *(f"C{i + 1}" for i in range(_COLUMNS))]

    def count(self) -> int:
        return self._examples

    def blocks(self) -> Iterator[Rows]:
        random, shape, column = np.random.default_rng(0), (_COLUMNS, _VALUES), np.arange(_COLUMNS)
        names = random.integers(2**32, size=shape)
        effects = random.normal(0, 0.8, shape) * (random.random(shape) < 0.15)
        tastes = random.choice([-1.0, 1.0], (2, _VALUES))
        for first in range(0, self._examples, _BLOCK):
            count = min(_BLOCK, self._examples - first)
            drawn = (random.zipf(1.25, (count, _COLUMNS)) - 1) % _VALUES
            interaction = tastes[0, drawn[:, 0]] * tastes[1, drawn[:, 1]]
            logits = effects[column, drawn].sum(1) + interaction - 1.2
            clicked = random.random(count) < 1 / (1 + np.exp(-logits))
            table = pa.table([clicked.astype("i8"), *names[column, drawn].T], self.columns())
            yield Rows.of(table, np.arange(first + 1, first + 1 + count))
