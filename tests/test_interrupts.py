"""Sends Ctrl-C at each line of a change in turn. The state must be wholly old or wholly new."""

import copy
import itertools
import signal
import threading

import pytest
import torch
from interrupts import interrupted
from torch.utils._pytree import tree_leaves

import torch_sparsegrad as tsg
from torch_sparsegrad._base.commit import commit

pytestmark = pytest.mark.cpu_only


def state_of(*owners):
    leaves = tree_leaves([each.state_dict() for each in owners])
    return [leaf.tolist() if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]


def require_old_or_new(make, change):
    """Interrupts `change` at each line. `make()` returns the modules and optimizers it takes."""
    old = state_of(*(owners := make()))
    change(*owners)
    new, outcomes, owners = state_of(*owners), set(), make()
    assert old != new
    for position in itertools.count():
        if not interrupted(lambda owners=owners: change(*owners), position):
            break
        found = state_of(*owners)
        assert found in (old, new), f"after line {position}"
        outcomes.add(found == new)
        owners = make() if found == new else owners
    assert state_of(*owners) == new and outcomes == {False, True} and position > 30


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.bag = tsg.nn.EmbeddingBag.from_pretrained(torch.zeros(6, 2), freeze=False, fused=True)
        self.hashed = tsg.nn.HashEmbeddingBag(8, 2, init_std=0, seed=1, fused=True)
        self.bias = torch.nn.Parameter(torch.zeros(2))

    def backward(self, *ids):
        ids = torch.tensor([ids])
        (self.bag(ids) + self.hashed(ids * 1000) + self.bias - 1).square().sum().backward()


def trained(*batches, kind=tsg.optim.SparseAdam, **options):
    model = Model()
    optimizer = kind(model.parameters(), lr=0.1, **options)
    for ids in batches:
        model.backward(*ids)
        optimizer.step()
        optimizer.zero_grad()
    return model, optimizer


@pytest.mark.parametrize("name", ["SparseAdam", "Adagrad", "RowwiseAdagrad", "SGD", "FTRL"])
def test_a_step(name):
    def make():
        model, optimizer = trained((1, 2), kind=getattr(tsg.optim, name))
        if name == "FTRL":  # make the step also convert the state, and record a new lr
            optimizer.param_groups[0].update(lr=0.05, multiply_linear_by_lr=True)
        model.backward(2, 3)
        return model, optimizer

    require_old_or_new(make, lambda model, optimizer: optimizer.step())


@pytest.mark.parametrize("kind", [tsg.nn.EmbeddingStack, tsg.nn.EmbeddingBagCollection, None])
@pytest.mark.parametrize("min_count", [1, 2])
def test_a_training_lookup(kind, min_count):
    keys = torch.tensor([[5, 6, 5, 7, 7]])
    given = {"a": keys, "b": -keys} if kind else keys

    def make():
        options = {"init_std": 1, "seed": 1, "min_count": min_count}
        tables = {name: tsg.nn.HashEmbeddingBag(8, 2, **options) for name in "ab"}
        model = kind(tables) if kind else tables["a"]
        # Call the model once beforehand, because a stack's first call also builds its plan.
        model.eval()(given), model.train()
        return model, tsg.optim.FTRL(model.parameters())

    require_old_or_new(make, lambda model, _: model(given))


def test_a_load(tmp_path):
    tsg.distributed.save(tmp_path, *trained((3, 4), (4, 5)))
    require_old_or_new(lambda: trained((1,)), lambda *run: tsg.distributed.load(tmp_path, *run))


def test_an_optimizers_load_state_dict():
    saved = trained((3, 4), (4, 5), eps=0.5)[1].state_dict()
    require_old_or_new(lambda: trained((1,)), lambda _, optimizer: optimizer.load_state_dict(saved))


@pytest.mark.parametrize("kind", ["hashed", "compacted"])
def test_a_tables_load_state_dict(kind):
    def table_of(*batches):
        model = trained(*batches)[0]
        return model.hashed if kind == "hashed" else tsg.nn.compact(model.bag)

    saved = table_of((3, 4), (4, 5)).state_dict()
    require_old_or_new(lambda: [table_of((1,))], lambda table: table.load_state_dict(saved))


def test_an_eviction():
    def make():
        model, _ = trained()
        optimizer = torch.optim.Adagrad([model.hashed.weight], lr=0.1)
        model.hashed.fused = False
        for ids in ((1, 2), (3,)):
            model.backward(*ids)
            optimizer.step()
            optimizer.zero_grad()
        return model, optimizer

    require_old_or_new(make, lambda model, optimizer: model.hashed.evict(optimizer, keep=1))


@pytest.mark.parametrize("prepare", [copy.deepcopy, tsg.nn.compact], ids=["copy", "compacted"])
def test_apply_changes(prepare):
    model, optimizer = trained((1, 2))
    start, tracker = prepare(model), tsg.nn.ChangeTracker(model)
    model.backward(2, 3)
    optimizer.step()
    optimizer.zero_grad()
    model.hashed.evict(optimizer, idle_lookups=1)
    changes = tracker.take()
    require_old_or_new(
        lambda: [copy.deepcopy(start)], lambda served: tsg.nn.apply_changes(served, changes)
    )


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1])
def test_the_programs_own_handler_runs_after_the_change(number):
    events = []

    def handler(number, frame):
        events.append("handled")

    def change():
        commit(signal.raise_signal, number)
        events.append("changed")

    before = signal.signal(number, handler)
    try:
        commit(change)
    finally:
        assert signal.signal(number, before) is handler
    assert events == ["changed", "handled"]


def test_a_step_in_another_thread():
    model, optimizer = trained()
    model.backward(1)
    (thread := threading.Thread(target=optimizer.step)).start()
    thread.join()
    assert state_of(model, optimizer) == state_of(*trained((1,)))
