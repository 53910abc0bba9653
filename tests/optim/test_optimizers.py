"""Adagrad, and what holds for every optimizer."""

import copy
import io
import itertools
import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import both_modes, five_rows, flat, same_bits, snapshot
from ranks import processes
from torch.testing import assert_close

import torch_sparsegrad as tsg


def ftrl(parameters, **settings):
    return tsg.optim.FTRL(parameters, **{"lr": 0.1, "warm_start": False} | settings)


def adagrad(parameters):
    return tsg.optim.Adagrad(parameters, lr=0.1, lr_decay=0.01)


def group_ftrl(parameters):
    return ftrl(parameters, l21=0.01)


MAKERS = [
    ftrl,
    adagrad,
    group_ftrl,
    tsg.optim.SGD,
    tsg.optim.SparseAdam,
    tsg.optim.RowwiseAdagrad,
]
each_optimizer = pytest.mark.parametrize("make", MAKERS)
IDS = [[1, 1, 3]]


@pytest.mark.parametrize("kind", [{"fused": True}, {}, {"sparse": False}])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {
            "lr": 0.3,
            "lr_decay": 0.1,
            "initial_accumulator_value": 0.5,
            "eps": 0.01,
            "maximize": True,
        },
    ],
)
def test_adagrad_matches_torchs(kind, settings):
    settings = settings | ({"weight_decay": 0.1} if kind.get("sparse") is False else {})
    ours = torch.nn.Sequential(tsg.nn.EmbeddingBag(40, 9, **kind), torch.nn.Linear(9, 2))
    theirs = torch.nn.Sequential(torch.nn.EmbeddingBag(40, 9), torch.nn.Linear(9, 2))
    theirs.load_state_dict(ours.state_dict())
    optimizers = [
        o.Adagrad(m.parameters(), **settings) for o, m in ((tsg.optim, ours), (torch.optim, theirs))
    ]
    for step in range(6):
        ids = torch.randint(40, (8, 3))
        for model, optimizer in zip((ours, theirs), optimizers, strict=True):
            model(ids).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        if step == 2:
            optimizers[0].load_state_dict(optimizers[1].state_dict())
    assert_close(ours.state_dict(), theirs.state_dict())


@both_modes
@pytest.mark.parametrize(
    ("dtype", "start", "lr"),
    [(torch.bfloat16, 1.0, 1e-4), (torch.float16, -1.0, 1e-5), (torch.float16, 2**-20, 1e-9)],
)
def test_adagrad_keeps_updates_below_half_a_unit(fused, dtype, start, lr):
    def train(seed):
        weights = torch.full((500, 16), start, dtype=dtype)
        table = tsg.nn.EmbeddingBag.from_pretrained(weights, freeze=False, fused=fused)
        optimizer = tsg.optim.Adagrad(table.parameters(), lr=lr, seed=seed)
        for _ in range(100):
            table(torch.arange(500)[:, None]).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        return table.weight.detach()

    moved = start - train(1).double().mean().item()
    assert moved == pytest.approx(lr * sum(step**-0.5 for step in range(1, 101)), rel=0.06)
    assert torch.equal(train(1), train(1)) and not torch.equal(train(1), train(2))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_16_bit_number_survives_a_zero_update(dtype):
    values = torch.arange(-(2**15), 2**15).short().view(dtype)
    weight = values[values.isfinite()].view(-1, 16).clone().requires_grad_()
    before, weight.grad = weight.detach().clone(), torch.zeros_like(weight)
    tsg.optim.Adagrad([weight]).step()
    assert torch.equal(weight, before)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_rounding_to_16_bits_is_torchs(dtype):
    values = torch.arange(-(2**15), 2**15).short().view(dtype)[:, None]
    pairs = torch.stack(
        [torch.arange(2**16), (torch.arange(2**16) + torch.randint(3000, (2**16,))) % 2**16], 1
    )
    got = torch.ops.torch_sparsegrad.embedding_bag(values, pairs, None, None, "mean")
    assert_close(
        got, (values.float()[pairs].sum(1) * 0.5).to(dtype), rtol=0, atol=0, equal_nan=True
    )


@both_modes
def test_clipping(fused):
    table = five_rows(mode="sum", fused=fused)
    table(torch.tensor(IDS)).backward()
    assert tsg.optim.clip_grad_norm_(table.parameters(), 1).item() == pytest.approx(2.236068)
    assert flat(table.weight.grad) == pytest.approx([0, 0.894427, 0, 0.447214, 0], abs=1e-6)


@both_modes
@pytest.mark.parametrize("norm_type", [1, 2, 3.5, math.inf])
@pytest.mark.parametrize("max_norm", [0.5, 1e6])
def test_clipping_matches_torchs_on_dense_copies(fused, norm_type, max_norm):
    model = torch.nn.Sequential(tsg.nn.EmbeddingBag(9, 4, fused=fused), torch.nn.Linear(4, 1))
    repeated = torch.zeros(5, 2, requires_grad=True)
    repeated.grad = tsg.IndexedSlices(
        torch.tensor([3, 1, 3]), torch.randn(3, 2), (5, 2)
    ).to_sparse()
    for _ in range(2):
        model(torch.randint(9, (5, 3))).sum().backward()
    parameters = [*model.parameters(), repeated]
    dense = [p.detach().clone() for p in parameters]
    for twin, p in zip(dense, parameters, strict=True):
        twin.grad = p.grad.to_dense().clone()
    norm = tsg.optim.clip_grad_norm_([*parameters, torch.ones(1)], max_norm, norm_type)
    assert_close(norm, torch.nn.utils.clip_grad_norm_(dense, max_norm, norm_type))
    assert_close([p.grad.to_dense() for p in parameters], [p.grad for p in dense])


@pytest.mark.parametrize("kind", [{"fused": True}, {}, {"sparse": False}])
def test_clipping_by_value_sums_a_row_first(kind):
    table = five_rows(mode="sum", **kind)
    for sign in (1, 1, -1):
        table(torch.tensor([[1, 1, 1, 3]] if sign > 0 else [[4] * 9])).backward(
            torch.full((1, 1), sign)
        )
    with pytest.raises(ValueError, match="clip_value is -1"):
        tsg.optim.clip_grad_value_(table.parameters(), -1)
    tsg.optim.clip_grad_value_(table.parameters(), 4)
    assert flat(table.weight.grad) == [0, 4, 0, 2, -4]


@each_optimizer
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_dense_sparse_and_deferred_gradients_agree(make, dtype):
    results = []
    for kind in ({"fused": True}, {}, {"sparse": False}):
        torch.manual_seed(0)
        table = tsg.nn.EmbeddingBag(6, 19, mode="sum", dtype=dtype, **kind)
        optimizer = make(table.parameters())
        for _ in range(3):
            table(torch.arange(12).view(4, 3) % 6).backward(torch.randint(-4, 5, (4, 19)))
            optimizer.step()
            optimizer.zero_grad()
        results.append(snapshot(optimizer))
    assert same_bits(results[0], results[1]) and same_bits(results[0], results[2])


def step_in_place(table, optimizer):
    table(torch.tensor(IDS)).backward()
    optimizer.step()


@each_optimizer
@pytest.mark.cpu_only
def test_another_process_trains_shared_memory(make):
    shared, private = (five_rows(fused=True) for _ in range(2))
    optimizers = [make(table.parameters()) for table in (shared, private)]
    shared.share_memory()
    optimizers[0].share_memory()
    process = processes.Process(target=step_in_place, args=(shared, optimizers[0]))
    process.start()
    process.join()
    step_in_place(private, optimizers[1])
    assert same_bits(*map(snapshot, optimizers))


@both_modes
@each_optimizer
def test_loss_scaling(fused, make, device):
    plain, scaled = (five_rows(fused=fused) for _ in range(2))
    optimizers = [make(table.parameters()) for table in (plain, scaled)]
    plain(torch.tensor(IDS)).backward()
    optimizers[0].step()
    scaler = torch.amp.GradScaler(device, init_scale=65536)
    for factor in (1, math.inf):
        optimizers[1].zero_grad()
        scaler.scale(scaled(torch.tensor(IDS)) * factor).backward()
        scaler.step(optimizers[1])
        scaler.update()
        assert same_bits(*map(snapshot, optimizers))
    assert scaler.get_scale() == 32768


@both_modes
@each_optimizer
def test_zeroed_gradients_change_no_row(fused, make):
    table = five_rows(fused=fused)
    optimizer = make(table.parameters())
    before = snapshot(optimizer)
    table(torch.tensor(IDS)).backward()
    optimizer.zero_grad(set_to_none=False)
    optimizer.step()
    assert same_bits(before, snapshot(optimizer))
    table(torch.tensor([[4]])).backward()
    assert flat(table.weight.grad) == [0, 0, 0, 0, 1]


@both_modes
@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize(
    ("width", "dtype"), [(1, torch.float32), (16, torch.bfloat16), (9, torch.float16)]
)
@pytest.mark.parametrize(
    "settings",
    [
        adagrad,
        tsg.optim.SGD,
        tsg.optim.SparseAdam,
        tsg.optim.RowwiseAdagrad,
        {},
        {"l1": 1e9},
        {"lr_power": 0.0, "clip_weight_min": 0.0, "clip_weight_max": 0.0},
        {"initial_accumulator_value": 0.0, "warm_start": True},
        {"lr": 0.0, "multiply_linear_by_lr": True},
        {"l21": 1e9},
    ],
)
def test_a_non_finite_gradient_stays_visible_in_its_rows_alone(fused, bad, width, dtype, settings):
    table = tsg.nn.EmbeddingBag(6, width, fused=fused, dtype=dtype, padding_idx=5)
    optimizer = (
        settings(table.parameters()) if callable(settings) else ftrl(table.parameters(), **settings)
    )
    for grads in ([bad, bad, 1], [1, 1, 1]):  # the second bag is empty, and reaches no row
        out = table(torch.tensor([1, 2, 5, 3, 4]), torch.tensor([0, 3, 3]))
        out.backward(torch.tensor(grads, dtype=dtype)[:, None].expand(3, width))
        optimizer.step()
        optimizer.zero_grad()
        assert table.weight.isfinite().sum(1).tolist() == [width, 0, 0, width, width, width]


@each_optimizer
def test_a_bad_row_in_one_gradient_stops_the_whole_step(make):
    parameters = [torch.ones(5, 2, requires_grad=True) for _ in range(2)]
    optimizer = make(parameters)
    for parameter, row in zip(parameters, (1, 5), strict=True):
        parameter.grad = torch.sparse_coo_tensor(
            [[0, row]], torch.ones(2, 2), (5, 2), check_invariants=False
        )
    before = copy.deepcopy(optimizer.state_dict()["state"])
    with pytest.raises(IndexError, match=r"\[1\] = 5 is outside \[0, 5\)"):
        optimizer.step()
    assert_close(before, optimizer.state_dict()["state"], rtol=0, atol=0)
    assert all(p.eq(1).all() for p in parameters)


@pytest.mark.parametrize("make", [make for make in MAKERS if make is not tsg.optim.SGD])
def test_a_state_dict_that_does_not_fit_changes_nothing(make):
    optimizer, other = make([torch.ones(2), torch.ones(3)]), make([torch.ones(2), torch.ones(4)])
    for tensor in itertools.chain(*(state.values() for state in other.state.values())):
        tensor += 1
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match=r"parameter 1 is torch.Size\(\[4\]\)"):
        optimizer.load_state_dict(other.state_dict())
    assert same_bits(before, snapshot(optimizer))


@each_optimizer
def test_a_step_makes_an_older_graph_stale(make):
    layer = torch.nn.Linear(2, 2)
    optimizer, inputs = make(layer.parameters()), torch.ones(1, 2, requires_grad=True)
    stale = layer(inputs).sum()
    layer(inputs).sum().backward()
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


@each_optimizer
def test_closures_and_hooks(make):
    table, calls = five_rows(), []
    optimizer = make(table.parameters())
    optimizer.register_step_pre_hook(lambda *_: calls.append("before"))
    optimizer.register_step_post_hook(lambda *_: calls.append("after"))
    assert optimizer.step(lambda: table(torch.tensor(IDS)).backward() or 7) == 7
    assert calls == ["before", "after"] and flat(table.weight)[1] != 2


def train(model, optimizer, steps):
    for step in steps:
        ids = (torch.arange(8000).view(-1, 4) * (step + 3) ** 2 % 997).to(
            next(model.parameters()).device
        )
        model(ids).float().square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    return snapshot(optimizer)


@both_modes
@each_optimizer
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("through", ["state dicts", "checkpoint"])
def test_resumed_training_has_the_bits_of_an_unbroken_run(fused, make, dtype, through, tmp_path):
    def start(seed):
        torch.manual_seed(seed)
        model = torch.nn.Sequential(
            tsg.nn.EmbeddingBag(1000, 8, fused=fused), torch.nn.Linear(8, 1)
        ).to(dtype)
        return model, make(model.parameters())

    stopped, resumed = start(0), start(1)
    train(*stopped, range(3))
    if through == "checkpoint":
        tsg.distributed.save(tmp_path, *stopped)
        tsg.distributed.load(tmp_path, *resumed)
    else:
        file = io.BytesIO()
        torch.save([each.state_dict() for each in stopped], file)
        file.seek(0)
        for each, state in zip(resumed, torch.load(file), strict=True):
            each.load_state_dict(state)
    assert same_bits(train(*resumed, range(3, 6)), train(*start(0), range(6)))


@both_modes
def test_several_python_threads(fused):
    table = tsg.nn.EmbeddingBag(1000, 64, fused=fused)

    def run(model):
        return train(model, adagrad(model.parameters()), range(20))

    want = run(copy.deepcopy(table))
    with ThreadPoolExecutor(4) as pool:
        assert all(
            same_bits(got, want) for got in pool.map(run, [copy.deepcopy(table) for _ in range(4)])
        )


MOVABLE = {
    "FTRL": ftrl,
    "Adagrad": adagrad,
    "RowwiseAdagrad": tsg.optim.RowwiseAdagrad,
    "SparseAdam": tsg.optim.SparseAdam,
}


def take_a_step(table, optimizer):
    table(torch.tensor([[1, 3]], device=table.weight.device)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()


@pytest.mark.parametrize("make", MOVABLE.values(), ids=MOVABLE)
@pytest.mark.parametrize("hashed", [False, True])
def test_state_follows_its_parameter_to_another_type(make, hashed):
    runs = []
    for first_type in (torch.float32, torch.float64):
        table = tsg.nn.HashEmbeddingBag(5, 1, init_std=0) if hashed else five_rows()
        optimizer = make(table.to(first_type).parameters())
        take_a_step(table, optimizer)
        take_a_step(table.double(), optimizer)
        runs.append(snapshot(optimizer))
    assert_close(*runs, atol=1e-6, rtol=1e-6)


@pytest.mark.parametrize("make", MOVABLE.values(), ids=MOVABLE)
@pytest.mark.parametrize("first", ["step", "load_state_dict", "load"])
def test_state_follows_its_parameter_to_another_device(make, first, device, tmp_path):
    """Without a GPU, the meta device stands in for the one that the parameter leaves."""
    want, table = five_rows(), five_rows().to("meta" if device == "cpu" else "cpu")
    unmoved, optimizer = make(want.parameters()), make(table.parameters())
    torch.utils.swap_tensors(table.weight, five_rows().weight)
    if first != "step":
        take_a_step(want, unmoved)
        table.load_state_dict(want.state_dict())
    if first == "load":
        tsg.distributed.save(tmp_path, want, unmoved)
        tsg.distributed.load(tmp_path, table, optimizer)
    elif first == "load_state_dict":
        optimizer.load_state_dict(unmoved.state_dict())
    take_a_step(want, unmoved), take_a_step(table, optimizer)
    assert same_bits(snapshot(optimizer), snapshot(unmoved))


@pytest.mark.parametrize("make", [tsg.optim.SGD, torch.optim.SGD])
def test_an_optimizer_from_before_the_stack_is_refused(make):
    optimizer = make((table := five_rows()).parameters())
    tsg.nn.EmbeddingStack({"a": table})(torch.tensor([[1]])).backward()
    with pytest.raises(RuntimeError, match="Build the optimizer after the stack"):
        optimizer.step()
