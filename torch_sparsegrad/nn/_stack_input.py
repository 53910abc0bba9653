"""What a stack and its compacted form share: the features, and their four forms of input."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple, Union

import torch
from torch import Tensor

from .._base.bags import NO_PADDING, STACKED, Bags
from .._base.library import ops
from .._ragged.as_bags import plain_bags
from .._ragged.tensor import MaybeRagged
from ._collection import require_among

if TYPE_CHECKING:
    Input = Any
    MaybeInput = Any
else:  # as TorchScript takes them
    Input = Union[Tensor, dict[str, Tensor]]  # noqa: UP007
    MaybeInput = Union[Tensor, dict[str, Tensor], None]  # noqa: UP007

_MOST_KEY_ORDERS = 16


class Slice(NamedTuple):
    """A table's rows in one of a stack's matrices, and how they are pooled."""

    matrix: int
    first_row: int
    rows: int
    width: int
    mode: str
    padding_idx: int | None
    include_last_offset: bool


def layout_of(
    num_inputs: int, num_columns: int, features: list[tuple[Slice, int, int, str]]
) -> str:
    """From each feature's table, position, first column and name. docs/ops.md has the form."""
    lines = [f"{STACKED}{num_inputs} {num_columns} {features[0][0].width}"]
    for table, position, column, name in sorted(features, key=lambda each: each[0][:3]):
        padding = NO_PADDING if table.padding_idx is None else table.padding_idx
        rows = f"{table.first_row} {table.rows}"
        lines.append(f"{position} {column} {rows} {table.mode} {padding} {name!a}")
    return "\n".join(lines)


def join(features: list[Bags], names: list[str]) -> tuple[Tensor, Tensor, Tensor | None]:
    """The ids, offsets and weights of all, in FBGEMM's order."""
    own_offsets: list[Tensor | None] = []
    for bags in features:  # TorchScript warns of optionals in a comprehension
        own_offsets.append(bags.offsets)
    ids, offsets = ops.join_features(
        [bags.ids for bags in features],
        own_offsets,
        [bags.include_last_offset for bags in features],
        names,
    )
    like: Tensor | None = None
    for i, bags in enumerate(features):
        own = bags.weights
        if own is not None:
            like = own
            if own.shape != bags.ids.shape or not own.is_floating_point():
                raise ValueError(
                    f"per_sample_weights['{names[i]}'] is {own.dtype} of shape {list(own.shape)}, "
                    f"but must be floating point, with its ids' shape {list(bags.ids.shape)}"
                )
    if like is None:
        return ids, offsets, None
    parts: list[Tensor] = []
    for bags in features:
        own = bags.weights
        parts.append(like.new_ones([bags.ids.numel()]) if own is None else own.reshape(-1))
    return ids, offsets, torch.cat(parts)


class Stack(torch.nn.Module):
    """A subclass holds the matrices, and overrides `_pool`."""

    __jit_unused_properties__ = ["columns", "features"]  # noqa: RUF012
    __jit_ignored_attributes__ = ["_slices", "_table_of", "_layouts_by_keys"]  # noqa: RUF012

    def __init__(self, slices: Mapping[str, Slice], features: Mapping[str, str]) -> None:
        super().__init__()
        self._slices, self._table_of = dict(slices), dict(features)
        self._names = list(features)
        self._with_last = [slices[table].include_last_offset for table in features.values()]
        self._read = sorted({slices[table].matrix for table in features.values()})
        self._layouts = self._layouts_for(self._names)
        self._layouts_by_keys: dict[tuple[str, ...], list[str]] = {}

    @property
    def features(self) -> Mapping[str, str]:
        """The table that each feature reads."""
        return MappingProxyType(self._table_of)

    @property
    def columns(self) -> dict[str, slice]:
        """Each feature's columns of the output."""
        columns, end = {}, 0
        for feature, table in self._table_of.items():
            columns[feature] = slice(end, end := end + self._slices[table].width)
        return columns

    def _layouts_for(self, keys: Sequence[str]) -> list[str]:
        """One for each matrix that is read, for an input that has these features."""
        positions, columns = {key: i for i, key in enumerate(keys)}, self.columns
        by_matrix: dict[int, list[tuple[Slice, int, int, str]]] = {i: [] for i in self._read}
        for i, key in enumerate(keys):
            if positions[key] != i and key in columns:
                raise ValueError(f"input has the key {key!r} twice")
        for feature, name in self._table_of.items():
            if feature not in positions:
                raise ValueError(f"input lacks the feature {feature!r}; its keys are {list(keys)}")
            table = self._slices[name]
            place = table, positions[feature], columns[feature].start, feature
            by_matrix[table.matrix].append(place)
        width = columns[self._names[-1]].stop
        return [layout_of(len(keys), width, each) for each in by_matrix.values()]

    def forward(
        self, input: Input, offsets: MaybeInput = None, per_sample_weights: MaybeInput = None
    ) -> Tensor:
        """Returns ``[batch, total width]``, with the features in their order. ``input`` is one of:

        - a ``[batch, features]`` matrix, with one id a feature;
        - a vector with ``features * batch + 1`` offsets: all bags of the first feature, then the
          second's, as TorchRec and FBGEMM order them;
        - a dict of every feature, as `EmbeddingBagCollection` takes it, with dicts beside it;
        - a ``KeyedJaggedTensor``, whose keys have any order, and whose weights are used.
        """
        if isinstance(input, Tensor):
            return self._pool(
                self._layouts,
                input,
                _as_tensor("offsets", offsets),
                _as_tensor("per_sample_weights", per_sample_weights),
            )
        if not torch.jit.is_scripting():  # noqa: SIM102  (or TorchScript compiles both)
            if not isinstance(input, Mapping):
                return self._pool_keyed(input, offsets, per_sample_weights)
        features = self._parse_dict(
            input, _as_dict("offsets", offsets), _as_dict("per_sample_weights", per_sample_weights)
        )
        ids, all_offsets, weights = join(features, self._names)
        return self._pool(self._layouts, ids, all_offsets, weights)

    def _parse_dict(
        self,
        inputs: dict[str, MaybeRagged],
        offsets: dict[str, Tensor],
        weights: dict[str, MaybeRagged],
    ) -> list[Bags]:
        features: list[Bags] = []
        for i, name in enumerate(self._names):
            if name not in inputs:
                raise ValueError(f"input lacks the feature '{name}'; it has {list(inputs.keys())}")
            bags = Bags(
                inputs[name], offsets.get(name), weights.get(name), "sum", self._with_last[i], None
            )
            if not torch.jit.is_scripting():
                bags = plain_bags(bags)
            features.append(bags)
        if len(inputs) > len(features):
            for name in inputs:
                if name not in self._names:
                    raise ValueError(f"input has '{name}', but the features are {self._names}")
        require_among("offsets", offsets, inputs)
        require_among("per_sample_weights", weights, inputs)
        return features

    def _pool_keyed(self, input: Any, offsets: object, weights: object) -> Tensor:
        if not hasattr(input, "variable_stride_per_key"):
            raise TypeError(
                f"input is a {type(input).__name__}, but must be a Tensor, a dict or a "
                "KeyedJaggedTensor"
            )
        if offsets is not None or weights is not None:
            raise ValueError(
                "offsets or per_sample_weights is given, but a KeyedJaggedTensor has its own"
            )
        if input.variable_stride_per_key():
            raise ValueError(
                f"input has the batch sizes {input.stride_per_key()}, but a stack takes one for "
                "all keys; leave out stride_per_key_per_rank"
            )
        keys = tuple(input.keys())
        layouts = self._layouts_by_keys.get(keys)
        if layouts is None:
            layouts = self._layouts_for(keys)
            if len(self._layouts_by_keys) < _MOST_KEY_ORDERS and not torch.compiler.is_compiling():
                self._layouts_by_keys[keys] = layouts
        return self._pool(layouts, input.values(), input.offsets(), input.weights_or_none())

    def _pool(
        self, layouts: list[str], ids: Tensor, offsets: Tensor | None, weights: Tensor | None
    ) -> Tensor:
        raise NotImplementedError


def _as_tensor(name: str, given: MaybeInput) -> Tensor | None:
    if given is None:
        return None
    if isinstance(given, Tensor):
        return given
    raise TypeError(f"{name} is not a Tensor, but input is")


def _as_dict(name: str, given: MaybeInput) -> dict[str, Tensor]:
    if given is None:
        return torch.jit.annotate(dict[str, Tensor], {})
    if isinstance(given, Tensor):
        raise TypeError(f"{name} is a Tensor, but must be a dict, as input is")
    return given
