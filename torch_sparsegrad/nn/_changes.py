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
    """Returns a value that changes with every write to the table that torch knows of."""
    own = part.holding()
    return [store.facts() for store in part.stores], [
        # An inference tensor has no version counter, so it always counts as changed.
        (weakref.ref(t.untyped_storage()), t.shape, object() if t.is_inference() else version_of(t))
        for t in (own.rows, *own.indexes)
    ]


def _as_data_of(old: Tensor, new: Tensor) -> Tensor:
    """Returns an alias of `new` that can be assigned to `old.data`.

    torch requires both to be inference tensors, or neither.
    """
    with torch.inference_mode(old.is_inference()):
        return new.new_empty(0).set_(new.untyped_storage(), 0, new.shape, new.stride())


class _Follower:
    """A served model's lock and cached digests, which spare a change from reading every table."""

    def __init__(self) -> None:
        self.gate, self.applying = Gate(), threading.Lock()
        self.known: dict[str, tuple[object, Tensor]] = {}  # each table's fingerprint and digest
        # The arguments from which the C++ Receiver was made, and its handle.
        self._receiver: tuple[object, Tensor] | None = None

    def receiver_for(self, parts: Sequence[Part]) -> tuple[Tensor, list[Tensor]]:
        """Returns a handle to a C++ Receiver for these parts, and the tensors that it works on.

        The previous Receiver is reused unless the model has changed in the meantime.
        """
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
            for old, new in grown:  # keeps the tensor object that the module holds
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
    """Prepares a served model for `apply_changes`, before any thread calls it. Returns it."""
    follower = _follower_of(model)
    # A model that cannot be tracked can still be served.
    with contextlib.suppress(TypeError, ValueError):
        follower.receiver_for(parts_of(model))
    return model


def _leave_scripted_copies(model: torch.nn.Module, gate: Gate) -> None:
    """Gives the model fresh copies of the tensors that it may share with scripted copies.

    Calls of a scripted copy bypass the gate, and could otherwise see a half-applied change.
    """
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
            raise ValueError(
                f"the changes are damaged: {name} is sparse or on the meta device; pass the "
                "tensors as ChangeTracker.take returned them"
            )


def apply_changes(served: torch.nn.Module, changes: Mapping[str, Tensor]) -> None:
    """Updates ``served`` in place with ``changes``, a result of `ChangeTracker.take`.

    ``served`` is an eager copy of the tracked model as it was at the previous ``take``, or when the
    tracker was made. It may be compacted, quantised or converted to a narrower type. Any other
    model is refused, and so are damaged changes; ``served`` then stays as it was.

    If ``served`` came from `compact` or `distributed.load_for_serving`, other threads may be
    calling it meanwhile. Each call sees all of a change or none of it.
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
