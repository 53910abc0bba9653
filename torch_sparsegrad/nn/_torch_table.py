"""What our subclasses of torch's two tables share."""

from typing import Any

import torch
from torch import Tensor
from typing_extensions import Self

from .._base.memory import Device
from .._table import Table, require_matrix


class LikeTorchs(Table):
    """It goes before torch's class among the bases, which initialises and describes the table."""

    def _start(self, device: Device, dtype: torch.dtype | None) -> None:
        self.max_norm, self.norm_type, self.scale_grad_by_freq = None, 2.0, False
        self._allocate(device, dtype)
        self.reset_parameters()  # type: ignore[operator]

    @classmethod
    def from_pretrained(cls, embeddings: Tensor, freeze: bool = True, **options: Any) -> Self:
        """A table that shares the memory of ``embeddings``. ``options`` are the constructor's."""
        require_matrix("embeddings", embeddings)
        embeddings = embeddings.to(device=options.get("device"), dtype=options.get("dtype"))
        options |= {"device": "meta", "dtype": embeddings.dtype}
        table = cls(*embeddings.shape, **options)
        table.weight = torch.nn.Parameter(embeddings.detach(), requires_grad=not freeze)
        return table

    def extra_repr(self) -> str:
        return super().extra_repr() + (", fused=True" if self.fused else "")
