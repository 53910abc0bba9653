"""Which row each key of a hash table has, and which rows are free."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._base.library import ops
from .._base.memory import Device, empty_table

MAX_KEYS = 2**31 - 1
_LAST_TIME = 2**31 - 1  # a slot has 31 bits for it; csrc/index/key_index.h describes one
_LOW_HALF = 2**32 - 1
_FEWEST_SLOTS = 16
_SLOTS_AT_ONCE = 1 << 17


class Entries(NamedTuple):
    keys: Tensor
    rows: Tensor
    last_seen: Tensor  # by the count of training lookups

    def select(self, which: Tensor) -> "Entries":
        return Entries(*(each[which] for each in self))


def _slots_for(count: int, keys: Tensor, places: Tensor) -> Tensor:
    """At most half of them are in use once they hold `count` keys."""
    size = max(_FEWEST_SLOTS, 1 << (2 * count - 1).bit_length())
    slots = empty_table((size, 2), torch.int64, keys.device).zero_()
    ops._insert_keys_(slots, keys, places)
    return slots


class KeyIndex(torch.nn.Module):
    """Its tensors are no buffers: their sizes change, and its table saves them in another form."""

    padding_key: int | None

    def __init__(self, padding_key: int | None, device: Device) -> None:
        super().__init__()
        self.padding_key = padding_key
        self.slots = torch.zeros(_FEWEST_SLOTS, 2, dtype=torch.int64, device=device)
        self.free = self.slots.new_empty(0)  # ascending, and all below `end`
        self.end = 0  # no row from here on is in use
        self.now = 0

    def forward(self, keys: Tensor) -> Tensor:
        return ops.find_rows(self.slots, keys, self.padding_key)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Only a move has an effect: `to_empty` would leave garbage in the slots."""
        device = fn(self.free.new_empty(0)).device
        if self.slots.is_meta or device.type == "meta":
            self.slots, self.free, self.end = KeyIndex(None, device).slots, fn(self.free[:0]), 0
        self.slots, self.free = self.slots.to(device), self.free.to(device)
        return self

    def count(self) -> int:
        return self.end - len(self.free)

    def _taken_slots(self) -> tuple[Tensor, ...]:
        return self.slots[self.slots[:, 1] != 0].unbind(1) if self.end else self.slots[:0].unbind(1)

    def entries(self) -> Entries:
        """In the order of the rows."""
        keys, last_seen = self.by_row().unbind(1)
        rows = (last_seen >= 0).nonzero()[:, 0] if self.end else keys
        return Entries(keys[rows], rows, last_seen[rows])

    def by_row(self) -> Tensor:
        """Each row's key and when that was last seen, which is -1 for a free row."""
        found = self.slots.new_tensor([0, -1]).repeat(self.end, 1)
        for slots in self.slots.split(_SLOTS_AT_ONCE) if self.end else ():
            keys, places = slots[slots[:, 1] != 0].unbind(1)
            found[(places & _LOW_HALF) - 1] = torch.stack([keys, places >> 32], 1)
        return found

    def take_over(self, other: "KeyIndex") -> None:
        """It allocates nothing. A scripted copy shares `slots`, so that tensor stays."""
        self.slots.data, self.free, self.end = other.slots, other.free, other.end

    def replace(self, entries: Entries) -> None:
        """Everything is allocated first."""
        keys, rows, last_seen = entries
        slots = _slots_for(len(keys), keys, last_seen << 32 | rows + 1)
        end = int(rows.max()) + 1 if len(rows) else 0
        unused = torch.ones(end, dtype=torch.bool, device=rows.device).index_fill_(0, rows, False)
        self.free, self.end, self.slots.data = unused.nonzero()[:, 0], end, slots

    def see(
        self, keys: Tensor, training: bool, seen_before: Tensor | None = None
    ) -> tuple[Tensor, int]:
        """The rows, and how many entries have none. It fills `seen_before`, for `unsee`."""
        if training and self.now == _LAST_TIME:  # ages past half of that become one
            entries, half = self.entries(), _LAST_TIME // 2
            self.replace(entries._replace(last_seen=(entries.last_seen - half).clamp(min=0)))
            self.now -= half
        time = training * (self.now + 1)
        rows, absent = ops._see_keys_(self.slots, keys, self.padding_key, time, seen_before)
        self.now += training
        return rows, int(absent)

    def unsee(self, rows: Tensor, seen_before: Tensor) -> None:
        """Takes back a training lookup's `see`. Probing twice would slow every lookup instead."""
        found, (keys, last_seen) = rows >= 0, self.by_row().unbind(1)
        last_seen.scatter_reduce_(0, rows[found].long(), seen_before[found].long(), "amin")
        self.replace(
            Entries(keys, torch.arange(self.end, device=keys.device), last_seen).select(
                last_seen >= 0
            )
        )
        self.now -= 1

    def next_rows(self, count: int) -> tuple[Tensor, range]:
        """The lowest free ones, which `add` hands out: those in use before, and the rest."""
        reused = self.free[:count]
        return reused, range(self.end, self.end + count - len(reused))

    def add(self, keys: Tensor, rows: Tensor) -> None:
        if 2 * (self.count() + len(keys)) > len(self.slots):
            self.slots.data = _slots_for(self.count() + len(keys), *self._taken_slots())
        ops._insert_keys_(self.slots, keys, rows + (self.now << 32 | 1))
        self.end += max(0, len(keys) - len(self.free))
        self.free = self.free[len(keys) :]
