"""The gradient of a fused table, among the rest of torch."""

import numpy as np
import pytest
import torch
from helpers import both_modes, five_rows, flat, same_bits, snapshot
from torch.utils.checkpoint import checkpoint

import torch_sparsegrad as tsg

IDS = [[1, 1, 3]]


def with_gradient(fused=True):
    table = five_rows(mode="sum", fused=fused)
    table(torch.tensor(IDS)).backward()
    return table


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("lookups", [1, 2])
@pytest.mark.parametrize("width", [1, 20])
@pytest.mark.parametrize("optimizer_type", [tsg.optim.FTRL, tsg.optim.Adagrad])
@pytest.mark.filterwarnings("ignore:FTRL rebuilds")
def test_fused_and_unfused_have_the_same_bits(dtype, lookups, width, optimizer_type):
    results = []
    for fused in (False, True):
        torch.manual_seed(0)
        table = tsg.nn.EmbeddingBag(500, width, fused=fused, dtype=dtype)
        optimizer = optimizer_type(table.parameters(), lr=0.1)
        for _ in range(3):
            for _ in range(lookups):
                table((torch.rand(2000, 30) ** 6 * 500).long()).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        results.append(snapshot(optimizer))
    assert same_bits(*results)


@pytest.mark.parametrize("in_collection", [False, True])
def test_a_table_that_is_looked_up_twice_stays_fused(in_collection):
    table, first, second = five_rows(mode="sum", fused=True), torch.tensor(IDS), torch.tensor([[3]])
    optimizer = tsg.optim.Adagrad(table.parameters(), lr=1, initial_accumulator_value=12)
    if in_collection:
        both = tsg.nn.EmbeddingBagCollection({"t": table}, {"x": "t", "y": "t"})
        sum(both({"x": first, "y": second}).values()).backward()
    else:
        (table(first) + table(second)).backward()
    with torch.profiler.profile() as profile:
        optimizer.step()
    ours = [event.name for event in profile.events() if event.name.startswith("torch_sparsegrad")]
    assert ours == ["torch_sparsegrad::_update_"]
    assert flat(table.weight) == [1, 1.5, 3, 3.5, 5]


@pytest.mark.parametrize("order", ["together", "fused first", "fused last"])
@pytest.mark.parametrize("other", ["sparse", "dense"])
def test_added_to_another_gradient(order, other):
    table = five_rows(mode="sum", fused=True)
    weight = table.weight
    losses = [table(torch.tensor(IDS)).sum()]
    losses.append(
        tsg.gather(weight, torch.tensor(0)).sum() if other == "sparse" else weight[0].sum()
    )
    for loss in {"together": [sum(losses)], "fused first": losses, "fused last": losses[::-1]}[
        order
    ]:
        loss.backward()
    assert flat(weight.grad) == [1, 2, 0, 1, 0]
    if order != "fused first":
        assert type(weight.grad) is torch.Tensor and weight.grad.is_sparse == (other == "sparse")
    tsg.optim.Adagrad([weight], lr=0.5).step()
    assert flat(weight) == [0.5, 1.5, 3, 3.5, 5]


@both_modes
@pytest.mark.cpu_only
def test_a_reused_input_buffer(fused):
    table, buffers = (
        five_rows(mode="sum", fused=fused),
        [np.array(x) for x in ([1, 3], [0, 1], [1.0, 1.0])],
    )
    table(*map(torch.from_numpy, buffers)).sum().backward()
    for buffer in buffers:
        buffer[:] = 0
    tsg.optim.Adagrad(table.parameters(), lr=0.5).step()
    assert flat(table.weight) == [1, 1.5, 3, 3.5, 5]


def test_a_reused_output_gradient_is_an_error():
    table, grad = five_rows(fused=True), torch.ones(1, 1)
    table(torch.tensor(IDS)).backward(grad)
    grad.zero_()
    with pytest.raises(RuntimeError, match="changed in place"):
        tsg.optim.Adagrad(table.parameters()).step()
    assert flat(table.weight) == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("foreach", [False, True])
def test_torchs_clipping_and_zeroing(foreach):
    table = with_gradient()
    kept = table.weight.grad.clone()
    norm = torch.nn.utils.clip_grad_norm_(table.parameters(), 1, foreach=foreach or None)
    assert norm.item() == pytest.approx(5**0.5)
    torch.nn.utils.clip_grad_value_(table.parameters(), 0.5, foreach=foreach)
    assert flat(table.weight.grad) == pytest.approx([0, 0.5, 0, 0.447214, 0], abs=1e-6)
    torch.optim.SGD(table.parameters(), foreach=foreach).zero_grad(set_to_none=False)
    assert flat(table.weight.grad) == [0] * 5 and flat(kept) == [0, 2, 0, 1, 0]


def test_scaling_leaves_the_output_gradient_alone():
    table, grad = five_rows(mode="sum", fused=True), torch.ones(1, 1)
    table(torch.tensor(IDS)).backward(grad)
    assert flat(-table.weight.grad * 2) == [0, -4, 0, -2, 0]
    table.weight.grad.div_(2)
    assert flat(table.weight.grad) == [0, 1, 0, 0.5, 0] and grad.item() == 1


def test_module_to_with_a_pending_gradient():
    table = with_gradient().double()
    tsg.optim.Adagrad(table.parameters(), lr=0.5).step()
    assert flat(table.weight) == pytest.approx([1, 1.5, 3, 3.5, 5])


def test_anomaly_mode_finds_a_nan_without_a_dense_copy():
    table = tsg.nn.EmbeddingBag.from_pretrained(
        torch.ones(1, 1).expand(2**40, 1), freeze=False, fused=True
    )
    with torch.autograd.set_detect_anomaly(True), pytest.raises(RuntimeError, match="returned nan"):
        table(torch.tensor(IDS)).backward(torch.full((1, 1), torch.nan))


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(reentrant):
    table, scale = five_rows(mode="sum", fused=True), torch.tensor(2.0, requires_grad=True)
    checkpoint(lambda s: table(torch.tensor(IDS)) * s, scale, use_reentrant=reentrant).backward()
    assert flat(table.weight.grad) == [0, 4, 0, 2, 0]


def test_a_table_with_unusual_strides():
    table = tsg.nn.EmbeddingBag.from_pretrained(torch.ones(2, 3).t(), freeze=False, fused=True)
    table(torch.tensor([[1]])).backward(torch.tensor([[1.0, -1.0]]))
    tsg.optim.Adagrad(table.parameters(), lr=0.5).step()
    assert table.weight.tolist() == [[1, 1], [0.5, 1.5], [1, 1]]


@pytest.mark.parametrize("optimizer", [torch.optim.Adam, torch.optim.RMSprop])
def test_torchs_optimizers_are_told_what_to_do(optimizer):
    table = with_gradient()
    with pytest.raises(RuntimeError, match="fused=False"):
        optimizer(table.parameters()).step()
    assert flat(table.weight) == [1, 2, 3, 4, 5]
