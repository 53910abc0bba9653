"""Tensors that each have some rows for every rank, as the one buffer that a collective takes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

_NOTHING = 0  # as a label. A negative one counts the parcels that a list at the start names.


class Parcel(NamedTuple):
    """The first `counts[0]` rows of `values` are for rank 0, and so on. The label is positive."""

    label: int
    values: Tensor
    counts: list[int]


class Bytes(NamedTuple):
    """The first `sizes[0]` of them are for rank 0, or from it, and so on."""

    data: Tensor
    sizes: list[int]

    @classmethod
    def of(cls, values: Tensor, counts: Sequence[int]) -> "Bytes":
        row = row_bytes(values)
        return cls(values.reshape(-1).view(torch.uint8), [count * row for count in counts])

    def split(self) -> Sequence[Tensor]:
        return self.data.split_with_sizes(self.sizes)

    def read(self, dtype: torch.dtype, device: torch.device, *shape: int) -> Tensor:
        return self.data.to(device).view(dtype).view(shape)

    def counts(self, item_bytes: int) -> list[int]:
        return [size // item_bytes for size in self.sizes]


def row_bytes(values: Tensor) -> int:
    return math.prod(values.shape[1:]) * values.itemsize


def interleave(parts: Sequence[Bytes]) -> Bytes:
    """Rank 0's bytes of each part, then rank 1's, and so on."""
    if len(parts) == 1:
        return parts[0]
    device = parts[-1].data.device
    pieces = [part._replace(data=part.data.to(device)).split() for part in parts]
    data = torch.cat([piece for of_rank in zip(*pieces, strict=True) for piece in of_rank])
    return Bytes(data, [sum(each) for each in zip(*(part.sizes for part in parts), strict=True)])


def sort_out(data: Tensor, contents: Sequence[Sequence[Sequence[int]]]) -> dict[int, Bytes]:
    """`contents` has the label and size of each piece of `data`, rank by rank."""
    places = [(rank, *piece) for rank, pieces in enumerate(contents) for piece in pieces]
    sizes = {label: [0] * len(contents) for _, label, _ in places}
    for rank, label, size in places:
        sizes[label][rank] += size
    if len(sizes) == 1:
        return {label: Bytes(data, each) for label, each in sizes.items()}
    found: dict[int, list[Tensor]] = {label: [] for label in sizes}
    pieces = data.split_with_sizes([size for _, _, size in places])
    for (_, label, _), piece in zip(places, pieces, strict=True):
        found[label].append(piece)
    return {label: Bytes(torch.cat(found[label]), sizes[label]) for label in sizes if label}


def pack(parcels: Sequence[Parcel], ranks: int, device: torch.device) -> tuple[int, Bytes]:
    """A label for all of them, and their bytes. One parcel alone is not copied."""
    if not parcels:
        return _NOTHING, Bytes(torch.empty(0, dtype=torch.uint8, device=device), [0] * ranks)
    parts = [Bytes.of(values, counts) for _, values, counts in parcels]
    if len(parts) == 1:
        return parcels[0].label, parts[0]
    labelled = list(zip(parcels, parts, strict=True))
    lists = [[(each.label, part.sizes[rank]) for each, part in labelled] for rank in range(ranks)]
    listed = Bytes.of(torch.tensor(lists, device="cpu"), [1] * ranks)
    return -len(parts), interleave([listed, *parts])


def unpack(labels: Sequence[int], packed: Bytes) -> dict[int, Bytes]:
    """By label. Each rank's were packed apart, and those with one label are joined."""
    list_bytes = [16 * max(0, -label) for label in labels]
    pairs: list[list[int]] = []
    if any(list_bytes):
        heads = [each[:size] for each, size in zip(packed.split(), list_bytes, strict=True)]
        pairs = torch.cat(heads).view(torch.int64).view(-1, 2).tolist()
    contents, start = [], 0
    for label, size, head in zip(labels, packed.sizes, list_bytes, strict=True):
        if label < 0:
            contents.append([[_NOTHING, head], *pairs[start : (start := start - label)]])
        else:
            contents.append([[label, size]] if label else [])
    return sort_out(packed.data, contents)
