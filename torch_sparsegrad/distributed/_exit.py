"""Lets gloo's threads finish before Python shuts down.

A collective returns before its worker thread has released the tensors, for which that thread needs
the GIL. If the thread is still waiting for the GIL when shutdown begins, the process aborts.
`destroy_process_group` does not prevent the abort, because the threads live while anything holds
the group. DistributedDataParallel holds it, and so do the modules that building an optimizer
imports. torch has no call that waits for the threads.
"""

import atexit
import contextlib
import re
import time
from pathlib import Path

_PAUSE_SECONDS, _MOST_PAUSES = 0.01, 500
_WORKER_STATE = re.compile(rb"\(pt_gloo_runloop\) (\w)")
_ASLEEP = b"S"


def _worker_states() -> set[bytes]:
    """Returns the states of gloo's worker threads, as Linux reports them.

    Reading the files releases the GIL, which wakes a worker that is waiting for it.
    """
    states: set[bytes] = set()
    with contextlib.suppress(OSError):
        for thread in Path("/proc/self/task").iterdir():
            with contextlib.suppress(OSError):  # the thread has just ended
                states.update(_WORKER_STATE.findall((thread / "stat").read_bytes()))
    return states


@atexit.register
def _wait_for_gloo() -> None:
    """Waits until all of gloo's workers are asleep.

    A worker that waits for another rank is asleep too, so a lost rank does not delay the exit.
    """
    if not _worker_states():
        return
    for _ in range(_MOST_PAUSES):
        time.sleep(_PAUSE_SECONDS)
        if _worker_states() <= {_ASLEEP}:
            return
