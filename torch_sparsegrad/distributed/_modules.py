"""Sharded tables as modules."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from typing_extensions import Self

from .._base.bags import Feature
from .._base.library import ops
from .._base.memory import Device, empty_table
from .._base.torch_internals import outside_compiler
from .._ragged.tensor import MaybeRagged
from .._table import Table, require_matrix
from ..nn._collection import Collection, check_tables
from ._exchange.lookup import sharded_lookup
from ._exchange.stack import number_table
from ._foreign import check_shard_leaving
from ._peers import Group, Peers
from ._tampering import Witness


class ShardedEmbeddingBag(Table):
    """`nn.EmbeddingBag`, with the rows ``rank, rank + world, ...`` in each rank's ``weight``.

    A lookup is a collective over ``group``, in evaluation too, and so is its backward pass. Every
    rank builds its tables in the same order. No rank ever holds a whole one, and the same
    ``torch.manual_seed`` gives the same standard normal table at any world size.

    ``average_gradients`` divides gradients by the world size, as DistributedDataParallel does.
    Without it they are summed, as on SparseCores.
    """

    _peers: Peers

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
        super().__init__(
            num_embeddings, embedding_dim, mode, padding_idx, include_last_offset, sparse, fused
        )
        self.average_gradients = average_gradients
        self._peers = Peers(group)
        self._allocate(device, dtype)
        self._number = number_table(self, self._peers)
        self.reset_parameters()
        self.register_load_state_dict_pre_hook(_refuse_other_shards)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._number = number_table(self, self._peers)  # a copy is another table
        self._witness = Witness(self)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_witness"}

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

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draws the table anew. Scale the weight afterwards for another deviation."""
        rank, world = self._peers.rank, self._peers.size
        if not self.weight.is_meta:
            seed = int(torch.randint(1 << 62, (), device="cpu"))
            ops._normal_rows_(self.weight, seed, rank, world)
            if self.padding_idx is not None and self.padding_idx % world == rank:
                self.weight[self.padding_idx // world] = 0
        self._trust_weight()

    def _trust_weight(self) -> None:
        self._witness = Witness(self)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self._trust_weight()

    @torch.no_grad()
    def full_weight(self) -> Tensor:
        """The whole table, on every rank. It is a collective, for tables that fit."""
        peers = self._peers
        self._check_world()
        peers.together(f"full_weight() of table #{self._number}", self._require_declared_shape)
        full = self.weight.new_empty(self.num_embeddings, self.embedding_dim)
        counts = [len(range(rank, self.num_embeddings, peers.size)) for rank in range(peers.size)]
        for rank, rows in enumerate(peers.gather_rows(self.weight, counts)):
            full[rank :: peers.size] = rows
        return full

    @outside_compiler
    def forward(
        self,
        input: MaybeRagged,
        offsets: Tensor | None = None,
        per_sample_weights: MaybeRagged | None = None,
    ) -> Tensor:
        """As `nn.EmbeddingBag`, on this rank's bags. It may have none."""
        given = input, offsets, per_sample_weights
        return sharded_lookup([self], lambda: [Feature(0, self._bags(*given))])[0]

    def get_extra_state(self) -> Tensor:
        """Which shard this is: the rank, the world size and the table's rows."""
        if self._peers.size > 1:
            check_shard_leaving()
        return self._label()

    def _label(self) -> Tensor:
        return torch.tensor([self._peers.rank, self._peers.size, self.num_embeddings], device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        """It was compared before the weight was loaded."""

    def extra_repr(self) -> str:
        shard = f"shard {self._peers.rank} of {self._peers.size}"
        return f"{self.num_embeddings}, {self.embedding_dim}, mode={self.mode!r}, {shard}"

    def _own_rows(self) -> range:
        return range(self._peers.rank, self.num_embeddings, self._peers.size)

    def _check_world(self) -> None:
        built, now = self._peers, Peers(self._peers.group)
        if (built.rank, built.size) != (now.rank, now.size):
            raise RuntimeError(
                f"this table is shard {built.rank} of {built.size}, but runs on rank {now.rank} of "
                f"{now.size}; build it after init_process_group, and use it before "
                "destroy_process_group"
            )


def _refuse_other_shards(
    table: ShardedEmbeddingBag, state: dict[str, Tensor], prefix: str, *rest: object
) -> None:
    if prefix + "weight" not in state:
        return

    def describe(shard: Tensor | None) -> str:
        return (
            "not a shard" if shard is None else "shard {} of {} of {} rows".format(*shard.tolist())
        )

    saved, own = describe(state.get(prefix + "_extra_state")), describe(table._label())
    if saved != own:
        raise RuntimeError(
            f"the saved {prefix}weight is {saved}, but this is {own}; use tsg.distributed.save and "
            "load, or from_pretrained"
        )


class ShardedEmbeddingBagCollection(Collection):
    """`nn.EmbeddingBagCollection` for sharded tables. Those of one width share one exchange."""

    def __init__(
        self, tables: Mapping[str, ShardedEmbeddingBag], features: Mapping[str, str] | None = None
    ) -> None:
        check_tables(tables, lambda t: isinstance(t, ShardedEmbeddingBag), "ShardedEmbeddingBag")
        super().__init__(tables, features)
        groups = {name: table._peers.name for name, table in tables.items()}
        if len(set(groups.values())) > 1:
            raise ValueError(f"the tables must share one process group, but theirs are {groups}")

    @outside_compiler
    def forward(
        self,
        inputs: dict[str, MaybeRagged],
        offsets: dict[str, Tensor] | None = None,
        per_sample_weights: dict[str, MaybeRagged] | None = None,
    ) -> dict[str, Tensor]:
        """As `nn.EmbeddingBagCollection`, on this rank's bags."""
        if self._must_call_tables():
            return self._call_tables(inputs, offsets, per_sample_weights)
        tables, given = list(self.tables.values()), (inputs, offsets, per_sample_weights)
        pooled = sharded_lookup(tables, lambda: self._features(*given))
        return dict(zip(inputs, pooled, strict=True))
