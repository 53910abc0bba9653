"""The modules that data_parallel and torch.compile put round a model."""

import contextlib
from collections.abc import Iterator

import torch
from torch.nn.parallel import DistributedDataParallel

from .._base.torch_internals import inside_compiled


class NoDenseLayers(torch.nn.Module):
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
    """The model without the wrappers of data_parallel and torch.compile."""
    if is_wrapper(model):
        return unwrapped(model.get_submodule("module"))
    inner = inside_compiled(model)
    return model if inner is None else unwrapped(inner)
