"""Turns a model's tables into their sharded forms."""

from collections.abc import Iterator
from itertools import accumulate
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from ..._base.library import services
from ..._base.memory import empty_table
from ..._base.reserved import Reservation
from ..._table import Table, require_count
from ...nn._collection import EmbeddingBagCollection
from ...nn._stack import EmbeddingStack
from ...nn._stacked_table import StackedTable
from .._data_parallel import is_wrapper
from .._peers import Group, Peers
from .collection import ShardedCollection
from .forms import Collective, give_form
from .hashed import ShardedHashTable
from .scatter import HashShard, entries_by_owner, scatter_keys, scatter_rows
from .stack import ShardedStack, ShardedStackedTable
from .table import ShardedTable

Model = TypeVar("Model", bound=Module)


class _Unit(NamedTuple):
    """A Parameter, and the tables that have their rows in it."""

    path: str
    weight: Parameter
    tables: list[Any]

    def outline(self) -> str:
        first = self.tables[0]
        hashing = (len(first._counters), first.min_count) if first._is_keyed else ""
        sizes = [table.num_embeddings for table in self.tables]
        return f"{self.path} {sizes} x {first.embedding_dim} {self.weight.dtype} {hashing}"


def _units(model: Module) -> Iterator[_Unit]:
    """Those of our tables that are not sharded yet, and not compacted."""
    stacked: set[Module] = set()
    for path, module in model.named_modules():
        name = path or "the model"
        if isinstance(module, EmbeddingStack):
            stacked.update(tables := list(module.tables.values()))
            for i, matrix in enumerate(module.weights):
                own = [table for table in tables if table._slice.matrix == i]
                if own[0]._peers is None:
                    yield _Unit(f"{name}.weights.{i}", matrix, own)
    for path, module in model.named_modules():
        name = path or "the model"
        if not isinstance(module, Table) or module in stacked or module._peers:
            continue
        if isinstance(module, StackedTable):
            raise TypeError(f"{name} is one table of a stack; shard the whole stack")
        if hasattr(module, "weight"):
            yield _Unit(name, module.weight, [module])  # type: ignore[arg-type]


def _require_shardable(model: Module, units: list[_Unit]) -> None:
    holders: dict[Tensor, list[str]] = {}
    for path, module in model.named_modules():
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            holders.setdefault(parameter, []).append(f"{path}.{name}".removeprefix("."))
    for path, weight, tables in units:
        if weight not in holders:
            raise TypeError(f"the weight of {path} is computed, but must be a Parameter")
        if len(holders[weight]) > 1:
            raise ValueError(
                f"{' and '.join(holders[weight])} are tied, but a sharded weight can have no other "
                "user; use one table in both places, or keep it replicated with min_rows"
            )
        if weight.grad is not None:
            raise RuntimeError(f"{path} has a gradient; shard the model before you train it")
        for table in tables:
            table._require_declared_shape()


def _replace_rows(weight: Parameter, rows: Tensor) -> None:
    """The Parameter stays the same object, so an optimizer that holds it cannot miss the change."""
    vars(weight).clear()  # a hash table's reservation
    if weight.is_meta:
        torch.utils.swap_tensors(weight, Parameter(rows, weight.requires_grad))
    else:
        weight.data = rows
        services.release_freed_pages()


class _Sharder:
    def __init__(self, model: Module, peers: Peers, average_gradients: bool) -> None:
        self._peers, self._average_gradients = peers, average_gradients
        real = (p.device for p in model.parameters() if not p.is_meta)
        default = torch.get_default_device()
        default = torch.device("cpu") if default.type == "meta" else default
        self._home = next(real, peers.bound_device() or default)

    def _device_for(self, weight: Tensor) -> torch.device:
        return self._home if weight.is_meta else weight.device

    def _convert(self, table: Any, mixin: type) -> None:
        give_form(table, mixin)
        table._enlist(self._peers, self._average_gradients)

    def _initialise(self, table: Any) -> None:
        """A subclass's own way would draw the same values on every rank."""
        if type(table).reset_parameters is ShardedTable.reset_parameters:
            return table.reset_parameters()
        seed, device = int(torch.randint(1 << 62, (), device="cpu")), table._parameter().device
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            torch.default_generator.manual_seed(seed + self._peers.rank)
            if device.type == "cuda":
                torch.cuda.default_generators[device.index].manual_seed(seed + self._peers.rank)
            return table.reset_parameters()

    def replicate(self, unit: _Unit, has_rows: bool) -> None:
        _, weight, tables = unit
        if weight.is_meta:
            _replace_rows(weight, empty_table(weight.shape, weight.dtype, self._home))
        for table in () if has_rows else tables:
            table.reset_parameters()
        if self._peers.size > 1:
            self._peers.broadcast(weight)

    def shard_rows(self, unit: _Unit, has_rows: bool) -> None:
        (_, weight, tables), peers = unit, self._peers
        is_stack = isinstance(tables[0], StackedTable)
        parts = {(t._slice[1:3] if is_stack else ()): t for t in tables}  # some share their rows
        places = sorted(parts)
        sizes = [-(-parts[place].num_embeddings // peers.size) for place in places]
        *starts, total = accumulate(sizes, initial=0)
        first_keys = dict(zip(places, starts, strict=True))
        own = {p: len(range(peers.rank, t.num_embeddings, peers.size)) for p, t in parts.items()}
        shape = total if is_stack else own[()], weight.shape[1]
        device = self._device_for(weight)
        rows = peers.together("making a shard", lambda: empty_table(shape, weight.dtype, device))
        for place, table in parts.items() if has_rows else ():
            whole = table._rows_in(weight.detach())
            scatter_rows(peers, whole, rows[first_keys[place] :][: own[place]])
        _replace_rows(weight, rows)
        for table in tables:
            if is_stack:
                table._first_key = first_keys[table._slice[1:3]]
            self._convert(table, ShardedStackedTable if is_stack else ShardedTable)
            if not has_rows:
                self._initialise(table)
            table._trust_weight()

    def shard_keys(self, unit: _Unit, has_rows: bool) -> None:
        (_, weight, (table,)), peers = unit, self._peers

        def prepare() -> tuple[HashShard, Any]:
            own = HashShard.empty(table, peers, self._device_for(weight))
            sends = has_rows and peers.rank == 0
            return own, entries_by_owner(table, peers, len(own.weight)) if sends else None

        own, parts = peers.together("making a shard", prepare)
        if has_rows:
            scatter_keys(peers, table, parts, own)
        table.seed, own.index.now = peers.gather((table.seed, table._row_index.now))[0]
        table.num_refused = table.num_refused if peers.rank == 0 else 0
        table._lines, table._counters, table._row_index = len(table._counters), *own[1:]
        _replace_rows(weight, own.weight)
        Reservation(weight, own.index.end)
        self._convert(table, ShardedHashTable)
        table._trust_weight()


def _convert_holders(model: Module) -> None:
    for module in model.modules():
        is_stack = isinstance(module, EmbeddingStack)
        if isinstance(module, Collective) or not (
            is_stack or isinstance(module, EmbeddingBagCollection)
        ):
            continue
        holder: Any = module
        if any(table._peers for table in holder.tables.values()):
            give_form(holder, ShardedStack if is_stack else ShardedCollection)
            if is_stack:
                by_size = sorted(holder._slices.items(), key=lambda item: item[1].rows)
                holder._leads, holder._aligned = {s.matrix: name for name, s in by_size}, {}


@torch.no_grad()
def shard(
    model: Model, *, group: Group = None, min_rows: int = 0, average_gradients: bool = True
) -> Model:
    """Spreads the rows of every table of ours over the ranks, in place. Returns ``model``.

    Every rank calls it, before the optimizer is built. A Parameter with fewer than ``min_rows``
    rows stays replicated, unless it is a hash table's. The weights are rank 0's. A table on the
    meta device is made as shards, beside the model's other parameters, and initialised.

    A sharded table's lookup is a collective over ``group``, and so is its backward pass. Its
    ``weight`` has this rank's rows, and ``full_weight()`` gathers them all.
    ``average_gradients`` divides their gradients by the world size, as DistributedDataParallel
    does. Wrap the model with `data_parallel` for its dense layers and replicated tables.
    """
    peers = Peers.of_model(model, group)

    def plan() -> list[tuple[_Unit, bool]]:
        is_eager = isinstance(model, Module) and not isinstance(model, torch.jit.ScriptModule)
        if not is_eager or any(map(is_wrapper, model.modules())):
            raise TypeError(
                f"model is a {type(model).__name__}, but must be a Module that is neither "
                "scripted nor wrapped for several ranks yet"
            )
        least = require_count("min_rows", min_rows)
        units = [(u, u.tables[0]._is_keyed or len(u.weight) >= least) for u in _units(model)]
        _require_shardable(model, [unit for unit, spreads in units if spreads])
        return units

    units = peers.together("shard", plan)
    outlines = [f"{unit.outline()}{'' if spreads else ' whole'}" for unit, spreads in units]
    peers.meet(f"shard with {average_gradients=} of {outlines}")
    has_rows = peers.gather([not unit.weight.is_meta for unit, _ in units])[0]
    sharder = _Sharder(model, peers, bool(average_gradients))
    for (unit, spreads), own_has_rows in zip(units, has_rows, strict=True):
        spread = sharder.shard_keys if unit.tables[0]._is_keyed else sharder.shard_rows
        (spread if spreads else sharder.replicate)(unit, own_has_rows)
    _convert_holders(model)
    return model
