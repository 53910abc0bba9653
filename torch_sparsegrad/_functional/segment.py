"""TensorFlow's sparse segment reductions."""

from torch import Tensor

from .._base.library import ops
from .._gradient.forms import announce_lookup


def sparse_segment_sum(
    data: Tensor,
    indices: Tensor,
    segment_ids: Tensor,
    num_segments: int | None = None,
    sparse_gradient: bool = False,
) -> Tensor:
    """Sums rows of ``data`` by segment, and returns ``[num_segments, *data.shape[1:]]``.

    Row ``s`` of the result is the sum of ``data[indices[j]]`` over ``segment_ids[j] == s``.
    ``indices`` and ``segment_ids`` are integer vectors of one length, and ``segment_ids`` is
    sorted. ``num_segments`` is by default one more than the last segment id. An empty segment gives
    zeros. With ``sparse_gradient``, a leaf ``data`` gets a sparse COO gradient of distinct,
    ascending rows.

    >>> data = torch.tensor([[1.0], [2.0], [4.0]])
    >>> tsg.sparse_segment_sum(data, torch.tensor([0, 2, 1]), torch.tensor([0, 0, 2])).tolist()
    [[5.0], [0.0], [2.0]]
    """
    announce_lookup(data, sparse_gradient)
    return ops.sparse_segment_sum(data, indices, segment_ids, num_segments, sparse_gradient)


def sparse_segment_mean(
    data: Tensor,
    indices: Tensor,
    segment_ids: Tensor,
    num_segments: int | None = None,
    sparse_gradient: bool = False,
) -> Tensor:
    """Returns `sparse_segment_sum` of these arguments, divided by each segment's length."""
    announce_lookup(data, sparse_gradient)
    return ops.sparse_segment_mean(data, indices, segment_ids, num_segments, sparse_gradient)


def sparse_segment_sqrt_n(
    data: Tensor,
    indices: Tensor,
    segment_ids: Tensor,
    num_segments: int | None = None,
    sparse_gradient: bool = False,
) -> Tensor:
    """Returns `sparse_segment_sum`, divided by the square root of each segment's length."""
    announce_lookup(data, sparse_gradient)
    return ops.sparse_segment_sqrt_n(data, indices, segment_ids, num_segments, sparse_gradient)


def sparse_segment_sum_grad(
    grad: Tensor, indices: Tensor, segment_ids: Tensor, output_dim0: int
) -> Tensor:
    """Returns the dense gradient of `sparse_segment_sum` with respect to ``data``.

    ``grad`` is the gradient of that function's result, and ``output_dim0`` is the number of rows of
    ``data``. The result is ``[output_dim0, *grad.shape[1:]]``. ``segment_ids`` need not be sorted.
    """
    return ops.sparse_segment_sum_grad(grad, indices, segment_ids, output_dim0)


def sparse_segment_sum_grad_v2(
    grad: Tensor, indices: Tensor, segment_ids: Tensor, dense_output_dim0: int
) -> tuple[Tensor, Tensor]:
    """Returns `sparse_segment_sum_grad` in sparse form, as ``(values, rows)``.

    ``rows`` has the ``n`` distinct ``indices`` in ascending order, and ``values`` is
    ``[n, *grad.shape[1:]]``. ``dense_output_dim0`` is the number of rows of ``data``.
    """
    return ops.sparse_segment_sum_grad_v2(grad, indices, segment_ids, dense_output_dim0)


def sparse_segment_mean_grad(
    grad: Tensor, indices: Tensor, segment_ids: Tensor, output_dim0: int
) -> Tensor:
    """Returns the dense gradient of `sparse_segment_mean`, as `sparse_segment_sum_grad` does."""
    return ops.sparse_segment_mean_grad(grad, indices, segment_ids, output_dim0)


def sparse_segment_mean_grad_v2(
    grad: Tensor, indices: Tensor, segment_ids: Tensor, dense_output_dim0: int
) -> tuple[Tensor, Tensor]:
    """Returns `sparse_segment_mean_grad` in the sparse form of `sparse_segment_sum_grad_v2`."""
    return ops.sparse_segment_mean_grad_v2(grad, indices, segment_ids, dense_output_dim0)


def sparse_segment_sqrt_n_grad(
    grad: Tensor, indices: Tensor, segment_ids: Tensor, output_dim0: int
) -> Tensor:
    """Returns the dense gradient of `sparse_segment_sqrt_n`, as `sparse_segment_sum_grad` does."""
    return ops.sparse_segment_sqrt_n_grad(grad, indices, segment_ids, output_dim0)


def sparse_segment_sqrt_n_grad_v2(
    grad: Tensor, indices: Tensor, segment_ids: Tensor, dense_output_dim0: int
) -> tuple[Tensor, Tensor]:
    """Returns `sparse_segment_sqrt_n_grad` in the sparse form of `sparse_segment_sum_grad_v2`."""
    return ops.sparse_segment_sqrt_n_grad_v2(grad, indices, segment_ids, dense_output_dim0)
