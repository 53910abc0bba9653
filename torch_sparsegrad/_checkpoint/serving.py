"""From a checkpoint to a model that one process can serve."""

import copy
import os
from pathlib import Path
from typing import Any

import torch

from .._base.memory import empty_table
from .._base.reserved import replace_rows, zeros_on_demand
from .._ranks.peers import Peers
from .._ranks.wrappers import unwrapped
from .._tables.hash_index import HashIndex
from .._tables.hash_table import HashTable
from .._tables.quantized_table import format_for
from .._tables.table import tables
from ..nn._changes import ready_for_changes
from ..nn._compact import Compactor, ContentsOf, compacted_parts
from ..nn._rewriting import copy_with
from .inventory import Inventory
from .loading import opened


def _outline(model: torch.nn.Module) -> torch.nn.Module:
    """Returns a copy of the model whose tables are unsharded, and on the meta device."""
    memo: dict[int, Any] = {}
    for weight, parts in Inventory(model).parts.items():
        own = list(parts.values())
        rows = max(table._first_id() + table.num_embeddings for table in own)
        whole = torch.empty(rows, weight.shape[1], dtype=weight.dtype, device="meta")
        memo[id(weight)] = torch.nn.Parameter(whole, weight.requires_grad)
        for table in own:
            memo[id(table._shard)] = None
            if isinstance(table, HashTable):
                settings = table._row_index.settings._replace(rows=table.max_rows, shards=1)
                memo[id(table._row_index)] = HashIndex(settings, "meta")
    outline = copy.deepcopy(model, memo)
    for table in tables(outline).values():
        table._first_row = table._first_id()
    return outline


def _load_whole(weight: Any, own: list[Any], contents_of: ContentsOf) -> None:
    is_hashed = isinstance(own[0], HashTable)
    memory = (zeros_on_demand if is_hashed else empty_table)(weight.shape, weight.dtype, "cpu")
    replace_rows(weight, memory)
    for table in own:
        if is_hashed:
            table._row_index.to_empty(device="cpu")
            table._mark_weight()
        (store := table._store()).prepare_load(contents_of(table))()
        store.write(contents_of(table), "weight", store.weight)


@torch.inference_mode(False)
@torch.no_grad()
def load_for_serving(
    path: str | os.PathLike[str],
    model: torch.nn.Module,
    *,
    compact: bool = True,
    dtype: str | torch.dtype | None = None,
) -> Any:
    """Returns a copy of ``model`` on the CPU, with a checkpoint's weights and no sharded tables.

    This is not a collective. The result can be scripted and exported.

    Args:
        path: The folder that `save` wrote.
        model: Gives only the structure. It may be sharded or not, and may be on the meta device.
        compact: Whether to compact the tables as `nn.compact` does. They are then read a block at a
            time, so the whole tables need not fit in memory.
        dtype: The format of the compacted rows, as for `nn.compact`.
    """
    if (row_format := format_for(dtype)) and not compact:
        raise ValueError(
            f"dtype is {dtype!r}, but only compacted tables have one; drop compact=False"
        )
    inventory = Inventory(_outline(unwrapped(model)))
    name_of: dict[Any, str] = {table._parameter(): name for name, table in inventory.tables.items()}
    name_of |= {table: name for name, table in inventory.tables.items()}
    with opened(Path(path), Peers.alone()) as checkpoint:
        checkpoint.check_model(inventory)

        def contents_of(table: Any) -> Any:
            return checkpoint.contents(name_of.get(table) or name_of[table._parameter()])

        compactor = Compactor(contents_of, row_format, torch.device("cpu"))
        new = compacted_parts(inventory.model, compactor) if compact else {}
        replaced = {part for module in new for part in module.modules()}
        for module in set(inventory.model.modules()) - replaced:
            for weight in inventory.parts.keys() & set(module.parameters(recurse=False)):
                if weight.is_meta:  # the table is not compacted, or is tied to another layer
                    _load_whole(weight, list(inventory.parts[weight].values()), contents_of)
        served = copy_with(inventory.model, new | {each: each for each in inventory.parts})
    served.load_state_dict(checkpoint.model, strict=False, assign=True)
    return ready_for_changes(served.cpu().eval().requires_grad_(False))
