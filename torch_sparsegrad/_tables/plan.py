"""What a module looks up: its features, their tables and modes, and their places in the output."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from .._base.bags import NO_PADDING, as_numbers
from .._base.library import ops


class Feature(NamedTuple):
    matrix: int  # the position of the feature's weight matrix among the call's
    mode: str
    include_last_offset: bool
    padding_idx: int | None
    hash_table: int = -1  # its hash table's position among the call's, or -1 for none
    # Only a stack uses the remaining fields.
    first_row: int = 0  # where the feature's table starts in the matrix
    rows: int = 0
    position: int = 0  # the feature's position in the input
    column: int = 0  # the feature's first column in the output
    name: str = ""


class Plan:
    """The fixed description of a module's lookup: which features read which matrices, and how.

    It is built once and then held in C++ (csrc/ops/plan.h), so a call does no Python work for each
    feature.

    A stack passes `widths`, the width of each matrix. Its features then share one input, which has
    `num_inputs` features, and one output. Without `widths`, each feature has its own input and
    output.
    """

    def __init__(
        self, features: Sequence[Feature], widths: Sequence[int] = (), num_inputs: int = 0
    ) -> None:
        self.features, self.widths, self.num_inputs = features, widths, num_inputs
        self.num_columns = sum([widths[each.matrix] for each in features]) if widths else 0
        # For each part of the resolved bags: the matrix that it reads, and the result that it
        # writes.
        self.parts = [(matrix, 0) for matrix in range(len(widths))] or [
            (each.matrix, i) for i, each in enumerate(features)
        ]
        self.hash_matrices = {f.hash_table: f.matrix for f in features if f.hash_table >= 0}
        self._handles: dict[bool, Tensor] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Plan, (self.features, self.widths, self.num_inputs)

    def handle(self, like: Tensor) -> Tensor:
        """Returns a handle to the C++ plan. The CPU and CUDA libraries each need their own."""
        if (handle := self._handles.get(like.is_cpu)) is None:
            fields = [n for f in self.features for n in (f.matrix, *as_numbers(*f[1:4]), *f[4:-1])]
            names = [ascii(each.name) for each in self.features]
            sizes = self.widths, self.num_inputs, self.num_columns
            handle = self._handles[like.is_cpu] = ops._make_plan(like, fields, names, *sizes)
        return handle

    def layouts(self) -> list[str]:
        """Returns a stack's plan as exported models hold it: a string a matrix. See docs/ops.md."""
        lines = [[f"stack {self.num_inputs} {self.num_columns} {width}"] for width in self.widths]
        for f in sorted(self.features, key=lambda each: (each.first_row, each.rows)):
            padding = NO_PADDING if f.padding_idx is None else f.padding_idx
            place = f"{f.position} {f.column} {f.first_row} {f.rows}"
            lines[f.matrix].append(f"{place} {f.mode} {padding} {f.name!a}")
        return ["\n".join(each) for each in lines]


@functools.lru_cache(1024)
def plan_for(*features: tuple[Any, ...]) -> Plan:
    """Returns a cached plan, for modules whose options and features may change between calls."""
    return Plan([Feature(*each) for each in features])
