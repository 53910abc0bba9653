"""One process group's collectives: the device that they use, and the meeting that opens each.

csrc/exchange/channel.h packs and unpacks the messages, and says how their sizes are agreed.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .._base.library import device_services
from .._base.memory import empty_table

NOTES = 3  # the numbers that a rank can tell all others at a meeting
_AGREED, _MEET_AGAIN = 0, 2  # Channel::Verdict
_RIDES_TO_HOST, _RIDES, _FOLLOWS_ON_CPU, _FOLLOWS_ON_GPU = range(4)  # Payload::Way
_CPU = torch.device("cpu")
_channels: "weakref.WeakKeyDictionary[Any, Channel]" = weakref.WeakKeyDictionary()

Wait = Callable[[], None]  # returns when some rows have arrived


def reaches_all(error: Exception) -> Exception:
    """Marks an error that every rank raises by itself, so that it need not be sent to them."""
    vars(error)["_reaches_all_ranks"] = True
    return error


def has_reached_all(error: Exception) -> bool:
    return "_reaches_all_ranks" in vars(error)


class Payload(NamedTuple):
    """The first `counts[0]` rows of `values` are for rank 0, or from it, and so on.

    A rank's own count is 0, unless the rows are `for_host`. Those are for the receivers' hosts to
    read. Unless they are large, they arrive on the CPU, so that reading them is no wait for a GPU.
    """

    values: Tensor
    counts: list[int]
    for_host: bool = False


class Meeting(NamedTuple):
    """What the ranks have told this one."""

    agree: bool  # whether all are at the same point, and none has failed
    notes: Sequence[int]  # rank by rank
    arrived: dict[int, Payload]  # by label. A label is here if any rank has used it

    def note(self, position: int) -> Sequence[int]:
        """Returns every rank's note at `position`, in rank order."""
        return self.notes[position::NOTES]


def _as_bytes(payloads: Sequence[Payload], copies_rows: bool) -> Payload:
    """One buffer, in which the payloads' rows for each rank lie together."""
    parts, counts = [each.values for each in payloads], _all_counts(payloads)
    return Payload(*device_services[parts[0].device.type].join_rows(parts, counts, copies_rows))


def _all_counts(payloads: Sequence[Payload]) -> list[int]:
    return [count for each in payloads for count in each.counts]


def joined(payloads: Sequence[Payload]) -> Payload:
    """Merges payloads of the same type and width into one, rank by rank."""
    if len(payloads) == 1:
        return payloads[0]
    counts = [sum(each) for each in zip(*(payload.counts for payload in payloads), strict=True)]
    like, data = payloads[0].values, _as_bytes(payloads, copies_rows=True).values
    rows = data.view(like.dtype).view(sum(counts), *like.shape[1:])
    return Payload(rows, counts, payloads[0].for_host)


class Channel:
    def __init__(self, group: Any) -> None:
        self._group, self._rank, self._size = weakref.ref(group), group.rank(), group.size()
        backends = dist.get_backend_config(group).split(",")
        self._served = {backend.partition(":")[0] for backend in backends}
        self._accelerator: torch.device | None = group.bound_device_id
        # Every rank's messages go through one backend, whatever device its payloads are on.
        self._packs_on_cpu = "cpu" in self._served or "cuda" not in device_services
        self._services = device_services["cpu" if self._packs_on_cpu else "cuda"]
        self._handle = self._services.make_channel(self._rank, self._size)

    @staticmethod
    def of(group: Any) -> "Channel":
        return _channels.get(group) or _channels.setdefault(group, Channel(group))

    def carrier(self, device: torch.device) -> torch.device:
        """Returns the device to send from: `device` itself if the group has a backend for it."""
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
        return self._gpu()

    def _gpu(self) -> torch.device:
        return self._accelerator or torch.device("cuda", torch.cuda.current_device())

    def _start(self, sent: Payload, room: Payload) -> Wait:
        """Starts an all-to-all from `sent` into `room`. The ranks must agree on the sizes."""
        carrier, into = self.carrier(room.values.device), room.values
        landing = into if carrier == into.device else torch.empty_like(into, device=carrier)
        arguments = landing, sent.values.to(carrier), room.counts, sent.counts, self._group()
        try:
            work = dist.all_to_all_single(*arguments, async_op=True)
        except RuntimeError as error:
            raise reaches_all(error) from None

        def wait() -> None:
            try:
                work.wait()
            except RuntimeError as error:
                raise reaches_all(error) from None
            if landing is not into:
                into.copy_(landing)

        return wait

    def start_swap(self, sent: Sequence[Payload], rooms: Sequence[Payload], apart: bool) -> Wait:
        """Starts sending each payload into the other ranks' `rooms`.

        With `apart`, each payload takes a collective of its own, which saves packing them into one
        buffer. All ranks must pass the same `apart`.
        """
        if apart or len(sent) == 1 or len({each.values.device for each in sent}) > 1:
            waits = list(map(self._start, sent, rooms))
            return lambda: _wait_for_all(waits)
        landing = _as_bytes(rooms, copies_rows=False)
        wait = self._start(_as_bytes(sent, copies_rows=True), landing)

        def wait_and_separate() -> None:
            wait()
            separate = device_services[landing.values.device.type].separate_rows
            separate([room.values for room in rooms], _all_counts(rooms), landing.values)

        return wait_and_separate

    def meet(
        self, greeting: Sequence[int], last_note: Tensor | None, payloads: dict[int, Payload]
    ) -> Meeting:
        """Exchanges a status header and `payloads`, by label, with all ranks.

        `greeting` has the tag, whether this rank has failed, and the notes. `last_note`, if given,
        replaces the last note, and may be on a GPU.
        """
        carriers = [self.carrier(payload.values.device) for payload in payloads.values()]
        home = self.carrier(_CPU)
        packing = _CPU if self._packs_on_cpu else home
        values: list[Tensor] = []
        described: list[int] = []
        for (label, (rows, counts, for_host)), carrier in zip(
            payloads.items(), carriers, strict=True
        ):
            follows = _FOLLOWS_ON_CPU if carrier == _CPU else _FOLLOWS_ON_GPU
            if for_host or carrier == home:
                values.append(rows.to(packing, non_blocking=rows.is_cpu))
                described += label, _RIDES_TO_HOST if for_host else _RIDES, follows, *counts
            else:
                values.append(rows.new_empty(0, *rows.shape[1:], device=packing))
                described += label, follows, follows, *counts
        like = values[0] if values else torch.empty(0, device=packing)
        note = last_note if last_note is None else last_note.to(packing)
        verdict = _MEET_AGAIN
        while verdict == _MEET_AGAIN:  # twice at most, as then there is room for all payloads
            sent, received, sizes, their_sizes = self._services.write_messages(
                self._handle, like, greeting, note, values, described
            )
            self._start(Payload(sent, sizes), Payload(received, their_sizes))()
            verdict, notes, *came = self._services.read_messages(self._handle, received)
        return Meeting(verdict == _AGREED, notes, self._complete(payloads, *came))

    def _complete(
        self, sent: dict[int, Payload], values: list[Tensor], described: list[int]
    ) -> dict[int, Payload]:
        """Returns all received payloads, after a collective for each that was not sent inline."""
        arrived, waits, fields = {}, [], 2 + self._size
        for i, rows in enumerate(values):
            label, way, *counts = described[i * fields : (i + 1) * fields]
            if way in (_RIDES_TO_HOST, _RIDES):
                arrived[label] = Payload(rows, counts)
                continue
            device = _CPU if way == _FOLLOWS_ON_CPU else self._gpu()
            room = empty_table((sum(counts), *rows.shape[1:]), rows.dtype, device)
            arrived[label] = Payload(room, counts)
            waits.append(
                self._start(sent.get(label, Payload(rows, [0] * self._size)), arrived[label])
            )
        _wait_for_all(waits)
        return arrived


def _wait_for_all(waits: Sequence[Wait]) -> None:
    for wait in waits:
        wait()
