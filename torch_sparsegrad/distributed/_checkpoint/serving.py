"""From a checkpoint to a model that one process can serve."""

import os
from pathlib import Path
from typing import Any

import torch

from ..._base.memory import empty_table
from ..._table import Table
from ...nn import EmbeddingBag, EmbeddingBagCollection
from ...nn._compact import CompactCollection, compacted, copy_with
from .inventory import Inventory
from .storage import Reader
from .training import Checkpoint


def _whole_table(checkpoint: Checkpoint, name: str, dtype: torch.dtype) -> torch.Tensor:
    stored = checkpoint.tables[name]
    weight = empty_table((stored.rows, stored.width), dtype, "cpu")
    for rows, block in stored.read(checkpoint.reader):
        weight[rows.start : rows.stop : rows.step] = block
    return weight


def _servable_table(checkpoint: Checkpoint, name: str, table: Table, compact: bool) -> Table:
    if compact:
        return compacted(
            table, checkpoint.tables[name].read(checkpoint.reader), torch.device("cpu")
        )
    return EmbeddingBag.from_pretrained(
        _whole_table(checkpoint, name, table.weight.dtype),
        mode=table.mode,
        padding_idx=table.padding_idx,
        include_last_offset=table.include_last_offset,
    )


@torch.no_grad()
def load_for_serving(
    path: str | os.PathLike[str], model: torch.nn.Module, *, compact: bool = True
) -> Any:
    """A copy of ``model`` on the CPU, with the checkpoint's weights and no sharded tables.

    It is no collective. ``model`` gives only the structure: it may be sharded or not, and on the
    meta device. With ``compact`` the tables are as `nn.compact` makes them, and are read a block
    at a time, so the whole ones need not fit in memory. The result scripts and exports.
    """
    checkpoint, inventory = Checkpoint(Path(path), Reader(Path(path))), Inventory(model)
    checkpoint.check_model(inventory)
    replacements: dict[int, object] = {}
    for module in inventory.model.modules():
        for parameter in module.parameters(recurse=False):
            name = inventory.names[parameter]
            if name not in inventory.tables:
                continue
            if isinstance(module, Table) and (compact or module._peers is not None):
                replacements[id(module)] = _servable_table(checkpoint, name, module, compact)
            elif id(parameter) not in replacements:  # of any other table, or a layer tied to one
                whole = _whole_table(checkpoint, name, parameter.dtype)
                replacements[id(parameter)] = torch.nn.Parameter(whole)
    collection = CompactCollection if compact else EmbeddingBagCollection
    served = copy_with(inventory.model, replacements, collection)
    served.load_state_dict(checkpoint.rest["model"], strict=False, assign=True)
    return served.cpu().eval().requires_grad_(False)
