"""Tables for any int64 keys."""

import torch

from .._base.bags import UNPOOLED
from .._base.memory import Device
from .._tables.hash_table import HashTable
from .._tables.table import UnpooledTable


class HashEmbeddingBag(HashTable):
    """An `EmbeddingBag` for any int64 keys, each of which gets one of ``max_rows`` rows.

    A lookup in training mode, with gradients on, gives rows to new keys. Any other lookup only
    reads. A key without a row reads as zeros, counts in a mean, and has no gradient.
    ``embedding_dim``, ``mode``, ``include_last_offset`` and ``fused`` are as for `EmbeddingBag`.

    Args:
        max_rows: The largest number of keys that the table can hold.
        init_std: The standard deviation of the normal distribution from which new rows are drawn.
        padding_key: Entries equal to this key are skipped, and do not count in a mean.
        min_count: How often a key must occur in training lookups before it gets a row.
        counter_bytes: The memory for counting occurrences, by default ``8 * max_rows``. The counts
            are approximate: they may admit a key early, but never late.
        seed: A new row's values depend only on this and the key. By default it is drawn from
            torch's generator.
        when_full: What a training lookup does if its new keys do not all fit. ``"raise"`` raises,
            and changes nothing. ``"skip"`` leaves the keys that do not fit without a row, and adds
            their entries to ``num_refused``.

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
