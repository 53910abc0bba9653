"""An optimizer's state in a checkpoint.

*Slots* have a row for each row of a table, and are sharded with it. All other state is *small*, and
is saved from rank 0.
"""

import itertools
import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._base.shards import local_shards
from .._base.torch_internals import pytree
from ..optim._base import Group, RowOptimizer, State, guard_state_dict
from .inventory import Inventory
from .reading import Checkpoint

Slots = dict[str, dict[str, Any]]  # by the table's or parameter's name, then by the state's key


class Fill(NamedTuple):
    """One of a table's arrays, and the memory that it is loaded into."""

    table: str
    array: str
    values: Tensor


def _has_rows(value: object, parameter: Tensor, optimizer: Optimizer) -> bool:
    """Returns whether this state has a row for each of the parameter's, and so is a slot."""
    if type(value) is not Tensor or value.layout != torch.strided:
        return False
    return value.shape == parameter.shape or (
        isinstance(optimizer, RowOptimizer) and value.shape == parameter.shape[:1]
    )


def _shards(inventory: Inventory, optimizer: Optimizer) -> list[str]:
    """Returns the names of the sharded tables that the optimizer trains."""
    trained = (parameter for group in optimizer.param_groups for parameter in group["params"])
    tables = {n: t for each in trained for n, t in inventory.parts.get(each, {}).items()}
    return [n for n, t in tables.items() if t._peers().size > 1 and t._parameter().requires_grad]


def _require_shardable(inventory: Inventory, optimizer: Optimizer, small: Slots) -> None:
    """Raises if an optimizer of a sharded table has small state of an unexpected shape.

    Such state could mix the rows of a shard, and so differ between the ranks.
    """
    shards = _shards(inventory, optimizer)
    parameters = {name: each for each in inventory.names for name in inventory.names_of(each)}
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
    """Raises if the optimizer keeps state outside `state`, as ZeroRedundancyOptimizer does."""
    if type(optimizer).__module__.startswith("torch_sparsegrad."):
        return  # state_dict() would import the compiler
    whole = optimizer.state_dict()
    by_parameter = all(isinstance(key, Tensor) for key in optimizer.state)
    if (
        not by_parameter
        or whole.keys() != {"state", "param_groups"}
        or len(whole["state"]) != len(optimizer.state)
    ):
        raise TypeError(
            f"{type(optimizer).__name__} keeps state outside optimizer.state[parameter]; leave it "
            "out, and pass its state_dict() as extra"
        )


def describe(inventory: Inventory, optimizer: Optimizer) -> tuple[dict[str, Any], Slots]:
    """Returns the optimizer's settings and small state for the manifest, and then its slots."""
    groups = [group | {"params": inventory.names_in(group)} for group in optimizer.param_groups]
    _require_plain_state(optimizer)
    if isinstance(optimizer, RowOptimizer):
        optimizer._follow_parameters()
    slots: Slots = {}
    small: Slots = {}
    for parameter, state in optimizer.state.items():
        for name, (key, value) in itertools.product(inventory.names_of(parameter), state.items()):
            if name in inventory.tables and _has_rows(value, parameter, optimizer):
                slots.setdefault(name, {})[key] = inventory.tables[name]._rows_in(value)
            else:
                small.setdefault(name, {})[key] = value
    _require_shardable(inventory, optimizer, small)
    types = {name: {key: rows.dtype for key, rows in own.items()} for name, own in slots.items()}
    kind = type(optimizer).__name__
    return {"type": kind, "groups": groups, "state": small, "slots": types}, slots


def pair_with_saved(
    checkpoint: Checkpoint, inventory: Inventory, optimizers: list[Optimizer], strict: bool
) -> list[tuple[int, dict[str, Any]]]:
    """Returns, for each optimizer, the position and the description of its saved counterpart.

    The counterpart is the saved optimizer of the same type that shares the most parameters with it.
    """
    unpaired = dict(enumerate(checkpoint.optimizers(inventory) if optimizers else ()))
    saved_kinds = [saved["type"] for saved in unpaired.values()]
    kinds = [type(optimizer).__name__ for optimizer in optimizers]
    checkpoint.require_same("the list of optimizers", sorted(saved_kinds), sorted(kinds))
    trained = {i: {n for g in s["groups"] for n in g["params"]} for i, s in unpaired.items()}
    paired = []
    for optimizer, kind in zip(optimizers, kinds, strict=True):
        own = {name for group in optimizer.param_groups for name in inventory.names_in(group)}
        alike = [i for i, saved in unpaired.items() if saved["type"] == kind]
        best = max(alike, key=lambda i, own=own: len(own & trained[i]))  # type: ignore[misc]
        if strict:
            checkpoint.require_same(f"what {kind} trains", sorted(trained[best]), sorted(own))
        paired.append((best, unpaired.pop(best)))
    return paired


def placed(value: object, key: str, group: Group, parameter: Tensor) -> Any:
    """Returns a piece of state on the device where torch's `load_state_dict` would put it."""
    if key == "step" and not (group.get("fused") or group.get("capturable")):
        return value
    return pytree.tree_map_only(Tensor, lambda tensor: tensor.to(parameter.device), value)


class Restoration:
    """Loads one optimizer's state. The constructor checks and allocates, so `apply` cannot fail.

    Slots are loaded in place, as `load_state_dict` would need a second copy of them.
    """

    def __init__(
        self,
        inventory: Inventory,
        loaded: set[str],
        optimizer: Optimizer,
        position: int,
        saved: dict[str, Any],
    ) -> None:
        """`loaded` names the tables and tensors that the load fills. Others keep their state."""
        _require_shardable(inventory, optimizer, saved["state"])
        if isinstance(optimizer, RowOptimizer):
            optimizer._follow_parameters()
        else:
            guard_state_dict(optimizer)
        self.optimizer, self._inventory, self._saved = optimizer, inventory, saved
        self._prefix = f"optimizer{position}/"
        self._groups: list[Group] = []
        self._states: dict[Tensor, State] = {}
        self.fills: list[Fill] = []
        self.differences: list[str] = []
        group_of = {name: group for group in saved["groups"] for name in group["params"]}
        settings = {id(group): repr(group | {"params": None}) for group in saved["groups"]}
        for i, own_group in enumerate(optimizer.param_groups):
            names = inventory.names_in(own_group)
            found = {name: group_of[name] for name in names if name in group_of}
            self._note_mix("settings", {name: settings[id(each)] for name, each in found.items()})
            first: Group = next(iter(found.values() if names else saved["groups"][i : i + 1]), {})
            merge = optimizer._merged_group if isinstance(optimizer, RowOptimizer) else operator.or_
            self._groups.append(group := merge(own_group, first) | {"params": own_group["params"]})
            for parameter in group["params"]:
                shared = [name for name in inventory.names_of(parameter) if name in loaded]
                if known := sorted(found.keys() & shared):
                    self._states[parameter] = self._state_for(parameter, known, group)
                elif shared:
                    self.differences.append(f"{saved['type']} has no saved state for {shared[0]}")
            if isinstance(optimizer, RowOptimizer):
                optimizer._check_group(group)

    def _note_mix(self, what: str, by_name: dict[str, object]) -> None:
        """Records a difference if names that must now share one value were saved with several."""
        if len(names := list({value: name for name, value in by_name.items()}.values())) > 1:
            self.differences.append(
                f"{names[0]} and {names[1]} had different {what} in {self._saved['type']}, but "
                "share theirs here; group them as they were saved"
            )

    def _state_for(self, parameter: Tensor, names: list[str], group: Group) -> State:
        """Returns a parameter's new state, and adds its slots to `fills`, to be read later."""
        small = {name: self._saved["state"].get(name, {}) for name in names}
        self._note_mix("counts of steps", {n: float(s.get("step", 0)) for n, s in small.items()})
        state = {key: placed(v, key, group, parameter) for key, v in small[names[0]].items()}
        for name in names:
            for key, dtype in self._saved["slots"].get(name, {}).items():
                if key not in state:
                    old = self.optimizer.state.get(parameter, {}).get(key)
                    fits = _has_rows(old, parameter, self.optimizer)
                    state[key] = old if fits else torch.zeros_like(parameter, dtype=dtype)
                rows = self._inventory.tables[name]._rows_in(state[key])
                self.fills.append(Fill(name, self._prefix + key, rows))
        # The state may be from torch's optimizer of the same name.
        if isinstance(self.optimizer, RowOptimizer):
            return self.optimizer._match_state(parameter, state, names[0])
        return state

    def apply(self) -> None:
        """Gives the optimizer its settings and state. The caller reads `fills` into the slots."""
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
        optimizer.__setstate__({})  # torch's load_state_dict ends with this call too
