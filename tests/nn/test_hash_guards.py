"""Hash tables under the tools that copy, average, share or replace a module's tensors."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import safetensors.torch
import torch
from helpers import needs_torchscript
from torch.optim.swa_utils import AveragedModel
from torch.testing import assert_close

import torch_sparsegrad as tsg
from torch_sparsegrad.nn import EmbeddingBagCollection, EmbeddingStack, HashEmbeddingBag

T = torch.tensor


class Holder(torch.nn.Module):
    """Holds a hash table of width 1: alone, or as the second table of a stack or a collection."""

    def __init__(self, kind, max_rows=8, **options):
        super().__init__()
        options = {"init_std": 0, "seed": 1, "mode": "sum"} | options
        tables = {name: HashEmbeddingBag(max_rows, 1, **options) for name in ("other", "t")}
        self.held = kind(tables, {"t": "t"}) if kind else tables["t"]

    @property
    def table(self):
        return self.held.tables["t"] if hasattr(self.held, "tables") else self.held

    def forward(self, keys):
        keys = torch.as_tensor(keys)[:, None]
        out = self.held({"t": keys} if hasattr(self.held, "tables") else keys)
        return (out["t"] if isinstance(out, dict) else out)[:, 0]


each_holder = pytest.mark.parametrize("kind", [None, EmbeddingStack, EmbeddingBagCollection])


def step(model, optimizer, *keys):
    model(keys).sum().backward()
    optimizer.step()
    optimizer.zero_grad()


@each_holder
def test_an_averaged_model_has_the_keys_and_their_averages(kind):
    average = AveragedModel(model := Holder(kind))
    optimizer = tsg.optim.SGD(model.parameters(), lr=1)
    for _ in range(3):
        step(model, optimizer, 7)
        average.update_parameters(model)
    assert average.eval()([7, 8]).tolist() == [-2, 0]
    model.table.evict(optimizer, keep=0), step(model, optimizer, 8)
    average.update_parameters(model)
    with pytest.raises(ValueError, match="Make a new AveragedModel after evict"):
        average([8])
    (average := AveragedModel(model)).update_parameters(model)
    assert average.eval()([7, 8]).tolist() == [0, -1]


@pytest.mark.parametrize(
    "update",
    [
        lambda old, new: old.lerp_(new, 0.1),
        lambda old, new: old.copy_(0.9 * old + 0.1 * new),
        lambda old, new: old.mul_(0.9).add_(new, alpha=0.1),
        lambda old, new: torch._foreach_lerp_([old], [new], 0.1),
    ],
)
@pytest.mark.parametrize("keys", [[1], [1, 2]])
def test_an_average_through_state_dicts_is_refused(update, keys):
    first, second = Holder(None), Holder(None)
    first([3]), second(keys)
    with pytest.raises(RuntimeError, match=r"use torch\.optim\.swa_utils\.AveragedModel"):
        update(*(each.table.state_dict()["weight"] for each in (first, second)))


def test_a_state_dict_can_be_edited_and_stored():
    (model := Holder(None, init_std=1))([3])
    want, state = 2 * model([3]).detach(), model.state_dict()
    state["held.weight"].mul_(2)
    assert type(copy.deepcopy(state)["held.weight"]) is torch.Tensor
    model.load_state_dict(safetensors.torch.load(safetensors.torch.save(state)))
    assert torch.equal(model([3]), want)


OPTIMIZERS = [
    partial(tsg.optim.FTRL, lr=0.1, warm_start=True),
    partial(tsg.optim.Adagrad, lr=0.1, initial_accumulator_value=0.5),
    partial(torch.optim.Adagrad, lr=0.1, initial_accumulator_value=0.5),
    partial(torch.optim.SGD, lr=0.1, momentum=0.9),
]


@each_holder
@pytest.mark.parametrize("make", OPTIMIZERS)
@pytest.mark.parametrize("way", ["state dict", "checkpoint"])
def test_a_loaded_key_does_not_inherit_another_keys_state(kind, make, way, tmp_path):
    model, fresh = Holder(kind), Holder(kind)
    step(model, optimizer := make(model.parameters()), 10)
    saved = copy.deepcopy(model.state_dict())
    tsg.distributed.save(tmp_path, model)
    model.table.evict(optimizer, keep=0)
    (-50 * model([20])).sum().backward(), optimizer.step(), optimizer.zero_grad()
    model.load_state_dict(saved) if way == "state dict" else tsg.distributed.load(tmp_path, model)
    fresh.load_state_dict(saved)
    before = model([10]).item()
    step(model, optimizer, 10), step(fresh, make(fresh.parameters()), 10)
    assert model([10]).item() == fresh([10]).item() < before


@each_holder
@pytest.mark.parametrize("replace", [torch.clone, torch.Tensor.contiguous, copy.deepcopy])
def test_slots_that_were_replaced_still_start_new_keys(kind, replace):
    results = []
    for way in (lambda slot: slot, replace):
        optimizer = tsg.optim.FTRL((model := Holder(kind)).parameters(), lr=0.1)
        step(model, optimizer, 1)
        for state in optimizer.state.values():
            state.update({name: way(slot) for name, slot in state.items()})
        step(model, optimizer, 1, 2)
        results.append(model([1, 2]))
    assert torch.equal(*results) and results[0].all()


@each_holder
@pytest.mark.cpu_only
def test_threads_that_train_or_read_get_their_own_keys_rows(kind):
    model, stop = Holder(kind, 50_000, init_std=1), threading.Event()
    keys = torch.arange(40_000) * 7919
    want = Holder(kind, 50_000, init_std=1)(keys).detach()
    model(keys[:100])

    @torch.no_grad()
    def read():
        while not stop.is_set():
            assert torch.equal(model(keys[:100]), want[:100])

    def train(first):
        for own in torch.arange(first, len(keys), 3).split(200):
            assert torch.equal(model(keys[own]), want[own])

    with ThreadPoolExecutor(5) as pool:
        reader = pool.submit(read)
        try:
            list(pool.map(train, range(4)))
        finally:
            stop.set()
        reader.result()
    assert_close(model.table.items(), (keys, want[:, None]), rtol=0, atol=0)


@each_holder
@pytest.mark.cpu_only
def test_shared_memory_serves_and_does_not_train(kind):
    want = (model := Holder(kind, init_std=1))([5]).detach()
    with pytest.raises(RuntimeError, match="Train it in one process"):
        model.share_memory()
    assert not any(each.is_shared() for each in model.parameters())
    assert torch.equal(model.eval().share_memory()([5]), want)
    with pytest.raises(RuntimeError, match="Train it in one process"):
        model.train()([6])


@needs_torchscript
@each_holder
def test_a_scripted_table_in_training_mode_trains_known_keys_and_refuses_others(kind):
    (model := Holder(kind))([5])
    scripted = torch.jit.script(model.held)

    def call(key):
        out = scripted({"t": T([[key]])} if kind else T([[key]]))
        return out["t"] if isinstance(out, dict) else out

    call(5).backward()
    tsg.optim.SGD(model.parameters(), lr=1).step()
    assert model([5]).item() == -1
    with pytest.raises(torch.jit.Error, match=r"would not train.*call eval\(\)"):
        call(6)
    scripted.eval()
    assert call(6).item() == 0


@each_holder
def test_an_initialisation_that_no_key_would_get_is_refused(kind):
    torch.nn.init.normal_((model := Holder(kind)).table.weight)
    with pytest.raises(ValueError, match=r"Pass init_std.*reset_parameters"):
        model([1])
    model.table.reset_parameters()
    assert model([1]).item() == 0


@each_holder
def test_settings_can_change_later(kind):
    (model := Holder(kind, 2))([1])
    model.table.init_std, model.table.when_full = 1.0, "skip"
    assert [bool(each) for each in model([1, 2, 3])] == [False, True, False]
    assert model.table.num_refused == 1
    with pytest.raises(ValueError, match="init_std is -1"):
        model.table.init_std = -1
    model.table.min_count = 2
    with pytest.raises(ValueError, match="min_count is 2, but was 1 when the table was made"):
        model([4])
