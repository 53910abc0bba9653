"""A table that gives a row for each id."""

import torch

from .._base.bags import UNPOOLED
from .._base.memory import Device
from .._table import UnpooledTable
from ._torch_table import LikeTorchs


class Embedding(UnpooledTable, LikeTorchs, torch.nn.Embedding):  # type: ignore[misc]
    """Looks up a row for each id: ``torch.nn.Embedding``, with its initialisation and state dict.

    ``padding_idx`` reads the stored row, which starts as zeros and gets no gradient. ``sparse``
    and ``fused`` are as for `EmbeddingBag`.

    >>> table = tsg.nn.Embedding.from_pretrained(torch.tensor([[1.0], [2.0], [4.0]]))
    >>> table(tsg.RaggedTensor.from_list([[2, 0], [], [1]])).to_list()
    [[[4.0], [1.0]], [], [[2.0]]]
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        *,
        padding_idx: int | None = None,
        sparse: bool = True,
        fused: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(
            num_embeddings, embedding_dim, padding_idx=padding_idx, sparse=sparse, fused=fused
        )
        self.mode = UNPOOLED
        self._start(device, dtype)
