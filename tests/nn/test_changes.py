"""Shipping a model's changes to a copy of it."""

import copy

import pytest
import safetensors.torch
import torch
from helpers import same_bits
from ranks import on_ranks
from torch.testing import assert_close

import torch_sparsegrad as tsg
from torch_sparsegrad import nn
from torch_sparsegrad.nn import ChangeTracker, apply_changes

ROWS = 2500


def half_zeros(width, kind=nn.EmbeddingBag, **options):
    rows = torch.randn(ROWS, width) * (torch.rand(ROWS, 1) < 0.5)
    return kind.from_pretrained(rows, freeze=False, **options)


class Model(torch.nn.Module):
    """Holds every kind of table."""

    def __init__(self):
        super().__init__()
        self.hashed = nn.HashEmbeddingBag(60, 2, init_std=0.1, fused=True)
        self.many = nn.EmbeddingBagCollection({"a": half_zeros(2), "b": half_zeros(2).bfloat16()})
        self.stack = nn.EmbeddingStack({"a": half_zeros(1), "b": half_zeros(3), "c": half_zeros(1)})
        self.unpooled, self.stock = half_zeros(2, nn.Embedding), torch.nn.EmbeddingBag(ROWS, 2)
        self.head = torch.nn.Sequential(torch.nn.Linear(15, 2), torch.nn.BatchNorm1d(2))

    def forward(self, ids):
        parts = [self.hashed(ids << 50), *self.many({"a": ids, "b": ids}).values(), self.stack(ids)]
        return self.head(torch.cat([*parts, self.unpooled(ids).sum(1), self.stock(ids)], 1))


def train_a_day(model, day):
    optimizer = tsg.optim.FTRL(model.parameters(), 0.5, l21=0.05, warm_start=True)
    model.train()(torch.randint(20, (16, 3)) + 10 * day).sin().sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    model.hashed.evict(optimizer, idle_lookups=2, zero=day % 2 == 0)
    # A write that bypasses the optimizer must be tracked too.
    model.many.tables["a"].weight.data[2000 + day :: 7] *= day % 2


def every_id():
    return torch.arange(ROWS)[:, None].expand(-1, 3)


def values(model):
    return [each.clone() for each in model.state_dict().values()]


@pytest.mark.parametrize("serve", [copy.deepcopy, nn.compact])
def test_a_served_model_follows_the_trained_one(serve):
    model = Model()
    served, tracker = serve(model).eval(), ChangeTracker(model)
    for day in range(6):
        train_a_day(model, day)
        apply_changes(served, safetensors.torch.load(safetensors.torch.save(tracker.take())))
        assert torch.equal(served(every_id()), model.eval()(every_id()))
        assert same_bits(served.hashed.items(), serve(model).hashed.items())


def test_a_tracker_on_a_checkpoint_continues_the_chain(tmp_path):
    model, resumed = Model(), Model()
    served, tracker = nn.compact(model), ChangeTracker(model)
    train_a_day(model, 0), apply_changes(served, tracker.take())
    tsg.distributed.save(tmp_path, model), tsg.distributed.load(tmp_path, resumed)
    tracker = ChangeTracker(resumed)
    train_a_day(resumed, 1)
    changes, ids = tracker.take(), every_id()
    for each in (served, tsg.distributed.load_for_serving(tmp_path, model).to(ids.device)):
        apply_changes(each, changes)
        assert torch.equal(each(ids), resumed.eval()(ids))


@pytest.mark.parametrize("serve", [copy.deepcopy, nn.compact])
def test_wrong_changes_are_refused_and_change_nothing(serve):
    model, other = Model(), Model()
    served, tracker, days = serve(model), ChangeTracker(model), []
    foreign = ChangeTracker(other).take()
    for day in range(3):
        train_a_day(model, day), days.append(tracker.take())
    apply_changes(served, days[0])
    good, before = days[1], values(served)
    wrong = [
        (days[0], "has these changes already"),
        (days[2], "out of order"),
        (foreign, "another"),
    ]
    wrong += [({}, "damaged"), (good | {"spare": torch.ones(1)}, "damaged")]
    wrong.append((good | {"header": good["header"] + 1}, "have format 3"))
    for name, tensor in good.items():
        altered = tensor.clone()
        altered.reshape(-1).view(torch.uint8)[-1] ^= 1
        wrong += [(good | {name: each}, "damaged") for each in (altered, tensor.reshape(-1)[:-1])]
        wrong.append(({key: good[key] for key in good if key != name}, "damaged"))
    for changes, words in wrong:
        with pytest.raises(ValueError, match=words):
            apply_changes(served, changes)
    assert same_bits(values(served), before)
    apply_changes(served, good)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_it_sees_swaps_signs_and_the_last_bit(dtype):
    table = nn.EmbeddingBag(6, 4, dtype=dtype)
    served, tracker, rows = copy.deepcopy(table), ChangeTracker(table), table.weight.data
    rows[:2], rows[2] = rows[:2].flip(0), rows[2].flip(0)
    rows[3, :2] *= -1
    rows[4].view(torch.uint8)[0] ^= 1
    apply_changes(served, tracker.take())
    assert torch.equal(served.weight, table.weight)


def test_few_rows_ship_few_bytes():
    table = nn.EmbeddingBag(10**6, 4)
    tracker = ChangeTracker(table)
    table.weight.data[::12_500] += 1
    assert 80 * 16 < len(safetensors.torch.save(tracker.take())) < 10_000


def test_models_that_cannot_be_tracked():
    model = torch.nn.Sequential(nn.EmbeddingBag(3, 2))
    with pytest.raises(TypeError, match="0 is compacted"):
        ChangeTracker(nn.compact(model))
    tracker = ChangeTracker(model)
    with pytest.raises(ValueError, match=r"0 was 3 x 2 torch.float32 mean, and is now .*float64"):
        model.double(), tracker.take()


def track_shards(rank, world):
    rows, ids = torch.randn(7, 2), torch.tensor([[1, 2 + 3 * rank]])
    table = tsg.distributed.ShardedEmbeddingBag.from_pretrained(rows, freeze=False, fused=True)
    served = nn.compact(nn.EmbeddingBag.from_pretrained(rows))
    tracker = ChangeTracker(tsg.distributed.data_parallel(table))
    table(ids).sum().backward()
    tsg.optim.SGD(table.parameters(), 1).step()
    apply_changes(served, tracker.take())
    everything = torch.arange(7)[:, None]
    assert_close(served(everything), table(everything))
    assert not torch.equal(served(everything), rows)


def test_every_rank_gets_the_whole_of_a_sharded_models_changes():
    on_ranks(2, track_shards)
