"""Keeps signals from interrupting a change to a model's state.

Callers check and allocate everything first, and then do all their writes inside `commit`.
"""

# The public `signal` module converts each handler to an enum, which would slow a small optimizer
# step by a tenth.
from _signal import SIGALRM, SIGHUP, SIGINT, SIGTERM, SIGUSR1, SIGUSR2, getsignal, signal
from collections.abc import Callable
from typing import Any, TypeVar

Result = TypeVar("Result")

# Ctrl-C, and the signals whose handlers job schedulers and trainers use to save or to stop.
_HELD = (SIGINT, SIGTERM, SIGHUP, SIGUSR1, SIGUSR2, SIGALRM)


def commit(change: Callable[..., Result], *arguments: Any) -> Result:
    """Returns `change(*arguments)`. Python's signal handlers wait until it has finished.

    A handler runs between any two lines of the main thread. It would stop a change half way by
    raising KeyboardInterrupt, or would save a half-changed model. Commits may nest.
    """
    handlers: dict[int, Any] = {}
    arrived: list[tuple[int, object]] = []
    is_changing = True

    def hold(number: int, frame: object) -> None:
        if is_changing:
            arrived.append((number, frame))
        else:  # another signal's handler raised before this signal's was restored
            handlers[number](number, frame)

    try:
        try:
            for number in _HELD:
                if callable(handler := getsignal(number)):
                    handlers[number] = handler
                    signal(number, hold)
        except ValueError:  # this is not the main thread, so no handler can interrupt it
            handlers.clear()
        return change(*arguments)
    finally:
        try:
            for number, handler in handlers.items():
                signal(number, handler)
        finally:
            is_changing = False
            for number, frame in arrived:
                handlers[number](number, frame)
