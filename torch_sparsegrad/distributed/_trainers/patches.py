"""Mends three functions of Lightning and Accelerate that misread our types, and have no hook.

Each is wrapped once its module has been imported, whether before this package or after it. For any
other argument the wrapper calls the function as it was.
"""

import functools
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..._base.torch_internals import pytree
from ..._checkpoint.folder import holds_checkpoint
from ..._ragged.tensor import RaggedTensor

LIGHTNING_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
Function = Callable[..., Any]


def _batch_sizes(original: Function, batch: object) -> Any:
    """Gives `self.log` a ragged batch's size. Lightning would take its first row's length."""
    return iter([len(batch)]) if isinstance(batch, RaggedTensor) else original(batch)


def _read_file(original: Function, path: Any, *args: Any, **kwargs: Any) -> Any:
    if isinstance(path, (str, os.PathLike)) and holds_checkpoint(Path(path)):
        raise ValueError(
            f"{path} is a folder from tsg.distributed, but load_from_checkpoint reads a file. "
            "Build the module, and call tsg.distributed.load(path, module) or load_for_serving, "
            "or give ckpt_path to a Trainer with lightning_strategy"
        )
    return original(path, *args, **kwargs)


def _dispatched(original: Function, batch: object, *args: Any, **kwargs: Any) -> Any:
    def is_ragged(value: object) -> bool:
        return isinstance(value, RaggedTensor)

    if any(map(is_ragged, pytree.tree_leaves(batch, is_leaf=is_ragged))):
        raise TypeError(
            "Accelerate cannot cut a RaggedTensor into a part for each process. Give the "
            "Accelerator dataloader_config=DataLoaderConfiguration(dispatch_batches=False), so "
            "that each process makes its own batches"
        )
    return original(batch, *args, **kwargs)


_pending: dict[tuple[str, str], Function] = {
    **{(f"{p}.utilities.data", "_extract_batch_size"): _batch_sizes for p in LIGHTNING_PACKAGES},
    **{(f"{p}.core.saving", "pl_load"): _read_file for p in LIGHTNING_PACKAGES},
    ("accelerate.data_loader", "concatenate"): _dispatched,
    ("accelerate.data_loader", "get_data_structure"): _dispatched,  # under split_batches
}


def _patch_imported() -> None:
    for module, name in list(_pending):
        original = getattr(sys.modules.get(module), name, None)
        if original is not None and (wrapper := _pending.pop((module, name), None)):
            setattr(sys.modules[module], name, functools.partial(wrapper, original))


class _ImportWatcher:
    """It finds no module. Each library imports more of its own after those that are patched."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> None:
        if name.startswith(("lightning.", "pytorch_lightning.", "accelerate.")):
            _patch_imported()


_patch_imported()
sys.meta_path.insert(0, _ImportWatcher())
