"""A ragged tensor as a list of its rows, as TensorFlow's variant encoding gives it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._base.library import ops
from .joining import common_rank
from .levels import parts_of
from .tensor import RaggedTensor


def ragged_tensor_to_variant(rt: Tensor | RaggedTensor, batched_input: bool = True) -> list[Any]:
    """Returns a list with a Tensor or RaggedTensor for each row of ``rt``.

    If ``batched_input`` is False, the result is ``[rt]``. A plain tensor counts as having ragged
    rank 0. Rows that a loss does not use get a zero gradient.
    """
    values, splits = parts_of(rt)
    if not batched_input:
        return [rt]
    if len({level.dtype for level in splits}) > 1:
        splits = [level.long() for level in splits]
    part_values, part_splits = ops.ragged_tensor_to_variant(values, splits)
    rank = max(len(splits) - 1, 0)
    return [
        RaggedTensor._wrap(part, part_splits[i * rank : (i + 1) * rank])
        for i, part in enumerate(part_values)
    ]


def ragged_tensor_from_variant(
    parts: Sequence[Tensor | RaggedTensor],
    batched_input: bool = True,
    ragged_rank: int | None = None,
) -> Any:
    """Stacks ``parts`` as the rows of one tensor, which inverts `ragged_tensor_to_variant`.

    ``ragged_rank`` is the result's ragged rank: by default one more than that of the parts, while 0
    stacks plain tensors into a plain tensor. If ``batched_input`` is False, ``parts`` has one
    entry, which is returned. An empty list gives no rows, of the default dtype and without dense
    dimensions.
    """
    if not batched_input and len(parts) != 1:
        raise ValueError(f"parts has {len(parts)} entries, but must have 1 if not batched_input")
    if len(parts) == 0:
        if ragged_rank is not None and ragged_rank < 0:
            raise ValueError(f"ragged_rank is {ragged_rank}, but must be at least 0")
        empty = torch.empty(0)
        return empty if ragged_rank == 0 else RaggedTensor.from_list([], ragged_rank=ragged_rank)
    pairs = list(map(parts_of, parts))
    (values, splits), rank = zip(*pairs, strict=True), common_rank("parts", pairs)
    stack = rank == 0 and ragged_rank == 0
    if not stack and ragged_rank not in (None, rank + batched_input):
        raise ValueError(
            f"ragged_rank is {ragged_rank}, but parts of ragged rank {rank} give "
            f"{rank + batched_input}"
        )
    if not batched_input:
        return parts[0]
    all_splits = [level for levels in splits for level in levels]
    if len({level.dtype for level in all_splits}) > 1:
        all_splits = [level.long() for level in all_splits]
    return RaggedTensor._wrap(*ops.ragged_tensor_from_variant(list(values), all_splits, stack))


def ragged_tensor_to_variant_gradient(
    encoded_ragged_grad: list[Tensor | None],
    row_splits: Tensor,
    dense_values_shape: list[int],
    dtype: torch.dtype,
) -> Tensor:
    """Joins the gradients of the parts' flat values into the gradient of all flat values.

    Args:
        encoded_ragged_grad: The gradient of each part's flat values. ``None`` stands for zeros.
        row_splits: Part ``i`` owns rows ``row_splits[i]:row_splits[i + 1]`` of the *flat* values.
        dense_values_shape: The shape of the flat values, and so of the result.
        dtype: The dtype of the result, which the given gradients must have too.
    """
    return ops.ragged_tensor_to_variant_gradient(
        encoded_ragged_grad, row_splits, dense_values_shape, dtype
    )


def map_rows(fn: Callable[[Any], Any], rt: Tensor | RaggedTensor) -> Any:
    """Calls ``fn`` on each row of ``rt``, and stacks the results.

    Scalar results give a plain vector, and any others a RaggedTensor.

    >>> rt = tsg.RaggedTensor.from_list([[1, 2], [], [3]])
    >>> tsg.map_rows(lambda row: row.cumsum(0), rt).to_list()
    [[1, 3], [], [3]]
    """
    results = [fn(row) for row in ragged_tensor_to_variant(rt)]
    if not results:
        return rt
    scalars = isinstance(results[0], Tensor) and results[0].dim() == 0
    return ragged_tensor_from_variant(results, ragged_rank=0 if scalars else None)
