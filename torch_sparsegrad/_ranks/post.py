"""One process group's collectives: the device that they use, and the message that opens each.

A collective's sizes must be agreed before it starts, even between ranks that are out of step. So
each opening message says how long the sender's next one will be. The sender expects as much as
followed such a meeting last time. What fits rides along with the header, and the rest follows.
"""

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .._base.memory import empty_table
from .parcels import Bytes, Parcel, interleave, pack, unpack

NOTES = 3
_LOADS = 2  # ids, and rows, which are apart so that large rows are never copied
_HEADER_BYTES = 8 * (3 + NOTES + 3 * _LOADS)
_MOST_RIDING_BYTES = 1 << 20  # past this, copying and padding cost more than another collective
_CPU = torch.device("cpu")
_posts: "weakref.WeakKeyDictionary[Any, Post]" = weakref.WeakKeyDictionary()


def reaches_all(error: Exception) -> Exception:
    """Marks an error of which the other ranks need not be told."""
    vars(error)["_reaches_all_ranks"] = True
    return error


def has_reached_all(error: Exception) -> bool:
    return "_reaches_all_ranks" in vars(error)


class Opening(NamedTuple):
    """What the ranks have told this one."""

    agree: bool  # whether all are at the same point, and none has failed
    notes: list[list[int]]
    arrived: dict[int, Bytes]


class Post:
    def __init__(self, group: Any) -> None:
        self._group, self._rank, self._size = weakref.ref(group), group.rank(), group.size()
        backends = dist.get_backend_config(group).split(",")
        self._served = {backend.partition(":")[0] for backend in backends}
        self._accelerator: torch.device | None = group.bound_device_id
        self._room, self._their_room = [0] * self._size, [0] * self._size  # beyond the header
        self._recent = 0, 0  # the last two meetings' tags
        self._expected: dict[tuple[int, int], list[int]] = {}  # the room that those call for

    @staticmethod
    def of(group: Any) -> "Post":
        return _posts.get(group) or _posts.setdefault(group, Post(group))

    def carrier(self, device: torch.device) -> torch.device:
        """Where a tensor of this device travels from: there, if the group has a backend for it."""
        if device.type in self._served:
            self._accelerator = self._accelerator or (None if device == _CPU else device)
            return device
        if "cpu" in self._served:
            return _CPU
        if self._accelerator is None and not torch.cuda.is_initialized():
            raise reaches_all(
                RuntimeError(
                    f"the process group serves only {sorted(self._served)}, but the model is on "
                    f"{device}; give init_process_group the backend 'cpu:gloo,cuda:nccl', or a "
                    "device_id"
                )
            )
        return self._accelerator or torch.device("cuda", torch.cuda.current_device())

    def swap(self, sent: Bytes, sizes: list[int]) -> Bytes:
        """One collective, of sizes that the ranks have agreed on."""
        data = sent.data.to(self.carrier(sent.data.device))
        received = empty_table((sum(sizes),), torch.uint8, data.device)
        try:
            dist.all_to_all_single(received, data, sizes, sent.sizes, self._group())
        except RuntimeError as error:
            raise reaches_all(error) from None
        return Bytes(received, sizes)

    def open(
        self,
        tag: int,
        has_failed: bool,
        notes: Sequence[int],
        loads: Sequence[Sequence[Parcel]],
        device: torch.device,
    ) -> Opening:
        """The rows of `loads` are on `device`."""
        packed = [pack(parcels, self._size, device) for parcels in loads]
        sent = [each for _, each in packed]
        self.carrier(device)
        home = self.carrier(_CPU)  # as every rank's must go through one backend
        may_ride = self.carrier(device) == home
        rides = [may_ride and fits for fits in self._fit(sent)]
        room, self._room = self._room, self._plan_next(tag, sent if may_ride else [])
        headers = [[tag, has_failed, next_room, *notes] for next_room in self._room]
        for (label, each), own_rides in zip(packed, rides, strict=True):
            for header, size in zip(headers, each.sizes, strict=True):
                header += own_rides, label, size
        riders = [each for each, own_rides in zip(sent, rides, strict=True) if own_rides]
        messages = self._send(torch.tensor(headers, device=home), riders, room)
        heads = torch.cat([message[:_HEADER_BYTES] for message in messages])
        headers = heads.view(torch.int64).view(self._size, -1).tolist()
        tags, failures, their_room, *columns = map(list, zip(*headers, strict=True))
        self._their_room = their_room
        opening = Opening(
            set(tags) == {tag} and not any(failures), [each[3 : 3 + NOTES] for each in headers], {}
        )
        starts = [_HEADER_BYTES] * self._size
        for i, own in enumerate(sent if opening.agree else ()):
            rode, labels, sizes = columns[NOTES + 3 * i :][:3]
            ends = [start + r * size for start, r, size in zip(starts, rode, sizes, strict=True)]
            if any(labels):
                pieces = [m[a:b] for m, a, b in zip(messages, starts, ends, strict=True)]
                came = Bytes(torch.cat(pieces), sizes) if all(rode) else self.swap(own, sizes)
                opening.arrived.update(unpack(labels, came))
            starts = ends
        return opening

    def _for_others(self, sizes: Sequence[int]) -> list[int]:
        return [0 if rank == self._rank else size for rank, size in enumerate(sizes)]

    def _fit(self, loads: Sequence[Bytes]) -> list[bool]:
        """Whether each has room in every message, after those before it that have."""
        fits, room = [], self._room
        for load in loads:
            left = [a - b for a, b in zip(room, self._for_others(load.sizes), strict=True)]
            fits.append(min(left) >= 0 and load.sizes[self._rank] <= 2 * _MOST_RIDING_BYTES)
            room = left if fits[-1] else room
        return fits

    def _plan_next(self, tag: int, loads: Sequence[Bytes]) -> list[int]:
        """Learns from this meeting's loads, and returns the room to have at the next."""
        needed = [0] * self._size
        for load in loads:
            more = [a + b for a, b in zip(needed, self._for_others(load.sizes), strict=True)]
            needed = more if sum(more) <= _MOST_RIDING_BYTES else needed
        before = self._expected.pop(self._recent, needed)
        if any(needed):  # a little to spare, and a large size is forgotten slowly
            self._expected[self._recent] = [
                max(new + new // 16, old - old // 64)
                for new, old in zip(needed, before, strict=True)
            ]
        self._recent = self._recent[1], tag
        return self._expected.get(self._recent) or [0] * self._size

    def _send(self, headers: Tensor, riders: Sequence[Bytes], room: list[int]) -> Sequence[Tensor]:
        """Each message is a header, its part of the riders, and zeros up to the room promised."""
        used = [sum(each.sizes[rank] for each in riders) for rank in range(self._size)]
        sizes, theirs = ([_HEADER_BYTES + r for r in each] for each in (room, self._their_room))
        sizes[self._rank] = theirs[self._rank] = _HEADER_BYTES + used[self._rank]
        spare = [size - _HEADER_BYTES - own for size, own in zip(sizes, used, strict=True)]
        parts = [Bytes.of(headers, [1] * self._size), *(r for r in riders if any(r.sizes))]
        if any(spare):
            parts.append(Bytes(headers.new_zeros(sum(spare), dtype=torch.uint8), spare))
        return self.swap(interleave(parts), theirs).split()
