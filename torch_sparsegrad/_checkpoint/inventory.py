"""Sorts a model's state into its tables and the rest."""

import contextvars
from typing import Any

import torch
from torch import Tensor

from .._base.shards import local_shards
from .._ranks.wrappers import unwrapped
from .._tables.table import Table, rows_are_saved_apart, tables
from ..nn._stack_input import Stack


def _state_without_rows(model: torch.nn.Module) -> dict[str, Any]:
    rows_are_saved_apart.set(True)
    with local_shards():
        return model.state_dict(keep_vars=True)


class Inventory:
    """A model's state, sorted into its tables and the rest."""

    def __init__(self, model: torch.nn.Module) -> None:
        self.model = model = unwrapped(model)
        self.names: dict[Tensor, str] = {p: name for name, p in model.named_parameters()}
        self.tables: dict[str, Table] = {}  # by the name of the weight
        self.parts: dict[Tensor, dict[str, Table]] = {}  # the tables again, by their Parameter
        apart: set[str] = set()  # the state dict's keys for the tables' weights
        for path, table in tables(model).items():
            parameter, key = table._parameter(), f"{path}.weight".removeprefix(".")
            if parameter in self.names:  # false for a weight that a parametrization computes
                table._require_declared_shape()
                name = self.names[parameter] if table.weight is parameter else key
                self.tables[name] = self.parts.setdefault(parameter, {})[name] = table
                apart.add(key)
            elif table._store().size is None or table._peers().size > 1:
                kind = "sharded" if table._store().size is not None else "hash"
                raise TypeError(
                    f"the weight of the {kind} table {path} is computed; make it a Parameter"
                )
        self.stores = {name: table._store() for name, table in self.tables.items()}
        modules = model.named_modules()
        self.stacks = {path: each._names for path, each in modules if isinstance(each, Stack)}
        # Run in a copy of the context, or Ctrl-C could leave `rows_are_saved_apart` set, and every
        # later state dict without its rows.
        state = contextvars.copy_context().run(_state_without_rows, model)
        self.rest = {
            name: value.detach() if isinstance(value, Tensor) else value
            for name, value in state.items()
            if name not in apart and not (isinstance(value, Tensor) and value in self.parts)
        }

    def require_memory(self) -> None:
        for name, tensor in self.model.named_parameters():
            if tensor.is_meta:
                raise ValueError(f"{name} is on the meta device; call model.to_empty first")

    def names_of(self, parameter: Tensor) -> list[str]:
        """Returns the names under which a parameter is saved.

        A stack's Parameter goes by its tables' names, as its own name is only a position.
        """
        if parameter not in self.names:
            raise ValueError(
                f"the optimizer has a parameter of shape {list(parameter.shape)} that is not the "
                "model's; pass a model that has all of the optimizer's parameters"
            )
        return list(self.parts.get(parameter) or [self.names[parameter]])

    def names_in(self, group: dict[str, Any]) -> list[str]:
        return [name for parameter in group["params"] for name in self.names_of(parameter)]
