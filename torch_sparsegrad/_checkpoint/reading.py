"""What a checkpoint holds, and whether that fits a model."""

import functools
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torch import Tensor

from .._base.formats import FORMAT_VERSION, migrations
from .._tables.store import Contents
from ..nn._stack_input import order_difference
from .folder import Manifest, damaged, read_manifest
from .inventory import Inventory
from .tensor_files import TensorFile, file_checksum
from .values import decode


def file_name(rank: int) -> str:
    return f"rank-{rank}.safetensors"


def array_name(table: str, array: str) -> str:
    return table if array == "weight" else f"{table}/{array}"


def check_files(path: Path, rank: int = 0, size: int = 1) -> Manifest:
    """Verifies the checksums of this rank's share of the files, and returns the manifest.

    Open the checkpoint only once this check has passed on every rank.
    """
    manifest = read_manifest(path)
    for name, checksum in sorted(manifest.files.items())[rank::size]:
        if not (file := path / manifest.data / name).is_file():
            raise damaged(path, f"{file} is missing")
        if file_checksum(file) != checksum:
            raise damaged(path, f"{file} fails its checksum")
    return manifest


def open_checkpoint(path: Path, manifest: Manifest) -> "Checkpoint":
    kind = Checkpoint if manifest.format == FORMAT_VERSION else migrations["checkpoint"]
    try:
        return kind(path, manifest)
    except (KeyError, TypeError, ValueError) as error:
        raise damaged(path, f"its manifest does not describe its files ({error!r})") from None


def _outline(value: object) -> str:
    return f"{list(value.shape)} {value.dtype}" if isinstance(value, Tensor) else "present"


def _table_outline(rows: object, width: int, dtype: object) -> str:
    return f"a table of [{rows if isinstance(rows, int) else 'keys'}, {width}] {dtype}"


class Checkpoint:
    """An open checkpoint whose files have passed their checksums.

    The constructor checks that the files hold every row that the manifest describes.
    """

    def __init__(self, path: Path, manifest: Manifest) -> None:
        self.path, contents = path, manifest.contents
        self.tables: dict[str, Any] = contents["tables"]
        self.stacks: dict[str, list[str]] = contents["stacks"]
        self._file_of = functools.cache(lambda r: TensorFile(path / manifest.data / file_name(r)))
        read = functools.cache(self._file_of(0).tensor)
        self.model, self._optimizers, self.extra = (
            decode(contents[part], read) for part in ("model", "optimizers", "extra")
        )
        for name, table in self.tables.items():
            for shard, facts in enumerate(table["shards"]):
                for array in table["arrays"]:
                    ids = facts["lines"] if array == "counters" else table["rows"]
                    rows = (
                        facts["keys"]
                        if ids is None
                        else len(range(shard, ids, len(table["shards"])))
                    )
                    shape = self._file_of(facts["rank"]).shape_of(array_name(name, array))
                    if (
                        not shape
                        or shape[0] != rows
                        or (array == "weight" and shape[1:] != [table["width"]])
                    ):
                        raise damaged(
                            path, f"it lacks the {rows} rows of {array_name(name, array)}"
                        )

    def _read(self, name: str, array: str, shard: int) -> Iterable[Tensor]:
        file = self._file_of(self.tables[name]["shards"][shard]["rank"])
        return file.blocks(array_name(name, array))

    def contents(self, name: str) -> Contents:
        return Contents(self.tables[name]["shards"], functools.partial(self._read, name))

    def optimizers(self, inventory: Inventory) -> list[dict[str, Any]]:
        """Returns the saved optimizers, in the form that `optimizer_state.describe` gives."""
        return self._optimizers

    def require_same(self, what: str, saved: object, own: object) -> None:
        if saved != own:
            raise ValueError(
                f"the checkpoint {self.path} does not fit: {what} is {saved} there, but {own} here"
            )

    def _reshaped_layers(self, inventory: Inventory) -> set[str]:
        """Returns the dense tensors, present on both sides, of each layer that changed shape.

        A layer is skipped whole, as its old bias would not suit its new weight.
        """
        saved, own = self.model, inventory.rest
        layers = {
            name.rpartition(".")[0]
            for name in saved.keys() & own.keys()
            if getattr(saved[name], "shape", None) != getattr(own[name], "shape", None)
        }
        return {name for name in saved.keys() & own.keys() if name.rpartition(".")[0] in layers}

    def check_model(self, inventory: Inventory, strict: bool = True) -> tuple[list[str], set[str]]:
        """Returns the differences that only a strict load refuses, and the tensors to skip."""
        saved = {name: _outline(value) for name, value in self.model.items()}
        saved |= {
            n: _table_outline(t["rows"], t["width"], t["dtype"]) for n, t in self.tables.items()
        }
        own = {name: _outline(value) for name, value in inventory.rest.items()}
        differences = []
        for path in sorted(self.stacks.keys() & inventory.stacks.keys()) if self.model else ():
            if why := order_difference(self.stacks[path], inventory.stacks[path]):
                differences.append(f"in {path or 'the model'}, {why}")
        for name, store in inventory.stores.items():
            rows, before = store.size, self.tables.get(name, {}).get("rows")
            if not strict and isinstance(before, int) and rows is not None and before < rows:
                differences.append(f"{name} keeps its rows from {before} on")
                rows = before
            own[name] = _table_outline(rows, store.weight.shape[1], store.weight.dtype)
        skipped = set() if strict else self._reshaped_layers(inventory)
        for name in sorted(saved.keys() | own.keys()):
            if name in skipped:
                differences.append(f"{name} is skipped, as its layer has another shape")
            elif strict or (name in saved and name in own):
                self.require_same(name, saved.get(name, "missing"), own.get(name, "missing"))
            else:
                differences.append(
                    f"{name} is only in the {'model' if name in own else 'checkpoint'}"
                )
        if strict and differences:
            raise ValueError(f"the checkpoint {self.path} does not fit: {differences[0]}")
        return differences, skipped
