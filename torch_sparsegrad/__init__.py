"""Sparse embedding training for PyTorch, with TensorFlow's numbers."""

from ._base.library import library_path  # isort: skip  (it checks torch's version first)

from . import _migrations, data, distributed, features, metrics, nn, optim, serving, sparsecore  # noqa: F401
from ._errors import check_errors, deferred_errors
from ._functional.csr import (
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
from ._functional.segment import (
    sparse_segment_mean,
    sparse_segment_mean_grad,
    sparse_segment_mean_grad_v2,
    sparse_segment_sqrt_n,
    sparse_segment_sqrt_n_grad,
    sparse_segment_sqrt_n_grad_v2,
    sparse_segment_sum,
    sparse_segment_sum_grad,
    sparse_segment_sum_grad_v2,
)
from ._indexed_slices import IndexedSlices, gather
from ._ragged.tensor import RaggedTensor
from ._ragged.variant import (
    map_rows,
    ragged_tensor_from_variant,
    ragged_tensor_to_variant,
    ragged_tensor_to_variant_gradient,
)

__version__ = "0.1.0"

__all__ = [
    "IndexedSlices",
    "RaggedTensor",
    "check_errors",
    "data",
    "deferred_errors",
    "distributed",
    "features",
    "gather",
    "library_path",
    "map_rows",
    "metrics",
    "nn",
    "optim",
    "ragged_tensor_from_variant",
    "ragged_tensor_to_variant",
    "ragged_tensor_to_variant_gradient",
    "serving",
    "sparse_dense_matmul_grad_with_adagrad_and_csr_input",
    "sparse_dense_matmul_grad_with_adagrad_and_csr_input_",
    "sparse_dense_matmul_grad_with_adam_and_csr_input",
    "sparse_dense_matmul_grad_with_adam_and_csr_input_",
    "sparse_dense_matmul_grad_with_ftrl_and_csr_input",
    "sparse_dense_matmul_grad_with_ftrl_and_csr_input_",
    "sparse_dense_matmul_grad_with_sgd_and_csr_input",
    "sparse_dense_matmul_grad_with_sgd_and_csr_input_",
    "sparse_dense_matmul_with_csr_input",
    "sparse_segment_mean",
    "sparse_segment_mean_grad",
    "sparse_segment_mean_grad_v2",
    "sparse_segment_sqrt_n",
    "sparse_segment_sqrt_n_grad",
    "sparse_segment_sqrt_n_grad_v2",
    "sparse_segment_sum",
    "sparse_segment_sum_grad",
    "sparse_segment_sum_grad_v2",
    "sparsecore",
]
