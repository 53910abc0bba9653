"""A table that gives each key a row of its own, and takes rows back."""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import Self

from .._base.bags import HAS_HOLES, Bags
from .._base.commit import commit
from .._base.library import ops
from .._base.memory import Device
from .._base.reserved import Reservation, in_use, padded, reservation_of, zeros_on_demand
from .._base.torch_internals import (
    current_backward,
    is_exporting,
    is_recomputing_reentrantly,
    outside_compiler,
)
from .._ragged.tensor import MaybeRagged
from .._table import Table, is_eager, require_count, require_float, require_matrix
from . import _hash_state
from ._eviction import (
    Optimizers,
    as_list,
    most_recent,
    non_zero_rows,
    require_no_gradient,
    reset_state,
)
from ._key_index import MAX_KEYS, Entries, KeyIndex

_LINE_WORDS = 8  # the counters of one key share these


class HashEmbeddingBag(Table):
    """An `EmbeddingBag` for any int64 keys, each of which gets one of ``max_rows`` rows.

    A lookup in training mode, with gradients on, gives a row to each key that has now occurred
    ``min_count`` times. The row is normal with deviation ``init_std``, and depends on ``seed`` and
    the key alone. Any other lookup only reads. A key without a row reads as zeros, counts in a
    mean, and has no gradient. Entries equal to ``padding_key`` count for nothing.

    The counts take ``counter_bytes``, by default ``8 * max_rows``, and may let a key in early, but
    never late. A training lookup whose new keys do not all fit raises, and changes nothing. With
    ``when_full="skip"`` those that do not fit stay without a row, and add to ``num_refused``.

    >>> table = tsg.nn.HashEmbeddingBag(1000, 4, init_std=0.1, min_count=2)
    >>> table(torch.tensor([[-7, 2**60, -7]])).shape, table.items()[0].tolist()
    (torch.Size([1, 4]), [-7])
    """

    __jit_unused_properties__ = ["max_rows", "num_keys", "padding_key"]  # noqa: RUF012
    __jit_ignored_attributes__ = ["_counters"]  # noqa: RUF012
    _is_keyed = True
    when_full = "raise"  # also for a pickle that lacks it
    _drops_zero_rows = False  # as a compacted one does
    if TYPE_CHECKING:
        _row_index: KeyIndex

    def __init__(
        self,
        max_rows: int,
        embedding_dim: int,
        *,
        init_std: float,
        mode: str = "mean",
        padding_key: int | None = None,
        min_count: int = 1,
        counter_bytes: int | None = None,
        seed: int | None = None,
        include_last_offset: bool = False,
        fused: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
        when_full: str = "raise",
    ) -> None:
        max_rows = require_count("max_rows", max_rows, 0, MAX_KEYS)
        options = {"mode": mode, "include_last_offset": include_last_offset, "fused": fused}
        super().__init__(max_rows, embedding_dim, **options)  # type: ignore[arg-type]
        require_float("dtype", dtype)
        if not 0 <= init_std < math.inf:
            raise ValueError(f"init_std is {init_std}, but must be finite, and at least 0")
        self.init_std, self.min_count = (
            float(init_std),
            require_count("min_count", min_count, 1, MAX_KEYS),
        )
        if padding_key is not None:
            padding_key = require_count("padding_key", padding_key, -(2**63))
        if counter_bytes is None:
            counter_bytes = max(8 * max_rows, 64)
        lines = require_count("counter_bytes", counter_bytes, 64 if min_count > 1 else 0) // 64
        if seed is None:
            seed = int(torch.randint(2**63 - 1, (), device="cpu"))
        self.seed = (require_count("seed", seed, -(2**63), 2**64 - 1) + 2**63) % 2**64 - 2**63
        self.num_refused, self.when_full = 0, when_full
        self.weight = torch.nn.Parameter(zeros_on_demand((max_rows, embedding_dim), dtype, device))
        Reservation(self.weight)
        self._row_index = KeyIndex(padding_key, self.weight.device)
        shape = (lines if min_count > 1 else 0, _LINE_WORDS)
        self._counters = zeros_on_demand(shape, torch.int64, self.weight.device)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "when_full" and value not in ("raise", "skip"):
            raise ValueError(f"when_full is {value!r}, but must be 'raise' or 'skip'")
        super().__setattr__(name, value)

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
        """A table with a copy of these rows. ``options`` are the constructor's, all optional."""
        require_matrix("weights", weights)
        options = {"init_std": 0.0, "device": weights.device, "dtype": weights.dtype, **options}
        table = cls(len(weights) if max_rows is None else max_rows, weights.shape[1], **options)
        keys = torch.as_tensor(keys, device=table.weight.device)
        rows = torch.arange(len(weights), device=keys.device)
        _hash_state.put(table, _hash_state.checked(table, Entries(keys, rows, rows * 0)), weights)
        return table.requires_grad_(not freeze)

    @property
    def max_rows(self) -> int:
        """The most keys that it can hold."""
        return self.num_embeddings

    @property
    def num_keys(self) -> int:
        """The keys that have a row."""
        return self._row_index.count()

    @property
    def padding_key(self) -> int | None:
        """The key that counts for nothing."""
        return self._row_index.padding_key

    def items(self) -> tuple[Tensor, Tensor]:
        """The keys, ascending, and a copy of their rows."""
        keys, rows, _ = self._row_index.entries()
        keys, order = keys.sort()
        return keys, self.weight.detach()[rows[order]]

    @torch.no_grad()
    def evict(
        self,
        optimizers: Optimizers,
        *,
        idle_lookups: int | None = None,
        zero: bool = False,
        keep: int | None = None,
    ) -> Tensor:
        """Removes keys, and returns them in ascending order. A key that comes back is new.

        They are those that none of the last ``idle_lookups`` training lookups saw, and with
        ``zero`` those whose row is all zero. Then it removes all but the ``keep`` most recently
        seen, where smaller keys go before larger ones. It resets their state in ``optimizers``,
        which is one, a list or None, and clears all counts.
        """
        listed, index = self._check_eviction(optimizers, idle_lookups, keep), self._row_index
        entries = index.entries()
        kept = torch.ones_like(entries.keys, dtype=torch.bool)
        if idle_lookups is not None:
            kept &= entries.last_seen > index.now - int(idle_lookups)
        if zero:
            kept &= non_zero_rows(self.weight[: index.end])[entries.rows]
        if keep is not None:
            kept = self._most_recent(entries, kept, int(keep))
        removed, remaining = entries.select(~kept), _hash_state.index_of(self, entries.select(kept))
        commit(self._remove, removed.rows, remaining, listed)
        return removed.keys.sort().values

    def _remove(self, rows: Tensor, remaining: KeyIndex, optimizers: list[Optimizer]) -> None:
        _hash_state.take_index(self, remaining)
        self.weight.data.index_fill_(0, rows, 0)
        self._clear_counts()
        for optimizer in optimizers:
            reset_state(optimizer, self.weight, rows)

    def _clear_counts(self) -> None:
        """On a CPU, writing zeros would give memory to the counters that no key has reached."""
        if self._counters.is_cpu:
            self._counters = zeros_on_demand(self._counters.shape, torch.int64, "cpu")
        else:
            self._counters.zero_()

    def _check_eviction(
        self, optimizers: Optimizers, idle_lookups: int | None, keep: int | None
    ) -> list[Optimizer]:
        listed = as_list(optimizers)
        for name, count in (("idle_lookups", idle_lookups), ("keep", keep)):
            require_count(name, 0 if count is None else count)
        require_no_gradient(self.weight)
        return listed

    def _most_recent(self, entries: Entries, among: Tensor, count: int) -> Tensor:
        return most_recent(entries, among, count)

    def reset_parameters(self) -> None:
        """Forgets every key."""
        self.evict(None, keep=0)

    def forward(
        self,
        input: MaybeRagged,
        offsets: Tensor | None = None,
        per_sample_weights: MaybeRagged | None = None,
    ) -> Tensor:
        """As `EmbeddingBag`'s, with keys for ids."""
        if not torch.jit.is_scripting():  # noqa: SIM102  (or TorchScript compiles both)
            if torch.compiler.is_compiling() and self._changes_on_lookup():
                return outside_compiler(Table.forward)(self, input, offsets, per_sample_weights)
        return self._pool(self._bags(input, offsets, per_sample_weights))

    def _changes_on_lookup(self) -> bool:
        if not (self.training and torch.is_grad_enabled() and self.weight.requires_grad):
            return False
        if torch.compiler.is_compiling():
            return not is_exporting()
        if current_backward() < 0:
            return is_eager() and not self.weight.is_meta
        if is_recomputing_reentrantly():
            raise RuntimeError(
                "a hash table cannot train inside a reentrant activation checkpoint, whose forward "
                "pass has no gradients and so gives no key a row; pass use_reentrant=False"
            )
        return False

    def _skipped_id(self) -> int | None:
        return -0x80000000  # HAS_HOLES, which TorchScript cannot read

    def _resolve(self, bags: Bags) -> Bags:
        if not torch.jit.is_scripting():  # noqa: SIM102
            if is_eager() and not self.weight.is_meta:
                return self._resolve_eagerly(bags)
        return Bags(self._row_index(bags.ids), *bags[1:])

    def _resolve_eagerly(self, bags: Bags) -> Bags:
        """Where every entry has a row, the kernels are told so, and take their quickest loops."""
        if training := self._changes_on_lookup():
            self._check(bags)
        if training and self._may_overflow(bags.ids.numel()):
            rows, absent = commit(self._see_if_room, bags.ids)
        else:
            rows, absent = self._row_index.see(bags.ids, training)
        if training and absent and commit(self._admit, bags.ids, rows, absent):
            rows, absent = self._row_index.see(bags.ids, False)
        has_holes = absent or self.padding_key is not None
        return bags._replace(ids=rows, padding_idx=HAS_HOLES if has_holes else None)

    def _may_overflow(self, entries: int) -> bool:
        return self.when_full == "raise" and entries > self.max_rows - self.num_keys

    def _see_if_room(self, entries: Tensor) -> tuple[Tensor, int]:
        seen_before = entries.new_empty(entries.shape, dtype=torch.int32)
        rows, absent = self._row_index.see(entries, True, seen_before)
        if error := self._overflow(entries, rows, absent):
            self._row_index.unsee(rows, seen_before)
            raise error
        return rows, absent

    def _require_room(self, inputs: Sequence[Tensor]) -> None:
        """For all the keys that one call of a collection gives this table. It changes nothing."""
        if self._may_overflow(sum(keys.numel() for keys in inputs)):
            entries = torch.cat([keys.flatten() for keys in inputs])
            if error := self._overflow(entries, *self._row_index.see(entries, False)):
                raise error

    def _overflow(self, entries: Tensor, rows: Tensor, absent: int) -> RuntimeError | None:
        """The error, if the entries without a row have more keys to admit than fit."""
        if absent <= (room := self.max_rows - self.num_keys):
            return None
        keys, counts = ops._new_keys(entries, rows, True)
        keys, _ = self._frequent(keys, counts, dry_run=True)
        return self._full_error(len(keys), room) if len(keys) > room else None

    def _full_error(self, needed: int, room: int) -> RuntimeError:
        return RuntimeError(
            f"a HashEmbeddingBag is full: {needed} new key(s) need a row, but max_rows is "
            f"{self.max_rows}, of which {room} are free. Call evict, or raise max_rows or "
            "min_count, or pass when_full='skip' to leave such keys untrained"
        )

    def _admit(self, entries: Tensor, rows: Tensor, absent: int) -> bool:
        """Returns whether any key came in."""
        room, counts_first = self.max_rows - self.num_keys, self.min_count > 1
        if room == 0 and not counts_first:
            self.num_refused += absent
            return False
        keys, counts = self._frequent(*ops._new_keys(entries, rows, counts_first or absent > room))
        if len(keys) > room:
            order = keys.argsort()
            self.num_refused += int(counts[order[room:]].sum())
            keys = keys[order[:room]]
        if len(keys):
            self._give_rows(keys)
        return len(keys) > 0

    def _counter_layout(self) -> tuple[int, int]:
        """The lines of counters, and the shards that they are spread over."""
        return len(self._counters), 1

    def _frequent(
        self, keys: Tensor, counts: Tensor, dry_run: bool = False
    ) -> tuple[Tensor, Tensor]:
        """Counts distinct new keys, and returns those that have now occurred enough."""
        if self.min_count == 1:
            return keys, counts
        if len(self._counters) == 0:
            raise ValueError(f"min_count is {self.min_count}, but was 1 when the table was made")
        layout = self._counter_layout()
        enough = ops._count_keys_(self._counters, keys, counts, self.min_count, *layout, dry_run)
        return keys[enough], counts[enough]

    def _give_rows(self, keys: Tensor) -> None:
        reused, fresh = self._row_index.next_rows(len(keys))
        rows = torch.cat([reused, torch.arange(fresh.start, fresh.stop, device=keys.device)])
        ops._draw_rows_(self.weight.data, rows, keys, self.seed, self.init_std)
        self._reservation().hand_out(reused, fresh)
        self._row_index.add(keys, rows)

    def _reservation(self) -> Reservation:
        """A weight that was put in from outside has none yet."""
        return reservation_of(self.weight) or Reservation(self.weight, self._row_index.end)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Another type or device gets the rows in use alone."""
        weight, reservation = self.weight, self._reservation()
        with torch.no_grad():
            like, counters = fn(weight.new_empty(0, 1)), self._counters
            is_real = not (weight.is_meta or like.is_meta)
            if is_real and (like.dtype, like.device) != (weight.dtype, weight.device):
                weight.data = padded(fn(in_use(weight)), len(weight))
        if counters.is_meta:
            counters = zeros_on_demand(counters.shape, counters.dtype, like.device)
        self._counters = counters.to(like.device)
        super()._apply(fn, recurse)
        reservation.attach(self.weight)
        return self

    _save_to_state_dict = _hash_state.save
    _load_from_state_dict = _hash_state.load  # type: ignore[assignment]

    def extra_repr(self) -> str:
        fused = ", fused=True" if self.fused else ""
        rows = f"{self.num_keys} of {self.max_rows} rows, {self.embedding_dim}"
        return f"{rows}, mode={self.mode!r}, min_count={self.min_count}{fused}"


def serving_copy(
    like: HashEmbeddingBag, keys: Tensor, rows: Tensor, compact: bool
) -> HashEmbeddingBag:
    """A frozen table with these items. A compact one has no row of zeros, and no room to spare."""
    if compact:
        kept = non_zero_rows(rows)
        keys, rows = keys[kept.to(keys.device)], rows[kept]
    names = ("init_std", "mode", "padding_key", "seed", "include_last_offset", "fused", "when_full")
    options = {name: getattr(like, name) for name in names}
    max_rows = None if compact else max(like.max_rows, len(keys))
    table = HashEmbeddingBag.from_items(keys, rows, max_rows=max_rows, **options)
    table._drops_zero_rows = compact
    return table
