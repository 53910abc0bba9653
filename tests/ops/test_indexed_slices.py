import pytest
import torch
from helpers import assert_golden, each_golden, five_rows, flat
from torch.autograd import gradcheck

import torch_sparsegrad as tsg
from torch_sparsegrad import IndexedSlices


@each_golden("indexed_slices")
def test_tensorflow_vectors(name, case):
    def slices(suffix=""):
        pair = (torch.tensor(case[key + suffix]) for key in ("indices", "values"))
        return IndexedSlices(*pair, case.get("dense_shape"))

    kind = str(case["kind"])
    # TensorFlow silently drops a negative id, where this package raises an error.
    if kind == "densify" and (not case["ok"] or name == "negative_dropped"):
        refusal = IndexError, r"indices\[\d+\] = -?\d+ is outside"
        error, message = (ValueError, "dense_shape is None") if "no_" in name else refusal
        with pytest.raises(error, match=message):
            slices().to_dense()
    elif kind == "densify":
        assert_golden(slices().to_dense(), case["dense"])
        assert_golden(slices().coalesce().to_sparse().to_dense(), case["dense"])
    elif kind == "add":
        assert_golden((slices("0") + slices("1")).to_dense(), case["dense"])
    elif kind == "scale":
        scaled = float(case["factor"]) * slices()
        assert_golden(scaled.indices, case["out_indices"])
        assert_golden(scaled.values, case["out_values"])
    elif kind == "dedup":
        # coalesce sorts the indices, so TensorFlow's result is sorted to match.
        merged, order = slices().coalesce(), case["out_indices"].argsort()
        assert merged.indices.tolist() == case["out_indices"][order].tolist()
        assert_golden(merged.values, case["out_values"][order])
    else:
        params = torch.zeros_like(torch.tensor(case["dense"])).requires_grad_()
        loss = sum(
            (tsg.gather(params, s.indices) * s.values).sum() for s in (slices("0"), slices("1"))
        )
        if "dense_term" in case:
            loss = loss + (params * torch.tensor(case["dense_term"])).sum()
        loss.backward()
        assert params.grad.is_sparse == case["result_is_sparse"]
        assert_golden(IndexedSlices.from_grad(params).to_dense(), case["dense"])


@pytest.mark.parametrize("kind", [{"fused": True}, {}, {"sparse": False}])
def test_read_change_and_hand_back_a_gradient(kind):
    table = five_rows(mode="sum", **kind)
    table(torch.tensor([[3, 1, 3]])).backward()
    gradient = IndexedSlices.from_grad(table.weight)
    assert (gradient.indices.tolist(), flat(gradient.values), gradient.shape) == (
        [1, 3],
        [1, 2],
        (5, 1),
    )
    extra = IndexedSlices(torch.tensor([0, 3]), torch.ones(2, 1))
    table.weight.grad = sum([gradient / 2, -extra]).to_sparse()
    torch.optim.SGD(table.parameters(), lr=1).step()
    assert flat(table.weight) == [2, 1.5, 3, 4, 5]


def test_gradcheck():
    indices = torch.tensor([[3, 0], [3, 1]])
    values = torch.randn(2, 2, 3, dtype=torch.float64, requires_grad=True)
    assert gradcheck(lambda v: (IndexedSlices(indices, v, (5, 3)) * 2).to_dense(), values)
    assert gradcheck(lambda v: IndexedSlices(indices, v).coalesce().values, values)
    assert gradcheck(lambda v: IndexedSlices.from_dense(v).values, values)
    assert gradcheck(lambda v: tsg.gather(v * 1, indices % 2), values)


def test_bad_slices():
    ids, values = torch.tensor([0, 4]), torch.ones(2, 3)
    for action, error, message in [
        (
            lambda: IndexedSlices(ids, values, (4, 3)),
            IndexError,
            r"indices\[1\] = 4 is outside \[0, 4\)",
        ),
        (lambda: IndexedSlices(ids, values, (5, 2)), ValueError, r"dense_shape is \[5, 2\]"),
        (lambda: IndexedSlices(ids, values[:1]), ValueError, r"values has shape \[1, 3\]"),
        (
            lambda: IndexedSlices(ids, values) + IndexedSlices(ids * 0, values, (2, 3)),
            IndexError,
            r"\[1\] = 4",
        ),
        (
            lambda: IndexedSlices(ids, values, (5, 3)) + IndexedSlices(ids, values, (6, 3)),
            ValueError,
            "cannot add",
        ),
        (lambda: IndexedSlices(ids, values) * values, TypeError, "scalar"),
        (lambda: IndexedSlices.from_sparse(values.to_sparse()), ValueError, "sparse_dim 2"),
    ]:
        with pytest.raises(error, match=message):
            action()


def test_expanded_values_survive_to_sparse():
    slices = IndexedSlices(torch.tensor([1]), torch.ones(()).expand(1, 1), (2, 1))
    assert flat(slices.to_sparse()) == [0, 1]
