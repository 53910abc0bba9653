"""One table of a stack, whose weight is a view of a matrix that the stack holds."""

import weakref
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor, UntypedStorage
from torch.nn import Parameter, ParameterList
from typing_extensions import Self

from .._base.bags import HAS_HOLES, Bags
from .._base.library import ops
from .._base.limits import MAX_ROWS
from .._base.reserved import sparing_unused_rows
from .._base.shards import ShardRows, as_shard
from .._base.torch_internals import is_eager, is_transformed, no_torch_function, with_parameter
from .._gradient.forms import announce_lookup
from .._tables.lookup import look_up
from .._tables.plan import Plan
from .._tables.table import Table
from ._hashed import HashEmbeddingBag
from ._named_tables import NamedTables
from ._plain import EmbeddingBag
from ._stack_input import Slice, join

_FIXED = ("weight", "num_embeddings", "embedding_dim", "sparse", "fused", *Slice._fields[-3:])
_SHARES = (
    "a stacked table shares a Parameter with others, so it cannot {} by itself. {}ive it a label "
    "in groups, and use stack.parameter_of(name)"
)


class Matrices(ParameterList):
    """A stack's Parameters. They are not in the state dict, where each table saves its own rows."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        return super()._apply(sparing_unused_rows(fn), recurse)

    def _save_to_state_dict(self, *args: Any) -> None:
        pass

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        _, _, _, unexpected, _ = rest
        unexpected += [key for key in state if key.startswith(prefix)]


class FixedTables(NamedTables):
    """A stack's tables. Edits are refused, as the stack would never read a table put in later."""

    def _refuse(self, *args: object) -> NoReturn:
        raise TypeError(
            "a stack's tables are fixed; copy into a table's weight, or stack them anew"
        )

    __setitem__ = __delitem__ = clear = _refuse

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, *rest: Any, **kwargs: Any
    ) -> Any:
        """Yields the stack's matrices, which torch would miss, since they are not children here."""
        matrices = vars(next(iter(self.values())))["_matrices"]
        return matrices.named_parameters(prefix, *rest, **kwargs) if recurse else iter(())


class Rows(Tensor):
    """A stacked table's weight: a view that refuses any edit which would not reach its matrix."""

    __torch_function__ = no_torch_function
    # Through this table, `gather` gives the matrix the right form of gradient.
    _stacked_table: "Stacked"

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, other: Tensor) -> NoReturn:
        raise AttributeError("a stacked table's weight is a view; use weight.data.copy_(rows)")

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "requires_grad":
            self.requires_grad_(value)
        else:
            super().__setattr__(name, value)

    def requires_grad_(self, mode: bool = True) -> Self:
        self._stacked_table.requires_grad_(mode)
        return self

    def register_hook(self, hook: Any) -> NoReturn:
        raise RuntimeError(
            "a stacked table's weight is a view, which gets no gradient; put the hook on "
            "stack.parameter_of(name)"
        )

    register_post_accumulate_grad_hook = register_hook

    @property
    def retains_grad(self) -> NoReturn:  # type: ignore[override]
        """Raises a helpful error when the view is given to an optimizer.

        torch's optimizers read this property of a non-leaf tensor just before they refuse it.
        """
        raise ValueError(_SHARES.format("be optimized", "G"))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return Tensor.detach(self).__reduce_ex__(protocol)


class _RowsOfShard(Rows, ShardRows):
    """The weight of a stacked table that is sharded. Its aliases are marked as shards too."""


# The storages that own memory which a state dict's entries may point into, by address.
_owners: "weakref.WeakValueDictionary[int, UntypedStorage]" = weakref.WeakValueDictionary()


def _with_own_storage(matrix: Parameter, rows: Tensor) -> Tensor:
    """Returns `rows` over the same memory, but with a storage object of its own.

    Of the tensors in a state dict that share a storage, safetensors and Accelerate keep only one.
    """
    if type(rows) is not Tensor or rows.is_meta or not rows.numel() or not rows.is_contiguous():
        return rows
    owner = matrix.untyped_storage()
    if not owner.is_shared():
        # A later share_memory_() on the Parameter would free the memory that the state dict points
        # into. So the Parameter moves to a second storage over that memory, and the owning storage
        # is left untouched.
        if (known := _owners.get(owner.data_ptr())) is not None:
            owner = known
        else:
            _owners[owner.data_ptr()] = owner
            place = matrix.storage_offset(), matrix.shape, matrix.stride()
            with torch.inference_mode(matrix.is_inference()):
                matrix.data = matrix.new_empty(0).set_(owner[:], *place)
    start = rows.data_ptr() - owner.data_ptr()
    return rows.new_empty(0).set_(owner[start : start + rows.nbytes], 0, rows.shape, rows.stride())


class Stacked(Table):
    """The mixin for a table inside a stack, listed before the table's own class among the bases.

    The stack does not call such a table, but a user can call it like the table that it replaced.
    """

    __jit_ignored_attributes__ = ["_matrices", "_slice"]  # noqa: RUF012

    def __init__(self, like: Table, matrices: Matrices, place: Slice, is_alone: bool) -> None:
        Table.__init__(self, place.rows, place.width, sparse=like.sparse, fused=like.fused)
        self.mode, self.padding_idx = place.mode, like.padding_idx
        self.include_last_offset, self._row_index = place.include_last_offset, like._row_index
        self.max_norm, self.norm_type, self.scale_grad_by_freq = None, 2.0, False
        self._slice, self._first_row, self._is_alone = place, place.first_row, is_alone
        # Bypasses submodule registration, or each table would list all the matrices as its own.
        vars(self)["_matrices"] = matrices
        self._mark_weight()

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _FIXED and "_matrices" in vars(self):
            cure = "copy into it" if name == "weight" else "set it before you stack the table"
            raise AttributeError(f"the {name} of a stacked table cannot be replaced; {cure}")
        super().__setattr__(name, value)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        rows = self._rows_in(self._parameter())
        if torch.compiler.is_compiling() or type(rows) is not Tensor or is_transformed():
            return rows
        (rows := rows.as_subclass(Rows))._stacked_table = self
        if self._peers().size > 1:
            return as_shard(rows, _RowsOfShard, self._peers(), self.num_embeddings)
        return rows

    def _parameter(self) -> Parameter:
        return vars(self)["_matrices"][self._slice.matrix]

    def _first_id(self) -> int:
        return self._slice.first_row

    def _rows_in(self, values: Tensor) -> Tensor:
        rows = len(self._own_rows()) if self._shard else self._slice.rows
        return values[self._first_row : self._first_row + rows]

    def _whole_rows(self) -> int:
        return len(self._parameter()) * self._peers().size

    def _routed_slice(self) -> Slice:
        """Returns the table's Slice, in the row numbers by which a sharded lookup routes ids.

        Over all ranks, a plain table starts at a multiple of the world size. A hash table's ids
        stand for positions in the call's input instead, so its range is unlimited.
        """
        if self._shard is None:
            return self._slice
        if self._slice.padding_idx == HAS_HOLES:
            return self._slice._replace(first_row=0, rows=MAX_ROWS)
        return self._slice._replace(first_row=self._first_row * self._peers().size)

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Any]]:
        """Yields the table's weight, but only with `recurse`.

        Code that walks a model asks each module without `recurse`, and so finds only the stack's
        matrices.
        """
        if recurse:
            with torch.enable_grad():  # or the view would pass for a leaf
                weight = self._parameter() if self._is_alone else self.weight
            yield f"{prefix}.weight".removeprefix("."), weight
        yield from super().named_parameters(prefix, recurse, remove_duplicate)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        if not self._is_alone and self._parameter().requires_grad != requires_grad:
            cure = "Freeze it before you stack it, or g"
            raise RuntimeError(_SHARES.format("be frozen or unfrozen", cure))
        self._parameter().requires_grad_(requires_grad)
        return self

    @torch.jit.unused
    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        return super().forward(*args, **kwargs)

    def _pool(self, bags: Bags) -> Tensor:
        return self._pool_slice(self._routed_slice(), *join([bags], ["input"]))

    def _gather(self, indices: Tensor) -> Tensor:
        """Looks up rows by row number, ignoring the table's padding and keys."""
        place = self._slice._replace(mode="sum", padding_idx=None)
        rows = self._pool_slice(place, indices.reshape(-1, 1), None, None)
        return rows.view(*indices.shape, place.width)

    def _pool_slice(self, place: Slice, ids: Tensor, *rest: Tensor | None) -> Tensor:
        plan = Plan([place.feature(0, 0, 0, 0, "input")], [place.width], 1)
        matrix, hash_tables = self._parameter(), [self] * len(plan.hash_matrices)
        if self._shard is not None or is_eager(matrix):
            return look_up(plan, [self], [matrix], hash_tables, [ids, *rest])[0]
        announce_lookup(matrix, self.sparse, self.fused)
        rows = self._row_index(ids) if hash_tables else ids
        return ops.embedding_stack([matrix], plan.layouts(), rows, *rest, [self.sparse])


class StackedHashTable(Stacked, HashEmbeddingBag):
    __jit_unused_properties__ = ["weight", *HashEmbeddingBag.__jit_unused_properties__]  # noqa: RUF012


class StackedTable(Stacked, EmbeddingBag):  # type: ignore[misc, override]
    __jit_unused_properties__ = ["weight"]  # noqa: RUF012

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep: bool) -> None:
        matrix = self._parameter()
        rows = self.weight if keep else _with_own_storage(matrix, self._rows_in(matrix.detach()))
        destination[f"{prefix}weight"] = rows
        super()._save_to_state_dict(destination, prefix, keep)

    def _load_rows(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        with with_parameter(self, "weight", Parameter(self._store().weight, requires_grad=False)):
            copying = rest[0] | {"assign_to_params_buffers": False}
            super()._load_rows(state, prefix, copying, *rest[1:])
