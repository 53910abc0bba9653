"""Functions and decorators that register an op's fake kernel and its behaviour under autograd."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor

from .._base.library import explain_missing_cuda, ops, registrations
from .._base.memory import raise_in_torchs_kind, safe_to_save
from .._base.torch_internals import (
    any_requires_grad,
    arguments_of,
    autograd_kernel,
    below_autograd,
    below_versioning,
    is_transformed,
    keep_out_of_compiled_graphs,
    pytree,
    results_of,
)
from .._gradient.modes import refuse_derivative, require_no_tangent, require_plain_autograd
from .tracing import trace_through_script

Function = TypeVar("Function", bound=Callable[..., Any])


@functools.cache
def _defaults(name: str) -> tuple[Any, ...]:
    arguments = arguments_of(getattr(ops, name).default)
    return tuple(each.default_value for each in arguments if not each.kwarg_only)


def _in_full(name: str, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Returns `args` with the trailing defaults, which the dispatcher leaves out, put back."""
    return (*args, *_defaults(name)[len(args) :])


def fake(*names: str, any_device: tuple[int, ...] = ()) -> Callable[[Function], Function]:
    """Registers the kernel that works out shapes, for tracing and for the meta device.

    A single meta argument selects that kernel, so it must refuse mixed devices itself. The
    arguments at the positions `any_device` are exempt. Each op also gets its errors for missing
    CUDA kernels and for vmap, its support for torch.jit.trace, and a tag that keeps it out of
    compiled CUDA graphs.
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
                return shapes(*_in_full(_name, args), **kwargs)

            torch.library.register_fake(f"torch_sparsegrad::{name}", kernel, lib=registrations)
            explain_missing_cuda(name)
            keep_out_of_compiled_graphs(getattr(ops, name).default)
            _explain_missing_vmap(name)
            trace_through_script(name)
        return shapes

    return register


def without_results(*names: str, any_device: tuple[int, ...] = ()) -> None:
    fake(*names, any_device=any_device)(lambda *args, **kwargs: None)


def only_checks(name: str) -> None:
    """Registers an op that only validates its input, which compilers must not drop as unused."""
    without_results(name)
    torch.fx.node.has_side_effect(getattr(ops, name).default)


def needs_data(*names: str) -> None:
    """Registers a fake kernel that raises, for private ops that cannot run without real data.

    Such ops take or return a handle to a C++ object, or have results whose sizes depend on the
    data.
    """

    def refuse(*arguments: object) -> NoReturn:
        raise RuntimeError(
            "this lookup needs real ids and rows on one device; it cannot run on the meta device"
        )

    fake(*names, any_device=tuple(range(16)))(refuse)


def _explain_missing_vmap(name: str) -> None:
    """Registers a clear error for an op that vmap's fallback loop cannot run.

    That loop needs an op that takes no list of tensors, and returns one or more plain tensors.
    """
    op = getattr(ops, name).default
    results = {str(each.type) for each in results_of(op)}
    kinds = [str(each.type) for each in arguments_of(op)]

    def refuse(*args: object, **kwargs: object) -> None:
        raise RuntimeError(f"torch_sparsegrad::{name} cannot run under vmap; call it in a loop")

    if results != {"Tensor"} or any("List" in kind and "Tensor" in kind for kind in kinds):
        registrations.impl(name, refuse, "FuncTorchBatched")


def _register_autograd(name: str, kernel: Callable[..., Any]) -> None:
    """Registers `kernel` for reverse-mode autograd, and refuses forward mode and torch.func's.

    The kernel's first argument is the dispatch key set.
    """

    def guarded(keys: object, *args: object, **kwargs: object) -> Any:
        if is_transformed():
            require_plain_autograd(f"torch_sparsegrad::{name}", args)
        try:
            return kernel(keys, *args, **kwargs)
        except RuntimeError as error:
            raise_in_torchs_kind(error)

    registrations.impl(name, guarded, "Autograd", with_keyset=True)


def unknown_size(on_meta: int, at_least: int = 0) -> Any:
    """Returns a symbol for a size that depends on the data, or `on_meta` on the meta device."""
    try:
        context = torch.library.get_ctx()
    except RuntimeError:
        return on_meta
    return context.new_dynamic_size(min=at_least)  # if this raises, the compiler breaks its graph


def gradient(name: str, save: Callable[..., None]) -> Callable[[Function], Function]:
    """Registers the decorated `backward(ctx, *grads)` as the op's gradient formula.

    `save(ctx, output, *inputs)` runs after the forward pass. `backward` returns a tuple of
    gradients for the leading inputs; the rest get none.
    """

    def register(backward: Function) -> Function:
        def setup_context(
            ctx: Any, inputs: Any, output: Any, keyword_only_inputs: Any = None
        ) -> None:
            save(ctx, output, *inputs, **(keyword_only_inputs or {}))
            ctx.save_for_backward(
                *(each if each is None else safe_to_save(each) for each in ctx.to_save or ())
            )

        def padded_backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
            leading = backward(ctx, *grads)
            return (*leading, *[None] * (len(ctx.needs_input_grad) - len(leading)))

        op = getattr(ops, name).default
        _register_autograd(name, autograd_kernel(op, padded_backward, setup_context))
        return backward

    return register


def no_gradient(*names: str) -> None:
    """Makes a backward pass through these ops raise, instead of silently losing a gradient."""
    for name in names:

        def refuse(ctx: Any, *grads: Any, _name: str = name) -> None:
            refuse_derivative(f"the result of torch_sparsegrad::{_name}")

        _register_autograd(name, autograd_kernel(getattr(ops, name).default, refuse, None))


def outside_autograd(*names: str) -> None:
    """Makes private ops skip autograd's dispatch key, so that their callers need no guard."""
    for name in names:
        registrations.impl(name, torch.library.fallthrough_kernel, "Autograd")


def differentiable_form(name: str) -> Callable[[Function], Function]:
    """Registers a function that stands in for the op whenever an input needs a gradient."""
    op = getattr(ops, name).default

    def register(record: Function) -> Function:
        def kernel(keys: object, *args: Any) -> Any:
            if torch.is_grad_enabled() and any_requires_grad(*args):
                return record(*_in_full(name, args))
            with below_autograd():
                return op(*args)

        _register_autograd(name, kernel)
        return record

    return register


def bumps_versions(name: str, written: slice) -> None:
    """Makes an in-place op bump the version counters of the arguments in the slice `written`.

    Autograd needs that to detect the writes, and a stable-ABI kernel cannot do it.
    """
    op = getattr(ops, name).default

    def kernel(*args: Any, **kwargs: Any) -> None:
        if is_transformed():
            require_no_tangent(f"torch_sparsegrad::{name}", args)
        with below_versioning():
            op(*args, **kwargs)
        torch.autograd.graph.increment_version(args[written])

    registrations.impl(name, kernel, "ADInplaceOrView")
