"""Compares sharded training on real processes with training in one process."""

import contextlib
import copy
import math
import os
import time

import pytest
import torch
import torch.distributed as dist
from helpers import both_modes, same_bits, snapshot
from ranks import on_ranks
from torch.testing import assert_close

import torch_sparsegrad as tsg
from torch_sparsegrad.distributed import (
    ShardedEmbeddingBag,
    ShardedEmbeddingBagCollection,
    data_parallel,
)


def weights(rows, width, seed):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(rows, width, generator=generator, device="cpu").to(
        torch.get_default_device()
    )


class Model(torch.nn.Module):
    """Holds sharded tables of two widths, a replicated table and a dense layer."""

    def __init__(self, sharded, fused):
        super().__init__()

        def table(rows, width, seed, sharded=sharded, **options):
            kind = ShardedEmbeddingBag if sharded else tsg.nn.EmbeddingBag
            options = options or {"fused": fused}
            return kind.from_pretrained(weights(rows, width, seed), freeze=False, **options)

        tables = {
            "a": table(23, 4, 1, fused=fused, mode="sqrt_n", padding_idx=3),
            "b": table(11, 4, 2),
            "c": table(2, 1, 3),  # so small that some ranks hold none of its rows
        }
        collection = ShardedEmbeddingBagCollection if sharded else tsg.nn.EmbeddingBagCollection
        self.collection = collection(tables, {"a1": "a", "a2": "a", "b": "b", "c": "c"})
        self.alone, self.replicated = table(23, 4, 4), table(23, 4, 5, sharded=False)
        self.head = torch.nn.Linear(4, 1)
        self.head.load_state_dict({"weight": weights(1, 4, 6), "bias": weights(1, 1, 7)[0]})

    def forward(self, ids, used=None):
        # The per-sample weights depend on a parameter, so their gradient is tested too.
        gains = self.head.bias.exp() + ids
        parts = self.collection(
            {"a1": ids, "a2": ids // 2, "b": ids % 11, "c": ids % 2}, None, {"a2": gains}
        )
        parts |= {
            "alone": self.alone(ids),
            "again": self.alone(22 - ids),
            "replicated": self.replicated(ids),
        }
        total = sum(
            (parts[name] for name in (parts if used is None else used)),
            self.head.bias * ids[:, :1].new_ones(len(ids), 4),
        )
        return self.head(total).square().sum()


def full_state(model):
    state = {name: p.detach() for name, p in model.named_parameters()}
    shards = {
        f"{n}.weight": m.full_weight()
        for n, m in model.named_modules()
        if isinstance(m, ShardedEmbeddingBag)
    }
    return state | shards


def ids_of(rank, step, bags):
    return (weights(bags, 3, 100 * rank + step) * 9).long() % 23


def make_optimizer(model, name):
    if name == "ftrl":
        return tsg.optim.FTRL(model.parameters(), lr=0.05, l1=0.01, warm_start=False)
    return tsg.optim.Adagrad(model.parameters(), lr=0.05, lr_decay=0.1, initial_accumulator_value=1)


SCENARIOS = {
    "plain": {},
    "a rank with no samples": {"bags": [3, 0, 1]},
    "an unused table": {"used": [["a1"]] * 3},
    "each loss uses other tables": {"used": [["a2", "replicated"], [], ["c", "again", "b"]]},
    "clipping": {"clip": 0.5},
    "accumulation": {"passes": 3},
}


def train_like_one_process(rank, world, fused):
    for name, scenario in SCENARIOS.items():
        for optimizer_name in ("ftrl", "adagrad"):
            bags, used = scenario.get("bags", [4, 2, 5]), scenario.get("used", [None] * 3)
            whole, model = Model(False, fused), Model(True, fused)
            parallel = data_parallel(model)
            optimizers = [make_optimizer(each, optimizer_name) for each in (whole, model)]
            for step in range(3):
                for i in range(scenario.get("passes", 1)):
                    (
                        sum(whole(ids_of(r, step + i, bags[r]), used[r]) for r in range(world))
                        / world
                    ).backward()
                    with (
                        parallel.no_sync()
                        if name == "accumulation" and i == 1
                        else contextlib.nullcontext()
                    ):
                        parallel(ids_of(rank, step + i, bags[rank]), used[rank]).backward()
                if "clip" in scenario:
                    assert_close(
                        *(
                            tsg.optim.clip_grad_norm_(m.parameters(), scenario["clip"])
                            for m in (whole, model)
                        )
                    )
                for ours, theirs in zip(model.parameters(), whole.parameters(), strict=True):
                    assert isinstance(ours.grad, type(theirs.grad)), name
                    assert ours.grad is None or ours.grad.layout == theirs.grad.layout, name
                for optimizer in optimizers:
                    optimizer.step()
                    optimizer.zero_grad()
            assert_close(
                full_state(model),
                full_state(whole),
                atol=1e-5,
                rtol=1e-5,
                msg=lambda m, n=name: f"{n}: {m}",
            )
            if name == "an unused table":
                assert torch.equal(model.collection.tables.b.full_weight(), weights(11, 4, 2))
    return model.replicated.weight.detach()


@both_modes
@pytest.mark.parametrize("world", [2, 3])
def test_trains_as_one_process_does(world, fused):
    replicas = on_ranks(world, train_like_one_process, fused)
    assert all(torch.equal(replica, replicas[0]) for replica in replicas)


@both_modes
def test_a_world_of_one_needs_no_process_group(fused):
    train_like_one_process(0, 1, fused)


def tables_alone(rank, world):
    for options in (
        {"average_gradients": False},
        {"sparse": False},
        {"dtype": torch.bfloat16, "fused": True},
    ):
        table = ShardedEmbeddingBag(5, 1, mode="sum", **options)
        out = data_parallel(table)(
            tsg.RaggedTensor.from_list([[1, 1], [], [4]] if rank == 0 else [], torch.int64)
        )
        assert out.shape == (0 if rank else 3, 1)
        out.sum().backward()
        scale = 0.5 if table.average_gradients else 1
        assert (
            table.weight.grad.to_dense().flatten().tolist()
            == [0, 2 * scale, 0, 0, scale][rank::world]
        )
    replicated = torch.nn.Embedding(4, 1, sparse=True)
    replicated.weight.data.fill_(rank + 1)
    parallel = data_parallel(replicated)
    (
        (2 * parallel(torch.tensor([rank]))).sum() + (replicated.weight.sum() if rank else 0)
    ).backward()
    assert replicated.weight.tolist() == [
        [1]
    ] * 4 and replicated.weight.grad.flatten().tolist() == [1.5, 1.5, 0.5, 0.5]


def test_models_of_tables_alone():
    on_ranks(2, tables_alone)


def initialise(rank, world):
    torch.manual_seed(5)
    table = ShardedEmbeddingBag(1001, 8, padding_idx=-2)
    assert len(table.weight) == len(range(rank, 1001, world))
    return table.full_weight()


def test_the_same_seed_gives_the_same_table_at_any_world_size():
    table = initialise(0, 1)
    assert same_bits(on_ranks(3, initialise), [table] * 3)
    assert table[999].eq(0).all() and abs(table.mean()) < 0.05 and abs(table.std() - 1) < 0.05
    assert (table[:999].t().corrcoef() - torch.eye(8)).abs().max() < 0.15


def errors_reach_every_rank(rank, world):
    first, second = (ShardedEmbeddingBag(5, 2, fused=True) for _ in range(2))
    optimizer = tsg.optim.Adagrad([first.weight, second.weight])
    before, good = snapshot(optimizer), torch.tensor([[1]])
    for bad, error, message in [
        ((torch.tensor([[5]]),), IndexError, r"ids\[0\] = 5 is outside \[0, 5\)"),
        ((good[0], torch.tensor([1])), ValueError, r"offsets\[0\] = 1"),
        ((good, None, torch.ones(3)), ValueError, "weights has shape"),
        (([1],), TypeError, "input is a list"),
    ]:
        with pytest.raises(error if rank == 1 else RuntimeError, match=message):
            first(*(bad if rank == 1 else (good,)))
    with pytest.raises(RuntimeError, match="out of step"):
        (first, second)[rank](good)
    optimizer.step()
    assert same_bits(before, snapshot(optimizer))
    assert torch.equal(first(good), first.full_weight()[1:2])
    states = [None] * world
    with tsg.distributed.local_shards():
        dist.all_gather_object(states, first.state_dict())
    second.load_state_dict(states[rank])
    with pytest.raises(
        RuntimeError, match=f"shard {1 - rank} of 2 of 5 rows, but this is shard {rank}"
    ):
        first.load_state_dict(states[1 - rank])
    twin = copy.deepcopy(first)
    twin(good).sum().backward()
    assert twin.weight.grad is not None and first.weight.grad is None


def test_errors_reach_every_rank():
    on_ranks(2, errors_reach_every_rank)


def an_infinity_on_one_rank(rank, world, fused):
    table = ShardedEmbeddingBag(4, 2, fused=fused)
    optimizer = tsg.optim.FTRL(table.parameters(), warm_start=False)
    scaler, before = torch.amp.GradScaler(table.weight.device.type), snapshot(optimizer)
    ids = torch.tensor([[0]])  # so that rank 1 owns no row with a gradient
    for factor in (math.inf if rank == 0 else 1, 1):  # two backward passes accumulate into one step
        scaler.scale(table(ids).sum() * factor).backward()
    scaler.step(optimizer)
    scaler.update()
    assert same_bits(before, snapshot(optimizer)) and scaler.get_scale() == 32768
    optimizer.step()  # without the scaler, the infinity spoils only its own row
    assert table.full_weight().isfinite().all(1).tolist() == [False, True, True, True]


@both_modes
def test_an_infinity_on_one_rank(fused):
    on_ranks(2, an_infinity_on_one_rank, fused)


def one_rank_stops(rank, world, how):
    table = ShardedEmbeddingBag(4, 2)
    out = table(torch.tensor([[1]]))
    if rank == 1:
        time.sleep(0.3 if how == "dies" else 7)
        os._exit(1)
    with pytest.raises(
        RuntimeError, match="(?i)closed|reset" if how == "dies" else "(?i)timed out"
    ):
        out.sum().backward()


@pytest.mark.cpu_only
@pytest.mark.parametrize("how", ["dies", "freezes"])
def test_a_lost_rank_fails_the_others_within_the_timeout(how):
    on_ranks(2, one_rank_stops, how, timeout=4, may_die=[1])
