"""Saving a model and its optimizers, for any world size.

Tables, and the optimizer state that has their rows, are stored in blocks of rows. Everything else
is rank 0's, in one `torch.save` archive.
"""

import io
import json
import os
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..._table import Table
from ...nn._eviction import Optimizers, as_list
from .._peers import Group, Peers
from .._tampering import audit_before_saving
from . import storage
from .contents import REST, blocks_in
from .inventory import Inventory
from .keyed import Census, StoredKeys
from .optimizer_state import describe
from .row_blocks import Stored


def _pack(rest: object) -> Tensor:
    buffer = io.BytesIO()
    torch.save(rest, buffer)
    buffer.seek(0)
    if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(buffer):
        raise TypeError(f"a checkpoint holds tensors and plain Python values, but got {unsafe}")
    return torch.frombuffer(buffer.getbuffer(), dtype=torch.uint8)


class _Collector:
    """Gathers the tensors that this rank writes, and describes those of all ranks."""

    def __init__(self, inventory: Inventory, peers: Peers) -> None:
        self.tensors: dict[str, Tensor] = {}
        self._inventory, self._peers, keyed = inventory, peers, inventory.keyed()
        own = {name: Census.of(table) for name, table in keyed.items()}
        peers.meet(f"saving the hash tables {list(keyed)}")
        everyones = peers.gather(own) if keyed else []
        self._census = {
            table: [each[name] for each in everyones[: table._own_rows().step]]
            for name, table in keyed.items()
        }

    def _store(
        self, prefix: str, name: str, values: Tensor, table: Table, rows: int | None = None
    ) -> Stored:
        own, peers = table._own_rows(), self._peers
        if own.step > peers.size:
            raise RuntimeError(
                f"{name} has {own.step} shards, but only {peers.size} rank(s) are saving. "
                "Every rank must call save, before destroy_process_group"
            )
        whole = [c.rows for c in self._census[table]] if table._is_keyed else table.num_embeddings
        stored = Stored.describing(
            f"{prefix}/{name}", values, whole if rows is None else rows, own.step
        )
        if own.step > 1 or peers.rank == 0:
            self.tensors.update(stored.split(values, own.start))
        return stored

    def _store_keys(self, name: str, table: Any) -> StoredKeys:
        index, (lines, _) = table._row_index, table._counter_layout()
        by_row = self._store("keys", name, index.by_row(), table)
        counters = self._store("counters", name, table._counters, table, lines)
        facts = table.seed, index.now, table.min_count
        return StoredKeys(by_row, counters, self._census[table], *facts)

    def collect(self, optimizers: list[Optimizer], extra: object) -> dict[str, Any]:
        inventory = self._inventory
        inventory.require_memory()
        tables = {n: self._store("model", n, t.weight, t) for n, t in inventory.tables.items()}
        described = [
            describe(inventory, optimizer, partial(self._store, f"optimizer{index}"))
            for index, optimizer in enumerate(optimizers)
        ]
        if self._peers.rank == 0:
            small = [each for each, _ in described]
            rest = {"model": inventory.rest, "optimizers": small, "extra": extra}
            self.tensors[REST] = _pack(rest)
        keyed = {name: self._store_keys(name, table) for name, table in inventory.keyed().items()}
        return {"tables": tables, "slots": [slots for _, slots in described], "keyed": keyed}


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
    peers = Peers.of_model(model, group)
    inventory = peers.together("save", lambda: Inventory(model))
    collector = _Collector(inventory, peers)
    contents = peers.together(
        "collecting a checkpoint", lambda: collector.collect(as_list(optimizer), extra)
    )
    described = contents | {"keyed": list(contents["keyed"])}  # replicas may differ in their seeds
    peers.meet(f"saving the tables and slots {json.dumps(described, sort_keys=True)}")
    audit_before_saving(inventory.tables.values(), peers)
    storage.write(Path(path), collector.tensors, contents, blocks_in(contents), peers)
