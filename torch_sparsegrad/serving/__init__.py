"""Models for servers: compiled packages that take changes, and copies for ONNX."""

from ._package import save
from ._served import Served, load
from ._torch_ops import to_torch

__all__ = ["Served", "load", "save", "to_torch"]
