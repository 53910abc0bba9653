"""Lets many threads call a model, or one change it."""

import threading
from collections.abc import Callable
from typing import Any

from .commit import commit
from .torch_internals import never_compiled


class Gate:
    """A waiting writer holds new readers back, so a busy server cannot starve it."""

    def __init__(self) -> None:
        self._door, self._one_has_left = threading.Lock(), threading.Event()
        self._readers: set[int] = set()

    @never_compiled
    def read(self, work: Callable[..., Any], arguments: Any, options: Any) -> Any:
        if (thread := threading.get_ident()) in self._readers:
            return work(*arguments, **options)
        try:
            with self._door:
                self._readers.add(thread)
            return work(*arguments, **options)
        finally:
            self._readers.discard(thread)
            if self._door.locked():
                self._one_has_left.set()

    def write(self, change: Callable[[], object]) -> None:
        """Commits it, once the calls that are under way have ended."""
        with self._door:
            self._one_has_left.clear()
            while self._readers - {threading.get_ident()}:
                self._one_has_left.wait()
                self._one_has_left.clear()
            commit(change)
