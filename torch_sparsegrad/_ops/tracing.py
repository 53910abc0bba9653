"""Lets torch.jit.trace record the ops that take lists of strings, flags or optional tensors.

Its own recorder refuses those lists, but it does record a call of a scripted function.
"""

import functools
import hashlib
from collections.abc import Callable

from torch import Tensor

from .._base.library import ops, registrations
from .._base.torch_internals import arguments_of, script_text


@functools.cache
def _script(signature_and_body: str) -> Callable[..., object]:
    name = f"call_{hashlib.sha256(signature_and_body.encode()).hexdigest()[:16]}"
    return script_text(name, f"def {name}{signature_and_body}")


def _record(name: str, *args: object) -> object:
    tensors: list[Tensor] = []

    def spell(value: object) -> str:
        if isinstance(value, Tensor):
            tensors.append(value)
            return f"t{len(tensors) - 1}"
        return f"[{', '.join(map(spell, value))}]" if isinstance(value, list) else repr(value)

    schema = arguments_of(getattr(ops, name).default)
    typed = [
        f"torch.jit.annotate({each.type}, {spell(value)})"
        for each, value in zip(schema, args, strict=False)
    ]
    parameters = ", ".join(f"t{i}" for i in range(len(tensors)))
    call = f"torch.ops.torch_sparsegrad.{name}({', '.join(typed)})"
    return _script(f"({parameters}):\n    return {call}\n")(*tensors)


for _name in (
    "embedding_bag_collection",
    "compact_embedding_bag_collection",
    "embedding_stack",
    "compact_embedding_stack",
    "join_features",
    "cross",
    "convert_to_csr",
    "ragged_tensor_to_variant_gradient",
):
    registrations.impl(_name, functools.partial(_record, _name), "Tracer")
