"""Compares EmbeddingStack with the same tables called one by one."""

import copy
import io
import pickle
from functools import partial

import pytest
import safetensors.torch
import torch
from helpers import both_modes, count_calls, flat, needs_torchscript, same_bits, snapshot, threads
from processes import lacking, python
from ranks import on_ranks
from torch.testing import assert_close

import torch_sparsegrad as tsg
from torch_sparsegrad.nn import EmbeddingBag, EmbeddingBagCollection, EmbeddingStack

FEATURES = {"a": "user", "b": "ad", "c": "city", "d": "user", "e": "frozen", "f": "tag.name"}
ROWS = {"user": 11, "ad": 7, "city": 5, "frozen": 6, "tag.name": 9, "unread": 4}
FORMS = ("matrix", "vector", "dict", "ragged", "keyed")
OPTIMIZERS = [
    partial(tsg.optim.FTRL, lr=0.3, l1=0.01, l21=0.01, warm_start=True),
    partial(tsg.optim.Adagrad, lr=0.3, eps=0.1),
    partial(tsg.optim.RowwiseAdagrad, lr=0.3, eps=0.1),
    partial(tsg.optim.SparseAdam, lr=0.3, eps=0.1),
    partial(tsg.optim.SGD, lr=0.3),
]


def mixed_tables(seed=0, **kind):
    torch.manual_seed(seed)
    options = {
        "user": {"embedding_dim": 4, "mode": "sum"},
        "ad": {"embedding_dim": 3, "mode": "mean", "padding_idx": 0},
        "city": {"embedding_dim": 4, "mode": "sqrt_n", "padding_idx": 2},
        "frozen": {"embedding_dim": 4},
        "tag.name": {"embedding_dim": 4, "mode": "mean"},
        "unread": {"embedding_dim": 2},
    }
    tables = {name: EmbeddingBag(ROWS[name], **own, **kind) for name, own in options.items()}
    tables["frozen"].requires_grad_(False)
    return tables


def mixed(kind=EmbeddingStack, **options):
    return kind(mixed_tables(**options), FEATURES)


def small(**kind):
    return EmbeddingStack({"a": EmbeddingBag(3, 2, **kind), "b": EmbeddingBag(5, 2, **kind)})


def keyed(*args, **kwargs):
    try:
        from torchrec import KeyedJaggedTensor
    except ImportError:
        lacking("torchrec", "the tests of KeyedJaggedTensor")
    return KeyedJaggedTensor(*args, **kwargs)


class Batch:
    def __init__(self, form, weighted=False, size=6):
        self.form = form
        lengths = torch.randint(*((1, 2) if form == "matrix" else (0, 4)), (len(FEATURES), size))
        self.lengths = dict(zip(FEATURES, lengths, strict=True))
        self.ids = {
            f: torch.randint(ROWS[FEATURES[f]], (n.sum(),)) for f, n in self.lengths.items()
        }
        self.offsets = {f: n.cumsum(0) - n for f, n in self.lengths.items()}
        self.weights = {f: (torch.rand(len(i)) + 0.5).requires_grad_() for f, i in self.ids.items()}
        if not weighted:
            self.weights = {}
        elif form in ("dict", "ragged"):
            del self.weights["b"]

    def one_by_one(self, collection):
        return torch.cat(list(collection(self.ids, self.offsets, self.weights).values()), 1)

    def arguments(self):
        ids, weights = self.ids, self.weights
        if self.form == "dict":
            return dict(reversed(ids.items())), self.offsets, weights
        if self.form == "ragged":
            ragged = tsg.RaggedTensor.from_row_lengths
            return {f: ragged(ids[f], n) for f, n in self.lengths.items()}, None, weights
        if self.form == "keyed":
            order, spare = "fdbace", torch.full_like(self.lengths["a"], 2)
            values = torch.cat([torch.full((int(spare.sum()),), -5), *map(ids.get, order)])
            gains = weights and torch.cat([torch.ones(spare.sum()), *map(weights.get, order)])
            lengths = torch.cat([spare, *map(self.lengths.get, order)]).int()
            return (keyed(["spare", *order], values, gains if weights else None, lengths),)
        join = partial(torch.stack, dim=1) if self.form == "matrix" else torch.cat
        offsets = torch.cat([torch.tensor([0]), *self.lengths.values()]).cumsum(0)
        gains = join(list(weights.values())) if weights else None
        return join(list(ids.values())), None if self.form == "matrix" else offsets, gains


def assert_same_tables(first, second):
    assert_close(first.state_dict(), second.state_dict())


def train_both(call, stack, collection, batches, make=OPTIMIZERS[2], between=lambda model: None):
    optimizers = [make(model.parameters()) for model in (stack, collection)]
    for batch in batches:
        outputs = call(*batch.arguments()), batch.one_by_one(collection)
        assert_close(*outputs)
        target, of_weights = torch.randn_like(outputs[0]), []
        for model, out, optimizer in zip((stack, collection), outputs, optimizers, strict=True):
            (out * target).sum().backward()
            between(model)
            optimizer.step()
            optimizer.zero_grad()
            of_weights.append([each.grad for each in batch.weights.values()])
            for each in batch.weights.values():
                each.grad = None
        assert_close(*of_weights)
    assert_same_tables(stack, collection)


@pytest.mark.parametrize("kind", [{"fused": True}, {}, {"sparse": False}], ids=str)
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_it_trains_as_its_tables_do(form, weighted, kind):
    stack, before = mixed(**kind), mixed(**kind).state_dict()
    batches = [Batch(form, weighted, size) for size in (6, 1, 0, 40)]
    train_both(stack, stack, mixed(EmbeddingBagCollection, **kind), batches)
    same = [key for key, rows in stack.state_dict().items() if torch.equal(rows, before[key])]
    assert same == ["tables.frozen.weight", "tables.unread.weight"]
    assert stack.parameter_of("unread").grad is None


@both_modes
@pytest.mark.parametrize("make", OPTIMIZERS, ids=lambda make: make.func.__name__)
@pytest.mark.parametrize("clip", [None, tsg.optim.clip_grad_norm_, tsg.optim.clip_grad_value_])
def test_with_each_optimizer_and_clipping(make, clip, fused):
    stack, collection = mixed(fused=fused), mixed(EmbeddingBagCollection, fused=fused)
    batches = [Batch("vector") for _ in range(3)]
    train_both(
        stack, stack, collection, batches, make, lambda m: clip and clip(m.parameters(), 0.5)
    )


@both_modes
def test_two_lookups_accumulation_and_loss_scaling(fused):
    models = mixed(fused=fused), mixed(EmbeddingBagCollection, fused=fused)
    calls = lambda b: models[0](*b.arguments()), lambda b: b.one_by_one(models[1])
    batches, ids = [Batch(form) for form in FORMS[:3]], torch.tensor([[1, 4], [2, 2]])
    for model, call in zip(models, calls, strict=True):
        optimizer = tsg.optim.Adagrad(model.parameters(), 0.1, eps=0.1)
        scaler = torch.amp.GradScaler(ids.device.type, init_scale=1024)
        twice = call(batches[0]) * call(batches[1])
        (twice.sum() + model.tables["city"](ids).square().sum()).backward()
        optimizer.step()
        optimizer.zero_grad()
        for batch in batches:
            scaler.scale(call(batch).square().sum()).backward()
        scaler.step(optimizer)
    assert_same_tables(*models)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16])
def test_other_types(dtype):
    stack, batch = mixed(fused=True).to(dtype), Batch("vector")
    out = stack(*batch.arguments())
    assert torch.equal(out, batch.one_by_one(mixed(EmbeddingBagCollection).to(dtype)))
    out.sum().backward()
    assert stack.parameter_of("ad").grad.to_dense().dtype == dtype


def test_the_bits_do_not_depend_on_the_threads():
    results, arguments = [], Batch("vector", True, 30_000).arguments()
    for count in (1, 2, 5):
        stack = mixed(fused=True)
        optimizer = OPTIMIZERS[2](stack.parameters())
        with threads(count):
            (out := stack(*arguments)).square().sum().backward()
            optimizer.step()
        results.append([out, *snapshot(optimizer)])
    assert same_bits(*results[:2]) and same_bits(*results[1:])


def test_parameters_columns_and_views():
    tables = mixed_tables()
    rows = tables["city"].weight.detach().clone()
    stack = EmbeddingStack(tables, FEATURES, groups={"tag.name": "slow"})
    shapes = {name: tuple(each.shape) for name, each in stack.named_parameters()}
    assert shapes == {
        f"weights.{i}": shape for i, shape in enumerate([(16, 4), (7, 3), (6, 4), (9, 4), (4, 2)])
    }
    assert stack.parameter_of("city") is stack.parameter_of("user") is stack.weights[0]
    assert [stack.columns[f] for f in "abf"] == [slice(0, 4), slice(4, 7), slice(19, 23)]
    assert all(table.weight.is_meta for table in tables.values())
    assert torch.equal(stack.tables["city"].weight, rows)
    torch.nn.init.ones_(stack.tables["city"].weight)
    assert stack.weights[0][11:].eq(1).all() and not stack.weights[0][:11].eq(1).any()


def test_tables_with_one_weight_share_their_rows():
    first, second = EmbeddingBag(3, 1, mode="sum"), EmbeddingBag(3, 1)
    second.weight, rows = first.weight, flat(first.weight)
    stack = EmbeddingStack({"a": first, "b": second, "c": first})
    out = stack({name: torch.tensor([[1, 1]]) for name in "abc"})
    assert flat(out) == [2 * rows[1], rows[1], 2 * rows[1]]
    out.sum().backward()
    assert flat(stack.weights[0].grad) == [0, 5, 0]
    assert torch.equal(tsg.nn.compact(stack)(torch.tensor([[0, 1, 2]])), torch.tensor([rows]))


@pytest.mark.parametrize(
    "make", [partial(EmbeddingBag, 4, 2), partial(tsg.nn.HashEmbeddingBag, 40, 2, init_std=1)]
)
def test_nothing_is_done_for_each_table(make):
    def calls(count):
        """Counts the function calls in the second step, because the first also builds the plan.

        The steps use different ids, so a hash table gets new keys in both.
        """
        stack = EmbeddingStack({f"t{i}": make(fused=True) for i in range(count)})
        optimizer, ids = OPTIMIZERS[2](stack.parameters()), torch.zeros(3, count, dtype=torch.int64)

        def step(ids):
            stack(ids).sum().backward()
            optimizer.step()
            optimizer.zero_grad()

        step(ids)
        return count_calls(partial(step, ids + 1))

    assert calls(300) == calls(26) == calls(2)


def test_refilled_input_does_not_change_the_gradient():
    stack, ids, weights = small(mode="sum", fused=True), torch.tensor([[1, 2]]), torch.ones(1, 2)
    out = stack(ids, None, weights)
    ids.data.zero_(), weights.data.zero_()
    out.sum().backward()
    assert flat(stack.weights[0].grad.to_dense()[:, 0]) == [0, 1, 0, 0, 0, 1, 0, 0]


T = torch.tensor


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        (
            lambda: [T([[0, 0], [3, 0]])],
            IndexError,
            r"\[2\] = 3 is outside \[0, 3\).*'a', at position 1",
        ),
        (lambda: [T([0, 4, -1]), T([0, 1, 3])], IndexError, r"\[2\] = -1 .*'b', at position 1"),
        (
            lambda: [{"a": T([[0]]), "b": T([[2**32]])}],
            IndexError,
            "4294967296 .*'b', at position 0",
        ),
        (
            lambda: [keyed(["b", "a"], T([4, 4]), lengths=T([1, 1]))],
            IndexError,
            "4 is outside.*'a'",
        ),
        (
            lambda: [T([[0, 0, 0]])],
            ValueError,
            r"\[1, 3\], but must have a column for each of the 2",
        ),
        (lambda: [T([0, 1])], ValueError, "2 dimensions when offsets is None"),
        (lambda: [T([0, 1]), T([0, 2])], ValueError, r"2 entries.* features \* batch \+ 1"),
        (lambda: [T([0, 1]), T([0, 1, 1])], ValueError, r"offsets\[2\] = 1 ends short"),
        (lambda: [T([0, 1]), T([0, 3, 2])], ValueError, r"offsets\[1\] = 3 is past"),
        (lambda: [T([0, 1]), {"a": T([0])}], TypeError, "offsets is not a Tensor"),
        (lambda: [{"a": T([[0]])}], ValueError, "lacks the feature 'b'"),
        (lambda: [dict.fromkeys("abc", T([[0]]))], ValueError, "input has 'c'"),
        (
            lambda: [{"a": T([[0]]), "b": T([[0], [1]])}],
            ValueError,
            "'b' has 2 bags, but 'a' has 1",
        ),
        (
            lambda: [dict.fromkeys("ab", T([0])), {"a": T([0]), "b": T([1])}],
            ValueError,
            r"offsets\['b'\]\[0\] = 1",
        ),
        (
            lambda: [dict.fromkeys("ab", T([[0]])), None, {"a": T([1.0, 1.0])}],
            ValueError,
            r"per_sample_weights\['a'\]",
        ),
        (
            lambda: [keyed(["a", "c"], T([0, 0]), lengths=T([1, 1]))],
            ValueError,
            "lacks the feature 'b'",
        ),
        (lambda: [keyed(["a", "b", "a"], T([0]), lengths=T([1, 0, 0]))], ValueError, "'a' twice"),
        (
            lambda: [keyed(["a", "b"], T([0, 0]), lengths=T([1, 1])), T([0])],
            ValueError,
            "has its own",
        ),
        (
            lambda: [
                keyed(
                    ["a", "b"], T([0] * 4), lengths=T([1] * 4), stride_per_key_per_rank=[[1], [3]]
                )
            ],
            ValueError,
            r"batch sizes \[1, 3\]",
        ),
        (lambda: [[[0, 0]]], TypeError, "input is a list"),
    ],
)
def test_bad_input(arguments, error, words):
    stack = small(fused=True)
    for model in (stack, tsg.nn.compact(stack)):
        with pytest.raises(error, match=words):
            model(*arguments())


class Doubling(EmbeddingBag):
    def forward(self, ids):
        return 2 * super().forward(ids)


def hooked():
    table = EmbeddingBag(2, 2)
    table.register_forward_hook(lambda *args: None)
    return table


@pytest.mark.parametrize(
    ("second", "options", "error", "words"),
    [
        (lambda: EmbeddingBag(2, 2, dtype=torch.float64), {}, ValueError, "'b'.* is torch.float64"),
        (lambda: EmbeddingBag(2, 2, device="meta"), {}, ValueError, "'b'.* on meta"),
        (lambda: torch.nn.EmbeddingBag(2, 2), {}, TypeError, "must be torch_sparsegrad's"),
        (lambda: Doubling(2, 2), {}, TypeError, "a forward of its own"),
        (hooked, {}, TypeError, "has hooks"),
        (lambda: small().tables["a"], {}, TypeError, "computed or stacked"),
        (lambda: EmbeddingBag(2, 2), {"groups": {"c": 1}}, ValueError, "groups has 'c'"),
        (
            lambda: EmbeddingBag(2, 2),
            {"features": {"x": "c"}},
            ValueError,
            r"features\['x'\] is 'c'",
        ),
        (lambda: EmbeddingBag(2, 2), {"features": {}}, ValueError, "features is empty"),
    ],
)
def test_bad_tables_are_refused_before_any_is_taken(second, options, error, words):
    first = EmbeddingBag(2, 2)
    with pytest.raises(error, match=words):
        EmbeddingStack({"a": first, "b": second()}, **options)
    assert not first.weight.is_meta


def test_changes_that_would_not_reach_the_stack_are_refused():
    stack = small()
    table = stack.tables["a"]
    for name, value in {"weight": torch.nn.Parameter(torch.ones(3, 2)), "mode": "sum"}.items():
        with pytest.raises(AttributeError, match=f"the {name} of a stacked table"):
            setattr(table, name, value)
    with pytest.raises(AttributeError, match=r"weight.data.copy_"):
        table.weight.data = torch.ones(3, 2)
    for target in (table, table.weight):
        with pytest.raises(RuntimeError, match="Freeze it before you stack it"):
            target.requires_grad_(False)
    with pytest.raises(TypeError, match="does not support item assignment"):
        stack.features["a"] = "b"
    for change in (lambda: stack.tables.update({"a": table}), lambda: stack.tables.pop("a")):
        with pytest.raises(TypeError, match="a stack's tables are fixed"):
            change()


def test_a_stack_and_a_collection_load_each_others_state(tmp_path):
    for kinds in (
        (EmbeddingStack, EmbeddingBagCollection),
        (EmbeddingBagCollection, EmbeddingStack),
    ):
        source, direct, by_file = mixed(kinds[0]), mixed(kinds[1], seed=1), mixed(kinds[1], seed=2)
        direct.load_state_dict(source.state_dict())
        safetensors.torch.save_model(source, tmp_path / "model")
        safetensors.torch.load_model(by_file, tmp_path / "model")
        assert_same_tables(source, direct)
        assert_same_tables(source, by_file)
        assert_close(
            safetensors.torch.load(safetensors.torch.save(source.state_dict())),
            source.state_dict(),
            check_device=False,
        )


def test_state_dict_entries_share_the_memory_and_outlive_it():
    stack = small()
    state, again = stack.state_dict(), stack.state_dict()
    assert state["tables.b.weight"].untyped_storage().nbytes() == 5 * 2 * 4
    state["tables.b.weight"].fill_(7)
    assert stack.weights[0][3:].eq(7).all() and again["tables.b.weight"].eq(7).all()
    stack.share_memory()
    assert stack.weights[0].is_shared() and stack.state_dict()["tables.b.weight"].eq(7).all()
    del stack
    garbage = [torch.zeros(8, 2) for _ in range(100)]
    assert garbage and state["tables.b.weight"].eq(7).all()


def test_a_state_dict_that_does_not_fit():
    state = {"tables.a.weight": torch.ones(4, 2), "weights.0": torch.ones(8, 2)}
    words = r"(?s)Missing.*tables.b.weight.*Unexpected.*weights.0.*size mismatch for tables.a"
    with pytest.raises(RuntimeError, match=words):
        small().load_state_dict(state)


def test_tables_on_the_meta_device():
    stack, batch = mixed(device="meta"), Batch("vector")
    assert stack(*(each.to("meta") for each in batch.arguments()[:2])).shape == (6, 23)
    stack.to_empty(device=torch.get_default_device()).reset_parameters()
    assert not stack.tables["city"].weight[2].any() and stack.tables["city"].weight[3].all()
    stack, source = mixed(device="meta"), mixed(EmbeddingBagCollection)
    with pytest.raises(ValueError, match="assign=True needs all of them"):
        stack.load_state_dict({"tables.city.weight": torch.ones(5, 4)}, strict=False, assign=True)
    stack.load_state_dict(source.state_dict(), assign=True)
    train_both(stack, stack, source, [batch])


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copies_are_apart(clone):
    original = mixed(fused=True)
    original.state_dict()
    twin = clone(original)
    train_both(twin, twin, mixed(EmbeddingBagCollection), [Batch("dict")])
    assert_same_tables(original, mixed())


def sparse_stack():
    stack = mixed()
    for matrix in stack.weights:
        matrix.data[::2] = 0
    return stack


@pytest.mark.parametrize("form", FORMS)
def test_compact(form):
    stack, arguments = sparse_stack(), Batch(form, weighted=True).arguments()
    served = tsg.nn.compact(torch.nn.ModuleDict({"stack": stack}))["stack"]
    assert torch.equal(served(*arguments), stack(*arguments)) and served.columns == stack.columns
    assert not list(served.parameters()) and len(served.matrices[0].rows) < 15


def reloaded(scripted):
    file = io.BytesIO()
    torch.jit.save(scripted, file)
    return torch.jit.load(io.BytesIO(file.getvalue()))


@needs_torchscript
@pytest.mark.parametrize("form", FORMS[:3])
@pytest.mark.parametrize("convert", [lambda stack: stack, tsg.nn.compact], ids=["whole", "compact"])
def test_script_trace_and_export(convert, form):
    stack = convert(sparse_stack())
    example, other = (Batch(form, True, size).arguments() for size in (6, 9))
    want = stack(*other)
    assert torch.equal(reloaded(torch.jit.script(stack))(*other), want)
    if form != "matrix":
        assert torch.equal(reloaded(torch.jit.trace(stack, example))(*other), want)
    shapes = torch.utils._pytree.tree_map(
        lambda each: each if each is None else {0: torch.export.Dim.DYNAMIC}, example
    )
    file = io.BytesIO()
    torch.export.save(torch.export.export(stack, example, dynamic_shapes=shapes), file)
    assert torch.equal(torch.export.load(io.BytesIO(file.getvalue())).module()(*other), want)


@needs_torchscript
def test_a_scripted_stack_trains():
    stack, batches = mixed(), [Batch("dict", True), Batch("vector")]
    train_both(torch.jit.script(stack), stack, mixed(EmbeddingBagCollection), batches)


@pytest.mark.parametrize("kind", [{"fused": True}, {}, {"sparse": False}], ids=str)
@pytest.mark.parametrize("form", ["matrix", "vector", "dict", "keyed"])
def test_compile(form, kind):
    torch.compiler.reset()
    stack, batches = mixed(**kind), [Batch(form, form != "keyed", size) for size in (6, 7, 8)]
    backend = "inductor" if form == "vector" and "fused" in kind else "aot_eager"
    compiled = torch.compile(stack, fullgraph=True, backend=backend)
    train_both(compiled, stack, mixed(EmbeddingBagCollection, **kind), batches)


@pytest.mark.parametrize("make", [*OPTIMIZERS[::2], partial(torch.optim.Adagrad, lr=0.1)])
def test_save_and_load(make, tmp_path):
    def step(model, optimizer, batch):
        model(*batch.arguments()).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    first, second = ((m := mixed(seed=seed), make(m.parameters())) for seed in (0, 1))
    step(*first, batch := Batch("vector"))
    tsg.distributed.save(tmp_path, *first)
    tsg.distributed.load(tmp_path, *second)
    tsg.distributed.load(tmp_path, collection := mixed(EmbeddingBagCollection, seed=2))
    assert_same_tables(first[0], collection)
    for compact in (False, True):
        served = tsg.distributed.load_for_serving(tmp_path, mixed(device="meta"), compact=compact)
        on_cpu = [each.cpu() for each in batch.arguments()[:2]]
        assert_close(served(*on_cpu), first[0](*batch.arguments()).cpu())
    step(*first, batch), step(*second, batch)
    assert same_bits(snapshot(first[1]), snapshot(second[1]))


def train_replicas(rank, world):
    stack = mixed(seed=rank, fused=True)
    wrapper = tsg.distributed.data_parallel(stack)
    collection = mixed(EmbeddingBagCollection)
    batches = [Batch("vector") for _ in range(world)]
    wrapper(*batches[rank].arguments()).square().sum().backward()
    (sum(batch.one_by_one(collection).square().sum() for batch in batches) / world).backward()
    for model in (stack, collection):
        OPTIMIZERS[2](model.parameters()).step()
    assert_same_tables(stack, collection)


def test_data_parallel():
    on_ranks(2, train_replicas)


@needs_torchscript
@pytest.mark.toolchain
def test_scripting_a_stack_prints_nothing():
    """This needs a new process, because TorchScript compiles each function only once."""
    stack = "tsg.nn.EmbeddingStack({'a': tsg.nn.EmbeddingBag(2, 1)})"
    program = f"import torch, torch_sparsegrad as tsg; torch.jit.script({stack})"
    assert python("-W", "ignore", "-c", program).stderr == ""
