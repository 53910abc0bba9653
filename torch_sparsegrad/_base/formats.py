"""The version of what users store, and the hooks by which `_migrations` opens older versions."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

FORMAT_VERSION = 2
migrations: dict[str, Callable[..., Any]] = {}  # by what each one converts

if TYPE_CHECKING:
    from torch.nn import Module as _Base
else:
    _Base = object


class Versioned(_Base):
    """Goes before torch's class among the bases of whatever has changed its pickled attributes."""

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_format": FORMAT_VERSION}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state.pop("_format", None) is None:
            migrations["pickle"](self, state)
        super().__setstate__(state)
