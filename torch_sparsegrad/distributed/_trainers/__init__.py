"""Sharded training inside Lightning and Accelerate. Neither is imported until it is asked for."""

import sys
from typing import Any

from . import patches
from .accelerate import shard_for_accelerate
from .lightning import strategy_class

__all__ = ["lightning_strategy", "shard_for_accelerate"]


def _package_in_use() -> str:
    """Returns the imported Lightning package, preferring one whose LightningModule is extended."""

    def is_extended(package: str) -> bool:
        kinds = sys.modules[package].LightningModule.__subclasses__()
        return any(not kind.__module__.startswith(package) for kind in kinds)

    imported = [package for package in patches.LIGHTNING_PACKAGES if package in sys.modules]
    return max(imported, key=is_extended, default=patches.LIGHTNING_PACKAGES[0])


def lightning_strategy(
    *, min_rows: int = 0, average_gradients: bool = True, package: str | None = None, **options: Any
) -> Any:
    """A strategy for Lightning's ``Trainer``: its ``DDPStrategy``, with sharded tables.

    It calls `shard` on the module before the optimizers are built. ``gradient_clip_val`` takes the
    norm of the whole model. A checkpoint is a folder as `save` writes one, and resumes at any world
    size. ``options`` are those of ``DDPStrategy``. ``package`` is the Trainer's,
    ``"lightning.pytorch"`` or ``"pytorch_lightning"``; by default, the one that the program uses.
    ``min_rows`` and ``average_gradients`` are as for `shard`.
    """
    if package not in (None, *patches.LIGHTNING_PACKAGES):
        raise ValueError(f"package is {package!r}, but must be in {patches.LIGHTNING_PACKAGES}")
    return strategy_class(package or _package_in_use())(min_rows, average_gradients, options)
