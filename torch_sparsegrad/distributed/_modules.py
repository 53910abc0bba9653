"""Tables that are sharded from their construction, and so need no call of `shard`."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from typing_extensions import Self

from .._base.memory import Device, empty_table
from .._ranks.peers import Group, Peers
from .._tables.table import Table, require_matrix
from ..nn import EmbeddingBag, EmbeddingBagCollection
from ..nn._collection import check_tables, pools
from ._table_shard import Shard


class ShardedEmbeddingBag(EmbeddingBag):
    """An `nn.EmbeddingBag` of which each rank's ``weight`` holds the rows ``rank::world``.

    ``num_embeddings`` counts the rows of the whole table. The other arguments, and the shapes of a
    call, are those of `nn.EmbeddingBag`.

    A lookup is a collective over ``group``, in evaluation too, and so is its backward pass. Every
    rank must build its tables in the same order. No rank ever holds a whole table, and the same
    ``torch.manual_seed`` gives the same standard normal table at any world size.

    ``average_gradients`` divides gradients by the world size, as DistributedDataParallel does.
    Without it they are summed, as on SparseCores.
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        *,
        mode: str = "mean",
        padding_idx: int | None = None,
        include_last_offset: bool = False,
        sparse: bool = True,
        fused: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
        group: Group = None,
        average_gradients: bool = True,
    ) -> None:
        options = mode, padding_idx, include_last_offset, sparse, fused
        Table.__init__(self, num_embeddings, embedding_dim, *options)
        self.weight = torch.nn.Parameter(torch.empty(0, device="meta"))
        Shard(self, Peers(group), average_gradients)
        self._start(device, dtype)

    @classmethod
    def from_pretrained(cls, full_table: Tensor, *, freeze: bool = True, **options: Any) -> Self:  # type: ignore[override]
        """Builds a table from this rank's rows of ``full_table``, ``[num_embeddings, dim]``.

        The rows are copied, and ``full_table`` may be memory-mapped. With ``freeze`` they do not
        train. ``options`` are the constructor's keywords.
        """
        require_matrix("full_table", full_table)
        device = options.pop("device", None) or full_table.device
        dtype = options.pop("dtype", None) or full_table.dtype
        table = cls(*full_table.shape, device="meta", dtype=dtype, **options)
        rows = full_table.detach()[table._shard.peers.rank :: table._shard.peers.size]
        shard = empty_table(rows.shape, dtype, device).copy_(rows)
        table.weight = torch.nn.Parameter(shard, requires_grad=not freeze)
        table._trust_weight()
        return table


class ShardedEmbeddingBagCollection(EmbeddingBagCollection):
    """An `nn.EmbeddingBagCollection` of sharded tables, which one exchange looks up together.

    ``tables`` maps names to sharded tables of one process group. ``features`` maps each feature to
    a table's name; by default each table has one feature, with the table's name.
    """

    def __init__(
        self, tables: Mapping[str, Table], features: Mapping[str, str] | None = None
    ) -> None:
        kind = "ShardedEmbeddingBag, or a bag from shard"
        check_tables(tables, lambda table: pools(table) and table._shard is not None, kind)
        super().__init__(tables, features)
        groups = {name: table._shard.peers.name for name, table in tables.items()}
        if len(set(groups.values())) > 1:
            raise ValueError(f"the tables must share one process group, but theirs are {groups}")
