"""`even` for Lightning, which reads a loader's length and attributes, and logs from every batch."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ..._ranks.peers import Peers, attempt
from .._even import even


class _EvenLoader:
    """Wraps a loader in `even`, and forwards attribute access to the loader."""

    _loader: Any
    _length: int | None

    def __init__(self, loader: Any, length: int | None) -> None:
        vars(self).update(_loader=loader, _length=length)

    def __getattr__(self, name: str) -> Any:
        if "_loader" not in vars(self):  # while it is being copied
            raise AttributeError(name)
        return getattr(self._loader, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._loader, name, value)

    def __len__(self) -> int:
        if self._length is None:
            raise TypeError("the loader has no length on some rank")
        return self._length

    def __iter__(self) -> Iterator[Any]:
        return even(self._own_batches())

    def _own_batches(self) -> Iterator[Any]:
        yield from self._loader
        # A prediction writer looks each batch's examples up here.
        seen = getattr(getattr(self._loader, "batch_sampler", None), "seen_batch_indices", None)
        if seen is not None:
            seen += [[] for _ in range(len(seen), self._length or 0)]


class _ResumableEvenLoader(_EvenLoader):
    """Adds the two methods for resuming, which Lightning looks up on the class."""

    def state_dict(self) -> Any:
        return self._loader.state_dict()

    def load_state_dict(self, state: Any) -> None:
        self._loader.load_state_dict(state)


def even_loader(loader: Any, peers: Peers) -> Any:
    """Returns a loader that is equally long on all ranks: `loader` itself if it is known to be."""
    lengths: list[Any] = peers.gather(attempt(lambda: len(loader))[0])
    if peers.size == 1 or (None not in lengths and len(set(lengths)) == 1):
        return loader
    kind = _ResumableEvenLoader if hasattr(loader, "load_state_dict") else _EvenLoader
    return kind(loader, None if None in lengths else max(lengths))


def log_without_weight(
    log: Callable[..., None], name: str, value: Any, *args: Any, **kwargs: Any
) -> None:
    """Replaces `self.log` in the step of an empty batch, whose mean is NaN.

    The value is logged with a weight of 0. The call cannot be skipped, as it may be a collective.
    """
    if isinstance(value, (Tensor, float)):
        value = torch.as_tensor(value).nan_to_num(nan=0.0)
    log(name, value, *args, **kwargs | {"batch_size": 0})
