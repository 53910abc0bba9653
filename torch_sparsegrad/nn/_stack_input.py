"""The base of EmbeddingStack and its compacted form, which parses their five forms of input."""

from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple, Union

import torch
from torch import Tensor

from .._base.bags import HAS_HOLES, Bags
from .._base.formats import Versioned
from .._base.library import ops
from .._base.torch_internals import state_dict_notes
from .._ragged.as_bags import plain_bags
from .._ragged.ids import Ids, require_alone
from .._ragged.tensor import MaybeRagged
from .._tables.plan import Feature, Plan
from .._tables.table import outside_graph
from ._collection import feature_input, require_among

if TYPE_CHECKING:
    Input = Any
    MaybeInput = Any
else:  # TorchScript needs the exact types
    Input = Union[Tensor, dict[str, Tensor], Ids]  # noqa: UP007
    MaybeInput = Union[Tensor, dict[str, Tensor], None]  # noqa: UP007

_MOST_KEY_ORDERS = 16


class Slice(NamedTuple):
    """A table's rows in one of a stack's matrices, and how they are pooled."""

    matrix: int
    first_row: int
    rows: int
    width: int
    mode: str
    padding_idx: int | None  # HAS_HOLES marks a hash table
    include_last_offset: bool

    def feature(self, matrix: int, hash_table: int, *place_and_name: Any) -> Feature:
        number = hash_table if self.padding_idx == HAS_HOLES else -1
        pooling = self.mode, True, self.padding_idx
        return Feature(matrix, *pooling, number, self.first_row, self.rows, *place_and_name)


class Arrangement(NamedTuple):
    """A stack's lookup, worked out for one order of the input's features."""

    plan: Plan
    hash_tables: list[str]  # the names of the hash tables that the plan reads
    layouts: list[str]  # the plan, as the public ops take it
    feature_indexes: list[int]  # for find_keys: each input feature's hash index, or -1


def join(features: list[Bags], names: list[str]) -> tuple[Tensor, Tensor, Tensor | None]:
    """Concatenates the features' ids, offsets and weights, feature by feature as FBGEMM does."""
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


class Stack(Versioned, torch.nn.Module):
    """The base of the stacks. A subclass holds the matrices and `tables`, and has `_public_op`."""

    __jit_unused_properties__ = ["columns", "features"]  # noqa: RUF012
    __jit_ignored_attributes__ = ["_slices", "_table_of", "_cache"]  # noqa: RUF012
    __constants__ = ("_has_keys",)
    if TYPE_CHECKING:  # TorchScript would try to compile these
        tables: Any
        _shard: Any
    else:
        _shard = None  # a sharded stack has the Shard of one of its tables

    def __init__(self, slices: Mapping[str, Slice], features: Mapping[str, str]) -> None:
        super().__init__()
        self._slices, self._table_of = dict(slices), dict(features)
        self._derive_attributes()

    def _derive_attributes(self) -> None:
        places = [self._slices[table] for table in self._table_of.values()]
        self._names = list(self._table_of)
        self._with_last = [place.include_last_offset for place in places]
        self._read = sorted({place.matrix for place in places})
        self._has_keys = any(place.padding_idx == HAS_HOLES for place in places)
        self._layouts, self._feature_indexes = self._arrange(self._names, self._slices)[2:]
        self._cache: dict[object, Any] = {}  # by the order of the input's features

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_cache": {}}

    @property
    def features(self) -> Mapping[str, str]:
        """The name of the table that each feature reads, by the feature's name."""
        return MappingProxyType(self._table_of)

    @property
    def columns(self) -> dict[str, slice]:
        """The slice of the output's columns that each feature fills, by the feature's name."""
        columns, end = {}, 0
        for feature, table in self._table_of.items():
            columns[feature] = slice(end, end := end + self._slices[table].width)
        return columns

    def _arrange(self, keys: Sequence[str], slices: Mapping[str, Slice]) -> Arrangement:
        """Plans the lookup of an input whose features are `keys`, in that order."""
        positions, columns = {key: i for i, key in enumerate(keys)}, self.columns
        for i, key in enumerate(keys):
            if positions[key] != i and key in columns:
                raise ValueError(f"input has the key {key!r} twice")
        read, own = set(self._table_of.values()), self._slices
        hashed = [name for name in own if own[name].padding_idx == HAS_HOLES]
        # A hash table with several names gets one number in the plan. An exported model instead
        # lists an index for each name that is read.
        distinct = {own[name][:3]: name for name in hashed if name in read}
        numbers = {place: i for i, place in enumerate(distinct)}
        exported = {name: i for i, name in enumerate(name for name in hashed if name in read)}
        matrices = {matrix: i for i, matrix in enumerate(self._read)}
        features, widths, indexes = [], [0] * len(matrices), [-1] * len(keys)
        for feature, name in self._table_of.items():
            if feature not in positions:
                raise ValueError(f"input lacks the feature {feature!r}; its keys are {list(keys)}")
            matrix, place = matrices[own[name].matrix], (positions[feature], columns[feature].start)
            number = numbers.get(own[name][:3], -1)
            features.append(slices[name].feature(matrix, number, *place, feature))
            widths[matrix], indexes[place[0]] = own[name].width, exported.get(name, -1)
        plan = Plan(features, widths, len(keys))
        return Arrangement(plan, list(distinct.values()), plan.layouts(), indexes)

    def _remembered(self, keys: list[str] | None, make: Callable[[list[str]], Any]) -> Any:
        """Returns `make(keys)`, which is cached for a limited number of orders of the features."""
        order = make.__name__, None if keys is None else tuple(keys)
        if torch.compiler.is_compiling() or len(self._cache) > _MOST_KEY_ORDERS:
            return self._cache.get(order) or make(self._names if keys is None else keys)
        return self._cache.get(order) or self._cache.setdefault(
            order, make(self._names if keys is None else keys)
        )

    def _for_public_ops(self, keys: list[str]) -> tuple[list[str], list[int]]:
        return self._arrange(keys, self._slices)[2:]

    def forward(
        self, input: Input, offsets: MaybeInput = None, per_sample_weights: MaybeInput = None
    ) -> Tensor:
        """Returns ``[batch, total width]``, with the features in their order. ``input`` is one of:

        - a ``[batch, features]`` matrix, with one id for each feature;
        - a vector with ``features * batch + 1`` offsets: all bags of the first feature, then the
          second's, as TorchRec and FBGEMM order them;
        - a dict of every feature, as `EmbeddingBagCollection` takes it, in which case ``offsets``
          and ``per_sample_weights`` are dicts too;
        - a ``KeyedJaggedTensor``, whose keys have any order, and whose weights are used;
        - the result of a `features.Encoder`, from which the stack takes its features by name.

        Beside a matrix or a vector, ``per_sample_weights`` has the shape of ``input``.
        """
        if not torch.jit.is_scripting():  # noqa: SIM102  (or TorchScript compiles both)
            if self._shard is not None or (torch.compiler.is_compiling() and self._admits_keys()):
                return outside_graph(self._shard, self._look_up, input, offsets, per_sample_weights)
        return self._look_up(input, offsets, per_sample_weights)

    def _admits_keys(self) -> bool:
        return self._has_keys and any(table._admits_keys() for table in self.tables.values())

    def _look_up(self, input: Input, offsets: MaybeInput, per_sample_weights: MaybeInput) -> Tensor:
        if isinstance(input, Tensor):
            return self._pool(
                None,
                input,
                _as_tensor("offsets", offsets),
                _as_tensor("per_sample_weights", per_sample_weights),
            )
        if isinstance(input, Ids):
            require_alone(offsets is not None, per_sample_weights is not None)
            return self._pool(None, *input._by_feature(self._names))
        if not torch.jit.is_scripting():  # noqa: SIM102  (or TorchScript compiles both)
            if not isinstance(input, Mapping):
                return self._pool_keyed(input, offsets, per_sample_weights)
        features = self._parse_dict(
            input, _as_dict("offsets", offsets), _as_dict("per_sample_weights", per_sample_weights)
        )
        ids, all_offsets, weights = join(features, self._names)
        return self._pool(None, ids, all_offsets, weights)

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
            given = feature_input(name, inputs, offsets, weights)
            bags = Bags(given[0], given[1], given[2], "sum", self._with_last[i], None)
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
                "KeyedJaggedTensor, or an encoder's ids"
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
        return self._pool(input.keys(), input.values(), input.offsets(), input.weights_or_none())

    def _pool(
        self, keys: list[str] | None, ids: Tensor, offsets: Tensor | None, weights: Tensor | None
    ) -> Tensor:
        """Pools the joined input. `keys` names its features, or is None for the stack's order."""
        layouts, indexes = self._layouts, self._feature_indexes
        if not torch.jit.is_scripting():
            pooled = self._pool_planned(keys, [ids, offsets, weights])
            if pooled is not None:
                return pooled
            if keys is not None:
                layouts, indexes = self._remembered(keys, self._for_public_ops)
        if self._has_keys:
            ids = self._find_keys(indexes, ids, offsets)
        return self._public_op(layouts, ids, offsets, weights)

    def _pool_planned(self, keys: list[str] | None, arrays: list[Tensor | None]) -> Tensor | None:
        return None

    def _find_keys(self, indexes: list[int], ids: Tensor, offsets: Tensor | None) -> Tensor:
        words = [table._row_index.words for table in self.tables.values()]
        return ops.find_keys(words, indexes, ids, offsets)

    def _public_op(
        self, layouts: list[str], ids: Tensor, offsets: Tensor | None, weights: Tensor | None
    ) -> Tensor:
        raise NotImplementedError

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep: bool) -> None:
        state_dict_notes(destination, prefix)["features"] = list(self._names)
        super()._save_to_state_dict(destination, prefix, keep)

    def _load_from_state_dict(
        self, state: dict[str, Any], prefix: str, notes: dict[str, Any], *rest: Any
    ) -> None:
        """Reports features that were saved in another order as an unexpected key.

        A strict load then raises, and any other load returns the message among the unexpected keys.
        """
        if prefix and (why := order_difference(notes.get("features"), self._names)):
            rest[2].append(f"{prefix}features: {why}")
        super()._load_from_state_dict(state, prefix, notes, *rest)


def order_difference(saved: list[str] | None, own: list[str]) -> str | None:
    """Returns an error message unless each saved feature keeps its place in the stack."""
    if saved is None or saved == own[: len(saved)]:
        return None
    return (
        f"the features were saved as {saved}, but are {own} here, so the layers over the stack "
        "would read other columns. Give the stack its features in the saved order"
    )


def _as_tensor(name: str, given: MaybeInput) -> Tensor | None:
    if given is None:
        return None
    if isinstance(given, Tensor):
        return given
    raise TypeError(f"{name} is not a Tensor, but input is; pass both as tensors or as dicts")


def _as_dict(name: str, given: MaybeInput) -> dict[str, Tensor]:
    if given is None:
        return torch.jit.annotate(dict[str, Tensor], {})
    if isinstance(given, Tensor):
        raise TypeError(f"{name} is a Tensor, but must be a dict, as input is")
    return given
