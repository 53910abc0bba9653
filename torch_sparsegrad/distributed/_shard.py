"""Spreads a model's tables over the ranks. Each rank loads its part from rank 0's whole table.

In a stack, a rank's parts lie end to end. A part has the same length on every rank, so it may end
in a row of zeros. The matrix is then one sharded table.
"""

import math
from collections.abc import Iterator
from functools import partial
from itertools import accumulate, count
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from .._base.library import ops, services
from .._base.memory import empty_table
from .._base.reserved import replace_rows, zeros_on_demand
from .._ranks.peers import Group, Peers
from .._ranks.wrappers import is_wrapper
from .._tables.hash_index import HashIndex
from .._tables.hash_table import HashTable
from .._tables.store import Contents, block_rows
from .._tables.table import Table, require_count
from ..nn._plain import PlainTable
from ..nn._stack import EmbeddingStack
from ..nn._stacked_table import Stacked
from ._table_shard import Shard

_SPARE_DEVIATIONS = 8
Model = TypeVar("Model", bound=Module)


class _Unit(NamedTuple):
    """A Parameter, and the tables that have their rows in it."""

    path: str
    weight: Parameter
    tables: list[Any]

    def is_hashed(self) -> bool:
        return isinstance(self.tables[0], HashTable)

    def outline(self) -> str:
        sizes = [table.num_embeddings for table in self.tables]
        hashing = [
            (t._row_index.settings.lines, t.min_count) for t in self.tables if self.is_hashed()
        ]
        return f"{self.path} {sizes} x {self.weight.shape[1]} {self.weight.dtype} {hashing}"


def _units(model: Module) -> Iterator[_Unit]:
    """Yields a unit for each Parameter of the model's unsharded, uncompacted tables."""
    stacked: set[Module] = set()
    for path, module in model.named_modules():
        if isinstance(module, EmbeddingStack):
            stacked.update(tables := list(module.tables.values()))
            for i, matrix in enumerate(module.weights):
                own = [table for table in tables if table._slice.matrix == i]
                if own[0]._shard is None:
                    yield _Unit(f"{path or 'the model'}.weights.{i}", matrix, own)
    for path, module in model.named_modules():
        if not isinstance(module, Table) or module in stacked or module._shard:
            continue
        if isinstance(module, Stacked):
            raise TypeError(f"{path or 'the model'} is one table of a stack; shard the whole stack")
        if hasattr(module, "weight"):
            yield _Unit(path or "the model", module.weight, [module])  # type: ignore[arg-type]


def _require_shardable(model: Module, units: list[_Unit]) -> None:
    holders: dict[Tensor, list[str]] = {}
    for path, module in model.named_modules():
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            holders.setdefault(parameter, []).append(f"{path}.{name}".removeprefix("."))
    for path, weight, tables in units:
        if weight not in holders:
            raise TypeError(
                f"the weight of {path} is computed, but must be a Parameter; remove its "
                "parametrization, or keep it replicated with min_rows"
            )
        if len(holders[weight]) > 1:
            raise ValueError(
                f"{' and '.join(holders[weight])} are tied, but a sharded weight can have no other "
                "user; use one table in both places, or keep it replicated with min_rows"
            )
        if weight.grad is not None:
            raise RuntimeError(f"{path} has a gradient; shard the model before you train it")
        for table in tables:
            table._require_declared_shape()


def _rows_for_shard(table: Any, peers: Peers) -> int:
    """Returns the number of rows in this rank's shard of `table`.

    Keys spread unevenly, so a hash table's shard has its share of `max_rows` plus a margin of
    `_SPARE_DEVIATIONS` standard deviations.
    """
    if not isinstance(table, HashTable):
        if isinstance(table, Stacked):
            return -(-table.num_embeddings // peers.size)
        return len(range(peers.rank, table.num_embeddings, peers.size))
    lines = table._row_index.settings.lines
    share = table.max_rows * (-(-lines // peers.size) / lines if lines else 1 / peers.size)
    rows = min(table.max_rows, math.ceil(share + _SPARE_DEVIATIONS * (math.sqrt(share) + 2)))
    keys = table._row_index.entries().keys
    if len(keys) > rows < (most := int(ops._key_owners(keys, lines, peers.size).bincount().max())):
        raise ValueError(
            f"{most} of a hash table's keys belong to one rank, which has room for {rows}; raise "
            "max_rows"
        )
    return rows


def _on_rank_0(peers: Peers, tables: list[Any], device: torch.device) -> list[Contents]:
    """Returns readers of rank 0's tables. Each block is a broadcast, so all ranks read in step."""
    stores = [table._store() for table in tables] if peers.rank == 0 else []
    arrays = [store.arrays({}) for store in stores]
    outlines = [{n: (a.shape(), a.values.dtype) for n, a in own.items()} for own in arrays]
    facts, outlines = peers.gather(([store.facts() for store in stores], outlines))[0]

    def read(i: int, name: str, shard: int) -> Iterator[Tensor]:
        (rows, *row), dtype = outlines[i][name]
        blocks, size = arrays[i][name].blocks() if arrays else None, block_rows([rows, *row])
        for first in range(0, rows, size):
            shape = min(size, rows - first), *row
            block = next(blocks) if blocks else torch.empty(shape, dtype=dtype, device=device)
            # The device chooses the backend, so the block must be on the same kind on every rank.
            peers.broadcast(block := block.to(device))
            yield block

    return [Contents([own], partial(read, i)) for i, own in enumerate(facts)]


def _initialise(table: Any, peers: Peers) -> None:
    """Initialises a shard. A subclass's own `reset_parameters` gets a different seed on each rank.

    With one seed, that method would draw the same values for every shard.
    """
    reset = getattr(type(table), "reset_parameters", PlainTable.reset_parameters)
    if reset in (PlainTable.reset_parameters, HashTable.reset_parameters):
        reset(table)
        return
    seed, device = int(torch.randint(1 << 62, (), device="cpu")), table._parameter().device
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.default_generator.manual_seed(seed + peers.rank)
        if device.type == "cuda":
            torch.cuda.default_generators[device.index].manual_seed(seed + peers.rank)
        reset(table)


def _replicate(unit: _Unit, has_rows: bool, peers: Peers, device: torch.device) -> None:
    _, weight, tables = unit
    if weight.is_meta:
        replace_rows(weight, empty_table(weight.shape, weight.dtype, device))
    elif weight.device != device:
        weight.data = weight.data.to(device)
    for table in () if has_rows else tables:
        table.reset_parameters()
    peers.broadcast(weight)


def _spread(
    unit: _Unit, has_rows: bool, peers: Peers, device: torch.device, averages: bool
) -> None:
    _, weight, tables = unit
    places = {table: (table._first_row, table.num_embeddings) for table in tables}
    # Several tables of a stack may share their rows.
    parts = dict(sorted({place: table for table, place in places.items()}.items()))

    def allocate() -> tuple[list[int], Tensor]:
        sizes = [_rows_for_shard(table, peers) for table in parts.values()]
        allocate = zeros_on_demand if unit.is_hashed() else empty_table
        return sizes, allocate((sum(sizes), weight.shape[1]), weight.dtype, device)

    sizes, rows = peers.together("making a shard", allocate)
    wholes = _on_rank_0(peers, list(parts.values()), device) if has_rows else []
    seeds = peers.gather([table.seed for table in parts.values()])[0] if unit.is_hashed() else ()
    replace_rows(weight, rows)
    for (place, lead), end, size, i in zip(parts.items(), accumulate(sizes), sizes, count()):
        index = lead._row_index
        if unit.is_hashed():
            own = index.settings._replace(rows=size, shards=peers.size, seed=seeds[i])
            index = HashIndex(own, device)
        elif size:
            rows[end - 1] = 0  # the last row may be padding
        for table in (each for each in tables if places[each] == place):
            table._first_row, table._row_index = end - size, index
            Shard(table, peers, averages)
        if has_rows:
            (store := lead._store()).prepare_load(wholes[i])()
            store.write(wholes[i], "weight", store.weight)
    del wholes
    services.release_freed_pages()
    for table in tables:
        if not has_rows:
            _initialise(table, peers)
        table._trust_weight()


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
    return shard_onto(model, None, group, min_rows, average_gradients)


@torch.no_grad()
def shard_onto(
    model: Model, device: torch.device | None, group: Group, min_rows: int, average_gradients: bool
) -> Model:
    """`shard`, for a trainer that will move the model to `device`.

    The shards are made there at once, as those of all a node's ranks may not fit its host memory.
    Without a device, each shard stays where its table is.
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
        units = [(u, u.is_hashed() or len(u.weight) >= least) for u in _units(model)]
        _require_shardable(model, [unit for unit, spreads in units if spreads])
        return units

    units = peers.together("shard", plan)
    default = torch.get_default_device()
    default = peers.bound_device() or (torch.device("cpu") if default.type == "meta" else default)
    home = next((p.device for p in model.parameters() if not p.is_meta), default)
    devices = [device or (home if unit.weight.is_meta else unit.weight.device) for unit, _ in units]
    outlines = [
        f"{unit.outline()}{'' if spreads else ' whole'} on {own.type}"
        for (unit, spreads), own in zip(units, devices, strict=True)
    ]
    peers.meet(f"shard with {average_gradients=} of {outlines}")
    has_rows = peers.gather([not unit.weight.is_meta for unit, _ in units])[0]
    for (unit, spreads), own_has_rows, own_device in zip(units, has_rows, devices, strict=True):
        if spreads:
            _spread(unit, own_has_rows, peers, own_device, bool(average_gradients))
        else:
            _replicate(unit, own_has_rows, peers, own_device)
    for stack in (module for module in model.modules() if isinstance(module, EmbeddingStack)):
        stack._shard = next((t._shard for t in stack.tables.values() if t._shard), None)
        stack._cache.clear()
    return model
