"""The modules that data_parallel and torch.compile put round a model."""

import contextlib
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from torch.nn.parallel import DistributedDataParallel

from .._base.torch_internals import inside_compiled
from .peers import Peers


class _Joinable:
    """Replaces DDP's `join`, which lets a rank that has run out of data imitate the collectives.

    A rank with tables must go on serving and updating its rows, so imitation is not enough. Inside
    this `join`, unequal data raises an error that recommends `even`.
    """

    peers: Peers
    is_joining = False  # whether each call opens with a meeting

    @contextlib.contextmanager
    def join(
        self,
        divide_by_initial_world_size: bool = True,
        enable: bool = True,
        throw_on_early_termination: bool = False,
    ) -> Iterator[None]:
        self.is_joining = enable
        try:
            yield
        finally:
            self.is_joining = False
        if enable:
            self.peers.meet("the end of join()")

    def join_hook(self, **options: Any) -> NoReturn:
        raise RuntimeError(
            "Join cannot stand in for a rank that has rows of tables to serve and update; loop "
            "over tsg.distributed.even(batches) instead"
        )


class WithTables(_Joinable, DistributedDataParallel):
    """DDP for the dense layers of a model that has tables too."""


class NoDenseLayers(_Joinable, torch.nn.Module):
    """Stands in for DDP, which refuses a model that leaves it nothing to reduce."""

    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__()
        self.module = module
        self.require_backward_grad_sync = True

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        before, self.require_backward_grad_sync = self.require_backward_grad_sync, False
        try:
            yield
        finally:
            self.require_backward_grad_sync = before

    def forward(self, *args: object, **kwargs: object) -> object:
        return self.module(*args, **kwargs)


def is_wrapper(module: torch.nn.Module) -> bool:
    return isinstance(module, (DistributedDataParallel, NoDenseLayers))


def unwrapped(model: torch.nn.Module) -> torch.nn.Module:
    """Returns the model without the wrappers of data_parallel and torch.compile."""
    if is_wrapper(model):
        return unwrapped(model.get_submodule("module"))
    inner = inside_compiled(model)
    return model if inner is None else unwrapped(inner)
