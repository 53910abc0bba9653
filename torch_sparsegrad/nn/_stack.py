"""EmbeddingStack, which stores many tables in a few matrices and looks them up into one output."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter
from typing_extensions import Self

from .._base.bags import require_mode
from .._base.library import ops, services
from .._base.memory import empty_table
from .._base.reserved import in_use, reservation_of, zeros_on_demand
from .._base.torch_internals import call_hooks, is_eager
from .._gradient.forms import announce_lookup
from .._tables.hash_index import HashIndex
from .._tables.hash_table import require_rows_to_train
from .._tables.lookup import look_up
from .._tables.table import Table, mark_stacked_away
from ._collection import check_features, check_tables
from ._hashed import HashEmbeddingBag
from ._plain import EmbeddingBag
from ._rewriting import carry_over, require_replaceable
from ._stack_input import Slice, Stack
from ._stacked_table import FixedTables, Matrices, Stacked, StackedHashTable, StackedTable

_RELEASED_AT_ONCE = 1 << 21  # bytes


def _require_stackable(name: str, table: Table, first: Tensor) -> None:
    path = f"tables[{name!r}]"
    require_replaceable(path, table)
    if table._shard is not None:
        raise TypeError(f"{path} is sharded; stack the whole tables, and then shard the stack")
    if any(call_hooks(table)) or not isinstance(table._row_index, (HashIndex, type(None))):
        raise TypeError(
            f"{path} has hooks or an index, which a stack would not call; use "
            "EmbeddingBagCollection, or put the hooks on the stack"
        )
    if not isinstance(table.weight, Parameter):
        raise TypeError(f"the weight of {path} is computed or stacked, but must be a Parameter")
    require_mode(table.mode)
    table._require_declared_shape()
    if (table.weight.dtype, table.weight.device) != (first.dtype, first.device):
        raise ValueError(
            f"{path} is {table.weight.dtype} on {table.weight.device}, but the first table is "
            f"{first.dtype} on {first.device}; convert the tables with .to() before you stack them"
        )


def _arrange(
    tables: Mapping[str, Table], groups: Mapping[str, Hashable]
) -> tuple[dict[str, Slice], list[int]]:
    """Assigns the tables to matrices. Returns each table's Slice, and each matrix's row count.

    Tables that share a weight share their rows.
    """
    for name in groups:
        if name not in tables:
            raise ValueError(f"groups has {name!r}, but the tables are {list(tables)}")
    matrix_of: dict[object, int] = {}
    placed: dict[Tensor, tuple[int, int, str]] = {}
    slices: dict[str, Slice] = {}
    sizes: list[int] = []
    for name, table in tables.items():
        weight = table.weight
        gradient = table.sparse, table.fused, weight.requires_grad
        kind = weight.shape[1], *gradient, type(table._row_index), groups.get(name)
        if (matrix := matrix_of.setdefault(kind, len(sizes))) == len(sizes):
            sizes.append(0)
        if weight not in placed:
            placed[weight] = matrix, sizes[matrix], name
            sizes[matrix] += len(weight)
        own_matrix, first_row, owner = placed[weight]
        if own_matrix != matrix:
            raise ValueError(
                f"tables[{name!r}] shares its weight with tables[{owner!r}], but not its label in "
                "groups or its kind of gradient; give both the same label, sparse and fused"
            )
        pooling = table.mode, table._skipped_id(), table.include_last_offset
        slices[name] = Slice(matrix, first_row, len(weight), weight.shape[1], *pooling)
    return slices, sizes


class EmbeddingStack(Stack):
    """Looks up many tables into one ``[batch, total width]`` matrix, at the speed of one table.

    ``tables`` and ``features`` are as for `EmbeddingBagCollection`, and so is the state dict. The
    tables may be plain or hashed, and must have one type and device. The stack takes over their
    weights, and leaves the original modules on the meta device. Each table keeps its mode, its
    padding and its range of ids, and ``stack.tables[name].weight`` is a view of its rows.

    Tables share one Parameter if they are all plain or all hashed, and agree in width, ``sparse``,
    ``fused`` and ``requires_grad``. ``groups`` maps table names to labels. Tables with different
    labels never share a Parameter, so they can have different optimizers. Tables that are given on
    the meta device stay there until ``to_empty`` and `reset_parameters`.

    >>> tables = {"user": tsg.nn.EmbeddingBag(100, 4), "ad": tsg.nn.EmbeddingBag(50, 2)}
    >>> stack = tsg.nn.EmbeddingStack(tables)
    >>> stack(torch.tensor([[7, 3], [99, 49]])).shape, stack.columns["ad"]
    (torch.Size([2, 6]), slice(4, 6, None))
    """

    def __init__(
        self,
        tables: Mapping[str, Table],
        features: Mapping[str, str] | None = None,
        *,
        groups: Mapping[str, Hashable] | None = None,
    ) -> None:
        kinds = EmbeddingBag, HashEmbeddingBag
        check_tables(tables, lambda t: isinstance(t, kinds), "EmbeddingBag or HashEmbeddingBag")
        tables = dict(tables.items())
        features = {name: name for name in tables} if features is None else dict(features)
        check_features(features, list(tables))
        if not features:
            raise ValueError("features is empty, but must have at least one feature")
        for name, table in tables.items():
            _require_stackable(name, table, next(iter(tables.values())).weight)
        slices, sizes = _arrange(tables, groups or {})
        super().__init__(slices, features)
        one_of_each = {slices[name].matrix: table for name, table in tables.items()}
        self._kinds = [
            (bool(one_of_each[i].sparse), bool(one_of_each[i].fused)) for i in self._read
        ]
        self.weights = Matrices()
        for i, rows in enumerate(sizes):
            allocate = zeros_on_demand if one_of_each[i]._row_index else empty_table
            like = one_of_each[i].weight
            matrix = allocate((rows, like.shape[1]), like.dtype, like.device)
            self.weights.append(Parameter(matrix, like.requires_grad))
        del like
        stacked = {
            name: (StackedHashTable if table._row_index else StackedTable)(
                table, self.weights, slices[name], sizes[slices[name].matrix] == slices[name].rows
            )
            for name, table in tables.items()
        }
        self.tables = FixedTables(stacked)
        for name, table in tables.items():
            carry_over(table, stacked[name], {})
        read = set(features.values())
        self._is_read = [name in read for name in tables]
        self._take_weights(tables)

    @torch.no_grad()
    def _take_weights(self, tables: dict[str, Table]) -> None:
        """Copies the tables' rows into the stack, and frees each table before the next."""
        freed = 0
        for name, table in tables.items():
            if not (weight := table.weight).is_meta:
                for rows in in_use(weight):
                    self.tables[name]._store().weight[: len(rows)] = rows
                    freed += rows.nbytes
                mark_stacked_away(weight)
                table.weight = Parameter(weight.to("meta"), weight.requires_grad)
                weight = rows = table.weight  # or these names would keep the old memory
            if table._row_index:
                table._row_index = HashIndex(table._row_index.settings, "meta")
                table._mark_weight()
            if freed >= _RELEASED_AT_ONCE:
                services.release_freed_pages()
                freed = 0

    def parameter_of(self, name: str) -> Parameter:
        """Returns the Parameter that holds the table ``name``, and perhaps other tables too."""
        if name not in self._slices:
            raise ValueError(f"name is {name!r}, but the tables are {list(self._slices)}")
        return self.weights[self._slices[name].matrix]

    def _tables_in(self, matrix: int) -> list[Stacked]:
        """Returns a matrix's tables in row order. Tables that share rows appear once."""
        own = {t._slice[1:3]: t for t in self.tables.values() if t._slice.matrix == matrix}
        return [own[place] for place in sorted(own)]

    def reset_parameters(self) -> None:
        """Initialises each table as it would be initialised outside a stack."""
        for table in self.tables.values():
            table.reset_parameters()

    def _for_look_up(self, keys: list[str]) -> tuple[Any, ...]:
        """Returns the plan, each matrix's largest table, the hash tables and all hook dicts."""
        tables = dict(self.tables.items())
        plan, hashed, _, _ = self._arrange(keys, {n: t._routed_slice() for n, t in tables.items()})
        largest = {t._slice.matrix: t for t in sorted(tables.values(), key=lambda t: t._slice.rows)}
        hooks = [each for table in tables.values() for each in call_hooks(table)]
        return plan, [largest[i] for i in self._read], [tables[name] for name in hashed], hooks

    def _pool_planned(self, keys: list[str] | None, arrays: list[Tensor | None]) -> Tensor | None:
        holder = self.weights
        matrices = [getattr(holder, str(i)) for i in self._read]
        if self._shard is None and not is_eager(matrices[0]):
            self._require_no_hooks(any(any(call_hooks(each)) for each in self.tables.values()))
            for matrix, kind in zip(matrices, self._kinds, strict=True):
                announce_lookup(matrix, *kind)
            return None
        plan, tables, hash_tables, hooks = self._remembered(keys, self._for_look_up)
        self._require_no_hooks(any(hooks))
        return look_up(plan, tables, matrices, hash_tables, arrays)[0]

    def _require_no_hooks(self, has_hooks: bool) -> None:
        if has_hooks:
            names = [name for name, table in self.tables.items() if any(call_hooks(table))]
            raise RuntimeError(
                f"the stacked tables {names} have hooks, but a stack does not call its tables; put "
                "the hooks on the stack, whose `columns` say where each feature is"
            )

    def __prepare_scriptable__(self) -> Self:
        self._require_no_hooks(any(any(call_hooks(each)) for each in self.tables.values()))
        return self

    def _find_keys(self, indexes: list[int], ids: Tensor, offsets: Tensor | None) -> Tensor:
        words = torch.jit.annotate(list[Tensor], [])
        for i, table in enumerate(self.tables.values()):
            if table._row_index is not None:  # noqa: SIM102  (or TorchScript compiles both)
                if self._is_read[i]:
                    words.append(table._row_index.words)
        rows = ops.find_keys(words, indexes, ids, offsets)
        if torch.jit.is_scripting():
            for matrix in self.weights:
                require_rows_to_train(rows, matrix, self.training)
        return rows

    def _public_op(
        self, layouts: list[str], ids: Tensor, offsets: Tensor | None, weights: Tensor | None
    ) -> Tensor:
        matrices = [matrix for matrix in self.weights]
        read, sparse = [matrices[i] for i in self._read], [kind[0] for kind in self._kinds]
        return ops.embedding_stack(read, layouts, ids, offsets, weights, sparse)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        for table in self.tables.values():
            if table._row_index:
                table._require_movable(fn)
        return super()._apply(fn, recurse)

    def _load_from_state_dict(
        self, state: dict[str, Any], prefix: str, options: dict[str, Any], *rest: Any
    ) -> None:
        """Emulates `assign=True`, by first giving each matrix the saved type and device.

        The tables then copy their rows in, because a view of a matrix cannot be assigned.
        """
        if options.get("assign_to_params_buffers"):
            saved: list[dict[str, Any]] = [{} for _ in self.weights]
            for child, table in self.tables.named_children():
                key = f"{prefix}tables.{child}.weight"
                saved[table._slice.matrix][key] = state.get(key)
            for i, matrix in enumerate(list(self.weights)):
                self.weights[i] = _ready_for(matrix, saved[i])
        super()._load_from_state_dict(state, prefix, options, *rest)


def _ready_for(matrix: Parameter, saved: dict[str, Any]) -> Parameter:
    missing = [key for key, rows in saved.items() if not isinstance(rows, Tensor)]
    kinds = {(rows.dtype, rows.device) for rows in saved.values() if isinstance(rows, Tensor)}
    if kinds <= {(matrix.dtype, matrix.device)}:
        return matrix
    if missing or len(kinds) > 1:
        raise ValueError(
            f"{list(saved)} share a Parameter, so assign=True needs all of them, in one type and "
            f"on one device; the state dict has {sorted(map(str, kinds))} and lacks {missing}"
        )
    allocate = zeros_on_demand if reservation_of(matrix) else empty_table
    return Parameter(allocate(matrix.shape, *kinds.pop()), matrix.requires_grad)
