"""Defines the benchmark's tables and batches."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

import torch_sparsegrad as tsg

BATCHES = 8


class Batch(NamedTuple):
    ids: Tensor
    offsets: Tensor  # includes the end of the last bag
    grad: Tensor


@dataclass(frozen=True)
class Workload:
    name: str
    rows: int
    width: int
    bags: int
    bag_size: int
    ragged: bool  # if true, bag lengths are uniform in 1 .. 2 * bag_size - 1
    mode: str
    ids: str = "zipf"  # or "uniform", "same", or the path of a click log
    dtype: torch.dtype = torch.float32

    def scaled(self, bags: int = 1, rows: int = 1) -> "Workload":
        return replace(self, bags=self.bags * bags, rows=self.rows * rows)

    def batches(self, device: str = "cpu", seed: int = 0) -> list[Batch]:
        random = torch.Generator().manual_seed(seed)
        lengths = torch.full((BATCHES, self.bags), self.bag_size)
        if self.ragged:
            lengths.random_(1, 2 * self.bag_size, generator=random)
        all_ids = self._draw_ids(int(lengths.sum()), random).split(lengths.sum(1).tolist())
        return [
            Batch(
                ids.clone().to(device),
                torch.cat([each.new_zeros(1), each.cumsum(0)]).to(device),
                torch.randn(self.bags, self.width, generator=random).to(device, self.dtype),
            )
            for ids, each in zip(all_ids, lengths, strict=True)
        ]

    def _draw_ids(self, count: int, random: torch.Generator) -> Tensor:
        if self.ids == "uniform":
            return torch.randint(self.rows, (count,), generator=random)
        if self.ids == "same":
            return torch.full((count,), self.rows // 3)
        if self.ids != "zipf":
            logged = click_ids(Path(self.ids), self.rows)[0]
            return logged.flatten()[torch.arange(count) % logged.numel()]
        mass = torch.arange(1, self.rows + 1, dtype=torch.float64).pow_(-1.05).cumsum_(0)
        draws = torch.rand(count, dtype=torch.float64, generator=random) * mass[-1]
        return torch.randperm(self.rows, generator=random)[torch.searchsorted(mass, draws)]


WIDE = Workload("wide", 2**24, 1, 16_384, 39, False, "sum")
ONEHOT = Workload("onehot", 2**22, 16, 106_496, 1, False, "sum")
POOLED = Workload("pooled", 2**21, 64, 8_192, 32, True, "mean")
UNIFORM = Workload("uniform", 2**20, 128, 4_096, 32, True, "mean", "uniform")
SMALL = Workload("small", 2**17, 16, 64, 8, True, "mean")
ODD = Workload("odd", 2**21, 50, 8_192, 32, True, "mean", dtype=torch.bfloat16)
LARGE = (WIDE, ONEHOT, POOLED, UNIFORM)


def click_ids(log: Path, rows: int) -> tuple[Tensor, Tensor]:
    """Returns the ids and labels of a log in Criteo's format. Each example gets a bias id too."""
    (batch,) = tsg.data.read(log, 2**31, label="label")
    kinds = {"I": tsg.features.Number(), "C": tsg.features.Category()}
    features: Any = {name: kinds[name[0]] for name in batch.columns[1:]}
    ids = tsg.features.Encoder(features, rows).fit(batch)(batch).values.view(len(batch), -1)
    return torch.nn.functional.pad(ids, [0, 1], value=rows - 1), batch.labels


def click_workload(log: Path) -> Workload:
    """Returns a workload of Criteo's 39 columns and the bias, hashed as the command hashes them."""
    return Workload("clicks", 2**20, 1, 4_096, 40, False, "sum", str(log))
