"""A table's gradient: the terms that it sums, and its dense, sparse and deferred forms."""

from . import deferred_ops  # noqa: F401  (registers its handlers)
