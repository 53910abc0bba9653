"""Preserves a user's hooks, attributes and overrides when a table is bypassed or replaced."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch.nn import Module

from .._base.torch_internals import call_hooks, forward_hooks, is_saved_buffer

# The attributes that this package's modules register. They are not carried over, because a
# replacement has its own or needs none.
_OURS = (
    "weight",
    "weights",
    "_kinds",
    "_is_read",
    "parametrizations",
    "tables",
    "_row_index",
    "_first_row",
    "_bound",
    "__jit_ignored_attributes__",
    *("rows", "coarse", "fine", "source_digest", "_like", "matrices"),
)


def _has_own_forward(module: Module) -> bool:
    kind = type(module)
    inherited = kind.forward.__module__.startswith("torch_sparsegrad.")
    return not inherited or kind.__call__ is not Module.__call__ or "forward" in vars(module)


def must_be_called(module: Module) -> bool:
    """Returns whether the module has hooks or its own `forward`, which a bypass would skip."""
    return any(call_hooks(module)) or _has_own_forward(module)


def require_replaceable(path: str, module: Module) -> None:
    if _has_own_forward(module):
        raise TypeError(
            f"{path or 'model'} is a {type(module).__name__} with a forward of its own, which its "
            "replacement would lack; move that code into a module that holds it as an attribute"
        )
    if "weight" in vars(module):
        raise TypeError(
            f"the weight of {path or 'model'} is computed by a hook, as pruning's is; make it "
            "permanent first, with torch.nn.utils.prune.remove or the like"
        )


def carry_over(old: Module, new: Module, memo: dict[int, Any]) -> None:
    """Copies to `new` the forward hooks of `old`, and any attributes that a user has added."""
    vars(new).update(copy.deepcopy(forward_hooks(old), memo))
    for name, buffer in old.named_buffers(recurse=False):
        if name not in _OURS:
            new.register_buffer(name, copy.deepcopy(buffer, memo), is_saved_buffer(old, name))
    added = {**vars(old), **dict(old.named_parameters(recurse=False)), **dict(old.named_children())}
    for name, value in added.items():
        if name not in _OURS and not hasattr(new, name):
            setattr(new, name, copy.deepcopy(value, memo))


def copy_with(model: Module, replacements: Mapping[Any, Module | torch.Tensor]) -> Any:
    """Returns a deep copy of `model` in which each key of `replacements` is swapped for its value.

    The replaced modules and tensors are never copied.
    """
    memo: dict[int, Any] = {id(old): new for old, new in replacements.items()}
    for old, new in replacements.items():
        if isinstance(new, Module):
            carry_over(old, new, memo)
    return copy.deepcopy(model, memo)
