"""Runs a package in Python. include/torch_sparsegrad/server.h does the same in C++."""

import json
import os
import re
import tempfile
import threading
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .._base.gate import Gate
from .._base.library import serving_services
from .._base.torch_internals import direct_call, load_package, pytree
from .._checkpoint.tensor_files import bytes_of
from ..features._plan import Use
from ..nn._changes import require_changes

_check_inputs = direct_call(serving_services.check_inputs.default)
_CALLS_AT_ONCE = 2  # torch holds the GIL while a program runs, so more would only wait


class Served:
    """A loaded package, as `load` returns it. Call it like the model, from any number of threads.

    ``columns`` lists the columns that the model's encoder reads, and is empty if it has no encoder.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        os.stat(path)  # for Python's own error about a missing file
        code, *handles, self._state, self._num_read, self.columns, _, (described,) = (
            serving_services.open_package(os.fspath(path))
        )
        self._signature, self._receiver = handles
        calls = json.loads(described)
        self._inputs, self._outputs = map(
            pytree.treespec_loads, (calls["inputs"], calls["outputs"])
        )
        self._constants, self._rows_at = dict(calls["constants"]), calls["rows_at"]
        self._uses = {column: Use(use) for column, use in calls["uses"].items()}
        self._is_flat = (
            self._inputs.num_nodes == self._inputs.num_leaves + 1 and not self._constants
        )
        self._gate, self._applying = Gate(), threading.Lock()
        with tempfile.NamedTemporaryFile(suffix=".pt2") as file:
            file.write(bytes_of(code))
            file.flush()
            self._program = load_package(file.name, _CALLS_AT_ONCE)

    def __call__(self, *inputs: Any) -> Any:
        """Runs the model on inputs that are arranged like the examples given to `save`.

        The two results of `features.Encoder.pack` may take the place of a batch of raw rows.
        """
        at = self._rows_at
        if at is not None and at < len(inputs) and not isinstance(inputs[at], Tensor):
            from ..features._cells import pack

            inputs = (*inputs[:at], *pack(inputs[at], self._uses), *inputs[at + 1 :])
        with torch.inference_mode():
            checked = _check_inputs(self._signature, self._tensors_in(inputs))
            results = self._gate.read(self._run, (checked,), {})
        return results[0] if self._outputs.is_leaf() else self._outputs.unflatten(results)

    def _tensors_in(self, inputs: tuple[Any, ...]) -> Any:
        if self._is_flat and all(type(each) is Tensor for each in inputs):
            return inputs
        try:
            leaves = self._inputs.flatten_up_to(inputs)
        except ValueError as error:
            raise ValueError(f"the inputs are not arranged as the examples were: {error}") from None
        for i, leaf in enumerate(leaves):
            if i not in self._constants and not isinstance(leaf, Tensor):
                raise TypeError(
                    f"an input is a {type(leaf).__name__}, where the example had a tensor"
                )
            if i in self._constants and repr(leaf) != repr(self._constants[i]):
                raise ValueError(
                    f"an input is {leaf!r}, but the package was compiled for {self._constants[i]!r}"
                )
        return [leaf for i, leaf in enumerate(leaves) if i not in self._constants]

    def _run(self, inputs: list[Tensor]) -> list[Tensor]:
        try:
            return self._program(inputs + self._state[: self._num_read])
        except RuntimeError as error:
            raise RuntimeError(re.split(r"\nException raised from", str(error))[0]) from None

    @torch.inference_mode()
    def apply(self, changes: Mapping[str, Tensor] | str | os.PathLike[str]) -> None:
        """Updates the model with a result of `nn.ChangeTracker.take`, or a safetensors file of one.

        Other threads may be calling the model, and each call sees all of a change or none of it.
        Changes that are repeated, out of order, damaged or of another model are refused, and the
        model stays as it was.
        """
        with self._applying:
            own = self._receiver, self._state
            if isinstance(changes, (str, os.PathLike)):
                os.stat(changes)
                after = serving_services.prepare_file(*own, os.fspath(changes))
            else:
                require_changes(changes)
                after = serving_services.prepare_changes(*own, list(changes), [*changes.values()])

            def write() -> None:
                serving_services.commit_changes(self._receiver)
                self._state = after

            self._gate.write(write)


def load(path: str | os.PathLike[str]) -> Served:
    """Opens the package that `save` wrote at ``path``. A truncated or altered file is refused.

    A package holds machine code, so load only those that you trust.
    """
    return Served(path)
