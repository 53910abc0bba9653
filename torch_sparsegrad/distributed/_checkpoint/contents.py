"""What a checkpoint holds, and whether that fits a model."""

import io
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .inventory import Inventory
from .keyed import StoredKeys
from .row_blocks import Stored
from .storage import Reader, load_archive

REST = "rest"  # the archive of all that is no table's rows


def as_file(archive: Tensor) -> io.BytesIO:
    """From a tensor of bytes."""
    data = bytearray(len(archive))
    torch.frombuffer(data, dtype=torch.uint8).copy_(archive)
    return io.BytesIO(data)


def _keyed_in(contents: dict[str, Any]) -> dict[str, StoredKeys]:
    return {name: StoredKeys.parse(each) for name, each in contents.get("keyed", {}).items()}


def blocks_in(contents: dict[str, Any]) -> dict[str, tuple[int, int]]:
    """The shape of every block that a checkpoint with these contents must hold."""
    slots = [
        each for by_table in contents["slots"] for s in by_table.values() for each in s.values()
    ]
    stored = [Stored(*each) for each in (*contents["tables"].values(), *slots)]
    stored += [part for each in _keyed_in(contents).values() for part in each[:2]]
    return {key: shape for each in stored for key, shape in each.shapes().items()}


def _outline(value: object) -> str:
    return f"{list(value.shape)} {value.dtype}" if isinstance(value, Tensor) else "present"


def _table_outline(rows: object, width: int, dtype: object) -> str:
    return f"a table of [{rows if isinstance(rows, int) else 'keys'}, {width}] {dtype}"


class Checkpoint:
    """A checkpoint whose files have passed their checks, and which has all its rows."""

    def __init__(self, reader: Reader) -> None:
        reader.require(blocks_in(reader.contents))
        self.path, self.reader = reader.path, reader
        self.tables = {name: Stored(*each) for name, each in reader.contents["tables"].items()}
        self.keyed = _keyed_in(reader.contents)
        self.rest = load_archive(as_file(reader.read(REST)), reader.path)

    def _require_same(self, what: str, saved: object, own: object) -> None:
        if saved != own:
            raise ValueError(
                f"the checkpoint {self.path} does not fit: {what} is {saved} there, but {own} here"
            )

    def _reshaped_layers(self, inventory: Inventory) -> set[str]:
        """The dense tensors that both sides have, of a layer in which any has another shape.

        A layer is skipped whole, as its old bias would not suit its new weight.
        """
        saved, own = self.rest["model"], inventory.rest
        layers = {
            name.rpartition(".")[0]
            for name in saved.keys() & own.keys()
            if getattr(saved[name], "shape", None) != getattr(own[name], "shape", None)
        }
        return {name for name in saved.keys() & own.keys() if name.rpartition(".")[0] in layers}

    def check_model(self, inventory: Inventory, strict: bool = True) -> tuple[list[str], set[str]]:
        """Returns the differences that only a strict load refuses, and the tensors to skip."""
        saved = {name: _outline(value) for name, value in self.rest["model"].items()}
        saved |= {n: _table_outline(t.rows, t.width, t.dtype) for n, t in self.tables.items()}
        own = {name: _outline(value) for name, value in inventory.rest.items()}
        differences = []
        for name, table in inventory.tables.items():
            rows = None if table._is_keyed else table.num_embeddings
            before = self.tables[name].rows if name in self.tables else None
            if not strict and isinstance(before, int) and rows is not None and before < rows:
                differences.append(f"{name} keeps its rows from {before} on")
                rows = before
            own[name] = _table_outline(rows, table.embedding_dim, table._parameter().dtype)
        skipped = set() if strict else self._reshaped_layers(inventory)
        for name in sorted(saved.keys() | own.keys()):
            if name in skipped:
                differences.append(f"{name} is skipped, as its layer has another shape")
            elif strict or (name in saved and name in own):
                self._require_same(name, saved.get(name, "missing"), own.get(name, "missing"))
            else:
                differences.append(
                    f"{name} is only in the {'model' if name in own else 'checkpoint'}"
                )
        return differences, skipped

    def check_optimizers(
        self, inventory: Inventory, optimizers: list[Optimizer], strict: bool
    ) -> None:
        saved = self.rest["optimizers"]
        kinds = [type(optimizer).__name__ for optimizer in optimizers]
        self._require_same("the list of optimizers", [each["type"] for each in saved], kinds)
        for each, optimizer in zip(saved, optimizers, strict=True) if strict else ():
            own = [inventory.names_in(group) for group in optimizer.param_groups]
            self._require_same(
                f"what {each['type']} trains", [g["params"] for g in each["groups"]], own
            )
