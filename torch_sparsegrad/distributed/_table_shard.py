"""The state and behaviour that sharding adds to a table. Id `i` lives on rank `i % world`."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from .._base.library import ops
from .._base.shards import ShardParameter, ShardRows, as_shard, require_local_state
from .._base.torch_internals import is_exporting, tracing_state
from .._ranks.peers import Peers
from .._tables.table import Table
from ._exchange.groups import number_table
from ._exchange.lookup import look_up
from ._tampering import ShardHistory, audit


class Shard:
    """The `_shard` attribute of a sharded table, which runs the table's lookups as collectives.

    Bad input on one rank raises on all ranks.
    """

    look_up = staticmethod(look_up)

    def __init__(self, table: Table, peers: Peers, average_gradients: bool) -> None:
        self.peers, table._shard, table.average_gradients = peers, self, average_gradients
        self.enlist(table)

    def __getstate__(self) -> dict[str, Any]:
        return {"peers": self.peers}

    def enlist(self, table: Table) -> None:
        """Gives a new or copied table the number by which the ranks identify it."""
        self.number, self.history = number_table(table, self.peers), ShardHistory(table)

    def mark(self, table: Table) -> None:
        """Changes the weight's class, so that torch.nn.init treats it as part of a larger table."""
        if self.peers.size > 1 and type(table._parameter()) in (torch.nn.Parameter, ShardRows):
            as_shard(table._parameter(), ShardParameter, self.peers, table._whole_rows())

    def trust(self, table: Table) -> None:
        """Takes the weight's current values as correct, for later audits to compare with."""
        self.history = ShardHistory(table)
        table._mark_weight()

    def audit(self, tables: Sequence[Table]) -> None:
        """Audits the tables of this process group, so that corrupted shards are never saved."""
        own = [each for each in tables if each._shard and each._shard.peers.name == self.peers.name]
        if self.peers.size > 1:
            audit(own, self.peers)

    def refuse_export(self) -> NoReturn:
        raise RuntimeError(
            "a sharded module cannot be scripted, traced or exported; save the model, and use "
            "tsg.distributed.load_for_serving"
        )

    def _require_same_world(self) -> None:
        built, now = self.peers, Peers(self.peers.group)
        if (built.rank, built.size) != (now.rank, now.size):
            raise RuntimeError(
                f"this table is shard {built.rank} of {built.size}, but runs on rank {now.rank} of "
                f"{now.size}; build it after init_process_group, and use it before "
                "destroy_process_group"
            )

    def run(self, lookup: Callable[..., Any], *arguments: Any) -> Any:
        if is_exporting() or tracing_state() is not None:
            self.refuse_export()
        self._require_same_world()
        with self.peers.sharing_errors():
            return lookup(*arguments)

    def together(self, table: Table, doing: str, work: Callable[[], Any]) -> Any:
        self._require_same_world()
        self.peers.carrier(table._parameter().device)
        return self.peers.together(f"{doing} of table #{self.number}", work)

    @torch.no_grad()
    def draw(self, table: Table) -> None:
        """Draws this rank's rows of a standard normal table, the same at any world size."""
        rank, world, weight = self.peers.rank, self.peers.size, table._store().weight
        if not weight.is_meta:
            ops._normal_rows_(weight, int(torch.randint(1 << 62, (), device="cpu")), rank, world)
            if table.padding_idx is not None and table.padding_idx % world == rank:
                weight[table.padding_idx // world] = 0
        self.trust(table)

    def label_to_save(self, table: Table) -> Tensor:
        """Returns a shard's label in a state dict: the rank, the world size and the row count."""
        if self.peers.size > 1:
            require_local_state("a state dict")
        return torch.tensor([self.peers.rank, self.peers.size, table.num_embeddings], device="cpu")

    def require_label(self, table: Table, label: Tensor | None, prefix: str) -> None:
        describe = "shard {} of {} of {} rows".format
        own = describe(self.peers.rank, self.peers.size, table.num_embeddings)
        if (saved := "not a shard" if label is None else describe(*label.tolist())) != own:
            raise RuntimeError(
                f"the saved {prefix}weight is {saved}, but this is {own}; use tsg.distributed.save "
                "and load, or load the whole table before you shard it"
            )
