"""The one lookup of every module: a plan, its tables and the input go to one op."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._base.bags import HAS_HOLES, Bags, Resolved
from .._base.library import ops
from .._base.memory import raise_in_torchs_kind
from .._base.torch_internals import any_tensor_requires_grad, direct_call
from .._gradient.forms import form_of
from .._gradient.lookup import Lookup, record
from .._gradient.terms import Term
from .hash_index import changing_keys, hash_arguments
from .plan import Plan, plan_for

Table = Any  # table.py imports this file
_look_up = direct_call(ops._look_up.default)


class _PlannedLookup(Lookup):
    def __init__(self, plan: Plan, arrays: Sequence[Tensor | None], hashed: Sequence[Any]) -> None:
        self._call: Any = plan, arrays, hashed
        self.parts, self.weights = plan.parts, arrays[2::3]

    def run(self, matrices: Sequence[Tensor]) -> Sequence[Tensor]:
        (plan, arrays, hashed), self._call = self._call, None
        handle = plan.handle(matrices[0])
        results, self._resolved = _look_up(handle, arrays, True, matrices, *hashed)
        return results

    def term(self, part: int, grad: Tensor) -> Term:
        if grad.dim() != 2:  # an unpooled result has the shape of its ids, plus the width
            grad = grad.reshape(grad.shape[:-1].numel(), grad.shape[-1])
        return Term(grad, Resolved(self._resolved, part))

    def weights_gradient(self, result: int, grad: Tensor, matrices: Sequence[Any]) -> Tensor:
        saved = [grad if matrix is None else matrix for matrix in matrices]
        return ops._resolved_weights_grad(grad, saved, self._resolved, result)


def look_up(
    plan: Plan,
    tables: Sequence[Table],
    matrices: Sequence[Tensor],
    hash_tables: Sequence[Table],
    arrays: Sequence[Tensor | None],
) -> Sequence[Tensor]:
    """Runs the plan, and returns its results.

    `tables` has one table of each of `matrices`, and `hash_tables` the hash tables that the plan
    reads. `arrays` has the ids, offsets and weights of each feature, or of a whole stack.
    """
    for table in tables:
        if table._shard is not None:
            return table._shard.look_up(plan, tables, hash_tables, arrays)
    hashed: Any = hash_arguments(matrices, hash_tables, plan.hash_matrices) if hash_tables else ()
    try:
        if not (torch.is_grad_enabled() and any_tensor_requires_grad(*matrices, *arrays[2::3])):
            return _look_up(plan.handle(matrices[0]), arrays, False, matrices, *hashed)[0]
        lookup = _PlannedLookup(plan, arrays, hashed)
        lookup.forms = list(map(form_of, matrices, tables))
        if not hashed or True not in hashed.admits:
            return record(lookup, *matrices, *lookup.weights)
        with changing_keys:
            return record(lookup, *matrices, *lookup.weights)
    except RuntimeError as error:
        raise_in_torchs_kind(error)


def look_up_features(
    tables: Sequence[Table], matrices: Sequence[Tensor], features: Sequence[tuple[int, Bags]]
) -> Sequence[Tensor]:
    """Each feature's result, from the position of its table and its parsed bags."""
    described: list[tuple[Any, ...]] = []
    arrays: list[Tensor | None] = []
    hash_tables: dict[object, tuple[int, int]] = {}  # by index, as one table may have two names
    for position, (ids, offsets, weights, mode, with_last, padding) in features:
        index, number = tables[position]._row_index, -1
        if padding == HAS_HOLES:
            number, position = hash_tables.setdefault(index, (len(hash_tables), position))
        elif index is not None:
            ids = index(ids)
        described.append((position, mode, with_last, padding, number))
        arrays += ids, offsets, weights
    hashed = [tables[position] for _, position in hash_tables.values()]
    return look_up(plan_for(*described), tables, matrices, hashed, arrays)
