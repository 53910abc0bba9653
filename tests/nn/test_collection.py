import copy

import pytest
import torch
from helpers import both_modes, five_rows, same_bits, snapshot
from torch.testing import assert_close

import torch_sparsegrad as tsg

FEATURES = {"seen": "movie", "liked": "movie", "who": "user", "when": "hour"}


def make_tables(fused):
    return {
        "movie": tsg.nn.EmbeddingBag(30, 4, mode="sqrt_n", padding_idx=0, fused=fused),
        "user": tsg.nn.EmbeddingBag(20, 3, mode="sum", fused=fused, dtype=torch.float64),
        "hour": tsg.nn.EmbeddingBag(24, 1, include_last_offset=True, sparse=False),
    }


@both_modes
def test_trains_as_separate_tables_do(fused):
    tables = make_tables(fused)
    collection = tsg.nn.EmbeddingBagCollection(copy.deepcopy(tables), FEATURES)
    optimizers = [
        tsg.optim.Adagrad(m.parameters(), 0.1) for m in (collection, torch.nn.ModuleDict(tables))
    ]
    for _ in range(3):
        inputs = {
            "when": torch.randint(24, (5,)),
            "seen": tsg.RaggedTensor.from_row_lengths(torch.randint(30, (9,)), [4, 0, 5]),
            "who": torch.randint(20, (3, 2)),
            "liked": torch.randint(30, (7,)),
        }
        offsets = {"when": torch.tensor([0, 1, 5]), "liked": torch.tensor([0, 3])}
        weights = {"liked": torch.rand(7, requires_grad=True)}
        together = collection(inputs, offsets, weights)
        apart = {
            f: tables[FEATURES[f]](ids, offsets.get(f), weights.get(f)) for f, ids in inputs.items()
        }
        assert_close(together, apart)
        weight_grads = []
        for outputs, optimizer in zip((together, apart), optimizers, strict=True):
            sum(out.square().sum() for out in outputs.values()).backward()
            weight_grads.append(weights["liked"].grad)
            weights["liked"].grad = None
            optimizer.step()
            optimizer.zero_grad()
        assert_close(*weight_grads)
    assert_close(*map(snapshot, optimizers))


@both_modes
@pytest.mark.parametrize("looked_up", [["a"], ["a", "b"]])
def test_an_unused_table_keeps_its_bits(fused, looked_up):
    collection = tsg.nn.EmbeddingBagCollection({name: five_rows(fused=fused) for name in "ab"})
    optimizer = tsg.optim.FTRL(collection.parameters(), warm_start=False)
    before = snapshot(optimizer)
    collection(dict.fromkeys(looked_up, torch.tensor([[1]])))["a"].backward()
    optimizer.step()
    assert same_bits(before[3:], snapshot(optimizer)[3:])
    assert not same_bits(before[:3], snapshot(optimizer)[:3])


def test_bad_names():
    tables, ids = {"a": five_rows()}, torch.tensor([[1]])
    with pytest.raises(ValueError, match=r"features\['f'\] is 'b'"):
        tsg.nn.EmbeddingBagCollection(tables, {"f": "b"})
    with pytest.raises(TypeError, match="tables has the name 3"):
        tsg.nn.EmbeddingBagCollection({3: five_rows()})
    with pytest.raises(TypeError, match=r"tables\['a'\] is a torch\.nn"):
        tsg.nn.EmbeddingBagCollection({"a": torch.nn.EmbeddingBag(2, 2)})
    with pytest.raises(ValueError, match="inputs has 'b'"):
        tsg.nn.EmbeddingBagCollection(tables)({"b": ids})
    with pytest.raises(ValueError, match="per_sample_weights has 'b'"):
        tsg.nn.EmbeddingBagCollection(tables)({"a": ids}, None, {"b": ids})
