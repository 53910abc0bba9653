"""Errors for the derivatives that the ops lack: forward mode, torch.func and higher orders.

Without these errors, autograd would silently return zeros.
"""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from .._base.torch_internals import any_requires_grad, in_torch_func, is_transformed, pytree


def _refuse_tangent(what: str) -> NoReturn:
    raise RuntimeError(
        f"{what} has no forward-mode derivative, so it cannot take a tangent; use reverse mode: "
        "backward() or torch.autograd.grad"
    )


def refuse_derivative(what: str) -> NoReturn:
    raise RuntimeError(
        f"{what} is not differentiable, so a loss cannot depend on it; detach it. For second "
        "derivatives of a table, use torch's own with sparse=False"
    )


def require_no_tangent(what: str, arguments: object) -> None:
    for leaf in pytree.tree_leaves(arguments):
        if isinstance(leaf, Tensor) and unpack_dual(leaf).tangent is not None:
            _refuse_tangent(what)


def require_plain_autograd(what: str, arguments: tuple[object, ...]) -> None:
    """Raises if forward mode or torch.func would differentiate these arguments.

    Callers need this check only while `is_transformed()` is true.
    """
    require_no_tangent(what, arguments)
    if in_torch_func() and torch.is_grad_enabled() and any_requires_grad(*arguments):
        raise RuntimeError(
            f"{what} cannot be differentiated by torch.func; use backward() or torch.autograd.grad"
        )


def require_no_transform(what: str, arguments: object) -> None:
    """Raises for a tangent, or under any torch.func transform, where no collective can run."""
    if is_transformed():
        require_no_tangent(what, arguments)
        if in_torch_func():
            raise RuntimeError(f"{what} cannot run under torch.func; use backward()")


class ReverseOnly(torch.autograd.Function):
    """A base for functions that torch.func can differentiate, in reverse mode."""

    generate_vmap_rule = True

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> NoReturn:
        _refuse_tangent("a table's lookup, or its gradient,")


class _LastDerivative(ReverseOnly):
    @staticmethod
    def forward(compute: Callable[..., Tensor], *sources: Tensor | None) -> Tensor:
        return compute(*sources)

    @staticmethod
    def setup_context(ctx: Any, inputs: object, output: object) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> NoReturn:
        refuse_derivative("a table's gradient or update")


def last_derivative(compute: Callable[..., Tensor], *sources: Tensor | None) -> Tensor:
    """Returns `compute(*sources)`, as a tensor that raises if it is differentiated."""
    return _LastDerivative.apply(compute, *sources)
