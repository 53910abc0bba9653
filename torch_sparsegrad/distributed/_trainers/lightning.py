"""Overrides the public methods of DDPStrategy that would treat a shard as a dense layer."""

import importlib
import inspect
import io
import os
import pickle
from collections.abc import Callable, Mapping
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch.nn.parallel import DistributedDataParallel

from ..._base.shards import local_shards
from ..._base.torch_internals import hide_from_ddp
from ..._checkpoint import load, save
from ..._checkpoint.loading import opened
from ..._checkpoint.tensor_files import bytes_of
from ..._ranks.peers import Peers
from ..._tables.table import tables
from ...optim import clip_grad_norm_, clip_grad_value_
from .._data_parallel import data_parallel, own_to_each_rank
from .._even import has_examples
from .._shard import shard_onto
from .even_loader import even_loader, log_without_weight

_Base: Any = Any if TYPE_CHECKING else object
_KEY = "lightning"  # in `extra`, for Lightning's own state, which may hold any object
_LACKING = ("ddp_comm_state", "ddp_comm_hook", "ddp_comm_wrapper", "checkpoint_io")


def _clip(clip: Callable[..., object], precision: Any, optimizer: Any, clip_val: float) -> None:
    clip(precision.main_params(optimizer), clip_val)


def _require_untouched(checkpoint: Mapping[str, Any], before: Mapping[str, Any]) -> None:
    if added := sorted(checkpoint["state_dict"].keys() - before.keys()):
        raise RuntimeError(
            f"a hook has put {added} into the checkpoint's state_dict, but this strategy saves and "
            "loads the module's own weights, and would ignore them. Keep them under another key "
            "of the checkpoint, or write them into the module"
        )


@cache
def strategy_class(package: str) -> type:
    """Returns the strategy class for one of Lightning's two packages, which cannot share one."""
    base = importlib.import_module(f"{package}.strategies").DDPStrategy
    return type("ShardedStrategy", (_WithShards, base), {"_package": package})


class _WithShards(_Base):
    """A mixin that must precede DDPStrategy among the bases."""

    _package: str
    _adds_empty_batches = False  # whether any loader is padded with empty batches

    def __init__(self, min_rows: int, average_gradients: bool, options: dict[str, Any]) -> None:
        for name in _LACKING:
            if options.get(name) is not None:
                raise ValueError(
                    f"{name} is {options[name]!r}, but this strategy has none; leave it out"
                )
        if (method := options.get("start_method", "popen")) != "popen":
            raise ValueError(
                f"start_method is {method!r}, which would leave the main process with rank 0's "
                "rows alone; use 'popen', or torchrun"
            )
        super().__init__(**options)
        self._unread: Any = None  # the path of a checkpoint whose tensors are not loaded yet
        self._stored_weights: dict[str, Any] = {}  # that checkpoint's state_dict, before any hook
        self._shard = partial(
            shard_onto, group=None, min_rows=min_rows, average_gradients=average_gradients
        )
        for_ddp = inspect.signature(DistributedDataParallel).parameters
        self._for_ddp = {name: value for name, value in options.items() if name in for_ddp}

    def __repr__(self) -> str:
        """Names the cure, as the other package's Trainer quotes this when it refuses us."""
        return f"<a strategy for {self._package}; lightning_strategy(package=...) chooses another>"

    @property
    def _module(self) -> Any:
        return self.lightning_module

    def setup(self, trainer: Any) -> None:
        self._refuse_averaging(trainer)
        module = self._shard(self._module, self.root_device)
        precision: Any = self.precision_plugin
        precision.clip_grad_by_norm = partial(_clip, clip_grad_norm_, precision)
        precision.clip_grad_by_value = partial(_clip, clip_grad_value_, precision)
        # Before it validates, tests or predicts, Lightning broadcasts what DDP would.
        with hide_from_ddp(module, own_to_each_rank(module)):
            super().setup(trainer)
        self._read_tensors()

    def _refuse_averaging(self, trainer: Any) -> None:
        """Refuses weight-averaging callbacks.

        They copy the module before it is sharded, and save only one rank's copy.
        """
        offered = importlib.import_module(f"{self._package}.callbacks")
        names = ["WeightAveraging", *(["StochasticWeightAveraging"] if self.world_size > 1 else [])]
        for name in names if trainer.state.fn == "fit" else ():
            if any(isinstance(each, getattr(offered, name, ())) for each in trainer.callbacks):
                raise ValueError(
                    f"the Trainer has the callback {name}, whose average this strategy cannot "
                    "checkpoint. Make a torch.optim.swa_utils.AveragedModel of the sharded layers "
                    "in on_fit_start, and save it with tsg.distributed.save"
                )

    def configure_ddp(self) -> None:
        devices = self.determine_ddp_device_ids()
        self.model = data_parallel(self._module, device_ids=devices, **self._for_ddp)

    def process_dataloader(self, dataloader: object) -> object:
        loader = even_loader(dataloader, Peers.of_model(self._module, None))
        self._adds_empty_batches |= loader is not dataloader
        return loader

    def _step(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Runs a step on the batch `args[0]`. If the batch is empty, its logs get no weight."""
        if not self._adds_empty_batches or not args or has_examples(args[0]):
            return step(*args, **kwargs)
        vars(self._module)["log"] = partial(log_without_weight, self._module.log)
        try:
            return step(*args, **kwargs)
        finally:
            del vars(self._module)["log"]

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._step(super().training_step, *args, **kwargs)

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._step(super().validation_step, *args, **kwargs)

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._step(super().test_step, *args, **kwargs)

    def lightning_module_state_dict(self) -> dict[str, Any]:
        return {}  # save_checkpoint reads the module itself

    def optimizer_state(self, optimizer: Any) -> dict[str, Any]:
        return {}

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None
    ) -> None:
        if storage_options is not None:
            raise TypeError(
                f"storage_options is {storage_options!r}, but this strategy has none; leave it out"
            )
        path = self.broadcast(os.fspath(filepath))  # it may name a metric that differs by rank
        if "://" in path:
            raise ValueError(
                f"the checkpoint {path} must be in a folder that all ranks have mounted"
            )
        peers = Peers.of_model(self._module, None)
        peers.together("a Trainer's save", lambda: _require_untouched(checkpoint, {}))
        with local_shards():  # the hyperparameters may name a module
            torch.save(checkpoint, archive := io.BytesIO())
        extra = {_KEY: torch.frombuffer(archive.getbuffer(), dtype=torch.uint8)}
        optimizers = self.optimizers if "optimizer_states" in checkpoint else None
        save(path, self._module, optimizers, extra=extra)

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> Any:
        """Reads the Trainer's state from a folder, and leaves its tensors for `_read_tensors`.

        A file is Lightning's own checkpoint, of whole tables, and is loaded before sharding.
        """
        if not os.path.isdir(checkpoint_path):
            self._unread = None
            chosen = {} if weights_only is None else {"weights_only": weights_only}  # new in 2.6
            return super().load_checkpoint(checkpoint_path, **chosen)
        with opened(Path(checkpoint_path), Peers.of_model(self._module, None)) as checkpoint:
            extra = checkpoint.extra
        if not isinstance(extra, dict) or _KEY not in extra:
            raise ValueError(
                f"{checkpoint_path} has no Trainer's state; call tsg.distributed.load before fit"
            )
        try:
            state = torch.load(
                io.BytesIO(bytes_of(extra[_KEY])), "cpu", weights_only=weights_only is not False
            )
        except pickle.UnpicklingError as error:
            raise RuntimeError(
                f"the Trainer's state in {checkpoint_path} holds objects whose loading could run "
                "code. If you trust it, pass weights_only=False beside ckpt_path, or allow their "
                "classes by torch.serialization.add_safe_globals"
            ) from error
        self._unread, self._stored_weights = checkpoint_path, dict(state["state_dict"])
        return state | {_KEY: True}

    def _read_tensors(self) -> None:
        """Loads the pending checkpoint's tensors.

        This runs once the shards and the optimizers exist, so that all of them change or none does.
        """
        module, path, self._unread = self._module, self._unread, None
        if path is not None:
            optimizers = self.optimizers if module.trainer.state.fn == "fit" else None
            load(path, module, optimizers, strict=module.strict_loading)

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        if _KEY in checkpoint:
            return _require_untouched(checkpoint, self._stored_weights)
        return super().load_model_state_dict(checkpoint, strict)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        if _KEY in checkpoint:
            return self._read_tensors()  # the Tuner restores without another setup
        if self.world_size > 1 and any(table._shard for table in tables(self._module).values()):
            raise ValueError(
                "this checkpoint has optimizer state for whole tables. Resume it on one device "
                "with this strategy and save it again, or load only its weights"
            )
        return super().load_optimizer_state_dict(checkpoint)
