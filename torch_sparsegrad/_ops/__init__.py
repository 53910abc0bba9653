"""What torch needs from Python for each op: its fake kernel and its gradient."""

from . import (  # noqa: F401  (each registers itself)
    collection,
    compact,
    csr,
    deferred_ops,
    lookup,
    optimizers,
    ragged,
    segment,
    sharding,
    slices,
    tracing,
    variant,
)
