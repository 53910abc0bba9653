"""The one exchange behind the sharded modules and the collective CSR ops.

A key numbers a row among all ranks' shards, end to end. A rank sends each distinct key once, and
either gets its row back or sends its gradient along. Traffic so follows the distinct ids.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor

from .._peers import Peers


def count_by_owner(keys: Tensor, peers: Peers, shard_rows: int) -> list[int]:
    """How many of these ascending keys each rank owns. Keys past the last shard are padding."""
    limits = torch.arange(peers.size + 1, device=keys.device) * shard_rows
    return [end - begin for begin, end in pairwise(torch.searchsorted(keys, limits).tolist())]


class Exchange:
    """Make one after the ranks have met, and have told each other their counts."""

    notes: list[list[int]]  # what each rank gave `open`

    def __init__(
        self, peers: Peers, keys: Tensor, shard_rows: int, sent: list[int], received: list[int]
    ) -> None:
        self._peers, self._sent, self._received = peers, sent, received
        self.has_padding = len(keys) > sum(sent)
        # The rows of this rank's shard that were named, rank by rank.
        self.rows = peers.swap(keys[: sum(sent)], sent, received) - peers.rank * shard_rows

    @classmethod
    def open(
        cls,
        peers: Peers,
        doing: str,
        keys: Tensor | None,
        shard_rows: int,
        error: Exception | None,
        notes: Sequence[int] = (),
    ) -> "Exchange":
        """Meets the other ranks first. `keys` is None after an error."""
        sent = [0] * peers.size if keys is None else count_by_owner(keys, peers, shard_rows)
        headers = peers.meet(doing, error, sent, notes)
        assert keys is not None
        exchange = cls(peers, keys, shard_rows, sent, [header[0] for header in headers])
        exchange.notes = [header[1:] for header in headers]
        return exchange

    def fetch(self, read: Callable[[Tensor], Tensor]) -> Tensor:
        """One row for each key. That of a padding key is uninitialised."""
        return self._peers.swap(read(self.rows), self._received, self._sent, int(self.has_padding))

    def deliver(self, values: Tensor) -> Tensor:
        """Takes one row for each key, and returns one for each of `rows`."""
        return self._peers.swap(values, self._sent, self._received)
