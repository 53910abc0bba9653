"""Saving a model and its optimizers, for any world size. docs/checkpoints.md has the format."""

import contextlib
import os
from pathlib import Path
from typing import Any

import torch

from .._ranks.peers import Group, Peers
from .._tables.hash_table import Optimizers, as_list
from .._tables.store import Array
from .folder import drafting
from .inventory import Inventory
from .optimizer_state import describe
from .reading import array_name, file_name
from .tensor_files import write_file
from .values import Encoder


class _Share:
    """This rank's part of a save. If several ranks hold the same rows, the lowest writes them."""

    def __init__(self, model: torch.nn.Module, optimizers: Optimizers, peers: Peers) -> None:
        self.inventory = inventory = Inventory(model)
        inventory.require_memory()
        state: dict[str, dict[str, torch.Tensor]] = {name: {} for name in inventory.tables}
        self.optimizers = []
        for i, optimizer in enumerate(as_list(optimizers)):
            described, slots = describe(inventory, optimizer)
            self.optimizers.append(described)
            for name, own in slots.items():
                state[name] |= {f"optimizer{i}/{key}": values for key, values in own.items()}
        self.arrays = {name: store.arrays(state[name]) for name, store in inventory.stores.items()}
        self.shards, self.tables = {}, {}
        for name, store in inventory.stores.items():
            if store.peers.size > peers.size:
                raise RuntimeError(
                    f"{name} has {store.peers.size} shards, but only {peers.size} rank(s) are "
                    "saving. Every rank must call save, before destroy_process_group"
                )
            self.shards[name] = store.peers.rank, store.facts() | {"rank": peers.rank}
            self.tables[name] = {
                "rows": store.size,
                "width": store.weight.shape[1],
                "dtype": str(store.weight.dtype),
                "arrays": list(self.arrays[name]),
                "shards": store.peers.size,
            }

    def contents(self, everyones: list[dict[str, Any]], peers: Peers, extra: object) -> Any:
        """Sets `own` to the arrays that this rank writes. Rank 0 returns the manifest's contents.

        `everyones` has each rank's `shards`.
        """
        self.own: dict[str, Array] = {}
        for name, table in self.tables.items():
            facts = dict(each[name] for each in reversed(everyones))
            if len(facts) < table["shards"]:
                raise RuntimeError(
                    f"the ranks that are saving lack a shard of {name}; pass a group that has all "
                    "the ranks over which it is sharded"
                )
            table["shards"] = [facts[shard] for shard in range(len(facts))]
            if facts[self.shards[name][0]]["rank"] == peers.rank:
                self.own |= {array_name(name, key): a for key, a in self.arrays[name].items()}
        if peers.rank > 0:
            return None
        rest = {"model": self.inventory.rest, "optimizers": self.optimizers, "extra": extra}
        encoder = Encoder(self.own)
        encoded = {part: encoder.encode(value, part) for part, value in rest.items()}
        return {"tables": self.tables, "stacks": self.inventory.stacks, **encoded}

    def write(self, file: Path) -> tuple[int, int]:
        if not file.parent.is_dir():
            raise FileNotFoundError(
                f"rank 0 has made {file.parent}, but this rank cannot see it. Every rank must save "
                "to one folder, on a file system that they share"
            )
        return write_file(file, self.own)


def save(
    path: str | os.PathLike[str],
    model: torch.nn.Module,
    optimizer: Optimizers = None,
    *,
    extra: object = None,
    group: Group = None,
) -> None:
    """Saves a model's weights, and its optimizers' state, in the folder ``path``.

    Every rank must call this function, and see the same file system. If a save fails or is killed,
    the previous checkpoint in that folder still loads. Saves to one folder take turns.

    Args:
        path: The checkpoint's folder, which is created if need be.
        model: The model, whose tables may be sharded or plain.
        optimizer: An optimizer, several, or None.
        extra: Tensors and plain Python values for `load` to return, such as a step count or a
            scheduler's state dict. Only rank 0's value is saved.
        group: The process group whose ranks are saving, by default the world.
    """
    peers, path = Peers.of_model(model, group), Path(path)
    share = peers.together("save", lambda: _Share(model, optimizer, peers))
    peers.meet(f"saving the tables and slots {share.tables}")
    everyones = peers.gather(share.shards)
    contents = peers.together("collecting", lambda: share.contents(everyones, peers, extra))
    tables = list(share.inventory.tables.values())
    for shard in {t._shard.peers.name: t._shard for t in tables if t._shard}.values():
        shard.audit(tables)
    with contextlib.ExitStack() as stack:
        opening = drafting(path, peers.timeout()) if peers.rank == 0 else contextlib.nullcontext()
        draft = peers.together("creating a checkpoint", lambda: stack.enter_context(opening))
        file = path / peers.gather(draft.folder.name if draft else "")[0] / file_name(peers.rank)
        written = peers.together("writing a checkpoint", lambda: share.write(file))
        files = {file_name(rank): each for rank, each in enumerate(peers.gather(written))}
        peers.together("committing", lambda: draft.commit(files, contents) if draft else None)
