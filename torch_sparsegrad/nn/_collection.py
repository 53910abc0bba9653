"""Many tables and features in one call."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from .._base.bags import Bags, Feature
from .._base.library import ops
from .._base.torch_internals import in_torch_func
from .._gradient.forms import announce_lookup, form_of
from .._gradient.lookup import look_up_many
from .._ragged.tensor import MaybeRagged
from .._table import Table, UnpooledTable, is_eager
from ._embedding_bag import EmbeddingBag
from ._named_tables import named_tables
from ._rewriting import must_be_called


def check_tables(tables: Mapping[str, Table], takes: Callable[[object], bool], kind: str) -> None:
    if not tables:
        raise ValueError("tables is empty")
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


class Collection(torch.nn.Module):
    """Named tables, and the table that each feature reads."""

    __constants__ = ("_calls_tables", "_compacted")
    _calls_tables = _compacted = False  # what a scripted collection goes by

    def __init__(self, tables: Mapping[str, Table], features: Mapping[str, str] | None) -> None:
        super().__init__()
        self.tables: Any = named_tables(dict(tables.items()))
        self.features = {name: name for name in tables} if features is None else dict(features)
        self._bind()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._bound: Any = None  # a pickle of format 1 lacks it

    def __prepare_scriptable__(self) -> "Collection":
        self._bind()
        self._calls_tables, self._compacted = self._must_call_tables(), self._is_compacted()
        return self

    def _bind(self) -> None:
        """Finds each feature's table, again whenever the user has edited either mapping."""
        names = list(self.tables.keys())
        if getattr(self, "_bound", None) == (names, self.features):
            return
        positions = {name: i for i, name in enumerate(names)}
        check_features(self.features, names)
        self._table_of = {feature: positions[name] for feature, name in self.features.items()}
        self._bound = names, dict(self.features)

    def _must_call_tables(self) -> bool:
        """Whether a table does more than the one kernel call for all would: the user's, or ours."""
        tables = self.tables.values()
        if any(must_be_called(table) or type(table)._pool is not Table._pool for table in tables):
            return any(map(must_be_called, tables)) or not self._is_compacted()
        return False

    def _is_compacted(self) -> bool:
        return all(table._is_compact for table in self.tables.values())

    def _by_table(
        self,
        inputs: dict[str, MaybeRagged],
        offsets: dict[str, Tensor] | None,
        weights: dict[str, MaybeRagged] | None,
    ) -> list[list[str]]:
        """Checks the names, and sorts them by table: TorchScript can only walk over modules."""
        if not torch.jit.is_scripting():
            self._bind()
        by_table = [torch.jit.annotate(list[str], []) for _ in range(len(self.tables))]
        for feature in inputs:
            if feature not in self.features:
                known = list(self.features.keys())
                raise ValueError(f"inputs has '{feature}', but the features are {known}")
            by_table[self._table_of[feature]].append(feature)
        require_among("offsets", offsets, inputs)
        require_among("per_sample_weights", weights, inputs)
        return by_table

    def _features(
        self,
        inputs: dict[str, MaybeRagged],
        offsets: dict[str, Tensor] | None,
        weights: dict[str, MaybeRagged] | None,
    ) -> list[Feature]:
        """Each input, in their order, as its table parses and resolves it."""
        by_table = self._by_table(inputs, offsets, weights)
        bags: dict[str, Bags] = {}
        for position, table in enumerate(self.tables.values()):
            for name in by_table[position]:
                bags[name] = table._parse(
                    inputs[name], _entry(offsets, name), _entry(weights, name)
                )
        if not torch.jit.is_scripting():
            self._check_before_changing(bags)
        for position, table in enumerate(self.tables.values()):
            for name in by_table[position]:
                bags[name] = table._resolve(bags[name])
        return [Feature(self._table_of[name], bags[name]) for name in inputs.keys()]  # noqa: SIM118

    def _changes_on_lookup(self) -> bool:
        return any(table._is_keyed and table._changes_on_lookup() for table in self.tables.values())

    def _check_before_changing(self, parsed: dict[str, Bags]) -> None:
        if self._changes_on_lookup():
            keys: dict[Any, list[Tensor]] = {}
            for name, bags in parsed.items():
                (table := self.tables[self.features[name]])._check(bags)
                if table._is_keyed and table._changes_on_lookup():
                    keys.setdefault(table, []).append(bags.ids)
            for table, inputs in keys.items():
                table._require_room(inputs)

    def _call_tables(
        self,
        inputs: dict[str, MaybeRagged],
        offsets: dict[str, Tensor] | None,
        weights: dict[str, MaybeRagged] | None,
    ) -> dict[str, Tensor]:
        by_table = self._by_table(inputs, offsets, weights)
        pooled: dict[str, Tensor] = {}
        for position, table in enumerate(self.tables.values()):
            for name in by_table[position]:
                given = inputs[name], _entry(offsets, name), _entry(weights, name)
                if torch.jit.is_scripting():
                    pooled[name] = table(*given)
                else:
                    pooled[name] = table(*_without_final_nones(given))
        return {name: pooled[name] for name in inputs.keys()}  # noqa: SIM118


def _without_final_nones(arguments: tuple[object, ...]) -> tuple[object, ...]:
    """A subclass's forward may take fewer arguments than ours."""
    return (
        _without_final_nones(arguments[:-1])
        if arguments[1:] and arguments[-1] is None
        else arguments
    )


def _entry(given: dict[str, Tensor] | None, feature: str) -> Tensor | None:
    return None if given is None else given.get(feature)


def _as_lists(
    features: list[Feature],
) -> tuple[list[int], list[Tensor], list[Tensor | None], list[Tensor | None]]:
    """Tables, ids, offsets and weights. TorchScript warns of optionals in a comprehension."""
    offsets: list[Tensor | None] = []
    weights: list[Tensor | None] = []
    for feature in features:
        offsets.append(feature.bags.offsets)
        weights.append(feature.bags.weights)
    return [each.table for each in features], [each.bags.ids for each in features], offsets, weights


def _listed(padding_idx: int | None) -> int:
    return -1 if padding_idx is None else padding_idx


def require_among(name: str, given: dict[str, Tensor] | None, inputs: dict[str, Tensor]) -> None:
    if given is not None:
        for feature in given:
            if feature not in inputs:
                raise ValueError(f"{name} has '{feature}', but inputs does not")


def _is_local_and_pools(table: object) -> bool:
    return isinstance(table, Table) and not isinstance(table, UnpooledTable) and not table._peers


class EmbeddingBagCollection(Collection):
    """Looks up many features in one kernel call.

    ``tables`` maps names to `EmbeddingBag`, each of which keeps its own options and Parameter.
    ``features`` maps each feature to a table's name; by default each table has one, of its name.
    If a table has hooks, or a ``forward`` of its own, the tables are called one by one.

    >>> table = tsg.nn.EmbeddingBag(100, 4)
    >>> both = tsg.nn.EmbeddingBagCollection({"movie": table}, {"seen": "movie", "liked": "movie"})
    >>> both({"seen": torch.tensor([[1, 2]]), "liked": torch.tensor([[2]])})["liked"].shape
    torch.Size([1, 4])
    """

    def __init__(
        self, tables: Mapping[str, EmbeddingBag], features: Mapping[str, str] | None = None
    ) -> None:
        check_tables(tables, _is_local_and_pools, "EmbeddingBag")
        super().__init__(tables, features)

    def forward(
        self,
        inputs: dict[str, MaybeRagged],
        offsets: dict[str, Tensor] | None = None,
        per_sample_weights: dict[str, MaybeRagged] | None = None,
    ) -> dict[str, Tensor]:
        """Each argument maps features to what `EmbeddingBag` takes. Features may be left out.

        In an error, ``ids[2]`` is the third entry of ``inputs``.
        """
        if not torch.jit.is_scripting():
            apart = self._changes_on_lookup() if torch.compiler.is_compiling() else in_torch_func()
            if apart or self._must_call_tables():
                return self._call_tables(inputs, offsets, per_sample_weights)
            if self._is_compacted():
                return self._look_up_compacted(inputs, offsets, per_sample_weights)
            return self._look_up_together(inputs, offsets, per_sample_weights)
        if self._calls_tables:  # TorchScript compiles only the branch that a constant selects
            return self._call_tables(inputs, offsets, per_sample_weights)
        elif self._compacted:
            return self._look_up_compacted(inputs, offsets, per_sample_weights)
        else:
            return self._look_up_together(inputs, offsets, per_sample_weights)

    def _look_up_compacted(
        self,
        inputs: dict[str, MaybeRagged],
        offsets: dict[str, Tensor] | None,
        weights: dict[str, MaybeRagged] | None,
    ) -> dict[str, Tensor]:
        features = self._features(inputs, offsets, weights)
        if len(features) == 0:
            return {}
        pooled = ops.compact_embedding_bag_collection(
            [table.rows for table in self.tables.values()],
            [table.coarse for table in self.tables.values()],
            [table.fine for table in self.tables.values()],
            [table.num_embeddings for table in self.tables.values()],
            *_as_lists(features),
            [table.mode for table in self.tables.values()],
            [feature.bags.include_last_offset for feature in features],
            [_listed(table._skipped_id()) for table in self.tables.values()],
        )
        return {name: pooled[i] for i, name in enumerate(inputs.keys())}

    def _look_up_together(
        self,
        inputs: dict[str, MaybeRagged],
        offsets: dict[str, Tensor] | None,
        weights: dict[str, MaybeRagged] | None,
    ) -> dict[str, Tensor]:
        features = self._features(inputs, offsets, weights)
        if len(features) == 0:
            return {}
        if not torch.jit.is_scripting():
            tables = [(table.weight, table.sparse, table.fused) for table in self.tables.values()]
            if is_eager():
                rows, forms = [each[0] for each in tables], [form_of(*each) for each in tables]
                return dict(zip(inputs, look_up_many(rows, forms, features), strict=True))
            for each in tables:
                announce_lookup(*each)
        pooled = self._public_op(features)
        return {name: pooled[i] for i, name in enumerate(inputs.keys())}

    def _public_op(self, features: list[Feature]) -> list[Tensor]:
        """What a scripted, exported or compiled model holds."""
        return ops.embedding_bag_collection(
            [table.weight for table in self.tables.values()],
            *_as_lists(features),
            [table.mode for table in self.tables.values()],
            [feature.bags.include_last_offset for feature in features],
            [_listed(table._skipped_id()) for table in self.tables.values()],
            [table.sparse for table in self.tables.values()],
        )
