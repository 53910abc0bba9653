"""EmbeddingBagCollection, which looks up many tables and features in one call."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from .._base.bags import Bags
from .._base.formats import Versioned
from .._base.library import ops
from .._base.torch_internals import in_torch_func, is_eager
from .._gradient.forms import announce_lookup
from .._ragged.ids import Ids, require_alone
from .._ragged.tensor import MaybeRagged
from .._tables.compact_table import CompactEmbeddingBag, by_field
from .._tables.lookup import look_up_features
from .._tables.table import Table, UnpooledTable, outside_graph
from ._named_tables import NamedTables
from ._rewriting import must_be_called

Optionals = list[Tensor | None]
OpArguments = tuple[list[int], list[Tensor], Optionals, Optionals, list[str], list[bool], list[int]]


def check_tables(tables: Mapping[str, Table], takes: Callable[[Any], bool], kind: str) -> None:
    if not tables:
        raise ValueError("tables is empty, but must have at least one table")
    for name, table in tables.items():
        if not isinstance(name, str):
            raise TypeError(f"tables has the name {name!r}, but each must be a str")
        if not takes(table):
            raise TypeError(
                f"tables[{name!r}] is a {type(table).__module__}.{type(table).__name__}, but "
                f"must be torch_sparsegrad's {kind}"
            )


def check_features(features: Mapping[str, str], tables: list[str]) -> None:
    known = set(tables)
    for feature, name in features.items():
        if name not in known:
            raise ValueError(f"features[{feature!r}] is {name!r}, but the tables are {tables}")


def require_among(name: str, given: dict[str, Tensor] | None, inputs: dict[str, Tensor]) -> None:
    if given is not None:
        for feature in given:
            if feature not in inputs:
                raise ValueError(f"{name} has '{feature}', but inputs does not")


def feature_input(
    name: str,
    inputs: dict[str, MaybeRagged],
    offsets: dict[str, Tensor] | None,
    weights: dict[str, MaybeRagged] | None,
) -> tuple[MaybeRagged, Tensor | None, MaybeRagged | None]:
    """Returns one feature's ids, offsets and weights. A vector without offsets has one id a bag."""
    ids = inputs[name]
    own_offsets = None if offsets is None else offsets.get(name)
    own_weights = None if weights is None else weights.get(name)
    if own_offsets is None and isinstance(ids, Tensor) and ids.dim() == 1:
        if own_weights is not None and isinstance(own_weights, Tensor):
            own_weights = own_weights.unsqueeze(-1)
        ids = ids.unsqueeze(-1)
    return ids, own_offsets, own_weights


def pools(table: object) -> bool:
    return isinstance(table, Table) and not isinstance(table, UnpooledTable)


def _without_final_nones(arguments: tuple[object, ...]) -> tuple[object, ...]:
    """Drops trailing Nones, since a subclass's `forward` may take fewer arguments than Table's."""
    is_spare = len(arguments) > 1 and arguments[-1] is None
    return _without_final_nones(arguments[:-1]) if is_spare else arguments


def _listed(padding_idx: int | None) -> int:
    return -1 if padding_idx is None else padding_idx


class EmbeddingBagCollection(Versioned, torch.nn.Module):
    """Looks up many features in one kernel call.

    ``tables`` maps names to `EmbeddingBag` or `HashEmbeddingBag` modules, each of which keeps its
    own options and Parameter. ``features`` maps each feature's name to the name of the table that
    it reads. By default each table has one feature, with the table's name. If any table has hooks,
    or overrides ``forward``, the tables are called one by one.

    >>> table = tsg.nn.EmbeddingBag(100, 4)
    >>> both = tsg.nn.EmbeddingBagCollection({"movie": table}, {"seen": "movie", "liked": "movie"})
    >>> both({"seen": torch.tensor([[1, 2]]), "liked": torch.tensor([[2]])})["liked"].shape
    torch.Size([1, 4])
    """

    __constants__ = ("_calls_tables", "_compacted")
    _calls_tables = _compacted = False  # these select the lookup path under TorchScript

    def __init__(
        self, tables: Mapping[str, Table], features: Mapping[str, str] | None = None
    ) -> None:
        check_tables(tables, pools, "EmbeddingBag")
        super().__init__()
        self.tables: Any = NamedTables(dict(tables.items()))
        self.features = {name: name for name in tables} if features is None else dict(features)
        self._bind()

    def __prepare_scriptable__(self) -> "EmbeddingBagCollection":
        self._bind()
        kernel = self._choose_kernel(list(self.tables.values()))
        self._calls_tables, self._compacted = kernel == "each", kernel == "compact"
        return self

    def _bind(self) -> None:
        """Maps each feature to its table's position, anew if `tables` or `features` was edited."""
        names = list(self.tables.keys())
        if vars(self).get("_bound") != (names, self.features):
            positions = {name: i for i, name in enumerate(names)}
            check_features(self.features, names)
            self._table_of = {feature: positions[name] for feature, name in self.features.items()}
            self._bound = names, dict(self.features)

    @staticmethod
    def _choose_kernel(tables: list[Table]) -> str:
        """Returns "plain" or "compact" if one op of that kind can serve all tables, or else "each".

        One op cannot serve tables that pool in different ways, are sharded over different groups,
        or have hooks or their own `forward`.
        """
        ways = {type(table)._pool for table in tables}
        groups = {table._shard.peers.name for table in tables if table._shard}
        if len(ways) > 1 or len(groups) > 1 or any(map(must_be_called, tables)):
            return "each"
        if ways == {CompactEmbeddingBag._pool}:
            return "compact"
        return "plain" if ways == {Table._pool} else "each"

    def forward(
        self,
        inputs: dict[str, MaybeRagged],
        offsets: dict[str, Tensor] | None = None,
        per_sample_weights: dict[str, MaybeRagged] | None = None,
    ) -> dict[str, Tensor]:
        """Returns a dict with a ``[bags, embedding_dim]`` tensor for each feature in ``inputs``.

        Each argument maps feature names to the same argument of `EmbeddingBag`, and features may be
        left out. A vector without offsets has one id in each bag. Outside TorchScript, ``inputs``
        may be the result of a `features.Encoder`. In an error message, ``ids[2]`` means the third
        entry of ``inputs``.
        """
        if not torch.jit.is_scripting():
            return self._forward(inputs, offsets, per_sample_weights)
        if self._calls_tables:  # TorchScript compiles only the branch that a constant selects
            return self._call_tables(inputs, offsets, per_sample_weights)
        elif self._compacted:
            return self._look_up_compacted(inputs, offsets, per_sample_weights)
        else:
            return self._look_up_plain(inputs, offsets, per_sample_weights)

    def _forward(self, *arguments: Any) -> dict[str, Tensor]:
        if isinstance(ids := arguments[0], Ids):
            require_alone(*(each is not None for each in arguments[1:]))
            names = [name for name in self.features if name in ids] or ids.names
            weights = None if ids.weights is None else {n: ids.weights_of(n) for n in names}
            arguments = {name: ids[name] for name in names}, None, weights
        tables = list(self.tables.values())
        shard = next((table._shard for table in tables if table._shard), None)
        if shard or (torch.compiler.is_compiling() and any(t._admits_keys() for t in tables)):
            return outside_graph(shard, self._run, tables, *arguments)
        return self._run(tables, *arguments)

    def _run(self, tables: list[Table], inputs: dict[str, Any], *rest: Any) -> dict[str, Tensor]:
        self._bind()
        kernel, shards = self._choose_kernel(tables), [t._shard for t in tables if t._shard]
        if kernel == "each" or (not torch.compiler.is_compiling() and in_torch_func()):
            pooled = self._call_tables(inputs, *rest)
            for shard in shards[:1]:  # another rank may have raised after its last collective
                shard.peers.meet("the end of a collection's lookups")
            return pooled
        if kernel == "compact":
            return self._look_up_compacted(inputs, *rest)
        weights = [table.weight for table in tables]
        if not (shards or (inputs and is_eager(weights[0]))):
            for table, weight in zip(tables, weights, strict=True):
                announce_lookup(weight, table.sparse, table.fused)
            return self._look_up_plain(inputs, *rest)
        self._check_names(inputs, *rest)
        positions = [self._table_of[name] for name in inputs]
        features = [
            (position, tables[position]._parse(*feature_input(name, inputs, *rest)))
            for position, name in zip(positions, inputs, strict=True)
        ]
        return dict(zip(inputs, look_up_features(tables, weights, features), strict=True))

    def _check_names(
        self,
        inputs: dict[str, MaybeRagged],
        offsets: dict[str, Tensor] | None,
        weights: dict[str, MaybeRagged] | None,
    ) -> list[list[str]]:
        """Checks the features' names, and returns them grouped by table.

        TorchScript can loop over the tables, but cannot pick one by a name known only at run time.
        """
        by_table = [torch.jit.annotate(list[str], []) for _ in range(len(self.tables))]
        for feature in inputs:
            if feature not in self.features:
                known = list(self.features.keys())
                raise ValueError(f"inputs has '{feature}', but the features are {known}")
            by_table[self._table_of[feature]].append(feature)
        require_among("offsets", offsets, inputs)
        require_among("per_sample_weights", weights, inputs)
        return by_table

    def _call_tables(
        self,
        inputs: dict[str, MaybeRagged],
        offsets: dict[str, Tensor] | None,
        weights: dict[str, MaybeRagged] | None,
    ) -> dict[str, Tensor]:
        by_table = self._check_names(inputs, offsets, weights)
        pooled: dict[str, Tensor] = {}
        for position, table in enumerate(self.tables.values()):
            for name in by_table[position]:
                given = feature_input(name, inputs, offsets, weights)
                if torch.jit.is_scripting():
                    pooled[name] = table(*given)
                else:
                    pooled[name] = table(*_without_final_nones(given))
        return {name: pooled[name] for name in inputs.keys()}  # noqa: SIM118

    def _op_arguments(
        self,
        inputs: dict[str, MaybeRagged],
        offsets: dict[str, Tensor] | None,
        weights: dict[str, MaybeRagged] | None,
    ) -> OpArguments:
        """Returns the arguments from `feature_tables` to `padding_idx` of both public ops."""
        by_table = self._check_names(inputs, offsets, weights)
        bags: dict[str, Bags] = {}
        for position, table in enumerate(self.tables.values()):
            for name in by_table[position]:
                parsed = table._parse(*feature_input(name, inputs, offsets, weights))
                bags[name] = table._resolve(parsed)
        own_offsets: list[Tensor | None] = []
        own_weights: list[Tensor | None] = []
        for name in inputs:  # TorchScript warns of optionals in a comprehension
            own_offsets.append(bags[name].offsets)
            own_weights.append(bags[name].weights)
        names = list(inputs.keys())
        return (
            [self._table_of[name] for name in names],
            [bags[name].ids for name in names],
            own_offsets,
            own_weights,
            [each.mode for each in self.tables.values()],
            [bags[name].include_last_offset for name in names],
            [_listed(each._skipped_id()) for each in self.tables.values()],
        )

    def _look_up_compacted(
        self,
        inputs: dict[str, MaybeRagged],
        offsets: dict[str, Tensor] | None,
        weights: dict[str, MaybeRagged] | None,
    ) -> dict[str, Tensor]:
        arguments = self._op_arguments(inputs, offsets, weights)
        if len(inputs) == 0:
            return {}
        stored = by_field([table._stored() for table in self.tables.values()])
        pooled = ops.stored_embedding_bags(*stored, *arguments)
        return {name: pooled[i] for i, name in enumerate(inputs.keys())}

    def _look_up_plain(
        self,
        inputs: dict[str, MaybeRagged],
        offsets: dict[str, Tensor] | None,
        weights: dict[str, MaybeRagged] | None,
    ) -> dict[str, Tensor]:
        """Pools with the public op, which scripted, exported and compiled models record."""
        arguments = self._op_arguments(inputs, offsets, weights)
        if len(inputs) == 0:
            return {}
        pooled = ops.embedding_bag_collection(
            [table.weight for table in self.tables.values()],
            *arguments,
            [table.sparse for table in self.tables.values()],
        )
        return {name: pooled[i] for i, name in enumerate(inputs.keys())}
