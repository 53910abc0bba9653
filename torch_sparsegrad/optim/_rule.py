"""The Python view of an update rule in csrc/rules: its settings and its state."""

import json
from typing import NamedTuple

import torch
from torch import Tensor

from .._base.library import services
from .._base.memory import empty_table, sum_dtype
from .._base.reserved import Reservation, in_use, reservation_of, zeros_on_demand


class Slot(NamedTuple):
    """One named tensor of a parameter's optimizer state, such as Adagrad's "sum"."""

    name: str
    per_row: bool  # whether it has one value for each row, and not one for each element
    initial: str  # the name of the setting that gives its initial value, or empty for 0

    def shape_for(self, parameter: Tensor) -> torch.Size:
        return parameter.shape[:1] if self.per_row else parameter.shape


class Rule:
    def __init__(self, name: str) -> None:
        described = json.loads(services.describe_rule(name))
        self.name = name
        # The settings in the op's order, each with the value that stands in for None. NaN marks a
        # required setting.
        self.settings = {key: float(unset) for key, unset in described["settings"].items()}
        self.slots = [Slot(*fields) for fields in described["slots"]]

    def check(self, values: list[float], dtype: torch.dtype) -> None:
        """Raises an error that names the setting, if any of `values` is invalid."""
        for name, value in zip(self.settings, values, strict=True):
            if not hasattr(value, "__float__"):
                raise TypeError(f"{name} is {value!r}, but must be a number")
        services.check_settings(self.name, values, dtype)

    def new_state(self, parameter: Tensor, values: list[float]) -> dict[str, Tensor]:
        """Returns a parameter's state tensors by name, filled with their initial values."""
        state, initial, reservation = {}, self.initial_values(values), reservation_of(parameter)
        allocate = zeros_on_demand if reservation else empty_table
        for per_row in (False, True):
            if slots := [slot for slot in self.slots if slot.per_row == per_row]:
                # A row's slots lie side by side, so that they share cache lines and pages.
                shape = slots[0].shape_for(parameter)
                together = (*shape[:1], len(slots), *shape[1:])
                memory = allocate(together, sum_dtype(parameter.dtype), parameter.device)
                for i, slot in enumerate(slots):
                    state[slot.name] = memory.select(len(shape[:1]), i)
                    if reservation:
                        Reservation(state[slot.name]).indexes = reservation.indexes
                    for rows in in_use(state[slot.name]):
                        rows.fill_(initial[slot.name])
        return state

    def initial_values(self, values: list[float]) -> dict[str, float]:
        settings = dict(zip(self.settings, values, strict=True))
        return {slot.name: float(settings.get(slot.initial, 0)) for slot in self.slots}
