import pytest
import torch
from helpers import assert_golden, each_golden

import torch_sparsegrad as tsg
from torch_sparsegrad import RaggedTensor


def assert_matches(part, case, prefix):
    assert_golden(getattr(part, "flat_values", part), case[f"{prefix}_values"])
    splits = getattr(part, "nested_row_splits", [])
    assert f"{prefix}_splits{len(splits)}" not in case
    for level, got in enumerate(splits):
        assert got.tolist() == case[f"{prefix}_splits{level}"].tolist()


@each_golden("ragged")
def test_tensorflow_vectors(name, case):
    rank, batched, values = (
        int(case["ragged_rank"]),
        bool(case["batched"]),
        torch.tensor(case["values"]),
    )
    splits = [torch.tensor(case[f"splits{level}"]) for level in range(rank)]

    def encode():
        rt = RaggedTensor.from_nested_row_splits(values, splits) if rank else values
        return tsg.ragged_tensor_to_variant(rt, batched)

    if not case["ok"]:
        with pytest.raises(ValueError, match=r"row_splits|batched|flat_values must have"):
            encode()
        return
    values.requires_grad_("cotangent" in case)
    parts = encode()
    assert len(parts) == case["num_parts"]
    for i, part in enumerate(parts):
        assert_matches(part, case, f"part{i}")
    assert_matches(tsg.ragged_tensor_from_variant(parts, batched, rank), case, "decoded")
    if "cotangent" not in case:
        return
    flats = [getattr(part, "flat_values", part) for part in parts]
    sizes = [len(each) if rank or not batched else 1 for each in flats]
    pieces = torch.tensor(case["cotangent"]).split(sizes) if sizes else []
    grads = [
        g.view_as(f) if used else None
        for g, f, used in zip(pieces, flats, case["present"], strict=True)
    ]
    offsets = torch.tensor([0, *sizes]).cumsum(0)
    by_op = tsg.ragged_tensor_to_variant_gradient(grads, offsets, list(values.shape), values.dtype)
    assert_golden(by_op, case["values_grad"])
    if used := [(f, g) for f, g in zip(flats, grads, strict=True) if g is not None]:
        torch.autograd.backward(*zip(*used, strict=True))
        assert_golden(values.grad, case["values_grad"])


@pytest.mark.parametrize(("used", "want"), [(slice(None), [2, 4, 6]), (slice(1), [2, 4, 0])])
def test_mapping_over_rows(used, want):
    values = torch.tensor([1.0, 2.0, 3.0], requires_grad=True)
    squares = tsg.map_rows(torch.square, RaggedTensor.from_row_lengths(values, [2, 0, 1]))
    squares[used].flat_values.sum().backward()
    assert values.grad.tolist() == want


def test_scalar_results_are_stacked():
    assert tsg.map_rows(torch.sum, RaggedTensor.from_list([[1, 2], [], [4]])).tolist() == [3, 0, 4]


def test_parts_that_disagree():
    plain = torch.ones(2, 3)
    for other, message in [
        (torch.ones(2, 4), r"\[1\] has shape \[2, 4\]"),
        (plain.double(), r"\[1\] is float64"),
        (RaggedTensor.from_padded(plain), r"parts\[1\] has ragged rank 1"),
    ]:
        with pytest.raises(ValueError, match=message):
            tsg.ragged_tensor_from_variant([plain, other])
    with pytest.raises(ValueError, match="ragged_rank is 2"):
        tsg.ragged_tensor_from_variant([plain], ragged_rank=2)
