"""Keeps ranks with unequal data in step, by giving empty batches to those that have run out."""

import copy
import dataclasses
import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from .._base.torch_internals import pytree
from .._ragged.ids import Ids
from .._ragged.tensor import RaggedTensor
from .._ranks.peers import Group, Peers, attempt

Batch = TypeVar("Batch")
_HAS_BATCH, _LACKS_FORM = range(2)  # positions among the notes of each step's meeting
_PLAIN = (str, bytes, numbers.Number, type(None))
_ENDED: Any = object()


def _is_python_column(value: object) -> bool:
    """Returns whether a list or tuple is a column of examples, and not a container of columns.

    A list of plain Python values is a column. So is a tuple of strings, which is how torch's
    DataLoader collates them.
    """
    if type(value) is tuple:
        return all(isinstance(each, (str, bytes)) for each in value)
    return isinstance(value, list) and all(
        isinstance(leaf, _PLAIN) for leaf in pytree.tree_leaves(value)
    )


def _with_columns(batch: Any, change: Callable[[Any], Any]) -> Any:
    """Copies the batch's containers, and applies `change` to each column in them.

    A column is any value that has one item for each example.
    """

    def within(value: Any) -> Any:
        return _with_columns(value, change)

    if isinstance(batch, _PLAIN) or getattr(batch, "ndim", None) == 0:
        return batch
    if isinstance(batch, (list, tuple)) and not _is_python_column(batch):
        return getattr(batch, "_make", type(batch))([within(each) for each in batch])
    if isinstance(batch, Mapping):
        changed: Any = copy.copy(batch) if hasattr(batch, "update") else {}
        changed.update({key: within(value) for key, value in batch.items()})
        return changed
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        changed = copy.copy(batch)
        for field in dataclasses.fields(batch):  # the dataclass may be frozen
            object.__setattr__(changed, field.name, within(getattr(batch, field.name)))
        return changed
    return change(batch)


def _is_keyed_jagged(column: object) -> bool:
    return hasattr(column, "variable_stride_per_key")


def _emptied(column: Any) -> Any:
    """Returns the column with no examples. Its tensors are new, so the batch's can be freed."""
    if isinstance(column, RaggedTensor):
        splits = [each.new_zeros(1) for each in column.nested_row_splits]
        return RaggedTensor(_emptied(column.flat_values), splits, False)
    if isinstance(column, Tensor):
        return column.new_empty(0, *column.shape[1:])
    if isinstance(column, Ids):
        values, weights = _without_examples((column.values, column.weights))
        bounds = None if column.splits is None else column.splits.new_zeros(1)
        return Ids(values, bounds, weights, column.names)
    if _is_keyed_jagged(column):
        arrays = column.values(), column.weights_or_none(), column.lengths()
        return type(column)(column.keys(), *_without_examples(arrays), stride=0)
    # A batch of tsg.data, recognised by its method because importing its class would import Arrow.
    if hasattr(column, "_without_examples"):
        return column._without_examples()
    frames = ("numpy", "pandas", "polars", "pyarrow")
    if isinstance(column, (list, tuple)) or type(column).__module__.startswith(frames):
        return getattr(column, "iloc", column)[:0]
    raise TypeError(
        f"a batch holds a {type(column).__name__}, of which even cannot make an empty one; keep "
        "its tensors in a dict, a tuple or a dataclass"
    )


def _without_examples(batch: Batch) -> Batch:
    return _with_columns(batch, _emptied)


def has_examples(batch: object) -> bool:
    sizes: list[int] = []

    def measure(column: Any) -> None:
        is_sized = hasattr(column, "__len__")
        sizes.append(column.stride() if _is_keyed_jagged(column) else not is_sized or len(column))

    _with_columns(batch, measure)
    return any(sizes) or not sizes


def _on_own_gpu(column: Any) -> Any:
    """Moves a column that came from another rank's GPU to this rank's GPU."""
    arrays: Any = column.values if isinstance(column, Ids) else column
    device = arrays.device() if _is_keyed_jagged(arrays) else getattr(arrays, "device", None)
    is_on_gpu = isinstance(device, torch.device) and device.type == "cuda"
    return column.to(torch.device("cuda", torch.cuda.current_device())) if is_on_gpu else column


def even(batches: Iterable[Batch], group: Group = None) -> Iterator[Batch]:
    """Yields this rank's batches, and then empty batches until every rank of ``group`` has run out.

    An empty batch has the structure of this rank's last batch, but no examples. A rank that has had
    no batch takes the structure from another rank. Train on an empty batch as on any other, because
    this rank must still serve its rows and update them. Each step is a collective, and an error in
    one rank's ``batches`` raises on all ranks.

    >>> list(tsg.distributed.even([torch.tensor([1, 2])]))  # a world of one has nobody to wait for
    [tensor([1, 2])]
    """
    peers = Peers(group)
    return iter(batches) if peers.size == 1 else _in_step(batches, peers)


def _in_step(batches: Iterable[Batch], peers: Peers) -> Iterator[Batch]:
    with peers.sharing_errors():
        own = iter(batches)
    batch: Any = None
    empty, why_not = _ENDED, None
    while True:
        with peers.sharing_errors():
            batch = _ENDED if batch is _ENDED else next(own, _ENDED)
        if batch is not _ENDED:  # make the empty batch now, as the caller may modify `batch`
            empty, why_not = attempt(partial(_without_examples, batch))
        notes = batch is not _ENDED, empty is _ENDED or (batch is _ENDED and why_not is not None)
        meeting = peers.meet("the next batch of even", notes=notes)
        if not any(meeting.note(_HAS_BATCH)):
            return
        if any(meeting.note(_LACKS_FORM)):
            peers.meet("making an empty batch", why_not)
            forms = peers.gather([empty] if batch is not _ENDED else [])
            if empty is _ENDED:
                empty = _with_columns(next(filter(None, forms))[0], _on_own_gpu)
        yield _without_examples(cast(Batch, empty)) if batch is _ENDED else batch
