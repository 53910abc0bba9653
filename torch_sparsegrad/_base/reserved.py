"""Tensors of which only some rows are in use: a hash table's weight, and its optimizer state.

On a CPU the unused rows are only reserved address space, and take no memory until they are written.
Copies and pickles skip them.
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

# The fallback is Linux's value, for a Python whose mmap module lacks the constant.
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)


def zeros_on_demand(shape: Sequence[int], dtype: torch.dtype | None, device: Device) -> Tensor:
    """Returns zeros. On a CPU, each of their pages takes memory only once it is written."""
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
    """An attribute of a tensor that records which rows are in use, and which optimizers train it.

    A tensor may hold several hash tables. Each uses as many rows, counted from its first row, as
    its index's `end` says. A Tensor subclass could not do this job, because compilers and exporters
    refuse subclasses.
    """

    def __init__(self, tensor: Tensor, lengths: dict[int, int] | None = None) -> None:
        self.indexes: dict[int, Any] = {}  # each table's hash index, by the table's first row
        # How many rows a copy or a load has filled, also by each table's first row.
        self.lengths = lengths or {}
        self.renumberings = 0  # how often rows have been taken from their keys
        # The optimizers that train this weight. Each of tsg.optim's maps to the initial value of
        # each of its state tensors, and any other to an empty dict.
        self.followers: weakref.WeakKeyDictionary[Any, dict[str, float]] = (
            weakref.WeakKeyDictionary()
        )
        # The optimizers that have loaded a state dict since the last training lookup.
        self.just_loaded: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._tensor = weakref.ref(tensor)
        # pickle and deepcopy ask the instance for these two methods.
        vars(tensor).update(_reservation=self, __reduce_ex__=self._reduce, __deepcopy__=self._copy)

    def lengths_in_use(self) -> dict[int, int]:
        """Returns how many rows each table uses, by the table's first row."""
        ends = {first: index.facts().end for first, index in self.indexes.items()}
        return ends | {first: max(rows, ends.get(first, 0)) for first, rows in self.lengths.items()}

    def _parts(self) -> tuple[dict[int, Tensor], int, bool | None]:
        """Returns the arguments from which `restore` rebuilds the tensor."""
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
        """Returns each state tensor that tsg.optim keeps for `weight`, with its initial value.

        A training lookup writes that value to the rows that it gives to new keys.
        """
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
        """Resets the optimizer state of `rows`, which have lost their keys.

        `others` are optimizers to reset too, which may not have registered as followers yet.
        """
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
    """Records that the optimizer has just loaded a state dict.

    That state belongs to the keys that its hash tables load, whether they load before or after the
    optimizer. Loading those keys must therefore not reset it.
    """
    for reservation in _reservations_of(optimizer):
        reservation.just_loaded.add(optimizer)


def follow_keys(optimizer: Optimizer) -> None:
    """Registers another library's optimizer, so that a row's state is reset when its key goes."""
    for reservation in _reservations_of(optimizer):
        if optimizer not in reservation.followers:
            reservation.followers[optimizer] = {}
            optimizer.register_load_state_dict_post_hook(note_load)


def in_use(values: Tensor, like: Tensor | None = None) -> list[Tensor]:
    """Returns views of `values` at the rows that are in use in `like`, by default `values`."""
    if (reservation := reservation_of(values if like is None else like)) is None:
        return [values]
    return [values[first:][:rows] for first, rows in reservation.lengths_in_use().items()]


def restore(parts: dict[int, Tensor], total: int, trains: bool | None) -> Tensor:
    """Rebuilds a reserved tensor of `total` rows from the blocks in use, keyed by first row.

    `trains` is a Parameter's requires_grad, or None for a plain tensor. Pickles refer to this
    function by name, so it must not be moved or renamed.
    """
    like = next(iter(parts.values()))
    tensor = zeros_on_demand((total, *like.shape[1:]), like.dtype, like.device)
    for first, rows in parts.items():
        tensor[first:][: len(rows)] = rows
    tensor = tensor if trains is None else torch.nn.Parameter(tensor, trains)
    Reservation(tensor, {first: len(rows) for first, rows in parts.items()})
    return tensor


def copy_rows(target: Tensor, source: Tensor) -> Tensor:
    """Does `target.copy_(source)`, but skips the rows that the source does not use."""
    if source is not target:
        own, other = reservation_of(target), reservation_of(source)
        like = source if own else target
        for to, rows in zip(in_use(target, like), in_use(source, like), strict=True):
            to.copy_(rows)
        if own:
            own.lengths = other.lengths_in_use() if other else {0: len(source)}
    return target


def replace_rows(weight: Tensor, rows: Tensor) -> None:
    """Replaces the data of `weight` with `rows`, which may have another shape.

    The Parameter stays the same object, so an optimizer that holds it cannot miss the change.
    """
    vars(weight).clear()  # drops a hash table's Reservation
    if weight.is_meta:
        torch.utils.swap_tensors(weight, torch.nn.Parameter(rows, weight.requires_grad))
    else:
        weight.data = rows


def sparing_unused_rows(convert: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """Wraps the function that `Module._apply` runs on each tensor, so that it skips unused rows."""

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
