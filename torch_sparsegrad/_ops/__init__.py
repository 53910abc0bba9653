"""The parts of each op that are registered from Python: its fake kernel and its gradient."""

from . import (  # noqa: F401  (each registers itself)
    compact,
    csr,
    features,
    hash_index,
    lookup,
    ragged,
    segment,
    sharding,
    slices,
    stack,
    update,
    variant,
)
