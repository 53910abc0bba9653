"""Tables for any int64 keys."""

import torch

from .._base.bags import UNPOOLED
from .._base.memory import Device
from .._tables.hash_table import HashTable
from .._tables.table import UnpooledTable


class HashEmbeddingBag(HashTable):
    """An `EmbeddingBag` for any int64 keys, each of which gets one of ``max_rows`` rows.

    A lookup in training mode, with gradients on, gives a row to each key that has now occurred
    ``min_count`` times. The row is normal with deviation ``init_std``, and depends on ``seed`` and
    the key alone. Any other lookup only reads. A key without a row reads as zeros, counts in a
    mean, and has no gradient. Entries equal to ``padding_key`` count for nothing.

    The counts take ``counter_bytes``, by default ``8 * max_rows``, and may let a key in early, but
    never late. A training lookup whose new keys do not all fit raises, and changes nothing. With
    ``when_full="skip"`` those that do not fit stay without a row, and add to ``num_refused``.

    >>> table = tsg.nn.HashEmbeddingBag(1000, 4, init_std=0.1, min_count=2)
    >>> table(torch.tensor([[-7, 2**60, -7]])).shape, table.items()[0].tolist()
    (torch.Size([1, 4]), [-7])
    """

    def __init__(
        self,
        max_rows: int,
        embedding_dim: int,
        *,
        init_std: float,
        mode: str = "mean",
        padding_key: int | None = None,
        min_count: int = 1,
        counter_bytes: int | None = None,
        seed: int | None = None,
        include_last_offset: bool = False,
        fused: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
        when_full: str = "raise",
    ) -> None:
        self._start(locals())


class HashEmbedding(UnpooledTable, HashTable):
    """An `Embedding` for any int64 keys, with the options and methods of `HashEmbeddingBag`.

    A key without a row reads as zeros, and so does ``padding_key``.

    >>> table = tsg.nn.HashEmbedding(1000, 4, init_std=0.1, padding_key=0)
    >>> table(torch.tensor([[2**60, -7, 0]])).shape, table.num_keys
    (torch.Size([1, 3, 4]), 2)
    """

    def __init__(
        self,
        max_rows: int,
        embedding_dim: int,
        *,
        init_std: float,
        padding_key: int | None = None,
        min_count: int = 1,
        counter_bytes: int | None = None,
        seed: int | None = None,
        fused: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
        when_full: str = "raise",
    ) -> None:
        self._start(locals())
        self.mode = UNPOOLED
