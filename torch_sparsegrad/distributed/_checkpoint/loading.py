"""Loading a model and its optimizers, at any world size: all or nothing."""

import contextlib
import copy
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch.optim import Optimizer

from ..._base.commit import commit
from ...nn._eviction import Optimizers, as_list
from .._peers import Group, Peers
from . import storage
from .contents import Checkpoint
from .folder import reading
from .inventory import Inventory
from .keyed import KeyedLoad
from .optimizer_state import Restoration
from .row_blocks import ById, Fill, Placement


class _Load:
    """A load that has been checked, and has its memory."""

    def __init__(
        self, checkpoint: Checkpoint, model: torch.nn.Module, optimizers: Optimizers, strict: bool
    ) -> None:
        self.checkpoint, self._inventory = checkpoint, (inventory := Inventory(model))
        self.differences, self._skipped = checkpoint.check_model(inventory, strict)
        listed: list[Optimizer] = as_list(optimizers)
        if listed:
            checkpoint.check_optimizers(inventory, listed, strict)
        inventory.require_memory()
        self._tables = {n: t for n, t in inventory.tables.items() if n in checkpoint.tables}
        self._keyed = {
            name: KeyedLoad(name, table, checkpoint.keyed[name], checkpoint.reader)
            for name, table in self._tables.items()
            if table._is_keyed
        }
        places: dict[str, Placement] = {
            name: self._keyed[name].placement if table._is_keyed else ById(table._own_rows())
            for name, table in self._tables.items()
        }
        saved = checkpoint.rest["optimizers"], checkpoint.reader.contents["slots"]
        self._optimizers = [
            Restoration(inventory, places, self._skipped, *each)
            for each in zip(listed, *saved, strict=False)
        ]
        self.differences += [each for own in self._optimizers for each in own.differences]
        self._fills = [
            Fill(checkpoint.tables[n], places[n], t.weight) for n, t in self._tables.items()
        ]
        self._fills += [fill for each in self._optimizers for fill in each.fills]
        self._fills += [fill for keyed in self._keyed.values() for fill in keyed.fills]
        for stored, _, values in self._fills:
            if any(
                size > 1 and step == 0
                for size, step in zip(values.shape, values.stride(), strict=True)
            ):
                raise ValueError(f"{stored.key} cannot be loaded into an expanded tensor; clone it")
        self._old_rest = copy.deepcopy(inventory.rest)

    def _load_rest(self, undo: bool = False) -> None:
        """It runs the user's hooks, which may raise, but is small enough to undo."""
        rest = self._old_rest if undo else self.checkpoint.rest["model"]
        wanted = self._old_rest.keys() - self._skipped
        shared = {name: value for name, value in rest.items() if name in wanted}
        self._inventory.model.load_state_dict(shared, strict=False)

    def _fill(self) -> None:
        for keyed in self._keyed.values():
            keyed.begin()
        while self._fills:
            stored, placement, values = self._fills[-1]
            placement.fill(values, stored, self.checkpoint.reader)
            self._fills.pop()
        for each in self._optimizers:
            each.apply()
        for keyed in self._keyed.values():
            keyed.end([each.optimizer for each in self._optimizers])
        for table in self._tables.values():
            table._trust_weight()

    def _finish(self) -> None:
        """There is no room for the old rows, so after a read error it tries to go on."""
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
def _opened(path: Path, peers: Peers) -> Iterator[storage.Reader]:
    """The ranks share the checking of its files."""
    with contextlib.ExitStack() as stack:

        def check_files() -> storage.Reader:
            stack.enter_context(reading(path, peers.timeout()))
            return storage.Reader(path, peers.rank, peers.size)

        yield peers.together("load", check_files)


def load_extra(path: Path, peers: Peers) -> Any:
    """What `load` would return, without a model."""
    with _opened(path, peers) as reader:
        return peers.together("reading extra", lambda: Checkpoint(reader).rest["extra"])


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

    Every rank calls it. A checkpoint that is damaged or does not fit raises on all of them, with
    the model and the optimizers untouched. Without ``strict``, tables and layers that only one
    side has are skipped, and so are dense layers of another shape. A larger table keeps its new
    rows, and one warning lists them all.
    """
    peers = Peers.of_model(model, group)
    with _opened(Path(path), peers) as reader:
        planned = peers.together(
            f"loading {reader.folder.name}",
            lambda: _Load(Checkpoint(reader), model, optimizer, strict),
        )
        commit(planned.apply, peers)
    if planned.differences:
        listed = "; ".join(planned.differences)
        warnings.warn(f"the checkpoint {path} was loaded in part: {listed}", stacklevel=3)
    return planned.checkpoint.rest["extra"]
