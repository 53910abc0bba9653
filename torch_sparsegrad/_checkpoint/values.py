"""Encodes tensors and plain Python values as JSON, in a form whose decoding cannot run code.

Lists, strings, finite numbers, bools and None stay as they are. Anything else becomes an object
with one key, which names its type. A tensor is stored separately, and the JSON has its name.
"""

import base64
import collections
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._base.torch_internals import coo_parts
from .._tables.store import Array
from .tensor_files import CODES

_MAPPINGS = {k.__name__: k for k in (dict, collections.OrderedDict, collections.Counter)}
_SEQUENCES = {kind.__name__: kind for kind in (tuple, set, frozenset, torch.Size)}
_WRITTEN_AS_TEXT = {kind.__name__: kind for kind in (float, complex, torch.device)}
_DTYPES = {str(each): each for each in vars(torch).values() if type(each) is torch.dtype}
_BUILDERS: dict[str, Callable[[Any], object]] = {
    **_MAPPINGS,
    **_SEQUENCES,
    **_WRITTEN_AS_TEXT,
    "bytes": base64.b64decode,
    "bytearray": lambda text: bytearray(base64.b64decode(text)),
    "dtype": _DTYPES.__getitem__,
    "complex tensor": torch.view_as_complex,
    "sparse tensor": lambda parts: torch.sparse_coo_tensor(*parts, check_invariants=True),
}


class Encoder:
    """Encodes values, and adds each distinct tensor to `arrays`, named by its path of keys."""

    def __init__(self, arrays: dict[str, Array]) -> None:
        self._arrays = arrays
        self._names: dict[object, str] = {}

    def encode(self, value: Any, path: str) -> Any:
        kind, name = type(value), type(value).__name__
        if value is None or kind in (bool, int, str) or (kind is float and math.isfinite(value)):
            return value
        if isinstance(value, Tensor):
            return self._encode_tensor(value.detach(), path)
        if kind in _MAPPINGS.values():
            pairs = [
                [self.encode(k, path), self.encode(v, f"{path}/{k}")] for k, v in value.items()
            ]
            return {name: pairs}
        if kind is list or kind in _SEQUENCES.values():
            items = [self.encode(each, f"{path}/{i}") for i, each in enumerate(value)]
            return items if kind is list else {name: items}
        if kind in (bytes, bytearray):
            return {name: base64.b64encode(value).decode()}
        if kind in _WRITTEN_AS_TEXT.values() or kind is torch.dtype:
            return {name: str(value)}
        raise TypeError(
            f"a checkpoint holds tensors and plain Python values, but {path} is a "
            f"{kind.__module__}.{name}; save its state dict, or its fields"
        )

    def _encode_tensor(self, tensor: Tensor, path: str) -> Any:
        if tensor.is_sparse:
            return {"sparse tensor": self.encode([*coo_parts(tensor), list(tensor.shape)], path)}
        if tensor.is_complex():
            return {"complex tensor": self.encode(torch.view_as_real(tensor.resolve_conj()), path)}
        if tensor.layout != torch.strided or tensor.dtype not in CODES or tensor.is_meta:
            raise TypeError(
                f"{path} is {tensor.dtype} with the layout {tensor.layout} on {tensor.device}, "
                "which safetensors cannot hold; convert it"
            )
        identity = tensor.data_ptr(), tensor.device, tensor.dtype, tensor.shape, tensor.stride()
        if identity not in self._names:
            while path in self._arrays:
                path += "+"
            self._names[identity], self._arrays[path] = path, Array(tensor)
        return {"tensor": self._names[identity]}


def decode(encoded: Any, read_tensor: Callable[[str], Tensor]) -> Any:
    if isinstance(encoded, list):
        return [decode(each, read_tensor) for each in encoded]
    if not isinstance(encoded, dict):
        return encoded
    ((kind, parts),) = encoded.items()
    parts = decode(parts, read_tensor)
    if kind in _MAPPINGS:
        parts = dict(parts)  # a Counter would count the pairs
    return read_tensor(parts) if kind == "tensor" else _BUILDERS[kind](parts)
