"""Saving and loading a model and its optimizers, at any world size.

Tables, and the optimizer state that has their rows, are stored in blocks of rows. Everything else
is rank 0's, in one `torch.save` archive.
"""

import io
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..._table import Table
from ...optim._base import RowOptimizer
from .._peers import Group, Peers
from . import storage
from .inventory import Inventory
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


def _has_rows(value: object, parameter: Tensor, optimizer: Optimizer) -> bool:
    """Whether this piece of state belongs to the parameter's rows, and so moves with them."""
    if not isinstance(value, Tensor):
        return False
    return value.shape == parameter.shape or (
        isinstance(optimizer, RowOptimizer) and value.shape == parameter.shape[:1]
    )


def _collect(
    inventory: Inventory, optimizers: list[Optimizer], extra: object, rank: int
) -> tuple[dict[str, Tensor], dict[str, object]]:
    """The tensors that this rank writes, and the description of all ranks'."""
    tensors: dict[str, Tensor] = {}

    def store(key: str, values: Tensor, table: Table) -> Stored:
        stored = Stored.describing(key, table, values)
        if stored.shards > 1 or rank == 0:
            tensors.update(stored.split(table, values))
        return stored

    tables = {n: store(f"model/{n}", t.weight, t) for n, t in inventory.tables.items()}
    all_slots, described = [], []
    for index, optimizer in enumerate(optimizers):
        groups = [group | {"params": inventory.names_in(group)} for group in optimizer.param_groups]
        slots: dict[str, dict[str, Stored]] = {}
        small: dict[str, dict[str, object]] = {}
        for parameter, state in optimizer.state.items():
            name = inventory.names[parameter]
            for key, value in state.items():
                if name in tables and _has_rows(value, parameter, optimizer):
                    stored = store(f"optimizer{index}/{name}/{key}", value, inventory.tables[name])
                    slots.setdefault(name, {})[key] = stored
                else:
                    small.setdefault(name, {})[key] = value
        all_slots.append(slots)
        described.append({"type": type(optimizer).__name__, "groups": groups, "state": small})
    if rank == 0:
        tensors[_REST] = _pack({"model": inventory.rest, "optimizers": described, "extra": extra})
    return tensors, {"tables": tables, "slots": all_slots}


def save(
    path: str | os.PathLike[str],
    model: torch.nn.Module,
    optimizer: Optimizers = None,
    *,
    extra: object = None,
    group: Group = None,
) -> None:
    """Saves the weights, and the state of one optimizer or of several, in the folder ``path``.

    Every rank calls it, and sees the same file system. If it is killed, the checkpoint that was
    there still loads. ``extra`` holds tensors and plain values, such as a step or a scheduler's
    state dict; rank 0's is saved.
    """
    peers = Peers(group)
    tensors, contents = peers.together(
        "save", lambda: _collect(Inventory(model), _as_list(optimizer), extra, peers.rank)
    )
    peers.meet(f"saving the tables and slots {json.dumps(contents, sort_keys=True)}")
    storage.write(Path(path), tensors, contents, peers)


class Checkpoint:
    """A checkpoint whose files have passed their checks."""

    def __init__(self, path: Path, reader: storage.Reader) -> None:
        self.path, self.reader = path, reader
        self.tables = {name: Stored(*each) for name, each in reader.contents["tables"].items()}
        self.rest = _unpack(reader.read(_REST))

    def _require_same(self, what: str, saved: object, own: object) -> None:
        if saved != own:
            raise ValueError(
                f"the checkpoint {self.path} does not fit: {what} is {saved} there, but {own} here"
            )

    def check_model(self, inventory: Inventory) -> None:
        def describe(value: object) -> str:
            return f"{list(value.shape)} {value.dtype}" if isinstance(value, Tensor) else "present"

        saved = {name: describe(value) for name, value in self.rest["model"].items()}
        saved |= {n: f"a table of {[t.rows, t.width]} {t.dtype}" for n, t in self.tables.items()}
        own = {name: describe(value) for name, value in inventory.rest.items()}
        for name, t in inventory.tables.items():
            own[name] = f"a table of {[t.num_embeddings, t.embedding_dim]} {t.weight.dtype}"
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

    def load_model(self, inventory: Inventory) -> None:
        inventory.model.load_state_dict(self.rest["model"], strict=False)
        for name, table in inventory.tables.items():
            self.tables[name].read_into(table, table.weight, self.reader)

    def load_optimizer(self, inventory: Inventory, index: int, optimizer: Optimizer) -> None:
        """In place, as `load_state_dict` would need a second copy of the tables' state."""
        saved, slots = self.rest["optimizers"][index], self.reader.contents["slots"][index]
        for group, saved_group in zip(optimizer.param_groups, saved["groups"], strict=True):
            group.update(saved_group | {"params": group["params"]})
            for parameter, name in zip(group["params"], saved_group["params"], strict=True):
                old, state = optimizer.state.pop(parameter, {}), {}
                for key, value in saved["state"].get(name, {}).items():
                    if isinstance(value, Tensor) and isinstance(old.get(key), Tensor):
                        value = old[key].copy_(value)
                    elif isinstance(value, Tensor) and key != "step":  # torch keeps that on the CPU
                        value = value.to(parameter.device)
                    state[key] = value
                for key, fields in slots.get(name, {}).items():
                    stored = Stored(*fields)
                    dtype = getattr(torch, stored.dtype.removeprefix("torch."))
                    state[key] = (
                        old[key] if key in old else torch.empty_like(parameter, dtype=dtype)
                    )
                    stored.read_into(inventory.tables[name], state[key], self.reader)
                if state:
                    optimizer.state[parameter] = state
        optimizer.__setstate__({})  # as load_state_dict ends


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
    peers, folder, optimizers = Peers(group), Path(path), _as_list(optimizer)
    reader = peers.together("load", lambda: storage.Reader(folder, peers.rank, peers.size))

    def check() -> tuple[Checkpoint, Inventory]:
        checkpoint, inventory = Checkpoint(folder, reader), Inventory(model)
        checkpoint.check_model(inventory)
        if optimizers:
            checkpoint.check_optimizers(inventory, optimizers)
        if on_meta := [name for parameter, name in inventory.names.items() if parameter.is_meta]:
            raise ValueError(f"{on_meta[0]} is on the meta device; call model.to_empty first")
        return checkpoint, inventory

    checkpoint, inventory = peers.together("matching a checkpoint", check)

    def fill() -> None:
        checkpoint.load_model(inventory)
        for index, each in enumerate(optimizers):
            checkpoint.load_optimizer(inventory, index, each)

    peers.together("reading a checkpoint", fill)
    return checkpoint.rest["extra"]
