"""The ranks of a process group, and how they stay in step.

Every exchange opens with a header of one size that says what the rank is doing and whether it has
failed. Ranks that disagree, or a bad input on one, then raise everywhere before any row moves.
"""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any, Optional, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

Result = TypeVar("Result")
Group = Optional["dist.ProcessGroup"]  # a torch without torch.distributed lacks the class
_NOTES = 3


def fingerprint(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=7).digest(), "little")


def attempt(work: Callable[[], Result]) -> tuple[Result | None, Exception | None]:
    """Holds an error back until the other ranks can be told of it."""
    try:
        return work(), None
    except Exception as error:
        return None, error


class Peers:
    """`group=None` is the default group, or a world of one if there is none."""

    def __init__(self, group: Group = None) -> None:
        self.group, self.rank, self.size, self.name = group, 0, 1, ""
        if dist.is_available() and dist.is_initialized():
            self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
            if self.rank < 0:
                raise ValueError(f"rank {dist.get_rank()} is not a member of group")
            resolved: Any = dist.group.WORLD if group is None else group
            self.name = resolved.group_name

    def __deepcopy__(self, memo: object) -> "Peers":
        return self

    def _header_device(self) -> torch.device:
        if "gloo" in dist.get_backend_config(self.group):
            return torch.device("cpu")
        return torch.device("cuda", torch.cuda.current_device())

    def meet(
        self,
        doing: str,
        error: Exception | None = None,
        counts: Sequence[int] | None = None,
        notes: Sequence[int] = (),
    ) -> list[list[int]]:
        """Tells rank r `counts[r]`, and all ranks `notes`. Returns what each has told this one."""
        padded = [*notes, *[0] * (_NOTES - len(notes))]
        tag = fingerprint(doing)
        headers = [
            [tag, int(error is not None), count, *padded] for count in counts or [0] * self.size
        ]
        if self.size > 1:
            sent = torch.tensor(headers, device=self._header_device())
            received = torch.empty_like(sent)
            dist.all_to_all_single(received, sent, group=self.group)
            headers = received.tolist()
        if any(header[0] != tag or header[1] for header in headers):
            self._raise_everywhere(doing, error)
        return [header[2:] for header in headers]

    def _raise_everywhere(self, doing: str, error: Exception | None) -> None:
        reports = self.gather((doing, error and f"{type(error).__name__}: {error}"))
        if error is not None:
            raise error
        for rank, (_, message) in enumerate(reports):
            if message:
                raise RuntimeError(f"rank {rank} failed with {message}")
        rank, other = next(
            (rank, other) for rank, (other, _) in enumerate(reports) if other != doing
        )
        raise RuntimeError(
            f"the ranks are out of step: rank {self.rank} is at {doing}, but rank {rank} is at "
            f"{other}. Every rank must build the same tables, and look them up, in the same order; "
            "if a loss may skip them all, wrap the model with tsg.distributed.data_parallel"
        )

    def together(self, doing: str, work: Callable[[], Result]) -> Result:
        """Runs `work` on every rank. If it raises on one, it raises on all."""
        result, error = attempt(work)
        self.meet(doing, error)
        return cast(Result, result)

    def gather(self, value: Result) -> list[Result]:
        """Every rank's value, for small Python objects."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self.group)
        return values

    def gather_rows(self, rows: Tensor, counts: Sequence[int]) -> list[Tensor]:
        """Every rank's rows, given how many each has."""
        if self.size == 1:
            return [rows]
        padded = rows.new_zeros(max(counts), *rows.shape[1:])
        padded[: len(rows)] = rows
        parts = [torch.empty_like(padded) for _ in counts]
        dist.all_gather(parts, padded, self.group)
        return [part[:count] for part, count in zip(parts, counts, strict=True)]

    def broadcast(self, tensor: Tensor) -> None:
        """Gives the tensor rank 0's values. torch's own call ignores strides."""
        values = tensor.detach().contiguous()
        dist.broadcast(values, group=self.group, group_src=0)
        if not tensor.is_contiguous() and not torch.equal(tensor, values):
            tensor.detach().copy_(values)

    def swap(
        self, rows: Tensor, sent: list[int], received: list[int], spare_rows: int = 0
    ) -> Tensor:
        """Sends the next `sent[r]` rows to rank r. Returns those received, in the ranks' order."""
        total = sum(received)
        if self.size == 1 and spare_rows == 0:
            return rows
        out = rows.new_empty(total + spare_rows, *rows.shape[1:])
        if self.size == 1:
            out[:total] = rows
        else:
            dist.all_to_all_single(out[:total], rows.contiguous(), received, sent, self.group)
        return out
