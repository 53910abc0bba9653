"""Lets torch.jit.trace record the ops that its own recorder refuses, or gets wrong.

The recorder refuses lists of strings, bools or optional tensors. It also records every int argument
as a constant, even `batch.shape[0]`, which is a tensor during tracing. It does record a call of a
scripted function, so each such op is wrapped in one, which converts that tensor to an int at each
run.
"""

import functools
import hashlib
import math
import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor

from .._base.library import ops, registrations
from .._base.torch_internals import arguments_as_written, arguments_of, results_of, script_text

_REFUSED_LISTS = ("List[str]", "List[bool]", "List[Optional")


@functools.cache
def _script(signature_and_body: str) -> Callable[..., object]:
    name = f"call_{hashlib.sha256(signature_and_body.encode()).hexdigest()[:16]}"
    return script_text(name, f"def {name}{signature_and_body}")


def _record(name: str, *args: object, **kwargs: object) -> object:
    op, tensors = getattr(ops, name), []

    def spell(value: object, written: Any) -> str:
        """Returns TorchScript source for one argument, and adds its tensors to `tensors`.

        `value` is the argument as the dispatcher converted it, and `written` as the caller gave it.
        """
        if isinstance(value, list):
            is_alike = isinstance(written, (list, tuple)) and len(written) == len(value)
            items = map(spell, value, written if is_alike else value)
            return f"[{', '.join(items)}]"
        if isinstance(value, Tensor):
            tensors.append(value)
            return f"t{len(tensors) - 1}"
        if isinstance(written, Tensor) and isinstance(value, (int, float)):
            return f"{type(value).__name__}({spell(written, written)})"
        is_finite = not isinstance(value, float) or math.isfinite(value)
        return repr(value) if is_finite else f"float('{value}')"

    names = [each.name for each in arguments_of(op.default)]
    given = dict(zip(names, args, strict=False)) | kwargs
    as_written = arguments_as_written(op, sys._getframe(1))
    typed = []
    for each in arguments_of(op.default):
        # The dispatcher leaves out a final argument that equals its default.
        if each.name in given or each.name in as_written:
            value = given.get(each.name, each.default_value)
            text = spell(value, as_written.get(each.name))
            typed.append(f"{each.name}=torch.jit.annotate({each.type}, {text})")
    parameters = ", ".join(f"t{i}" for i in range(len(tensors)))
    call = f"torch.ops.torch_sparsegrad.{name}({', '.join(typed)})"
    return _script(f"({parameters}):\n    return {call}\n")(*tensors)


def trace_through_script(name: str) -> None:
    """Makes torch.jit.trace record the op through a scripted function, if its arguments need that.

    Ops without results are skipped, because a trace drops them. So are private ops: a trace keeps
    none that takes a size.
    """
    op = getattr(ops, name).default
    kinds = [str(each.type) for each in arguments_of(op)]
    needs_it = any("int" in kind or kind.startswith(_REFUSED_LISTS) for kind in kinds)
    if needs_it and results_of(op) and not name.startswith("_"):
        registrations.impl(name, functools.partial(_record, name), "Tracer")
