"""Which parameters are embedding tables, for the optimizers, which see no modules."""

import weakref
from typing import Any

from torch import Tensor

# Modules enter in __new__, which copies and unpickled ones pass through too. A mark on the
# parameter would be lost whenever torch replaces it.
tables: "weakref.WeakSet[Any]" = weakref.WeakSet()
sharded_tables: "weakref.WeakSet[Any]" = weakref.WeakSet()


def is_table(parameter: Tensor) -> bool:
    return any(getattr(table, "weight", None) is parameter for table in list(tables))


def shard_groups() -> dict[Tensor, Any]:
    """The process group of each parameter that is one of several ranks' parts of a table."""
    built = [table for table in list(sharded_tables) if hasattr(table, "weight")]
    return {table.weight: table._peers.group for table in built if table._peers.size > 1}
