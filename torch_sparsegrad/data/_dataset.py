"""The dataset that `read` returns.

Every rank reads all the rows, puts them in the same order, and keeps its share of each step's rows.
So the ranks need no messages, and a position in the log is one number at any world size.
"""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset, get_worker_info

from .._ranks.peers import Group, Peers
from .._tables.table import require_count
from ._log import Log, read_ahead, without_negatives
from ._rows import Batch, Cursor, Rows

_FORMAT = 1
_BLOCKS_AHEAD = 3


class LogDataset(IterableDataset[Batch]):
    def __init__(
        self,
        log: Log,
        batch_size: int,
        keep_negatives: float,
        shuffle: int,
        seed: int,
        group: Group,
    ) -> None:
        if not 0 < keep_negatives <= 1:
            raise ValueError(f"keep_negatives is {keep_negatives}, but must be in (0, 1]")
        if keep_negatives < 1 and not log.has_labels:
            raise ValueError(f"keep_negatives is {keep_negatives}, so give the label's column")
        self._log, self._group, self.columns = log, group, log.columns
        self._batch_size = require_count("batch_size", batch_size, 1)
        self._order: dict[str, Any] = {
            "keep_negatives": float(keep_negatives),
            "shuffle": require_count("shuffle", shuffle),
            "seed": require_count("seed", seed),
        }
        # The position counts the rows that the pass has consumed, with the negatives that it
        # dropped.
        self._epoch = self._position = 0
        # The bounds of this pass's first shuffle window. Each later window has `shuffle` rows, or
        # the rest of the log.
        self._first_window = 0, 0
        self._has_begun = False  # if so, the next pass starts a new epoch instead of resuming

    def __iter__(self) -> Iterator[Batch]:
        if get_worker_info() is not None:
            raise RuntimeError(
                "each worker of a DataLoader would read the whole log, and state_dict would not "
                "know how far. The log reads ahead by itself: pass num_workers=0, batch_size=None"
            )
        return self._batches()

    def _batches(self) -> Iterator[Batch]:
        """Yields the batches of one pass.

        The pass begins only when its first batch is asked for, because some libraries make
        iterators that they never use.
        """
        if self._has_begun:
            self._epoch, self._position, self._first_window = self._epoch + 1, 0, (0, 0)
        self._has_begun, peers = True, Peers(self._group)
        blocks = self._in_order(self._epoch, self._position, self._first_window)
        cursor = Cursor(read_ahead(blocks, _BLOCKS_AHEAD))
        while rows := cursor.take(self._batch_size * peers.size):
            self._position = int(rows.facts["slot"][-1]) + 1
            bounds = (-(-rows.size * rank // peers.size) for rank in (peers.rank, peers.rank + 1))
            yield self._log.batch(rows.part(*bounds), rows if peers.size > 1 else None)
        self._position = self._log.starts[-1]

    def _whole_batches(self) -> Iterator[Batch]:
        """Returns all ranks' examples in batches, without moving the position of the pass."""
        return map(self._log.batch, read_ahead(self._log.blocks(), _BLOCKS_AHEAD))

    def _in_order(self, epoch: int, position: int, window: tuple[int, int]) -> Iterator[Rows]:
        shuffles = self._order["shuffle"] > 1
        for rows in self._shuffled(epoch, *window) if shuffles else self._log.blocks(position):
            if rows.size and rows.facts["slot"][0] < position:
                rows = rows.part(position - int(rows.facts["slot"][0]), rows.size)
            yield without_negatives(rows, self._order["keep_negatives"], self._order["seed"], epoch)

    def _shuffled(self, epoch: int, begin: int, end: int) -> Iterator[Rows]:
        cursor, first = Cursor(self._log.blocks(begin)), [end - begin] if end > begin else []
        for size in itertools.chain(first, itertools.repeat(self._order["shuffle"])):
            if not (rows := cursor.take(size)):
                return
            slots = rows.facts["slot"]
            random = np.random.default_rng([self._order["seed"], epoch, int(slots[0])])
            rows = rows.take(random.permutation(rows.size))
            rows.facts["slot"] = slots
            yield rows

    def _files(self) -> list[list[Any]]:
        return [[file.path.rpartition("/")[2], file.stored.size] for file in self._log.files]

    def _window_in_use(self) -> list[int]:
        """Returns the bounds of the shuffle window that holds the last example handed out.

        The end is saved too, so that files which are added later do not lengthen the window.
        """
        (begin, end), size, starts = self._first_window, self._order["shuffle"], self._log.starts
        if size > 1 and self._position > end:
            begin = end + (self._position - 1 - end) // size * size
            end = (
                min(begin + size, starts[-1])
                if len(starts) > len(self._log.files)
                else begin + size
            )
        return [begin, end]

    def state_dict(self) -> dict[str, Any]:
        """Returns the position after the last batch, as plain values that all ranks share."""
        place = {"epoch": self._epoch, "position": self._position, "window": self._window_in_use()}
        files = {"files": self._files(), "starts": list(self._log.starts)}
        return {"format": _FORMAT, **self._order, **place, **files}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next pass resume from `state`. The log may have gained files at its end."""
        if not isinstance(state, Mapping) or state.get("format") != _FORMAT:
            raise ValueError(
                "state is not a log's state dict, or is that of a later release; pass the result "
                "of state_dict(), or upgrade torch_sparsegrad"
            )
        for name, value in self._order.items():
            if state[name] != value:
                raise ValueError(
                    f"{name} was {state[name]} in the saved log, but is {value} here; pass "
                    f"{name}={state[name]} to read"
                )
        for saved, own in itertools.zip_longest(
            state["files"], self._files()[: len(state["files"])]
        ):
            if list(saved) != own:
                raise ValueError(
                    f"the saved log has the file {saved[0]} of {saved[1]:,} bytes, where this has "
                    f"{own or 'none'}. Give the same files, with any new ones after them, or read "
                    "these from their start"
                )
        self._epoch, self._position, self._has_begun = state["epoch"], state["position"], False
        self._first_window, self._log.starts = tuple(state["window"]), list(state["starts"])
