"""FTRL recomputes each weight from its state. By default, that never loses or rescales a weight."""

import copy
import pickle

import pytest
import reference
import torch
import torch.distributed.checkpoint as dcp
from helpers import flat, same_bits, snapshot
from ranks import on_ranks, processes
from torch.testing import assert_close

import torch_sparsegrad as tsg

CURES = r"Start from zeros.* warm_start=True .* warm_start=False"
GRADIENTS = {"deferred": {"fused": True}, "sparse": {}, "dense": {"sparse": False}}
each_gradient = pytest.mark.parametrize("kind", GRADIENTS.values(), ids=GRADIENTS)


class Run:
    def __init__(self, value=0.0, rows=4, width=1, dtype=None, kind=None, **settings):
        weights = torch.full((rows, width), value, dtype=dtype)
        options = {"freeze": False, "mode": "sum"} | ({"fused": True} if kind is None else kind)
        self.table = tsg.nn.EmbeddingBag.from_pretrained(weights, **options)
        self.optimizer = tsg.optim.FTRL(self.table.parameters(), **{"lr": 0.1} | settings)
        self.weight, self.group = self.table.weight, self.optimizer.param_groups[0]

    def step(self, gradient, *rows):
        self.optimizer.zero_grad()
        (self.table(torch.tensor(rows or [0])[:, None]) * gradient).sum().backward()
        self.optimizer.step()
        return self.weight[(*rows, 0)[0]].detach().clone()

    def refuses(self, pattern, *arguments):
        before = (
            snapshot(self.optimizer),
            copy.deepcopy(self.optimizer.state_dict()["param_groups"]),
        )
        with pytest.raises(ValueError, match=pattern):
            self.step(*arguments)
        assert same_bits(before[0], snapshot(self.optimizer))
        assert before[1] == self.optimizer.state_dict()["param_groups"]


@each_gradient
@pytest.mark.parametrize("width", [1, 3, 16])
@pytest.mark.parametrize("l21", [0, 0.1])
def test_a_pretrained_table_is_refused_and_each_cure_works(kind, width, l21):
    run = Run(1.0, width=width, kind=kind, l21=l21)
    run.refuses(f"weight 1 in row .*{CURES}", 0.001)
    run.group["warm_start"] = True
    assert_close(run.step(0.001), torch.full([width], 0.9997), atol=1e-4, rtol=0)
    assert Run(1.0, kind=kind, warm_start=False).step(0.001) == pytest.approx(-0.0003, abs=2e-5)


@pytest.mark.parametrize("rows", [4, 2**18], ids=["small", "marked"])
@pytest.mark.parametrize("write", ["no_grad", "data", "numpy"])
def test_a_row_that_gets_a_weight_late_is_refused_when_it_is_used(rows, write):
    run = Run(rows=rows, width=2)
    for _ in range(3):
        run.step(1.0, 0, 1)
        run.step(0.0, 2)  # a zero gradient leaves row 2's state empty
    if write == "numpy" and run.weight.is_cpu:
        run.weight.detach().numpy()[2, 1] = 5
    else:
        (run.weight.data if write == "data" else run.weight.detach())[2, 1] = 5
    run.step(1.0, 0, 3)
    run.refuses("weight 5 in row 2", 1.0, 0, 1, 2)


@pytest.mark.parametrize("forget", ["in place", "replaced", "loaded"])
def test_a_trained_row_whose_state_is_emptied_is_refused(forget):
    run = Run(rows=2**18)
    fresh = copy.deepcopy(run.optimizer.state_dict())
    for _ in range(3):
        run.step(1.0)
    state = run.optimizer.state[run.weight]
    if forget == "loaded":
        run.optimizer.load_state_dict(fresh)
    else:
        state["linear"] = state["linear"].zero_() if forget == "in place" else state["linear"] * 0
    run.refuses(CURES, 1.0)


def test_a_refusal_leaves_the_other_parameters_alone():
    run, layer = Run(), torch.nn.Linear(1, 1)
    run.optimizer.add_param_group({"params": layer.parameters()})
    layer(torch.ones(1)).backward()
    run.table(torch.tensor([[0]])).backward()
    before = snapshot(run.optimizer)
    with pytest.raises(ValueError, match=CURES):
        run.optimizer.step()
    assert same_bits(before, snapshot(run.optimizer))


def test_a_hash_tables_random_rows_are_refused():
    table = tsg.nn.HashEmbeddingBag(8, 2, init_std=0.1, fused=True)
    optimizer = tsg.optim.FTRL(table.parameters())
    table(torch.tensor([[7]])).sum().backward()
    with pytest.raises(ValueError, match="init_std=0 in a hash table"):
        optimizer.step()


SETTINGS = {
    "plain": {},
    "penalties": {"l1": 0.5, "l2": 2, "beta": 1, "l2_shrinkage": 0.1},
    "multiplied": {"l1": 0.5, "multiply_linear_by_lr": True},
    "l21": {"l1": 0.1, "l21": 0.7},
    "power": {"lr_power": -0.3, "l21": 0.2},
    "clipped": {"clip_weight_min": 0.01, "clip_weight_max": 0.05},
    "clipped l21": {"clip_weight_min": -0.03, "clip_weight_max": 0.05, "l21": 0.5},
}
each_setting = pytest.mark.parametrize("settings", SETTINGS.values(), ids=SETTINGS)


@each_setting
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("width", [1, 5, 72])
@pytest.mark.parametrize("changes", [False, True], ids=["steady", "changing"])
def test_from_zeros_the_default_has_tensorflows_bits(settings, dtype, width, changes):
    """This also holds for rows that sit idle through a change of the penalties or of `lr`."""
    runs = [Run(0.0, 30, width, dtype, warm_start=w, **settings) for w in (None, True, False)]
    for step in range(30):
        rows = torch.randperm(30)[:6].tolist()
        gradient = torch.randn(6, width).to(dtype) * (step % 7 > 0)
        for run in runs:
            if changes and step in (10, 20):
                run.group.update(l1=step / 40, l2=20 / step, l21=run.group["l21"] * 1.5)
            if changes and run.group["multiply_linear_by_lr"]:
                run.group["lr"] = 0.1 * min(step / 5, 10 / (step + 1))
            run.step(gradient, *rows)
    assert runs[2].weight.any()
    assert all(same_bits(snapshot(run.optimizer), snapshot(runs[2].optimizer)) for run in runs[:2])


WRITES = {
    "load_state_dict": lambda table, rows: table.load_state_dict({"weight": rows}),
    "data": lambda table, rows: table.weight.data.copy_(rows),
    "new data": lambda table, rows: setattr(table.weight, "data", rows.t().contiguous().t()),
}


@pytest.mark.parametrize("name", [name for name in SETTINGS if "clipped" not in name])
@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
@pytest.mark.parametrize("warm_start", [None, True])
def test_weights_that_are_written_after_a_step_are_kept(name, write, warm_start):
    run = Run(width=9, warm_start=warm_start, **SETTINGS[name] | {"l2_shrinkage": 0})
    run.step(torch.randn(4, 9), 0, 1, 2, 3)
    rows = torch.randn(4, 9) * torch.tensor([1, 0.01, 0, 1])[:, None]
    write(run.table, rows.clone())
    run.step(0.0, 0, 1, 2, 3)
    assert_close(run.weight.detach(), rows, atol=1e-6, rtol=1e-5)


def test_weights_that_are_written_after_the_penalties_have_changed_are_kept():
    run = Run(l1=0.1)
    run.step(1.0)
    run.group["l1"] = 0.2
    run.step(1.0)
    run.weight.data.fill_(1)
    assert run.step(0.0) == pytest.approx(1)


def resumed(run, how, folder, **settings):
    new = Run(**settings)
    if how == "checkpoint":
        tsg.distributed.save(folder, run.table, run.optimizer)
        tsg.distributed.load(folder, new.table, new.optimizer)
    elif how == "torch's checkpoint":
        dcp.save({"run": run.table, "optimizer": run.optimizer}, checkpoint_id=folder, no_dist=True)
        dcp.load({"run": new.table, "optimizer": new.optimizer}, checkpoint_id=folder, no_dist=True)
    elif how == "pickle":
        new.table, new.optimizer = pickle.loads(pickle.dumps((run.table, run.optimizer)))
        new.optimizer.param_groups[0].update(settings)
    else:
        saved = copy.deepcopy(run.optimizer.state_dict())
        if how == "format 1":
            del saved["param_groups"][0]["history"]
            saved["param_groups"][0]["multiply_linear_by_lr"] = False
        new.table.load_state_dict(run.table.state_dict())
        new.optimizer.load_state_dict(saved)
    new.weight, new.group = new.table.weight, new.optimizer.param_groups[0]
    return new


@pytest.mark.filterwarnings("ignore::UserWarning:torch.distributed")
@pytest.mark.parametrize(
    "how", ["state dict", "format 1", "checkpoint", "torch's checkpoint", "pickle"]
)
@pytest.mark.parametrize("warm_start", [None, False])
def test_a_new_lr_is_refused_also_after_a_resume_and_each_cure_works(how, warm_start, tmp_path):
    run = Run(warm_start=warm_start)
    assert [run.step(1.0) for _ in range(20)][-1] == pytest.approx(-0.749, abs=1e-3)
    for choice, want in ((None, None), (True, -0.749), (False, -0.0749)):
        new = resumed(run, how, tmp_path, multiply_linear_by_lr=choice)
        new.group["lr"] = 0.01
        if choice is None:
            new.refuses(r"lr is 0.01.* had 0.1.*multiply_linear_by_lr=True", 0.0)
        else:
            assert new.step(0.0) == pytest.approx(want, rel=1e-3)


def test_lr_is_free_until_the_first_step_also_after_a_load():
    (run := Run()).optimizer.load_state_dict(Run(lr=5).optimizer.state_dict())
    run.group = run.optimizer.param_groups[0]
    run.group["lr"] = 0.1
    assert run.step(1.0) == Run().step(1.0)


@pytest.mark.parametrize("lr", [0.1, torch.tensor(0.1, device="cpu")], ids=["float", "tensor"])
def test_a_scheduler_is_refused_at_its_first_change(lr):
    run = Run(lr=copy.deepcopy(lr))
    schedule = torch.optim.lr_scheduler.StepLR(run.optimizer, 3)
    for _ in range(3):
        run.step(1.0)
        schedule.step()
    for _ in range(2):
        run.refuses("multiply_linear_by_lr=True", 1.0)


@pytest.mark.parametrize("first", [False, True])
@pytest.mark.parametrize("warm_start", [None, False])
def test_switching_the_mode_converts_the_state(first, warm_start):
    run = Run(l1=1.5, l2=1, multiply_linear_by_lr=first, warm_start=warm_start)
    state = [torch.tensor([[value]], dtype=torch.float64) for value in (0, 0.1, 0)]
    # The first step leaves the weight at 0 but the linear term nonzero, which must not be lost.
    for step in range(4):
        state = reference.ftrl(*state, 1, 0.1, l1=1.5, l2=1)
        assert run.step(1.0).item() == pytest.approx(state[0].item(), abs=1e-6)
        run.group["multiply_linear_by_lr"] = first ^ (step % 2 == 0)


def refuse_on_one_rank(rank, world):
    weights = torch.tensor([[0.0], [0.0], [0.0], [2.0]])
    table = tsg.distributed.ShardedEmbeddingBag.from_pretrained(weights, freeze=False, fused=True)
    optimizer = tsg.optim.FTRL(table.parameters(), lr=0.1)
    table(torch.tensor([[0, 3]])).backward()
    with pytest.raises((ValueError, RuntimeError), match=CURES):
        optimizer.step()
    assert flat(table.full_weight()) == [0, 0, 0, 2]


def test_a_refusal_on_one_rank_stops_all():
    on_ranks(2, refuse_on_one_rank)


def train_shared(table, optimizer, barrier):
    torch.set_num_threads(1)
    for ids in torch.arange(len(table.weight)).view(-1, 500, 1):
        table(ids).sum().backward()
        barrier.wait(60)
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.cpu_only
@pytest.mark.parametrize("width", [1, 16])
def test_processes_that_reach_a_new_row_together_are_not_refused(width):
    run, barrier = Run(rows=50_000, width=width), processes.Barrier(2)
    run.table.share_memory()
    run.optimizer.share_memory()
    shared = run.table, run.optimizer, barrier
    workers = [processes.Process(target=train_shared, args=shared) for _ in range(2)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert [worker.exitcode for worker in workers] == [0, 0] and (run.weight < 0).all()
