"""Every use of torch's private interfaces. `make test-torch-versions` guards them."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import profiler
from torch.compiler import is_dynamo_compiling
from torch.jit._builtins import _register_builtin
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import (
    Optimizer,
    _global_optimizer_post_hooks,
    _global_optimizer_pre_hooks,
)
from torch.utils import _pytree

pytree: Any = _pytree
below_autograd: Any = torch._C._AutoDispatchBelowAutograd
any_requires_grad: Callable[..., bool] = torch._C._any_requires_grad
make_wrapper_subclass: Any = Tensor._make_wrapper_subclass
no_torch_function: Any = torch._C._disabled_torch_function_impl
outside_compiler: Any = torch._disable_dynamo
tracing_state: Any = torch._C._get_tracing_state  # None, unless torch.jit.trace is running
increment_versions: Any = torch._C._increment_version
amp_unscale = torch.ops.aten._amp_foreach_non_finite_check_and_unscale_


def below_versioning() -> Any:
    return torch._C._ExcludeDispatchKeyGuard(
        torch._C.DispatchKeySet(torch._C.DispatchKey.ADInplaceOrView)
    )


def _exporting_flag() -> bool:
    return torch.compiler._is_exporting_flag


# In older versions, torch.compiler.is_exporting() is also true under torch.compile.
is_exporting = _exporting_flag if torch.__version__ < "2.13" else torch.compiler.is_exporting


def is_being_traced(tensor: Tensor) -> bool:
    return isinstance(tensor, (FakeTensor, FunctionalTensor))


def is_leaf(tensor: Tensor) -> bool:
    """The compiler gives a graph's inputs a placeholder for a history."""
    return tensor.is_leaf or (is_being_traced(tensor) and type(tensor.grad_fn).__name__ == "Error")


def count_writes(terms: Iterable[tuple[Tensor, object]]) -> int:
    """The sum of the version counters of the terms' gradients, which any write to one raises."""
    writes = 0
    for grad, _ in terms:
        if not grad.is_inference():
            writes += grad._version
    return writes


def coo_parts(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """The indices and values as they are stored, coalesced or not."""
    return tensor._indices(), tensor._values()


def make_coo(indices: Tensor, values: Tensor, shape: Iterable[int], coalesced: bool) -> Tensor:
    return torch.sparse_coo_tensor(
        indices, values, tuple(shape), is_coalesced=coalesced, check_invariants=False
    )


def jagged_like(nested: Any, values: Tensor) -> Tensor:
    """A jagged tensor with the rows of `nested`, over other values."""
    return torch.nested.nested_tensor_from_jagged(
        values,
        nested.offsets(),
        nested.lengths(),
        nested._ragged_idx,
        nested._maybe_min_seqlen,  # attention would otherwise wait for the device to learn these
        nested._maybe_max_seqlen,
    )


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its Python preamble, which serves only torch.func."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def direct_call(op: Any) -> Callable[..., Any]:
    """An op without the Python method that passes its arguments on."""
    return op._op


def after_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def current_backward() -> int:
    return torch._C._current_graph_task_id()


def hide_from_ddp(model: torch.nn.Module, names: list[str]) -> None:
    already = getattr(model, "_ddp_params_and_buffers_to_ignore", [])
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, [*already, *names])


def inside_compiled(model: torch.nn.Module) -> torch.nn.Module | None:
    """The model that torch.compile has wrapped, if it has."""
    return getattr(model, "_orig_mod", None)


def arguments_of(op: Any) -> list[torch.Argument]:
    return op._schema.arguments


def script_text(name: str, source: str) -> Callable[..., object]:
    """Compiles one function. A saved trace finds it again only under a qualified name."""
    graph = getattr(torch.jit.CompilationUnit(source), name).graph
    return torch._C._create_function_from_graph(f"__torch__.torch_sparsegrad.{name}", graph)


def script_as_op(function: Callable[..., object], op_name: str) -> None:
    """Makes TorchScript call the op wherever a program calls the function."""
    _register_builtin(function, op_name)


def is_profiling() -> bool:
    return profiler._is_profiler_enabled


def lean_step(step: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps an optimizer's step as torch does, but only while a hook or a profiler is watching.

    torch's wrapper takes a fifth of a small batch's whole step.
    """
    watched = outside_compiler(Optimizer.profile_hook_step(step))

    @functools.wraps(step)
    def wrapper(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
        if (
            is_dynamo_compiling()
            or profiler._is_profiler_enabled
            or self._optimizer_step_pre_hooks
            or self._optimizer_step_post_hooks
            or _global_optimizer_pre_hooks
            or _global_optimizer_post_hooks
        ):
            return watched(self, *args, **kwargs)
        return step(self, *args, **kwargs)

    wrapper.hooked = True  # type: ignore[attr-defined]
    return wrapper
