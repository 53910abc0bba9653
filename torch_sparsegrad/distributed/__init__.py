"""Tables sharded over the ranks of torch.distributed. Id ``i`` lives on rank ``i % world``."""

from .._base.shards import local_shards
from .._checkpoint import load, load_for_serving, save
from . import _exit, _foreign  # noqa: F401
from ._csr import (
    sparse_dense_matmul_grad_with_adagrad_and_csr_input,
    sparse_dense_matmul_grad_with_adagrad_and_csr_input_,
    sparse_dense_matmul_grad_with_adam_and_csr_input,
    sparse_dense_matmul_grad_with_adam_and_csr_input_,
    sparse_dense_matmul_grad_with_ftrl_and_csr_input,
    sparse_dense_matmul_grad_with_ftrl_and_csr_input_,
    sparse_dense_matmul_grad_with_sgd_and_csr_input,
    sparse_dense_matmul_grad_with_sgd_and_csr_input_,
    sparse_dense_matmul_with_csr_input,
)
from ._data_parallel import data_parallel
from ._even import even
from ._modules import ShardedEmbeddingBag, ShardedEmbeddingBagCollection
from ._shard import shard
from ._trainers import lightning_strategy, shard_for_accelerate

__all__ = [
    "ShardedEmbeddingBag",
    "ShardedEmbeddingBagCollection",
    "data_parallel",
    "even",
    "lightning_strategy",
    "load",
    "load_for_serving",
    "local_shards",
    "save",
    "shard",
    "shard_for_accelerate",
    "sparse_dense_matmul_grad_with_adagrad_and_csr_input",
    "sparse_dense_matmul_grad_with_adagrad_and_csr_input_",
    "sparse_dense_matmul_grad_with_adam_and_csr_input",
    "sparse_dense_matmul_grad_with_adam_and_csr_input_",
    "sparse_dense_matmul_grad_with_ftrl_and_csr_input",
    "sparse_dense_matmul_grad_with_ftrl_and_csr_input_",
    "sparse_dense_matmul_grad_with_sgd_and_csr_input",
    "sparse_dense_matmul_grad_with_sgd_and_csr_input_",
    "sparse_dense_matmul_with_csr_input",
]
