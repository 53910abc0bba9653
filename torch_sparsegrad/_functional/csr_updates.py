"""The SparseCore updates have up to 19 arguments, so their functions follow from their schemas."""

from collections.abc import Callable
from inspect import Parameter, Signature
from typing import Any

from .._base.library import ops
from .._base.torch_internals import arguments_of

LEARNING_RATE = 5  # its position in each of them
Function = Callable[..., Any]


class UpdateOp:
    """One rule's pair of ops: that of `name`, and that with an underscore, which works in place."""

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
        # Positions among the arguments: of the table and its state, and of the rule's own settings.
        minibatches = names.index("num_minibatches_per_physical_sparse_core")
        self.written = slice(names.index("embedding_table"), minibatches)
        self.settings = slice(minibatches + 1, names.index("table_name"))


def publish(function: Function, module: str, name: str, signature: Signature, doc: str) -> Function:
    """Makes a closure look, to `help` and to pickle, as if `module` defined it under `name`."""
    function.__module__, function.__name__, function.__qualname__ = module, name, name
    function.__doc__, function.__signature__ = doc, signature  # type: ignore[attr-defined]
    return function


UPDATE_OPS = SGD, ADAGRAD, ADAM, FTRL = tuple(map(UpdateOp, ("sgd", "adagrad", "adam", "ftrl")))
