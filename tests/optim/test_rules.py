"""SGD, SparseAdam, row-wise Adagrad, FTRL's l21, and the SparseCore updates."""

import copy
import math
import pickle

import numpy as np
import pytest
import torch
from helpers import (
    assert_golden,
    both_modes,
    five_rows,
    flat,
    golden,
    needs_torchscript,
    same_bits,
    snapshot,
)
from ranks import on_ranks
from torch.testing import assert_close

import torch_sparsegrad as tsg
from torch_sparsegrad import sparsecore

CASES = golden("optimizers")
# For each rule, maps a slot's name in the optimizer's state or the op's arguments to its name in
# the test vectors.
SLOTS = {
    "sgd": {},
    "sparse_adam": {"exp_avg": "exp_avg", "exp_avg_sq": "exp_avg_sq"},
    "rowwise_adagrad": {"sum": "accumulator"},
    "group_ftrl": {"accumulator": "accumulator", "linear": "linear"},
    "sc_sgd": {},
    "sc_adagrad": {"accumulator": "accumulator"},
    "sc_adam": {"momenta": "momenta", "velocity": "velocity"},
}
OPTIMIZER_CASES = [name for name in CASES if not name.startswith("sc_")]
OP_CASES = [name for name in CASES if name.startswith("sc_") and "momentum" not in name]


def optimizer_of(case, weight):
    setting = {key: value.item() for key, value in case.items() if value.ndim == 0}
    if setting["kind"] == "sgd":
        return tsg.optim.SGD([weight])
    if setting["kind"] == "rowwise_adagrad":
        return tsg.optim.RowwiseAdagrad([weight], eps=setting["epsilon"])
    if setting["kind"] == "sparse_adam":
        betas = setting["beta1"], setting["beta2"]
        return tsg.optim.SparseAdam([weight], betas=betas, eps=setting["epsilon"])
    same_names = ("l1", "l2", "l21", "beta", "lr_power", "multiply_linear_by_lr")
    return tsg.optim.FTRL(
        [weight],
        clip_weight_min=setting["clip_min"],
        clip_weight_max=setting["clip_max"],
        warm_start=False,
        **{name: setting[name] for name in same_names},
    )


@pytest.mark.parametrize("form", ["sparse", "deferred"])
@pytest.mark.parametrize("name", OPTIMIZER_CASES)
def test_optimizer_vectors(name, form):
    case = CASES[name]
    table = tsg.nn.Embedding.from_pretrained(
        torch.tensor(case["table"][0]), freeze=False, fused=True
    )
    optimizer, live = optimizer_of(case, table.weight), {"table": table.weight}
    for slot, field in SLOTS[case["kind"].item()].items():
        live[field] = optimizer.state[table.weight][slot].copy_(torch.tensor(case[field][0]))
    for t, lr in enumerate(case["lr"].tolist()):
        ids, grad = torch.tensor(case["indices"][t]), torch.tensor(case["grad"][t])
        if form == "deferred":
            table(ids).backward(grad)
        else:
            table.weight.grad = tsg.IndexedSlices(ids, grad, table.weight.shape).to_sparse()
        optimizer.param_groups[0]["lr"] = lr
        optimizer.step()
        optimizer.zero_grad()
        for field, got in live.items():
            assert_golden(got, case[field][t + 1])
        assert torch.equal(table.weight == 0, torch.tensor(case["table"][t + 1]) == 0)


def update_op(module, rule, in_place=False):
    return getattr(module, f"sparse_dense_matmul_grad_with_{rule}_and_csr_input" + "_" * in_place)


def run_op_vectors(rank, world, collective):
    """Checks the SparseCore update ops against the vectors, with samples and rows split by rank."""
    module, topology = tsg.distributed if collective else tsg, {"num_sparsecores_per_device": 1}

    def shard(whole):
        return sparsecore.shard_table(torch.tensor(whole), world, 1)[rank]

    for case in map(CASES.get, OP_CASES):
        kind = case["kind"].item()
        fields = ["table", *SLOTS[kind]]
        state = [shard(case[field][0]) for field in fields]
        own = ("use_sum_inside_sqrt", "beta1", "beta2", "epsilon") if kind == "sc_adam" else ()
        settings = [case[key].item() for key in own]
        settings += ["table", case["clip_min"].item(), case["clip_max"].item()]
        tables = case["table"].copy()
        for t, lr in enumerate(case["lr"].tolist()):
            ids, grad = (torch.tensor(case[key][t][rank::world]) for key in ("indices", "grad"))
            csr = sparsecore.convert_to_csr(
                ids, torch.arange(len(ids) + 1), num_embeddings=7, num_replicas=world, **topology
            )
            arguments = (*csr[:4], grad, torch.tensor([lr]), *state, 1, *settings)
            copies = update_op(module, kind[3:])(*arguments, **topology)
            update_op(module, kind[3:], in_place=True)(*arguments, **topology)
            assert same_bits([copies] if kind == "sc_sgd" else copies, state)
            # The vectors have NaN where the formula is 0 / 0. Our ops keep the weight there.
            if np.isnan(tables[t + 1]).any():
                summed = np.zeros_like(tables[t])
                np.add.at(summed, case["indices"][t], case["grad"][t])
                root = np.sqrt(case["accumulator"][t + 1])
                moved = tables[t] - lr * summed / np.where(root == 0, 1, root)
                tables[t + 1] = np.where(np.isnan(tables[t + 1]), moved, tables[t + 1])
            for got, field in zip(state, fields, strict=True):
                want = (tables if field == "table" else case[field])[t + 1]
                assert_golden(got, shard(want).cpu().numpy())


@pytest.mark.parametrize("collective", [False, True])
def test_op_vectors(collective):
    run_op_vectors(0, 1, collective)


def test_op_vectors_on_two_replicas():
    on_ranks(2, run_op_vectors, True)


@needs_torchscript
def test_the_update_functions_script_and_pickle():
    def step(csr: list[torch.Tensor], grad: torch.Tensor, table: torch.Tensor) -> torch.Tensor:
        return tsg.sparse_dense_matmul_grad_with_sgd_and_csr_input(
            csr[0],
            csr[1],
            csr[2],
            csr[3],
            grad,
            torch.tensor([0.5]),
            table,
            1,
            "table",
            num_sparsecores_per_device=1,
        )

    csr = sparsecore.convert_to_csr(
        torch.tensor([1, 1]), torch.tensor([0, 2]), num_embeddings=3, num_sparsecores_per_device=1
    )
    assert flat(torch.jit.script(step)(csr[:4], torch.ones(1, 1), torch.ones(3, 1))) == [1, 0, 1]
    for module in (tsg, tsg.distributed):
        function = update_op(module, "adam", in_place=True)
        assert pickle.loads(pickle.dumps(function)) is function


@both_modes
def test_sparse_adam_on_a_padded_embedding_follows_torchs_pair(fused):
    ours = tsg.nn.Embedding(30, 5, padding_idx=2, fused=fused)
    theirs = torch.nn.Embedding(30, 5, padding_idx=2, sparse=True)
    ours.weight.data[2] = 7  # a stored padding row is read, and never trained
    theirs.load_state_dict(ours.state_dict())
    optimizers = [
        module.SparseAdam(table.parameters(), lr=0.1)
        for module, table in ((tsg.optim, ours), (torch.optim, theirs))
    ]
    for step in range(8):
        ids = torch.randint(12, (4, 3)) if step != 3 else torch.full((4, 3), 2)
        assert_close(ours(ids), theirs(ids))
        for table, optimizer in zip((ours, theirs), optimizers, strict=True):
            table(ids).sin().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        if step in (1, 5):  # each optimizer in turn loads the other's state dict
            giver, taker = optimizers if step == 1 else optimizers[::-1]
            state = copy.deepcopy(giver.state_dict())
            state["param_groups"][0]["maximize"] = False
            taker.load_state_dict(state)
    assert_close(ours.weight, theirs.weight)
    for slot in ("step", "exp_avg", "exp_avg_sq"):
        assert_close(
            optimizers[0].state[ours.weight][slot], optimizers[1].state[theirs.weight][slot]
        )


def test_sparse_adams_decay_reaches_only_the_rows_with_a_gradient():
    table = five_rows(mode="sum", fused=True)
    table(torch.tensor([[1, 3]])).backward(torch.zeros(1, 1))
    tsg.optim.SparseAdam(table.parameters(), lr=0.5, weight_decay=1).step()
    assert flat(table.weight) == [1, 1, 3, 2, 5]


ROW_RULES = {
    "rowwise": lambda p: tsg.optim.RowwiseAdagrad(p, lr=0.5, eps=0.1),
    "l21": lambda p: tsg.optim.FTRL(p, lr=0.5, l21=1.0, warm_start=False),
}


@pytest.mark.parametrize("rule", ROW_RULES)
@pytest.mark.parametrize("form", ["dense", "sparse"])
@pytest.mark.parametrize("shape", [(), (6,), (6, 1), (6, 3, 5), (6, 129), (6, 5001), (6, 0)])
def test_a_rule_over_rows_takes_any_shape(rule, form, shape):
    weight = torch.zeros(shape, dtype=torch.float64, requires_grad=True)
    grad = torch.randn(shape, dtype=torch.float64).view(
        shape[0] if shape else 1, math.prod(shape[1:])
    )
    grad *= torch.tensor([3.0, 0.1] * 3)[: len(grad), None]
    weight.grad = grad.view(shape).to_sparse(1) if form == "sparse" and shape else grad.view(shape)
    ROW_RULES[rule]([weight]).step()
    mean_square = grad.square().mean(1, keepdim=True)
    if rule == "rowwise":
        want = -0.5 * grad / (mean_square.sqrt() + 0.1)
    else:
        want = -(1 - mean_square.rsqrt()).clamp(min=0) * grad * 0.5 / (0.1 + grad.square()).sqrt()
    assert_close(weight.detach(), want.view(shape))


@both_modes
def test_a_warm_start_under_l21_keeps_the_rows(fused):
    table = tsg.nn.EmbeddingBag(4, 20, fused=fused)
    before = table.weight.detach().clone()
    table(torch.arange(4)[:, None]).backward(torch.zeros(4, 20))
    tsg.optim.FTRL(table.parameters(), lr=0.1, l1=0.2, l2=0.1, l21=2, warm_start=True).step()
    assert_close(table.weight, before)


@pytest.mark.parametrize(
    ("kind", "settings", "error", "message"),
    [
        ("SGD", {"lr": -1}, ValueError, "lr is -1"),
        ("SGD", {"lr": math.nan}, ValueError, "lr is nan"),
        ("SGD", {"lr": "fast"}, TypeError, "lr is 'fast'"),
        ("SGD", {"seed": 0.5}, TypeError, "seed is 0.5"),
        ("SGD", {"momentum": 0.9}, ValueError, "momentum is 0.9"),
        ("SparseAdam", {"betas": (1.0, 0.9)}, ValueError, r"betas\[0\] is 1"),
        ("SparseAdam", {"betas": (0.9, -0.1)}, ValueError, r"betas\[1\] is -0.1"),
        ("SparseAdam", {"betas": 0.9}, ValueError, "betas is 0.9"),
        ("SparseAdam", {"eps": -1}, ValueError, "eps is -1"),
        ("SparseAdam", {"weight_decay": math.inf}, ValueError, "weight_decay is inf"),
        (
            "RowwiseAdagrad",
            {"initial_accumulator_value": -2},
            ValueError,
            "accumulator_value is -2",
        ),
        ("FTRL", {"l21": -3}, ValueError, "l21 is -3"),
    ],
)
def test_a_bad_setting_is_refused_by_name(kind, settings, error, message):
    first, second = (torch.zeros(2, 2, requires_grad=True) for _ in range(2))
    optimizer = getattr(tsg.optim, kind)([first])
    with pytest.raises(error, match=message):
        optimizer.add_param_group({"params": [second]} | settings)
    assert len(optimizer.param_groups) == len(optimizer.state) == 1


@pytest.mark.parametrize(
    ("kind", "slot"), [("SparseAdam", "exp_avg_sq"), ("RowwiseAdagrad", "sum"), ("FTRL", "linear")]
)
def test_a_step_refuses_what_was_changed_since_by_name(kind, slot):
    weights = [torch.zeros(3, 2, requires_grad=True) for _ in range(2)]
    optimizer = getattr(tsg.optim, kind)([{"params": [weight]} for weight in weights])
    for weight in weights:
        weight.grad = torch.ones(3, 2)
    before, state = snapshot(optimizer), optimizer.state[weights[1]]
    good, state[slot] = state[slot], torch.zeros(4)
    with pytest.raises(ValueError, match=rf"{slot}.* has shape \[4\]"):
        optimizer.step()
    state[slot], optimizer.param_groups[1]["lr"] = good, -1
    with pytest.raises(ValueError, match="lr is -1"):
        optimizer.step()
    assert same_bits(before, snapshot(optimizer))
