"""Generates calls of every op, each with its float64 result and with ways to make it invalid."""

from . import (
    csr,
    encoder,
    features,
    hash_index,
    lookup,
    plans,
    ragged,
    sharding,
    stack,
    stored,
    updates,
)
from .sample import MAKERS, Draw, Sample

__all__ = [
    "MAKERS",
    "Draw",
    "Sample",
    "csr",
    "encoder",
    "features",
    "hash_index",
    "lookup",
    "plans",
    "ragged",
    "sharding",
    "stack",
    "stored",
    "updates",
]
