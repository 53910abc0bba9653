"""Sharded training inside Lightning and Accelerate. Neither is imported until it is asked for."""

from typing import Any

from .accelerate import shard_for_accelerate

__all__ = ["lightning_strategy", "shard_for_accelerate"]


def lightning_strategy(*, min_rows: int = 0, average_gradients: bool = True, **options: Any) -> Any:
    """A strategy for Lightning's ``Trainer``: its ``DDPStrategy``, with sharded tables.

    It calls `shard` on the module before the optimizers are built. ``gradient_clip_val`` takes the
    norm of the whole model. A checkpoint is a folder as `save` writes one, and resumes at any world
    size. ``options`` are those of ``DDPStrategy``.
    """
    from .lightning import ShardedStrategy

    return ShardedStrategy(min_rows, average_gradients, options)
