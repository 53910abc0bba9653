"""TensorFlow's SparseCore ops, for one replica."""

from inspect import Signature

from torch import Tensor

from .._base.library import ops
from .._base.torch_internals import script_as_op
from . import csr_updates
from .csr_updates import Function, UpdateOp, publish

_IN_PLACE = "The same step in place. It touches only the rows that occur, and none after an error."


def sparse_dense_matmul_with_csr_input(
    row_pointers: Tensor,
    sorted_sample_ids: Tensor,
    sorted_token_ids: Tensor,
    sorted_gains: Tensor,
    embedding_table: Tensor,
    num_minibatches_per_physical_sparse_core: int,
    input_size: int,
    *,
    num_sparsecores_per_device: int,
) -> Tensor:
    """Looks up one replica's packed input, and returns ``[input_size, dim]`` activations.

    The four arrays come from `sparsecore.convert_to_csr`, and the table from
    `sparsecore.shard_table`. The table's gradient is dense; the gains have none.
    """
    arrays = row_pointers, sorted_sample_ids, sorted_token_ids, sorted_gains
    sizes = num_minibatches_per_physical_sparse_core, input_size
    return ops.sparse_dense_matmul_with_csr_input(
        *arrays, embedding_table, *sizes, num_sparsecores_per_device=num_sparsecores_per_device
    )


def _function(update: UpdateOp, doc: str, in_place: bool = False) -> Function:
    name = f"{update.name}_" if in_place else update.name
    op = getattr(ops, name)

    def call(*args: object, **kwargs: object) -> object:
        return op(*args, **kwargs)

    script_as_op(call, f"torch_sparsegrad::{name}")
    return publish(call, __name__, name, Signature(update.parameters), doc)


def _pair(update: UpdateOp, doc: str) -> tuple[Function, Function]:
    return _function(update, doc), _function(update, _IN_PLACE, in_place=True)


(
    sparse_dense_matmul_grad_with_ftrl_and_csr_input,
    sparse_dense_matmul_grad_with_ftrl_and_csr_input_,
) = _pair(
    csr_updates.FTRL,
    """One FTRL step on every row that occurs. Returns the new table, accumulator and linear.

    It copies all three, so train with the in-place form. ``learning_rate`` has one element, and
    may stay on the CPU. ``table_name`` appears in errors.
    """,
)

(
    sparse_dense_matmul_grad_with_sgd_and_csr_input,
    sparse_dense_matmul_grad_with_sgd_and_csr_input_,
) = _pair(
    csr_updates.SGD,
    """As the FTRL op, with ``w -= learning_rate * g``. Returns the new table.""",
)

(
    sparse_dense_matmul_grad_with_adagrad_and_csr_input,
    sparse_dense_matmul_grad_with_adagrad_and_csr_input_,
) = _pair(
    csr_updates.ADAGRAD,
    """As the FTRL op, with Adagrad. Returns the new table and accumulator.

    It has no epsilon. Where the accumulator is still zero, the weight stays.
    """,
)

(
    sparse_dense_matmul_grad_with_adam_and_csr_input,
    sparse_dense_matmul_grad_with_adam_and_csr_input_,
) = _pair(
    csr_updates.ADAM,
    """As the FTRL op, with Adam. Returns the new table, momenta and velocity.

    It has no bias correction. The denominator is ``sqrt(velocity + epsilon ** 2)`` with
    ``use_sum_inside_sqrt``, or else ``sqrt(velocity) + epsilon``. Where it is 0, the weight stays.
    """,
)
