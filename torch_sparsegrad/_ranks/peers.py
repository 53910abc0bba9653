"""The ranks of a process group, and how they stay in step.

Every exchange opens with a *meeting*: a collective in which each rank sends a status header that
says what it is doing and whether it has failed. If the ranks are at different points, or one has
bad input, all of them raise before anything changes.
"""

import contextlib
import functools
import hashlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn, Optional, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

from .._base.shards import require_local_state
from .._base.torch_internals import group_timeout
from .channel import NOTES, Channel, Meeting, Payload, Wait, has_reached_all, reaches_all

Result = TypeVar("Result")
Group = Optional["dist.ProcessGroup"]  # a torch without torch.distributed lacks the class
_CPU = torch.device("cpu")


@functools.lru_cache(1024)
def fingerprint(text: str) -> int:
    """Returns a 56-bit hash of `text` that, unlike `hash`, is the same in every process."""
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=7).digest(), "little")


def attempt(work: Callable[[], Result]) -> tuple[Result | None, Exception | None]:
    """Returns `work`'s result or its error, so that the other ranks can be told of a failure."""
    try:
        return work(), None
    except Exception as error:
        return None, error


class Peers:
    """This rank's view of a process group, with the collectives that the package needs.

    `group=None` is the default group, or a world of one if torch.distributed is not initialised.
    """

    def __init__(self, group: Group = None) -> None:
        self.group, self.rank, self.size, self.name = group, 0, 1, ""
        if dist.is_available() and dist.is_initialized():
            self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
            if self.rank < 0:
                raise ValueError(
                    f"rank {dist.get_rank()} is not a member of group; pass a group that has it"
                )
            self.name = self._resolved().group_name

    @classmethod
    def alone(cls) -> "Peers":
        """Returns a world of this process alone, whether or not there is a process group."""
        peers = cls.__new__(cls)
        peers.group, peers.rank, peers.size, peers.name = None, 0, 1, ""
        return peers

    @classmethod
    def of_model(cls, model: torch.nn.Module, group: Group) -> "Peers":
        """Returns peers that communicate on the model's GPU, unless the group is bound to one."""
        peers = cls(group)
        parameters = model.parameters() if isinstance(model, torch.nn.Module) else ()
        if devices := [p.device for p in parameters if not (p.is_cpu or p.is_meta)]:
            peers.carrier(devices[0])
        return peers

    def __deepcopy__(self, memo: object) -> "Peers":
        return self

    def __getstate__(self) -> dict[str, Any]:
        if self.size > 1:
            require_local_state("a pickle")
        return vars(self)

    def timeout(self) -> float | None:
        """Returns how many seconds the other ranks will wait for this rank in a collective."""
        return group_timeout(self._resolved()) if self.size > 1 else None

    def _resolved(self) -> Any:
        return dist.group.WORLD if self.group is None else self.group

    def carrier(self, device: torch.device) -> torch.device:
        """Returns the device that a tensor on `device` must be on for the group's collectives."""
        return device if self.size == 1 else Channel.of(self._resolved()).carrier(device)

    def bound_device(self) -> torch.device | None:
        return self._resolved().bound_device_id if self.name else None

    def on_own_device(self) -> contextlib.AbstractContextManager[Any]:
        """Makes this rank's GPU current, as torch's object collectives use the current device."""
        device = self.carrier(_CPU)
        return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()

    def meet(
        self,
        doing: str,
        error: Exception | None = None,
        notes: Sequence[int] = (),
        payloads: dict[int, Payload] | None = None,
        last_note: Tensor | None = None,
    ) -> Meeting:
        """Exchanges status headers with the other ranks, and delivers `payloads`, keyed by label.

        Every rank raises if any passes an `error`, or if their descriptions in `doing` differ.
        `notes` are up to `NOTES` integers that all ranks receive. `last_note` supplies the last of
        them as an int64 tensor on any device, so that the host need not wait for a GPU to read it.
        A world of one ignores `last_note`.
        """
        notes = [*notes, *[0] * (NOTES - len(notes))]
        if self.size == 1:
            if error is not None:
                raise error
            return Meeting(True, notes, payloads or {})
        greeting = [fingerprint(doing), error is not None, *notes]
        meeting = Channel.of(self._resolved()).meet(greeting, last_note, payloads or {})
        if not meeting.agree:
            self._raise_everywhere(doing, error)
        return meeting

    def _raise_everywhere(self, doing: str, error: Exception | None) -> NoReturn:
        reports = self.gather((doing, error and f"{type(error).__name__}: {error}"))
        if error is not None:
            raise reaches_all(error)
        for rank, (_, message) in enumerate(reports):
            if message:
                raise reaches_all(RuntimeError(f"rank {rank} failed with {message}"))
        rank, other = next(
            (rank, other) for rank, (other, _) in enumerate(reports) if other != doing
        )
        message = (
            f"the ranks are out of step: rank {self.rank} is at {doing}, but rank {rank} is at "
            f"{other}. Every rank must build the same tables, and look them up, in the same order. "
            "If their data may end at different steps, loop over tsg.distributed.even(batches); if "
            "a loss may skip all tables, wrap the model with tsg.distributed.data_parallel"
        )
        raise reaches_all(RuntimeError(message))

    @contextlib.contextmanager
    def sharing_errors(self) -> Iterator[None]:
        """Wraps the work before a meeting, so that an error on this rank raises on every rank.

        The failing rank reports its error at the meeting where the other ranks are waiting.
        """
        try:
            yield
        except Exception as error:
            if not has_reached_all(error):
                self.meet("an error", error)
            raise

    def together(self, doing: str, work: Callable[[], Result]) -> Result:
        """Runs `work` on every rank. If it raises on one, it raises on all."""
        result, error = attempt(work)
        self.meet(doing, error)
        return cast(Result, result)

    def start_swap(
        self, sent: Sequence[Payload], rooms: Sequence[Payload], apart: bool = False
    ) -> Wait:
        """Calls `Channel.start_swap`, which sends no status header and so must follow a meeting."""
        if self.size == 1:
            return lambda: None
        return Channel.of(self._resolved()).start_swap(sent, rooms, apart)

    def gather(self, value: Result) -> list[Result]:
        """Returns every rank's value, in rank order. The values must be small Python objects."""
        values = [value] * self.size
        if self.size > 1:
            with self.on_own_device():
                dist.all_gather_object(values, value, self.group)
        return values

    def gather_rows(self, rows: Tensor, counts: Sequence[int]) -> list[Tensor]:
        """Returns every rank's rows, in rank order. `counts` has the number of rows on each."""
        if self.size == 1:
            return [rows]
        padded = rows.new_zeros(max(counts), *rows.shape[1:], device=self.carrier(rows.device))
        padded[: len(rows)] = rows
        parts = [torch.empty_like(padded) for _ in counts]
        dist.all_gather(parts, padded, self.group)
        return [part[:count].to(rows.device) for part, count in zip(parts, counts, strict=True)]

    def concatenate(self, rows: Tensor) -> Tensor:
        """Returns the rows of all ranks as one tensor, in rank order."""
        if self.size == 1:
            return rows
        sizes = self.gather_rows(torch.tensor([len(rows)], device=_CPU), [1] * self.size)
        return torch.cat(self.gather_rows(rows, torch.cat(sizes).tolist()))

    def add_up(self, tensor: Tensor) -> Tensor:
        """Returns the sum of `tensor` over all ranks. The argument may be overwritten."""
        values = tensor.to(self.carrier(tensor.device)).contiguous()
        dist.all_reduce(values, group=self.group)
        return values.to(tensor.device)

    def broadcast(self, tensor: Tensor) -> None:
        """Copies rank 0's values into `tensor`. Unlike `dist.broadcast`, this respects strides."""
        if self.size == 1:
            return
        own = tensor.detach()
        values = own.to(self.carrier(own.device)).contiguous()
        dist.broadcast(values, group=self.group, group_src=0)
        if values is not own and not torch.equal(own, values := values.to(own.device)):
            own.copy_(values)
