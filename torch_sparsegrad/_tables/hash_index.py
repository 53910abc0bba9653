"""Which row each key of a hash table has. csrc/index/hash_index.h describes the words."""

import struct
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from typing_extensions import Self

from .._base.library import ops
from .._base.memory import Device
from .._base.reserved import reservation_of, zeros_on_demand
from .._base.torch_internals import buffers_of_each, current_backward, is_recomputing_reentrantly

MAX_KEYS = 2**31 - 1
LINE_WORDS = 8  # the words of one cache line, which holds all the counters of a key
_SEAL = 0x7473672D68617301
_FEWEST_SLOTS = 16
_SETTINGS, _FACTS = slice(0, 10), slice(10, 16)
# Training lookups hold this lock, so that an eviction or a load never works from outdated keys.
changing_keys = threading.RLock()


class Settings(NamedTuple):
    rows: int  # of this shard
    padding_key: int | None
    min_count: int
    seed: int
    init_std: float
    when_full: str
    lines: int  # of counters, over all shards
    shards: int = 1


class Facts(NamedTuple):
    num_slots: int = _FEWEST_SLOTS
    end: int = 0  # no row from here on has a key
    num_free: int = 0
    now: int = 0  # the count of training lookups
    refused: int = 0
    renumberings: int = 0


class Entries(NamedTuple):
    keys: Tensor
    rows: Tensor
    last_seen: Tensor  # by the count of training lookups

    def select(self, which: Tensor | slice) -> "Entries":
        return Entries(*(each[which] for each in self))


class HashIndex(torch.nn.Module):
    """Maps a hash table's keys to its rows.

    The buffers have fixed sizes, so that torch's tools can copy them. They are not persistent: the
    table's state dict has `entries` instead.
    """

    __jit_ignored_attributes__ = ["settings", "counters"]  # noqa: RUF012
    words: Tensor
    counters: Tensor

    def __init__(self, settings: Settings, device: Device) -> None:
        super().__init__()
        self.settings, self.renumberings = settings, 0
        self._allocate(device)

    def _allocate(self, device: Device) -> None:
        rows, lines, shards = self.settings.rows, self.settings.lines, self.settings.shards
        slots = max(_FEWEST_SLOTS, 1 << max(0, 2 * rows - 1).bit_length())
        shapes = {"words": [_FACTS.stop + 2 * slots + rows]}
        for name, shape in (shapes | {"counters": [-(-lines // shards), LINE_WORDS]}).items():
            self.register_buffer(name, zeros_on_demand(shape, torch.int64, device), False)
        self.words[_FACTS] = self.words.new_tensor(Facts(renumberings=self.renumberings))
        self.configure()

    def configure(self, **changed: Any) -> None:
        """Copies the settings to where the kernels read them."""
        own = self.settings = self.settings._replace(**changed)
        (deviation,) = struct.unpack("q", struct.pack("d", own.init_std))
        padding = own.padding_key is not None, own.padding_key or 0
        words = [_SEAL, own.rows, *padding, own.min_count, own.seed, deviation]
        words += own.when_full == "skip", own.lines, own.shards
        self.words[_SETTINGS] = self.words.new_tensor(words)

    def facts(self) -> Facts:
        return Facts() if self.words.is_meta else Facts(*self.words[_FACTS].tolist())

    def set_facts(self, **changed: int) -> None:
        self.words[_FACTS] = self.words.new_tensor(self.facts()._replace(**changed))
        self.renumberings = changed.get("renumberings", self.renumberings)

    def forward(self, keys: Tensor) -> Tensor:
        return ops.find_keys([self.words], [0], keys.reshape(-1, 1), None).view(keys.shape)

    def by_row(self) -> tuple[Tensor, Tensor]:
        """Each row's key, and when that was last seen, which is -1 for a free row."""
        if self.words.is_meta:
            return self.words.new_empty(0), self.words.new_empty(0)
        return ops._list_keys(self.words)

    def entries(self) -> Entries:
        """Returns each key with its row and the time it was last seen, sorted by row."""
        keys, last_seen = self.by_row()
        rows = (last_seen >= 0).nonzero()[:, 0] if len(keys) else keys.clone()
        return Entries(keys[rows], rows, last_seen[rows])

    def located(self) -> tuple[Tensor, Tensor]:
        """The keys, ascending, and their rows."""
        keys, rows, _ = self.entries()
        keys, order = keys.sort()
        return keys, rows[order]

    def note_rows(self, rows: int) -> None:
        """Records the new capacity, after a served change has swapped in a larger `words`."""
        self.settings = self.settings._replace(rows=rows)

    def replace(self, entries: Entries) -> None:
        """Replaces all the keys by `entries`, whose keys are distinct and whose rows ascend."""
        if not self.words.is_meta:
            ops._replace_keys_(self.words, *(each.to(self.words.device) for each in entries))

    def owners(self, keys: Tensor) -> Tensor:
        return ops._key_owners(keys, self.settings.lines, self.settings.shards)

    def clear_counts(self) -> None:
        """Resets the counters. A CPU replaces them, as zeroing would commit untouched pages."""
        if self.counters.is_cpu:
            self.counters = zeros_on_demand(self.counters.shape, torch.int64, "cpu")
        else:
            self.counters.zero_()

    def _contents(self) -> tuple[Entries, Facts, Tensor]:
        return self.entries(), self.facts(), self.counters

    def fill(self, device: Device, entries: Entries, facts: Facts, counters: Tensor) -> None:
        """Rebuilds the index in new memory on `device`, touching only what the keys need."""
        self._allocate(device)
        if not (counters.is_meta or self.words.is_meta):
            self.replace(entries)
            self.set_facts(now=facts.now, refused=facts.refused)
            if facts.now:  # or else nothing has been counted
                self.counters = counters.to(device)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Ignores all but a move to another device, as `to_empty` would corrupt the slots."""
        if (device := fn(self.words.new_empty(1)).device) != self.words.device:
            self.fill(device, *self._contents())
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {"settings": self.settings, "count": self.renumberings, "held": self._contents()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        torch.nn.Module.__init__(self)
        self.settings, self.renumberings = state["settings"], state["count"]
        self.fill(state["held"][-1].device, *state["held"])


class HashArguments(NamedTuple):
    """How the ops take hash tables: see csrc/ops/hash_arguments.h."""

    indexes: list[Tensor]
    places: list[int]
    admits: list[bool]
    states: list[Tensor]
    starts: list[float]


def hash_arguments(
    matrices: Sequence[Tensor], tables: Sequence[Any], matrix_of: Mapping[int, int]
) -> HashArguments:
    """Returns the op's arguments for one lookup of `tables`.

    `matrix_of` maps a table's position to its matrix's. For speed, no Python function is called for
    each table.
    """
    indexes, buffers = buffers_of_each(tables, "_row_index")
    numbers = range(len(tables))
    places = [
        field
        for i in numbers
        for field in (matrix_of[i], tables[i]._first_row, indexes[i].renumberings)
    ]
    trained = [torch.is_grad_enabled() and matrix.requires_grad for matrix in matrices]
    admits = [tables[i].training and trained[matrix_of[i]] for i in numbers]
    if True in admits and current_backward() >= 0:
        if is_recomputing_reentrantly():
            raise RuntimeError(
                "a hash table cannot train inside a reentrant activation checkpoint, whose forward "
                "pass has no gradients and so gives no key a row; pass use_reentrant=False"
            )
        admits = [False] * len(admits)
    arguments = HashArguments(buffers, places, admits, [], [])
    for position in {matrix_of[i] for i in numbers if admits[i]}:
        require_private(matrix := matrices[position])
        if reservation := reservation_of(matrix):
            for state, initial in reservation.state_of_new_keys(matrix):
                arguments.states.append(state)
                arguments.starts.extend((position, initial))
    return arguments


def require_private(weight: Tensor) -> None:
    if weight.is_cpu and weight.is_shared():
        raise RuntimeError(
            "a hash table cannot train in shared memory, where processes would give one row to "
            "different keys. Train it in one process, or use tsg.distributed.shard. To share it "
            "for reading, call eval() first"
        )
