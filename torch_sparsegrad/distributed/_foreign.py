"""Keeps DistributedDataParallel from treating a table as an ordinary layer."""

import torch
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from .._base.torch_internals import hidden_from_ddp
from .._tables.hash_table import HashTable
from .._tables.table import Table

_USE_OURS = "wrap the model with tsg.distributed.data_parallel in its place"


def _refuse_training(wrapper: torch.nn.Module, inputs: object) -> None:
    if torch.is_grad_enabled():
        raise RuntimeError(f"DistributedDataParallel cannot train a fused table; {_USE_OURS}")


def _check_wrapping(wrapper: torch.nn.Module, name: str, model: torch.nn.Module | None) -> None:
    """Refuses tables that DistributedDataParallel would corrupt, or could not train.

    This is a module registration hook. DDP registers its model as a submodule before its first
    broadcast, so the check runs before any weight is overwritten.
    """
    if not isinstance(wrapper, DistributedDataParallel) or name != "module" or model is None:
        return
    found = {path: each for path, each in model.named_modules() if isinstance(each, Table)}
    # TorchRec wraps modules of its own, whose named_parameters refuses remove_duplicate=False.
    if not found:
        return
    names = set(hidden_from_ddp(model))
    hidden = {p for name, p in model.named_parameters(remove_duplicate=False) if name in names}
    for path, table in found.items():
        if not hasattr(table, "weight") or table._parameter() in hidden:
            continue
        if isinstance(table, HashTable) and table._shard is None:
            raise TypeError(
                f"{path or 'the model'} is a hash table, whose rows DistributedDataParallel would "
                f"mix with those of other keys; {_USE_OURS}"
            )
        if table._peers().size > 1:
            raise TypeError(
                f"{path or 'the model'} is a sharded table, whose rows DistributedDataParallel "
                f"would overwrite with rank 0's; {_USE_OURS}"
            )
        if (
            table._shard is None
            and table.fused
            and table.sparse
            and table._parameter().requires_grad
        ):
            wrapper.register_forward_pre_hook(_refuse_training)


register_module_module_registration_hook(_check_wrapping)
