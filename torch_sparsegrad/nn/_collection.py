"""Many tables and features in one call."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .._ops.collection import embedding_bag_collection
from .._ops.table_gradient import announce_lookup
from .._ragged.tensor import MaybeRagged
from ._bags import plain_bags
from ._embedding_bag import EmbeddingBag, is_eager


class Collection(torch.nn.Module):
    """Named tables, and the table that each feature reads."""

    def __init__(
        self, tables: Mapping[str, Any], features: Mapping[str, str] | None, table_type: Any
    ) -> None:
        super().__init__()
        if not tables:
            raise ValueError("tables is empty")
        self.tables: Any = torch.nn.ModuleDict()
        for name, table in tables.items():
            if not isinstance(table, table_type):
                raise TypeError(
                    f"tables[{name!r}] is a {type(table).__module__}.{type(table).__name__}, but "
                    f"must be torch_sparsegrad's {table_type.__name__}"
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

    def _check_features(
        self,
        inputs: dict[str, MaybeRagged],
        offsets: dict[str, Tensor] | None,
        weights: dict[str, MaybeRagged] | None,
    ) -> None:
        for feature in inputs:
            if feature not in self.features:
                known = list(self.features.keys())
                raise ValueError(f"inputs has '{feature}', but the features are {known}")
        _require_among("offsets", offsets, inputs)
        _require_among("per_sample_weights", weights, inputs)

    def _read_features(
        self,
        inputs: dict[str, MaybeRagged],
        offsets: dict[str, Tensor] | None,
        weights: dict[str, MaybeRagged] | None,
        table_is_closed: list[bool],
    ) -> tuple[list[int], list[Tensor], list[Tensor | None], list[Tensor | None], list[bool]]:
        """For each input: its table, ids, offsets, weights and include_last_offset."""
        self._check_features(inputs, offsets, weights)
        tables: list[int] = []
        all_ids: list[Tensor] = []
        all_offsets: list[Tensor | None] = []
        all_weights: list[Tensor | None] = []
        all_closed: list[bool] = []
        for feature, ids in inputs.items():
            table = self._table_of[feature]
            its_offsets = None if offsets is None else offsets.get(feature)
            its_weights = None if weights is None else weights.get(feature)
            closed = table_is_closed[table]
            if not torch.jit.is_scripting():
                ids, its_offsets, its_weights, closed = plain_bags(
                    ids, its_offsets, its_weights, closed
                )
            tables.append(table)
            all_ids.append(ids)
            all_offsets.append(its_offsets)
            all_weights.append(its_weights)
            all_closed.append(closed)
        return tables, all_ids, all_offsets, all_weights, all_closed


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
        super().__init__(tables, features, EmbeddingBag)

    def forward(
        self,
        inputs: dict[str, MaybeRagged],
        offsets: dict[str, Tensor] | None = None,
        per_sample_weights: dict[str, MaybeRagged] | None = None,
    ) -> dict[str, Tensor]:
        """Each argument maps features to what `EmbeddingBag` takes. Features may be left out.

        In an error, ``ids[2]`` is the third entry of ``inputs``.
        """
        parameters: list[Tensor] = []
        modes: list[str] = []
        table_is_closed: list[bool] = []
        padding: list[int] = []
        sparse: list[bool] = []
        fused: list[bool] = []
        for table in self.tables.values():
            padding_idx: int | None = table.padding_idx
            parameters.append(table.weight)
            modes.append(table.mode)
            table_is_closed.append(table.include_last_offset)
            padding.append(-1 if padding_idx is None else padding_idx)
            sparse.append(table.sparse)
            fused.append(table.fused)
        tables, ids, all_offsets, weights, closed = self._read_features(
            inputs, offsets, per_sample_weights, table_is_closed
        )
        outputs: dict[str, Tensor] = {}
        if len(inputs) == 0:
            return outputs
        arguments = (parameters, tables, ids, all_offsets, weights, modes, closed, padding, sparse)
        if not torch.jit.is_scripting():
            if is_eager():
                return dict(zip(inputs, embedding_bag_collection(*arguments, fused), strict=True))
            for options in zip(parameters, sparse, fused, strict=True):
                announce_lookup(*options)
        pooled = torch.ops.torch_sparsegrad.embedding_bag_collection(*arguments)
        for i, feature in enumerate(inputs.keys()):
            outputs[feature] = pooled[i]
        return outputs
