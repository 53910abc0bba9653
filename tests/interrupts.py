"""Ctrl-C at a chosen line of the package."""

import contextlib
import itertools
import os
import signal
import sys

import torch

import torch_sparsegrad as tsg
from torch_sparsegrad._tables.hash_index import changing_keys

# torch's part of a load runs within ours, and changes state too.
TRACED = (os.path.dirname(tsg.__file__), torch.optim.Optimizer.step.__code__.co_filename)


def interrupted(action, position):
    """Sends SIGINT just before the line at this position. Returns whether there is such a line."""
    lines, sent, tracer = itertools.count(), [], sys.gettrace()
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background run ignores it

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
        # A tracer can raise between a `with` block and its exit, where Python runs no handler.
        with contextlib.suppress(RuntimeError):
            changing_keys.release()
    return bool(sent)
