"""A collection with sharded tables, which all share one exchange."""

from typing import Any

from torch import Tensor

from ..._base.bags import Bags
from ..._ragged.tensor import MaybeRagged
from ..._table import Table
from ...nn._collection import EmbeddingBagCollection
from ...nn._rewriting import must_be_called
from .._exchange.lookup import look_up_features
from .._peers import Peers
from .forms import Collective
from .table import ShardedTable


class ShardedCollection(Collective, EmbeddingBagCollection):
    @property
    def _peers(self) -> Peers:
        return next(table._peers for table in self.tables.values() if table._peers)

    def _must_call_tables(self) -> bool:
        tables = self.tables.values()
        return len({table._peers.name for table in tables if table._peers}) > 1 or any(
            must_be_called(table) or type(table)._pool not in (Table._pool, ShardedTable._pool)
            for table in tables
        )

    def _call_tables(self, *arguments: Any) -> dict[str, Tensor]:
        pooled = super()._call_tables(*arguments)
        self._peers.meet("the end of a collection's lookups")  # as a later table may have raised
        return pooled

    def _check_before_changing(self, parsed: dict[str, Bags]) -> None:
        """Routing checks them, and no table changes before every rank has routed."""

    def _look_up_together(
        self,
        inputs: dict[str, MaybeRagged],
        offsets: dict[str, Tensor] | None,
        weights: dict[str, MaybeRagged] | None,
    ) -> dict[str, Tensor]:
        features = self._features(inputs, offsets, weights)
        places = {name: i for i, name in enumerate(inputs)}
        slots = [(table, places.get(name)) for name, table in self._table_of.items()]
        pooled = look_up_features(self._peers, list(self.tables.values()), features, slots)
        return dict(zip(inputs, pooled, strict=True))
