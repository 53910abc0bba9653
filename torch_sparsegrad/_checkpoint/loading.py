"""Loading a model and its optimizers, at any world size: all or nothing."""

import contextlib
import copy
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from .._base.commit import commit
from .._ranks.peers import Group, Peers
from .._tables.hash_table import Optimizers, as_list
from .folder import reading
from .inventory import Inventory
from .optimizer_state import Fill, Restoration, pair_with_saved
from .reading import Checkpoint, check_files, open_checkpoint


class _Load:
    """A load that has passed its checks and allocated its memory, but changed nothing yet."""

    def __init__(
        self, checkpoint: Checkpoint, model: torch.nn.Module, optimizers: Optimizers, strict: bool
    ) -> None:
        self.checkpoint, self._inventory = checkpoint, (inventory := Inventory(model))
        self.differences, self._skipped = checkpoint.check_model(inventory, strict)
        listed = as_list(optimizers)
        paired = pair_with_saved(checkpoint, inventory, listed, strict)
        inventory.require_memory()
        self._stores = {n: s for n, s in inventory.stores.items() if n in checkpoint.tables}
        self._beginnings = []
        for name, store in self._stores.items():
            try:
                self._beginnings.append(store.prepare_load(checkpoint.contents(name), listed))
            except ValueError as error:
                raise ValueError(f"{name} of {checkpoint.path} does not fit: {error}") from None
        loaded = {*self._stores, *inventory.rest} - self._skipped
        self._optimizers = [
            Restoration(inventory, loaded, optimizer, *saved)
            for optimizer, saved in zip(listed, paired, strict=True)
        ]
        self.differences += [each for own in self._optimizers for each in own.differences]
        if strict and self.differences:
            raise ValueError(
                f"the checkpoint {checkpoint.path} does not fit: {self.differences[0]}"
            )
        self._fills = [Fill(name, "weight", store.weight) for name, store in self._stores.items()]
        self._fills += [fill for each in self._optimizers for fill in each.fills]
        for name, array, values in self._fills:
            if any(
                size > 1 and step == 0
                for size, step in zip(values.shape, values.stride(), strict=True)
            ):
                raise ValueError(
                    f"{array} of {name} cannot be loaded into an expanded tensor; clone it"
                )
        self._old_rest = copy.deepcopy(inventory.rest)

    def _load_rest(self, undo: bool = False) -> None:
        """Loads everything but the tables, or with `undo` restores the old values.

        This runs the user's hooks, which may raise, but the state is small enough to keep a copy.
        """
        rest = self._old_rest if undo else self.checkpoint.model
        wanted = self._old_rest.keys() - self._skipped
        shared = {name: value for name, value in rest.items() if name in wanted}
        self._inventory.model.load_state_dict(shared, strict=False)

    def _fill(self) -> None:
        """Writes the tables and the optimizers' state. After an error, a second call resumes."""
        while self._beginnings:
            self._beginnings[-1]()
            self._beginnings.pop()
        while self._fills:
            name, array, values = self._fills[-1]
            self._stores[name].write(self.checkpoint.contents(name), array, values)
            self._fills.pop()
        for each in self._optimizers:
            each.apply()
        for store in self._stores.values():
            store.table._trust_weight()

    def _finish(self) -> None:
        """Fills the tables, and tries once more after an error or an interrupt.

        The load cannot be undone, as there is no memory for a copy of the old rows.
        """
        try:
            self._fill()
        except BaseException as first:
            try:
                self._fill()
            except Exception as error:
                raise RuntimeError(
                    f"the checkpoint {self.checkpoint.path} passed its checks, but then could not "
                    f"be read ({error}). The model is partly loaded: load it again"
                ) from error
            if not isinstance(first, Exception):
                raise

    def apply(self, peers: Peers) -> None:
        try:
            peers.together("loading the dense layers", self._load_rest)
        except BaseException:
            self._load_rest(undo=True)
            raise
        peers.together("loading the tables", self._finish)


@contextlib.contextmanager
def opened(path: Path, peers: Peers) -> Iterator[Checkpoint]:
    """Locks and opens a checkpoint. The ranks divide the checking of its files among them."""
    with contextlib.ExitStack() as stack:

        def check() -> Any:
            stack.enter_context(reading(path, peers.timeout()))
            return check_files(path, peers.rank, peers.size)

        manifest = peers.together("load", check)
        yield peers.together(f"loading {manifest.data}", lambda: open_checkpoint(path, manifest))


@torch.no_grad()
def load(
    path: str | os.PathLike[str],
    model: torch.nn.Module,
    optimizer: Optimizers = None,
    *,
    group: Group = None,
    strict: bool = True,
) -> Any:
    """Loads what `save` wrote, at any world size, into sharded or plain tables. Returns ``extra``.

    Every rank must call this function. A checkpoint that is damaged or does not fit raises on all
    ranks, and leaves the model and the optimizers untouched.

    Args:
        path: The checkpoint's folder.
        model: The model to load into, in place.
        optimizer: An optimizer, or several, to load into. With None, only the model is loaded.
        group: The process group whose ranks are loading, by default the world.
        strict: If False, tables and layers that only the model or only the checkpoint has are
            skipped, and so are dense layers of another shape. A table with more rows than were
            saved keeps its extra rows. One warning lists all these differences.
    """
    peers = Peers.of_model(model, group)
    with opened(Path(path), peers) as checkpoint:
        planned = peers.together("fitting", lambda: _Load(checkpoint, model, optimizer, strict))
        commit(planned.apply, peers)
    if planned.differences:
        listed = "; ".join(planned.differences)
        warnings.warn(f"the checkpoint {path} was loaded in part: {listed}", stacklevel=3)
    return checkpoint.extra
