"""Decorators that attach Python's parts to an op."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from .._base.library import explain_missing_cuda, ops, registrations
from .._base.torch_internals import any_requires_grad, below_autograd, below_versioning, pytree

Function = TypeVar("Function", bound=Callable[..., Any])


def fake(*names: str, any_device: tuple[int, ...] = ()) -> Callable[[Function], Function]:
    """Registers the kernel that works out shapes, for tracing and for the meta device.

    One meta argument is enough to select it, so it must refuse mixed devices itself. The
    arguments at the positions `any_device` are exempt.
    """

    def register(shapes: Function) -> Function:
        for name in names:

            def kernel(*args: Any, _name: str = name, **kwargs: Any) -> Any:
                checked = [arg for i, arg in enumerate(args) if i not in any_device]
                leaves = pytree.tree_leaves(checked)
                devices = {str(leaf.device) for leaf in leaves if isinstance(leaf, Tensor)}
                if len(devices) > 1:
                    raise RuntimeError(
                        f"{_name}: the tensors must be on one device, but are on {sorted(devices)}"
                    )
                return shapes(*args, **kwargs)

            torch.library.register_fake(f"torch_sparsegrad::{name}", kernel, lib=registrations)
            explain_missing_cuda(name)
        return shapes

    return register


def unknown_size(on_meta: int, at_least: int = 0) -> Any:
    """A size that depends on the data. The meta device has no symbols, and takes `on_meta`."""
    try:
        return torch.library.get_ctx().new_dynamic_size(min=at_least)
    except RuntimeError:
        return on_meta


def gradient(name: str, save: Callable[..., None]) -> Callable[[Function], Function]:
    """Registers `backward(ctx, *grads)`, after `save(ctx, output, *inputs)`.

    `backward` returns a tuple of gradients for the leading inputs; the rest get none.
    """

    def register(backward: Function) -> Function:
        def setup_context(
            ctx: Any, inputs: Any, output: Any, keyword_only_inputs: Any = None
        ) -> None:
            save(ctx, output, *inputs, **(keyword_only_inputs or {}))

        def padded_backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
            leading = backward(ctx, *grads)
            return (*leading, *[None] * (len(ctx.needs_input_grad) - len(leading)))

        torch.library.register_autograd(
            f"torch_sparsegrad::{name}",
            padded_backward,
            setup_context=setup_context,
            lib=registrations,
        )
        return backward

    return register


def no_gradient(*names: str) -> None:
    """A backward pass through these ops raises, where it would otherwise lose a term."""
    for name in names:

        def refuse(ctx: Any, *grads: Any, _name: str = name) -> None:
            raise RuntimeError(f"torch_sparsegrad::{_name} is not differentiable")

        torch.library.register_autograd(f"torch_sparsegrad::{name}", refuse, lib=registrations)


def outside_autograd(*names: str) -> None:
    """For private ops that autograd need not see, which saves their callers a guard."""
    for name in names:
        registrations.impl(name, torch.library.fallthrough_kernel, "Autograd")


def differentiable_form(name: str) -> Callable[[Function], Function]:
    """Registers a function that stands in for the op whenever an input needs a gradient."""
    op = getattr(ops, name).default

    def register(record: Function) -> Function:
        def kernel(*args: Any) -> Any:
            if torch.is_grad_enabled() and any_requires_grad(*args):
                return record(*args)
            with below_autograd():
                return op(*args)

        registrations.impl(name, kernel, "Autograd")
        return record

    return register


def bumps_versions(name: str, written: slice) -> None:
    """Lets autograd see an op's writes, which a stable-ABI kernel cannot tell it of."""
    op = getattr(ops, name).default

    def kernel(*args: Any, **kwargs: Any) -> None:
        with below_versioning():
            op(*args, **kwargs)
        torch.autograd.graph.increment_version(args[written])

    registrations.impl(name, kernel, "ADInplaceOrView")
