"""Overrides the Accelerator's public methods that would treat a shard as a dense layer."""

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..._base.shards import local_shards
from ..._checkpoint import load, save
from ..._ranks.wrappers import is_wrapper, unwrapped
from ...optim import clip_grad_norm_, clip_grad_value_
from .._data_parallel import data_parallel
from .._shard import Model, shard_onto

_Base: Any = Any if TYPE_CHECKING else object


def _skip(*arguments: object) -> dict[str, Any]:
    return {}


class _WithShards(_Base):
    """A mixin that must precede the accelerator's own class among the bases."""

    def _start(self) -> None:
        self._sharded: list[torch.nn.Module] = []
        self._prepared: list[Any] = []  # optimizers
        self._is_saving = False
        self.register_save_state_pre_hook(self._save_shards)
        self.register_load_state_pre_hook(self._load_shards)

    def prepare_model(
        self, model: Any, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> Any:
        if unwrapped(model) not in self._sharded or is_wrapper(model):
            return super().prepare_model(model, device_placement, evaluation_mode)
        prepared = super().prepare_model(model, device_placement, evaluation_mode=True)
        if evaluation_mode or not self.use_distributed:
            return prepared
        handler = self.ddp_handler
        wrapper = data_parallel(prepared, **(handler.to_kwargs() if handler else {}))
        if handler and isinstance(wrapper, torch.nn.parallel.DistributedDataParallel):
            handler.register_comm_hook(wrapper)
        return wrapper

    def unwrap_model(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        return super().unwrap_model(model.module if is_wrapper(model) else model, *args, **kwargs)

    def prepare_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        with local_shards():  # Accelerate moves the state through a state dict
            prepared = super().prepare_optimizer(*args, **kwargs)
        self._prepared += [] if prepared in self._prepared else [prepared]
        return prepared

    def clip_grad_norm_(
        self, parameters: Iterable[Tensor], max_norm: float, norm_type: float = 2
    ) -> Tensor:
        self.unscale_gradients()
        return clip_grad_norm_(parameters, max_norm, norm_type)

    def clip_grad_value_(self, parameters: Iterable[Tensor], clip_value: float) -> None:
        self.unscale_gradients()
        clip_grad_value_(parameters, clip_value)

    def free_memory(self, *objects: object) -> Any:
        self._sharded, self._prepared = [], []
        return super().free_memory(*objects)

    def _optimizers_of(self, model: torch.nn.Module) -> list[Any]:
        own = set(model.parameters())
        return [
            each
            for each in self._prepared
            if any(p in own for group in each.param_groups for p in group["params"])
        ]

    @contextlib.contextmanager
    def _leaving_shards_to_us(self) -> Iterator[None]:
        """Stops Accelerate from saving or loading the sharded models and their optimizers.

        Accelerate has hooks only for models, and would store just rank 0's part of an optimizer.
        """
        with contextlib.ExitStack() as stack:
            for optimizer in {
                each for model in self._sharded for each in self._optimizers_of(model)
            }:
                for method in ("state_dict", "load_state_dict"):
                    vars(optimizer)[method] = _skip
                    stack.callback(vars(optimizer).pop, method)
            self._is_saving = True
            stack.callback(setattr, self, "_is_saving", False)
            yield

    def save_state(self, *args: Any, **kwargs: Any) -> Any:
        with self._leaving_shards_to_us():
            folder = super().save_state(*args, **kwargs)
        self.wait_for_everyone()  # so that any rank may load it next
        return folder

    def load_state(self, *args: Any, **kwargs: Any) -> None:
        with self._leaving_shards_to_us():
            super().load_state(*args, **kwargs)

    def get_state_dict(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        if self._is_saving and unwrapped(model) in self._sharded:
            return {}
        return super().get_state_dict(model, *args, **kwargs)

    def _ours_among(self, models: list[Any], folder: str) -> Iterator[tuple[int, Path, list[Any]]]:
        """Yields each sharded model's position, checkpoint path and optimizers.

        The last model comes first, so that the caller can delete by position.
        """
        for i, model in reversed(list(enumerate(models))):
            if unwrapped(model) in self._sharded:
                optimizers = [each.optimizer for each in self._optimizers_of(model)]
                yield i, Path(folder, f"sharded_model_{i}"), optimizers

    def _save_shards(self, models: list[Any], weights: list[Any], folder: str) -> None:
        for i, path, optimizers in self._ours_among(models, folder):
            save(path, models[i], optimizers, extra={"step": self.step})
            del weights[i]

    def _load_shards(self, models: list[Any], folder: str) -> None:
        for i, path, optimizers in self._ours_among(models, folder):
            # Accelerate keeps this count in a file for each rank, which a new rank lacks.
            self.step = load(path, models.pop(i), optimizers)["step"]


def shard_for_accelerate(
    model: Model, accelerator: Any, *, min_rows: int = 0, average_gradients: bool = True
) -> Model:
    """`shard`, for a model that this ``Accelerator`` will prepare. Returns ``model``.

    Call it before you build the optimizer. The accelerator's clipping then takes the norm of the
    whole model, and ``save_state`` and ``load_state`` cover every shard, at any world size.
    ``min_rows`` and ``average_gradients`` are as for `shard`.
    """
    kind = accelerator.distributed_type.name
    if kind != "NO" and not kind.startswith("MULTI_"):
        raise ValueError(f"accelerator has the distributed type {kind}, but must use plain DDP")
    if not isinstance(accelerator, _WithShards):
        plain = type(accelerator)
        accelerator.__class__ = type(plain.__name__, (_WithShards, plain), {})
        accelerator._start()
    device = accelerator.device if accelerator.device_placement else None
    shard_onto(model, device, None, min_rows, average_gradients)
    accelerator._sharded.append(unwrapped(model))
    return model if device is None else model.to(device)
