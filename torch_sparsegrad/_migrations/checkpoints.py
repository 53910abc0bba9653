"""Checkpoints of format 1: blocks of rows as torch.distributed.checkpoint stores tensors."""

import io
import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .._checkpoint.folder import Manifest, damaged
from .._checkpoint.inventory import Inventory
from .._checkpoint.reading import Checkpoint
from .._checkpoint.tensor_files import bytes_of
from .dcp_index import read_index


def _blocks(stored: list[Any], shard: int) -> dict[str, list[int]]:
    """Returns the name and shape of each block of one shard.

    For a hash table, `stored` has a row count for each shard in place of the table's total.
    """
    key, rows, width, _, shards, size = stored
    count = len(range(shard, rows, shards)) if isinstance(rows, int) else rows[shard]
    firsts = range(0, count if width else 0, size)
    return {f"{key}/shard{shard}/row{first}": [min(size, count - first), width] for first in firsts}


class CheckpointOfFormat1(Checkpoint):
    def __init__(self, path: Path, manifest: Manifest) -> None:
        self.path, self._folder, contents = path, path / manifest.data, manifest.contents
        self._index, self._slots = read_index(self._folder), contents["slots"]
        self.tables, self.stacks, self._stored = {}, {}, {}
        for name, stored in contents["tables"].items():
            _, rows, width, dtype, shards, _ = stored
            arrays = {"weight": stored}
            facts: list[dict[str, int]] = [{}] * shards
            for i, slots in enumerate(self._slots):
                arrays |= {f"optimizer{i}/{key}": s for key, s in slots.get(name, {}).items()}
            if keyed := contents.get("keyed", {}).get(name):
                arrays["by_row"], arrays["counters"], counts, seed, now, min_count = keyed
                shared = {"seed": seed, "now": now, "min_count": min_count, "lines": keyed[1][1]}
                facts = [shared | {"end": e, "keys": k, "refused": r} for e, k, r in counts]
            self._stored[name] = arrays
            self.tables[name] = {"rows": None if keyed else rows, "width": width, "dtype": dtype}
            self.tables[name]["shards"] = facts
            for key, shape in (
                b for a in arrays.values() for s in range(shards) for b in _blocks(a, s).items()
            ):
                if key not in self._index or list(self._index[key].shape) != shape:
                    raise damaged(path, f"it lacks {key}, of shape {shape}")
        archive = self._tensor("rest")
        rest = self._unpickle(bytes_of(archive))
        self.model, self._optimizers, self.extra = rest["model"], rest["optimizers"], rest["extra"]

    def _unpickle(self, archive: Any) -> Any:
        try:
            return torch.load(io.BytesIO(archive), map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            raise RuntimeError(
                f"the checkpoint {self.path} holds more than tensors and plain values, and loading "
                "it could run code. If you trust it, allow those classes by "
                "torch.serialization.add_safe_globals"
            ) from error

    def _tensor(self, key: str) -> Tensor:
        entry = self._index[key]
        with (self._folder / entry.file).open("rb") as file:
            file.seek(entry.offset)
            tensor = self._unpickle(file.read(entry.length))
        if not isinstance(tensor, Tensor) or tensor.shape != entry.shape:
            raise damaged(self.path, f"{key} is no tensor of shape {list(entry.shape)}")
        return tensor.contiguous()

    def _read(self, name: str, array: str, shard: int) -> Iterator[Tensor]:
        """Returns one shard's array in blocks, as the current format would have stored it.

        Format 1 stored a hash table's free rows too, which are dropped here. It stored state that
        has one number for each row as a column.
        """
        stored = self._stored[name]
        blocks = map(self._tensor, _blocks(stored.get(array) or stored["by_row"], shard))
        if "by_row" not in stored or array == "counters":
            return blocks
        none = torch.empty(0, 2, dtype=torch.int64, device="cpu")
        keys, last_seen = torch.cat(
            [none, *map(self._tensor, _blocks(stored["by_row"], shard))]
        ).t()
        rows = (last_seen >= 0).nonzero()[:, 0]
        if array not in stored:
            return iter([{"keys": keys[rows], "rows": rows, "last_seen": last_seen[rows]}[array]])
        used = (last_seen >= 0).split(stored[array][-1])
        return (block[own] for block, own in zip(blocks, used, strict=False))

    def optimizers(self, inventory: Inventory) -> list[dict[str, Any]]:
        """Returns the saved optimizers, with each stack's Parameter renamed after its tables.

        Format 1 named such a Parameter by its position in the stack. So an optimizer with several
        parameter groups loads only if the stacked tables are still in the same order.
        """
        names = {name: inventory.names_of(each) for each, name in inventory.names.items()}
        orders = [
            [name for name in own if name in other]
            for own, other in ((self.tables, inventory.tables), (inventory.tables, self.tables))
        ]
        is_stacked = {name for key, parts in names.items() if parts != [key] for name in parts}
        if any(len(each["groups"]) > 1 for each in self._optimizers):
            stacked = [[name for name in order if name in is_stacked] for order in orders]
            self.require_same("the order of the stacked tables, which its rates go by,", *stacked)
        return [
            {
                "type": each["type"],
                "groups": [
                    group
                    | {"params": [n for key in group["params"] for n in names.get(key, [key])]}
                    for group in each["groups"]
                ],
                "state": {n: s for key, s in each["state"].items() for n in names.get(key, [key])},
                "slots": {
                    name: {
                        key: getattr(torch, s[3].removeprefix("torch.")) for key, s in own.items()
                    }
                    for name, own in slots.items()
                },
            }
            for each, slots in zip(self._optimizers, self._slots, strict=True)
        ]
