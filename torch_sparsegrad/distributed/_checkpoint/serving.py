"""From a checkpoint to a model that one process can serve."""

import os
from pathlib import Path
from typing import Any

import torch

from ..._base.memory import empty_table
from ..._table import Table
from ...nn._compact import Blocks, compacted, compacted_stacks
from ...nn._hash_embedding_bag import HashEmbeddingBag, serving_copy
from ...nn._rewriting import copy_with, require_replaceable
from .._data_parallel import unwrapped
from .._sharded.forms import unsharded_outline
from .contents import Checkpoint
from .folder import reading
from .inventory import Inventory
from .storage import Reader


def _whole(checkpoint: Checkpoint, parts: dict[str, Table]) -> torch.Tensor:
    """The Parameter that holds these tables, with the rows of all shards."""
    like = next(iter(parts.values()))._parameter()
    weight = empty_table(like.shape, like.dtype, "cpu")
    for name, table in parts.items():
        for rows, block in checkpoint.tables[name].read(checkpoint.reader):
            table._rows_in(weight)[rows.start : rows.stop : rows.step] = block
    return weight


def _servable_table(checkpoint: Checkpoint, name: str, table: Table, compact: bool) -> Table:
    if isinstance(table, HashEmbeddingBag):
        stored = checkpoint.keyed[name]
        items = stored.items(checkpoint.reader, checkpoint.tables[name], table.weight.dtype)
        return serving_copy(table, *items, compact)
    return compacted(table, checkpoint.tables[name].read(checkpoint.reader), torch.device("cpu"))


def _replacements(checkpoint: Checkpoint, inventory: Inventory, compact: bool) -> dict[Any, Any]:
    name_of = {table: name for name, table in inventory.tables.items()}

    def blocks_of(table: Table) -> Blocks:
        return checkpoint.tables[name_of[table]].read(checkpoint.reader)

    new = compacted_stacks(inventory.model, blocks_of, torch.device("cpu")) if compact else {}
    replaced = {matrix for stack in new for matrix in stack.weights}
    for path, module in inventory.model.named_modules():
        for role, parameter in module.named_parameters(recurse=False):
            name = inventory.names[parameter]
            if parameter not in inventory.parts or parameter in replaced:
                continue
            if isinstance(module, Table) and role == "weight" and (compact or module._is_keyed):
                require_replaceable(path, module)
                new[module] = _servable_table(checkpoint, name, module, compact)
            elif parameter not in new:  # of any other table, or a layer tied to one
                new[parameter] = torch.nn.Parameter(_whole(checkpoint, inventory.parts[parameter]))
    return new


@torch.no_grad()
def load_for_serving(
    path: str | os.PathLike[str], model: torch.nn.Module, *, compact: bool = True
) -> Any:
    """A copy of ``model`` on the CPU, with the checkpoint's weights and no sharded tables.

    It is no collective. ``model`` gives only the structure: it may be sharded or not, and on the
    meta device. With ``compact`` the tables are as `nn.compact` makes them, and are read a block
    at a time, so the whole ones need not fit in memory. The result scripts and exports.
    """
    inventory = Inventory(unsharded_outline(unwrapped(model)))
    with reading(Path(path)):
        checkpoint = Checkpoint(Reader(Path(path)))
        checkpoint.check_model(inventory)
        replacements = _replacements(checkpoint, inventory, compact)
    served = copy_with(inventory.model, replacements)
    served.load_state_dict(checkpoint.rest["model"], strict=False, assign=True)
    return served.cpu().eval().requires_grad_(False)
