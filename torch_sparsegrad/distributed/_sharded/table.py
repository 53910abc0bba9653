"""Any table, with the rows `rank, rank + world, ...` in each rank's weight."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from typing_extensions import Self

from ..._base.bags import Bags, Feature
from ..._base.library import ops
from ..._base.shards import ShardParameter, ShardRows, as_shard, require_local_state
from ..._table import Table
from .._exchange.lanes import number_table
from .._exchange.lookup import look_up_features
from .._peers import Peers
from .._tampering import Witness
from .forms import Collective


class ShardedTable(Collective, Table):
    """It goes before a table's own class among the bases. That one still parses the input."""

    _peers: Peers

    def _enlist(self, peers: Peers, average_gradients: bool) -> None:
        self._peers, self.average_gradients = peers, average_gradients
        self._number = number_table(self, peers)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._enlist(self._peers, self.average_gradients)  # a copy is another table
        self._witness = Witness(self)
        self._mark_weight()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_witness"}

    def _pool(self, bags: Bags) -> Tensor:
        return look_up_features(self._peers, [self], [Feature(0, bags)], [(0, 0)])[0]

    def _own_rows(self) -> range:
        return range(self._peers.rank, self.num_embeddings, self._peers.size)

    def _stand_ins(self) -> dict[Any, Any]:
        weight = self._parameter()
        whole = weight.new_empty(self.num_embeddings, self.embedding_dim, device="meta")
        return {weight: torch.nn.Parameter(whole, weight.requires_grad)}

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draws the table anew. Scale the weight afterwards for another deviation."""
        rank, world, weight = self._peers.rank, self._peers.size, self.weight
        if not weight.is_meta:
            seed = int(torch.randint(1 << 62, (), device="cpu"))
            ops._normal_rows_(weight, seed, rank, world)
            if self.padding_idx is not None and self.padding_idx % world == rank:
                weight[self.padding_idx // world] = 0
        self._trust_weight()

    def _trust_weight(self) -> None:
        self._witness = Witness(self)
        self._mark_weight()

    def _mark_weight(self) -> None:
        """Again whenever torch or the user may have put another Parameter in its place."""
        if self._peers.size > 1 and type(self._parameter()) in (torch.nn.Parameter, ShardRows):
            as_shard(self._parameter(), ShardParameter, self._peers, self._whole_rows())

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        self._mark_weight()
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "weight" and "_witness" in vars(self):
            self._mark_weight()

    @torch.no_grad()
    def full_weight(self) -> Tensor:
        """The whole table, on every rank. It is a collective, for tables that fit."""
        peers, weight = self._peers, self.weight
        self._check_world()
        peers.carrier(weight.device)
        peers.together(f"full_weight() of table #{self._number}", self._require_declared_shape)
        full = weight.new_empty(self.num_embeddings, self.embedding_dim)
        counts = [len(range(rank, self.num_embeddings, peers.size)) for rank in range(peers.size)]
        for rank, rows in enumerate(peers.gather_rows(weight, counts)):
            full[rank :: peers.size] = rows
        return full

    def get_extra_state(self) -> Tensor:
        """Which shard this is: the rank, the world size and the table's rows."""
        if self._peers.size > 1:
            require_local_state("a state dict")
        return self._label()

    def _label(self) -> Tensor:
        return torch.tensor([self._peers.rank, self._peers.size, self.num_embeddings], device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        """It was compared before the weight was loaded."""

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        refuse_other_shards(self, state, prefix)
        super()._load_from_state_dict(state, prefix, *rest)
        if prefix + "weight" in state:
            self._trust_weight()

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, shard {self._peers.rank} of {self._peers.size}"


def refuse_other_shards(
    table: ShardedTable, state: dict[str, Tensor], prefix: str, *rest: object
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
            "load, or load the whole table before you shard it"
        )
