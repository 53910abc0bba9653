"""One table of a stack: a window on a matrix that the stack holds."""

import weakref
from typing import Any, NoReturn

import torch
from torch import Tensor, UntypedStorage
from torch.nn import Parameter, ParameterList

from .._base.bags import Bags
from .._base.library import ops
from .._base.torch_internals import is_transformed, no_torch_function, with_parameter
from .._gradient.forms import announce_lookup, form_of
from .._gradient.stack import look_up_stack
from .._table import Table, is_eager
from ._embedding_bag import EmbeddingBag
from ._named_tables import NamedTables
from ._stack_input import Slice, join, layout_of

_FIXED = ("weight", "num_embeddings", "embedding_dim", "sparse", "fused", *Slice._fields[-3:])


def pool_matrices(
    matrices: list[Tensor],
    kinds: list[tuple[bool, bool]],
    layouts: list[str],
    ids: Tensor,
    offsets: Tensor | None,
    weights: Tensor | None,
) -> Tensor:
    """`kinds` says of each matrix whether its gradient is sparse, and whether it is fused."""
    if not torch.jit.is_scripting():
        if is_eager():
            forms = [form_of(matrix, *kind) for matrix, kind in zip(matrices, kinds, strict=True)]
            return look_up_stack(matrices, forms, layouts, ids, offsets, weights)
        for matrix, kind in zip(matrices, kinds, strict=True):
            announce_lookup(matrix, *kind)
    return ops.embedding_stack(
        matrices, layouts, ids, offsets, weights, [kind[0] for kind in kinds]
    )


class Matrices(ParameterList):
    """A stack's Parameters. Its state dict has their rows under the tables' names instead."""

    def _save_to_state_dict(self, *args: Any) -> None:
        pass

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        _, _, _, unexpected, _ = rest
        unexpected += [key for key in state if key.startswith(prefix)]


class FixedTables(NamedTables):
    """The stack would never read a table that was put here."""

    def _refuse(self, *args: object) -> NoReturn:
        raise TypeError(
            "a stack's tables are fixed; copy into a table's weight, or stack them anew"
        )

    __setitem__ = __delitem__ = clear = _refuse


class Rows(Tensor):
    """A view that refuses the two changes that would not reach the matrix."""

    __torch_function__ = no_torch_function

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, other: Tensor) -> NoReturn:
        raise AttributeError("a stacked table's weight is a view; use weight.data.copy_(rows)")

    def requires_grad_(self, mode: bool = True) -> "Rows":
        _require_same_freezing(self, mode)
        return self


def _require_same_freezing(rows: Tensor, requires_grad: bool) -> None:
    if rows.requires_grad != requires_grad:
        raise RuntimeError(
            "a stacked table shares a Parameter with others. Freeze it before you stack it, or "
            "give it a label in groups and use stack.parameter_of(name).requires_grad_()"
        )


# By address: the storages that own memory which a state dict may point into.
_owners: "weakref.WeakValueDictionary[int, UntypedStorage]" = weakref.WeakValueDictionary()


def _with_own_storage(matrix: Parameter, rows: Tensor) -> Tensor:
    """The same memory. safetensors and Accelerate keep only one of the tensors of a storage."""
    if type(rows) is not Tensor or rows.is_meta or not rows.numel() or not rows.is_contiguous():
        return rows
    owner = matrix.untyped_storage()
    if not owner.is_shared():
        # share_memory_() would free the memory under the entries. So the Parameter moves to a
        # second storage over that memory, and the first stays as it is.
        if (known := _owners.get(owner.data_ptr())) is not None:
            owner = known
        else:
            _owners[owner.data_ptr()] = owner
            place = matrix.storage_offset(), matrix.shape, matrix.stride()
            with torch.inference_mode(matrix.is_inference()):
                matrix.data = matrix.new_empty(0).set_(owner[:], *place)
    start = rows.data_ptr() - owner.data_ptr()
    return rows.new_empty(0).set_(owner[start : start + rows.nbytes], 0, rows.shape, rows.stride())


class StackedTable(EmbeddingBag):
    """It can be called alone, as the table that it replaced. The stack does not call it."""

    __jit_unused_properties__ = ["weight"]  # noqa: RUF012
    __jit_ignored_attributes__ = ["_matrices", "_slice"]  # noqa: RUF012

    def __init__(self, like: Table, matrices: Matrices, place: Slice) -> None:
        Table.__init__(self, place.rows, place.width, sparse=like.sparse, fused=like.fused)
        self.mode, self.padding_idx, self.include_last_offset = place[-3:]
        self.max_norm, self.norm_type, self.scale_grad_by_freq = None, 2.0, False
        self._slice = place
        vars(self)["_matrices"] = matrices  # not as a child, or each table would list them all

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _FIXED and "_matrices" in vars(self):
            cure = "copy into it" if name == "weight" else "set it before you stack the table"
            raise AttributeError(f"the {name} of a stacked table cannot be replaced; {cure}")
        super().__setattr__(name, value)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        rows = self._rows_in(self._parameter())
        is_plain = not torch.compiler.is_compiling() and type(rows) is Tensor
        return rows.as_subclass(Rows) if is_plain and not is_transformed() else rows

    def _parameter(self) -> Parameter:
        return vars(self)["_matrices"][self._slice.matrix]

    def _rows_in(self, values: Tensor) -> Tensor:
        return values[self._slice.first_row : self._slice.first_row + self._slice.rows]

    def requires_grad_(self, requires_grad: bool = True) -> "StackedTable":
        _require_same_freezing(self._parameter(), requires_grad)
        return self

    @torch.jit.unused
    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        return super().forward(*args, **kwargs)

    def _pool(self, bags: Bags) -> Tensor:
        layout = layout_of(1, self.embedding_dim, [(self._slice, 0, 0, "input")])
        kind = self.sparse, self.fused
        return pool_matrices([self._parameter()], [kind], [layout], *join([bags], ["input"]))

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep: bool) -> None:
        matrix = self._parameter()
        rows = self.weight if keep else _with_own_storage(matrix, self._rows_in(matrix.detach()))
        destination[f"{prefix}weight"] = rows
        super()._save_to_state_dict(destination, prefix, keep)

    def _load_from_state_dict(
        self, state: dict[str, Any], prefix: str, options: dict[str, Any], *rest: Any
    ) -> None:
        rows = Parameter(self._rows_in(self._parameter().detach()), requires_grad=False)
        with with_parameter(self, "weight", rows):
            copying = options | {"assign_to_params_buffers": False}
            super()._load_from_state_dict(state, prefix, copying, *rest)
