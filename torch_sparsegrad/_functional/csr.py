"""TensorFlow's SparseCore ops, for one replica."""

from inspect import Signature

from torch import Tensor

from .._base.library import ops
from .._base.torch_internals import script_as_op
from . import csr_updates
from .csr_updates import Function, UpdateOp, publish

_IN_PLACE = """Updates the table and any state in place, and returns None.

The arguments are those of the function without the final underscore. Only the rows that occur in
the input are written, and none if it raises.
"""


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

    The four arrays and the number of minibatches come from `sparsecore.convert_to_csr`.
    ``embedding_table`` is the replica's ``[rows, dim]`` part of the result of
    `sparsecore.shard_table`. Both must have been made with this ``num_sparsecores_per_device``.
    ``input_size`` is the number of samples. The table's gradient is dense; the gains have none.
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
    """Applies FTRL to each row that occurs. Returns the new table, accumulator and linear.

    It copies all three, so train with the in-place form. The packed input, the table and the two
    counts are as for `sparse_dense_matmul_with_csr_input`, and ``activation_gradients`` is the
    ``[input_size, dim]`` gradient of that function's result. ``accumulator`` and ``linear`` have
    the table's shape. ``learning_rate`` is a tensor of one element, and may stay on the CPU.
    ``table_name`` appears in errors. The other arguments are the settings of `optim.FTRL`, under
    TensorFlow's names.
    """,
)

(
    sparse_dense_matmul_grad_with_sgd_and_csr_input,
    sparse_dense_matmul_grad_with_sgd_and_csr_input_,
) = _pair(
    csr_updates.SGD,
    """Applies ``w -= learning_rate * g`` to each row that occurs. Returns the new table.

    The arguments are as for `sparse_dense_matmul_grad_with_ftrl_and_csr_input`.
    """,
)

(
    sparse_dense_matmul_grad_with_adagrad_and_csr_input,
    sparse_dense_matmul_grad_with_adagrad_and_csr_input_,
) = _pair(
    csr_updates.ADAGRAD,
    """Applies Adagrad to each row that occurs. Returns the new table and accumulator.

    The arguments are as for `sparse_dense_matmul_grad_with_ftrl_and_csr_input`. There is no
    epsilon: where the accumulator is still zero, the weight does not change.
    """,
)

(
    sparse_dense_matmul_grad_with_adam_and_csr_input,
    sparse_dense_matmul_grad_with_adam_and_csr_input_,
) = _pair(
    csr_updates.ADAM,
    """Applies Adam to each row that occurs. Returns the new table, momenta and velocity.

    ``momenta`` and ``velocity`` are the first and second moments. They have the table's shape, and
    decay by ``beta1`` and ``beta2``. There is no bias correction. The denominator is
    ``sqrt(velocity + epsilon ** 2)`` with ``use_sum_inside_sqrt``, or else
    ``sqrt(velocity) + epsilon``. Where it is 0, the weight does not change. The other arguments are
    as for `sparse_dense_matmul_grad_with_ftrl_and_csr_input`.
    """,
)
