import copy
import io
import math

import numpy as np
import pytest
import reference
import torch
from helpers import (
    assert_golden,
    both_modes,
    each_golden,
    five_rows,
    flat,
    same_bits,
    snapshot,
)

import torch_sparsegrad as tsg

each_gradient = pytest.mark.parametrize("kind", [{"fused": True}, {}], ids=["deferred", "sparse"])


class Row:
    """Trains row 1 of a three-row table with FTRL."""

    def __init__(self, kind, w=0.0, dtype=None, **settings):
        weights = torch.full((3, 1), w, dtype=dtype)
        self.table = tsg.nn.EmbeddingBag.from_pretrained(weights, freeze=False, mode="sum", **kind)
        self.optimizer = tsg.optim.FTRL(self.table.parameters(), **{"lr": 0.1} | settings)

    def backward(self, g):
        (self.table(torch.tensor([[1]])) * g).backward()

    def step(self, g):
        self.backward(g)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return self.table.weight[1].item()

    def slot(self, name):
        return self.optimizer.state[self.table.weight][name]


@pytest.mark.parametrize("form", ["sparse", "deferred"])
@each_golden("ftrl")
def test_tensorflow_vectors(name, case, form):
    slots = ("table", "accumulator", "linear")
    start = [torch.tensor(case[slot][0]) for slot in slots]
    shape = start[0].shape
    if form == "deferred":  # a deferred gradient needs a 2-D table
        start = [tensor.view(len(tensor), -1) for tensor in start]
        table = tsg.nn.EmbeddingBag.from_pretrained(start[0], freeze=False, fused=True)
    weight = table.weight if form == "deferred" else start[0].requires_grad_()
    settings = {key: float(case[key]) for key in ("l1", "l2", "l2_shrinkage", "beta", "lr_power")}
    settings |= {f"clip_weight_{end}": float(case[f"clip_{end}"]) for end in ("min", "max")}
    settings["multiply_linear_by_lr"] = bool(case["multiply_linear_by_lr"])
    optimizer = tsg.optim.FTRL([weight], warm_start=False, **settings)
    state = [
        weight,
        *(optimizer.state[weight][s].copy_(t) for s, t in zip(slots[1:], start[1:], strict=True)),
    ]
    for t, lr in enumerate(case["lr"].tolist()):
        ids, grad = (
            torch.tensor(case["indices"][t]),
            torch.tensor(case["grad"][t]).view(-1, *weight.shape[1:]),
        )
        want = [case[slot][t + 1] for slot in slots]
        # TensorFlow's raw op applies repeated ids one after another, and divides zero by zero. This
        # package does neither, so those cases are compared with the reference formula.
        if name.endswith(("duplicates", "is_nan")):
            rows = reference.Entries(torch.arange(len(ids)), ids, len(ids)).row_gradient(grad)
            ours = reference.update_rows(reference.ftrl, state, *rows, lr, **settings)
            want = [
                np.where(np.isnan(theirs) | name.endswith("duplicates"), each.cpu().numpy(), theirs)
                for each, theirs in zip(ours, want, strict=True)
            ]
        if form == "deferred":
            table(ids[:, None]).backward(grad)
        else:
            weight.grad = tsg.IndexedSlices(ids, grad, shape).to_sparse()
        optimizer.param_groups[0]["lr"] = lr
        optimizer.step()
        optimizer.zero_grad()
        for got, expected in zip(state, want, strict=True):
            assert_golden(got.reshape(shape), expected.reshape(shape))


@each_gradient
def test_the_l2_convention(kind):
    assert Row(kind, l1=1, l2=1).step(2) == pytest.approx(-0.044947, abs=1e-6)


@each_gradient
def test_accumulation(kind):
    row = Row(kind)
    row.backward(1)
    assert row.step(1) == pytest.approx(-0.098773, abs=1e-6)
    assert row.slot("accumulator")[1].item() == pytest.approx(4.1)


@each_gradient
@pytest.mark.parametrize(("warm_start", "want"), [(False, -0.002661), (True, 0.996839)])
def test_the_first_step_wipes_a_weight(kind, warm_start, want):
    row = Row(kind, w=1.0, warm_start=warm_start)
    assert row.step(0.01) == pytest.approx(want, abs=1e-6)
    assert flat(row.table.weight)[::2] == [1, 1]


@each_gradient
@pytest.mark.parametrize(
    "settings", [{"l1": 2, "l2": 3, "beta": 1}, {"l1": 2, "multiply_linear_by_lr": True}]
)
def test_a_warm_start_reproduces_the_weight_under_penalties(kind, settings):
    assert Row(kind, w=-0.7, warm_start=True, **settings).step(0) == pytest.approx(-0.7, abs=1e-6)


@each_gradient
@pytest.mark.parametrize("g", [0, 1e-30])
def test_a_zero_accumulator(kind, g):
    assert Row(kind, initial_accumulator_value=0).step(g) == 0


@each_gradient
def test_a_warm_up_schedule(kind):
    row = Row(kind, w=1.0, warm_start=True, multiply_linear_by_lr=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(row.optimizer, lambda step: step / 100)
    for _ in range(100):
        assert row.step(0) == pytest.approx(1)
        schedule.step()
    row = Row(kind, w=1.0, warm_start=True)
    torch.optim.lr_scheduler.LambdaLR(row.optimizer, lambda step: step / 100)
    with pytest.raises(ValueError, match=r"lr is 0.*multiply_linear_by_lr"):
        row.step(0)
    assert flat(row.table.weight) == [1, 1, 1]


@each_gradient
def test_weights_loaded_late(kind):
    row = Row(kind, warm_start=True)
    row.table.load_state_dict({"weight": torch.ones(3, 1)})
    assert row.step(0.01) == pytest.approx(0.996839, abs=1e-6)


@each_gradient
def test_reloading_state_keeps_float32(kind):
    row, other = (Row(kind, dtype=torch.bfloat16) for _ in range(2))
    row.slot("accumulator").fill_(257)
    file = io.BytesIO()
    torch.save(row.optimizer.state_dict(), file)
    file.seek(0)
    other.optimizer.load_state_dict(torch.load(file))
    for optimizer in (other.optimizer, copy.deepcopy(row.optimizer)):
        (state,) = optimizer.state.values()
        assert (
            state["accumulator"].dtype == torch.float32 and flat(state["accumulator"]) == [257] * 3
        )


def test_a_dense_gradient_updates_every_row_as_in_tensorflow():
    row = Row({"sparse": False}, w=1.0, warm_start=False)
    row.step(1)
    assert flat(row.table.weight)[::2] == [0, 0]


@both_modes
def test_mixed_parameters(fused):
    model = torch.nn.Sequential(five_rows(fused=fused), torch.nn.Linear(1, 3))
    scalar = torch.tensor(2.0, requires_grad=True)
    parameters = [*model.parameters(), scalar]
    optimizer = tsg.optim.FTRL(parameters, lr=0.1, l1=0.01, warm_start=True)
    (model(torch.arange(5)[None]) * scalar).sum().backward()
    want = [
        reference.ftrl(
            p.double(),
            torch.tensor(0.1).double(),
            0 * p,
            p.grad.to_dense(),
            0.1,
            l1=0.01,
            warm_start=True,
        )[0]
        for p in parameters
    ]
    optimizer.step()
    torch.testing.assert_close([p.double() for p in parameters], want, atol=1e-6, rtol=1e-5)


BAD_SETTINGS = {
    "lr": [-1, 0, math.nan, math.inf],
    "lr_power": [0.5, math.nan],
    "l1": [-1, math.inf],
    "l2": [-1, math.nan],
    "l2_shrinkage": [-1],
    "beta": [-1],
    "clip_weight_min": [math.nan, math.inf],
    "initial_accumulator_value": [-1, math.nan],
}


@pytest.mark.parametrize(
    ("name", "value"), [(n, v) for n, values in BAD_SETTINGS.items() for v in values]
)
def test_a_bad_setting_is_named_and_changes_nothing(name, value):
    with pytest.raises(ValueError, match=f"{name} is {value}"):
        Row({}, **{name: value})
    if name == "initial_accumulator_value":
        return
    first, second = five_rows(), five_rows()
    optimizer = tsg.optim.FTRL(
        [{"params": t.parameters()} for t in (first, second)], warm_start=False
    )
    before, optimizer.param_groups[1][name] = snapshot(optimizer), value
    (first(torch.tensor([[1]])) + second(torch.tensor([[1]]))).backward()
    with pytest.raises(ValueError, match=f"{name} is {value}"):
        optimizer.step()
    assert same_bits(before, snapshot(optimizer))
