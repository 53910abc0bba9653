"""Tensors of which only the first rows are in use: a hash table's weight, and its optimizer state.

The other rows are address space, which a CPU leaves untouched. Copies and pickles skip them too.
"""

import math
import mmap
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from .library import services
from .memory import Device
from .shards import ShardParameter, require_local_state

_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)  # Linux's value, which Python 3.13 names


def zeros_on_demand(shape: Sequence[int], dtype: torch.dtype | None, device: Device) -> Tensor:
    like = torch.empty(0, dtype=dtype, device=device)
    if (
        not (size := math.prod(shape) * like.itemsize)
        or type(like) is not Tensor
        or not like.is_cpu
    ):
        return like.new_zeros(shape)
    try:
        pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE)
    except (OSError, OverflowError) as error:
        raise RuntimeError(
            f"DefaultCPUAllocator: can't allocate memory: {size} bytes of address space ({error})"
        ) from None
    tensor = torch.frombuffer(pages, dtype=like.dtype).view(shape).data
    services.advise_huge_pages(tensor)
    return tensor


class Reservation:
    """Marks a tensor. It is no subclass of Tensor, as compilers and exporters refuse those."""

    def __init__(self, tensor: Tensor, rows: int = 0) -> None:
        self.rows = rows  # no later one has ever been in use
        self.renumberings = 0  # how often rows have been taken from their keys
        self._tensor = weakref.ref(tensor)
        self._followers = WeakTensorKeyDictionary()  # state with these rows, and its first value
        self.attach(tensor)

    def attach(self, tensor: Tensor) -> None:
        """pickle and deepcopy ask the instance for these two methods."""
        self._tensor = weakref.ref(tensor)
        vars(tensor).update(_reservation=self, __reduce_ex__=self._reduce, __deepcopy__=self._copy)

    def _parts(self) -> tuple[Tensor, int, bool | None]:
        """The arguments of `rebuild`."""
        tensor = self._tensor()
        assert tensor is not None
        trains = tensor.requires_grad if isinstance(tensor, torch.nn.Parameter) else None
        return tensor.detach()[: self.rows].clone(), len(tensor), trains

    def _reduce(self, protocol: object = None) -> tuple[Any, ...]:
        if type(self._tensor()) is ShardParameter:
            require_local_state("a pickle")
        return rebuild, self._parts()

    def _copy(self, memo: object) -> Tensor:
        return rebuild(*self._parts())

    def add_follower(self, state: Tensor, initial: float) -> None:
        if reservation_of(state) is None:
            Reservation(state)
        self._followers[state] = initial
        self.extend(self.rows)

    def extend(self, rows: int) -> None:
        """State that has not reached that far gets its first value."""
        self.rows = max(self.rows, rows)
        for state, initial in self._followers.items():
            own = state._reservation
            state[own.rows : self.rows] = initial
            own.rows = max(own.rows, self.rows)

    def hand_out(self, reused: Tensor, fresh: range) -> None:
        """These rows have new keys, whose state is a new parameter's."""
        self.rows = max(self.rows, fresh.stop)
        for state, initial in self._followers.items():
            state.index_fill_(0, reused.to(state.device), initial)  # it moves at the next step
            state[fresh.start : fresh.stop] = initial
            state._reservation.rows = max(state._reservation.rows, fresh.stop)


def reservation_of(tensor: Tensor) -> Reservation | None:
    return vars(tensor).get("_reservation")


def in_use(tensor: Tensor) -> Tensor:
    reservation = reservation_of(tensor)
    return tensor if reservation is None else tensor[: reservation.rows]


def padded(rows: Tensor, total: int) -> Tensor:
    tensor = zeros_on_demand((total, *rows.shape[1:]), rows.dtype, rows.device)
    tensor[: len(rows)] = rows
    return tensor


def rebuild(rows: Tensor, total: int, trains: bool | None) -> Tensor:
    """Pickles name this function."""
    tensor = padded(rows, total)
    tensor = tensor if trains is None else torch.nn.Parameter(tensor, trains)
    Reservation(tensor, len(rows))
    return tensor


def copy_rows(target: Tensor, source: Tensor) -> Tensor:
    """`target.copy_(source)`, as far as the source's rows have been in use."""
    if (reservation := reservation_of(target)) is None:
        return target.copy_(source)
    if source is not target:
        rows = in_use(source)
        target[: len(rows)] = rows
        reservation.rows = max(reservation.rows, len(rows))
    return target


torch.serialization.add_safe_globals([rebuild])
