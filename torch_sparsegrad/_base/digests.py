"""Checksums of named tensors, as csrc/serving/named_tensors.h defines them."""

from collections.abc import Mapping

import torch
from torch import Tensor

from .library import serving_services


def as_bytes(text: str) -> Tensor:
    data = bytearray(text.encode(errors="backslashreplace"))
    if not data:
        return torch.empty(0, dtype=torch.uint8, device="cpu")
    return torch.frombuffer(data, dtype=torch.uint8)


def digest_of(tensors: Mapping[str, Tensor], facts: str | None = None) -> int:
    named = {**tensors, **({} if facts is None else {"facts": as_bytes(facts)})}
    return serving_services.digest(list(named), [each.detach() for each in named.values()])


def seal(tensors: dict[str, Tensor], header: str, version: int) -> dict[str, Tensor]:
    """Returns `tensors` plus an entry named `header`, with `version` and their digest."""
    return tensors | {header: torch.tensor([version, digest_of(tensors)], device="cpu")}
