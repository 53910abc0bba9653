"""Tensors of which only some rows are in use: a hash table's weight, and its optimizer state.

The other rows are address space, which a CPU leaves untouched. Copies and pickles skip them too.
"""

import math
import mmap
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .library import services
from .memory import Device
from .shards import ShardParameter, require_local_state
from .torch_internals import coo_parts, make_coo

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
    """Marks a tensor. It is no subclass of Tensor, as compilers and exporters refuse those.

    Each hash table in the tensor uses the rows from its first one up to its index's `end`.
    """

    def __init__(self, tensor: Tensor, lengths: dict[int, int] | None = None) -> None:
        self.indexes: dict[int, Any] = {}  # by their tables' first rows
        self.lengths = lengths or {}  # of the rows that a copy or a load has brought, likewise
        self.renumberings = 0  # how often rows have been taken from their keys
        # The optimizers of a weight. Ours have the value of each slot for a new key.
        self.followers: weakref.WeakKeyDictionary[Any, dict[str, float]] = (
            weakref.WeakKeyDictionary()
        )
        self.just_loaded: weakref.WeakSet[Optimizer] = weakref.WeakSet()  # and not trained since
        self._tensor = weakref.ref(tensor)
        # pickle and deepcopy ask the instance for these two methods.
        vars(tensor).update(_reservation=self, __reduce_ex__=self._reduce, __deepcopy__=self._copy)

    def lengths_in_use(self) -> dict[int, int]:
        ends = {first: index.facts().end for first, index in self.indexes.items()}
        return ends | {first: max(rows, ends.get(first, 0)) for first, rows in self.lengths.items()}

    def _parts(self) -> tuple[dict[int, Tensor], int, bool | None]:
        """The arguments of `restore`."""
        tensor = self._tensor()
        assert tensor is not None
        lengths = self.lengths_in_use() or {0: 0}
        parts = {first: tensor.detach()[first:][:rows].clone() for first, rows in lengths.items()}
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        return parts, len(tensor), tensor.requires_grad if is_parameter else None

    def _reduce(self, protocol: object = None) -> tuple[Any, ...]:
        if type(self._tensor()) is ShardParameter:
            require_local_state("a pickle")
        return restore, self._parts()

    def _copy(self, memo: object) -> Tensor:
        return restore(*self._parts())

    def state_of_new_keys(self, weight: Tensor) -> list[tuple[Tensor, float]]:
        """For a training lookup: each slot of our optimizers as it is now, with its first value."""
        found = []
        if self.just_loaded:
            self.just_loaded.clear()
        for optimizer, initial in self.followers.items():
            state = optimizer.state.get(weight, ())
            for name, value in initial.items() if state else ():
                if state[name].device != weight.device:
                    optimizer._follow_parameters()
                found.append((state[name], value))
        return found

    def restart_state(self, weight: Tensor, rows: Tensor, others: Iterable[Optimizer]) -> None:
        """These rows have lost their keys. `others` are optimizers that may not be known yet."""
        self.renumberings += 1
        for optimizer in {*self.followers, *others} - set(self.just_loaded):
            adagrads = {"sum": optimizer.defaults.get("initial_accumulator_value", 0)}
            initial = self.followers.get(optimizer) or adagrads
            state = optimizer.state.get(weight, {})
            for name, value in state.items():
                if not isinstance(value, Tensor) or value.shape[:1] != weight.shape[:1]:
                    continue
                if value.is_sparse:
                    indices, values = coo_parts(value)
                    kept = ~torch.isin(indices[0], rows)
                    state[name] = make_coo(indices[:, kept], values[kept], value.shape, False)
                else:
                    value.index_fill_(0, rows.to(value.device), initial.get(name, 0))


def reservation_of(tensor: Tensor) -> Reservation | None:
    return vars(tensor).get("_reservation")


def reserve(tensor: Tensor) -> Reservation:
    return reservation_of(tensor) or Reservation(tensor)


def _reservations_of(optimizer: Optimizer) -> list[Reservation]:
    weights = (each for group in optimizer.param_groups for each in group["params"])
    return [each for each in map(reservation_of, weights) if each]


def note_load(optimizer: Optimizer) -> None:
    """Its state belongs to the keys that its hash tables are loaded with, before it or after."""
    for reservation in _reservations_of(optimizer):
        reservation.just_loaded.add(optimizer)


def follow_keys(optimizer: Optimizer) -> None:
    """Makes hash tables restart another library's state when a row loses its key."""
    for reservation in _reservations_of(optimizer):
        if optimizer not in reservation.followers:
            reservation.followers[optimizer] = {}
            optimizer.register_load_state_dict_post_hook(note_load)


def in_use(values: Tensor, like: Tensor | None = None) -> list[Tensor]:
    """Views of the rows that are in use in `like`, which by default is the tensor itself."""
    if (reservation := reservation_of(values if like is None else like)) is None:
        return [values]
    return [values[first:][:rows] for first, rows in reservation.lengths_in_use().items()]


def restore(parts: dict[int, Tensor], total: int, trains: bool | None) -> Tensor:
    """Pickles name this function."""
    like = next(iter(parts.values()))
    tensor = zeros_on_demand((total, *like.shape[1:]), like.dtype, like.device)
    for first, rows in parts.items():
        tensor[first:][: len(rows)] = rows
    tensor = tensor if trains is None else torch.nn.Parameter(tensor, trains)
    Reservation(tensor, {first: len(rows) for first, rows in parts.items()})
    return tensor


def copy_rows(target: Tensor, source: Tensor) -> Tensor:
    """`target.copy_(source)`, as far as the source's rows are in use."""
    if source is not target:
        own, other = reservation_of(target), reservation_of(source)
        like = source if own else target
        for to, rows in zip(in_use(target, like), in_use(source, like), strict=True):
            to.copy_(rows)
        if own:
            own.lengths = other.lengths_in_use() if other else {0: len(source)}
    return target


def replace_rows(weight: Tensor, rows: Tensor) -> None:
    """The Parameter stays the same object, so an optimizer that holds it cannot miss the change."""
    vars(weight).clear()  # a hash table's reservation
    if weight.is_meta:
        torch.utils.swap_tensors(weight, torch.nn.Parameter(rows, weight.requires_grad))
    else:
        weight.data = rows


def sparing_unused_rows(convert: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """Wraps the function that `Module.to` and its like apply to each tensor."""

    def sparing(tensor: Tensor) -> Tensor:
        if reservation_of(tensor) is None:
            return convert(tensor)
        like = convert(tensor.new_empty(1, 1))
        if like.is_meta or (like.is_cpu and tensor.is_cpu and like.is_shared()):
            return convert(tensor)
        if (like.dtype, like.device) == (tensor.dtype, tensor.device):
            return tensor
        Reservation(result := zeros_on_demand(tensor.shape, like.dtype, like.device))
        return (result if tensor.is_meta else copy_rows(result, tensor)).detach()

    return sparing


torch.serialization.add_safe_globals([restore])
