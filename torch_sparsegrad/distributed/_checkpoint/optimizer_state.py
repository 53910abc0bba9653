"""An optimizer's state in a checkpoint: what moves with a table's rows, and the small rest."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..._base.shards import local_shards
from ..._base.torch_internals import pytree
from ..._table import Table
from ...optim._base import Group, RowOptimizer, State, guard_state_dict
from .inventory import Inventory
from .row_blocks import Fill, Placement, Stored

Slots = dict[str, dict[str, Any]]  # by the table's name, and then the state's


def _has_rows(value: object, parameter: Tensor, optimizer: Optimizer) -> bool:
    """Whether this piece of state belongs to the parameter's rows, and so moves with them."""
    if type(value) is not Tensor or value.layout != torch.strided:
        return False
    return value.shape == parameter.shape or (
        isinstance(optimizer, RowOptimizer) and value.shape == parameter.shape[:1]
    )


def _shards(inventory: Inventory, optimizer: Optimizer) -> list[str]:
    """The names of the tables that it trains, of which this rank has a part."""
    trained = (parameter for group in optimizer.param_groups for parameter in group["params"])
    tables = {n: t for each in trained for n, t in inventory.parts.get(each, {}).items()}
    return [n for n, t in tables.items() if t._own_rows().step > 1 and t.weight.requires_grad]


def _require_shardable(inventory: Inventory, optimizer: Optimizer, small: Slots) -> None:
    """Any other state would mix a shard's rows, and so differ between the ranks."""
    shards = _shards(inventory, optimizer)
    parameters = {name: parameter for parameter, name in inventory.names.items()}
    for name in sorted(small.keys() & parameters.keys()) if shards else ():
        shape = parameters[name].shape
        allowed = [()] if parameters[name] in inventory.parts else [(), shape, shape[:1]]
        for key, value in small[name].items():
            tensors = [leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, Tensor)]
            if any(tensor.shape not in allowed for tensor in tensors):
                raise ValueError(
                    f"{type(optimizer).__name__}'s {key!r} of {name} cannot be stored by the rows "
                    f"of the sharded table {shards[0]}; train that with one of tsg.optim's"
                )


@local_shards()
def _require_plain_state(optimizer: Optimizer) -> None:
    """Some wrappers, such as ZeroRedundancyOptimizer, keep their state where we do not look."""
    if type(optimizer).__module__.startswith("torch_sparsegrad."):
        return  # state_dict() would import the compiler
    whole, by_parameter = (
        optimizer.state_dict(),
        all(isinstance(p, Tensor) for p in optimizer.state),
    )
    if (
        not by_parameter
        or whole.keys() != {"state", "param_groups"}
        or len(whole["state"]) != len(optimizer.state)
    ):
        raise TypeError(
            f"{type(optimizer).__name__} keeps state outside optimizer.state[parameter]; leave it "
            "out, and pass its state_dict() as extra"
        )


def describe(
    inventory: Inventory, optimizer: Optimizer, store: Callable[[str, Tensor, Table], Stored]
) -> tuple[dict[str, Any], Slots]:
    """The small rest, and what `store` returned for each piece that has a table's rows."""
    groups = [group | {"params": inventory.names_in(group)} for group in optimizer.param_groups]
    _require_plain_state(optimizer)
    if isinstance(optimizer, RowOptimizer):
        optimizer._follow_parameters()
    slots: Slots = {}
    small: Slots = {}
    for parameter, state in optimizer.state.items():
        name = inventory.names[parameter]
        for key, value in state.items():
            if parameter in inventory.parts and _has_rows(value, parameter, optimizer):
                for part, table in inventory.parts[parameter].items():
                    rows = table._rows_in(value)
                    slots.setdefault(part, {})[key] = store(f"{part}/{key}", rows, table)
            else:
                small.setdefault(name, {})[key] = value
    _require_shardable(inventory, optimizer, small)
    return {"type": type(optimizer).__name__, "groups": groups, "state": small}, slots


def placed(value: object, key: str, group: Group, parameter: Tensor) -> Any:
    """On the device where torch's `load_state_dict` would put it."""
    if key == "step" and not (group.get("fused") or group.get("capturable")):
        return value
    return pytree.tree_map_only(Tensor, lambda tensor: tensor.to(parameter.device), value)


class Restoration:
    """All that can be checked or allocated for a load is done here, and `apply` cannot fail.

    It works in place, as `load_state_dict` would need a second copy of the tables' state.
    """

    def __init__(
        self,
        inventory: Inventory,
        places: dict[str, Placement],
        skipped: set[str],
        optimizer: Optimizer,
        saved: dict[str, Any],
        slots: Slots,
    ) -> None:
        """`places` has the tables that both sides have. What the saved one did not train stays."""
        _require_shardable(inventory, optimizer, saved["state"])
        if isinstance(optimizer, RowOptimizer):
            optimizer._follow_parameters()
        else:
            guard_state_dict(optimizer)
        self.optimizer, self._places = optimizer, places
        self._groups: list[Group] = []
        self._states: dict[Tensor, State] = {}
        self.fills: list[Fill] = []
        self.differences: list[str] = []
        group_of = {name: group for group in saved["groups"] for name in group["params"]}
        for i, own_group in enumerate(optimizer.param_groups):
            names = inventory.names_in(own_group)
            in_its_place = saved["groups"][i : i + 1] if not names else []
            found = [group_of[name] for name in names if name in group_of] + in_its_place
            merge = optimizer._merged_group if isinstance(optimizer, RowOptimizer) else operator.or_
            group = merge(own_group, found[0] if found else {}) | {"params": own_group["params"]}
            self._groups.append(group)
            for parameter, name in zip(group["params"], names, strict=True):
                parts = inventory.parts.get(parameter, {})
                shared = {part: table for part, table in parts.items() if part in places}
                if name in skipped or (parts and not shared):
                    continue
                if name not in group_of and not shared.keys() & slots.keys():
                    self.differences.append(f"{saved['type']} has no saved state for {name}")
                    continue
                small = saved["state"].get(name, {})
                state = {key: placed(value, key, group, parameter) for key, value in small.items()}
                state |= self._rows_for(parameter, shared, slots)
                if isinstance(optimizer, RowOptimizer):  # torch's classes share names with ours
                    state = optimizer._match_state(parameter, state, name)
                self._states[parameter] = state
            if isinstance(optimizer, RowOptimizer):
                optimizer._check_group(group)

    def _rows_for(self, parameter: Tensor, parts: dict[str, Table], slots: Slots) -> State:
        """The state that `fills` will fill."""
        state: State = {}
        for name, table in parts.items():
            for key, fields in slots.get(name, {}).items():
                stored = Stored(*fields)
                if key not in state:
                    state[key] = self._memory_for(stored, parameter, key)
                self.fills.append(Fill(stored, self._places[name], table._rows_in(state[key])))
        return state

    def _memory_for(self, stored: Stored, parameter: Tensor, key: str) -> Tensor:
        old = self.optimizer.state.get(parameter, {}).get(key)
        if isinstance(old, Tensor) and _has_rows(old, parameter, self.optimizer):
            return old
        return torch.zeros_like(  # for the rows that the checkpoint lacks
            parameter, dtype=getattr(torch, stored.dtype.removeprefix("torch."))
        )

    def apply(self) -> None:
        """Everything but `fills`."""
        optimizer = self.optimizer
        for own_group, group in zip(optimizer.param_groups, self._groups, strict=True):
            own_group.update(group)
        for parameter, state in self._states.items():
            if isinstance(optimizer, RowOptimizer):
                optimizer._put_state(parameter, state)
            elif state:
                optimizer.state[parameter] = state
            else:
                optimizer.state.pop(parameter, None)
        optimizer.__setstate__({})  # as load_state_dict ends
