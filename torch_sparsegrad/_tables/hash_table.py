"""The base of the hash tables, which give each key a row of its own and can evict keys."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import Self

from .._base.bags import Bags
from .._base.commit import commit
from .._base.reserved import reserve, sparing_unused_rows, zeros_on_demand
from .._base.torch_internals import is_exporting
from .._gradient.deferred import terms_of
from . import hash_state
from .hash_index import MAX_KEYS, Entries, HashIndex, Settings, changing_keys, require_private
from .hash_store import HashStore, non_zero_rows
from .table import Stored, Table, require_count, require_float, require_matrix

Optimizers = Optimizer | Sequence[Optimizer] | None
_SETTABLE = ("min_count", "seed", "init_std", "when_full")


def as_list(optimizers: Optimizers) -> list[Optimizer]:
    listed = list(optimizers) if isinstance(optimizers, Iterable) else [optimizers]
    for each in listed if optimizers is not None else ():
        if not isinstance(each, Optimizer):
            raise TypeError(f"optimizers has {each!r}, but must be an optimizer, a list or None")
    return [each for each in listed if isinstance(each, Optimizer)]


def _checked(name: str, value: Any) -> Any:
    if name == "when_full" and value not in ("raise", "skip"):
        raise ValueError(f"when_full is {value!r}, but must be 'raise' or 'skip'")
    if name == "init_std" and not 0 <= value < math.inf:
        raise ValueError(f"init_std is {value}, but must be finite, and at least 0")
    if name == "seed":
        return (require_count(name, value, -(2**63), 2**64 - 1) + 2**63) % 2**64 - 2**63
    return require_count(name, value, 1, MAX_KEYS) if name == "min_count" else value


def require_rows_to_train(rows: Tensor, weight: Tensor, training: bool) -> None:
    """Raises if a scripted table in training meets a new key, as scripted lookups only read."""
    if training and torch.is_grad_enabled() and weight.requires_grad and bool((rows == -1).any()):
        raise RuntimeError(
            "a scripted hash table cannot give new keys rows, so they would not train. Train the "
            "model before you script it, and call eval() to serve it"
        )


class HashTable(Table):
    """The base of the hash tables. The index holds their settings, which appear as attributes."""

    __jit_unused_properties__ = ["max_rows", "num_keys", "num_refused", "padding_key"]  # noqa: RUF012
    _drops_zero_rows = False  # true for the copies that `compact` makes
    if TYPE_CHECKING:
        _row_index: HashIndex

    def _start(self, arguments: dict[str, Any]) -> None:
        """Initialises the table from the `locals()` of a subclass's constructor."""
        rows = require_count("max_rows", arguments["max_rows"], 0, MAX_KEYS)
        options = {k: arguments[k] for k in ("mode", "include_last_offset") if k in arguments}
        Table.__init__(self, rows, arguments["embedding_dim"], fused=arguments["fused"], **options)
        require_float("dtype", arguments["dtype"])
        if arguments["seed"] is None:
            arguments["seed"] = int(torch.randint(2**63 - 1, (), device="cpu"))
        named = {name: _checked(name, arguments[name]) for name in _SETTABLE}
        if (padding := arguments["padding_key"]) is not None:
            padding = require_count("padding_key", padding, -(2**63))
        size, counts = arguments["counter_bytes"], named["min_count"] > 1
        size = max(8 * rows, 64) if size is None else size
        size, shape = require_count("counter_bytes", size, 64 * counts), (rows, self.embedding_dim)
        weight = zeros_on_demand(shape, arguments["dtype"], arguments["device"])
        settings = Settings(rows, padding, lines=size // 64 * counts, **named)
        self._row_index = HashIndex(settings, weight.device)
        self.weight = torch.nn.Parameter(weight)

    def __getattr__(self, name: str) -> Any:
        if name in _SETTABLE:
            return getattr(self._row_index.settings, name)
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _SETTABLE:
            return self._row_index.configure(**{name: _checked(name, value)})
        return super().__setattr__(name, value)

    @classmethod
    def from_items(
        cls,
        keys: Tensor,
        weights: Tensor,
        *,
        max_rows: int | None = None,
        freeze: bool = True,
        **options: Any,
    ) -> Self:
        """Returns a table in which each of ``keys`` has a copy of its row of ``weights``.

        ``keys`` has ``n`` distinct keys, and ``weights`` is ``[n, dim]``. ``max_rows`` defaults to
        ``n``. With ``freeze`` the table does not train. ``options`` are the constructor's, and here
        ``init_std`` defaults to 0.
        """
        require_matrix("weights", weights)
        options = {"init_std": 0.0, "device": weights.device, "dtype": weights.dtype, **options}
        table = cls(len(weights) if max_rows is None else max_rows, weights.shape[1], **options)
        keys = torch.as_tensor(keys, device=table.weight.device)
        rows = torch.arange(len(weights), device=keys.device)
        hash_state.put(table, Entries(keys, rows, rows * 0), weights)
        return table.requires_grad_(not freeze)

    @property
    def max_rows(self) -> int:
        """The largest number of keys that the table can hold."""
        return self.num_embeddings

    @property
    def num_keys(self) -> int:
        """The number of keys that have a row."""
        return self._store().facts()["keys"]

    @property
    def num_refused(self) -> int:
        """The number of input entries whose keys found no free row, under ``when_full="skip"``."""
        return self._row_index.facts().refused

    @num_refused.setter
    def num_refused(self, count: int) -> None:
        self._row_index.set_facts(refused=require_count("num_refused", count, 0, 2**61))

    @property
    def padding_key(self) -> int | None:
        """The key that marks padding and never gets a row, or None."""
        return self._row_index.settings.padding_key

    def items(self) -> tuple[Tensor, Tensor]:
        """Returns the keys ``[n]`` in ascending order, and a copy of their rows ``[n, dim]``.

        On a sharded table it is a collective.
        """
        keys, rows, _ = self._together("items()", self._row_index.entries)
        keys, order = self._peers().concatenate(keys).sort()
        if self._shard is None:
            return keys, self._store().weight[rows[order]]
        return keys, self._peers().concatenate(self._store().weight[rows])[order]

    @torch.no_grad()
    def evict(
        self,
        optimizers: Optimizers,
        *,
        idle_lookups: int | None = None,
        zero: bool = False,
        keep: int | None = None,
    ) -> Tensor:
        """Removes keys, and returns them in ascending order. A key that comes back counts as new.

        ``idle_lookups`` removes the keys that none of that many latest training lookups saw.
        ``zero`` removes the keys whose row is all zero. Of the rest, ``keep`` keeps only that many
        of the most recently seen, and prefers the smaller keys in a tie.

        The freed rows' state is reset in ``optimizers``, which is an optimizer, a list or None. All
        counts towards ``min_count`` are cleared. On a sharded table it is a collective.
        """

        def check() -> list[Optimizer]:
            for name, count in (("idle_lookups", idle_lookups), ("keep", keep)):
                require_count(name, 0 if count is None else count)
            self._require_no_gradient()
            return as_list(optimizers)

        with changing_keys:
            listed = self._together(f"evict({idle_lookups=}, {zero=}, {keep=})", check)
            entries, facts = self._row_index.entries(), self._row_index.facts()
            kept = torch.ones_like(entries.keys, dtype=torch.bool)
            if idle_lookups is not None:
                kept &= entries.last_seen > facts.now - int(idle_lookups)
            if zero:
                kept &= non_zero_rows(self._store().weight[: facts.end])[entries.rows]
            if keep is not None:
                kept = self._most_recent(entries, kept, int(keep))
            commit(self._keep_only, entries.select(kept), listed)
        return self._peers().concatenate(entries.keys[~kept]).sort().values

    def _require_no_gradient(self) -> None:
        gradient = self._parameter().grad
        if gradient is not None and any(len(term.grad) for term in terms_of(gradient)):
            raise RuntimeError(
                "the table has a gradient, which would reach the rows' next keys; call step() and "
                "zero_grad() before evict"
            )

    def _keep_only(self, entries: Entries, optimizers: list[Optimizer]) -> None:
        reserve(self._parameter()).just_loaded.clear()
        self._store().replace(entries, optimizers)
        self._row_index.clear_counts()

    def _most_recent(self, entries: Entries, among: Tensor, count: int) -> Tensor:
        """Narrows the mask `among` to the `count` most recently seen keys over all ranks.

        The ranks exchange how many keys they have for each time, which gives the cut-off time. They
        then exchange only keys that were last seen at that time, of which the smallest stay.
        """
        peers = self._peers()
        times, counts = entries.last_seen[among].unique(return_counts=True)
        times, counts = peers.concatenate(torch.stack([times, counts], 1)).unbind(1)
        times, order = times.sort(descending=True)
        if (counts := counts[order]).sum() <= count:
            return among
        edge = times[counts.cumsum(0) > count][0]
        room, tied = count - int(counts[times > edge].sum()), among & (entries.last_seen == edge)
        first_out = peers.concatenate(entries.keys[tied].sort().values[: room + 1]).sort().values
        return among & (entries.last_seen > edge) | tied & (entries.keys < first_out[room])

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Removes every key, and zeroes the rows."""
        if not (weight := self._store().weight).is_meta:
            self._require_no_gradient()
            commit(self._keep_only, self._row_index.entries().select(slice(0)), [])
            if weight[:1].any() or weight[-1:].any():  # someone has written rows that had no key
                weight.zero_()
        self._trust_weight()

    def _store(self) -> HashStore:
        return HashStore(self)

    def _stored(self) -> Stored:
        weight = self.weight
        no_bitmap = weight.new_empty([0], dtype=torch.int64)
        return weight, no_bitmap, no_bitmap, -1, weight, ""

    def _own_rows(self) -> range:
        return range(self._row_index.settings.rows)

    def _whole_rows(self) -> int:
        return len(self._parameter()) * self._peers().size

    def _admits_keys(self) -> bool:
        trains = self.training and torch.is_grad_enabled() and self._parameter().requires_grad
        return trains and not is_exporting()

    def _skipped_id(self) -> int | None:
        return -0x80000000  # HAS_HOLES, which TorchScript cannot read

    def _resolve(self, bags: Bags) -> Bags:
        rows = self._row_index(bags.ids)
        if torch.jit.is_scripting():
            require_rows_to_train(rows, self.weight, self.training)
        return Bags(rows, *bags[1:])

    def _mark_weight(self) -> None:
        super()._mark_weight()
        if hasattr(self, "weight"):
            reserve(self._parameter()).indexes[self._first_row] = self._row_index

    def _require_movable(self, fn: Callable[[Tensor], Tensor]) -> None:
        """Raises if `fn` would move a table that trains to shared memory.

        share_memory() itself is refused, because an error in a forked worker may never be seen.
        """
        if self.training and (weight := self._parameter()).requires_grad:
            require_private(fn(weight.detach().new_empty(1)))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._require_movable(fn)
        return super()._apply(sparing_unused_rows(fn), recurse)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep)
        hash_state.save(self, destination, prefix, keep)

    _load_rows = hash_state.load

    def extra_repr(self) -> str:
        rows = f"{self.num_keys} of {self.max_rows} rows, {self.embedding_dim}"
        return f"{rows}, mode={self.mode!r}, min_count={self.min_count}{self._describe_options()}"
