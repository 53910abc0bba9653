"""Files in the safetensors format, written and read a block at a time.

The safetensors package takes whole tensors, which a hash table or a GPU would have to copy, and
cannot checksum what it writes. A file is the length of a JSON header, the header, and the tensors.
"""

import ctypes
import itertools
import json
import math
import os
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor

from .._tables.store import Array, block_rows

CODES = {
    **{torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"},
    **{torch.float8_e4m3fn: "F8_E4M3", torch.float8_e5m2: "F8_E5M2", torch.bool: "BOOL"},
    **{getattr(torch, f"int{bits}"): f"I{bits}" for bits in (8, 16, 32, 64)},
    **{getattr(torch, f"uint{bits}"): f"U{bits}" for bits in (8, 16, 32, 64)},
}
_DTYPES = {code: dtype for dtype, code in CODES.items()}


def bytes_of(tensor: Tensor) -> memoryview:
    """Returns a view of a contiguous CPU tensor's memory. The tensor must outlive the view."""
    if not tensor.nbytes:  # its address may be null, at which zlib would restart a checksum
        return memoryview(b"")
    return memoryview((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())).cast("B")


def write_file(path: Path, arrays: Mapping[str, Array]) -> tuple[int, int]:
    """Writes the arrays, and returns the file's size and CRC-32.

    Wider dtypes are written first, so that every tensor is aligned.
    """
    header, end = {}, 0
    for name, array in sorted(arrays.items(), key=lambda item: -item[1].values.itemsize):
        span = [end, end := end + math.prod(array.shape()) * array.values.itemsize]
        header[name] = {
            "dtype": CODES[array.values.dtype],
            "shape": array.shape(),
            "data_offsets": span,
        }
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    checksum = zlib.crc32(start := len(text).to_bytes(8, "little") + text)
    try:
        with path.open("wb") as file:
            file.write(start)
            for block in itertools.chain.from_iterable(arrays[name].blocks() for name in header):
                on_host = block.cpu().resolve_neg().contiguous()
                checksum = zlib.crc32(bytes_of(on_host), checksum)
                file.write(bytes_of(on_host))
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:  # a failed write does not name its file
        raise OSError(error.errno, error.strerror, str(path)) if error.errno else error from None
    return len(start) + end, checksum


def file_checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            checksum = zlib.crc32(block, checksum)
    return checksum


class TensorFile:
    """Reads a safetensors file, which must already have passed its checksum."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with path.open("rb", buffering=0) as file:
            size = int.from_bytes(file.read(8), "little")
            self._start, self._header = 8 + size, json.loads(file.read(min(size, 1 << 30)))

    def shape_of(self, name: str) -> list[int] | None:
        return self._header[name]["shape"] if name in self._header else None

    def _read(self, name: str, shape: list[int], skipped: int) -> Tensor:
        entry = self._header[name]
        tensor = torch.empty(shape, dtype=_DTYPES[entry["dtype"]], device="cpu")
        with self.path.open("rb", buffering=0) as file:
            file.seek(self._start + entry["data_offsets"][0] + skipped * tensor.itemsize)
            missing = bytes_of(tensor)
            while missing:
                if not (count := file.readinto(missing)):
                    raise OSError(f"{self.path} ends inside {name}")
                missing = missing[count:]
        return tensor

    def tensor(self, name: str) -> Tensor:
        return self._read(name, self._header[name]["shape"], 0)

    def blocks(self, name: str) -> Iterator[Tensor]:
        rows, *row = shape = self._header[name]["shape"]
        for first in range(0, rows, size := block_rows(shape)):
            yield self._read(name, [min(size, rows - first), *row], first * math.prod(row))
