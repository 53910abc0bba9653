"""A stack with sharded matrices.

Each of its tables is sharded as one alone is, and a rank's parts lie end to end. A part has the
same length on every rank, so it may end in a row of zeros. The matrix is then one sharded table, in
which each of the stack's starts at a multiple of the world size.
"""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..._base.bags import Bags
from ..._base.shards import ShardRows, as_shard
from ..._table import Table
from ...nn._stack import EmbeddingStack
from ...nn._stack_input import join, layout_of
from ...nn._stacked_table import Rows, StackedTable
from .._exchange.lookup import look_up_stack
from .._peers import Peers
from .forms import Collective
from .table import ShardedTable


class _RowsOfShard(Rows, ShardRows):
    @property
    def data(self) -> Tensor:
        return as_shard(self.detach(), ShardRows, self._peers, self._whole_rows)

    @data.setter
    def data(self, rows: Tensor) -> None:
        Rows.data.fset(self, rows)  # type: ignore[attr-defined]


class ShardedStackedTable(ShardedTable, StackedTable):  # type: ignore[misc]
    if TYPE_CHECKING:
        _first_key: int  # where its part starts in each rank's matrix

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        rows = super().weight
        if type(rows) is Rows and self._peers.size > 1:
            return as_shard(rows, _RowsOfShard, self._peers, self.num_embeddings)
        return rows

    def _whole_rows(self) -> int:
        return len(self._parameter()) * self._peers.size

    def _rows_in(self, values: Tensor) -> Tensor:
        return values[self._first_key : self._first_key + len(self._own_rows())]

    def _trust_weight(self) -> None:
        end = self._first_key + -(-self.num_embeddings // self._peers.size)
        if (spare := self._first_key + len(self._own_rows())) < end:
            self._parameter().data[spare:end] = 0
        super()._trust_weight()

    def _stand_ins(self) -> dict[Any, Any]:
        return {}  # the stack has them

    def _pool(self, bags: Bags) -> Tensor:
        place = self._slice._replace(first_row=self._first_key * self._peers.size)
        layout = layout_of(1, self.embedding_dim, [(place, 0, 0, "input")])
        return look_up_stack(self._peers, [self], [layout], *join([bags], ["input"]))


class ShardedStack(Collective, EmbeddingStack):
    """Its slices and layouts stay those of the whole stack."""

    if TYPE_CHECKING:
        _leads: dict[int, str]  # each matrix's largest table, which stands for it in the exchange
        _aligned: dict[tuple[int, str], str]  # the last layouts, for the sharded matrices

    @property
    def _peers(self) -> Peers:
        leads = (self.tables[name] for name in self._leads.values())
        return next(table._peers for table in leads if table._peers)

    def _tables_in(self, matrix: int) -> list[Any]:
        """In the order of their rows, with one of those that share them."""
        own = {t._slice[1:3]: t for t in self.tables.values() if t._slice.matrix == matrix}
        return [own[place] for place in sorted(own)]

    def _align(self, matrix: int, layout: str) -> str:
        tables = self._tables_in(matrix)
        if tables[0]._peers is None:
            return layout
        moved = {t._slice[1:3]: t._first_key * t._peers.size for t in tables}
        head, *lines = layout.split("\n")
        fields = [line.split(" ", 4) for line in lines]
        for each in fields:
            each[2] = str(moved[int(each[2]), int(each[3])])
        return "\n".join([head, *map(" ".join, fields)])

    def _pool(
        self, layouts: list[str], ids: Tensor, offsets: Tensor | None, weights: Tensor | None
    ) -> Tensor:
        keys = list(zip(self._read, layouts, strict=True))
        if any(key not in self._aligned for key in keys):
            self._aligned = {key: self._align(*key) for key in keys}
        leads = [self.tables[self._leads[matrix]] for matrix in self._read]
        aligned = [self._aligned[key] for key in keys]
        return look_up_stack(self._peers, leads, aligned, ids, offsets, weights)

    def _matrix(self, index: int) -> Table:
        tables = self._tables_in(index)
        if (peers := tables[0]._peers) is None:
            return super()._matrix(index)
        return _ShardOfMatrix(self.weights[index], tables, peers)

    def _stand_ins(self) -> dict[Any, Any]:
        found = {}
        for i, matrix in enumerate(self.weights):
            if (tables := self._tables_in(i))[0]._peers:
                rows = sum(table.num_embeddings for table in tables)
                whole = matrix.new_empty(rows, matrix.shape[1], device="meta")
                found[matrix] = torch.nn.Parameter(whole, matrix.requires_grad)
        return found


class _ShardOfMatrix(Table):
    """This rank's rows of a matrix, by their ids in the whole stack."""

    def __init__(self, weight: Tensor, tables: list[Any], peers: Peers) -> None:
        super().__init__(sum(table.num_embeddings for table in tables), weight.shape[1])
        self.weight, self._peers, self._parts = weight, peers, tuple(tables)

    def _whole_rows(self) -> int:
        return self._parts[0]._whole_rows()

    def _ids_of_rows(self) -> Tensor:
        ids = torch.full((len(self.weight),), -1, device=self.weight.device)
        for table in self._parts:
            own, part = table._own_rows(), table._rows_in(ids)
            torch.arange(len(own), out=part).mul_(own.step).add_(table._slice.first_row + own.start)
        return ids
