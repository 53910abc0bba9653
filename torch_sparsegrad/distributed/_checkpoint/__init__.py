"""Checkpoints that open at any world size, for training or for serving."""

from .serving import load_for_serving
from .training import load, save

__all__ = ["load", "load_for_serving", "save"]
