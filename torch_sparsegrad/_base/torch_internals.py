"""Every use of torch's private interfaces. `make test-torch-versions` guards them."""

import contextlib
import functools
import inspect
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch._library.autograd import Info, make_autograd_impl
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad, profiler
from torch.autograd.graph import get_gradient_edge
from torch.compiler import is_dynamo_compiling
from torch.jit._builtins import _register_builtin
from torch.optim.optimizer import (
    Optimizer,
    _global_optimizer_post_hooks,
    _global_optimizer_pre_hooks,
)
from torch.utils import _pytree
from torch.utils.data._utils.collate import default_collate_fn_map

pytree: Any = _pytree
below_autograd: Any = torch._C._AutoDispatchBelowAutograd
no_torch_function: Any = torch._C._disabled_torch_function_impl
without_subclass_functions: Any = torch._C.DisableTorchFunctionSubclass
assume: Any = torch._check  # tells an exporter a fact about a size that depends on the data
foreach_norm: Any = torch._foreach_norm
outside_compiler: Any = torch._disable_dynamo
tracing_state: Any = torch._C._get_tracing_state  # None, unless torch.jit.trace is running
increment_versions: Any = torch._C._increment_version
in_torch_func: Callable[[], bool] = torch._C._are_functorch_transforms_active
is_tracked_by_torch_func: Callable[[Tensor], bool] = torch._C._functorch.is_gradtrackingtensor
copy_on_write: Callable[[Tensor], Tensor] = torch._lazy_clone
any_tensor_requires_grad: Callable[..., bool] = torch._C._any_requires_grad
_aten = torch.library.Library("aten", "IMPL")
amp_unscale = torch.ops.aten._amp_foreach_non_finite_check_and_unscale_


def any_requires_grad(*arguments: Any) -> bool:
    """torch's own function skips a list that holds a None."""
    search = any_tensor_requires_grad
    return search(*arguments) or any(search(*each) for each in arguments if type(each) is list)


def without_memory(
    kind: type,
    shape: Sequence[int],
    strides: Sequence[int] | None,
    dtype: torch.dtype,
    device: torch.device,
) -> Any:
    """An instance of a Tensor subclass. Asking for its address raises, where it would give null."""
    tensor: Tensor = Tensor._make_wrapper_subclass(
        kind, shape, strides, dtype=dtype, device=device, storage_size=0
    )
    torch._C._set_throw_on_mutable_data_ptr(tensor)
    return tensor


def check_data_assignments(check: Callable[[Tensor, Tensor], None]) -> None:
    """Runs `check(target, source)` before `target.data = source`, if either is a subclass."""
    compatible = torch.ops.aten._has_compatible_shallow_copy_type.default

    def kernel(target: Tensor, source: Tensor) -> bool:
        check(target, source)
        return compatible.decompose(target, source)

    _aten.impl(compatible, kernel, "PythonTLSSnapshot")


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


def is_transformed() -> bool:
    """Whether forward-mode autograd or a torch.func transform is running."""
    return forward_ad._current_level >= 0 or in_torch_func()


def is_eager(tensor: Tensor) -> bool:
    """Whether an op on it would just run: no compiler, tracer or other mode of autograd watches.

    Every lookup asks, so the functions above are written out here.
    """
    return not (
        torch.compiler.is_compiling()
        or tracing_state() is not None
        or forward_ad._current_level >= 0
        or in_torch_func()
        or tensor.is_meta
        or type(tensor) is FakeTensor
        or type(tensor) is FunctionalTensor
    )


def autograd_kernel(
    op: Any, backward: Callable[..., Any], setup_context: Callable[..., None] | None
) -> Callable[..., Any]:
    """What torch.library.register_autograd would register. It takes the key set first."""
    return make_autograd_impl(op, Info(backward, setup_context))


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


def register_container(
    kind: type, fields: Sequence[str], context: Any = None, validates: bool = True
) -> None:
    """For torch.load and tracing. `kind` takes its fields, any context, and if it `validates`,
    whether to do that."""

    def unflatten(parts: Iterable[object], facts: object) -> object:
        return kind(*parts, *([facts] if context else []), *([False] if validates else []))

    def flatten(value: object, keyed: bool = False) -> tuple[list[object], object]:
        parts = [(pytree.GetAttrKey(name), getattr(value, name)) for name in fields]
        return [each if keyed else each[1] for each in parts], context and context(value)

    torch.serialization.add_safe_globals([kind])  # the kernels check whatever is loaded
    pytree.register_pytree_node(
        kind,
        flatten,
        unflatten,
        serialized_type_name=f"torch_sparsegrad.{kind.__name__}",
        flatten_with_keys_fn=functools.partial(flatten, keyed=True),
    )


def register_collation(kind: type, collate: Callable[[Any], object]) -> None:
    """How a default DataLoader makes one batch of examples of this type."""
    default_collate_fn_map[kind] = lambda batch, *, collate_fn_map=None: collate(batch)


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


def fills_grad(parameter: Tensor) -> bool | None:
    """Whether the running backward pass writes `.grad`. None if torch.autograd.grad wants it."""
    try:
        return torch._C._will_engine_execute_node(get_gradient_edge(parameter).node)
    except RuntimeError:  # how it answers under torch.autograd.grad
        return None


def keeps_graph() -> bool:
    """Whether the running backward pass has retain_graph=True."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def gradient_hooks(parameter: Tensor) -> tuple[dict[int, Any], dict[int, Any]]:
    """Those that run before accumulation, and those that run after it."""
    return parameter._backward_hooks or {}, parameter._post_accumulate_grad_hooks or {}


def call_hooks(module: torch.nn.Module) -> tuple[dict[int, Any], ...]:
    """The dicts that hold them, which stay the same objects as hooks come and go."""
    forward = module._forward_hooks, module._forward_pre_hooks
    return *forward, module._backward_hooks, module._backward_pre_hooks


def never_compiled(function: Any) -> Any:
    """torch.compile runs it as Python, and still compiles what it calls."""
    frames = torch._C._dynamo.eval_frame
    strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.DEFAULT)
    frames.set_code_exec_strategy(function.__code__, strategy)
    return function


class _GuardedCall:
    def __init__(self, module: torch.nn.Module, guard: Callable[..., Any]) -> None:
        self.module, self.guard = weakref.ref(module), guard
        self.compiled = module._compiled_call_impl

    @never_compiled
    def __call__(self, *arguments: Any, **options: Any) -> Any:
        own: Any = self.module()
        if is_dynamo_compiling():
            return (self.compiled or own._call_impl)(*arguments, **options)
        # TorchScript and DataParallel copy this attribute to other modules.
        if (caller := sys._getframe(1).f_locals.get("self", own)) is not own:
            return caller._call_impl(*arguments, **options)
        return self.guard(self.compiled or own._call_impl, arguments, options)


def guard_calls(module: torch.nn.Module, guard: Callable[..., Any]) -> None:
    """Calls of the module go through `guard(call, arguments, options)`.

    Unlike a hook, that is no part of a copy, a pickle, or a scripted or exported model.
    """
    if not isinstance(module._compiled_call_impl, _GuardedCall):
        ignored = "__jit_ignored_attributes__"  # TorchScript cannot read the attribute's type
        names = {*getattr(module, ignored, ()), ignored, "_compiled_call_impl"}
        vars(module)[ignored] = sorted(names)
        module._compiled_call_impl = _GuardedCall(module, guard)


def take_tensors(module: torch.nn.Module, other: torch.nn.Module) -> None:
    """The module's own parameters and buffers become the other's, past any `__setattr__`."""
    module._parameters.update(other._parameters)
    module._buffers.update(other._buffers)


def own_buffers(module: torch.nn.Module) -> dict[str, Any]:
    """By name. As attributes, each would cost a microsecond."""
    return module._buffers


def buffers_of_each(modules: Sequence[Any], child: str) -> tuple[list[Any], list[Tensor]]:
    """Each module's child of this name, and all their buffers. An attribute would cost a call."""
    children = [module._modules[child] for module in modules]
    return children, [each._buffers[name] for each in children for name in each._buffers]


def state_dict_notes(state: dict[str, Any], prefix: str) -> dict[str, Any]:
    """What torch keeps beside a module's entries, and hands to the module that loads them."""
    return getattr(state, "_metadata", {}).get(prefix[:-1], {})


def forward_hooks(module: torch.nn.Module) -> dict[str, Any]:
    """The attributes that hold them, with their options."""
    return {name: value for name, value in vars(module).items() if name.startswith("_forward_")}


@contextlib.contextmanager
def with_parameter(module: torch.nn.Module, name: str, value: torch.nn.Parameter) -> Iterator[None]:
    """Registers it meanwhile, even under the name of a property."""
    module._parameters[name] = value
    try:
        yield
    finally:
        del module._parameters[name]


def is_saved_buffer(module: torch.nn.Module, name: str) -> bool:
    return name not in module._non_persistent_buffers_set


def hidden_from_ddp(model: torch.nn.Module) -> list[str]:
    return list(getattr(model, "_ddp_params_and_buffers_to_ignore", []))


@contextlib.contextmanager
def hide_from_ddp(model: torch.nn.Module, names: list[str]) -> Iterator[None]:
    """Only from a wrapper that is built meanwhile: a later one would not average these."""
    before = hidden_from_ddp(model)
    spellings = [*before, *names, *(f".{name}" for name in names)]  # DDP gives the root's a dot
    vars(model)["_ddp_params_and_buffers_to_ignore"] = spellings
    try:
        yield
    finally:
        vars(model)["_ddp_params_and_buffers_to_ignore"] = before


def inside_compiled(model: torch.nn.Module) -> torch.nn.Module | None:
    """The model that torch.compile has wrapped, if it has."""
    return getattr(model, "_orig_mod", None)


def arguments_of(op: Any) -> list[torch.Argument]:
    return op._schema.arguments


def arguments_as_written(op: Any, caller: FrameType) -> dict[str, Any]:
    """By name, before torch converted them, if `caller` is the frame in which Python calls `op`."""
    local = caller.f_locals
    if local.get("self") is not op and local.get("self") is not op.default:
        return {}
    names = [each.name for each in arguments_of(op.default)]
    return dict(zip(names, local["args"], strict=False)) | local["kwargs"]


def keep_out_of_compiled_graphs(op: Any) -> None:
    """Stops torch.compile from capturing an op, which may wait for the device, in a CUDA graph.

    The stable ABI has no tags before torch 2.12, and the compiler reads this list.
    """
    op._tags = [*op.tags, torch.Tag.cudagraph_unsafe]


def results_of(op: Any) -> list[torch.Argument]:
    return op._schema.returns


def written_arguments(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """Those of a call's arguments that the op's schema says it writes to."""
    return [
        args[i] if i < len(args) else kwargs.get(each.name)
        for i, each in enumerate(arguments_of(op))
        if each.is_write
    ]


def is_truncating_normal(frame: FrameType) -> bool:
    return frame.f_code.co_name == "_no_grad_trunc_normal_"


def group_timeout(group: Any) -> float:
    """The seconds for which a collective of this process group waits."""
    backends = [group._get_backend(device) for device in group._device_types]
    options = [getattr(backend, "options", None) for backend in backends]
    limits = [each._timeout for each in options if each is not None]
    return min(limits, default=torch.distributed.default_pg_timeout).total_seconds()


def is_recomputing_reentrantly() -> bool:
    """Whether a reentrant activation checkpoint is running its function again, in backward.

    The other kind does that under hooks for saved tensors.
    """
    hooks = torch._C._autograd._top_saved_tensors_default_hooks
    return current_backward() >= 0 and hooks(True) is None


def version_of(tensor: Tensor) -> int:
    """It rises with each write in place that autograd is told of."""
    try:
        return tensor._version
    except RuntimeError:  # an inference tensor has none
        return 0


@contextlib.contextmanager
def sizes_from_zero() -> Iterator[None]:
    """Tracing makes no special case of a size of 0 or 1."""
    from torch.fx.experimental import _config

    with _config.patch(backed_size_oblivious=True):  # type: ignore[attr-defined]
        yield


def allow_batch_of_one(batch: Any) -> Any:
    """Returns `batch`, a size that is worked out from an input's, such as the length of offsets.

    An export takes an input's own size to exceed 1 without demanding that of later calls. Of this
    size it would demand it. So for the rest of this one export, it gets the same treatment.
    """
    if not (is_exporting() and isinstance(batch, torch.SymInt)) or batch.node.expr.is_Atom:
        return batch
    import sympy

    shapes, (offset, size) = batch.node.shape_env, batch.node.expr.as_coeff_Add()
    usual = shapes.evaluate_sym_node

    def large() -> Any:
        return 2 + sympy.Dummy(integer=True, nonnegative=True)

    def evaluate(node: Any, *arguments: Any, **options: Any) -> Any:
        others = [each for each in node.expr.free_symbols if shapes.var_to_range[each].lower >= 2]
        answer = node.expr.subs(size, large() - offset).xreplace({each: large() for each in others})
        is_known = answer in (sympy.true, sympy.false)
        return answer if is_known else usual(node, *arguments, **options)

    if (batch.node.hint or 0) > 1:
        shapes.evaluate_sym_node = evaluate
    return batch


def compile_package(program: Any, path: str, settings: dict[str, object]) -> None:
    """AOTInductor. `settings` that this torch lacks are an error."""
    from torch._inductor import aoti_compile_and_package

    aoti_compile_and_package(program, package_path=path, inductor_configs=settings)


def load_package(path: str, threads: int) -> Callable[[list[Tensor]], list[Tensor]]:
    """What `compile_package` wrote, for so many threads at once. It imports no compiler."""
    return torch._C._aoti.AOTIModelPackageLoader(path, "model", False, threads, -1).run


def base_of(tensor: Tensor) -> Tensor:
    """The tensor of which this one is a view, or else itself."""
    return tensor if tensor._base is None else tensor._base


def script_text(name: str, source: str) -> Callable[..., object]:
    """Compiles one function. A saved trace finds it again only under a qualified name."""
    graph = getattr(torch.jit.CompilationUnit(source), name).graph
    return torch._C._create_function_from_graph(f"__torch__.torch_sparsegrad.{name}", graph)


def script_as_op(function: Callable[..., object], op_name: str) -> None:
    """Makes TorchScript call the op wherever a program calls the function."""
    _register_builtin(function, op_name)


def add_param_group(optimizer: Optimizer, group: dict[str, Any]) -> None:
    """torch's method without its wrapper, which takes a second to import the compiler."""
    inspect.unwrap(Optimizer.add_param_group)(optimizer, group)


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
            or len(_global_optimizer_pre_hooks) > 1  # the first is in optim/_foreign.py
            or _global_optimizer_post_hooks
        ):
            return watched(self, *args, **kwargs)
        return step(self, *args, **kwargs)

    wrapper.hooked = True  # type: ignore[attr-defined]
    return wrapper
