"""Saving and loading a model and its optimizers, at any world size.

Tables, and the optimizer state that has their rows, are stored in blocks of rows. Everything else
is rank 0's, in one `torch.save` archive.
"""

import contextlib
import copy
import io
import json
import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..._table import Table
from .._peers import Group, Peers
from .._tampering import audit_before_saving
from . import storage
from .folder import reading
from .inventory import Inventory
from .optimizer_state import Fill, Restoration, describe
from .row_blocks import Stored

Optimizers = Optimizer | Sequence[Optimizer] | None
_REST = "rest"


def _as_list(optimizer: Optimizers) -> list[Optimizer]:
    if optimizer is None:
        return []
    return [optimizer] if isinstance(optimizer, Optimizer) else list(optimizer)


def _unpack(archive: Tensor) -> Any:
    data = bytearray(len(archive))
    torch.frombuffer(data, dtype=torch.uint8).copy_(archive)
    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)


def _pack(rest: object) -> Tensor:
    buffer = io.BytesIO()
    torch.save(rest, buffer)
    buffer.seek(0)
    if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(buffer):
        raise TypeError(f"a checkpoint holds tensors and plain Python values, but got {unsafe}")
    return torch.frombuffer(buffer.getbuffer(), dtype=torch.uint8)


def _collect(
    inventory: Inventory, optimizers: list[Optimizer], extra: object, peers: Peers
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors that this rank writes, and the description of all ranks'."""
    tensors: dict[str, Tensor] = {}

    def store(prefix: str, name: str, values: Tensor, table: Table) -> Stored:
        stored = Stored.describing(f"{prefix}/{name}", table, values)
        if stored.shards > peers.size:
            raise RuntimeError(
                f"{name} has {stored.shards} shards, but only {peers.size} rank(s) are saving. "
                "Every rank must call save, before destroy_process_group"
            )
        if stored.shards > 1 or peers.rank == 0:
            tensors.update(stored.split(table, values))
        return stored

    inventory.require_memory()
    tables = {n: store("model", n, t.weight, t) for n, t in inventory.tables.items()}
    described = [
        describe(inventory, optimizer, partial(store, f"optimizer{index}"))
        for index, optimizer in enumerate(optimizers)
    ]
    if peers.rank == 0:
        small = [each for each, _ in described]
        tensors[_REST] = _pack({"model": inventory.rest, "optimizers": small, "extra": extra})
    return tensors, {"tables": tables, "slots": [slots for _, slots in described]}


def _blocks_in(contents: dict[str, Any]) -> dict[str, tuple[int, int]]:
    """The shape of every block that a checkpoint with these contents must hold."""
    slots = [
        each for by_table in contents["slots"] for s in by_table.values() for each in s.values()
    ]
    stored = [Stored(*each) for each in (*contents["tables"].values(), *slots)]
    return {key: shape for each in stored for key, shape in each.shapes().items()}


def save(
    path: str | os.PathLike[str],
    model: torch.nn.Module,
    optimizer: Optimizers = None,
    *,
    extra: object = None,
    group: Group = None,
) -> None:
    """Saves the weights, and the state of one optimizer or of several, in the folder ``path``.

    Every rank calls it, and sees the same file system. If it fails or is killed, the checkpoint
    that was there still loads. Saves to one folder take turns. ``extra`` holds tensors and plain
    values, such as a step or a scheduler's state dict; rank 0's is saved.
    """
    peers = Peers(group)
    inventory = peers.together("save", lambda: Inventory(model))
    tensors, contents = peers.together(
        "collecting a checkpoint", lambda: _collect(inventory, _as_list(optimizer), extra, peers)
    )
    peers.meet(f"saving the tables and slots {json.dumps(contents, sort_keys=True)}")
    audit_before_saving(inventory.tables.values(), peers)
    storage.write(Path(path), tensors, contents, _blocks_in(contents), peers)


class Checkpoint:
    """A checkpoint whose files have passed their checks, and which has all its rows."""

    def __init__(self, reader: storage.Reader) -> None:
        reader.require(_blocks_in(reader.contents))
        self.path, self.reader = reader.path, reader
        self.tables = {name: Stored(*each) for name, each in reader.contents["tables"].items()}
        self.rest = _unpack(reader.read(_REST))

    def _require_same(self, what: str, saved: object, own: object) -> None:
        if saved != own:
            raise ValueError(
                f"the checkpoint {self.path} does not fit: {what} is {saved} there, but {own} here"
            )

    def check_model(self, inventory: Inventory) -> None:
        def outline(name: str, value: object) -> str:
            has_shape = isinstance(value, Tensor) and name not in inventory.keyed
            return f"{list(value.shape)} {value.dtype}" if has_shape else "present"  # type: ignore[attr-defined]

        def table(name: str, rows: int, width: int, dtype: object) -> str:
            return f"a table of [{'keys' if name in inventory.keyed else rows}, {width}] {dtype}"

        saved = {name: outline(name, value) for name, value in self.rest["model"].items()}
        saved |= {name: table(name, t.rows, t.width, t.dtype) for name, t in self.tables.items()}
        own = {name: outline(name, value) for name, value in inventory.rest.items()}
        for name, t in inventory.tables.items():
            own[name] = table(name, t.num_embeddings, t.embedding_dim, t.weight.dtype)
        for name in sorted(saved.keys() | own.keys()):
            self._require_same(name, saved.get(name, "missing"), own.get(name, "missing"))

    def check_optimizers(self, inventory: Inventory, optimizers: list[Optimizer]) -> None:
        saved = self.rest["optimizers"]
        kinds = [type(optimizer).__name__ for optimizer in optimizers]
        self._require_same("the list of optimizers", [each["type"] for each in saved], kinds)
        for each, optimizer in zip(saved, optimizers, strict=True):
            own = [inventory.names_in(group) for group in optimizer.param_groups]
            self._require_same(
                f"what {each['type']} trains", [g["params"] for g in each["groups"]], own
            )


class _Load:
    """A load that has been checked, and has its memory."""

    def __init__(
        self, checkpoint: Checkpoint, model: torch.nn.Module, optimizers: list[Optimizer]
    ) -> None:
        self.checkpoint, self._inventory = checkpoint, (inventory := Inventory(model))
        checkpoint.check_model(inventory)
        if optimizers:
            checkpoint.check_optimizers(inventory, optimizers)
        inventory.require_memory()
        saved = checkpoint.rest["optimizers"], checkpoint.reader.contents["slots"]
        self._optimizers = [
            Restoration(inventory, *each) for each in zip(optimizers, *saved, strict=False)
        ]
        self._fills = [Fill(checkpoint.tables[n], t, t.weight) for n, t in inventory.tables.items()]
        self._fills += [fill for each in self._optimizers for fill in each.fills]
        for stored, _, values in self._fills:
            if any(
                size > 1 and step == 0
                for size, step in zip(values.shape, values.stride(), strict=True)
            ):
                raise ValueError(f"{stored.key} cannot be loaded into an expanded tensor; clone it")
        self._old_rest = copy.deepcopy(inventory.rest)

    def load_rest(self, undo: bool = False) -> None:
        """It runs the user's hooks, which may raise, but is small enough to undo."""
        rest = self._old_rest if undo else self.checkpoint.rest["model"]
        self._inventory.model.load_state_dict(rest, strict=False)

    def _fill(self) -> None:
        while self._fills:
            stored, table, values = self._fills[-1]
            stored.read_into(table, values, self.checkpoint.reader)
            self._fills.pop()
        for each in self._optimizers:
            each.apply()
        for table in self._inventory.tables.values():
            table._finish_loading([each.optimizer for each in self._optimizers])

    def finish(self) -> None:
        """There is no room for the old rows, so after an interrupt or a read error it goes on."""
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


@torch.no_grad()
def load(
    path: str | os.PathLike[str],
    model: torch.nn.Module,
    optimizer: Optimizers = None,
    *,
    group: Group = None,
) -> Any:
    """Loads what `save` wrote, at any world size, into sharded or plain tables. Returns ``extra``.

    Every rank calls it. A checkpoint that is damaged or does not fit raises on all of them, with
    the model and the optimizers untouched.
    """
    peers, optimizers = Peers(group), _as_list(optimizer)
    with contextlib.ExitStack() as stack:

        def check_files() -> storage.Reader:
            stack.enter_context(reading(Path(path)))
            return storage.Reader(Path(path), peers.rank, peers.size)

        reader = peers.together("load", check_files)
        planned = peers.together(
            f"loading {reader.folder.name}", lambda: _Load(Checkpoint(reader), model, optimizers)
        )
        try:
            peers.together("loading the dense layers", planned.load_rest)
        except BaseException:
            planned.load_rest(undo=True)
            raise
        peers.together("loading the tables", planned.finish)
    return planned.checkpoint.rest["extra"]
