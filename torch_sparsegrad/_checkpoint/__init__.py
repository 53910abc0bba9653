"""Checkpoints that open at any world size, for training or for serving."""

from .loading import load
from .saving import save
from .serving import load_for_serving

__all__ = ["load", "load_for_serving", "save"]
