import json
import os

import pytest
import torch
from helpers import HAS_TORCHSCRIPT, same_bits, snapshot
from ranks import on_ranks
from test_sharded import Model, full_state, ids_of, make_optimizer
from torch.testing import assert_close

import torch_sparsegrad as tsg
from torch_sparsegrad._tables import store
from torch_sparsegrad.distributed import data_parallel, load, load_for_serving, save


def trained(rank, sharded=True, steps=2):
    model = Model(sharded, fused=True)
    parallel, optimizer = data_parallel(model), make_optimizer(model, "ftrl")
    for step in range(steps):
        parallel(ids_of(rank, step, 4)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return parallel, optimizer


def everything(parallel, optimizer):
    """Returns the unsharded weights, accumulators and linear terms. It overwrites the weights."""
    model = parallel.module
    result = [{name: tensor.clone() for name, tensor in full_state(model).items()}]
    for slot in ("accumulator", "linear"):
        for parameter in model.parameters():
            parameter.data.copy_(optimizer.state[parameter][slot])
        result.append({name: tensor.clone() for name, tensor in full_state(model).items()})
    return result


def train_and_save(rank, world, path, sharded=True):
    # Tiny blocks make each shard span several.
    store._BLOCK_ELEMENTS, before = 8, store._BLOCK_ELEMENTS
    parallel, optimizer = trained(rank, sharded)
    optimizer.param_groups[0]["l2"] = 0.25
    save(path, parallel, optimizer, extra={"step": 2})
    store._BLOCK_ELEMENTS = before
    return everything(parallel, optimizer)


def load_everything(rank, world, path, sharded=True):
    parallel, optimizer = trained(rank, sharded, steps=0)
    assert (
        load(path, parallel, optimizer) == {"step": 2} and optimizer.param_groups[0]["l2"] == 0.25
    )
    return everything(parallel, optimizer)


def test_resharding_keeps_the_bits(tmp_path):
    want = on_ranks(4, train_and_save, tmp_path)[0]
    loaded = [load_everything(0, 1, tmp_path), load_everything(0, 1, tmp_path, sharded=False)]
    for got in (
        loaded + on_ranks(3, load_everything, tmp_path) + on_ranks(2, load_everything, tmp_path)
    ):
        assert_close(got, want, rtol=0, atol=0)


def test_a_plain_model_loads_into_a_sharded_one(tmp_path):
    want = train_and_save(0, 1, tmp_path, sharded=False)
    assert_close(on_ranks(2, load_everything, tmp_path)[1], want, rtol=0, atol=0)


def state_of_rows(rank, world, path, saves):
    table = tsg.distributed.ShardedEmbeddingBag(7, 3)
    optimizer = tsg.optim.RowwiseAdagrad(table.parameters())
    sums, own = optimizer.state[table.weight]["sum"], torch.arange(7.0)[rank::world]
    if saves:
        sums.copy_(own)
    (save if saves else load)(path, table, optimizer)
    assert torch.equal(optimizer.state[table.weight]["sum"], own)


def test_state_with_one_number_a_row_is_resharded(tmp_path):
    on_ranks(2, state_of_rows, tmp_path, True)
    on_ranks(3, state_of_rows, tmp_path, False)


def test_one_of_torchs_optimizers_resumes(tmp_path):
    runs = []
    for resumes in (False, True):
        model = torch.nn.Sequential(
            tsg.distributed.ShardedEmbeddingBag(9, 2), torch.nn.Linear(2, 1)
        )
        optimizers = [
            torch.optim.SparseAdam(model[0].parameters()),
            torch.optim.Adam(model[1].parameters()),
        ]
        if resumes:
            load(tmp_path, model, optimizers)
        for step in range(resumes, 2):
            model(torch.tensor([[1, 2]])).backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
            if step == 0:
                save(tmp_path, model, optimizers)
        runs.append(snapshot(*optimizers))
    assert same_bits(runs[0][:3], runs[1][:3]) and torch.equal(runs[0][3], runs[1][3])


def refuses(rank, world, path, error, message):
    parallel, optimizer = trained(rank, steps=0)
    before = snapshot(optimizer)
    with pytest.raises(error, match=message):
        load(path, parallel, optimizer)
    assert same_bits(before, snapshot(optimizer))


def flip_a_bit(file):
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)


@pytest.mark.parametrize("pattern", ["data-*/rank-0.safetensors", "manifest.json"])
@pytest.mark.parametrize("damage", [flip_a_bit, os.remove, lambda file: os.truncate(file, 20)])
def test_a_damaged_checkpoint_is_refused_by_name(tmp_path, pattern, damage):
    train_and_save(0, 1, tmp_path)
    (file,) = tmp_path.glob(pattern)
    damage(file)
    is_absent = damage is os.remove and pattern == "manifest.json"
    refuses(0, 1, tmp_path, FileNotFoundError if is_absent else RuntimeError, file.name)
    if damage is flip_a_bit:
        on_ranks(2, refuses, tmp_path, RuntimeError, file.name)


def test_a_checkpoint_that_does_not_fit_is_refused_by_name(tmp_path):
    for change, message in [
        (
            lambda m: m.add_module("alone", tsg.nn.EmbeddingBag(24, 4)),
            r"alone.weight is a table of \[24, 4\]",
        ),
        (lambda m: m.head.double(), "head.bias is .*float64"),
        (lambda m: m.register_buffer("more", torch.ones(1)), "more is .* there, but missing here"),
        (lambda m: None, r"optimizers is \['Adagrad'\]"),
    ]:
        model = Model(False, True)
        change(model)
        save(tmp_path, model, make_optimizer(model, "adagrad"))
        refuses(0, 1, tmp_path, ValueError, message)
    manifest = tmp_path / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 3}))
    refuses(0, 1, tmp_path, RuntimeError, "format 3.*upgrade")


def test_extra_that_could_not_be_loaded_is_refused(tmp_path):
    with pytest.raises(TypeError, match="Path"):
        save(tmp_path, Model(False, True), extra=tmp_path)


@pytest.mark.parametrize("compact", [False, True])
@pytest.mark.cpu_only
def test_a_sharded_checkpoint_becomes_a_servable_model(tmp_path, compact):
    whole = Model(False, False)
    whole.load_state_dict(on_ranks(2, train_and_save, tmp_path)[0][0])
    served, ids = (
        load_for_serving(tmp_path, Model(True, True).to("meta"), compact=compact),
        ids_of(0, 0, 9),
    )
    assert torch.equal(served(ids), whole(ids))
    collection = torch.jit.script(served.collection) if HAS_TORCHSCRIPT else served.collection
    assert torch.equal(collection({"a2": ids})["a2"], whole.collection({"a2": ids})["a2"])
