"""A hash table's state dict: the rows in use with their keys, in the order of the rows."""

from typing import Any

import torch
from torch import Tensor

from .._base.commit import commit
from .._base.reserved import Reservation, zeros_on_demand
from .._table import rows_are_saved_apart
from ._key_index import Entries, KeyIndex

Table = Any  # a HashEmbeddingBag, whose methods these are
NAMES = ("weight", *Entries._fields, "counters", "facts")


def checked(table: Table, entries: Entries) -> Entries:
    for name, values in entries._asdict().items():
        if values.dtype not in (torch.int32, torch.int64) or values.shape != (len(entries.rows),):
            raise ValueError(
                f"{name} is {values.dtype} of shape {list(values.shape)}, but must be an int32 or "
                f"int64 vector of {len(entries.rows)}"
            )
    keys, rows, last_seen = entries = Entries(*(e.to(table.weight.device).long() for e in entries))
    if len(rows) and not (
        rows[0] >= 0 and (rows.diff() > 0).all() and (last_seen >> 31 == 0).all()
    ):
        raise ValueError("rows must ascend from 0 or more, and last_seen be in [0, 2**31)")
    if len(rows) and rows[-1] >= len(table.weight):
        raise ValueError(
            f"the keys need {int(rows[-1]) + 1} rows, but max_rows is {table.max_rows}"
        )
    ordered = keys.sort().values
    if len(repeated := ordered[1:][ordered[1:] == ordered[:-1]]):
        raise ValueError(f"keys has {int(repeated[0])} twice")
    return entries


def index_of(table: Table, entries: Entries) -> KeyIndex:
    index = KeyIndex(table.padding_key, table.weight.device)
    index.replace(entries)
    return index


def take_index(table: Table, index: KeyIndex) -> None:
    """It allocates nothing."""
    reservation = table._reservation()
    table._row_index.take_over(index)
    reservation.renumberings += 1
    reservation.extend(index.end)


def put(table: Table, entries: Entries, weights: Tensor) -> None:
    weights = weights.detach().to(table.weight)
    take_index(table, index_of(table, entries))
    table.weight.detach()[entries.rows] = weights


def save(table: Table, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
    """`facts` has the seed, the count of training lookups, `num_refused` and `min_count`."""
    torch.nn.Module._save_to_state_dict(table, destination, prefix, keep_vars)
    if rows_are_saved_apart.get():
        return
    index, entries = table._row_index, table._row_index.entries()
    weight = table.weight if keep_vars else table.weight.detach()
    facts = [table.seed, index.now, table.num_refused, table.min_count]
    values = weight[entries.rows], *entries, table._counters, torch.tensor(facts, device="cpu")
    destination.update({prefix + name: value for name, value in zip(NAMES, values, strict=True)})


def _take(table: Table, saved: dict[str, Any], assign: bool) -> None:
    weights, counters = saved["weight"], saved["counters"]
    shape = [len(saved["rows"]), table.embedding_dim]
    if list(weights.shape) != shape:
        raise ValueError(f"weight has shape {list(weights.shape)}, but must have {shape}")
    seed, now, refused, min_count = saved["facts"].tolist()
    if assign and table.weight.is_meta:
        table.to(weights.dtype).to_empty(device=weights.device)
        whole = zeros_on_demand(table.weight.shape, weights.dtype, weights.device)
        table.weight = torch.nn.Parameter(whole, table.weight.requires_grad)
        Reservation(table.weight)
    elif assign:
        table.to(weights.device, weights.dtype)
    put(table, checked(table, Entries(*(saved[name] for name in Entries._fields))), weights)
    table.seed, table._row_index.now, table.num_refused = seed, now, refused
    if counters.shape == table._counters.shape and min_count == table.min_count:
        table._counters.copy_(counters)
    else:  # counts that were kept for another setting mean nothing here
        table._clear_counts()


def load(table: Table, state: dict[str, Any], prefix: str, options: Any, *rest: Any) -> None:
    _, missing, _, errors = rest
    saved = {name: state[prefix + name] for name in NAMES if prefix + name in state}
    others = {key: value for key, value in state.items() if key.removeprefix(prefix) not in saved}
    torch.nn.Module._load_from_state_dict(table, others, prefix, options, *rest)
    missing[:] = [key for key in missing if key != f"{prefix}weight"]
    missing += [prefix + name for name in NAMES if name not in saved]
    if len(saved) == len(NAMES):
        try:
            commit(_take, table, saved, options.get("assign_to_params_buffers", False))
        except ValueError as error:
            errors.append(f"the hash table {prefix[:-1] or 'itself'} does not fit: {error}")
    elif saved:
        errors.append(f"{prefix}{next(iter(saved))} is of no use without all of {NAMES}")
