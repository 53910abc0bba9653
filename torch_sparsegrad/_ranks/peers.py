"""The ranks of a process group, and how they stay in step.

Every exchange opens with a header that says what the rank is doing and whether it has failed. Ranks
that disagree, or a bad input on one, then raise everywhere before anything changes.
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
            self.name = self._resolved().group_name

    @classmethod
    def alone(cls) -> "Peers":
        """This process by itself, whether or not there is a process group."""
        peers = cls.__new__(cls)
        peers.group, peers.rank, peers.size, peers.name = None, 0, 1, ""
        return peers

    @classmethod
    def of_model(cls, model: torch.nn.Module, group: Group) -> "Peers":
        """They use the model's GPU, unless the group is bound to one."""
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
        """The seconds for which the other ranks wait for this one."""
        return group_timeout(self._resolved()) if self.size > 1 else None

    def _resolved(self) -> Any:
        return dist.group.WORLD if self.group is None else self.group

    def carrier(self, device: torch.device) -> torch.device:
        """The device from which a tensor of this one travels."""
        return device if self.size == 1 else Channel.of(self._resolved()).carrier(device)

    def bound_device(self) -> torch.device | None:
        return self._resolved().bound_device_id if self.name else None

    def on_own_device(self) -> contextlib.AbstractContextManager[Any]:
        """For torch's collectives of Python objects, which go by the current device."""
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
        """Tells the other ranks `notes`, and delivers the payloads, which are by label.

        `last_note` is an int64 on any device, so that a GPU need not wait. One rank ignores it.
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
        """For work that leads up to a meeting. If it raises, that goes to the meeting instead."""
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
        """`Channel.start_swap`. It has no header, so it must follow a meeting."""
        if self.size == 1:
            return lambda: None
        return Channel.of(self._resolved()).start_swap(sent, rooms, apart)

    def gather(self, value: Result) -> list[Result]:
        """Every rank's value, for small Python objects."""
        values = [value] * self.size
        if self.size > 1:
            with self.on_own_device():
                dist.all_gather_object(values, value, self.group)
        return values

    def gather_rows(self, rows: Tensor, counts: Sequence[int]) -> list[Tensor]:
        """Every rank's rows, given how many each has."""
        if self.size == 1:
            return [rows]
        padded = rows.new_zeros(max(counts), *rows.shape[1:], device=self.carrier(rows.device))
        padded[: len(rows)] = rows
        parts = [torch.empty_like(padded) for _ in counts]
        dist.all_gather(parts, padded, self.group)
        return [part[:count].to(rows.device) for part, count in zip(parts, counts, strict=True)]

    def concatenate(self, rows: Tensor) -> Tensor:
        """Every rank's rows, end to end."""
        if self.size == 1:
            return rows
        sizes = self.gather_rows(torch.tensor([len(rows)], device=_CPU), [1] * self.size)
        return torch.cat(self.gather_rows(rows, torch.cat(sizes).tolist()))

    def add_up(self, tensor: Tensor) -> Tensor:
        """It may overwrite the tensor."""
        values = tensor.to(self.carrier(tensor.device)).contiguous()
        dist.all_reduce(values, group=self.group)
        return values.to(tensor.device)

    def broadcast(self, tensor: Tensor) -> None:
        """Gives the tensor rank 0's values. torch's own call ignores strides."""
        if self.size == 1:
            return
        own = tensor.detach()
        values = own.to(self.carrier(own.device)).contiguous()
        dist.broadcast(values, group=self.group, group_src=0)
        if values is not own and not torch.equal(own, values := values.to(own.device)):
            own.copy_(values)
