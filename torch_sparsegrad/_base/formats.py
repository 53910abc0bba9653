"""The version of the stored formats, and the hooks by which `_migrations` reads older ones."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

FORMAT_VERSION = 2
# Filled by `_migrations`. The key names what a function converts, such as "pickle".
migrations: dict[str, Callable[..., Any]] = {}

if TYPE_CHECKING:
    from torch.nn import Module as _Base
else:
    _Base = object


class Versioned(_Base):
    """A mixin that records the format version in pickles, and migrates pickles that lack one.

    Any module whose pickled attributes differ between formats lists it before torch's class among
    its bases.
    """

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_format": FORMAT_VERSION}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state.pop("_format", None) is None:
            migrations["pickle"](self, state)
        super().__setstate__(state)
