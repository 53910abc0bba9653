"""Compares `shard`, on every kind of table, with training in one process."""

import contextlib
import copy
import os
import pickle
import signal

import pytest
import torch
import torch.distributed as dist
from helpers import HAS_TORCHSCRIPT, both_modes, count_calls, same_bits, snapshot
from ranks import on_ranks
from torch.testing import assert_close

import torch_sparsegrad as tsg
from torch_sparsegrad.distributed import data_parallel, load, load_for_serving, save, shard

# Where bags are long, rows of width WIDE are pooled on the ranks that own them.
MIN_ROWS, WIDE = 8, 32


class Everything(torch.nn.Module):
    """Holds every kind of table. Tables with fewer than MIN_ROWS rows stay replicated."""

    def __init__(self, fused=True, device=None):
        super().__init__()
        options = {"fused": fused, "device": device}

        def bag(rows, width, **more):
            return tsg.nn.EmbeddingBag(rows, width, **options, **more)

        def hashed(rows, **more):
            more |= {"init_std": 0.5, "seed": rows, "when_full": "skip"}
            return tsg.nn.HashEmbeddingBag(rows, 2, **options, **more)

        self.bag, self.small = bag(301, WIDE, mode="sqrt_n", padding_idx=3), bag(5, 2)
        self.rows = tsg.nn.Embedding(23, 3, padding_idx=1, **options)
        self.full = hashed(9, mode="sum")
        tables = {"a": bag(200, WIDE), "b": bag(223, WIDE, mode="sum"), "c": bag(11, 2)}
        tables |= {"d": bag(4, 2), "e": hashed(400, min_count=2, padding_key=0), "f": hashed(14)}
        features = {name: name for name in tables} | {"a2": "a", "f2": "f"}
        self.collection = tsg.nn.EmbeddingBagCollection(tables, features)
        tables = {"p": bag(211, WIDE, padding_idx=2), "q": bag(10, WIDE, mode="sum")}
        tables |= {"r": bag(1, WIDE), "s": bag(3, 1), "t": bag(13, 4)}
        self.stack = tsg.nn.EmbeddingStack(tables, {name: name for name in tables} | {"p2": "p"})
        self.gain, self.head = torch.nn.Parameter(torch.ones(())), torch.nn.Linear(1, 1)

    def parts(self, ids):
        few, gains = ids[:, :2], self.gain + ids[:, :2] % 3
        keys = few * 2**40 - 5 * (few % 2)
        inputs = {"a": ids % 200, "b": few % 223, "c": few % 11, "d": few % 4, "e": keys % 31}
        inputs |= {"f": keys, "a2": few % 200, "f2": -keys}
        stacked = {"p": ids % 211, "q": ids % 10, "r": few * 0, "s": few % 3, "t": few % 13}
        stacked["p2"] = few % 211
        return self.collection(inputs, None, {"a2": gains, "e": gains, "d": gains}) | {
            "bag": self.bag(ids),
            "weighted": self.bag(few, None, gains),
            "small": self.small(few % 5),
            "rows": self.rows(few % 23).flatten(1),
            "full": self.full(keys),
            "stack": self.stack(stacked),
            "weighted stack": self.stack(stacked, None, {"t": gains, "s": gains}),
            "stacked table": self.stack.tables["t"](few % 13) if self.training else gains,
        }

    def forward(self, ids, used=None):
        """`used` names the parts that the loss depends on. None means all of them."""
        total = ids.new_zeros(len(ids), 1, dtype=torch.float32)
        for name, part in self.parts(ids).items():
            if used is None or name in used:
                total = total + (part + len(name)).sin().mean(1, keepdim=True)
        return (self.head(total) * self.gain).square().sum()


def built(fused=True, sharded=True, seed=0, device=None):
    torch.manual_seed(seed)
    model = Everything(fused, device)
    return shard(model, min_rows=MIN_ROWS) if sharded else model


def ids_at(step, bags):
    generator = torch.Generator().manual_seed(step)
    ids = (torch.rand(bags, 14, generator=generator, device="cpu") ** 2 * 301).long()
    return ids.to(torch.get_default_device())


def contents(model):
    """Returns the parameters with every table unsharded, under the unsharded model's names."""
    found = {name: p.detach() for name, p in model.named_parameters() if "weights." not in name}
    for name, table in model.named_modules():
        if isinstance(table, tsg.nn.HashEmbeddingBag):
            found[f"{name}.keys"], found[f"{name}.weight"] = table.items()
        elif isinstance(table, (tsg.nn.EmbeddingBag, tsg.nn.Embedding)):
            whole = getattr(table, "full_weight", lambda table=table: table.weight)()
            found[f"{name}.weight"] = whole.detach().as_subclass(torch.Tensor)
    return {name: values.clone() for name, values in found.items()}


def optimizer_for(model):
    # Under Adam even an empty update counts as a step, so a missing or extra one shows.
    return tsg.optim.SparseAdam(model.parameters(), lr=0.01, eps=1e-3)


# For each step: the number of examples on each of up to 3 ranks, and the parts that the loss uses.
STEPS = [
    ([3, 2, 4], None),
    ([0, 5, 1], None),
    ([2, 2, 0], ["a2", "rows", "f2", "d"]),
    ([4, 0, 0], ["stack", "c", "small"]),
    ([1, 6, 2], None),
    ([0, 0, 0], None),
    ([3, 3, 1], ["a", "e", "full", "weighted stack"]),
    ([2, 1, 3], None),
]


def train(model, optimizer, steps, rank=0, world=1):
    """Trains on the given STEPS. The ranks split the same examples, whatever the world size."""
    parallel = data_parallel(model) if world > 1 else model
    for step in steps:
        sizes, used = STEPS[step]
        own = ids_at(step, sum(sizes)).split([*sizes[: world - 1], sum(sizes[world - 1 :])])[rank]
        (parallel(own, used) * world).backward()
        tsg.optim.clip_grad_norm_(model.parameters(), 2.0)
        optimizer.step()
        optimizer.zero_grad()
        if step == 4:
            model.full.evict(optimizer, keep=4)
            model.collection.tables["f"].evict(optimizer, idle_lookups=3)


def train_first_half(rank, world, folder, fused):
    model = built(fused, seed=rank)  # the seeds differ, but rank 0's tables must win
    assert model.small._shard is None and len(model.bag.weight) == len(range(rank, 301, world))
    train(model, optimizer := optimizer_for(model), range(5), rank, world)
    save(folder, model, optimizer)


def train_second_half(rank, world, folder, fused):
    model = built(fused, seed=7, device="meta") if world > 1 else built(fused, sharded=False)
    load(folder, model, optimizer := optimizer_for(model))
    train(model, optimizer, range(5, len(STEPS)), rank, world)
    return contents(model), model.full.num_keys, model.full.num_refused


@both_modes
def test_3_ranks_and_then_2_end_where_one_process_does(fused, tmp_path):
    whole = built(fused, sharded=False)
    train(whole, optimizer_for(whole), range(len(STEPS)))
    on_ranks(3, train_first_half, tmp_path, fused)
    resumed = on_ranks(2, train_second_half, tmp_path, fused)
    for results in (resumed, [train_second_half(0, 1, tmp_path, fused)]):
        found, keys, refused = zip(*results, strict=True)
        assert_close(list(found), [contents(whole)] * len(found), atol=2e-5, rtol=1e-5)
        assert sum(keys) == whole.full.max_rows and sum(refused) == whole.full.num_refused > 0


def losses_that_differ(rank, world):
    whole, model, ids = built(sharded=False), built(), ids_at(0, 3)
    used, parallel = (["b", "rows"], ["a", "stack"], []), data_parallel(model)
    whole.parts(ids)  # admits all ranks' keys in one lookup, as the sharded model does
    sum(whole.eval()(ids[r : r + 1], used[r]) for r in range(world)).backward()
    (parallel(ids[rank : rank + 1], used[rank]) * world).backward()
    for each in (whole, model):
        optimizer_for(each).step()
    assert_close(contents(model), contents(whole))
    assert [p.grad is None for p in model.parameters()] == [
        p.grad is None for p in whole.parameters()
    ]


def test_each_ranks_loss_may_use_other_tables():
    on_ranks(3, losses_that_differ)


def a_bad_id(rank, world):
    model, good = built(), ids_at(0, 2)
    optimizer, collection = optimizer_for(model), model.collection
    before, keys = snapshot(optimizer), {"e": good, "f": good, "a": good % 200}
    calls = [
        (lambda bad: model.bag(good + 301 * bad), IndexError, r"is outside \[0, 301\)"),
        (lambda bad: model.rows([1] if bad else good % 23), TypeError, "list"),
        (lambda bad: model.full(good.float() if bad else good), ValueError, "float32"),
        (lambda bad: collection(keys | {"c": good % 11 - 11 * bad}), IndexError, r"\[0, 11\)"),
        (lambda bad: collection(keys | {"d": good % 4 + 4 * bad}), IndexError, r"\[0, 4\)"),
        (lambda bad: collection(keys | {"cd"[bad] * (1 + bad): good % 4}), ValueError, "'dd'"),
        (lambda bad: model.stack(good[:, :6] * 0 + bad), IndexError, "feature 'r'"),
        (lambda bad: model.full.evict(optimizer, keep=-bad), ValueError, "keep is -1"),
    ]
    for call, kind, words in calls:
        with pytest.raises(kind if rank == 1 else RuntimeError, match=words):
            call(int(rank == 1))
    assert same_bits(before, snapshot(optimizer))
    assert not any(getattr(each, "num_keys", 0) for each in model.modules())
    model.full.train(rank == 0)
    with pytest.raises(RuntimeError, match="out of step"):
        model.full(good)
    # A hook makes the collection call each of its tables separately.
    collection.tables["d"].register_forward_hook(lambda *arguments: None)
    with pytest.raises(IndexError if rank == 1 else RuntimeError, match=r"\[0, 4\)"):
        collection({"a": good % 200, "d": good % 4 + 4 * rank})
    train(model.train(), optimizer, [0], rank, world)


def test_a_bad_input_on_one_rank_raises_on_all_and_changes_nothing():
    on_ranks(2, a_bad_id)


def from_the_meta_device(rank, world):
    model = built(device="meta")
    assert not any(parameter.is_meta for parameter in model.parameters())
    return contents(model)


def test_meta_tables_start_the_same_at_any_world_size():
    alone = from_the_meta_device(0, 1)
    assert_close(on_ranks(3, from_the_meta_device), [alone] * 3, rtol=0, atol=0)
    rows = alone["stack.tables.p.weight"]
    assert rows[2].eq(0).all() and abs(rows.std() - 1) < 0.05 and len(rows.unique(dim=0)) == 211


@tsg.distributed.local_shards()
def shard_after_training(rank, world):
    whole = built(sharded=False)
    train(whole, optimizer_for(whole), range(5))
    model = copy.deepcopy(whole) if rank == 0 else built(sharded=False, device="meta")
    assert shard(shard(model, min_rows=MIN_ROWS), min_rows=MIN_ROWS) is model
    for each, ranks in ((whole, (0, 1)), (model, (rank, world))):
        train(each, optimizer_for(each), range(5, 8), *ranks)
    for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_close(contents(each), contents(whole), atol=2e-5, rtol=1e-5)
        assert_close(each.eval()(ids_at(9, 3)), whole.eval()(ids_at(9, 3)), atol=1e-4, rtol=1e-4)


def test_weights_keys_and_counts_are_kept_from_rank_0():
    on_ranks(2, shard_after_training)


def serve_and_ship(rank, world, folder):
    model, ids = built(), ids_at(9, 4)
    train(model, optimizer := optimizer_for(model), range(3), rank, world)
    tracker = tsg.nn.ChangeTracker(model)
    save(folder, model)
    servers = [load_for_serving(folder, model, compact=each) for each in (True, False)]
    train(model, optimizer, range(3, 6), rank, world)
    changes = tracker.take()
    with torch.no_grad():
        want = model.eval().parts(ids)
    for served in servers:
        tsg.nn.apply_changes(served, changes)
        assert_close(served.parts(ids), want)
    assert type(servers[1].stack) is tsg.nn.EmbeddingStack and len(servers[1].bag.weight) == 301
    with tsg.distributed.local_shards():
        twin = built(seed=3)
        twin.load_state_dict(model.state_dict())
    assert_close(contents(twin)["stack.tables.p.weight"], contents(model)["stack.tables.p.weight"])
    assert_close(twin.full.items(), model.full.items())
    with pytest.raises(RuntimeError, match="is not a shard, but this is shard"):
        twin.full.load_state_dict(built(sharded=False).full.state_dict())


@pytest.mark.cpu_only
def test_a_sharded_model_serves_and_ships_its_changes(tmp_path):
    on_ranks(3, serve_and_ship, tmp_path)


def lose_a_rank(rank, world, folder):
    model = built()
    train(model, optimizer := optimizer_for(model), range(2), rank, world)
    save(folder, model, optimizer)
    saved = contents(model)
    if rank == 1:
        model.stack.register_forward_pre_hook(lambda *_: os.kill(os.getpid(), signal.SIGKILL))
    with pytest.raises(RuntimeError, match=r"(?i)closed|reset|timed out"):
        train(model, optimizer, [2], rank, world)
    return saved


@pytest.mark.cpu_only
def test_a_killed_rank_fails_the_others_and_the_last_checkpoint_loads(tmp_path):
    saved, _ = on_ranks(3, lose_a_rank, tmp_path, timeout=10, may_die=[1])
    load(tmp_path, model := built(sharded=False, seed=5))
    assert_close(contents(model), saved, rtol=0, atol=0)


class Scaled(tsg.nn.EmbeddingBag):
    def reset_parameters(self):
        torch.nn.init.uniform_(self.weight, 2, 3)

    def forward(self, ids):
        return 3 * super().forward(ids)


def keep_what_the_user_added(rank, world):
    table = Scaled(6, 1, device="meta")
    table.register_forward_hook(lambda module, inputs, out: out + 1)
    assert shard(table) is table and isinstance(table, Scaled) and len(table.weight) == 3
    rows = table.full_weight()
    assert len(rows.unique()) == 6 and rows.min() >= 2
    assert torch.equal(table(torch.tensor([[rank]])), 3 * rows[rank : rank + 1] + 1)
    model = shard(torch.nn.Sequential(tsg.nn.Embedding(6, 2), torch.nn.Linear(2, 1)))
    ragged = tsg.RaggedTensor.from_list([[1, 4], [], [rank]])
    assert torch.equal(model[0](ragged).values, model[0].full_weight()[[1, 4, rank]])
    compiled, ids = torch.compile(model, backend="eager"), torch.tensor([[rank]])
    compiled(ids).sum().backward()
    assert torch.equal(compiled(ids), model(ids)) and model[0].weight.grad is not None
    scripts = [torch.jit.script] if HAS_TORCHSCRIPT else []
    for export in (*scripts, lambda each: torch.export.export(each, (ids,))):
        with pytest.raises(RuntimeError, match="load_for_serving"):
            export(model)


def test_subclasses_hooks_and_compilers():
    on_ranks(2, keep_what_the_user_added)


def refusals(rank, world):
    table, head = tsg.nn.Embedding(6, 2), torch.nn.Linear(2, 6)
    head.weight = table.weight
    other = tsg.nn.EmbeddingBag(9, 2)
    computed = torch.nn.utils.parametrizations.weight_norm(tsg.nn.EmbeddingBag(6, 2))
    stack = tsg.nn.EmbeddingStack({"a": tsg.nn.EmbeddingBag(6, 2)})
    for more, options, kind, words in [
        ([table, head], {}, ValueError, r"1.weight and 2.weight are tied"),
        ([computed], {}, TypeError, "the weight of 1 is computed"),
        ([stack.tables["a"]], {}, TypeError, "shard the whole stack"),
        ([data_parallel(torch.nn.Linear(1, 1))], {}, TypeError, "wrapped for several ranks"),
        ([], {"min_rows": -1}, ValueError, "min_rows is -1"),
        ([tsg.nn.EmbeddingBag(4 + rank, 1)], {}, RuntimeError, "out of step"),
    ]:
        with pytest.raises(kind, match=words):
            shard(torch.nn.ModuleList([other, *more]), **options)
        assert type(other) is tsg.nn.EmbeddingBag and len(other.weight) == 9
    shard(torch.nn.ModuleList([table, head]), min_rows=7)
    early = tsg.optim.Adagrad(other.parameters())
    shard(other)(torch.tensor([[1]])).sum().backward()
    with pytest.raises(ValueError, match="shape"):
        early.step()
    with pytest.raises(TypeError, match="shard the stack"):
        tsg.nn.EmbeddingStack({"a": other})


def test_what_cannot_be_sharded_is_refused_before_anything_changes():
    on_ranks(2, refusals)


@contextlib.contextmanager
def counting():
    """Yields a list that records how many bytes each all-to-all sends to other ranks."""
    swap, sent = dist.all_to_all_single, []

    def counted(out, data, received, sizes, group, **options):
        sent.append((sum(sizes) - sizes[dist.get_rank()]) * data[:1].nbytes)
        return swap(out, data, received, sizes, group, **options)

    dist.all_to_all_single = counted
    yield sent
    dist.all_to_all_single = swap


def steady_step(model, ids):
    def step():
        out = model(ids)
        (sum(each.sum() for each in out.values()) if type(out) is dict else out.sum()).backward()
        model.zero_grad()

    for _ in range(4):
        step()
    group = dist.group.WORLD
    before = group._get_sequence_number_for_group()
    with counting() as sent:
        calls = count_calls(step)
    return group._get_sequence_number_for_group() - before, sum(sent), calls


def traffic(rank, world):
    others, header = (world - 1) / world, (72 + 40) * 2 * (world - 1)

    def require(found, queries, keys, width, lengths=0):
        least = header + others * (2 * 4 * width * queries + 2 * 4 * (keys + lengths))
        # The headers also describe the payloads that are sent separately, in 40 bytes each.
        announcements = 40 * (world - 1) * (3 if lengths else 1)
        assert found[0] == 3 and least <= found[1] - announcements <= 1.07 * least

    for rows, repeats in ((120, 1), (120, 50), (10**5, 1)):
        table = shard(tsg.nn.EmbeddingBag(rows, 8))
        require(steady_step(table, torch.arange(120).repeat(repeats, 1)), 120, 120, 8)
    long_bags = steady_step(shard(tsg.nn.EmbeddingBag(600, WIDE)), torch.arange(600).view(5, -1))
    require(long_bags, 5 * world, 600, WIDE, 5 * world)
    tables = {str(i): tsg.nn.EmbeddingBag(12, 1 + i % 3) for i in range(9)}
    tables["keyed"] = tsg.nn.HashEmbeddingBag(1000, 2, init_std=1)
    inputs = dict.fromkeys(tables, torch.arange(12)[None])
    assert steady_step(shard(tsg.nn.EmbeddingBagCollection(tables)), inputs)[0] == 3
    calls = []
    for count in (2, 200):
        tables = {str(i): tsg.nn.EmbeddingBag(12, 2, fused=True) for i in range(count)}
        stack = shard(tsg.nn.EmbeddingStack(tables))
        # Module.zero_grad would visit every table, so its cost would grow with their number.
        stack.zero_grad = stack.weights.zero_grad
        calls.append(steady_step(stack, torch.arange(12)[:, None].repeat(1, count))[2])
    assert calls[1] < 1.1 * calls[0]


@pytest.mark.parametrize("world", [2, 3, 4])
def test_a_step_takes_three_collectives_and_the_manuals_bytes(world):
    on_ranks(world, traffic)


def large_steps(rank, world):
    """Alternates small steps with steps whose ids and rows do not fit beside the status header."""
    torch.manual_seed(0)
    whole = tsg.nn.EmbeddingBag(600_000, 2, mode="sum")
    table = shard(copy.deepcopy(whole), average_gradients=False)
    for count in (3, 3, 3, 590_000, 3, 200_000, 200_000, 3):
        ids = torch.randperm(600_000)[: count + 1, None].split([count, 1])
        assert torch.equal(table(ids[rank]), whole(ids[rank]))
        table(ids[rank]).sum().backward()
        whole(torch.cat(ids)).sum().backward()
    assert torch.equal(table.weight.grad.to_dense(), whole.weight.grad.to_dense()[rank::world])


def test_steps_of_any_size_may_follow_each_other():
    on_ranks(2, large_steps)


def train_in_pairs(rank, world):
    group = [dist.new_group(pair) for pair in ([0, 1], [2, 3])][rank // 2]
    table = tsg.nn.EmbeddingBag.from_pretrained(torch.arange(4.0)[:, None] + 10 * rank, False)
    out = shard(table, group=group)(torch.tensor([[3]]))
    out.backward()
    return out.item(), table.weight.grad.to_dense().flatten().tolist()


def test_a_group_of_some_ranks():
    assert on_ranks(4, train_in_pairs) == [(3, [0, 0]), (3, [0, 1]), (23, [0, 0]), (23, [0, 1])]


def test_an_unpooled_tables_padding_takes_no_gradient_even_if_that_is_nan():
    table = shard(tsg.nn.Embedding.from_pretrained(torch.ones(3, 1), False, padding_idx=1))
    out = table(torch.tensor([1, 2]))
    out.backward(torch.tensor([[torch.nan], [5]]), retain_graph=True)
    assert out.tolist() == [[1], [1]] and table.weight.grad._indices().tolist() == [[2]]
    out.sum().backward()
    with pytest.raises(RuntimeError, match="a second time"):
        out.sum().backward()
    assert table.weight.grad.to_dense().tolist() == [[0], [0], [6]]
