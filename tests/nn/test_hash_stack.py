"""Compares hash tables in a stack with the same tables called one by one. Tests HashEmbedding."""

import copy
import io
import pickle
import random
import types

import pytest
import torch
from helpers import both_modes, needs_torchscript, same_bits
from processes import python
from ranks import on_ranks
from torch.testing import assert_close

import torch_sparsegrad as tsg
from torch_sparsegrad.distributed import data_parallel, load, load_for_serving, save, shard
from torch_sparsegrad.nn import EmbeddingBag, EmbeddingStack, HashEmbedding, HashEmbeddingBag

T = torch.tensor
FEATURES = {"user": "user", "seen": "item", "hour": "hour", "ad": "item", "rare": "rare.keys"}
HASHED = ("user", "item", "rare.keys")


def make_tables(fused=True, device=None, max_rows=60, **options):
    torch.manual_seed(1)
    shared = {"init_std": 0.5, "fused": fused, "dtype": torch.float64, "device": device, **options}
    counted = {"min_count": 2, "counter_bytes": 2**14}
    return {
        "user": HashEmbeddingBag(max_rows, 2, mode="sum", seed=1, **shared),
        "hour": EmbeddingBag(24, 2, fused=fused, dtype=torch.float64, device=device),
        "item": HashEmbeddingBag(max_rows, 2, seed=2, padding_key=0, **shared),
        "rare.keys": HashEmbeddingBag(max_rows, 3, mode="sqrt_n", seed=3, **counted, **shared),
    }


def make_stack(**options):
    return EmbeddingStack(make_tables(**options), FEATURES)


def batch_of(seed, size=6, ragged=True):
    choose = random.Random(seed)

    def bag(name):
        pool = range(24) if name == "hour" else [0, -(2**63), *range(2**40, 2**40 + 4 * seed + 4)]
        return choose.choices(pool, k=choose.randint(0, 3) if ragged else 1)

    return {name: [bag(name) for _ in range(size)] for name in FEATURES}


def ragged(bags):
    lengths = T([0, *map(len, bags)])
    return tsg.RaggedTensor.from_row_splits(
        T([key for bag in bags for key in bag]).long(), lengths.cumsum(0)
    )


def as_input(batch, form):
    if form == "dict":
        return [{name: ragged(bags) for name, bags in batch.items()}]
    if form == "matrix":
        return [torch.cat([T(bags) for bags in batch.values()], 1)]
    order = list(batch)[::-1] if form == "keyed" else list(batch)
    joined = ragged([bag for name in order for bag in batch[name]])
    if form == "vector":
        return [joined.values, joined.row_splits]
    parts = {"keys": order, "values": joined.values, "offsets": joined.row_splits}
    parts |= {"weights_or_none": None, "variable_stride_per_key": False}
    return [types.SimpleNamespace(**{name: lambda v=v: v for name, v in parts.items()})]


def one_by_one(tables, batch):
    """Computes a stack's output with one lookup per table, over the bags of all its features."""
    size, pooled = len(batch["user"]), {}
    for name, table in tables.items():
        own = [feature for feature in FEATURES if FEATURES[feature] == name]
        rows = table(ragged([bag for feature in own for bag in batch[feature]]))
        pooled.update(zip(own, rows.split(size), strict=True))
    return torch.cat([pooled[feature] for feature in FEATURES], 1)


def optimizer_for(parameters):
    return tsg.optim.Adagrad(parameters, 0.1, initial_accumulator_value=0.3)


def step(out, optimizer, scale=1):
    ((out - 1).square().sum() * scale).backward()
    optimizer.step()
    optimizer.zero_grad()


def trained(steps=3, **options):
    optimizer = optimizer_for((stack := make_stack(**options)).parameters())
    for seed in range(steps):
        step(stack(*as_input(batch_of(seed), "dict")), optimizer)
    return stack, optimizer


def items_of(tables):
    return [tables[name].items() for name in HASHED]


@both_modes
@pytest.mark.parametrize("form", ["dict", "vector", "matrix", "keyed"])
def test_it_trains_and_evicts_as_its_tables_do(form, fused):
    stack, tables = make_stack(fused=fused), make_tables(fused)
    own = optimizer_for(stack.parameters())
    other = optimizer_for([table.weight for table in tables.values()])
    assert [len(each) for each in stack.weights] == [120, 24, 60]
    for seed in range(8):
        batch = batch_of(seed, ragged=form != "matrix")
        got, want = stack(*as_input(batch, form)), one_by_one(tables, batch)
        assert_close(got, want)
        step(got, own), step(want, other)
        for name in HASHED if seed % 3 == 2 else ():
            removed = stack.tables[name].evict(own, idle_lookups=1, keep=5)
            assert torch.equal(removed, tables[name].evict(other, idle_lookups=1, keep=5))
            assert stack.tables[name].num_keys == tables[name].num_keys <= 5
    collection = tsg.nn.EmbeddingBagCollection(tables, FEATURES)
    assert_close(stack.state_dict(), collection.state_dict())


def test_it_takes_over_trained_tables_and_loads_a_collections_state():
    tables, batch = make_tables(), batch_of(3)
    want = one_by_one(tables, batch).detach()
    state = copy.deepcopy(tsg.nn.EmbeddingBagCollection(tables, FEATURES).state_dict())
    stacks = [EmbeddingStack(tables, FEATURES), make_stack(), *(make_stack(device="meta"),) * 1]
    stacks[1].load_state_dict(state), stacks[2].load_state_dict(state, assign=True)
    stacks.append(make_stack(device="meta").to_empty(device=want.device))
    stacks[3].reset_parameters(), stacks[3].load_state_dict(state)
    assert tables["user"].weight.is_meta and tables["user"].num_keys == 0
    for stack in stacks:
        assert_close(stack.eval()(*as_input(batch, "vector")), want)
        assert_close(stack.tables["user"](ragged(batch["user"])), want[:, :2])


def test_a_table_in_evaluation_mode_only_reads():
    (stack := make_stack()).tables["user"].eval()
    stack(*as_input(batch_of(1), "dict"))
    assert stack.tables["user"].num_keys == 0 < stack.tables["item"].num_keys


@pytest.mark.parametrize(
    ("name", "keys", "words"), [("hour", [24], "24 is outside"), ("ad", range(1, 99), "is full")]
)
def test_a_refused_lookup_changes_no_table(name, keys, words):
    stack, optimizer = trained()
    batch, owners = batch_of(5), (stack, optimizer)
    before = copy.deepcopy([each.state_dict() for each in owners])
    batch[name][-1] = list(keys)
    with pytest.raises((IndexError, RuntimeError), match=words):
        stack(*as_input(batch, "vector"))
    assert_close(stack.state_dict(), before[0], rtol=0, atol=0)
    assert_close(optimizer.state_dict()["state"], before[1]["state"], rtol=0, atol=0)


@pytest.mark.parametrize("way", ["deepcopy", "pickle", "checkpoint", "state dicts"])
def test_it_resumes_with_the_same_bits(way, tmp_path):
    run = trained()
    run[0].tables["item"].evict(run[1], keep=3)
    resumed = trained(5)
    if way == "checkpoint":
        save(tmp_path, *run), load(tmp_path, *resumed)
    elif way == "state dicts":
        for new, old in zip(resumed, run, strict=True):
            new.load_state_dict(pickle.loads(pickle.dumps(old.state_dict())))
    else:
        resumed = copy.deepcopy(run) if way == "deepcopy" else pickle.loads(pickle.dumps(run))
    for stack, optimizer in (run, resumed):
        for seed in (7, 8):
            step(stack(*as_input(batch_of(seed), "dict")), optimizer)
    assert same_bits(*(list(stack.state_dict().values()) for stack, _ in (run, resumed)))


@needs_torchscript
@pytest.mark.parametrize("form", ["vector", "matrix"])
def test_served_forms_and_their_changes(form, tmp_path):
    stack, optimizer = trained()
    example, other = (as_input(batch_of(seed, 2 + seed, form != "matrix"), form) for seed in (1, 6))
    save(tmp_path, stack)
    eager = [tsg.nn.compact(stack), copy.deepcopy(stack).eval()]
    if torch.get_default_device().type == "cpu":
        eager += [load_for_serving(tmp_path, make_stack(device="meta"), compact=c) for c in (0, 1)]
    forms = [*eager, torch.compile(eager[1], fullgraph=True, backend="aot_eager")]
    for each in eager[:2]:
        torch.jit.save(torch.jit.script(each), file := io.BytesIO())
        sizes = [{0: torch.export.Dim.AUTO}] * len(example)
        forms.append(torch.export.export(each, tuple(example), dynamic_shapes=sizes).module())
        forms += [torch.jit.load(io.BytesIO(file.getvalue())), torch.jit.trace(each, example)]
    assert_close([each(*other) for each in forms], [stack.eval()(*other)] * len(forms))
    assert len(eager[0].tables["user"].weight) == stack.tables["user"].num_keys
    tracker = tsg.nn.ChangeTracker(stack)
    step(stack.train()(*other), optimizer)
    stack.tables["item"].evict(optimizer, keep=4)
    changes = tracker.take()
    for served in eager:
        tsg.nn.apply_changes(served, changes)
        assert_close(served(*other), stack.eval()(*other))


@both_modes
def test_under_compile_it_admits_outside_the_graph(fused):
    torch.compiler.reset()
    (want, _), (stack, optimizer) = trained(fused=fused), trained(0, fused=fused)
    compiled = torch.compile(lambda *given: stack(*given) * 1, backend="aot_eager")
    for seed in range(3):
        step(compiled(*as_input(batch_of(seed), "vector")), optimizer)
    assert_close(stack.state_dict(), want.state_dict())


def train_on_ranks(rank, world, form, options, folder):
    stack, whole = shard(make_stack(**options)), make_stack(**options)
    own, other, parallel = (
        *(optimizer_for(s.parameters()) for s in (stack, whole)),
        data_parallel(stack),
    )
    served, tracker = tsg.nn.compact(whole), tsg.nn.ChangeTracker(stack)
    for seed in range(6):
        batch = batch_of(seed, 2 * world, form != "matrix")
        part = {name: bags[2 * rank : 2 * rank + 2] for name, bags in batch.items()}
        got, want = parallel(*as_input(part, form)), whole(*as_input(batch, form))
        assert_close(got, want[2 * rank : 2 * rank + 2])
        step(got, own, world), step(want, other)
        if seed == 3:
            removed = stack.tables["item"].evict(own, keep=4)
            assert torch.equal(removed, whole.tables["item"].evict(other, keep=4))
    assert_close(items_of(stack.tables), items_of(whole.tables))
    assert_close(stack.tables["user"](T([[2**40, 7]])), whole.tables["user"](T([[2**40, 7]])))
    tsg.nn.apply_changes(served, tracker.take())
    assert_close(served(*as_input(batch, form)), whole.eval()(*as_input(batch, form)))
    save(folder, stack, own)
    assert_close(
        items_of(load_for_serving(folder, stack, compact=False).tables), items_of(whole.tables)
    )
    assert_close(items_of(shard(copy.deepcopy(whole)).tables), items_of(whole.tables))
    return items_of(whole.tables)


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("world", "form", "options"),
    [(2, "vector", {}), (3, "keyed", {"max_rows": 7, "when_full": "skip"}), (2, "matrix", {})],
)
def test_sharded_it_trains_as_one_process_does(world, form, options, tmp_path):
    want = on_ranks(world, train_on_ranks, form, options, tmp_path)[0]
    load(tmp_path, *(run := trained(0, **options)))
    assert_close(items_of(run[0].tables), want)


def fill_one_shard(rank, world):
    table = shard(HashEmbeddingBag(1000, 1, init_std=1))
    keys = torch.arange(3000)
    own = keys[torch.ops.torch_sparsegrad._key_owners(keys, 0, world) == 0][:900]
    with pytest.raises(RuntimeError, match=r"900 new key.* raise max_rows"):
        table(own[rank::world, None])
    assert len(table.items()[0]) == 0


@pytest.mark.cpu_only
def test_a_shard_without_room_stops_every_rank_before_any_change():
    on_ranks(2, fill_one_shard)


@pytest.mark.cpu_only
@pytest.mark.toolchain
def test_memory_follows_the_keys(tmp_path):
    script = f"""
import copy, pickle, sys, torch, torch_sparsegrad as tsg
sys.path.append("benchmarks")
from resident import peak_during, resident
kept = []
def use(rows):
    tables = {{name: tsg.nn.HashEmbeddingBag(rows, 4, init_std=0.1, fused=True) for name in "abc"}}
    stack = tsg.nn.EmbeddingStack(tables)
    optimizer = tsg.optim.FTRL(stack.parameters(), warm_start=True)
    stack(torch.arange(9000).view(-1, 3) * 7919).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    tsg.distributed.save({str(tmp_path)!r}, stack, optimizer)
    tsg.distributed.load({str(tmp_path)!r}, stack, optimizer)
    both = stack, optimizer
    kept.append((copy.deepcopy(both), pickle.dumps(both), tsg.nn.compact(stack), stack.double()))
use(10_000)
before = resident()
print(peak_during(lambda: use(2**26)) - before)
"""
    assert int(python("-c", script).stdout) < 150 * 10**6  # the full tables would take 9 GB


@both_modes
def test_a_hash_embedding_trains_as_an_embedding_does(fused):
    options = {"fused": fused, "dtype": torch.float64}
    hashed = HashEmbedding(50, 3, init_std=0, padding_key=-7, **options)
    plain = tsg.nn.Embedding.from_pretrained(torch.zeros(9, 3), False, padding_idx=0, **options)
    for table, key_of in ((hashed, lambda ids: ids * 2**50 - 7), (plain, lambda ids: ids)):
        optimizer = optimizer_for(table.parameters())
        for ids in (T([[[1, 0], [2, 2]]]), T(5), T([8, 1, 0])):
            out = table(key_of(ids))
            assert out.shape == (*ids.shape, 3)
            step(out.mul_(2), optimizer)
    assert_close(hashed.items(), (T([1, 2, 5, 8]) * 2**50 - 7, plain.weight[[1, 2, 5, 8]]))
    bags = [[1, 3], [], [0, 8]]
    keys = ragged([[each * 2**50 - 7 for each in bag] for bag in bags])
    for served in (hashed.eval(), tsg.nn.compact(hashed)):
        assert_close(served(keys).values, plain(ragged(bags)).values)
        exported = torch.export.export(served, (keys.values,)).module()
        assert_close(exported(keys.values), plain(ragged(bags)).values)


def shard_a_hash_embedding(rank, world):
    table, whole = (HashEmbedding(50, 3, init_std=1, seed=4, padding_key=0) for _ in range(2))
    keys = T([[5, 0], [-9, 5 + rank]])
    assert_close(shard(table)(keys), whole(keys))


@needs_torchscript
@pytest.mark.cpu_only
def test_a_hash_embedding_shards_and_scripts():
    on_ranks(2, shard_a_hash_embedding)
    want = (table := HashEmbedding(5, 2, init_std=1))(keys := T([[3], [-4]]))
    assert_close(torch.jit.script(table.eval())(keys), want)
