"""Which keys a hash table forgets, and what that does to an optimizer."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._base.reserved import reservation_of
from .._base.torch_internals import coo_parts, make_coo
from .._gradient.deferred import terms_of
from .._table import block_rows
from ._key_index import Entries

Optimizers = Optimizer | Sequence[Optimizer] | None


def as_list(optimizers: Optimizers) -> list[Optimizer]:
    listed = list(optimizers) if isinstance(optimizers, Iterable) else [optimizers]
    for each in listed if optimizers is not None else ():
        if not isinstance(each, Optimizer):
            raise TypeError(f"optimizers has {each!r}, but must be an optimizer, a list or None")
    return [each for each in listed if isinstance(each, Optimizer)]


def require_no_gradient(weight: Tensor) -> None:
    if weight.grad is not None and any(len(term.grad) for term in terms_of(weight.grad)):
        raise RuntimeError(
            "the table has a gradient, which would reach the rows' next keys; call step() and "
            "zero_grad() before evict"
        )


def non_zero_rows(weight: Tensor) -> Tensor:
    return torch.cat([block.any(1) for block in weight.split(block_rows(weight.shape[1]))])


def most_recent(entries: Entries, among: Tensor, count: int) -> Tensor:
    """Marks that many of the marked entries. Of those seen together, smaller keys come first."""
    order = among.nonzero()[:, 0]
    order = order[entries.keys[order].argsort()]
    order = order[entries.last_seen[order].argsort(descending=True, stable=True)]
    return torch.zeros_like(among).index_fill_(0, order[:count], True)


def reset_state(optimizer: Optimizer, weight: Tensor, rows: Tensor) -> None:
    """For torch's optimizers. Ours follow the weight, and start a row when it is handed out."""
    state = optimizer.state.get(weight, {})
    for name, value in state.items():
        if (
            not isinstance(value, Tensor)
            or reservation_of(value)
            or value.shape[:1] != weight.shape[:1]
        ):
            continue
        if value.is_sparse:
            indices, values = coo_parts(value)
            kept = ~torch.isin(indices[0], rows)
            state[name] = make_coo(indices[:, kept], values[kept], value.shape, coalesced=False)
        else:
            initial = optimizer.defaults.get("initial_accumulator_value", 0) if name == "sum" else 0
            value.index_fill_(0, rows, initial)
