"""Named tensors in a checkpoint's data folder, as torch.distributed.checkpoint stores them."""

import contextlib
import functools
import io
import os
import pickle
import warnings
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .._peers import Peers
from .folder import damaged, drafting, read_manifest
from .index import Entry, read_index

Shapes = Mapping[str, Sequence[int]]


@contextlib.contextmanager
def _dcp() -> Iterator[Any]:
    import torch.distributed.checkpoint as dcp  # slow to import

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
        try:
            yield dcp
        except dcp.CheckpointException as error:  # not an Exception, so callers would miss it
            raise min(error.failures.items())[1][0] from None


def _system_error(error: BaseException) -> OSError | None:
    """torch.save reports a full disk as an unexpected position, while it handles the real error."""
    if isinstance(error, OSError):
        return error
    return None if error.__context__ is None else _system_error(error.__context__)


def _write_tensors(folder: Path, tensors: dict[str, Tensor], peers: Peers) -> None:
    with _dcp() as dcp:

        class Writer(dcp.FileSystemWriter):  # type: ignore[name-defined]
            def write_data(self, *args: object) -> object:
                try:
                    return super().write_data(*args)
                except (OSError, RuntimeError) as error:
                    if (cause := _system_error(error)) and cause.errno:
                        raise OSError(cause.errno, cause.strerror, str(folder)) from None
                    raise

        # With one file a rank, the writer keeps a copy of every tensor until it ends.
        writer = Writer(folder, single_file_per_rank=False, per_thread_copy_ahead=0)
        with peers.on_own_device():
            dcp.save(
                tensors, storage_writer=writer, process_group=peers.group, no_dist=peers.size == 1
            )


def _file_checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            checksum = zlib.crc32(block, checksum)
    return checksum


def _first_lack(folder: Path, index: dict[str, Entry], needed: Shapes) -> str | None:
    """What is missing, of the tensors that are needed and of their files."""
    for key, shape in needed.items():
        if key not in index or list(index[key].shape) != list(shape):
            return f"{key}, of shape {list(shape)}"
    return min({entry.file for entry in index.values()} - set(os.listdir(folder)), default=None)


def write(
    path: Path, tensors: dict[str, Tensor], contents: object, needed: Shapes, peers: Peers
) -> None:
    """Each rank gives its own tensors. The rest is rank 0's account of all, `contents` for JSON."""
    with contextlib.ExitStack() as stack:
        draft = peers.together(
            "creating a checkpoint",
            lambda: (
                stack.enter_context(drafting(path, peers.timeout())) if peers.rank == 0 else None
            ),
        )
        folder = path / peers.gather(draft.folder.name if draft else "")[0]
        _write_tensors(folder, tensors, peers)

        def list_files() -> list[str]:
            if draft and (lack := _first_lack(folder, read_index(folder), needed)):
                raise RuntimeError(
                    f"the new checkpoint lacks {lack}, so {path} stays as it was. Every rank that "
                    "holds a shard must save, to one folder on a file system that they share"
                )
            return sorted(os.listdir(folder)) if draft else []

        names = peers.gather(peers.together("listing a new checkpoint", list_files))[0]
        share = peers.together(
            "checking a new checkpoint",
            lambda: {n: _file_checksum(folder / n) for n in names[peers.rank :: peers.size]},
        )
        files = {name: checksum for each in peers.gather(share) for name, checksum in each.items()}
        peers.together(
            "committing a checkpoint", lambda: draft.commit(files, contents) if draft else None
        )


def load_archive(archive: io.BytesIO, path: Path) -> Any:
    """`torch.load`, of tensors and plain values alone, so that no file can run code."""
    try:
        return torch.load(archive, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise RuntimeError(
            f"the checkpoint {path} holds more than tensors and plain values, and loading it could "
            "run code. If you trust it, allow those classes by torch.serialization.add_safe_globals"
        ) from error


class Reader:
    """The ranks share out the checking of the files: use it only after all have built theirs."""

    def __init__(self, path: Path, rank: int = 0, size: int = 1) -> None:
        self.path, manifest = path, read_manifest(path)
        self.contents, self.folder = manifest.contents, path / manifest.data
        for name, checksum in sorted(manifest.files.items())[rank::size]:
            file = self.folder / name
            if not file.is_file():
                raise damaged(path, f"{file} is missing")
            if _file_checksum(file) != checksum:
                raise damaged(path, f"{file} fails its checksum")

    @functools.cached_property
    def _index(self) -> dict[str, Entry]:
        return read_index(self.folder)

    def require(self, needed: Shapes) -> None:
        if lack := _first_lack(self.folder, self._index, needed):
            raise damaged(self.path, f"it lacks {lack}")

    def read(self, key: str) -> Tensor:
        entry = self._index[key]
        with (self.folder / entry.file).open("rb") as file:
            file.seek(entry.offset)
            archive = io.BytesIO(file.read(entry.length))
        tensor = load_archive(archive, self.path)
        if not isinstance(tensor, Tensor) or tensor.shape != entry.shape:
            raise damaged(self.path, f"{key} is no tensor of shape {list(entry.shape)}")
        return tensor
