"""What torch needs from Python for each op: its fake kernel and its gradient."""

from . import compact, csr, lookup, optimizers, ragged, segment, sharding, slices, tracing, variant

__all__ = [
    "compact",
    "csr",
    "lookup",
    "optimizers",
    "ragged",
    "segment",
    "sharding",
    "slices",
    "tracing",
    "variant",
]
