"""Reads the index of torch.distributed.checkpoint, which is a pickle, without running any code."""

import pickle
from pathlib import Path
from typing import Any, NamedTuple

import torch

from .._checkpoint.folder import damaged

_DCP = "torch.distributed.checkpoint"
# The only globals that an index may name, beside torch's dtypes and Size. None of them is imported
# or called.
_ALLOWED = {
    f"{_DCP}.metadata": (
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorStorageMetadata",
        "ChunkStorageMetadata",
        "TensorProperties",
        "_MEM_FORMAT_ENCODING",
    ),
    f"{_DCP}.filesystem": ("_StorageInfo",),
    "torch.serialization": ("_get_layout",),
    "pathlib": ("PosixPath",),
    "pathlib._local": ("PosixPath",),
}


class Entry(NamedTuple):
    """Where a tensor is stored, as an archive of `torch.save`."""

    shape: torch.Size
    file: str
    offset: int
    length: int


class _Record:
    """Stands in for any allowed class, and only keeps its fields."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        self.fields: Any = state


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("torch", "Size"):
            return torch.Size
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if is_dtype or name in _ALLOWED.get(module, ()):
            # A new class each time, as a pickle can modify a class.
            return type("Record", (_Record,), {})
        raise pickle.UnpicklingError(f"it names {module}.{name}, which no checkpoint's index does")


def read_index(folder: Path) -> dict[str, Entry]:
    """Returns where each tensor of the checkpoint is stored, by the tensor's key."""
    with (folder / ".metadata").open("rb") as file:
        try:
            index = _Unpickler(file).load().fields
            shapes = {
                key: each.fields["size"] for key, each in index["state_dict_metadata"].items()
            }
            places = {key.fields["fqn"]: each.fields for key, each in index["storage_data"].items()}
            return {
                key: Entry(shapes[key], place["relative_path"], place["offset"], place["length"])
                for key, place in places.items()
            }
        except (pickle.UnpicklingError, AttributeError, EOFError, KeyError, TypeError) as error:
            raise damaged(folder.parent, f"{file.name} was refused: {error}") from None
