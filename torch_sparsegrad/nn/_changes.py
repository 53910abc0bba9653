"""Applies a tracker's changes to an eager model. csrc/serving/receiver.h does the work."""

import contextlib
import copy
import threading
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._base.formats import migrations
from .._base.gate import Gate
from .._base.library import serving_services
from .._base.torch_internals import guard_calls, increment_versions, take_tensors, version_of
from .._ranks.wrappers import unwrapped
from .._tables.table import Table, scripted_tables
from ._parts import Part, describe_parts, outline_of, parts_of, printable_names


def _fingerprint(part: Part) -> object:
    """Changes when anything writes to the table, as far as torch is told of that."""
    own = part.holding()
    return [store.facts() for store in part.stores], [
        # An inference tensor has no version, so it never passes for the same.
        (weakref.ref(t.untyped_storage()), t.shape, object() if t.is_inference() else version_of(t))
        for t in (own.rows, *own.indexes)
    ]


def _as_data_of(old: Tensor, new: Tensor) -> Tensor:
    """An inference tensor can take only another's place."""
    with torch.inference_mode(old.is_inference()):
        return new.new_empty(0).set_(new.untyped_storage(), 0, new.shape, new.stride())


class _Follower:
    """What is remembered of a served model, so that a change need not read its tables."""

    def __init__(self) -> None:
        self.gate, self.applying = Gate(), threading.Lock()
        self.known: dict[str, tuple[object, Tensor]] = {}  # each table's fingerprint and digest
        self._receiver: tuple[object, Tensor] | None = None  # with what it was made for

    def receiver_for(self, parts: Sequence[Part]) -> tuple[Tensor, list[Tensor]]:
        """Returns it with the state that it takes."""
        digests = []
        known: dict[Any, Any] = {}
        for part in parts:
            now = _fingerprint(part) if part.stores else None
            then, digest = self.known.get(part.name, (None, None))
            if digest is None or then != now or part.holding().row_format:
                digest = part.digest()
            digests.append(digest)
            known |= {part.name: (now, digest)} if part.stores else {}
        state: list[Tensor] = []
        purpose = describe_parts(parts, digests, state), printable_names(parts), outline_of(parts)
        is_same = all(self.known.get(name, (None,))[0] == now[0] for name, now in known.items())
        if not (is_same and self._receiver and self._receiver[0] == purpose):
            self._receiver = purpose, serving_services.make_receiver(*purpose, state)
        self.known = known
        return self._receiver[1], state

    def apply(self, parts: Sequence[Part], changes: Mapping[str, Tensor]) -> None:
        receiver, state = self.receiver_for(parts)
        given = list(changes), list(changes.values())
        after = serving_services.prepare_changes(receiver, state, *given)
        grown = [
            (old, _as_data_of(old, new))
            for old, new in zip(state, after, strict=True)
            if new is not old
        ]

        def write() -> None:
            with torch.inference_mode():  # which lets torch's ops write to any tensor
                serving_services.commit_changes(receiver)
            for old, new in grown:  # the object stays, as its module holds it
                old.data = new
            increment_versions([each for each in state if not each.is_inference()])
            for part in (each for each in parts if each.stores):
                part.stores[0].note_growth()
                self.known[part.name] = _fingerprint(part), self.known[part.name][1]

        self.gate.write(write)


_followers: "weakref.WeakKeyDictionary[Any, _Follower]" = weakref.WeakKeyDictionary()


def _follower_of(model: torch.nn.Module) -> _Follower:
    follower = _followers.get(model) or _followers.setdefault(model, _Follower())
    guard_calls(model, follower.gate.read)
    return follower


def ready_for_changes(model: torch.nn.Module) -> Any:
    """Does now what a served model's first change would, while nobody calls it yet."""
    follower = _follower_of(model)
    with contextlib.suppress(TypeError, ValueError):  # it can serve, though no tracker follows it
        follower.receiver_for(parts_of(model))
    return model


def _leave_scripted_copies(model: torch.nn.Module, gate: Gate) -> None:
    """Those share the model's tensors, and nothing could keep their callers from half a change."""
    pairs = list(zip(model.modules(), copy.deepcopy(model).modules(), strict=True))

    def swap() -> None:
        for module, fresh in pairs:
            take_tensors(module, fresh)
        for table in (module for module, _ in pairs if isinstance(module, Table)):
            table._mark_weight()
            scripted_tables.discard(table)

    gate.write(swap)


def require_changes(changes: object) -> None:
    if not isinstance(changes, Mapping) or not all(
        isinstance(name, str) and isinstance(each, Tensor) for name, each in changes.items()
    ):
        raise TypeError("changes must be a dict of tensors, as ChangeTracker.take returns")
    for name, each in changes.items():
        if each.is_meta or each.layout != torch.strided:
            raise ValueError(f"the changes are damaged: {name} is sparse or on the meta device")


def apply_changes(served: torch.nn.Module, changes: Mapping[str, Tensor]) -> None:
    """Gives ``served`` the values that the tracked model had at that `ChangeTracker.take`.

    ``served`` is an eager copy of the model as it was at the one before: compacted, quantised,
    converted to a narrower type, or none of these. Any other model is refused, and so are damaged
    changes. Nothing has then changed. Other threads may be calling a result of `compact` or
    `distributed.load_for_serving`, and each call sees all of a change or none.
    """
    require_changes(changes)
    parts, header = parts_of(model := unwrapped(served)), changes.get("header")
    for part in parts:
        if part.stores and part.stores[0].peers.size > 1:
            name = part.name or "served"
            raise TypeError(f"{name} is sharded; use tsg.distributed.load_for_serving")
    follower = _follower_of(model)
    with follower.applying, torch.inference_mode(False), torch.no_grad():
        if any(module in scripted_tables for module in model.modules()):
            _leave_scripted_copies(model, follower.gate)
            parts = parts_of(model)
        if header is None or header.flatten()[:1].tolist() != [1]:
            return follower.apply(parts, changes)
        try:
            follower.apply(parts, migrations["changes"](parts, changes))
        finally:
            follower.known.clear()  # format 1 does not say what each table's digest becomes
