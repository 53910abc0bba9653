"""Many tables as a few matrices, looked up into one output."""

from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from .._base.bags import require_mode
from .._base.library import services
from .._base.memory import empty_table
from .._base.torch_internals import has_call_hooks
from .._table import Table, mark_stacked_away
from ._collection import check_features, check_tables
from ._embedding_bag import EmbeddingBag
from ._rewriting import carry_over, require_replaceable
from ._stack_input import Slice, Stack
from ._stacked_table import FixedTables, Matrices, StackedTable, pool_matrices

_RELEASED_AT_ONCE = 1 << 21  # bytes


def _require_stackable(name: str, table: EmbeddingBag, first: Tensor) -> None:
    path = f"tables[{name!r}]"
    require_replaceable(path, table)
    if table._peers is not None:
        raise TypeError(f"{path} is sharded; stack the whole tables, and then shard the stack")
    if has_call_hooks(table) or table._row_index is not None:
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
            f"{first.dtype} on {first.device}"
        )


def _arrange(
    tables: Mapping[str, EmbeddingBag], groups: Mapping[str, Hashable]
) -> tuple[dict[str, Slice], list[int]]:
    """Each table's place, and the rows of each matrix. Tables with one weight share their rows."""
    for name in groups:
        if name not in tables:
            raise ValueError(f"groups has {name!r}, but the tables are {list(tables)}")
    matrix_of: dict[Hashable, int] = {}
    placed: dict[Tensor, tuple[int, int, str]] = {}
    slices: dict[str, Slice] = {}
    sizes: list[int] = []
    for name, table in tables.items():
        weight = table.weight
        kind = weight.shape[1], table.sparse, table.fused, weight.requires_grad, groups.get(name)
        if (matrix := matrix_of.setdefault(kind, len(sizes))) == len(sizes):
            sizes.append(0)
        if weight not in placed:
            placed[weight] = matrix, sizes[matrix], name
            sizes[matrix] += len(weight)
        own_matrix, first_row, owner = placed[weight]
        if own_matrix != matrix:
            raise ValueError(
                f"tables[{name!r}] shares its weight with tables[{owner!r}], but not its label in "
                "groups or its kind of gradient"
            )
        pooling = table.mode, table.padding_idx, table.include_last_offset
        slices[name] = Slice(matrix, first_row, len(weight), weight.shape[1], *pooling)
    return slices, sizes


class EmbeddingStack(Stack):
    """Looks up many tables into one ``[batch, total width]`` matrix, at the speed of one table.

    ``tables`` and ``features`` are as for `EmbeddingBagCollection`, and so is the state dict. The
    stack takes over the tables' weights, which have one type and device, and leaves those modules
    on the meta device. Each keeps its mode, its padding and its range of ids, and
    ``tables[name].weight`` is a view of its rows.

    Tables that agree in width, kind of gradient and ``requires_grad`` share one Parameter.
    ``groups`` maps tables to labels; different labels never share one, so they can have optimizers
    of their own. Tables on the meta device stay there until ``to_empty`` and `reset_parameters`.

    >>> tables = {"user": tsg.nn.EmbeddingBag(100, 4), "ad": tsg.nn.EmbeddingBag(50, 2)}
    >>> stack = tsg.nn.EmbeddingStack(tables)
    >>> stack(torch.tensor([[7, 3], [99, 49]])).shape, stack.columns["ad"]
    (torch.Size([2, 6]), slice(4, 6, None))
    """

    def __init__(
        self,
        tables: Mapping[str, EmbeddingBag],
        features: Mapping[str, str] | None = None,
        *,
        groups: Mapping[str, Hashable] | None = None,
    ) -> None:
        check_tables(tables, lambda table: isinstance(table, EmbeddingBag), "EmbeddingBag")
        tables = dict(tables.items())
        features = {name: name for name in tables} if features is None else dict(features)
        check_features(features, list(tables))
        if not features:
            raise ValueError("features is empty")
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
            like = one_of_each[i].weight
            matrix = empty_table((rows, like.shape[1]), like.dtype, like.device)
            self.weights.append(Parameter(matrix, like.requires_grad))
        del like
        stacked = {n: StackedTable(table, self.weights, slices[n]) for n, table in tables.items()}
        self.tables: Any = FixedTables(stacked)
        for name, table in tables.items():
            carry_over(table, stacked[name], {})
        self._take_weights(tables)

    @torch.no_grad()
    def _take_weights(self, tables: dict[str, EmbeddingBag]) -> None:
        """Each is freed before the next is copied."""
        freed = 0
        for name, table in tables.items():
            if not table.weight.is_meta:
                self.tables[name].weight.copy_(table.weight)
                freed += table.weight.nbytes
                mark_stacked_away(table.weight)
                table.weight = Parameter(table.weight.to("meta"), table.weight.requires_grad)
            if freed >= _RELEASED_AT_ONCE:
                services.release_freed_pages()
                freed = 0

    def parameter_of(self, name: str) -> Parameter:
        """The Parameter that holds this table's rows."""
        if name not in self._slices:
            raise ValueError(f"name is {name!r}, but the tables are {list(self._slices)}")
        return self.weights[self._slices[name].matrix]

    def _matrix(self, index: int) -> Table:
        """One of the Parameters, as a table of all its rows."""
        whole = Table(*self.weights[index].shape)
        whole.weight = self.weights[index]
        return whole

    def reset_parameters(self) -> None:
        """Initialises each table as `EmbeddingBag` does."""
        for table in self.tables.values():
            table.reset_parameters()

    def _pool(
        self, layouts: list[str], ids: Tensor, offsets: Tensor | None, weights: Tensor | None
    ) -> Tensor:
        matrices = [matrix for matrix in self.weights]
        read = [matrices[i] for i in self._read]
        return pool_matrices(read, self._kinds, layouts, ids, offsets, weights)

    def _load_from_state_dict(
        self, state: dict[str, Any], prefix: str, options: dict[str, Any], *rest: Any
    ) -> None:
        """The tables copy their rows in, so `assign` first gives them the saved type and device."""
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
    return Parameter(empty_table(matrix.shape, *kinds.pop()), matrix.requires_grad)
