"""Lightning's DDPStrategy, with the public methods replaced that take a table for a dense layer."""

import inspect
import io
import os
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.strategies import DDPStrategy
from torch.nn.parallel import DistributedDataParallel

from ..._base.torch_internals import hide_from_ddp
from ..._table import tables
from ...optim import clip_grad_norm_, clip_grad_value_
from .._checkpoint import load, save
from .._checkpoint.contents import unpack
from .._checkpoint.loading import load_extra
from .._data_parallel import data_parallel
from .._peers import Peers
from .._sharded.shard import shard

_KEY = "lightning"  # in `extra`, for Lightning's own state, which may hold any object
_LACKING = ("ddp_comm_state", "ddp_comm_hook", "ddp_comm_wrapper", "checkpoint_io")


def _clip(clip: Callable[..., object], precision: Any, optimizer: Any, clip_val: float) -> None:
    clip(precision.main_params(optimizer), clip_val)


class ShardedStrategy(DDPStrategy):
    def __init__(self, min_rows: int, average_gradients: bool, options: dict[str, Any]) -> None:
        for name in _LACKING:
            if options.get(name) is not None:
                raise ValueError(f"{name} is {options[name]!r}, but this strategy has none")
        if (method := options.get("start_method", "popen")) != "popen":
            raise ValueError(
                f"start_method is {method!r}, which would leave the main process with rank 0's "
                "rows alone; use 'popen', or torchrun"
            )
        super().__init__(**options)
        self._unread: Any = None  # a checkpoint of which only the Trainer has its part yet
        self._shard = partial(shard, min_rows=min_rows, average_gradients=average_gradients)
        for_ddp = inspect.signature(DistributedDataParallel).parameters
        self._for_ddp = {name: value for name, value in options.items() if name in for_ddp}

    @property
    def _module(self) -> Any:
        return self.lightning_module

    def setup(self, trainer: Any) -> None:
        module = self._shard(self._module)
        precision: Any = self.precision_plugin
        precision.clip_grad_by_norm = partial(_clip, clip_grad_norm_, precision)
        precision.clip_grad_by_value = partial(_clip, clip_grad_value_, precision)
        shards = {table._parameter() for table in tables(module).values() if table._peers}
        named = module.named_parameters(remove_duplicate=False)
        # Before it validates, tests or predicts, Lightning broadcasts what DDP would.
        with hide_from_ddp(module, [name for name, each in named if each in shards]):
            super().setup(trainer)
        self._read_tensors()

    def configure_ddp(self) -> None:
        devices = self.determine_ddp_device_ids()
        self.model = data_parallel(self._module, device_ids=devices, **self._for_ddp)

    def lightning_module_state_dict(self) -> dict[str, Any]:
        return {}  # save_checkpoint reads the module itself

    def optimizer_state(self, optimizer: Any) -> dict[str, Any]:
        return {}

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None
    ) -> None:
        if storage_options is not None:
            raise TypeError(f"storage_options is {storage_options!r}, but this strategy has none")
        path = self.broadcast(os.fspath(filepath))  # it may name a metric that differs by rank
        if "://" in path:
            raise ValueError(
                f"the checkpoint {path} must be in a folder that all ranks have mounted"
            )
        torch.save(checkpoint, archive := io.BytesIO())
        extra = {_KEY: torch.frombuffer(archive.getbuffer(), dtype=torch.uint8)}
        optimizers = self.optimizers if "optimizer_states" in checkpoint else None
        save(path, self._module, optimizers, extra=extra)

    def load_checkpoint(self, checkpoint_path: Any, *args: Any, **options: Any) -> dict[str, Any]:
        """A file is Lightning's own checkpoint, of whole tables, and is loaded before sharding."""
        if not os.path.isdir(checkpoint_path):
            self._unread = None
            return super().load_checkpoint(checkpoint_path, *args, **options)
        extra = load_extra(Path(checkpoint_path), Peers.of_model(self._module, None))
        if not isinstance(extra, dict) or _KEY not in extra:
            raise ValueError(
                f"{checkpoint_path} has no Trainer's state; call tsg.distributed.load before fit"
            )
        self._unread = checkpoint_path
        return unpack(extra[_KEY], weights_only=False) | {_KEY: True}  # its index is a pickle too

    def _read_tensors(self) -> None:
        """This waits for the shards and the optimizers, so that all change or none does."""
        module, path, self._unread = self._module, self._unread, None
        if path is not None:
            optimizers = self.optimizers if module.trainer.state.fn == "fit" else None
            load(path, module, optimizers, strict=module.strict_loading)

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        if _KEY not in checkpoint:
            super().load_model_state_dict(checkpoint, strict)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        if _KEY in checkpoint:
            return self._read_tensors()  # the Tuner restores without another setup
        if self.world_size > 1 and any(table._peers for table in tables(self._module).values()):
            raise ValueError(
                "this checkpoint has optimizer state for whole tables. Resume it on one device "
                "with this strategy and save it again, or load only its weights"
            )
        return super().load_optimizer_state_dict(checkpoint)
