"""One embedding table."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .. import _registry
from .._memory import empty_table
from .._ops.lookup import embedding_bag
from .._ops.table_gradient import announce_lookup
from .._ragged.tensor import MaybeRagged
from .._torch_internals import tracing_state
from ._bags import check_table_options, plain_bags, require_matrix

if TYPE_CHECKING:
    from typing_extensions import Self


def is_eager() -> bool:
    """Whether no compiler or tracer needs to see the op itself."""
    return not torch.compiler.is_compiling() and tracing_state() is None


class EmbeddingBag(torch.nn.EmbeddingBag):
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

    def __new__(cls, *args: Any, **kwargs: Any) -> "Self":
        table = super().__new__(cls)
        _registry.tables.add(table)
        return table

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
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        check_table_options(num_embeddings, embedding_dim, mode, padding_idx, sparse, fused, dtype)
        super().__init__(
            num_embeddings,
            embedding_dim,
            mode=mode,
            sparse=sparse,
            include_last_offset=include_last_offset,
            padding_idx=padding_idx,
            _weight=empty_table((num_embeddings, embedding_dim), dtype, device),
        )
        self.fused = fused
        self.reset_parameters()

    @classmethod
    def from_pretrained(  # type: ignore[override]
        cls, embeddings: Tensor, *, freeze: bool = True, **options: Any
    ) -> "Self":
        """A table that shares the memory of ``embeddings``. ``options`` are the constructor's."""
        require_matrix("embeddings", embeddings)
        embeddings = embeddings.to(
            device=options.pop("device", None), dtype=options.pop("dtype", None)
        )
        table = cls(*embeddings.shape, device="meta", dtype=embeddings.dtype, **options)
        table.weight = torch.nn.Parameter(embeddings.detach(), requires_grad=not freeze)
        return table

    def forward(
        self,
        input: MaybeRagged,
        offsets: Tensor | None = None,
        per_sample_weights: MaybeRagged | None = None,
    ) -> Tensor:
        """Returns ``[bags, embedding_dim]``.

        ``input`` is a vector of ids with ``offsets``, a matrix with one bag a row, or a one-level
        ragged or jagged tensor. ``per_sample_weights`` is shaped like it, and has a gradient.
        """
        closed = self.include_last_offset
        table = self.weight
        if not torch.jit.is_scripting():
            bags = plain_bags(input, offsets, per_sample_weights, closed)
            input, offsets, per_sample_weights, closed = bags
            if is_eager():
                return embedding_bag(
                    table, *bags[:3], self.mode, closed, self.padding_idx, self.sparse, self.fused
                )
            announce_lookup(table, self.sparse, self.fused)
        return torch.ops.torch_sparsegrad.embedding_bag(
            table,
            input,
            offsets,
            per_sample_weights,
            self.mode,
            closed,
            self.padding_idx,
            self.sparse,
        )

    def extra_repr(self) -> str:
        return super().extra_repr() + (", fused=True" if self.fused else "")
