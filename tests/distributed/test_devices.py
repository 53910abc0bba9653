"""Which device a process group's collectives use. No GPU is needed to ask."""

import types

import pytest
import torch
import torch.distributed as dist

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
