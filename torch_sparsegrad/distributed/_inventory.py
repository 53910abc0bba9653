"""Which parts of a model's state are tables."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._data_parallel import unwrapped
from ._modules import ShardedEmbeddingBag

_PLAIN_TABLES = (torch.nn.Embedding, torch.nn.EmbeddingBag)


class Table(NamedTuple):
    module: Any
    shard: int
    shards: int


class Inventory:
    """A model's state, sorted into its tables and the rest."""

    def __init__(self, model: torch.nn.Module) -> None:
        self.model = model = unwrapped(model)
        self.names: dict[Tensor, str] = {p: name for name, p in model.named_parameters()}
        self.tables: dict[str, Table] = {}
        shard_labels = set()
        for prefix, module in model.named_modules(remove_duplicate=False):
            if isinstance(module, ShardedEmbeddingBag):
                self.tables[self.names[module.weight]] = Table(
                    module, module._peers.rank, module._peers.size
                )
                shard_labels.add(f"{prefix}._extra_state".removeprefix("."))
            elif isinstance(module, _PLAIN_TABLES) and module.weight in self.names:
                self.tables[self.names[module.weight]] = Table(module, 0, 1)
        self.rest = {
            name: value.detach() if isinstance(value, Tensor) else value
            for name, value in model.state_dict(keep_vars=True).items()
            if name not in shard_labels
            and not (isinstance(value, Tensor) and self.names.get(value) in self.tables)
        }

    def names_in(self, group: dict[str, Any]) -> list[str]:
        for parameter in group["params"]:
            if parameter not in self.names:
                raise ValueError(
                    f"the optimizer has a parameter of shape {list(parameter.shape)} that is not "
                    "the model's"
                )
        return [self.names[parameter] for parameter in group["params"]]
