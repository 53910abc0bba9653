"""A column of raw values, as tensors."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._base.library import ops
from .._ragged.tensor import RaggedTensor


class Piece(NamedTuple):
    """Consecutive values of a column, often still in the memory of the caller's array."""

    values: Tensor  # bytes, or integers
    splits: Tensor | None = None  # where each string's bytes start and end; None for integers
    codes: Tensor | None = None  # if dictionary-coded, each entry's position among the values


class Column(NamedTuple):
    pieces: list[Piece]  # one at least
    levels: tuple[Tensor, ...] = ()  # the row splits of its lists, outermost first
    shape: tuple[int, ...] | None = None  # of an array of strings, unless it is a vector

    def is_text(self) -> bool:
        return self.pieces[0].splits is not None

    def map(self, function: Callable[[Tensor, Tensor | None], Tensor]) -> Any:
        """Calls `function(values, splits)` on each piece. The result has the column's shape."""
        parts = []
        for values, splits, codes in self.pieces:
            result = function(values, splits)
            parts.append(result if codes is None else ops.gather(result, codes))
        flat = parts[0] if len(parts) == 1 else torch.cat(parts)
        flat = flat if self.shape is None else flat.view(self.shape)
        return RaggedTensor(flat, list(self.levels), False) if self.levels else flat


def refuse_type(name: str, found: object) -> TypeError:
    return TypeError(
        f"{name} holds {found}, but must hold strings, bytes or integers; bucket floats first, "
        "with torch.bucketize"
    )
