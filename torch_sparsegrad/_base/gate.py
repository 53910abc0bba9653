"""A readers-writer lock: many threads may call a served model, or one thread may change it."""

import threading
from collections.abc import Callable
from typing import Any

from .commit import commit
from .torch_internals import never_compiled


class Gate:
    """A readers-writer lock. A waiting writer blocks new readers, so it cannot be starved."""

    def __init__(self) -> None:
        self._door, self._one_has_left = threading.Lock(), threading.Event()
        self._readers: set[int] = set()

    @never_compiled
    def read(self, work: Callable[..., Any], arguments: Any, options: Any) -> Any:
        """Returns `work(*arguments, **options)`, run under the read lock. Reads may nest."""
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
        """Waits for other threads' reads to finish, and then runs `change` inside `commit`."""
        with self._door:
            self._one_has_left.clear()
            while self._readers - {threading.get_ident()}:
                self._one_has_left.wait()
                self._one_has_left.clear()
            commit(change)
