"""A checkpoint's folder: named tensors, replaced atomically and checked before they are read.

`manifest.json` names one `data-*` folder, which torch.distributed.checkpoint wrote, and has the
CRC-32 of each file in it. A save fills a new folder, and only then replaces the manifest.
"""

import contextlib
import functools
import json
import os
import re
import shutil
import uuid
import warnings
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .._peers import Peers

FORMAT_VERSION = 1
_MANIFEST = "manifest.json"
_DATA_FOLDER = re.compile(r"data-[0-9a-f]{32}")


@contextlib.contextmanager
def _dcp() -> Iterator[Any]:
    import torch.distributed.checkpoint as dcp  # slow to import

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
        try:
            yield dcp
        except dcp.CheckpointException as error:  # not an Exception, so callers would miss it
            raise RuntimeError(f"torch.distributed.checkpoint failed: {error}") from error


def _file_checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            checksum = zlib.crc32(block, checksum)
    return checksum


def _json_checksum(body: Any) -> int:
    return zlib.crc32(json.dumps(body, sort_keys=True).encode())


def _sync_folder(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _commit(path: Path, body: dict[str, Any]) -> None:
    draft = path / body["data"] / _MANIFEST
    with draft.open("w") as file:
        json.dump({"format": FORMAT_VERSION, "checksum": _json_checksum(body), "body": body}, file)
        file.flush()
        os.fsync(file.fileno())
    _sync_folder(draft.parent)
    draft.replace(path / _MANIFEST)
    _sync_folder(path)
    for old in path.iterdir():
        if _DATA_FOLDER.fullmatch(old.name) and old.name != body["data"]:
            shutil.rmtree(old, ignore_errors=True)


def write(path: Path, tensors: dict[str, Tensor], contents: Any, peers: Peers) -> None:
    """Each rank gives its own tensors. `contents` is rank 0's description of all, for JSON."""
    folder = path / peers.gather(f"data-{uuid.uuid4().hex}")[0]
    peers.together("creating a checkpoint", lambda: folder.mkdir(parents=True, exist_ok=True))
    with _dcp() as dcp:
        # With one file a rank, the writer keeps a copy of every tensor until it ends.
        writer = dcp.FileSystemWriter(folder, single_file_per_rank=False, per_thread_copy_ahead=0)
        dcp.save(tensors, storage_writer=writer, process_group=peers.group, no_dist=peers.size == 1)
    names = peers.gather(sorted(os.listdir(folder)) if peers.rank == 0 else [])[0]
    share = peers.together(
        "checking a new checkpoint",
        lambda: {name: _file_checksum(folder / name) for name in names[peers.rank :: peers.size]},
    )
    files = {name: checksum for each in peers.gather(share) for name, checksum in each.items()}
    body = {"data": folder.name, "files": files, "contents": contents}
    peers.together(
        "committing a checkpoint", lambda: _commit(path, body) if peers.rank == 0 else None
    )


class Reader:
    """The ranks share out the checking of the files: use it only after all have built theirs."""

    def __init__(self, path: Path, rank: int = 0, size: int = 1) -> None:
        self._path = path
        body = self._read_manifest()
        self.contents, self._folder = body["contents"], path / body["data"]
        for name, checksum in sorted(body["files"].items())[rank::size]:
            file = self._folder / name
            if not file.is_file():
                raise self._damaged(f"{file} is missing")
            if _file_checksum(file) != checksum:
                raise self._damaged(f"{file} fails its checksum")

    def _damaged(self, reason: str) -> RuntimeError:
        return RuntimeError(f"the checkpoint {self._path} is damaged: {reason}")

    def _read_manifest(self) -> Any:
        file = self._path / _MANIFEST
        if not file.is_file():
            raise FileNotFoundError(f"{self._path} holds no checkpoint: {file} is missing")
        try:
            manifest = json.loads(file.read_bytes())
            version = manifest["format"]
            if version != FORMAT_VERSION:
                raise RuntimeError(
                    f"the checkpoint {self._path} has format {version!r}, but this release reads "
                    f"format {FORMAT_VERSION}; upgrade torch_sparsegrad"
                )
            intact = _json_checksum(manifest["body"]) == manifest["checksum"]
        except (ValueError, KeyError, TypeError) as error:
            raise self._damaged(f"{file} cannot be parsed ({error!r})") from None
        if not intact:
            raise self._damaged(f"{file} fails its checksum")
        return manifest["body"]

    @functools.cached_property
    def _files(self) -> Any:
        with _dcp() as dcp:
            reader = dcp.FileSystemReader(self._folder)
            metadata = reader.read_metadata()
        reader.read_metadata = lambda *args, **kwargs: metadata  # or each block would parse it
        return reader

    def read(self, key: str) -> Tensor:
        entry = self._files.read_metadata().state_dict_metadata[key]
        tensors = {key: torch.empty(entry.size, dtype=entry.properties.dtype, device="cpu")}
        with _dcp() as dcp:
            dcp.load(tensors, storage_reader=self._files, no_dist=True)
        return tensors[key]
