"""Every use of torch's private interfaces. `make test-torch-versions` tests them."""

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
    """Returns whether any tensor among the arguments, or in a list among them, requires grad.

    torch's own function skips a list that holds a None.
    """
    search = any_tensor_requires_grad
    return search(*arguments) or any(search(*each) for each in arguments if type(each) is list)


def without_memory(
    kind: type,
    shape: Sequence[int],
    strides: Sequence[int] | None,
    dtype: torch.dtype,
    device: torch.device,
) -> Any:
    """Creates an instance of the Tensor subclass `kind` that has no storage.

    Asking for its data pointer raises, where by default it would return null.
    """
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
    """Returns a guard under which ops skip the dispatch key that bumps version counters."""
    return torch._C._ExcludeDispatchKeyGuard(
        torch._C.DispatchKeySet(torch._C.DispatchKey.ADInplaceOrView)
    )


def _exporting_flag() -> bool:
    return torch.compiler._is_exporting_flag


# Under torch.compile, torch.compiler.is_exporting() is true in torch 2.11 and false in 2.13. 2.12
# has not been checked, and takes the workaround too.
is_exporting = _exporting_flag if torch.__version__ < "2.13" else torch.compiler.is_exporting


def is_being_traced(tensor: Tensor) -> bool:
    return isinstance(tensor, (FakeTensor, FunctionalTensor))


def is_leaf(tensor: Tensor) -> bool:
    """Returns `tensor.is_leaf`, but also counts the inputs of a graph that is being compiled.

    The compiler gives those inputs a placeholder for a grad_fn.
    """
    return tensor.is_leaf or (is_being_traced(tensor) and type(tensor.grad_fn).__name__ == "Error")


def is_transformed() -> bool:
    """Returns whether forward-mode autograd or a torch.func transform is running."""
    return forward_ad._current_level >= 0 or in_torch_func()


def is_eager(tensor: Tensor) -> bool:
    """Returns whether an op on `tensor` would simply run on real data.

    That excludes compiling, tracing, forward-mode autograd, torch.func and the meta device. Every
    lookup calls this, so the checks of the functions above are inlined.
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
    """Returns the kernel that torch.library.register_autograd would register for `op`.

    The kernel's first argument is the dispatch key set.
    """
    return make_autograd_impl(op, Info(backward, setup_context))


def coo_parts(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """Returns a COO tensor's indices and values as they are stored, coalesced or not."""
    return tensor._indices(), tensor._values()


def make_coo(indices: Tensor, values: Tensor, shape: Iterable[int], coalesced: bool) -> Tensor:
    return torch.sparse_coo_tensor(
        indices, values, tuple(shape), is_coalesced=coalesced, check_invariants=False
    )


def jagged_like(nested: Any, values: Tensor) -> Tensor:
    """Returns a jagged tensor that has the offsets and lengths of `nested`, and holds `values`."""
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
    """Registers a class that holds tensors with torch.load, and as a pytree node for tracing.

    The constructor of `kind` takes the attributes named in `fields`; then the result of
    `context(instance)`, if `context` is given; and last, if `validates`, a flag that turns
    validation on or off.
    """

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
    """Makes a default DataLoader batch examples of type `kind` with `collate`."""
    default_collate_fn_map[kind] = lambda batch, *, collate_fn_map=None: collate(batch)


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """Returns `function.apply` without its Python preamble, which only torch.func needs."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def wrap_ops(namespace: str, wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """Replaces the C++ callable of each op in `torch.ops.<namespace>` by `wrap` of it."""
    for qualified in torch._C._dispatch_get_all_op_names():
        space, _, name = qualified.partition("::")
        if space == namespace:
            packet = getattr(getattr(torch.ops, space), name)
            for op in (packet, packet.default):
                op._op = wrap(op._op)
            _register_builtin(packet._op, qualified)


def direct_call(op: Any) -> Callable[..., Any]:
    """Returns an op's C++ callable, which saves the Python call that forwards the arguments."""
    return op._op


def after_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def current_backward() -> int:
    """Returns the id of the running backward pass, or -1 outside one."""
    return torch._C._current_graph_task_id()


def fills_grad(parameter: Tensor) -> bool | None:
    """Returns whether the running backward pass will write `parameter.grad`.

    It returns None if torch.autograd.grad is computing the parameter's gradient.
    """
    try:
        return torch._C._will_engine_execute_node(get_gradient_edge(parameter).node)
    except RuntimeError:  # the engine refuses this question under torch.autograd.grad
        return None


def keeps_graph() -> bool:
    """Returns whether the running backward pass has retain_graph=True."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def gradient_hooks(parameter: Tensor) -> tuple[dict[int, Any], dict[int, Any]]:
    """Returns the parameter's hooks that run before `.grad` is accumulated, and those after."""
    return parameter._backward_hooks or {}, parameter._post_accumulate_grad_hooks or {}


def call_hooks(module: torch.nn.Module) -> tuple[dict[int, Any], ...]:
    """Returns the dicts of a module's forward and backward hooks.

    The dicts stay the same objects as hooks are added and removed, so a caller may cache them.
    """
    forward = module._forward_hooks, module._forward_pre_hooks
    return *forward, module._backward_hooks, module._backward_pre_hooks


def never_compiled(function: Any) -> Any:
    """Makes torch.compile run `function` as Python, but still compile what it calls."""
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
    """Routes every call of the module through `guard(call, arguments, options)`.

    Unlike a hook, the guard does not carry over to a copy, a pickle, or a scripted or exported
    model.
    """
    if not isinstance(module._compiled_call_impl, _GuardedCall):
        ignored = "__jit_ignored_attributes__"  # TorchScript cannot read the attribute's type
        names = {*getattr(module, ignored, ()), ignored, "_compiled_call_impl"}
        vars(module)[ignored] = sorted(names)
        module._compiled_call_impl = _GuardedCall(module, guard)


def take_tensors(module: torch.nn.Module, other: torch.nn.Module) -> None:
    """Gives `module` the direct parameters and buffers of `other`, bypassing `__setattr__`."""
    module._parameters.update(other._parameters)
    module._buffers.update(other._buffers)


def own_buffers(module: torch.nn.Module) -> dict[str, Any]:
    """Returns the module's dict of buffers, which saves a microsecond on each attribute access."""
    return module._buffers


def buffers_of_each(modules: Sequence[Any], child: str) -> tuple[list[Any], list[Tensor]]:
    """Returns each module's submodule named `child`, and all those submodules' buffers.

    It reads the modules' dicts, because each attribute access would cost a Python call.
    """
    children = [module._modules[child] for module in modules]
    return children, [each._buffers[name] for each in children for name in each._buffers]


def state_dict_notes(state: dict[str, Any], prefix: str) -> dict[str, Any]:
    """Returns a module's metadata in a state dict, which torch hands back when it is loaded."""
    return getattr(state, "_metadata", {}).get(prefix[:-1], {})


def forward_hooks(module: torch.nn.Module) -> dict[str, Any]:
    """Returns, by name, the attributes that hold a module's forward hooks and their options."""
    return {name: value for name, value in vars(module).items() if name.startswith("_forward_")}


@contextlib.contextmanager
def with_parameter(module: torch.nn.Module, name: str, value: torch.nn.Parameter) -> Iterator[None]:
    """Registers a parameter for the duration of the block, even under the name of a property."""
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
    """Makes a DistributedDataParallel that is built inside the block ignore the named tensors.

    The names are removed afterwards, or a later wrapper would silently not average their gradients.
    """
    before = hidden_from_ddp(model)
    # DDP spells the names of the root module's own tensors with a leading dot.
    spellings = [*before, *names, *(f".{name}" for name in names)]
    vars(model)["_ddp_params_and_buffers_to_ignore"] = spellings
    try:
        yield
    finally:
        vars(model)["_ddp_params_and_buffers_to_ignore"] = before


def inside_compiled(model: torch.nn.Module) -> torch.nn.Module | None:
    """Returns the module inside a torch.compile wrapper, or None if `model` is no such wrapper."""
    return getattr(model, "_orig_mod", None)


def arguments_of(op: Any) -> list[torch.Argument]:
    return op._schema.arguments


def arguments_as_written(op: Any, caller: FrameType) -> dict[str, Any]:
    """Returns the arguments of a call of `op` by name, as they were before torch converted them.

    The result is empty unless `caller` is the frame of the op's own `__call__`.
    """
    local = caller.f_locals
    if local.get("self") is not op and local.get("self") is not op.default:
        return {}
    names = [each.name for each in arguments_of(op.default)]
    return dict(zip(names, local["args"], strict=False)) | local["kwargs"]


def keep_out_of_compiled_graphs(op: Any) -> None:
    """Stops torch.compile from capturing an op, which may wait for the device, in a CUDA graph.

    The stable ABI cannot give an op tags before torch 2.12, so this edits the Python list of tags
    that the compiler reads.
    """
    op._tags = [*op.tags, torch.Tag.cudagraph_unsafe]


def results_of(op: Any) -> list[torch.Argument]:
    return op._schema.returns


def written_arguments(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """Returns the arguments of a call that the op's schema marks as written to."""
    return [
        args[i] if i < len(args) else kwargs.get(each.name)
        for i, each in enumerate(arguments_of(op))
        if each.is_write
    ]


def is_truncating_normal(frame: FrameType) -> bool:
    return frame.f_code.co_name == "_no_grad_trunc_normal_"


def group_timeout(group: Any) -> float:
    """Returns the timeout of this process group's collectives, in seconds."""
    backends = [group._get_backend(device) for device in group._device_types]
    options = [getattr(backend, "options", None) for backend in backends]
    limits = [each._timeout for each in options if each is not None]
    return min(limits, default=torch.distributed.default_pg_timeout).total_seconds()


def is_recomputing_reentrantly() -> bool:
    """Returns whether a reentrant activation checkpoint is rerunning its function in backward.

    A non-reentrant checkpoint reruns it under saved-tensor hooks, which tells the two apart.
    """
    hooks = torch._C._autograd._top_saved_tensors_default_hooks
    return current_backward() >= 0 and hooks(True) is None


def version_of(tensor: Tensor) -> int:
    """Returns the tensor's version counter, which rises with each write that autograd sees."""
    try:
        return tensor._version
    except RuntimeError:  # an inference tensor has none
        return 0


@contextlib.contextmanager
def sizes_from_zero() -> Iterator[None]:
    """Stops tracing from specialising on sizes of 0 and 1, for the duration of the block."""
    from torch.fx.experimental import _config

    with _config.patch(backed_size_oblivious=True):  # type: ignore[attr-defined]
        yield


def allow_batch_of_one(batch: Any) -> Any:
    """Returns `batch`, and keeps the running export from requiring that it exceeds 1.

    torch.export assumes that an input's dynamic size exceeds 1, but adds no guard for that. For a
    derived size, such as `len(offsets) - 1`, it would add a guard, and the exported model would
    refuse a batch of one. So for the rest of this export, conditions on `batch` are decided under
    the same assumption, without a guard.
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
    """Compiles an exported program with AOTInductor. A setting that this torch lacks raises."""
    from torch._inductor import aoti_compile_and_package

    aoti_compile_and_package(program, package_path=path, inductor_configs=settings)


def load_package(path: str, threads: int) -> Callable[[list[Tensor]], list[Tensor]]:
    """Loads the output of `compile_package` as a function that `threads` threads may call at once.

    It does not import the compiler.
    """
    return torch._C._aoti.AOTIModelPackageLoader(path, "model", False, threads, -1).run


def base_of(tensor: Tensor) -> Tensor:
    """Returns the tensor of which `tensor` is a view, or else `tensor` itself."""
    return tensor if tensor._base is None else tensor._base


def script_text(name: str, source: str) -> Callable[..., object]:
    """Compiles the source of one function with TorchScript.

    The function gets a qualified name, without which a saved trace could not find it again.
    """
    graph = getattr(torch.jit.CompilationUnit(source), name).graph
    return torch._C._create_function_from_graph(f"__torch__.torch_sparsegrad.{name}", graph)


def script_as_op(function: Callable[..., object], op_name: str) -> None:
    """Makes TorchScript call the op wherever a program calls the function."""
    _register_builtin(function, op_name)


def add_param_group(optimizer: Optimizer, group: dict[str, Any]) -> None:
    """Calls torch's `add_param_group` without its wrapper.

    The wrapper imports the compiler, which takes a second.
    """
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
            or len(_global_optimizer_pre_hooks) > 1  # optim/_foreign.py always registers one
            or _global_optimizer_post_hooks
        ):
            return watched(self, *args, **kwargs)
        return step(self, *args, **kwargs)

    wrapper.hooked = True  # type: ignore[attr-defined]
    return wrapper
