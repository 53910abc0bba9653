"""Prints docs/api.md from the docstrings."""

import inspect
import re
import textwrap
from collections.abc import Iterator
from typing import Any

import torch_sparsegrad as tsg

_MODULES: tuple[Any, ...] = (tsg, tsg.data, tsg.features, tsg.nn, tsg.optim, tsg.metrics)
_MODULES += (tsg.sparsecore, tsg.distributed, tsg.serving)
_HOOKS = {"extra_repr", "get_extra_state", "set_extra_state", "add_param_group", "count", "index"}


def members(cls: type) -> Iterator[tuple[str, Any]]:
    """Yields the class's public methods and properties that this package defines."""
    ours = [base for base in cls.__mro__ if base.__module__.startswith("torch_sparsegrad")]
    names = dict.fromkeys(name for base in ours for name in vars(base))
    for name in names:
        if not name.startswith("_") and name not in _HOOKS:
            member = getattr(cls, name)
            if callable(member) or isinstance(member, property):
                yield name, member


def public_objects() -> Iterator[tuple[str, Any]]:
    for module in _MODULES:
        prefix = module.__name__.replace("torch_sparsegrad", "tsg")
        for name in module.__all__:
            if not inspect.ismodule(found := getattr(module, name)):
                yield f"{prefix}.{name}", found


def signature(function: Any) -> str:
    """Returns the parameters' names and defaults, without their types."""
    if isinstance(function, property):
        return ""
    found = inspect.signature(
        function.__init__
        if inspect.isclass(function) and not issubclass(function, tuple)
        else function
    )
    bare = [p.replace(annotation=p.empty) for p in found.parameters.values() if p.name != "self"]
    return str(inspect.Signature(bare))


def _markdown(docstring: str) -> str:
    paragraphs = []
    for paragraph in docstring.split("\n\n"):
        if paragraph.startswith(">>>"):
            paragraphs.append(f"```pycon\n{paragraph}\n```")
        elif paragraph.startswith("Args:"):
            listed = textwrap.dedent(paragraph.removeprefix("Args:\n")).replace("\n    ", "\n  ")
            paragraphs.append(
                re.sub(r"^(\w+):", r"- `\1`:", listed, flags=re.MULTILINE).replace("``", "`")
            )
        else:
            paragraphs.append(paragraph.replace("``", "`"))
    return "\n\n".join(paragraphs)


def reference() -> str:
    parts = [
        "# API reference",
        "`make docs` writes this page from the docstrings. `tsg` is `torch_sparsegrad`.",
        "```pycon\n>>> import torch_sparsegrad as tsg\n>>> tsg.nn.Embedding(10, 4).weight.shape\n"
        "torch.Size([10, 4])\n```",
    ]
    for name, found in public_objects():
        call = textwrap.fill(
            name.rsplit(".", 1)[1] + signature(found), 100, subsequent_indent="    "
        )
        parts += [f"## {name}", f"```text\n{call}\n```", _markdown(inspect.getdoc(found) or "")]
        if inspect.isclass(found):
            lines = [
                f"- `{member_name}{signature(member)}`: "
                + " ".join(_markdown(inspect.getdoc(member) or "").split())
                for member_name, member in members(found)
            ]
            parts += ["\n".join(lines)] if lines else []
    return "\n\n".join(parts)


if __name__ == "__main__":
    print(reference())
