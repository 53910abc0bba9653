"""What a module looks up: its features, their tables and modes, and their places in the output."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from .._base.bags import NO_PADDING, as_numbers
from .._base.library import ops


class Feature(NamedTuple):
    matrix: int  # its position among those of the call
    mode: str
    include_last_offset: bool
    padding_idx: int | None
    hash_table: int = -1  # its position among those of the call, if it reads one
    # The rest is for a stack.
    first_row: int = 0  # of its table, in the matrix
    rows: int = 0
    position: int = 0  # among the features of the input
    column: int = 0  # its first in the output
    name: str = ""


class Plan:
    """It is made once, and csrc/ops/plan.h then holds it, so a call pays nothing for each feature.

    With `widths`, which has each matrix's, the features share one input of `num_inputs` features
    and one output, as a stack's do. Otherwise each has an input and an output of its own.
    """

    def __init__(
        self, features: Sequence[Feature], widths: Sequence[int] = (), num_inputs: int = 0
    ) -> None:
        self.features, self.widths, self.num_inputs = features, widths, num_inputs
        self.num_columns = sum([widths[each.matrix] for each in features]) if widths else 0
        # The matrix and the result of each part of the resolved bags.
        self.parts = [(matrix, 0) for matrix in range(len(widths))] or [
            (each.matrix, i) for i, each in enumerate(features)
        ]
        self.hash_matrices = {f.hash_table: f.matrix for f in features if f.hash_table >= 0}
        self._handles: dict[bool, Tensor] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Plan, (self.features, self.widths, self.num_inputs)

    def handle(self, like: Tensor) -> Tensor:
        """The CPU's library and the GPU's each need their own."""
        if (handle := self._handles.get(like.is_cpu)) is None:
            fields = [n for f in self.features for n in (f.matrix, *as_numbers(*f[1:4]), *f[4:-1])]
            names = [ascii(each.name) for each in self.features]
            sizes = self.widths, self.num_inputs, self.num_columns
            handle = self._handles[like.is_cpu] = ops._make_plan(like, fields, names, *sizes)
        return handle

    def layouts(self) -> list[str]:
        """A stack's plan as an exported model holds it. docs/ops.md has the form."""
        lines = [[f"stack {self.num_inputs} {self.num_columns} {width}"] for width in self.widths]
        for f in sorted(self.features, key=lambda each: (each.first_row, each.rows)):
            padding = NO_PADDING if f.padding_idx is None else f.padding_idx
            place = f"{f.position} {f.column} {f.first_row} {f.rows}"
            lines[f.matrix].append(f"{place} {f.mode} {padding} {f.name!a}")
        return ["\n".join(each) for each in lines]


@functools.lru_cache(1024)
def plan_for(*features: tuple[Any, ...]) -> Plan:
    """For modules whose options and features may change from call to call."""
    return Plan([Feature(*each) for each in features])
