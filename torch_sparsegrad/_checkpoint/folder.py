"""A checkpoint's folder, which holds the old checkpoint or the new one at every moment.

`manifest.json` names one `data-*` folder. A save fills a new one, and only then replaces the
manifest. The save holds the file `lock` throughout, so it may delete any other data folder: no
other save or load can be using it.
"""

import contextlib
import errno
import fcntl
import json
import math
import os
import re
import shutil
import time
import uuid
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

from .._base.formats import FORMAT_VERSION

_MANIFEST, _LOCK = "manifest.json", "lock"
_DATA_FOLDER = re.compile(r"data-[0-9a-f]{32}")
_LONGEST_WAIT_SECONDS = 1800
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


class Manifest(NamedTuple):
    data: str  # the name of the data folder
    files: dict[str, int]  # the CRC-32 of each file in the data folder
    contents: Any
    format: int = FORMAT_VERSION


def damaged(path: Path, reason: str) -> RuntimeError:
    return RuntimeError(f"the checkpoint {path} is damaged: {reason}")


def _json_checksum(body: object) -> int:
    return zlib.crc32(json.dumps(body, sort_keys=True).encode())


def read_manifest(path: Path) -> Manifest:
    file = path / _MANIFEST
    if not file.is_file():
        raise FileNotFoundError(f"{path} holds no checkpoint: {file} is missing")
    try:
        manifest = json.loads(file.read_bytes())
        version = manifest["format"]
        if version not in range(1, FORMAT_VERSION + 1):
            raise RuntimeError(
                f"the checkpoint {path} has format {version!r}, but this release reads "
                f"up to format {FORMAT_VERSION}; upgrade torch_sparsegrad"
            )
        if _json_checksum(manifest["body"]) != manifest["checksum"]:
            raise damaged(path, f"{file} fails its checksum")
        return Manifest(**manifest["body"], format=version)
    except (ValueError, KeyError, TypeError) as error:
        raise damaged(path, f"{file} cannot be parsed ({error!r})") from None


def _take_lock(file: IO[bytes], kind: int, group_timeout: float | None) -> None:
    """Waits for the lock, but gives up before the other ranks time out, so that they hear why."""
    seconds = min(_LONGEST_WAIT_SECONDS, (group_timeout or math.inf) / 2)
    deadline = time.monotonic() + seconds
    while True:
        try:
            return fcntl.flock(file, kind | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() > deadline:
                raise TimeoutError(
                    f"another save or load has held {file.name} for {seconds:g} seconds; let it "
                    "finish, or use another folder"
                ) from None
            time.sleep(0.02)


@contextlib.contextmanager
def _locked(file: IO[bytes], kind: int, group_timeout: float | None) -> Iterator[None]:
    """Holds a lock on the file, which the system releases if this process dies.

    On a file system without locks, saves are refused, so a load goes on without the lock.
    """
    try:
        _take_lock(file, kind, group_timeout)
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
        if kind == fcntl.LOCK_EX:
            raise OSError(
                error.errno,
                f"the file system of {file.name} has no flock, without which two saves could "
                "delete each other's files. Mount it with locks (-o flock on Lustre), or save "
                "elsewhere and copy the folder",
            ) from None
    try:
        yield
    finally:
        # Unlock explicitly, or a forked data loader would keep the lock.
        with contextlib.suppress(OSError):
            fcntl.flock(file, fcntl.LOCK_UN)


@contextlib.contextmanager
def reading(path: Path, group_timeout: float | None = None) -> Iterator[None]:
    """Keeps saves waiting during a load. Nothing is written, as the folder may be read-only."""
    if not (path / _LOCK).is_file():
        yield
        return
    with (path / _LOCK).open("rb") as file, _locked(file, fcntl.LOCK_SH, group_timeout):
        yield


def holds_checkpoint(path: Path) -> bool:
    return (path / _MANIFEST).is_file()


def _sync_folder(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _require_ours(file: Path) -> None:
    """Raises if the manifest is another program's.

    A manifest that cannot be parsed counts as a damaged one of ours, which a save may replace.
    """
    try:
        found = json.loads(file.read_bytes())
    except (FileNotFoundError, ValueError):
        return
    if not (isinstance(found, dict) and found.keys() & {"checksum", "body"}):
        raise FileExistsError(f"{file} is not a checkpoint's; save into a folder of its own")


def _data_in_use(path: Path) -> str | None:
    """Returns the data folder that the manifest names, or None if the manifest cannot be read."""
    try:
        return read_manifest(path).data
    except (OSError, RuntimeError):
        return None


def _delete_all_but(path: Path, data: str) -> None:
    with contextlib.suppress(OSError):  # the next save tries again
        for old in list(path.iterdir()):
            if _DATA_FOLDER.fullmatch(old.name) and old.name != data:
                shutil.rmtree(old, ignore_errors=True)


class Draft:
    """A new data folder, which `commit` makes the checkpoint."""

    def __init__(self, path: Path) -> None:
        self.folder, self.is_committed = path / f"data-{uuid.uuid4().hex}", False

    def commit(self, files: dict[str, tuple[int, int]], contents: object) -> None:
        """Makes this draft the checkpoint, and deletes the previous data folder.

        `files` maps the name of each rank's file to the size and checksum that the rank reported.
        """
        path, sizes = self.folder.parent, {f.name: f.stat().st_size for f in self.folder.iterdir()}
        if lacking := [name for name, (size, _) in files.items() if sizes.get(name) != size]:
            raise RuntimeError(
                f"the new checkpoint lacks {lacking[0]}, so {path} stays as it was. Every rank "
                "must save to one folder, on a file system that they share"
            )
        checksums = {name: checksum for name, (_, checksum) in files.items()}
        body = {"data": self.folder.name, "files": checksums, "contents": contents}
        with (self.folder / _MANIFEST).open("w") as file:
            manifest = {"format": FORMAT_VERSION, "checksum": _json_checksum(body), "body": body}
            json.dump(manifest, file)
            file.flush()
            os.fsync(file.fileno())
        _sync_folder(self.folder)
        _sync_folder(path)
        # Set before the rename, or an interrupt just after it would delete the new checkpoint.
        self.is_committed = True
        try:
            (self.folder / _MANIFEST).replace(path / _MANIFEST)
        except OSError:
            # NFS can report an error for a rename that took place.
            self.is_committed = _data_in_use(path) == self.folder.name
            raise
        _sync_folder(path)
        _delete_all_but(path, self.folder.name)


@contextlib.contextmanager
def drafting(path: Path, group_timeout: float | None = None) -> Iterator[Draft]:
    """Waits for other saves and loads, and yields a draft, which is deleted unless committed."""
    path.mkdir(parents=True, exist_ok=True)
    _require_ours(path / _MANIFEST)
    with (path / _LOCK).open("ab") as file, _locked(file, fcntl.LOCK_EX, group_timeout):
        if in_use := _data_in_use(path):  # killed saves may have filled the disk
            _sync_folder(path)
            _delete_all_but(path, in_use)
        draft = Draft(path)
        try:
            draft.folder.mkdir()
            yield draft
        finally:
            if not draft.is_committed:
                shutil.rmtree(draft.folder, ignore_errors=True)
