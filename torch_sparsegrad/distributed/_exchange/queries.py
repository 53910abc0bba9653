"""Queries: the bags of rows that a rank asks their owners for. See csrc/exchange/route.h."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._ranks.channel import Payload

# A payload's role. Its label is the label of its group of tables plus its role.
KEYS, LENGTHS, SUMS, FACTS = range(ROLES := 4)


class Queries(NamedTuple):
    """Bags of one owner's rows: `keys` cut by `lengths`. Without `lengths`, each key is a query."""

    keys: Tensor
    lengths: Tensor | None


def received_queries(
    arrived: dict[int, Payload], label: int, device: torch.device
) -> tuple[Queries, list[int]]:
    """Returns the queries that the other ranks have sent, and how many came from each rank."""
    keys, lengths = arrived[label + KEYS], arrived.get(label + LENGTHS)
    if lengths is None:
        return Queries(keys.values.to(device), None), keys.counts
    return Queries(keys.values.to(device), lengths.values.to(device)), lengths.counts


def joined_queries(parts: Sequence[Queries]) -> Queries:
    lengths = [each.lengths for each in parts if each.lengths is not None]
    return Queries(
        torch.cat([each.keys for each in parts]), torch.cat(lengths) if lengths else None
    )


class Route(NamedTuple):
    """What a _route op returns: the queries for the other ranks, and those for this one."""

    handle: Tensor
    others: Queries
    own: Queries
    # Three buffers: for the other ranks' answers, for this rank's, and the tensor that spans both.
    answers: Sequence[Tensor]
    num_queries: list[int]  # for each other rank, and 0 for this one
    num_keys: list[int]
    parts: list[int]  # the number of rows in each result

    @classmethod
    def of(cls, returned: tuple[Any, ...], shards: int) -> "Route":
        handle, keys, lengths, answers, sizes = returned
        others, own = map(Queries, keys, lengths or (None, None))
        counts = sizes[:shards], sizes[shards : 2 * shards], sizes[2 * shards :]
        return cls(handle, others, own, answers, *counts)

    @classmethod
    def each_of(
        cls, returned: tuple[Any, ...], routing: Sequence[tuple[bool, int, int]]
    ) -> Iterator["Route"]:
        """Splits the results of `_route_stack`, given the `routing` of each matrix's group."""
        handles, *joined = returned
        rests = list(map(iter, joined))
        for handle, (may_pool, shards, _) in zip(handles, routing, strict=True):
            parts = map(islice, rests, (2, 2 * may_pool, 3, 2 * shards + 1))
            yield cls.of((handle, *map(list, parts)), shards)

    def with_keys(self, others: Tensor, own: Tensor) -> "Route":
        return self._replace(
            others=Queries(others, self.others.lengths), own=Queries(own, self.own.lengths)
        )

    def payloads(self, label: int) -> dict[int, Payload]:
        keys, lengths = self.others
        payloads = {label + KEYS: Payload(keys, self.num_keys)}
        if lengths is not None:
            payloads[label + LENGTHS] = Payload(lengths, self.num_queries)
        return payloads
