"""A table that pools the rows of each bag."""

import torch

from .._base.memory import Device
from ._torch_table import LikeTorchs


class EmbeddingBag(LikeTorchs, torch.nn.EmbeddingBag):  # type: ignore[misc]
    """Pools rows of a table: ``torch.nn.EmbeddingBag``, with its initialisation and state dict.

    ``mode`` is ``"sum"``, ``"mean"`` or ``"sqrt_n"``. With weights ``u``, the last two divide by
    ``sum(u)`` and ``sqrt(sum(u ** 2))``. An empty bag, or a zero divisor, gives zeros. Entries
    equal to ``padding_idx`` count for nothing.

    ``weight.grad`` is a sparse COO tensor of distinct rows, or dense if not ``sparse``. With
    ``fused`` it is a deferred gradient, which `optim`'s optimizers sum and apply in one kernel.

    >>> bag = tsg.nn.EmbeddingBag.from_pretrained(torch.tensor([[1.0], [2.0], [4.0]]))
    >>> bag(torch.tensor([0, 1, 2]), torch.tensor([0, 2, 2])).tolist()
    [[1.5], [0.0], [4.0]]
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        *,
        mode: str = "mean",
        padding_idx: int | None = None,
        include_last_offset: bool = False,
        sparse: bool = True,
        fused: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(
            num_embeddings, embedding_dim, mode, padding_idx, include_last_offset, sparse, fused
        )
        self._start(device, dtype)
