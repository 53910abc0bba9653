"""This package's subclasses of torch.nn.EmbeddingBag and torch.nn.Embedding."""

from typing import Any

import torch
from torch import Tensor
from typing_extensions import Self

from .._base.bags import UNPOOLED, Bags
from .._base.library import ops
from .._base.memory import Device
from .._tables.table import Table, UnpooledTable, require_matrix


class PlainTable(Table):
    """The base of the tables in which id `i` is row `i`.

    A subclass lists torch's class after this one, and so gets torch's initialisation and repr.
    """

    def _start(self, device: Device, dtype: torch.dtype | None) -> None:
        self.max_norm, self.norm_type, self.scale_grad_by_freq = None, 2.0, False
        self._allocate(device, dtype)
        self.reset_parameters()

    @classmethod
    def from_pretrained(cls, embeddings: Tensor, freeze: bool = True, **options: Any) -> Self:
        """Returns a table that shares the memory of ``embeddings``, a ``[rows, dim]`` matrix.

        With ``freeze`` the table does not train. ``options`` are the constructor's; a different
        ``device`` or ``dtype`` among them makes a copy.
        """
        require_matrix("embeddings", embeddings)
        embeddings = embeddings.to(device=options.get("device"), dtype=options.get("dtype"))
        options |= {"device": "meta", "dtype": embeddings.dtype}
        table = cls(*embeddings.shape, **options)
        table.weight = torch.nn.Parameter(embeddings.detach(), requires_grad=not freeze)
        return table

    def reset_parameters(self) -> None:
        """Redraws the rows from the standard normal distribution. Scale them for another spread."""
        if self._shard is None:
            return super().reset_parameters()  # type: ignore[misc]
        return self._shard.draw(self)

    @torch.no_grad()
    def full_weight(self) -> Tensor:
        """Returns a copy of the whole table, ``[num_embeddings, embedding_dim]``.

        On a sharded table it is a collective, and the whole table must fit in each rank's memory.
        """
        peers, weight = self._peers(), self._store().weight
        self._together("full_weight()", self._require_declared_shape)
        full = weight.new_empty(self.num_embeddings, self.embedding_dim)
        counts = [len(range(rank, self.num_embeddings, peers.size)) for rank in range(peers.size)]
        for rank, rows in enumerate(peers.gather_rows(weight, counts)):
            full[rank :: peers.size] = rows
        return full

    def extra_repr(self) -> str:
        return super().extra_repr() + self._describe_options()


class EmbeddingBag(PlainTable, torch.nn.EmbeddingBag):  # type: ignore[misc]
    """Pools rows of a table: ``torch.nn.EmbeddingBag``, with its initialisation and state dict.

    The table has ``num_embeddings`` rows of ``embedding_dim`` values. An empty bag, or a zero
    divisor, gives zeros.

    Args:
        mode: ``"sum"``, ``"mean"`` or ``"sqrt_n"``. With per-sample weights ``u``, which are 1 by
            default, the last two divide the sum by ``sum(u)`` and ``sqrt(sum(u ** 2))``.
        padding_idx: Entries equal to this id are skipped, and do not count in a divisor.
        include_last_offset: Whether ``offsets`` ends with the end of the last bag, as in CSR.
        sparse: Whether ``weight.grad`` is a sparse COO tensor of distinct rows, and not dense.
        fused: Makes ``weight.grad`` a deferred gradient, which holds the ids and the output's
            gradient. The optimizers in `optim` sum and apply it in one kernel.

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


class Embedding(UnpooledTable, PlainTable, torch.nn.Embedding):  # type: ignore[misc]
    """Looks up a row for each id: ``torch.nn.Embedding``, with its initialisation and state dict.

    The table has ``num_embeddings`` rows of ``embedding_dim`` values. The id ``padding_idx`` reads
    its stored row, which starts as zeros and gets no gradient. ``sparse`` and ``fused`` are as for
    `EmbeddingBag`.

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

    def _rows_of(self, ids: Tensor) -> Tensor:
        return self._pool(self._parse(ids, None, None))

    def _public_op(self, weight: Tensor, bags: Bags) -> Tensor:
        return ops.embedding(weight, bags.ids, bags.padding_idx, self.sparse)
