"""Compares HashEmbeddingBag with a plain table, and with a dict of rows."""

import collections
import copy
import io
import mmap
import pickle
import random
from functools import partial
from pathlib import Path

import pytest
import reference
import safetensors.torch
import torch
from helpers import both_modes, count_calls, flat, needs_torchscript, same_bits, threads
from processes import python
from ranks import on_ranks
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torch_sparsegrad as tsg
from torch_sparsegrad.nn import EmbeddingBag, EmbeddingBagCollection, HashEmbeddingBag

T = torch.tensor
LEAST, MOST = -(2**63), 2**63 - 1


def table_of(max_rows=8, width=2, **options):
    return HashEmbeddingBag(max_rows, width, **{"init_std": 1, "seed": 3, "mode": "sum"} | options)


def keys_of(table):
    return table.items()[0].tolist()


def first_row(key, width=2):
    return table_of(1, width, dtype=torch.float64)(T([[key]]))[0].detach()


class Dictionary:
    """Models a hash table: each key's row, its optimizer state, and when it was last seen."""

    def __init__(self, max_rows, min_count):
        self.max_rows, self.min_count = max_rows, min_count
        self.rows, self.seen, self.counts = {}, {}, collections.Counter()
        self.now = self.refused = 0

    def admit(self, entries):
        self.now += 1
        self.counts.update(key for key in entries if key not in self.rows)
        for key in sorted(set(entries)):
            if key not in self.rows and self.counts[key] >= self.min_count:
                if len(self.rows) == self.max_rows:
                    self.refused += entries.count(key)
                    continue
                self.rows[key] = [
                    first_row(key),
                    *(torch.full((2,), x).double() for x in (0.25, 0)),
                ]
            if key in self.rows:
                self.seen[key] = self.now

    def mean(self, bag):
        zeros = torch.zeros(2).double()
        return sum((self.rows[key][0] for key in bag if key in self.rows), zeros) / max(1, len(bag))

    def step(self, bags, grads):
        for key in self.rows.keys() & {key for bag in bags for key in bag}:
            summed = sum(
                g * bag.count(key) / max(1, len(bag)) for bag, g in zip(bags, grads, strict=True)
            )
            rows = [each[None] for each in (*self.rows[key], summed)]
            self.rows[key] = [each[0] for each in reference.ftrl(*rows, 0.5, l21=0.3)]

    def evict(self, idle_lookups, zero, keep):
        kept = [
            key
            for key in self.rows
            if (idle_lookups is None or self.now - self.seen[key] < idle_lookups)
            and (not zero or self.rows[key][0].any())
        ]
        kept = sorted(kept, key=lambda key: (-self.seen[key], key))[:keep]
        removed = sorted(self.rows.keys() - set(kept))
        self.rows, self.counts = {key: self.rows[key] for key in kept}, collections.Counter()
        return removed


def run_actions(seed, folder, resumes):
    """Runs a seeded sequence of actions on a hash table.

    With `resumes`, the run now and then continues from a copy, which must change no bit of the
    result.
    """
    choose = random.Random(seed)
    options = {"mode": "mean", "min_count": choose.choice([1, 1, 3]), "counter_bytes": 2**16}
    options |= {"padding_key": 5, "fused": choose.random() < 0.5, "dtype": torch.float64}
    options["when_full"] = "skip"

    def start(**changed):
        table = table_of(6, **options | changed)
        settings = {"l21": 0.3, "initial_accumulator_value": 0.25, "warm_start": False}
        return table, tsg.optim.FTRL(table.parameters(), 0.5, **settings)

    def from_checkpoint(pair):
        tsg.distributed.save(folder, *pair)
        (new := start(seed=9))[0](T([[70, 71] * 3]))
        tsg.distributed.load(folder, *new)
        return new

    def from_state_dicts(pair):
        torch.save([each.state_dict() for each in pair], file := io.BytesIO())
        states, new = torch.load(io.BytesIO(file.getvalue())), start(seed=9)
        for i in choose_order:
            new[i].load_state_dict(states[i])
        return new

    ways = [
        from_checkpoint,
        from_state_dicts,
        copy.deepcopy,
        lambda p: pickle.loads(pickle.dumps(p)),
    ]
    (table, optimizer), want = start(), Dictionary(6, options["min_count"])
    for action in choose.choices(["train", "read", "evict", "resume"], [6, 1, 2, 2], k=30):
        pool = [LEAST, MOST, 0, -1, 5, 2**32, 2**62, *range(10, 15)]
        entries = T([choose.choices(pool, k=3) for _ in range(2)])
        bags = [[key for key in bag if key != 5] for bag in entries.tolist()]
        if action == "train":
            want.admit(bags[0] + bags[1])
        if action in ("train", "read"):
            out = table.train(action == "train")(entries)
            assert_close(out, torch.stack(list(map(want.mean, bags))))
        if action == "train":
            out.backward(grads := T([[choose.gauss(0, 2) for _ in "ab"] for _ in bags]).double())
            optimizer.step()
            optimizer.zero_grad()
            want.step(bags, grads)
        elif action == "evict":
            rules = {
                name: choose.choice([None, None, 0, 1, 3]) for name in ("idle_lookups", "keep")
            }
            rules["zero"] = choose.random() < 0.5
            assert table.evict(optimizer, **rules).tolist() == want.evict(**rules)
        elif action == "resume":
            way, choose_order = choose.choice(ways), choose.sample([0, 1], 2)
            table, optimizer = way((table, optimizer)) if resumes else (table, optimizer)
        keys, rows = table.items()
        assert keys.tolist() == sorted(want.rows) and table.num_refused == want.refused
        assert_close(list(rows), [want.rows[key][0] for key in keys.tolist()])
    return list(table.state_dict().values())


@pytest.mark.parametrize("seeds", [25, pytest.param(1000, marks=pytest.mark.slow)])
def test_it_agrees_with_a_dict_and_resumes_with_the_same_bits(seeds, tmp_path):
    for seed in range(seeds):
        assert same_bits(run_actions(seed, tmp_path, True), run_actions(seed, tmp_path, False))


@pytest.fixture(params=["generated", "real"])
def fingerprints(request):
    if request.param == "generated":
        return tsg.features.fingerprint((torch.rand(5000, 10) ** 4 * 3000).long()), torch.rand(
            5000
        ) < 0.3
    if not (path := request.config.getoption("click_log")):
        pytest.skip("needs --click-log")
    import pandas as pd

    log = pd.read_csv(path, sep="\t", header=None, dtype=str).fillna("")
    keys = [tsg.features.fingerprint(f"{i}=" + log[i]) for i in range(1, 40)]
    return torch.stack(keys, 1), T(log[0].astype(int).to_numpy())


@pytest.mark.cpu_only
@pytest.mark.parametrize("rule", ["FTRL", "Adagrad", "RowwiseAdagrad", "SparseAdam", "SGD"])
def test_it_trains_as_a_table_with_an_exact_vocabulary(fingerprints, rule):
    keys, labels = fingerprints
    vocabulary, ids = keys.unique(return_inverse=True)
    plain = EmbeddingBag.from_pretrained(torch.zeros(len(vocabulary), 1), freeze=False, mode="sum")
    hashed = table_of(2**20, 1, init_std=0, fused=True)
    for table, inputs in ((plain, ids), (hashed, keys)):
        optimizer = getattr(tsg.optim, rule)(table.parameters(), 0.01)
        for batch, clicked in zip(inputs.split(256), labels.float().split(256), strict=True):
            (table(batch)[:, 0].sigmoid() - clicked).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    assert plain.weight.any() and same_bits(hashed.items(), [vocabulary, plain.weight])


@pytest.mark.parametrize("mode", ["sum", "mean", "sqrt_n"])
@pytest.mark.parametrize("width", [1, 5, 40])
@both_modes
def test_a_key_without_a_row_is_a_row_of_zeros_with_no_gradient(mode, width, fused):
    rows, offsets = torch.randn(3, width), T([0, 4, 5, 5])
    options = {"freeze": False, "mode": mode, "fused": fused}
    table = HashEmbeddingBag.from_items(T([9, -9, 0]), rows, padding_key=7, **options).eval()
    plain = EmbeddingBag.from_pretrained(torch.cat([rows, rows[:2] * 0]), padding_idx=4, **options)
    results = []
    for each, ids in ((table, T([9, 1, 7, 0, 1, -9, 9])), (plain, T([0, 3, 4, 2, 3, 1, 0]))):
        weights = torch.arange(1.0, 8.0).requires_grad_()
        (out := each(ids, offsets, weights) * each(ids, offsets)).sum().backward()
        results.append((out, weights.grad, each.weight.grad.to_dense()[:3]))
    assert_close(*results)


def test_new_rows_are_normal_and_follow_the_key_alone():
    keys, results = torch.arange(50_000)[:, None] << 47, []
    for count, order in ((1, keys), (5, keys), (2, keys.flip(0))):
        with threads(count):
            (table := table_of(2**16, 4, init_std=0.5))(order.repeat(2, 1))
        results.append([*table.items(), table.state_dict()["keys"]])
    assert same_bits(*results[:2]) and same_bits(results[0][:2], results[2][:2])
    values = results[0][1].flatten().double().sort().values
    spread = torch.special.ndtr(values / 0.5) - torch.linspace(0, 1, len(values))
    assert spread.abs().max() < 0.005 and results[0][1].t().corrcoef().triu(1).abs().max() < 0.02
    assert not torch.equal(table_of(seed=4)(keys[:1]), table_of()(keys[:1]))
    assert table_of(seed=None).seed != table_of(seed=None).seed


@pytest.mark.parametrize("min_count", [3, 300])
def test_a_key_may_come_in_early_but_never_late(min_count):
    keys = torch.arange(2000)[:, None]
    tight, roomy = (table_of(2000, min_count=min_count, counter_bytes=n) for n in (64, 2**20))
    for table in (tight, roomy):
        table(keys.repeat(1, min_count - 1))
    assert roomy.num_keys < 20 < tight.num_keys
    for table in (tight, roomy):
        assert table(keys).all() and table.num_keys == 2000


def test_only_a_training_lookup_admits():
    table, keys = table_of(), T([[1, 2]])
    with torch.no_grad():
        table(keys)
    table.eval()(keys), table.train().requires_grad_(False)(keys)
    assert table.num_keys == 0
    out = checkpoint(lambda: table.requires_grad_()(keys).sin(), use_reentrant=False)
    out.sum().backward()
    assert keys_of(table) == [1, 2] and table.state_dict()["facts"][1] == 1


def test_a_full_table_that_skips_serves_the_smallest():
    table = table_of(2, when_full="skip")
    table(T([[9, 9, 3, -4]])), table(T([[1, 3]]))
    assert keys_of(table) == [-4, 3] and table.num_refused == 3
    with pytest.raises(ValueError, match="when_full is 'drop'"):
        table_of(when_full="drop")


def refuse_keys(rank, world, min_count, in_a_collection):
    """Overfills a hash table. Only rank 0 looks up the key that does not fit."""
    tables = {"other": table_of(), "small": table_of(3, min_count=min_count, counter_bytes=4096)}
    features = {"other": "other", "a": "small", "b": "small"}
    model = tsg.nn.EmbeddingBagCollection(tables, features)
    model = tsg.distributed.shard(model) if world > 1 else model

    def look_up(*keys):
        own = T([keys] * min_count if rank == 0 else [[1] * len(keys)])
        if in_a_collection:
            return model({"other": own, "a": own[:, :-1], "b": own[:, -1:]})
        return tables["small"](own)

    def state():
        with tsg.distributed.local_shards():
            return [each.clone() for each in model.state_dict().values()]

    look_up(1, 2), look_up(2, 2)
    before = state()
    with pytest.raises(RuntimeError, match=r"2 new key.* 1 are free.* evict.* when_full='skip'"):
        look_up(1, 3, 4)
    assert same_bits(before, state())
    look_up(1, 3), look_up(3, 2, 1)
    if min_count > 1:  # a key below min_count needs no row, so a full table accepts it
        tables["small"](T([[10 + rank]]))
    assert tables["small"].eval()(T([[4]])).count_nonzero() == 0
    tables["small"].train().evict(None, keep=2)
    look_up(1, 4)
    assert keys_of(tables["small"]) == [1, 2, 4] and tables["small"].num_refused == 0


@pytest.mark.parametrize("min_count", [1, 2])
@pytest.mark.parametrize("in_a_collection", [False, True])
def test_a_full_table_raises_and_changes_nothing(min_count, in_a_collection):
    refuse_keys(0, 1, min_count, in_a_collection)
    on_ranks(2, refuse_keys, min_count, in_a_collection)


def test_rows_are_handed_out_lowest_first_and_never_move():
    table = table_of()
    for key in (10, 20, 30, 40, 20, 40):
        table(T([[key]]))
    table.evict(None, keep=2), table(T([[7, 6, 5]]))
    state = table.state_dict()
    assert state["keys"].tolist() == [7, 20, 6, 40, 5] and state["rows"].tolist() == [0, 1, 2, 3, 4]


def test_the_clock_does_not_run_out():
    table = table_of()
    table._row_index.set_facts(now=2**31 - 3)
    for key in range(5):
        table(T([[key]]))
    assert table.evict(None, idle_lookups=4).tolist() == [0]


@pytest.mark.parametrize(
    "make",
    [
        partial(torch.optim.Adagrad, initial_accumulator_value=0.3),
        partial(torch.optim.SGD, lr=0.1, momentum=0.5),
        partial(tsg.optim.Adagrad, initial_accumulator_value=0.3),
    ],
)
def test_a_key_that_returns_is_new(make, tmp_path):
    def step(table, optimizer, *keys):
        table(T([keys])).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        return table.items()[1]

    old, new = ((table := table_of(), make(table.parameters())) for _ in range(2))
    step(*old, 8, 9), old[0].evict(old[1], keep=0), tsg.distributed.save(tmp_path, *old)
    want = step(*new, 9)
    assert torch.equal(step(*old, 9), want)
    tsg.distributed.load(tmp_path, *old)
    assert torch.equal(step(*old, 9), want)


@both_modes
def test_eviction_never_sends_a_gradient_to_another_key(fused):
    table = table_of(fused=fused)
    # The second lookup must not invalidate the first one's backward pass.
    first, second = table(T([[1]])), table(T([[2]]))
    first.sum().backward()
    with pytest.raises(RuntimeError, match="has a gradient"):
        table.evict(None, keep=0)
    table.zero_grad(set_to_none=False)
    assert table.evict(None, keep=1).tolist() == [1]
    with pytest.raises(RuntimeError, match="has evicted or loaded keys since this lookup"):
        second.sum().backward()


@pytest.mark.parametrize(
    ("action", "error", "words"),
    [
        (lambda t: t(T([5, 6]), T([0, 3])), ValueError, r"offsets\[1\] = 3"),
        (lambda t: t(T([[5]]), None, torch.ones(2)), ValueError, "weights"),
        (lambda t: t(T([[0.5]])), ValueError, "ids is float32"),
        (
            lambda t: EmbeddingBagCollection({"a": t, "b": EmbeddingBag(2, 2)})(
                dict.fromkeys("ab", T([[5]]))
            ),
            IndexError,
            "5 is outside",
        ),
        (lambda t: t.evict(None, keep=-1), ValueError, "keep is -1"),
        (lambda t: t.evict(None, idle_lookups=1.5), TypeError, "idle_lookups is 1.5"),
        (lambda t: t.evict(3, keep=0), TypeError, "optimizers has 3"),
        (lambda t: table_of(2**31), ValueError, "max_rows is 2147483648"),
        (lambda t: table_of(init_std=-1), ValueError, "init_std is -1"),
        (lambda t: table_of(min_count=0), ValueError, "min_count is 0"),
        (lambda t: table_of(min_count=2, counter_bytes=8), ValueError, "counter_bytes is 8"),
        (lambda t: t.from_items(T([1, 1]), torch.ones(2, 2)), ValueError, "keys has 1 twice"),
        (
            lambda t: t.from_items(T([1]), torch.ones(2, 2)),
            ValueError,
            "keys is torch.int64 of shape",
        ),
        (
            lambda t: t.from_items(T([1, 2]), torch.ones(2, 2), max_rows=1),
            ValueError,
            "need 2 rows",
        ),
        (
            lambda t: t.load_state_dict(
                t.from_items(torch.arange(9), torch.ones(9, 2)).state_dict()
            ),
            RuntimeError,
            "need 9 rows, but max_rows is 8",
        ),
        (lambda t: t.load_state_dict({"weight": torch.ones(8, 2)}, False), RuntimeError, "no use"),
    ],
)
def test_bad_input_changes_nothing(action, error, words):
    (table := table_of())(T([[1, 2]]))
    before = list(copy.deepcopy(table.state_dict()).values())
    with pytest.raises(error, match=words):
        action(table)
    assert same_bits(list(table.state_dict().values()), before)


def in_collection(**options):
    tables = {"user": table_of(mode="mean", **options), "ad": EmbeddingBag(3, 1)}
    return EmbeddingBagCollection(tables, {"a": "user", "b": "user", "c": "ad"})


def inputs(*keys):
    return {"a": T([keys, keys]), "b": T([keys[:1]] * 2), "c": T([[1], [2]])}


@needs_torchscript
@pytest.mark.parametrize("alone", [False, True])
def test_served_forms_only_read(alone, tmp_path):
    model = in_collection(padding_key=LEAST)
    model(inputs(MOST, 1, 2))
    model.tables["user"].weight.data[2] = 0
    example, other = inputs(1, 7), inputs(MOST, 2, LEAST, 99)
    if alone:
        model, example, other = model.tables["user"], example["a"], other["a"]
    tsg.distributed.save(tmp_path, model)
    sizes = torch.utils._pytree.tree_map(lambda _: {1: torch.export.Dim.AUTO}, (example,))
    torch.export.save(
        torch.export.export(model, (example,), dynamic_shapes=sizes), file := io.BytesIO()
    )
    small, on_meta = tsg.nn.compact(model), copy.deepcopy(model).to("meta")
    torch.jit.script(small).save(tmp_path / "small.pt")
    forms = [small, torch.jit.script(model).eval(), torch.jit.load(tmp_path / "small.pt")]
    forms.append(torch.export.load(io.BytesIO(file.getvalue())).module())
    if torch.get_default_device().type == "cpu":
        forms += [tsg.distributed.load_for_serving(tmp_path, on_meta, compact=c) for c in (0, 1)]
    results = [form(other) for form in forms]
    assert_close(results, [model.eval()(other)] * len(forms))
    assert keys_of(small if alone else small.tables["user"]) == [1, MOST]


@both_modes
def test_under_compile_it_admits_outside_the_graph(fused):
    torch.compiler.reset()
    models = in_collection(fused=fused), in_collection(fused=fused)
    models[1].load_state_dict(models[0].state_dict())
    for model, call in zip(
        models, (models[0], torch.compile(models[1], backend="aot_eager")), strict=True
    ):
        optimizer = tsg.optim.SGD(model.parameters(), 0.1)
        for keys in ((1, 2), (2, 3)):
            sum(call(inputs(*keys)).values()).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    assert_close(models[0].state_dict(), models[1].state_dict())
    whole = torch.compile(models[1].eval(), fullgraph=True, backend="aot_eager")
    assert_close(whole(inputs(1, 9)), models[0].eval()(inputs(1, 9)))


def test_other_types_the_meta_device_and_safetensors():
    (table := table_of(min_count=2))(T([[4, 4, 9]]))
    state = safetensors.torch.load(safetensors.torch.save(table.state_dict()))
    state = {name: each.to(table.weight.device) for name, each in state.items()}
    assigned, emptied = (table_of(min_count=2, device="meta") for _ in range(2))
    assigned.load_state_dict(state, assign=True)
    emptied.to_empty(device=table.weight.device).load_state_dict(state)
    for other in (assigned, emptied, copy.deepcopy(table).double().float()):
        assert_close(other(T([[9], [4]])), torch.stack([first_row(9), first_row(4)]).float())
    assert flat(table.bfloat16()(T([[4]]))) == flat(first_row(4).bfloat16())


def replicate(rank, world):
    def model(row, **options):
        table = HashEmbeddingBag.from_items(T([7]), T([[row]]), **options)
        return torch.nn.Sequential(table, torch.nn.Linear(1, 1))

    with pytest.raises(TypeError, match="0 is a hash table that trains"):
        tsg.distributed.data_parallel(model(1.0, freeze=False))
    with pytest.raises(RuntimeError, match="whose items hash to"):
        tsg.distributed.data_parallel(model(1.0 + rank))
    with pytest.raises(TypeError, match="0 is a hash table"):
        torch.nn.parallel.DistributedDataParallel(model(1.0))
    wrapper = tsg.distributed.data_parallel(model(2.0))
    wrapper(T([[7 + rank]])).backward()
    assert wrapper.module[1].weight.grad.item() == 1


def test_only_frozen_and_equal_replicas_are_allowed():
    on_ranks(2, replicate)


@pytest.mark.cpu_only
@pytest.mark.toolchain
def test_memory_follows_the_keys(tmp_path):
    script = f"""
import copy, pathlib, pickle, sys, torch, torch_sparsegrad as tsg
sys.path.append("benchmarks")
from resident import peak_during, resident
folder, kept = pathlib.Path({str(tmp_path)!r}), []
def use(rows):
    table = tsg.nn.HashEmbeddingBag(rows, 4, init_std=0.1, fused=True)
    optimizer = tsg.optim.FTRL(table.parameters(), warm_start=True)
    table(torch.arange(10_000)[:, None] * 7919).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    tsg.distributed.save(folder, table, optimizer)
    tsg.distributed.load(folder, table, optimizer)
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    torch.save((table, optimizer, table.state_dict(), optimizer.state_dict()), folder / "all")
    kept.append((copy.deepcopy((table, optimizer)), tsg.nn.compact(table), table.double()))
use(10_000)
before = resident()
print(peak_during(lambda: use(2**27)) - before, sum(f.stat().st_size for f in folder.rglob("*")))
"""
    memory, files = map(int, python("-c", script).stdout.split())
    assert memory < 100 * 10**6 and files < 5 * 10**6


def test_rounds_of_filling_and_evicting_leave_nothing_behind():
    table = table_of(200, fused=True)
    optimizer, sizes = tsg.optim.SGD(table.parameters()), set()

    def one_round(number):
        table(torch.arange(150)[:, None] + 150 * number).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        table.evict(optimizer, keep=50)

    for number in range(1000):
        calls = count_calls(partial(one_round, number)) if number % 100 == 99 else one_round(number)
        if calls:
            sizes.add((calls, table._row_index.facts().num_slots, table.num_keys))
    assert len(sizes) == 1 and table.num_refused == 0


@pytest.mark.cpu_only
@pytest.mark.toolchain
def test_evicting_takes_no_memory_for_counters_that_no_key_has_reached():
    def resident_bytes():
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE

    (table := table_of(2**26, 1, min_count=2))(T([[7, 7, 8]]))
    before = resident_bytes()
    table.evict(None, zero=True)
    assert resident_bytes() - before < 50e6  # the whole table would take 537 MB
    table(T([[8]]))
    assert keys_of(table) == [7]
