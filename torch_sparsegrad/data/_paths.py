"""From the paths that a user gives to the files that they mean."""

import os
import re
from fnmatch import fnmatchcase
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from pyarrow import fs

_WILDCARD = re.compile(r"[*?[]")


class Stored(NamedTuple):
    """One file, in one of Arrow's file systems."""

    system: Any
    path: str
    size: int


def _files_under(system: Any, folder: str, pattern: tuple[str, ...]) -> list[Stored]:
    """Returns the files that match `pattern`, or lie in a folder that does.

    `**` stands for any depth of folders. Names that start with _ or a dot are skipped unless the
    pattern starts so too, as writers keep their markers and unfinished parts under such names.
    """
    first, *rest = pattern or ("*",)
    found = _files_under(system, folder, tuple(rest)) if first == "**" else []
    for info in system.get_file_info(fs.FileSelector(folder, allow_not_found=True)):
        is_hidden = info.base_name[0] in "_." and info.base_name[0] != first[0]
        if is_hidden or not fnmatchcase(info.base_name, first):
            continue
        if info.type == fs.FileType.Directory:
            found += _files_under(system, info.path, pattern if first == "**" else tuple(rest))
        elif not rest:
            found.append(Stored(system, info.path, info.size))
    return found


def _files_at(given: str) -> list[Stored]:
    if "://" in given:
        system, path = fs.FileSystem.from_uri(given)
    else:
        system, path = fs.LocalFileSystem(), os.path.abspath(os.path.expanduser(given))
    info = system.get_file_info(path)
    if info.type == fs.FileType.File:
        return [Stored(system, path, info.size)]
    if info.type == fs.FileType.Unknown:
        raise ValueError(
            f"{given} is a pipe or a device, which cannot be read twice; save it first"
        )
    parts = PurePosixPath(path).parts
    is_folder = info.type == fs.FileType.Directory
    wild = (i for i, part in enumerate(parts) if _WILDCARD.search(part) and not is_folder)
    fixed = next(wild, len(parts))
    found = _files_under(system, str(PurePosixPath(*parts[:fixed])), parts[fixed:])
    if not found:
        raise FileNotFoundError(f"{given} is no file, and no folder or pattern that has any")
    return found


def _natural_order(file: Stored) -> tuple[list[Any], str]:
    parts = re.split(r"([0-9]+)", file.path)
    return [int(part) if i % 2 else part for i, part in enumerate(parts)], file.path


def find_files(paths: Any) -> list[Stored]:
    """Returns each file that `paths` names once, sorted by path with numbers in numeric order."""
    listed = [paths] if isinstance(paths, (str, os.PathLike)) else list(paths)
    if not listed:
        raise ValueError("paths is empty")
    found = {file.path: file for path in listed for file in _files_at(os.fspath(path))}
    return sorted(found.values(), key=_natural_order)
