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
    """Row ``s`` of the result is the sum of ``data[indices[j]]`` over ``segment_ids[j] == s``.

    ``segment_ids`` is sorted. The result has ``num_segments`` rows, by default one more than the
    last id, and an empty segment gives zeros. With ``sparse_gradient``, a leaf ``data`` gets a
    sparse COO gradient of distinct, ascending rows.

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
    """`sparse_segment_sum`, divided by each segment's length."""
    announce_lookup(data, sparse_gradient)
    return ops.sparse_segment_mean(data, indices, segment_ids, num_segments, sparse_gradient)


def sparse_segment_sqrt_n(
    data: Tensor,
    indices: Tensor,
    segment_ids: Tensor,
    num_segments: int | None = None,
    sparse_gradient: bool = False,
) -> Tensor:
    """`sparse_segment_sum`, divided by the square root of each segment's length."""
    announce_lookup(data, sparse_gradient)
    return ops.sparse_segment_sqrt_n(data, indices, segment_ids, num_segments, sparse_gradient)


def sparse_segment_sum_grad(
    grad: Tensor, indices: Tensor, segment_ids: Tensor, output_dim0: int
) -> Tensor:
    """The dense gradient of `sparse_segment_sum`. ``segment_ids`` need not be sorted."""
    return ops.sparse_segment_sum_grad(grad, indices, segment_ids, output_dim0)


def sparse_segment_sum_grad_v2(
    grad: Tensor, indices: Tensor, segment_ids: Tensor, dense_output_dim0: int
) -> tuple[Tensor, Tensor]:
    """The rows of `sparse_segment_sum_grad` that ``indices`` names, and their sorted indices."""
    return ops.sparse_segment_sum_grad_v2(grad, indices, segment_ids, dense_output_dim0)


def sparse_segment_mean_grad(
    grad: Tensor, indices: Tensor, segment_ids: Tensor, output_dim0: int
) -> Tensor:
    """The dense gradient of `sparse_segment_mean`. ``segment_ids`` need not be sorted."""
    return ops.sparse_segment_mean_grad(grad, indices, segment_ids, output_dim0)


def sparse_segment_mean_grad_v2(
    grad: Tensor, indices: Tensor, segment_ids: Tensor, dense_output_dim0: int
) -> tuple[Tensor, Tensor]:
    """The rows of `sparse_segment_mean_grad` that ``indices`` names, and their sorted indices."""
    return ops.sparse_segment_mean_grad_v2(grad, indices, segment_ids, dense_output_dim0)


def sparse_segment_sqrt_n_grad(
    grad: Tensor, indices: Tensor, segment_ids: Tensor, output_dim0: int
) -> Tensor:
    """The dense gradient of `sparse_segment_sqrt_n`. ``segment_ids`` need not be sorted."""
    return ops.sparse_segment_sqrt_n_grad(grad, indices, segment_ids, output_dim0)


def sparse_segment_sqrt_n_grad_v2(
    grad: Tensor, indices: Tensor, segment_ids: Tensor, dense_output_dim0: int
) -> tuple[Tensor, Tensor]:
    """The rows of `sparse_segment_sqrt_n_grad` that ``indices`` names, and their sorted indices."""
    return ops.sparse_segment_sqrt_n_grad_v2(grad, indices, segment_ids, dense_output_dim0)
