"""Writes a package: one safetensors file with a compiled program and the tensors that it reads.

The program takes those tensors as inputs, so a change can write to them or put longer ones in
their place. csrc/serving/services.cpp reads the file.
"""

import contextlib
import json
import os
import platform
import tempfile
import uuid
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor

from .._base.digests import as_bytes, seal
from .._base.torch_internals import compile_package, load_package, pytree, sizes_from_zero
from .._checkpoint.tensor_files import write_file
from .._ranks.wrappers import unwrapped
from .._tables.store import Array
from ..features import Encoder
from ..nn import compact
from ..nn._parts import describe_parts, outline_of, parts_of, printable_names
from ._signature import Conditions

_PACKAGE_FORMAT = 1
# An error inside the compiler's own parallel loops would end the process.
_SETTINGS: dict[str, object] = {"cpp.threads": 1}
if platform.machine() == "x86_64":  # by default AOTInductor targets only this processor
    _SETTINGS |= {"cpp.simdlen": 256, "cpp.march": "x86-64-v3"}


class _PackedBatch:
    """Stands in for a batch of raw rows while the model is exported."""

    def __init__(self, text: Tensor, splits: Tensor) -> None:
        self.packed = text, splits

    def _refuse(self, *arguments: object) -> NoReturn:
        raise TypeError(
            "the model reads its batch outside its encoder, but a package has only the encoder's "
            "cells; pass whatever else it needs as tensors beside the batch"
        )

    __getitem__ = __len__ = __iter__ = _refuse


def _try_out(model: torch.nn.Module, arguments: Sequence[Any]) -> tuple[Any, int | None, Any]:
    """Calls the model once, to find out which argument it gives to an encoder.

    Returns the result, that argument's position and the encoder. The last two are None if no
    encoder reads an argument. The hooks stay on the encoders, to unwrap a `_PackedBatch` later.
    """
    found: list[tuple[int, Any]] = []

    def note(encoder: Any, given: tuple[Any, ...]) -> Any:
        if given and isinstance(given[0], _PackedBatch):
            return given[0].packed
        found.extend((i, encoder) for i, each in enumerate(arguments) if given and each is given[0])
        return None

    for encoder in (each for each in model.modules() if isinstance(each, Encoder)):
        encoder.register_forward_pre_hook(note)
    result = model(*arguments)
    if len({(i, tuple(encoder._uses.items())) for i, encoder in found}) > 1:
        raise ValueError(
            "the model's encoders read different columns, but a package takes one kind of row; "
            "give all the features to one Encoder"
        )
    return result, *(found[0] if found else (None, None))


class _Program(torch.nn.Module):
    """The model as a function of two flat lists: its inputs, and its parameters and buffers."""

    model: Any
    encoder: Any  # or None

    def __init__(self, model: torch.nn.Module, arguments: tuple[Any, ...]) -> None:
        super().__init__()
        vars(self)["model"] = model  # not as a child, whose tensors would become constants
        self.state = dict(model.named_parameters()) | dict(model.named_buffers())
        result, self.rows_at, vars(self)["encoder"] = _try_out(model, arguments)
        self.results, self.out_tree = pytree.tree_flatten(result)
        if not self.results or not all(isinstance(each, Tensor) for each in self.results):
            raise TypeError("the model must return tensors, or lists or dicts of them")
        at = self.rows_at
        self.takes_batch = at is not None and not isinstance(arguments[at], Tensor)
        if at is not None and self.takes_batch:
            arguments = (*arguments[:at], *self.encoder.pack(arguments[at]), *arguments[at + 1 :])
        named, self.in_tree = pytree.tree_flatten_with_path(arguments)
        self.inputs = {f"inputs{pytree.keystr(p)}": v for p, v in named if isinstance(v, Tensor)}
        self.constants = {i: v for i, (_, v) in enumerate(named) if not isinstance(v, Tensor)}
        for value in self.constants.values():
            if not isinstance(value, (bool, int, float, str, type(None))):
                raise TypeError(
                    f"example_inputs has a {type(value).__name__} that no encoder reads, but may "
                    "have only tensors, ragged tensors, their lists and dicts, and constants"
                )

    def forward(self, tensors: list[Tensor], state: list[Tensor]) -> list[Tensor]:
        given, count = iter(tensors), self.in_tree.num_leaves
        leaves = [self.constants[i] if i in self.constants else next(given) for i in range(count)]
        arguments = list(self.in_tree.unflatten(leaves))
        if self.rows_at is not None and self.takes_batch:
            both = slice(self.rows_at, self.rows_at + 2)
            arguments[both] = [_PackedBatch(*arguments[both])]
        own = dict(zip(self.state, state, strict=True))
        results = pytree.tree_leaves(torch.func.functional_call(self.model, own, (*arguments,)))
        return [each.clone() for each in results]  # a view of a weight would follow later changes


def _compile(program: _Program, growing: set[int]) -> tuple[Tensor, dict[str, Tensor]]:
    """Returns the compiled code, and the conditions on its inputs' sizes."""
    # Copy the inputs, or the exporter would treat a tensor that is passed twice as one input.
    inputs = [
        each.detach().clone(memory_format=torch.contiguous_format)
        for each in program.inputs.values()
    ]
    state, any_size = list(program.state.values()), torch.export.Dim.AUTO
    shapes = (
        [dict.fromkeys(range(each.dim()), any_size) for each in inputs],
        [{0: any_size} if id(each) in growing else None for each in state],
    )
    # The exporter fixes a size of 0 or 1 by default, so a shorter tensor that may grow is traced
    # with 2 rows. The exporter reads none of the values.
    stand_ins = [
        each.new_empty(2, *each.shape[1:])
        if id(each) in growing and len(each) < 2
        else each.detach().contiguous()
        for each in state
    ]
    has_one_example = any(each.shape[:1] == (1,) for each in program.results)
    is_tiny = has_one_example or any(each.dim() and len(each) <= 1 for each in inputs)
    tracing = sizes_from_zero() if is_tiny else contextlib.nullcontext()
    with tracing, tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.filterwarnings("ignore", category=FutureWarning)  # torch warns of its own calls
        exported = torch.export.export(program, (inputs, stand_ins), dynamic_shapes=shapes)
        conditions = Conditions(exported, list(program.inputs), has_one_example)
        compile_package(exported, path := os.path.join(folder, "program.pt2"), _SETTINGS)
        # Run the program once now, as the loader supports fewer kinds of op argument than the
        # compiler does.
        load_package(path, 1)([*inputs, *(each.detach().contiguous() for each in state)])
        code = torch.frombuffer(bytearray(Path(path).read_bytes()), dtype=torch.uint8)
    for (name, own), traced in zip(program.state.items(), conditions.others, strict=True):
        if id(own) in growing and not conditions.is_open(traced):
            raise ValueError(
                f"the model depends on the length of {name}, which changes may alter; read that "
                "tensor only through its table's lookups"
            )
    return code, conditions.listed()


def _as_texts(texts: Iterable[str]) -> Tensor:
    return as_bytes("".join(f"{each}\0" for each in texts))


def _numbered(name: str, tensors: Iterable[Tensor]) -> dict[str, Tensor]:
    return {f"{name}/{i}": each.detach() for i, each in enumerate(tensors)}


def _describe_calls(program: _Program) -> dict[str, Tensor]:
    encoder, model = program.encoder, program.model
    for_python = {
        "inputs": pytree.treespec_dumps(program.in_tree),
        "outputs": pytree.treespec_dumps(program.out_tree),
        "constants": list(program.constants.items()),
        "rows_at": program.rows_at,
        "uses": encoder._uses if encoder else {},
    }
    # The command's model also has the header and separator of its log, for servers that are sent
    # whole rows.
    has_row = encoder and all(hasattr(model, name) for name in ("separator", "header"))
    examples = (each.new_empty([0] * each.dim()).zero_() for each in program.inputs.values())
    return _numbered("input", examples) | {
        "inputs": _as_texts(program.inputs),
        "columns": _as_texts(encoder.columns if encoder else ()),
        "row": _as_texts((model.separator, *model.header) if has_row else ()),
        "python": _as_texts([json.dumps(for_python)]),
    }


def _write_whole(path: Path, tensors: dict[str, Tensor]) -> None:
    """Writes the file atomically, so that a server reads either the old file or the new one."""
    draft = path.with_name(f".unfinished-{uuid.uuid4().hex}")
    try:
        write_file(draft, {name: Array(each) for name, each in tensors.items()})
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def require_torch_for_packages() -> None:
    # Before 2.13, AOTInductor's code ignores a custom op's error, and goes on without the op's
    # results. It also has no setting for the processors to compile for.
    if torch.__version__ < "2.13":
        raise RuntimeError(
            f"saving a package needs torch 2.13 or later, but torch {torch.__version__} is "
            "installed, whose compiled code would go on after a bad id or cell; upgrade torch, or "
            "serve the model with TorchScript"
        )


@torch.inference_mode(False)
@torch.no_grad()
def save(model: torch.nn.Module, example_inputs: Any, path: str | os.PathLike[str]) -> None:
    """Compiles ``model`` with AOTInductor into one file, a package, for `load` or the C++ server.

    The package is for CPUs, and on x86-64 for all that have AVX2. Saving needs torch 2.13 or later
    and a C++ compiler. Loading needs no compiler.

    Args:
        model: The model to serve. Its tables are compacted on the way. To store their rows in
            another ``dtype``, pass the result of `nn.compact`.
        example_inputs: The arguments of one call as a tuple, or the only argument. The package
            takes any batch size from 1, and any other size that the model leaves open. If an
            argument is a batch that the model gives to its `features.Encoder`, the package takes
            raw rows there.
        path: The file to write, in a folder that exists.
    """
    require_torch_for_packages()
    if (path := Path(path)).is_dir() or not path.parent.is_dir():
        raise ValueError(f"path is {str(path)!r}, but must name a file in a folder that exists")
    is_one = not isinstance(example_inputs, (tuple, list))
    arguments = (example_inputs,) if is_one else tuple(example_inputs)
    moved = [pytree.tree_map_only(Tensor, Tensor.cpu, each) for each in arguments]
    served = compact(unwrapped(model)).cpu()
    parts, program = parts_of(served), _Program(served, tuple(moved))
    state = list(program.state.values())
    fields = describe_parts(parts, [part.digest() for part in parts], state)
    held = [own for part in parts if (own := part.holding()).may_grow]
    code, conditions = _compile(program, {id(t) for h in held for t in (h.rows, h.indexes[-1])})
    package = _describe_calls(program) | _numbered("state", state)
    package |= _numbered("condition", conditions.values()) | {"conditions": _as_texts(conditions)}
    package |= {"program": code, "part names": _as_texts(printable_names(parts))}
    numbers = {"parts": fields, "outline": [outline_of(parts)], "num_read": [len(program.state)]}
    package |= {n: torch.tensor(v, dtype=torch.int64, device="cpu") for n, v in numbers.items()}
    _write_whole(path, seal(package, "package", _PACKAGE_FORMAT))
