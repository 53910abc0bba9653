"""Tensor subclasses that keep torch's tools from mistaking one rank's shard for a whole table."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from .torch_internals import (
    foreach_norm,
    is_truncating_normal,
    no_torch_function,
    without_subclass_functions,
)

_is_local = ContextVar("is_local", default=False)
_NORMS = {torch.norm, Tensor.norm, torch.linalg.norm, torch.linalg.vector_norm, foreach_norm}
_ALIASES = ("detach", "__get__")  # `.data` reaches __torch_function__ as `__get__`


@contextlib.contextmanager
def local_shards() -> Iterator[None]:
    """A context in which state dicts, pickles and gradient norms cover only this rank's shards.

    Outside it they are refused for a sharded table, because they could be mistaken for those of the
    whole table. A state dict taken inside it loads only on the same rank at the same world size,
    whereas a checkpoint from `save` loads anywhere.
    """
    before = _is_local.set(True)
    try:
        yield
    finally:
        _is_local.reset(before)


def require_local_state(what: str) -> None:
    if not _is_local.get():
        raise RuntimeError(
            f"{what} would hold only this rank's rows of a sharded table. tsg.distributed.save "
            "writes all of them, and so do Lightning with tsg.distributed.lightning_strategy and "
            "Accelerate with shard_for_accelerate. For one rank's part, ask inside "
            "`with tsg.distributed.local_shards()`"
        )


def require_local_norm() -> None:
    if not _is_local.get():
        raise RuntimeError(
            "the norm of a sharded table's gradient would cover only this rank's rows, and "
            "clipping by it would let the replicas drift apart. tsg.optim.clip_grad_norm_ clips by "
            "the norm over all ranks, and returns it. For one rank's part, ask inside "
            "`with tsg.distributed.local_shards()`"
        )


class ShardGradient(Tensor):
    """A shard's dense or sparse gradient, which refuses a norm that would miss other ranks' rows.

    A deferred gradient does the same through `Ledger.is_shard`.
    """

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function in _NORMS and kwargs.get("dim") is None:
            require_local_norm()
        with without_subclass_functions():
            result = function(*args, **kwargs)
        if type(result) is Tensor and getattr(function, "__name__", "") in _ALIASES:
            result.__class__ = cls
        return result

    def __reduce_ex__(self, protocol: Any) -> Any:
        with without_subclass_functions():
            return self.detach().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: object) -> Tensor:
        return self.detach().clone()


def _is_called_by_init() -> bool:
    """Returns whether this function's caller was itself called by torch.nn.init."""
    return sys._getframe(2).f_globals.get("__name__") == torch.nn.init.__name__


def _drawn_for_this_rank(fill: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Wraps a random fill, such as `normal_`, so that each rank draws from a seed of its own.

    Ranks that share a seed would otherwise fill their shards with identical rows.
    """

    def method(self: "ShardRows", *args: Any, generator: Any = None, **kwargs: Any) -> Tensor:
        if self.is_meta:
            return self
        on_gpu = torch.cuda.default_generators[self.device.index] if self.is_cuda else None
        shared = generator or on_gpu or torch.default_generator
        seed = int(torch.randint(1 << 62, (), generator=shared, device=shared.device))
        # trunc_normal_ redraws its rejected values from the shared generator, so in its case that
        # generator is the one to reseed.
        own = shared if is_truncating_normal(sys._getframe(1)) else torch.Generator(shared.device)
        return fill(self, *args, generator=own.manual_seed(seed + self._peers.rank), **kwargs)

    return method


class ShardRows(Tensor):
    """A shard's weight, or an alias of it, which torch.nn.init fills as part of the whole table."""

    __torch_function__ = no_torch_function
    _peers: Any
    _whole_rows: int

    normal_ = _drawn_for_this_rank(Tensor.normal_)
    uniform_ = _drawn_for_this_rank(Tensor.uniform_)
    bernoulli_ = _drawn_for_this_rank(Tensor.bernoulli_)
    cauchy_ = _drawn_for_this_rank(Tensor.cauchy_)
    exponential_ = _drawn_for_this_rank(Tensor.exponential_)
    geometric_ = _drawn_for_this_rank(Tensor.geometric_)
    log_normal_ = _drawn_for_this_rank(Tensor.log_normal_)
    random_ = _drawn_for_this_rank(Tensor.random_)

    def size(self, dim: int | None = None) -> Any:
        """As `Tensor.size`, but tells torch.nn.init the number of rows of the whole table.

        The scale of Xavier and Kaiming initialisation depends on that number.
        """
        if dim is None:
            return self.shape
        return self._whole_rows if dim == 0 and _is_called_by_init() else super().size(dim)

    def ndimension(self) -> int:
        """As `Tensor.ndimension`, but raises if torch.nn.init is the caller.

        Only the initialisers that lay out a whole matrix, such as `orthogonal_`, call this method.
        """
        if _is_called_by_init():
            raise RuntimeError(
                f"torch.nn.init.{sys._getframe(1).f_code.co_name} needs the whole table, but this "
                "is one rank's shard; initialise the table before you shard it"
            )
        return self.dim()

    def detach(self) -> Tensor:
        return as_shard(super().detach(), ShardRows, self._peers, self._whole_rows)

    @property
    def data(self) -> Tensor:
        return as_shard(super().data, ShardRows, self._peers, self._whole_rows)

    @data.setter
    def data(self, rows: Tensor) -> None:
        super(ShardRows, type(self)).data.__set__(self, rows)  # type: ignore[attr-defined]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return Tensor.detach(self).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: object) -> Tensor:
        return self.detach().clone()


class ShardParameter(ShardRows, torch.nn.Parameter):
    """A shard's Parameter. A deep copy is a plain Parameter, until the copied table marks it."""

    def detach(self) -> Tensor:
        """Returns a ShardRows, or a ShardParameter if Parameter's constructor is the caller.

        That constructor requires `detach` to return the class of its argument.
        """
        is_rewrapped = sys._getframe(1).f_code is torch.nn.Parameter.__new__.__code__
        kind = ShardParameter if is_rewrapped else ShardRows
        return as_shard(Tensor.detach(self), kind, self._peers, self._whole_rows)

    def __reduce_ex__(self, protocol: Any) -> Any:
        require_local_state("a pickle")
        return torch.nn.Parameter(Tensor.detach(self), self.requires_grad).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: object) -> Tensor:
        return torch.nn.Parameter(self.detach().clone(), self.requires_grad)


def as_shard(rows: Tensor, kind: type[ShardRows], peers: Any, whole_rows: int) -> Tensor:
    """Changes the class of `rows` to `kind` in place, so that existing references see it too."""
    rows.__class__ = kind
    vars(rows).update(_peers=peers, _whole_rows=whole_rows)
    return rows
