"""From a checkpoint to a model that one process can serve."""

import os
from pathlib import Path
from typing import Any

import torch

from .._memory import empty_table
from ..nn import EmbeddingBag, EmbeddingBagCollection
from ..nn._compact import CompactCollection, CompactEmbeddingBag, copy_with_tables
from ._checkpoint import Checkpoint
from ._inventory import Inventory
from ._modules import ShardedEmbeddingBag
from ._storage import Reader


def _whole_table(checkpoint: Checkpoint, name: str, module: Any) -> torch.Tensor:
    stored = checkpoint.tables[name]
    weight = empty_table((stored.rows, stored.width), module.weight.dtype, "cpu")
    stored.read_into(weight, checkpoint.reader, 0, 1)
    return weight


def _servable_table(checkpoint: Checkpoint, name: str, module: Any, compact: bool) -> Any:
    if compact:
        blocks = checkpoint.tables[name].read(checkpoint.reader)
        rows = ((torch.arange(ids.start, ids.stop, ids.step), block) for ids, block in blocks)
        return CompactEmbeddingBag(module, rows, torch.device("cpu"))
    options = {key: getattr(module, key) for key in ("mode", "padding_idx", "include_last_offset")}
    return EmbeddingBag.from_pretrained(_whole_table(checkpoint, name, module), **options)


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
    replacements: dict[int, Any] = {}
    for module in inventory.model.modules():
        for parameter in module.parameters(recurse=False):
            name = inventory.names[parameter]
            if name not in inventory.tables:
                continue
            if isinstance(module, (EmbeddingBag, ShardedEmbeddingBag)):
                replacements[id(module)] = _servable_table(checkpoint, name, module, compact)
            else:  # one of torch's own tables, or a layer tied to one of ours
                whole = _whole_table(checkpoint, name, inventory.tables[name].module)
                replacements[id(parameter)] = torch.nn.Parameter(whole)
    collection = CompactCollection if compact else EmbeddingBagCollection
    served = copy_with_tables(inventory.model, replacements, collection)
    served.load_state_dict(checkpoint.rest["model"], strict=False, assign=True)
    return served.cpu().eval().requires_grad_(False)
