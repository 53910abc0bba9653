import pytest
import torch
from helpers import assert_golden, each_golden, flat, golden
from torch.autograd import gradcheck, gradgradcheck

import torch_sparsegrad as tsg

each_mode = pytest.mark.parametrize("mode", ["sum", "mean", "sqrt_n"])

OUTSIDE = r"(indices|segment_ids)\[\d+\] = -?\d+ is outside"


def op(mode, suffix=""):
    return getattr(tsg, f"sparse_segment_{mode}{suffix}")


@each_golden("segment")
def test_tensorflow_vectors(name, case):
    mode, dtype = (
        str(case["combiner"]).replace("sqrtn", "sqrt_n"),
        getattr(torch, str(case["dtype"])),
    )
    data = torch.tensor(case["data"]).to(dtype)
    ids = torch.tensor(case["indices"]), torch.tensor(case["segment_ids"])
    segments = None if case["num_segments"] < 0 else int(case["num_segments"])
    refusal = (ValueError, "must not decrease") if "unsorted" in name else (IndexError, OUTSIDE)
    if "mismatch" in name:
        refusal = ValueError, "indices has 2 elements, but segment_ids has 1"
    if case["forward_ok"]:
        assert_golden(op(mode)(data, *ids, segments), case["output"])
    else:
        with pytest.raises(refusal[0], match=refusal[1]):
            op(mode)(data, *ids, segments)
    if "grad" not in case:
        return
    arguments = (torch.tensor(case["grad"]).to(dtype), *ids, len(data))
    if not case["grad_ok"]:
        for suffix in ("_grad", "_grad_v2"):
            with pytest.raises(refusal[0], match=refusal[1]):
                op(mode, suffix)(*arguments)
        return
    values, rows = op(mode, "_grad_v2")(*arguments)
    assert_golden(values, case["grad_values"])
    assert_golden(rows, case["grad_indices"])
    assert_golden(op(mode, "_grad")(*arguments), case["grad_dense"])


@each_mode
@pytest.mark.parametrize("shape", ["basic", "rank1", "rank4", "gaps"])
def test_sparse_gradient_is_grad_v2(mode, shape):
    case = golden("segment")[f"{mode.replace('_', '')}_{shape}"]
    data = torch.tensor(case["data"], requires_grad=True)
    out = op(mode)(
        data,
        torch.tensor(case["indices"]),
        torch.tensor(case["segment_ids"]),
        len(case["grad"]),
        True,
    )
    (gradient,) = torch.autograd.grad(out, data, torch.tensor(case["grad"]))
    assert gradient.is_coalesced()
    assert gradient.indices()[0].tolist() == case["grad_indices"].tolist()
    assert_golden(gradient.values(), case["grad_values"])


@each_mode
def test_gradcheck(mode):
    ids, segments = torch.tensor([4, 0, 4, 2, 2]), torch.tensor([0, 0, 0, 2, 3])
    data, grad = (torch.randn(5, 3, dtype=torch.float64, requires_grad=True) for _ in range(2))
    for check in (gradcheck, gradgradcheck):
        assert check(lambda d: op(mode)(d, ids, segments), data)
    assert gradcheck(lambda g: op(mode, "_grad")(g, ids, segments.flip(0), 6), grad)
    assert gradcheck(lambda g: op(mode, "_grad_v2")(g, ids, segments.flip(0), 6)[0], grad)


def test_a_table_that_is_no_leaf_gets_a_dense_gradient():
    data = torch.ones(3, 1, requires_grad=True)
    tsg.sparse_segment_sum(
        data * 2, torch.tensor([1]), torch.tensor([0]), None, True
    ).sum().backward()
    assert not data.grad.is_sparse and flat(data.grad) == [0, 2, 0]


@pytest.mark.parametrize("suffix", ["_grad", "_grad_v2"])
@pytest.mark.parametrize(("index", "segment", "name"), [(-2, 0, "indices"), (0, -2, "segment_ids")])
def test_a_negative_id_in_a_gradient_op(suffix, index, segment, name):
    grad, zero = torch.ones(1, 1), torch.tensor([0])
    with pytest.raises(IndexError, match=rf"{name}\[0\] = -2"):
        op("mean", suffix)(grad, torch.tensor([index]), torch.tensor([segment]), 5)
    assert flat(op("mean", "_grad")(grad, zero, zero, 2)) == [1, 0]
