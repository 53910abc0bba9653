"""Tests Embedding, the unpooled table that gives one row for each id."""

import io

import pytest
import torch
from helpers import both_modes, flat, needs_torchscript
from ranks import on_ranks
from torch.testing import assert_close

import torch_sparsegrad as tsg

each_gradient = pytest.mark.parametrize("kind", [{"fused": True}, {}, {"sparse": False}])


@each_gradient
@pytest.mark.parametrize("shape", [(), (0,), (7,), (3, 0), (4, 5), (2, 3, 4)])
@pytest.mark.parametrize("padding_idx", [None, -2])
def test_it_is_torchs(kind, shape, padding_idx):
    torch.manual_seed(1)
    ours = tsg.nn.Embedding(6, 3, padding_idx=padding_idx, **kind)
    torch.manual_seed(1)
    theirs = torch.nn.Embedding(6, 3, padding_idx=padding_idx)
    assert isinstance(ours, torch.nn.Embedding)
    assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    ids = torch.randint(6, shape[::-1], dtype=torch.int32).permute(list(range(len(shape)))[::-1])
    outputs = [table(ids) for table in (ours, theirs)]
    assert torch.equal(*outputs)
    torch.autograd.backward(outputs, [torch.randn(*shape, 3)] * 2)
    assert_close(ours.weight.grad.to_dense(), theirs.weight.grad)


@both_modes
def test_ragged_and_jagged_ids_keep_their_rows(fused):
    table = tsg.nn.Embedding.from_pretrained(torch.arange(4.0)[:, None], freeze=False, fused=fused)
    deep = table(tsg.RaggedTensor.from_list([[[3, 1], []], [[1]]]))
    assert deep.to_list() == [[[[3], [1]], []], [[[1]]]]
    rows = [torch.tensor([2, 0]), torch.tensor([2])]
    jagged = table(torch.nested.nested_tensor(rows, layout=torch.jagged))
    assert [flat(row) for row in jagged.unbind()] == [[2, 0], [2]]
    (deep.flat_values.sum() + jagged.values().sum()).backward()
    assert flat(table.weight.grad) == [1, 2, 2, 1]


@pytest.mark.parametrize(
    ("ids", "error", "message"),
    [
        (torch.tensor([[0, 4]]), IndexError, r"ids\[1\] = 4 is outside \[0, 4\)"),
        (torch.tensor([-1]), IndexError, r"ids\[0\] = -1"),
        (torch.tensor([0.0]), ValueError, "ids is float32"),
        ([0], TypeError, "input is a list"),
    ],
)
def test_bad_ids(ids, error, message, device):
    with pytest.raises(error, match=message):
        tsg.nn.Embedding(4, 2)(ids.to(device) if isinstance(ids, torch.Tensor) else ids)


def model_of(fused=True):
    table = tsg.nn.Embedding(40, 3, padding_idx=1, fused=fused)
    table.weight.data[1], table.weight.data[20:] = 5, 0
    return torch.nn.Sequential(table, torch.nn.Linear(3, 1))


@pytest.mark.parametrize("way", [pytest.param("script", marks=needs_torchscript), "export"])
@pytest.mark.parametrize("compact", [False, True])
def test_it_is_served_at_any_size(way, compact):
    model, file = model_of(), io.BytesIO()
    served = tsg.nn.compact(model) if compact else model
    if way == "script":
        torch.jit.save(torch.jit.script(served), file)
    else:
        sizes = {0: torch.export.Dim("batch"), 1: torch.export.Dim("length")}
        program = torch.export.export(served, (torch.randint(40, (4, 5)),), dynamic_shapes=(sizes,))
        # The private op _look_up may change between releases, so no export may contain it.
        assert "_look_up" not in str(program.run_decompositions())
        torch.export.save(program, file)
    file.seek(0)
    served = torch.jit.load(file) if way == "script" else torch.export.load(file).module()
    ids = torch.arange(40).view(20, 2)
    assert torch.equal(served(ids), model(ids))


@both_modes
def test_compiled_training(fused):
    torch.compiler.reset()
    model, ids, gradients = model_of(fused), torch.randint(40, (6, 5)), []
    for form in (model, torch.compile(model, fullgraph=True, backend="aot_eager")):
        form(ids).square().sum().backward()
        gradients.append(model[0].weight.grad)
        model.zero_grad()
    assert type(gradients[0]) is type(gradients[1])
    assert_close(*(gradient.to_dense() for gradient in gradients))


@pytest.mark.parametrize("compact", [False, True])
@pytest.mark.cpu_only
def test_a_checkpoint_is_served(tmp_path, compact):
    model, ids = model_of(), torch.arange(40).view(8, 5)
    tsg.distributed.save(tmp_path, model)
    served = tsg.distributed.load_for_serving(tmp_path, model_of().to("meta"), compact=compact)
    assert torch.equal(served(ids), model(ids))


def train_replicated(rank, world, fused):
    table = tsg.nn.Embedding.from_pretrained(torch.zeros(3, 1), freeze=False, fused=fused)
    tsg.distributed.data_parallel(table)(torch.tensor([rank, 2])).sum().backward()
    tsg.optim.SGD(table.parameters(), lr=1).step()
    return flat(table.weight)


@both_modes
def test_replicas_average_their_gradients(fused):
    assert on_ranks(2, train_replicated, fused) == [[-0.5, -0.5, -1]] * 2


def test_a_table_cannot_change_between_pooling_and_not():
    with pytest.raises(ValueError, match="mode is 'unpooled'"):
        tsg.nn.EmbeddingBag(2, 1).mode = "unpooled"
    with pytest.raises(ValueError, match="Embedding does not pool"):
        tsg.nn.Embedding(2, 1).mode = "sum"
