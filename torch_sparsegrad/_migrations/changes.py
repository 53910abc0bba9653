"""Changes of format 1, which have one digest of the whole model, and entries by name."""

import hashlib
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from .._base.library import ops
from ..nn._parts import PRECISIONS, Part
from ..nn._tracker import sealed_changes

_BYTES_AT_ONCE = 1 << 24


def _digest(*facts: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(facts).encode()).digest()[:8], "little", signed=True)


def _describe(tensors: Mapping[str, Tensor]) -> list[object]:
    described: list[object] = []
    for name, tensor in sorted(tensors.items()):
        described += name, list(tensor.shape), str(tensor.dtype)
        flat = tensor.detach().cpu().reshape(-1).contiguous()
        for part in flat.view(torch.uint8).split(_BYTES_AT_ONCE):
            splits = torch.tensor([0, len(part)], device="cpu")
            described.append(ops.fingerprint(part, splits).item())
    return described


def upgrade_changes(parts: Sequence[Part], changes: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Checks changes of format 1 against a model's `parts`, and returns them in today's format.

    The check reads the whole model, to compute its digest.
    """
    rest = {name: tensor for name, tensor in changes.items() if name != "header"}
    *facts, seal = changes["header"].flatten().tolist()
    if len(facts) != 3 or seal != _digest(facts, _describe(rest)):
        raise ValueError(
            "the changes are damaged: a part of them is missing or altered; copy them again"
        )
    if any(part.holding().row_format for part in parts):
        raise ValueError(
            "the changes have format 1, which has no digests for quantised tables. Apply them to "
            "the model in its own type, and then compact that"
        )
    digests = [int(part.digest()) for part in parts]
    totals = [(p.name, p.describe(), n) for p, n in zip(parts, digests, strict=True) if p.stores]
    own = _digest(totals, _describe({part.name: part.like for part in parts if not part.stores}))
    if own != facts[1]:
        raise ValueError(
            "served has these changes already"
            if own == facts[2]
            else "served is not the model that these changes start from: they are out of order, or "
            "of another model"
        )
    numbers = {part.name: i for i, part in enumerate(parts)}
    renamed = {}
    for key, tensor in rest.items():
        field, _, name = key.partition("/")
        renamed[f"{field}/{numbers[name]}"] = tensor
    as_now = [[digest] * len(PRECISIONS) for digest in digests]
    return sealed_changes(renamed, parts, as_now, as_now)
