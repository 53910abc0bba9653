"""A table's gradient: its terms, and the forms that it takes in `.grad`."""

from . import deferred_ops  # noqa: F401  (registers its handlers)
