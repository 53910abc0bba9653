"""Tables that are built as shards, in place of being given to `shard`."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from typing_extensions import Self

from .._base.memory import Device, empty_table
from .._ragged.tensor import MaybeRagged
from .._table import Table, UnpooledTable, require_matrix
from ..nn import EmbeddingBag, EmbeddingBagCollection
from ..nn._collection import Collection, check_tables
from ._peers import Group, Peers
from ._sharded.collection import ShardedCollection
from ._sharded.table import ShardedTable, refuse_other_shards

_refuse_other_shards = refuse_other_shards  # pickles of format 1 name it


class ShardedEmbeddingBag(ShardedTable):
    """`nn.EmbeddingBag`, with the rows ``rank, rank + world, ...`` in each rank's ``weight``.

    A lookup is a collective over ``group``, in evaluation too, and so is its backward pass. Every
    rank builds its tables in the same order. No rank ever holds a whole one, and the same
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
        self._peers = Peers(group)
        self._allocate(device, dtype)
        self._enlist(self._peers, average_gradients)
        self.reset_parameters()

    @classmethod
    def from_pretrained(cls, full_table: Tensor, *, freeze: bool = True, **options: Any) -> Self:
        """Copies this rank's rows of ``full_table``, which may be memory-mapped."""
        require_matrix("full_table", full_table)
        device = options.pop("device", None) or full_table.device
        dtype = options.pop("dtype", None) or full_table.dtype
        table = cls(*full_table.shape, device="meta", dtype=dtype, **options)
        rows = full_table.detach()[table._peers.rank :: table._peers.size]
        shard = empty_table(rows.shape, dtype, device).copy_(rows)
        table.weight = torch.nn.Parameter(shard, requires_grad=not freeze)
        table._trust_weight()
        return table

    def forward(
        self,
        input: MaybeRagged,
        offsets: Tensor | None = None,
        per_sample_weights: MaybeRagged | None = None,
    ) -> Tensor:
        """As `nn.EmbeddingBag`, on this rank's bags. It may have none."""
        return super().forward(input, offsets, per_sample_weights)

    def extra_repr(self) -> str:
        return (
            f"{self.num_embeddings}, {self.embedding_dim}, mode={self.mode!r}{super().extra_repr()}"
        )

    def _plain_class(self) -> Any:
        return EmbeddingBag

    def _plain_state(self) -> dict[str, Any]:
        torchs = {"max_norm": None, "norm_type": 2.0, "scale_grad_by_freq": False}
        return super()._plain_state() | torchs | {"_load_state_dict_pre_hooks": {}}


def _is_sharded_and_pools(table: object) -> bool:
    return isinstance(table, ShardedTable) and not isinstance(table, UnpooledTable)


class ShardedEmbeddingBagCollection(ShardedCollection):
    """`nn.EmbeddingBagCollection` for sharded tables, which all share one exchange."""

    def __init__(
        self, tables: Mapping[str, ShardedEmbeddingBag], features: Mapping[str, str] | None = None
    ) -> None:
        check_tables(tables, _is_sharded_and_pools, "ShardedEmbeddingBag, or a bag from shard")
        Collection.__init__(self, tables, features)
        groups = {name: table._peers.name for name, table in tables.items()}
        if len(set(groups.values())) > 1:
            raise ValueError(f"the tables must share one process group, but theirs are {groups}")

    def forward(
        self,
        inputs: dict[str, MaybeRagged],
        offsets: dict[str, Tensor] | None = None,
        per_sample_weights: dict[str, MaybeRagged] | None = None,
    ) -> dict[str, Tensor]:
        """As `nn.EmbeddingBagCollection`, on this rank's bags."""
        return super().forward(inputs, offsets, per_sample_weights)

    def _plain_class(self) -> Any:
        return EmbeddingBagCollection
