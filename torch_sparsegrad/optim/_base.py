"""What the optimizers share: their state, and a step that changes everything or nothing."""

import math
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import torch
from torch import Tensor

from .._memory import empty_table, sum_dtype
from .._ops.deferred import DeferredGradient
from .._ops.terms import PLAIN, Term, term_of
from .._torch_internals import increment_versions, is_profiling, lean_step

Group = dict[str, Any]


# The op's arguments for the parameters of one device: the tensors of each, then all their layouts
# and settings. It is a plain tuple because a small batch's step is bound by Python.
Batch = tuple[list[tuple[Any, ...]], list[int], list[float]]


class RowOptimizer(torch.optim.Optimizer):
    _op: ClassVar[Any]
    _slots: ClassVar[tuple[str, ...]]  # the first starts at initial_accumulator_value, others at 0

    def _group_settings(self, group: Group) -> list[float]:
        """The numbers that the op takes for each parameter of the group."""
        raise NotImplementedError

    def _counters(self, state: dict[str, Any]) -> list[float]:
        """The numbers that follow those, for one parameter."""
        return []

    def _before_update(self, group: Group, parameter: Tensor, term: Term) -> None:
        """May warn or raise. Nothing has changed yet."""

    def _new_counters(self, group: Group, position: int) -> dict[str, int]:
        """The state that is not shaped like the parameter."""
        return {}

    def _after_update(self) -> None:
        """The step has succeeded."""

    def _updated(self) -> Iterator[tuple[Group, Tensor]]:
        for group in self.param_groups:
            yield from ((group, each) for each in group["params"] if each.grad is not None)

    def add_param_group(self, param_group: Group) -> None:
        position = sum(len(group["params"]) for group in self.param_groups)
        super().add_param_group(param_group)
        group = self.param_groups.pop()
        self._check_group(group)
        states = [
            self._new_slots(p, group) | self._new_counters(group, position + i)
            for i, p in enumerate(group["params"])
        ]
        self.state.update(zip(group["params"], states, strict=True))
        self.param_groups.append(group)

    def _check_group(self, group: Group) -> None:
        """The op holds the rules, so it checks the settings here too, on an empty parameter."""
        initial = group["initial_accumulator_value"]
        if not 0 <= initial < math.inf:
            raise ValueError(
                f"initial_accumulator_value is {initial}, but must be finite and at least 0"
            )
        for dtype in {p.dtype for p in group["params"]} or {torch.float32}:
            empty = torch.empty(0, dtype=dtype, device="cpu")
            state = self._new_slots(empty, group) | self._new_counters(group, 0)
            tensors = (empty, *map(state.get, self._slots), empty, None, None, None)
            settings = self._group_settings(group) + self._counters(state)
            self._op(*zip(tensors), PLAIN, settings, True)

    def _new_slots(self, parameter: Tensor, group: Group) -> dict[str, Any]:
        # A row's slots lie side by side, so that they share cache lines and pages.
        rows, row_shape = parameter.shape[:1], parameter.shape[1:]
        shape = (*rows, len(self._slots), *row_shape)
        memory = empty_table(shape, sum_dtype(parameter.dtype), parameter.device).zero_()
        slots = [memory.select(len(rows), i) for i in range(len(self._slots))]
        slots[0].fill_(group["initial_accumulator_value"])
        return dict(zip(self._slots, slots, strict=True))

    @lean_step
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates each row that has a gradient. After an error, nothing has changed."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        batches: dict[torch.device, Batch] = {}
        for group in self.param_groups:
            group_settings = self._group_settings(group)
            for parameter in group["params"]:
                gradient = parameter.grad
                if gradient is None:
                    continue
                is_deferred = type(gradient) is DeferredGradient
                term = gradient.as_one_term() if is_deferred else term_of(gradient)
                self._before_update(group, parameter, term)
                state = self.state[parameter]
                tensors, layouts, settings = batches.setdefault(parameter.device, ([], [], []))
                tensors.append((parameter, *map(state.__getitem__, self._slots), *term[:4]))
                layouts += term.layout
                settings += group_settings + self._counters(state)
        if len(batches) > 1:  # check them all before any changes
            for tensors, layouts, settings in batches.values():
                self._op(*zip(*tensors, strict=True), layouts, settings, True)
        for tensors, layouts, settings in batches.values():
            columns = tuple(zip(*tensors, strict=True))
            self._op(*columns, layouts, settings, False)
            increment_versions(columns[0])
        self._after_update()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        """As torch's. Zeroed sparse and deferred gradients have no rows, and update none."""
        if not set_to_none or is_profiling():
            return super().zero_grad(set_to_none)
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter.grad = None
        return None

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Copies into the existing state, which stays float32 under 16-bit parameters."""
        # torch would cast the state to each parameter's type, so it is given none. As the last
        # hook before and the first after, this leaves the user's hooks the whole picture.
        own_state, saved = self.state, {}

        def take_state(_: Any, state_dict: dict[str, Any]) -> dict[str, Any]:
            groups, states = self._match_saved(state_dict)
            saved.update(states)
            return {"state": {}, "param_groups": groups}

        def put_state(_: Any) -> None:
            self.state = own_state
            for parameter, values in saved.items():
                for name, value in values.items():
                    if name in self._slots:
                        own_state[parameter][name].copy_(value)
                    elif name in own_state[parameter]:
                        own_state[parameter][name] = int(value)

        with (
            self.register_load_state_dict_pre_hook(take_state),
            self.register_load_state_dict_post_hook(put_state, prepend=True),
            torch.no_grad(),
        ):
            super().load_state_dict(state_dict)

    def _match_saved(self, state_dict: dict[str, Any]) -> tuple[list[Group], dict[Tensor, Any]]:
        """Checks a state dict whole. Returns its groups, and its state by parameter."""
        sizes = [len(group["params"]) for group in self.param_groups]
        saved_sizes = [len(group["params"]) for group in state_dict["param_groups"]]
        if sizes != saved_sizes:
            raise ValueError(
                f"the saved groups have {saved_sizes} parameters, but these have {sizes}"
            )
        groups, states = [], {}
        for group, saved_group in zip(self.param_groups, state_dict["param_groups"], strict=True):
            groups.append(group | saved_group)
            self._check_group(groups[-1] | {"params": group["params"]})
            for parameter, key in zip(group["params"], saved_group["params"], strict=True):
                states[parameter] = state_dict["state"].get(key, {})
                for slot in self._slots:
                    found = getattr(states[parameter].get(slot), "shape", "missing")
                    if found != parameter.shape:
                        raise ValueError(
                            f"the saved {slot!r} of parameter {key} is {found}, but must be "
                            f"{parameter.shape}"
                        )
        return groups, states
