"""The fallback for ops on a deferred gradient that have no handler in deferred_ops.py.

An op that only reads the gradient gets a dense copy. An op that writes to it, directly or through a
view, is refused: a write to the copy would be lost, and making the gradient dense would make the
optimizer update every row.
"""

from typing import Any, NoReturn

from torch import Tensor

from .._base.torch_internals import (
    check_data_assignments,
    no_torch_function,
    pytree,
    without_memory,
    written_arguments,
)

# The namespaces whose schemas declare every write. The schemas of collectives do not.
_HONEST_SCHEMAS = ("aten", "prims", "torch_sparsegrad")


def refuse(action: object) -> NoReturn:
    raise RuntimeError(
        f"{action} does not work with the deferred gradient of a table with fused=True. Train it "
        "with one of tsg.optim's optimizers, wrap it with tsg.distributed.data_parallel, change it "
        "by p.grad = p.grad.to_sparse() or p.grad.to_dense(), or build it with fused=False"
    )


class Storageless(Tensor):
    """A tensor with no storage. It overrides the methods that access memory without dispatch."""

    __torch_function__ = no_torch_function

    def dense_copy(self) -> Tensor:
        """Returns the values as a dense tensor, which the caller must not write to."""
        raise NotImplementedError

    def edits(self) -> object:
        """Returns a token that changes whenever the values do."""
        raise NotImplementedError

    def tolist(self) -> Any:
        return self.dense_copy().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        array = self.dense_copy().numpy(force=force)
        array.flags.writeable = False
        return array

    def share_memory_(self) -> Any:
        """Does nothing, because a gradient is not sent to another process with its parameter."""
        return self

    def __dlpack__(self, *args: object, **kwargs: object) -> NoReturn:
        refuse("DLPack")

    def apply_(self, *args: Any, **kwargs: Any) -> NoReturn:
        refuse("apply_, map_ or map2_")

    map_ = map2_ = apply_


@check_data_assignments
def _(target: Tensor, source: Tensor) -> None:
    """Refuses `plain.data = storageless`, which torch would allow and then crash on."""
    if isinstance(source, Storageless) and not isinstance(target, Storageless):
        refuse("assigning to a plain tensor's .data")


class DenseView(Storageless):
    """A read-only view of a deferred gradient. Reading it raises once the gradient has changed."""

    _copy: Tensor
    _source: Storageless
    _edits: object

    @classmethod
    def of(cls, copy: Tensor, source: Storageless) -> "DenseView":
        view = without_memory(cls, copy.shape, copy.stride(), copy.dtype, copy.device)
        view._copy, view._source, view._edits = copy, source, source.edits()
        return view

    def dense_copy(self) -> Tensor:
        if self.edits() != self._edits:
            refuse("reading a view that was taken before a change")
        return self._copy

    def edits(self) -> object:
        return self._source.edits()

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, other: Tensor) -> None:
        refuse("assigning to a view's .data")

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        return repr(self.dense_copy())

    def __format__(self, specification: str) -> str:
        return format(self.dense_copy(), specification)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: object) -> Tensor:
        return self.clone()

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return read_densely(op, args, kwargs or {})


def read_densely(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    written = pytree.tree_leaves(written_arguments(op, args, kwargs))
    if op.namespace not in _HONEST_SCHEMAS or any(isinstance(w, Storageless) for w in written):
        refuse(op)
    copies, keywords = pytree.tree_map_only(Storageless, lambda t: t.dense_copy(), (args, kwargs))
    result = op(*copies, **keywords)
    if op.is_view and isinstance(args[0], Storageless):
        return pytree.tree_map_only(Tensor, lambda view: DenseView.of(view, args[0]), result)
    return result
