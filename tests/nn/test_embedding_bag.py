import copy
import io
import pickle

import pytest
import torch
from helpers import both_modes, five_rows, flat, same_bits, snapshot
from torch.autograd import gradcheck
from torch.testing import assert_close

import torch_sparsegrad as tsg

tensor = torch.tensor


@both_modes
def test_empty_bags(fused):
    table = five_rows(fused=fused)
    out = table(tensor([1, 1, 3]), tensor([0, 0, 3]))
    out.sum().backward()
    assert flat(out) == pytest.approx([0, 2.666667, 0])
    assert flat(table.weight.grad) == pytest.approx([0, 2 / 3, 0, 1 / 3, 0])


@both_modes
@pytest.mark.parametrize(("mode", "want"), [("sum", 14), ("mean", 3.5), ("sqrt_n", 4.427189)])
def test_weights_with_every_mode(fused, mode, want):
    out = five_rows(mode=mode, fused=fused)(tensor([1, 3]), tensor([0]), tensor([1.0, 3.0]))
    assert out.item() == pytest.approx(want)


@pytest.mark.parametrize("mode", ["mean", "sqrt_n"])
def test_a_zero_divisor_gives_zeros(mode):
    table, weights = five_rows(mode=mode), torch.zeros(1, 2, requires_grad=True)
    out = table(tensor([[1, 3]]), None, weights)
    out.backward()
    assert flat(out) + flat(weights.grad) + flat(table.weight.grad) == [0] * 8


@both_modes
def test_offsets_that_disagree_with_the_ids(fused):
    with pytest.raises(ValueError, match=r"offsets\[2\] = 2 .* ids, 3"):
        five_rows(include_last_offset=True, fused=fused)(tensor([1, 1, 3]), tensor([0, 1, 2]))


@both_modes
def test_an_id_out_of_range(fused):
    table = five_rows(fused=fused)
    optimizer = tsg.optim.FTRL(table.parameters())
    before = snapshot(optimizer)
    with pytest.raises(IndexError, match=r"\bembedding_bag: ids\[1\] = 5 is outside \[0, 5\)"):
        table(tensor([1, 5]), tensor([0])).backward()
    optimizer.step()
    assert same_bits(before, snapshot(optimizer))


@pytest.mark.parametrize("options", [{"fused": True}, {}, {"sparse": False}])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_sums(options, dtype):
    table = tsg.nn.EmbeddingBag(5, 1, mode="sum", dtype=dtype, **options)
    table(torch.full((4096, 1), 2)).sum().backward()
    assert flat(table.weight.grad) == [0, 0, 4096, 0, 0]


@pytest.mark.parametrize("mode", ["sum", "mean"])
@pytest.mark.parametrize("options", [{}, {"padding_idx": -2}, {"include_last_offset": True}])
@pytest.mark.parametrize("kind", [{"fused": True}, {}, {"sparse": False}])
def test_agrees_with_torch(mode, options, kind):
    torch.manual_seed(1)
    ours = tsg.nn.EmbeddingBag(9, 5, mode=mode, **options, **kind)
    torch.manual_seed(1)
    theirs = torch.nn.EmbeddingBag(9, 5, mode=mode, **options)
    assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    for inputs in [
        (torch.randint(9, (30,)), tensor([0, 4, 4, 17, 30])),
        (torch.randint(9, (4, 6)),),
    ]:
        outputs = [table(*inputs) for table in (ours, theirs)]
        grad = torch.randn_like(outputs[0])
        torch.autograd.backward(outputs, [grad, grad])
        assert_close(*outputs)
        assert_close(ours.weight.grad.to_dense(), theirs.weight.grad)


@pytest.mark.parametrize("mode", ["sum", "mean", "sqrt_n"])
def test_gradcheck_in_table_and_weights(mode):
    ids, offsets = tensor([4, 0, 4, 2, 1, 1]), tensor([0, 3, 3, 5])
    table = torch.randn(5, 3, dtype=torch.float64, requires_grad=True)
    weights = (torch.rand(6, dtype=torch.float64) + 0.5).requires_grad_()
    ops = torch.ops.torch_sparsegrad
    assert gradcheck(
        lambda t, w: ops.embedding_bag(t, ids, offsets, w, mode, False, 2), (table, weights)
    )

    def twice(t, w):
        lists = (
            [0, 0],
            [ids, ids],
            [offsets, offsets],
            [None, w],
            [mode],
            [False] * 2,
            [2],
            [False],
        )
        return tuple(ops.embedding_bag_collection([t], *lists))

    assert gradcheck(twice, (table, weights))


def test_the_sparse_gradient_has_distinct_rows():
    table = five_rows(mode="sum")
    table(tensor([[3, 1, 3]])).backward()
    assert table.weight.grad._indices().tolist() == [[1, 3]]
    assert table.weight.grad._values().tolist() == [[1], [2]]


@pytest.mark.parametrize(
    "optimizer", [torch.optim.SGD, torch.optim.Adagrad, torch.optim.SparseAdam]
)
def test_torchs_optimizers_take_the_sparse_gradient(optimizer):
    ours = five_rows()
    theirs = torch.nn.EmbeddingBag.from_pretrained(
        ours.weight.detach().clone(), freeze=False, sparse=True
    )
    for table in (ours, theirs):
        table(tensor([[3, 1, 3]])).backward()
        optimizer(table.parameters(), lr=0.1).step()
    assert_close(ours.weight, theirs.weight)


@pytest.mark.parametrize(
    "convert", [lambda rt: rt, lambda rt: rt.to_nested()], ids=["ragged", "jagged"]
)
def test_ragged_ids_and_weights(convert):
    ids = tsg.RaggedTensor.from_list([[1, 3], [], [0]])
    weights = tsg.RaggedTensor.from_list([[1.0, 3.0], [], [2.0]])
    assert flat(five_rows()(convert(ids))) == [3, 0, 1]
    assert flat(five_rows()(convert(ids), None, convert(weights))) == [3.5, 0, 1]
    with pytest.raises(ValueError, match=r"row_splits\[1\] is 2 in one ragged tensor and 1"):
        five_rows()(convert(ids), None, tsg.RaggedTensor.from_list([[1.0], [3.0], [2.0]]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mode": "max"}, "mode is 'max'"),
        ({"padding_idx": 5}, "padding_idx is 5"),
        ({"num_embeddings": -1}, "num_embeddings is -1"),
        ({"embedding_dim": 2.0}, "embedding_dim is 2.0"),
        ({"dtype": torch.int64}, "dtype is torch.int64"),
        ({"fused": True, "sparse": False}, "fused is True"),
    ],
)
@pytest.mark.parametrize("table", [tsg.nn.EmbeddingBag, tsg.distributed.ShardedEmbeddingBag])
def test_bad_options(table, options, message):
    with pytest.raises(
        TypeError if message.startswith(("embedding_dim", "dtype")) else ValueError, match=message
    ):
        table(**{"num_embeddings": 5, "embedding_dim": 2} | options)


@both_modes
def test_copies_are_independent(fused):
    table = five_rows(fused=fused)
    table(tensor([[1]])).backward()
    file = io.BytesIO()
    torch.save(table, file)
    file.seek(0)
    for other in (
        copy.deepcopy(table),
        pickle.loads(pickle.dumps(table)),
        torch.load(file, weights_only=False),
    ):
        other(tensor([[4]])).backward()
        assert other.fused == fused and flat(other.weight.grad) == [0, 0, 0, 0, 1]
    assert flat(table.weight.grad) == [0, 1, 0, 0, 0]


@both_modes
def test_autocast(fused, device):
    table, weights = five_rows(mode="sum", fused=fused), torch.nn.Linear(1, 2)
    with torch.autocast(device, torch.bfloat16):
        gains = weights(torch.ones(1, 1))
        out = table(tensor([[1, 3]]), None, gains)
    out.backward()
    assert out.dtype == torch.float32 and flat(weights.bias.grad) == [2, 4]
    assert flat(table.weight.grad)[1::2] == flat(gains)


@both_modes
def test_meta_device(fused, device):
    table = tsg.nn.EmbeddingBag(10**12, 8, fused=fused, device="meta")
    optimizer = tsg.optim.FTRL(table.parameters())
    out = table(torch.zeros(3, 2, dtype=torch.int64, device="meta"))
    out.sum().backward()
    optimizer.step()
    assert out.shape == (3, 8) and table.weight.grad.shape == (10**12, 8)
    real = tsg.nn.EmbeddingBag(5, 1, fused=fused, device="meta").to_empty(device=device)
    real.load_state_dict(five_rows().state_dict())
    assert real(tensor([[1]])).item() == 2


@both_modes
@pytest.mark.parametrize("closed", [False, True])
@pytest.mark.parametrize("size", [1, 3, 1500])
@pytest.mark.parametrize("moved", [None, 1, -2], ids=["even", "first uneven", "last uneven"])
def test_bags_of_one_size_and_nearly_so(fused, closed, size, moved):
    bags = 150_000 // size
    offsets, ids = torch.arange(bags + closed) * size, torch.randint(1000, (bags * size,))
    if moved is not None:
        offsets[moved] -= 1
    options = {"include_last_offset": closed, "dtype": torch.float64}
    ours, theirs = (
        tsg.nn.EmbeddingBag(1000, 2, fused=fused, **options),
        torch.nn.EmbeddingBag(1000, 2, **options),
    )
    theirs.load_state_dict(ours.state_dict())
    grad, outputs = torch.randn(bags, 2, dtype=torch.float64), []
    for table, optim in ((ours, tsg.optim), (theirs, torch.optim)):
        outputs.append(table(ids, offsets))
        outputs[-1].backward(grad)
        optim.Adagrad(table.parameters(), initial_accumulator_value=1).step()
    torch.testing.assert_close((outputs[0], ours.weight), (outputs[1], theirs.weight))


@both_modes
@pytest.mark.parametrize("rows", [2**31, 2**31 + 1, 2**40])
@pytest.mark.parametrize("weights", [None, [[1.0]]])
def test_a_gradient_keeps_ids_past_32_bits(fused, rows, weights):
    table = tsg.nn.EmbeddingBag.from_pretrained(
        torch.ones(1, 1).expand(rows, 1), freeze=False, fused=fused
    )
    table(torch.tensor([[rows - 1]]), None, weights and torch.tensor(weights)).backward()
    assert tsg.IndexedSlices.from_grad(table.weight).indices.tolist() == [rows - 1]
