"""The optimizers' in-place ops."""

from typing import Any

from .registration import fake


@fake("_ftrl_", "_adagrad_")
def _(*args: Any) -> None:
    return None
