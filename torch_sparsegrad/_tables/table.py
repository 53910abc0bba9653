"""The base class of every table, and the functions that find tables in a model or a process."""

import operator
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Union

import torch
from torch import Tensor
from typing_extensions import Self

from .._base.bags import UNPOOLED, Bags, require_mode
from .._base.formats import Versioned
from .._base.library import ops
from .._base.limits import MAX_ROWS
from .._base.memory import Device, empty_table
from .._base.reserved import reservation_of
from .._base.torch_internals import is_eager, outside_compiler
from .._gradient.forms import announce_lookup
from .._gradient.lookup import look_up_transformed
from .._ragged.as_bags import map_ids, plain_bags
from .._ragged.ids import Ids, require_alone
from .._ragged.tensor import MaybeRagged
from .._ranks.peers import Peers
from .lookup import look_up, look_up_features
from .plan import plan_for
from .store import Store

if TYPE_CHECKING:
    BagInput = Any
else:  # TorchScript needs the exact types
    BagInput = Union[Tensor, Ids]  # noqa: UP007

# A compacted or quantised table as the ops take it: rows, coarse, fine, num_embeddings, a tensor
# with the result's width and type, and the row format.
Stored = tuple[Tensor, Tensor, Tensor, int, Tensor, str]

_ALONE = Peers.alone()
# Options of torch's tables that these tables lack, with the value that turns each off.
_LACKING = {"max_norm": None, "scale_grad_by_freq": False}
_FLOAT_TYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16)

# Every live table, so that an optimizer, which sees only parameters, can find a parameter's table.
# An attribute on the parameter would be lost whenever torch replaces the parameter.
_alive: "weakref.WeakSet[Table]" = weakref.WeakSet()

# The tables that have been scripted, whose tensors a scripted copy may therefore share.
scripted_tables: "weakref.WeakSet[Any]" = weakref.WeakSet()

# True while a checkpoint takes a model's state dict. A checkpoint saves the tables' rows
# separately, so they need not be in that state dict.
rows_are_saved_apart = ContextVar("rows_are_saved_apart", default=False)

# The ids of the Parameters whose rows a stack has copied, and which no longer train. An entry lasts
# as long as its Parameter.
stacked_away: dict[int, object] = {}


def mark_stacked_away(weight: Tensor) -> None:
    stacked_away[id(weight)] = weakref.finalize(weight, stacked_away.pop, id(weight))


def require_in_use(groups: list[dict[str, Any]]) -> None:
    """Raises if an optimizer's `groups` hold a weight that a stack has since taken over."""
    for parameter in (each for group in groups for each in group["params"]):
        if id(parameter) in stacked_away:
            raise RuntimeError(
                f"the optimizer has a weight of shape {list(parameter.shape)} that an "
                "EmbeddingStack has since copied, so the stack would not train. Build the "
                "optimizer after the stack, and stack no table that is tied to another layer"
            )


@outside_compiler
def outside_graph(shard: Any, lookup: Callable[..., Any], *arguments: Any) -> Any:
    """Runs a lookup outside the compiled graph, because it is a collective or admits new keys."""
    return lookup(*arguments) if shard is None else shard.run(lookup, *arguments)


def require_count(name: str, value: int, least: int = 0, most: int = 2**63 - 1) -> int:
    if not hasattr(value, "__index__"):
        raise TypeError(f"{name} is {value!r}, but must be an int")
    if not least <= operator.index(value) <= most:
        raise ValueError(f"{name} is {value}, but must be in [{least}, {most}]")
    return operator.index(value)


def require_matrix(name: str, table: Tensor) -> None:
    if table.dim() != 2:
        raise ValueError(f"{name} has shape {list(table.shape)}, but must have 2 dimensions")


def require_float(name: str, dtype: torch.dtype | None) -> None:
    if dtype is not None and dtype not in _FLOAT_TYPES:
        raise TypeError(f"{name} is {dtype}, but must be float32, float64, float16 or bfloat16")


class Table(Versioned, torch.nn.Module):
    """The base of every table: an index that maps ids to rows, and a store that holds the rows.

    A subclass whose ids are not row numbers sets `_row_index` to a module that maps a tensor of ids
    to a tensor of rows. A subclass that keeps its rows in another form overrides `_store` and
    `_pool`.
    """

    if TYPE_CHECKING:  # TorchScript would try to compile these
        weight: Tensor
        _row_index: Any
        _shard: Any
    else:
        _shard = None  # a sharded table has a Shard: see distributed/_table_shard.py
    _first_row = 0  # where `weight` starts within `_parameter()`

    def __new__(cls, *args: object, **kwargs: object) -> Self:
        table = super().__new__(cls)
        _alive.add(table)  # here, as copies and unpickled tables skip __init__
        return table

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        mode: str = "mean",
        padding_idx: int | None = None,
        include_last_offset: bool = False,
        sparse: bool = True,
        fused: bool = False,
    ) -> None:
        torch.nn.Module.__init__(self)  # skips torch.nn.Embedding's, which would allocate
        require_count("num_embeddings", num_embeddings, 0, MAX_ROWS)
        require_count("embedding_dim", embedding_dim, 0, MAX_ROWS)
        require_mode(mode)
        if padding_idx is not None:
            if not -num_embeddings <= operator.index(padding_idx) < num_embeddings:
                raise ValueError(
                    f"padding_idx is {padding_idx}, but the table has {num_embeddings} rows, so it "
                    f"must be in [{-num_embeddings}, {num_embeddings})"
                )
            padding_idx = operator.index(padding_idx) % num_embeddings
        if fused and not sparse:
            raise ValueError(
                "fused is True and sparse is False, but a fused gradient is never dense; pass "
                "sparse=True or fused=False"
            )
        self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
        self.mode, self.padding_idx = mode, padding_idx
        self.include_last_offset, self.sparse, self.fused = include_last_offset, sparse, fused
        self._row_index = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self._shard is not None:
            self._shard.enlist(self)  # a copy needs its own number in collectives
        self._mark_weight()

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _LACKING and value != _LACKING[name]:
            raise ValueError(
                f"{name} is {value!r}, but {type(self).__name__} has no such option; leave it at "
                f"{_LACKING[name]}, or use torch's own table"
            )
        if name == "mode" and getattr(self, name, None) == UNPOOLED != value:
            raise ValueError(
                f"mode is {value!r}, but {type(self).__name__} does not pool; use EmbeddingBag or "
                "HashEmbeddingBag"
            )
        if name == "mode" and not (value == UNPOOLED and isinstance(self, UnpooledTable)):
            require_mode(value)
        reserved = name == "weight" and isinstance(value, Tensor) and reservation_of(value)
        if reserved and any(index is not self._row_index for index in reserved.indexes.values()):
            raise ValueError(
                "weight is a hash table's, whose rows belong to that table's keys, so it cannot be "
                "tied; use the one table in both places"
            )
        super().__setattr__(name, value)
        if name == "weight":
            self._mark_weight()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        self._mark_weight()
        return self

    def _mark_weight(self) -> None:
        """Puts the shard's class or the hash table's Reservation back on the weight.

        It runs whenever torch or the user may have replaced the Parameter.
        """
        if self._shard is not None:
            self._shard.mark(self)

    def _allocate(self, device: Device = None, dtype: torch.dtype | None = None) -> None:
        """Makes `weight`, uninitialised."""
        require_float("dtype", dtype)
        shape = (len(self._own_rows()), self.embedding_dim)
        self.weight = torch.nn.Parameter(empty_table(shape, dtype, device))

    def forward(
        self,
        input: BagInput,
        offsets: Tensor | None = None,
        per_sample_weights: MaybeRagged | None = None,
    ) -> Tensor:
        """Pools each bag's rows, and returns ``[bags, embedding_dim]``.

        ``input`` is a vector of ids in which bag ``i`` starts at ``offsets[i]``, a matrix with one
        bag in each row, or a ragged or jagged tensor with one ragged level. It may also be the
        result of a `features.Encoder`, where all ids of an example form one bag.
        ``per_sample_weights`` has the shape of ``input``, scales each id's row, and can have a
        gradient.
        """
        if not torch.jit.is_scripting():  # noqa: SIM102  (or TorchScript compiles both)
            if self._shard is not None or (self._admits_keys() and torch.compiler.is_compiling()):
                return outside_graph(self._shard, self._look_up, input, offsets, per_sample_weights)
        return self._pool(self._parse(input, offsets, per_sample_weights))

    def _look_up(self, input: Any, offsets: Tensor | None, weights: Any) -> Tensor:
        return self._pool(self._parse(input, offsets, weights))

    def _parse(self, input: BagInput, offsets: Tensor | None, weights: MaybeRagged | None) -> Bags:
        if isinstance(input, Ids):
            require_alone(offsets is not None, weights is not None)
            return Bags(*input._by_example(), self.mode, True, self._skipped_id())
        bags = Bags(
            input, offsets, weights, self.mode, self.include_last_offset, self._skipped_id()
        )
        if not torch.jit.is_scripting():
            is_plain = type(input) is Tensor and weights is None
            bags = bags if is_plain else plain_bags(bags)
        return bags

    def _skipped_id(self) -> int | None:
        """Returns the padding_idx that the ops get for this table."""
        return self.padding_idx

    def _admits_keys(self) -> bool:
        """Returns whether a lookup would now give rows to new keys, and so change the table."""
        return False

    def _resolve(self, bags: Bags) -> Bags:
        """Returns the bags with their ids mapped to row numbers."""
        if self._row_index is not None:
            bags = Bags(self._row_index(bags.ids), *bags[1:])
        return bags

    def _pool(self, bags: Bags) -> Tensor:
        weight = self.weight
        if not torch.jit.is_scripting():  # noqa: SIM102  (or TorchScript compiles both)
            if self._shard is not None or is_eager(weight):
                if self._row_index is None:  # a fast path, equivalent to look_up_features below
                    return look_up(plan_for((0, *bags[3:])), (self,), (weight,), (), bags[:3])[0]
                return look_up_features([self], [weight], [(0, bags)])[0]
        bags = self._resolve(bags)
        if not torch.jit.is_scripting():
            announce_lookup(weight, self.sparse, self.fused)
            transformed = look_up_transformed(weight, bags)
            if transformed is not None:
                return transformed
        return self._public_op(weight, bags)

    def _public_op(self, weight: Tensor, bags: Bags) -> Tensor:
        """Pools with the public op, which scripted, exported and compiled models record."""
        return ops.embedding_bag(weight, *bags, self.sparse)

    def _store(self) -> Store:
        return Store(self)

    def _peers(self) -> Peers:
        """Returns the ranks over which the table is sharded, or else this process alone."""
        return _ALONE if self._shard is None else self._shard.peers

    def _together(self, doing: str, work: Callable[[], Any]) -> Any:
        """Returns `work()`. On a sharded table, an error on any rank is raised on every rank."""
        return work() if self._shard is None else self._shard.together(self, doing, work)

    def _own_rows(self) -> range:
        """Returns the rows of the whole table that this rank's `weight` holds."""
        return range(self._peers().rank, self.num_embeddings, self._peers().size)

    def _parameter(self) -> Tensor:
        """Returns the Parameter that an optimizer trains. In a stack, `weight` is a slice of it."""
        return self.weight

    def _first_id(self) -> int:
        """Returns the table's first row in its stack's matrix before any sharding, or else 0."""
        return 0

    def _rows_in(self, values: Tensor) -> Tensor:
        """Returns this table's slice of `values`, which has the rows of `_parameter()`."""
        return values

    def _whole_rows(self) -> int:
        """Returns the number of rows of `_parameter()`, summed over all ranks."""
        return self.num_embeddings if self._shard else len(self._parameter())

    def _trust_weight(self) -> None:
        """Records that this package has just written all of `weight`.

        A sharded table's check for outside writes then starts afresh: see
        distributed/_tampering.py.
        """
        if self._shard is not None:
            self._shard.trust(self)

    def _require_declared_shape(self) -> None:
        """Raises if the user has replaced `weight` with a tensor of another shape.

        Code that relies on `num_embeddings` calls this first, or it would silently drop rows.
        """
        declared = [len(self._own_rows()), self.embedding_dim]
        if list(self.weight.shape) != declared:
            raise ValueError(
                f"a table's weight has shape {list(self.weight.shape)}, but its num_embeddings and "
                f"embedding_dim make that {declared}; set them when you replace the weight"
            )

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep: bool) -> None:
        if self._shard is not None and not rows_are_saved_apart.get():
            destination[f"{prefix}_extra_state"] = self._shard.label_to_save(self)
        super()._save_to_state_dict(destination, prefix, keep)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        if self._shard is not None and (has_rows := f"{prefix}weight" in state):
            self._shard.require_label(self, state.pop(f"{prefix}_extra_state", None), prefix)
        self._load_rows(state, prefix, *rest)
        if self._shard is not None and has_rows:
            self._trust_weight()

    def _load_rows(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        super()._load_from_state_dict(state, prefix, *rest)

    def __prepare_scriptable__(self) -> Self:
        if self._shard is not None:
            self._shard.refuse_export()
        scripted_tables.add(self)
        return self

    def _describe_options(self) -> str:
        peers, fused = self._peers(), ", fused=True" if self.fused else ""
        return fused + (f", shard {peers.rank} of {peers.size}" if self._shard else "")


class UnpooledTable(Table):
    """A table whose lookup gives a row for each id."""

    def forward(self, input: MaybeRagged) -> MaybeRagged:  # type: ignore[override]
        """Looks up a row for each id, and returns ``[*input.shape, embedding_dim]``.

        ``input`` has any shape. A ragged or jagged input gives a result of the same kind.
        """
        if not torch.jit.is_scripting():
            if self._shard is not None or (self._admits_keys() and torch.compiler.is_compiling()):
                return outside_graph(self._shard, map_ids, input, self._rows_of)
            return map_ids(input, self._rows_of)
        return self._rows_of(input)

    def _rows_of(self, ids: Tensor) -> Tensor:
        """Looks up each id as a bag of one, which every kind of table can pool."""
        rows = self._pool(Bags(ids.reshape(-1, 1), None, None, "sum", False, self._skipped_id()))
        return rows.view(list(ids.shape) + [self.embedding_dim])  # noqa: RUF005


class TorchTable(Table):
    """Presents a torch.nn.Embedding or EmbeddingBag as a Table that shares its weight."""

    def __init__(self, module: torch.nn.Embedding | torch.nn.EmbeddingBag) -> None:
        super().__init__(len(module.weight), module.weight.shape[1], sparse=module.sparse)
        self.weight = module.weight


def tables(model: torch.nn.Module) -> dict[str, Table]:
    """Returns the model's tables that have a `weight`, under every path that leads to each."""
    found: dict[str, Table] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, Table):
            if hasattr(module, "weight"):
                found[path] = module
        elif isinstance(module, (torch.nn.Embedding, torch.nn.EmbeddingBag)):
            found[path] = TorchTable(module)
    return found


def tables_by_weight(sharded_only: bool = False) -> dict[Tensor, Table]:
    """Returns every live table by its Parameter. Of tables that share one, only one is listed."""
    found = [table for table in list(_alive) if table._shard or not sharded_only]
    return {table._parameter(): table for table in found if hasattr(table, "weight")}
