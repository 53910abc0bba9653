"""Describes the SparseCore update ops, from whose schemas the Python functions are generated.

The ops have up to 19 arguments, which are thus listed in one place only.
"""

from collections.abc import Callable
from inspect import Parameter, Signature
from typing import Any

from .._base.library import ops
from .._base.torch_internals import arguments_of

LEARNING_RATE = 5  # the position of learning_rate among every update op's arguments
Function = Callable[..., Any]


class UpdateOp:
    """One rule's pair of ops: `name`, which returns new tensors, and `name_`, which is in place."""

    def __init__(self, rule: str) -> None:
        self.rule, self.name = rule, f"sparse_dense_matmul_grad_with_{rule}_and_csr_input"
        self.parameters = [
            Parameter(
                each.name,
                Parameter.KEYWORD_ONLY if each.kwarg_only else Parameter.POSITIONAL_OR_KEYWORD,
                default=each.default_value if each.has_default_value() else Parameter.empty,
            )
            for each in arguments_of(getattr(ops, self.name).default)
        ]
        names = [parameter.name for parameter in self.parameters]
        # Slices of the arguments: `written` is the table and its optimizer state, and `settings` is
        # the rule's own hyperparameters.
        minibatches = names.index("num_minibatches_per_physical_sparse_core")
        self.written = slice(names.index("embedding_table"), minibatches)
        self.settings = slice(minibatches + 1, names.index("table_name"))


def publish(function: Function, module: str, name: str, signature: Signature, doc: str) -> Function:
    """Makes a closure look, to `help` and to pickle, as if `module` defined it under `name`."""
    function.__module__, function.__name__, function.__qualname__ = module, name, name
    function.__doc__, function.__signature__ = doc, signature  # type: ignore[attr-defined]
    return function


UPDATE_OPS = SGD, ADAGRAD, ADAM, FTRL = tuple(map(UpdateOp, ("sgd", "adagrad", "adam", "ftrl")))
