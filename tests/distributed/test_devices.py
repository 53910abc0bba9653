"""Tests which device a process group's collectives use. No GPU is needed."""

import types
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks

import torch_sparsegrad as tsg
from torch_sparsegrad._ranks.channel import Channel

CPU, FIRST, THIRD = map(torch.device, ("cpu", "cuda:0", "cuda:2"))


class Group(types.SimpleNamespace):
    rank, size = (lambda self: 0), (lambda self: 2)


@pytest.fixture
def channel(monkeypatch):
    monkeypatch.setattr(dist, "get_backend_config", lambda group: group.backends)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    return lambda backends, bound=None: Channel(Group(backends=backends, bound_device_id=bound))


def test_headers_and_host_tables_use_the_tables_gpu_or_the_bound_one(channel):
    unbound = channel("cuda:nccl")
    assert unbound.carrier(THIRD) == THIRD and unbound.carrier(CPU) == THIRD
    assert channel("cuda:nccl", THIRD).carrier(CPU) == THIRD


def test_each_tensor_stays_where_it_has_a_backend(channel):
    both = channel("cpu:gloo,cuda:nccl", THIRD)
    assert (both.carrier(THIRD), both.carrier(CPU)) == (THIRD, CPU)
    assert channel("cpu:gloo").carrier(THIRD) == CPU


def test_with_no_gpu_in_sight_the_error_names_the_backend(channel, monkeypatch):
    with pytest.raises(RuntimeError, match="'cpu:gloo,cuda:nccl'"):
        channel("cuda:nccl").carrier(CPU)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)  # as after set_device
    assert channel("cuda:nccl").carrier(CPU) == FIRST


class SecondBackend:
    """Simulates "cpu:gloo,cuda:nccl". The meta device plays the GPU, and a second group NCCL.

    Payloads enter `Channel.meet` as meta tensors, and their values travel over the second group. So
    a rank that chose the wrong backend for a collective would leave its peers to time out.
    """

    def __init__(self):
        self.group, self.values, self.used = dist.new_group(), {}, []
        self.real_meet, self.real_swap = Channel.meet, dist.all_to_all_single

    def meet(self, channel, greeting, note, payloads):
        moved = {k: each._replace(values=each.values.to("meta")) for k, each in payloads.items()}
        self.values = {moved[k].values: each.values for k, each in payloads.items()}
        meeting = self.real_meet(channel, greeting, note, moved)
        for label, each in meeting.arrived.items():
            meeting.arrived[label] = each._replace(values=self.values[each.values])
        return meeting

    def swap(self, room, sent, room_counts, counts, group, async_op):
        assert room.device == sent.device
        self.used.append(room.device.type)
        if room.is_meta:
            sent = self.values[sent] if sent.numel() else torch.empty_like(sent, device="cpu")
            room = self.values.setdefault(room, torch.empty_like(room, device="cpu"))
            group = self.group
        return self.real_swap(room, sent, room_counts, counts, group, async_op=async_op)


def trained_with_losses_that_differ(rank):
    """Trains a model. In each step, a different set of ranks has a loss that uses no table."""
    torch.manual_seed(0)
    tables = {name: tsg.nn.EmbeddingBag(50, 4, fused=True) for name in "ab"}
    model = torch.nn.Sequential(tsg.nn.EmbeddingStack(tables), torch.nn.Linear(8, 1))
    parallel = tsg.distributed.data_parallel(tsg.distributed.shard(model))
    optimizer = tsg.optim.SGD(model.parameters(), lr=0.1)
    for skipping in ((), (0,), (1, 2), (0, 1, 2), (2,)):
        hook = model[0].register_forward_hook(
            lambda _, __, pooled: pooled.detach() if rank in skipping else pooled  # noqa: B023
        )
        parallel(torch.arange(12).view(6, 2) * (rank + 2)).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        hook.remove()
    return model[0].weights[0].detach()


def train_over_two_backends(rank, world):
    expected, second = trained_with_losses_that_differ(rank), SecondBackend()
    with mock.patch.object(dist, "get_backend_config", lambda group: "cpu:gloo,meta:second"):
        channel = Channel(dist.group.WORLD)
    with (
        mock.patch.object(Channel, "of", lambda group: channel),
        mock.patch.object(Channel, "meet", lambda *arguments: second.meet(*arguments)),
        mock.patch.object(dist, "all_to_all_single", second.swap),
    ):
        assert torch.equal(trained_with_losses_that_differ(rank), expected)
    return second.used


@pytest.mark.cpu_only
def test_all_ranks_use_the_same_backend_whatever_their_losses_use():
    first, *others = on_ranks(3, train_over_two_backends)
    assert others == [first, first] and set(first) == {"cpu", "meta"}
