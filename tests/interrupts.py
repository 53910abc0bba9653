"""Simulates Ctrl-C at a chosen line of the package."""

import contextlib
import itertools
import os
import signal
import sys

import torch

import torch_sparsegrad as tsg
from torch_sparsegrad._tables.hash_index import changing_keys

# torch's optimizer module is traced too, because our loads call it and it also changes state.
TRACED = (os.path.dirname(tsg.__file__), torch.optim.Optimizer.step.__code__.co_filename)


def interrupted(action, position):
    """Runs `action`, and sends SIGINT just before the traced line number `position`.

    Returns False if the action ended before it had run that many lines.
    """
    lines, sent, tracer = itertools.count(), [], sys.gettrace()
    # A process that was started in the background ignores SIGINT, so install Python's handler.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)

    def on_line(frame, event, argument):
        if event == "line" and next(lines) == position:
            sent.append(frame.f_lineno)
            signal.raise_signal(signal.SIGINT)
        return on_line

    sys.settrace(lambda frame, *_: on_line if frame.f_code.co_filename.startswith(TRACED) else None)
    try:
        action()
        assert not sent, "the interrupt was lost"
    except KeyboardInterrupt:
        pass
    finally:
        sys.settrace(tracer)
        torch.set_grad_enabled(True)  # torch's own context manager may have been cut short
        signal.signal(signal.SIGINT, before)
        # A tracer can raise between a `with` block and its exit, where Python never runs a real
        # signal handler. That would leave this lock held.
        with contextlib.suppress(RuntimeError):
            changing_keys.release()
    return bool(sent)
