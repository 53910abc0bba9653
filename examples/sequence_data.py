"""Each user's items in time order, read from a text file or generated."""

import io
import re
from pathlib import Path

import pyarrow as pa
import torch

import torch_sparsegrad as tsg


def _parse_line(words: list[str]) -> tuple[int, list[int]]:
    """Returns the user and the items of one line."""
    for word in words:
        if not re.fullmatch(r"-?[0-9]{1,18}", word):
            raise ValueError(
                f"{word[:40]!r} is not an integer of at most 18 digits. A line must have a user's "
                "id and then their items, split by spaces or tabs, in UTF-8"
            )
    user, *items = map(int, words)
    if min(items, default=1) < 1:
        raise ValueError(f"the item {min(items)} is not positive. Remove any padding")
    return user, items


def read_histories(path: Path) -> tsg.RaggedTensor:
    """Returns `[users, (items)]` from a file with a line for each user, which may be compressed."""
    histories: list[list[int]] = []
    line_of_user: dict[int, int] = {}
    with io.TextIOWrapper(pa.input_stream(path), "utf-8-sig", errors="replace") as lines:
        for number, line in enumerate(lines, 1):
            if not (words := line.split()):
                continue
            try:
                user, items = _parse_line(words)
            except ValueError as error:
                raise ValueError(f"{path}, line {number}: {error}") from None
            if (first := line_of_user.setdefault(user, number)) != number:
                raise ValueError(
                    f"{path}, line {number}: the user {user} is on line {first} too. "
                    "All of a user's items must be on one line"
                )
            histories.append(items)
    if not histories:
        raise ValueError(f"{path} is empty")
    return tsg.RaggedTensor.from_list(histories, torch.int64)


def generate_histories(users: int = 1000, items: int = 200) -> tsg.RaggedTensor:
    """Returns `[users, (items)]`. Most histories are short, and a few are long.

    Two times in three, an item is followed by the item with the next id. Otherwise the next item is
    random, and low ids are the most popular.
    """
    random = torch.Generator().manual_seed(0)
    lengths = 4 + torch.randn(users, generator=random).exp().long()
    steps = torch.arange(int(lengths.sum()))
    picks = (items * torch.rand(steps.shape, generator=random) ** 2).long()
    last_pick = (steps * (torch.rand(steps.shape, generator=random) < 1 / 3)).cummax(0).values
    ids = 1 + (picks[last_pick] + steps - last_pick) % items
    return tsg.RaggedTensor.from_row_lengths(ids, lengths)
