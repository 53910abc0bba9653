"""The base of the optimizers: their state, and a step that changes everything or nothing."""

import operator
import weakref
from collections.abc import Callable, Collection
from functools import partial
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._base import deferral
from .._base.bags import Bags, Resolved, listed
from .._base.commit import commit
from .._base.formats import FORMAT_VERSION, migrations
from .._base.library import ops
from .._base.memory import raise_in_torchs_kind, sum_dtype
from .._base.reserved import copy_rows, note_load, reservation_of, reserve
from .._base.shards import require_local_state
from .._base.torch_internals import (
    add_param_group,
    direct_call,
    increment_versions,
    is_profiling,
    lean_step,
)
from .._gradient.deferred import DeferredGradient
from .._gradient.terms import term_of
from .._tables.table import require_float, require_in_use, stacked_away, tables_by_weight
from ._rule import Rule

Group = dict[str, Any]
State = dict[str, Any]

_update = direct_call(ops._update_.default)
_SEEDS = 1 << 48
_COUNTERS = ("step", "seed")
# Not torch's seed, which differs between processes whose replicas must round alike.
_DEFAULT_SEED = 0
# The types of settings that can be cached. A tensor cannot, as a scheduler updates it in place.
_UNCHANGING = (float, int, bool, type(None), tuple)
_guarded: "weakref.WeakSet[Optimizer]" = weakref.WeakSet()


def _refuse_state_of_shards(optimizer: Optimizer) -> None:
    known = tables_by_weight(sharded_only=True)
    for parameter in (each for group in optimizer.param_groups for each in group["params"]):
        if parameter in known and known[parameter]._peers().size > 1:
            require_local_state(f"the state dict of {type(optimizer).__name__}")


def guard_state_dict(optimizer: Optimizer) -> None:
    """Makes another library's optimizer refuse a state dict that would lack other ranks' rows."""
    if optimizer not in _guarded:
        _guarded.add(optimizer)
        optimizer.register_state_dict_pre_hook(_refuse_state_of_shards)


class Batch(NamedTuple):
    """The arguments of `_update_` for one device's parameters. See csrc/ops/update.cpp."""

    params: list[Tensor]
    slots: list[Tensor]
    settings: list[float]
    counters: list[int]
    grads: list[Tensor]
    bags: list[tuple[int, Bags | Resolved | None]]
    trained_rows: list[Tensor | None]
    counted: list[State]  # not an argument of the op: the states whose "step" must be incremented

    def run(self, rule: str, check_only: bool) -> None:
        arrays, layouts = listed(self.bags)
        _update(rule, *self[:5], arrays, layouts, self.trained_rows, check_only)


class RowOptimizer(Optimizer):
    """The base of the optimizers that apply a rule from csrc/rules to the rows with a gradient.

    A subclass sets `_rule`, and its constructor takes `params` and the rule's settings. If it also
    takes a `seed`, each parameter's state has a "step" and a "seed".
    """

    _rule: ClassVar[Rule]
    # Options of torch's class that this one lacks. A group or a state dict may not turn them on.
    _lacks: ClassVar[tuple[str, ...]] = ()
    _needs_preparing = False  # whether a step must go through `_prepare` even on a single device
    _alive: ClassVar["weakref.WeakSet[RowOptimizer]"] = weakref.WeakSet()

    def __init__(self, arguments: dict[str, Any]) -> None:
        """Initialises the optimizer from the `locals()` of a subclass's constructor."""
        settings = {k: v for k, v in arguments.items() if k not in ("self", "params", "__class__")}
        if settings.get("seed", 0) is None:
            settings["seed"] = _DEFAULT_SEED
        super().__init__(arguments["params"], settings)
        self._start()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_format": FORMAT_VERSION}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # load_state_dict also calls this method, but without "defaults".
        if "defaults" in state and state.pop("_format", None) is None:
            migrations["pickle"](self, state)
        super().__setstate__(state)
        self._start()
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter in self.state:
                    self._follow_keys(parameter, group)

    def _follow_keys(self, parameter: Tensor, group: Group) -> None:
        """Registers with a hash table, which initialises a row's state when a key gets the row."""
        if reservation := reservation_of(parameter):
            reservation.followers[self] = self._rule.initial_values(self._settings(group))
            for slot in self._rule.slots:
                reserve(self.state[parameter][slot.name]).indexes = reservation.indexes

    def _start(self) -> None:
        """Creates the attributes that a pickle lacks, and clears caches that a load outdates."""
        self._alive.add(self)
        in_all_groups = [n for n in self.defaults if all(n in g for g in self.param_groups)]
        self._settings_in = operator.itemgetter(*in_all_groups)
        self._known_settings: dict[int, tuple[object, list[float]]] = {}  # by id(group)

    def _settings(self, group: Group) -> list[float]:
        """Returns the group's values for the rule's settings, in the rule's order."""
        own = self.defaults  # a rule may have more settings than its class offers
        return [
            unset if name not in own or (value := group[name]) is None else value
            for name, unset in self._rule.settings.items()
        ]

    def _step_settings(self, group: Group) -> list[float]:
        """Returns `_settings` for a group that is about to step. An override may raise."""
        return self._settings(group)

    def _remembered_settings(self, group: Group) -> list[float]:
        """Returns `_step_settings`, which is cached until the group's values change."""
        values, known = self._settings_in(group), self._known_settings.get(id(group))
        if known is not None and known[0] == values:
            return known[1]
        settings = self._step_settings(group)
        if all(type(value) in _UNCHANGING for value in values):
            self._known_settings[id(group)] = values, settings
        return settings

    def _merged_group(self, own: Group, saved: Group) -> Group:
        """Returns the settings that the group `own` has after loading the group `saved`."""
        return own | saved

    def _follow_parameters(self) -> bool:
        """Moves state to its parameter's device and precision. Returns whether any had to move."""
        has_moved = False
        for group in self.param_groups if self._rule.slots else ():
            for parameter in group["params"]:
                state, slot = self.state[parameter], self._rule.slots[0]
                old, place = state[slot.name], (parameter.device, sum_dtype(parameter.dtype))
                if (old.device, old.dtype) == place:
                    continue
                # State of a wrong shape is left for the op to refuse.
                if old.is_meta or old.shape == slot.shape_for(parameter):
                    with torch.no_grad(), torch.inference_mode(parameter.is_inference()):
                        new = self._rule.new_state(parameter, self._settings(group))
                        for name, values in () if old.is_meta else new.items():
                            copy_rows(values, state[name])
                    state.update(new)
                    has_moved = True
        return has_moved

    def _depends_on_count(self, group: Group, parameter: Tensor) -> str | None:
        """Returns why this parameter's update depends on the step count, or None if it does not."""
        if group.get("lr_decay"):
            return f"lr_decay is {group['lr_decay']}"
        if "seed" in self.defaults and parameter.dtype.itemsize == 2:
            return f"a parameter is {parameter.dtype}, and is rounded stochastically"
        return None

    def _require_replayable(self) -> None:
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None and (why := self._depends_on_count(group, parameter)):
                    raise RuntimeError(
                        f"{type(self).__name__}.step cannot be captured in a CUDA graph, which "
                        f"would replay one step's count: {why}. Call it outside the graph"
                    )

    def _unsaved_state(self, parameter: Tensor) -> State:
        """Returns the state to load for a parameter that has no entry in a state dict."""
        return {}

    def add_param_group(self, param_group: Group) -> None:
        position = sum(len(group["params"]) for group in self.param_groups)
        add_param_group(self, param_group)
        group = self.param_groups.pop()
        self._check_group(group)
        states: list[State] = []
        for i, parameter in enumerate(group["params"], position):
            states.append(self._rule.new_state(parameter, self._settings(group)))
            if "seed" in self.defaults:
                states[-1] |= {"step": 0, "seed": (group["seed"] * 1_000_003 + i) % _SEEDS}
        self.state.update(zip(group["params"], states, strict=True))
        self.param_groups.append(group)
        for parameter in group["params"]:
            self._follow_keys(parameter, group)

    def _check_group(self, group: Group) -> None:
        """Makes bad settings fail when they are given, and not at the next step."""
        for name in self._lacks:
            if group.get(name):
                raise ValueError(
                    f"{name} is {group[name]}, but {type(self).__name__} has none; remove it from "
                    "the parameter group or the state dict"
                )
        if "seed" in self.defaults and not isinstance(group["seed"], int):
            raise TypeError(f"seed is {group['seed']!r}, but must be an int")
        for parameter in group["params"]:
            require_float("a parameter's type", parameter.dtype)
        for dtype in {p.dtype for p in group["params"]} or {torch.float32}:
            self._rule.check(self._settings(group), dtype)

    @lean_step
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates each row that has a gradient. If it raises, nothing has changed.

        ``closure``, if given, is called first to compute the gradients, and its result is returned.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if deferral.is_capturing():
            self._require_replayable()
        if stacked_away:
            require_in_use(self.param_groups)
        try:
            self._update()
        except RuntimeError as error:
            raise_in_torchs_kind(error)
        return loss

    def _update(self) -> None:
        batches = self._gather()
        if len(batches) > 1 or self._needs_preparing:
            return commit(self._prepare(self._gather() if self._follow_parameters() else batches))
        try:
            # The op checks before it writes, and no signal handler interrupts it. So `commit` is
            # needed only where there is a step count, which must advance together with the weights.
            return commit(self._apply, batches) if "seed" in self.defaults else self._apply(batches)
        except (RuntimeError, TypeError, ValueError):
            # The model may have moved to another device or type. Checking for that before every
            # step would be slow, so it is done only after a failure.
            if not self._follow_parameters():
                raise
        return self._update()

    def _prepare(self, batches: Collection[Batch]) -> Callable[[], None]:
        """Checks a step of more than one op call, and returns a function that applies it."""
        self._check(batches)
        return partial(self._apply, batches)

    def _gather(self) -> Collection[Batch]:
        """Collects the parameters that have gradients into one Batch for each device."""
        batches: dict[torch.device, Batch] = {}
        for group in self.param_groups:
            group_settings = None
            for parameter in group["params"]:
                gradient = parameter.grad
                if gradient is None:
                    continue
                group_settings = group_settings or self._remembered_settings(group)
                is_deferred = type(gradient) is DeferredGradient
                terms = gradient.terms_to_apply() if is_deferred else [term_of(gradient)]
                if (batch := batches.get(device := parameter.device)) is None:
                    batch = batches[device] = Batch([], [], [], [], [], [], [], [])
                params, slots, settings, counters, grads, all_bags, _, counted = batch
                for grad, bags in terms:
                    grads.append(grad)
                    all_bags.append((len(params), bags))
                state = self.state[parameter]
                params.append(parameter)
                for slot in self._rule.slots:
                    slots.append(state[slot.name])
                settings += group_settings
                if "step" in state:
                    counters += int(state["step"]) + 1, state["seed"]
                    counted.append(state)
                else:
                    counters += 0, 0
        return batches.values()

    def _check(self, batches: Collection[Batch]) -> None:
        """Raises whatever `_apply` would, without changing anything."""
        for batch in batches:
            batch.run(self._rule.name, check_only=True)

    def _apply(self, batches: Collection[Batch]) -> None:
        is_halted = deferral.depth > 0 and any(
            deferral.has_fault_beside(batch.params[0].device) for batch in batches
        )
        for batch in batches:
            batch.run(self._rule.name, is_halted)
            increment_versions(batch.params)
            for state in batch.counted:
                state["step"] += 1

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Resets the gradients, as torch's optimizers do.

        A sparse or deferred gradient that has been zeroed has no rows, and so updates none.
        """
        if not set_to_none or is_profiling():
            return super().zero_grad(set_to_none)
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter.grad = None
        return None

    def share_memory(self) -> None:
        """Moves the state's tensors to shared memory, for processes that train one model together.

        Each process counts its own steps.
        """
        self._follow_parameters()
        for state in self.state.values():
            for slot in self._rule.slots:
                state[slot.name].share_memory_()

    def state_dict(self) -> dict[str, Any]:
        """Returns the state dict, as torch's optimizers do.

        With a sharded table among the parameters it raises, except inside
        `distributed.local_shards`.
        """
        _refuse_state_of_shards(self)
        self._follow_parameters()
        return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Copies into the existing state, which stays float32 for 16-bit parameters."""
        self._follow_parameters()
        commit(self._load, state_dict)

    def _load(self, state_dict: dict[str, Any]) -> None:
        # torch would cast the state to each parameter's type, so it is given an empty state.
        # `take_state` is the last pre-hook and `put_state` the first post-hook, so the user's hooks
        # still see the whole state.
        own_state, saved = self.state, {}

        def take_state(_: object, state_dict: dict[str, Any]) -> dict[str, Any]:
            groups, states = self._match_saved(state_dict)
            saved.update(states)
            return {"state": {}, "param_groups": groups}

        def put_state(_: object) -> None:
            self.state = own_state
            for parameter, values in saved.items():
                self._put_state(parameter, values)
            self.__setstate__({})
            note_load(self)

        with (
            self.register_load_state_dict_pre_hook(take_state),
            self.register_load_state_dict_post_hook(put_state, prepend=True),
            torch.no_grad(),
        ):
            super().load_state_dict(state_dict)

    def _put_state(self, parameter: Tensor, matched: State) -> None:
        own = self.state[parameter]
        for name, value in matched.items():
            own[name] = value if name in _COUNTERS else copy_rows(own[name], value)

    def _match_saved(self, state_dict: dict[str, Any]) -> tuple[list[Group], dict[Tensor, State]]:
        """Validates a whole state dict. Returns its groups, and its state by parameter."""
        sizes = [len(group["params"]) for group in self.param_groups]
        saved_sizes = [len(group["params"]) for group in state_dict["param_groups"]]
        if sizes != saved_sizes:
            raise ValueError(
                f"the saved groups have {saved_sizes} parameters, but these have {sizes}; build "
                "the optimizer with the same groups as the saved one"
            )
        groups, states = [], {}
        for group, saved_group in zip(self.param_groups, state_dict["param_groups"], strict=True):
            groups.append(self._merged_group(group, saved_group))
            self._check_group(groups[-1] | {"params": group["params"]})
            for parameter, key in zip(group["params"], saved_group["params"], strict=True):
                saved = state_dict["state"].get(key, {})
                states[parameter] = self._match_state(parameter, saved, f"parameter {key}")
        return groups, states

    def _match_state(self, parameter: Tensor, saved: State, owner: str) -> State:
        state, saved = {}, saved or self._unsaved_state(parameter)
        for slot in self._rule.slots:
            found = getattr(saved.get(slot.name), "shape", "missing")
            if found != (shape := slot.shape_for(parameter)):
                raise ValueError(
                    f"the saved {slot.name!r} of {owner} is {found}, but must be {shape}"
                )
            state[slot.name] = saved[slot.name]
        for name in _COUNTERS:
            if name in saved and name in self.state[parameter]:
                if not 0 <= saved[name] <= _SEEDS:
                    raise ValueError(
                        f"the saved {name!r} of {owner} is {saved[name]}, which is no count; it "
                        f"must be in [0, {_SEEDS}]"
                    )
                state[name] = int(saved[name])
        return state
