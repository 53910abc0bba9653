"""Many tables and features in one call."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .._base.bags import Bags, Feature
from .._gradient.forms import announce_lookup, form_of
from .._gradient.lookup import look_up_many
from .._ragged.tensor import MaybeRagged
from .._table import Table, UnpooledTable, is_eager
from ._embedding_bag import EmbeddingBag


class Collection(torch.nn.Module):
    """Named tables, and the table that each feature reads."""

    def __init__(self, tables: Mapping[str, Table], features: Mapping[str, str] | None) -> None:
        super().__init__()
        if not tables:
            raise ValueError("tables is empty")
        self.tables: Any = torch.nn.ModuleDict()
        for name, table in tables.items():
            if not self._takes(table):
                raise TypeError(
                    f"tables[{name!r}] is a {type(table).__module__}.{type(table).__name__}, but "
                    f"must be torch_sparsegrad's {self._table_type().__name__}"
                )
            try:
                self.tables[name] = table
            except KeyError as error:
                raise ValueError(f"{name!r} cannot name a table: {error.args[0]}") from None
        self.features = {name: name for name in tables} if features is None else dict(features)
        positions = {name: i for i, name in enumerate(tables)}
        for feature, name in self.features.items():
            if name not in positions:
                raise ValueError(
                    f"features[{feature!r}] is {name!r}, but the tables are {list(tables)}"
                )
        self._table_of = {feature: positions[name] for feature, name in self.features.items()}

    def _table_type(self) -> type[Table]:
        raise NotImplementedError

    def _takes(self, table: object) -> bool:
        return isinstance(table, self._table_type())

    def _by_table(
        self,
        inputs: dict[str, MaybeRagged],
        offsets: dict[str, Tensor] | None,
        weights: dict[str, MaybeRagged] | None,
    ) -> list[list[str]]:
        """Checks the names, and sorts them by table: TorchScript can only walk over modules."""
        by_table = [torch.jit.annotate(list[str], []) for _ in range(len(self.tables))]
        for feature in inputs:
            if feature not in self.features:
                known = list(self.features.keys())
                raise ValueError(f"inputs has '{feature}', but the features are {known}")
            by_table[self._table_of[feature]].append(feature)
        _require_among("offsets", offsets, inputs)
        _require_among("per_sample_weights", weights, inputs)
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
                bags[name] = table._bags(inputs[name], entry(offsets, name), entry(weights, name))
        return [Feature(self._table_of[name], bags[name]) for name in inputs.keys()]  # noqa: SIM118


def entry(given: dict[str, Tensor] | None, feature: str) -> Tensor | None:
    return None if given is None else given.get(feature)


def _require_among(name: str, given: dict[str, Tensor] | None, inputs: dict[str, Tensor]) -> None:
    if given is not None:
        for feature in given:
            if feature not in inputs:
                raise ValueError(f"{name} has '{feature}', but inputs does not")


class EmbeddingBagCollection(Collection):
    """Looks up many features in one kernel call.

    ``tables`` maps names to `EmbeddingBag`, each of which keeps its own options and Parameter.
    ``features`` maps each feature to a table's name; by default each table has one, of its name.

    >>> table = tsg.nn.EmbeddingBag(100, 4)
    >>> both = tsg.nn.EmbeddingBagCollection({"movie": table}, {"seen": "movie", "liked": "movie"})
    >>> both({"seen": torch.tensor([[1, 2]]), "liked": torch.tensor([[2]])})["liked"].shape
    torch.Size([1, 4])
    """

    def __init__(
        self, tables: Mapping[str, EmbeddingBag], features: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(tables, features)

    def _table_type(self) -> type[Table]:
        return EmbeddingBag

    def _takes(self, table: object) -> bool:
        """Any kind of table that pools the rows of its own `weight`."""
        if not isinstance(table, Table) or isinstance(table, UnpooledTable):
            return False
        return hasattr(table, "weight") and table._peers is None

    def forward(
        self,
        inputs: dict[str, MaybeRagged],
        offsets: dict[str, Tensor] | None = None,
        per_sample_weights: dict[str, MaybeRagged] | None = None,
    ) -> dict[str, Tensor]:
        """Each argument maps features to what `EmbeddingBag` takes. Features may be left out.

        In an error, ``ids[2]`` is the third entry of ``inputs``.
        """
        features = self._features(inputs, offsets, per_sample_weights)
        outputs: dict[str, Tensor] = {}
        if len(features) == 0:
            return outputs
        if not torch.jit.is_scripting():
            tables = [(table.weight, table.sparse, table.fused) for table in self.tables.values()]
            if is_eager():
                weights, forms = [each[0] for each in tables], [form_of(*each) for each in tables]
                return dict(zip(inputs, look_up_many(weights, forms, features), strict=True))
            for each in tables:
                announce_lookup(*each)
        pooled = self._public_op(features)
        for i, name in enumerate(inputs.keys()):
            outputs[name] = pooled[i]
        return outputs

    def _public_op(self, features: list[Feature]) -> list[Tensor]:
        """What a scripted, exported or compiled model holds."""
        weights: list[Tensor] = []
        modes: list[str] = []
        padding: list[int] = []
        sparse: list[bool] = []
        for table in self.tables.values():
            padding_idx: int | None = table.padding_idx
            weights.append(table.weight)
            modes.append(table.mode)
            padding.append(-1 if padding_idx is None else padding_idx)
            sparse.append(table.sparse)
        return torch.ops.torch_sparsegrad.embedding_bag_collection(
            weights,
            [feature.table for feature in features],
            [feature.bags.ids for feature in features],
            [feature.bags.offsets for feature in features],
            [feature.bags.weights for feature in features],
            modes,
            [feature.bags.include_last_offset for feature in features],
            padding,
            sparse,
        )
