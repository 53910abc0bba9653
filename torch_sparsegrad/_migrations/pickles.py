"""Pickles of format 1: the names that they import, and the attributes that their objects had."""

import sys
import types
from typing import Any

import torch
from torch import Tensor

from .._base import reserved
from .._functional import csr, segment
from .._ranks.peers import Peers
from .._tables import compact_table
from .._tables.hash_index import Entries, Facts, HashIndex, Settings
from .._tables.hash_table import HashTable
from .._tables.table import Table
from ..distributed._table_shard import Shard
from ..nn import Embedding, EmbeddingBag, EmbeddingBagCollection, HashEmbeddingBag
from ..nn._compact import CompactStack
from ..nn._named_tables import NamedTables
from ..nn._stack_input import Stack
from ..nn._stacked_table import Stacked
from ..optim import FTRL


class _KeyIndex(torch.nn.Module):
    """Holds the attributes of a hash table's old index until its table converts them."""


def _removed_hook(*arguments: object) -> None:
    """Stands in for a hook whose work the table now does itself."""


def _rebuild(rows: Tensor, total: int, trains: bool | None) -> Tensor:
    return reserved.restore({0: rows}, total, trains)


def _new_sharded(mixin: object, plain: Any) -> object:
    return plain.__new__(plain)


_OLD_NAMES: dict[str, dict[str, Any]] = {
    "_base.reserved": {"rebuild": _rebuild},
    "_ops.csr": {name: each for name, each in vars(csr).items() if name.startswith("sparse_")},
    "_ops.segment": {n: each for n, each in vars(segment).items() if n.startswith("sparse_")},
    "_table": {"Table": Table},
    "nn._embedding": {"Embedding": Embedding},
    "nn._embedding_bag": {"EmbeddingBag": EmbeddingBag},
    "nn._hash_embedding_bag": {"HashEmbeddingBag": HashEmbeddingBag},
    "nn._key_index": {"KeyIndex": _KeyIndex},
    "nn._compact": {
        "CompactCollection": EmbeddingBagCollection,
        "CompactEmbedding": compact_table.CompactEmbedding,
        "_take_saved_sizes": _removed_hook,
    },
    "distributed._modules": {"_refuse_other_shards": _removed_hook},
    "distributed._peers": {"Peers": Peers},
    "distributed._sharded": {},
    "distributed._sharded.forms": {"new_sharded": _new_sharded},
    "distributed._sharded.collection": {"ShardedCollection": None},
    "distributed._sharded.hashed": {"ShardedHashTable": None},
    "distributed._sharded.stack": {"ShardedStack": None, "ShardedStackedTable": None},
    "distributed._sharded.table": {"ShardedTable": None, "refuse_other_shards": _removed_hook},
}
for _path, _names in _OLD_NAMES.items():
    _full = f"torch_sparsegrad.{_path}"
    vars(sys.modules.setdefault(_full, types.ModuleType(_full))).update(_names)
torch.serialization.add_safe_globals([(_rebuild, "torch_sparsegrad._base.reserved.rebuild")])


def ftrl_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Returns FTRL's old settings in their current form.

    `multiply_linear_by_lr=False` was the default, so it becomes None, which means "not chosen".
    """
    choice = settings["multiply_linear_by_lr"] or None
    return {"l21": 0.0} | settings | {"multiply_linear_by_lr": choice}


def _upgrade_index(state: dict[str, Any]) -> None:
    old, weight = state["_modules"]["_row_index"], state["_parameters"]["weight"]
    counters, shards = state.pop("_counters"), state["_peers"].size if "_peers" in state else 1
    named = {name: state.pop(name) for name in ("min_count", "seed", "init_std")}
    named |= {"when_full": "raise", "lines": state.pop("_lines", len(counters)), "shards": shards}
    index = HashIndex(Settings(len(weight), old.padding_key, **named), "meta")
    keys, places = (old.slots[old.slots[:, 1] != 0] if old.end else old.slots[:0]).unbind(1)
    entries = Entries(keys, (places & 0xFFFFFFFF) - 1, places >> 32)
    facts = Facts(now=old.now, refused=state.pop("num_refused"))
    index.fill(weight.device, entries.select(entries.rows.argsort()), facts, counters)
    state["_modules"]["_row_index"] = index


def _upgrade_table(table: Table, state: dict[str, Any]) -> None:
    if "_row_index" not in state["_modules"]:
        state["_row_index"] = None
    if isinstance(table, HashTable):
        _upgrade_index(state)
    if isinstance(table, Stacked):
        state["_first_row"] = state.pop("_first_key", state["_slice"].first_row)
    if (peers := state.pop("_peers", None)) is not None:
        state["_shard"] = Shard.__new__(Shard)
        state["_shard"].peers = peers
    if isinstance(table, (EmbeddingBag, Embedding)):
        state |= {"max_norm": None, "norm_type": 2.0, "scale_grad_by_freq": False}


def _upgrade_stack(stack: Stack, state: dict[str, Any]) -> None:
    if isinstance(stack, CompactStack):
        state["_modules"]["tables"] = NamedTables({})
    tables = dict(state["_modules"]["tables"].items())
    for table in tables.values():
        places = {t._slice[1:3] for t in tables.values() if t._slice.matrix == table._slice.matrix}
        table._is_alone = len(places) == 1
    state["_shard"] = next((table._shard for table in tables.values() if table._shard), None)
    state["_is_read"] = [name in state["_table_of"].values() for name in tables]
    for name in ("_layouts_by_keys", "_leads", "_aligned"):
        state.pop(name, None)
    vars(stack).update(state)
    stack._derive_attributes()
    state |= vars(stack)


def upgrade(target: object, state: dict[str, Any]) -> None:
    """Converts an old pickle's `state` in place, before it is set on `target`."""
    if isinstance(target, FTRL):
        for settings in (state["defaults"], *state["param_groups"]):
            settings |= ftrl_settings(settings)
    elif isinstance(target, Table):
        _upgrade_table(target, state)
    elif isinstance(target, Stack):
        _upgrade_stack(target, state)
