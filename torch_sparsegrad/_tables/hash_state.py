"""Saves and loads a hash table's state dict: the rows in use, in row order, with their keys."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from .._base.commit import commit
from .._base.torch_internals import pytree, without_subclass_functions
from .hash_index import Entries
from .table import rows_are_saved_apart

Table = Any  # a HashTable, whose module imports this one
NAMES = ("weight", *Entries._fields, "counters", "facts")
_FACTS = ("seed", "now", "refused", "min_count")
_AVERAGING = ("add", "radd", "iadd", "mul", "rmul", "lerp", "copy")


class RowsInUse(Tensor):
    """The class of a hash table's weight in a state dict. It refuses to be averaged with another.

    That weight is a copy of the rows in use, so a running average that was kept in it would be
    lost.
    """

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(function, "__name__", "").removeprefix("_foreach_")
        is_averaging = name.strip("_") in _AVERAGING
        with without_subclass_functions():
            shapes = [each.shape for each in pytree.tree_leaves(args) if type(each) is cls]
            writes = name == "__iadd__" or (name[-1:] == "_" and name[0] != "_")
            if is_averaging and shapes[1:] and (writes or len(set(shapes)) > 1):
                raise RuntimeError(
                    "hash tables cannot be averaged through their state dicts, which hold copies "
                    "of the rows of each one's own keys; use torch.optim.swa_utils.AveragedModel"
                )
            result = function(*args, **(kwargs or {}))
            return result.as_subclass(cls) if is_averaging and type(result) is Tensor else result

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: object) -> Tensor:
        return self.detach().clone()


def put(table: Table, entries: Entries, weights: Tensor) -> None:
    """Validates the entries, and replaces the table's keys and rows with them and `weights`."""
    for name, values in entries._asdict().items():
        if values.dtype not in (torch.int32, torch.int64) or values.shape != (len(entries.rows),):
            raise ValueError(
                f"{name} is {values.dtype} of shape {list(values.shape)}, but must be an int32 or "
                f"int64 vector of {len(entries.rows)}"
            )
    store = table._store()
    keys, rows, last_seen = entries = Entries(*(e.to(store.weight.device).long() for e in entries))
    if (rows[:1] < 0).any() or (rows.diff() <= 0).any() or (last_seen >> 31).any():
        raise ValueError("rows must ascend from 0 or more, and last_seen be in [0, 2**31)")
    if len(rows) and rows[-1] >= len(store.weight):
        raise ValueError(
            f"the keys need {int(rows[-1]) + 1} rows, but max_rows is {table.max_rows}; raise "
            "max_rows"
        )
    ordered = keys.sort().values
    if len(repeated := ordered[1:][ordered[1:] == ordered[:-1]]):
        raise ValueError(f"keys has {int(repeated[0])} twice, but the keys must be distinct")
    weights = weights.detach().to(store.weight)
    store.replace(entries)
    store.weight[rows] = weights


def save(table: Table, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
    if rows_are_saved_apart.get():
        return
    store = table._store()
    entries, facts = store.index.entries(), store.facts()
    rows = (table.weight if keep_vars else store.weight)[entries.rows].as_subclass(RowsInUse)
    numbers = torch.tensor([facts[name] for name in _FACTS], device="cpu")
    values = rows, *entries, store.index.counters, numbers
    destination.update({prefix + name: value for name, value in zip(NAMES, values, strict=True)})


def _take(table: Table, saved: dict[str, Any], assign: bool) -> None:
    weights, counters = saved["weight"], saved["counters"]
    shape = [len(saved["rows"]), table.embedding_dim]
    if list(weights.shape) != shape:
        raise ValueError(f"weight has shape {list(weights.shape)}, but must have {shape}")
    facts = dict(zip(_FACTS, saved["facts"].tolist(), strict=True))
    if not (0 <= facts["now"] < 2**31 and facts["refused"] >= 0):
        raise ValueError(
            f"facts is {saved['facts'].tolist()}, but its counts must be at least 0, and that of "
            "the lookups below 2**31"
        )
    if assign:  # a hash table, unlike other modules, keeps its values through to_empty
        table.to(weights.dtype).to_empty(device=weights.device)
    put(table, Entries(*(saved[name] for name in Entries._fields)), weights)
    index = table._row_index
    lines = index.settings.lines if counters.shape == index.counters.shape else -1
    if table._store().take_counts(facts | {"lines": lines}):
        index.counters.copy_(counters)


def load(table: Table, state: dict[str, Any], prefix: str, options: Any, *rest: Any) -> None:
    _, missing, _, errors = rest
    saved = {name: state[prefix + name] for name in NAMES if prefix + name in state}
    others = {key: value for key, value in state.items() if key.removeprefix(prefix) not in saved}
    lacking: list[str] = []
    Module._load_from_state_dict(table, others, prefix, options, True, lacking, *rest[2:])
    missing += [key for key in lacking if key != f"{prefix}weight"]
    missing += [prefix + name for name in NAMES if name not in saved]
    if len(saved) == len(NAMES):
        try:
            commit(_take, table, saved, options.get("assign_to_params_buffers", False))
        except ValueError as error:
            errors.append(f"the hash table {prefix[:-1] or 'itself'} does not fit: {error}")
    elif saved:
        errors.append(f"{prefix}{next(iter(saved))} is of no use without all of {NAMES}")
