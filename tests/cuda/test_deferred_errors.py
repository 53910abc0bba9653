"""tsg.deferred_errors. On a CPU it changes nothing, so test_cuda_on_host.py runs these again."""

import copy
import threading

import pytest
import torch
from torch._inductor import utils as inductor
from torch.utils._pytree import tree_leaves

import torch_sparsegrad as tsg
from torch_sparsegrad._base import deferral

OPTIMIZERS = {
    "ftrl": lambda p: tsg.optim.FTRL(p, lr=0.1, warm_start=True),
    "rowwise": lambda p: tsg.optim.RowwiseAdagrad(p, lr=0.1),
    "adam": lambda p: tsg.optim.SparseAdam(p, lr=0.1),
}


def defers():
    with tsg.deferred_errors():
        tsg.nn.EmbeddingBag(1, 1)(torch.tensor([[0]]))
        return deferral.is_deferring(torch.empty(0).device)


@pytest.fixture
def deferring():
    if not defers():
        pytest.skip("this device raises its errors at once")


class Model(torch.nn.Module):
    """Features "a" and "b", through one kind of module, and then a dense layer."""

    def __init__(self, kind):
        super().__init__()
        a = tsg.nn.EmbeddingBag(10, 4, mode="mean", padding_idx=3, fused=True)
        b = tsg.nn.EmbeddingBag(20, 2, mode="sum", fused=True)
        make = {
            "tables": torch.nn.ModuleDict,
            "collection": tsg.nn.EmbeddingBagCollection,
            "stack": tsg.nn.EmbeddingStack,
            "stack of a dict": tsg.nn.EmbeddingStack,
        }
        self.kind, self.sparse = kind, make[kind]({"a": a, "b": b})
        self.dense = torch.nn.Linear(6, 1)

    def forward(self, ids, offsets, weights):
        if self.kind == "tables":
            pooled = torch.cat([self.sparse[k](ids[k], offsets[k], weights[k]) for k in "ab"], 1)
        elif self.kind == "collection":
            pooled = torch.cat(list(self.sparse(ids, offsets, weights).values()), 1)
        elif self.kind == "stack":
            ends = torch.full([1], len(ids["a"]) + len(ids["b"]))
            joined = torch.cat([offsets["a"], offsets["b"] + len(ids["a"]), ends])
            pooled = self.sparse(torch.cat([*ids.values()]), joined, torch.cat([*weights.values()]))
        else:
            pooled = self.sparse(ids, offsets, weights)
        return self.dense(pooled).square().sum()


KINDS = ["tables", "collection", "stack", "stack of a dict"]


def batch(bad_id=None, bad_offset=None):
    ids = {"a": torch.tensor([1, 3, 1, 9]), "b": torch.tensor([0, 19, 7, 7, 2])}
    offsets = {"a": torch.tensor([0, 2, 2]), "b": torch.tensor([0, 1, 4])}
    weights = {k: torch.linspace(1, 2, len(v)).requires_grad_() for k, v in ids.items()}
    if bad_id is not None:
        ids["b"][3] = bad_id
    if bad_offset is not None:
        offsets["b"][1] = bad_offset
    return ids, offsets, weights


def train(model, optimizer, *batches):
    optimizer.zero_grad()
    for inputs in batches:
        model(*inputs).backward()
    optimizer.step()


def values(model, optimizer):
    leaves = tree_leaves([model.state_dict(), optimizer.state_dict()["state"]])
    return [leaf.clone() for leaf in leaves if isinstance(leaf, torch.Tensor)]


@pytest.mark.parametrize("rule", OPTIMIZERS)
@pytest.mark.parametrize("kind", KINDS)
def test_training_inside_ends_where_training_outside_does(kind, rule):
    outside = Model(kind)
    inside = copy.deepcopy(outside)
    first, second = (OPTIMIZERS[rule](model.parameters()) for model in (outside, inside))
    for batches in (1, 2):
        train(outside, first, *[batch()] * batches)
        with tsg.deferred_errors():
            train(inside, second, *[batch()] * batches)
    torch.testing.assert_close(values(inside, second), values(outside, first))


@pytest.mark.parametrize("bad_id", [20, -1, -2, 2**32 + 1, -(2**63)])
@pytest.mark.parametrize("kind", KINDS)
def test_a_bad_id_changes_nothing_and_training_goes_on(deferring, kind, bad_id):
    model = Model(kind)
    twin = copy.deepcopy(model)
    optimizer, twins = (OPTIMIZERS["ftrl"](each.parameters()) for each in (model, twin))
    before = values(model, optimizer)
    table = {"tables": r"'sparse\.b\.weight'", "collection": r"'sparse\.tables\.b\.weight'"}
    place = rf"{table[kind]}.*\[3\]" if kind in table else r"ids\[7\]"
    feature = "" if kind in table else ".*feature 'b', at position 3"
    with tsg.deferred_errors():
        train(model, optimizer, batch(bad_id))
        train(model, optimizer, batch())
        train(model, optimizer, batch(bad_id=77))
        with pytest.raises(IndexError, match=rf"{place} = {bad_id} is outside \[0, 20\){feature}"):
            tsg.check_errors()
        torch.testing.assert_close(values(model, optimizer), before, rtol=0, atol=0)
        train(model, optimizer, batch())
    train(twin, twins, batch())
    torch.testing.assert_close(values(model, optimizer), values(twin, twins))


@pytest.mark.parametrize("bad_offset", [-5, 2**40])
@pytest.mark.parametrize("kind", KINDS)
def test_bad_offsets_are_raised_on_leaving(deferring, kind, bad_offset):
    model = Model(kind)
    optimizer = OPTIMIZERS["rowwise"](model.parameters())
    before, finished = values(model, optimizer), False
    with pytest.raises(ValueError, match=r"offsets.* is (below|past)"), tsg.deferred_errors():
        train(model, optimizer, batch(bad_offset=bad_offset))
        finished = True
    assert finished
    torch.testing.assert_close(values(model, optimizer), before, rtol=0, atol=0)


@pytest.mark.parametrize("options", [{"fused": True}, {}, {"sparse": False}])
def test_a_bad_id_reads_zeros_and_halts_every_optimizer_of_ours(deferring, options):
    table, other = tsg.nn.Embedding(5, 3, **options), torch.nn.Parameter(torch.ones(2))
    optimizers = tsg.optim.SGD(table.parameters(), lr=1), tsg.optim.SGD([other], lr=1)
    before = table.weight.detach().clone()
    with pytest.raises(IndexError, match=r"ids\[1\] = 5"), tsg.deferred_errors():
        rows = table(torch.tensor([2, 5]))
        (rows.sum() + other.sum()).backward()
        for optimizer in optimizers:
            optimizer.step()
    assert torch.equal(rows, torch.stack([before[2], torch.zeros(3)]))
    assert torch.equal(table.weight, before) and other.tolist() == [1, 1]


def test_a_step_still_checks_rows_that_no_lookup_has(deferring):
    table = tsg.nn.EmbeddingBag(5, 1, fused=True)
    optimizer = tsg.optim.SGD(table.parameters(), lr=1)
    table(torch.tensor([[4]])).sum().backward()
    bad = torch.sparse_coo_tensor([[9]], [[1.0]], (5, 1), check_invariants=False)
    before = table.weight.detach().clone()
    with pytest.raises(IndexError, match="= 9 is outside"), tsg.deferred_errors():
        table.weight.grad += bad
        optimizer.step()
    assert torch.equal(table.weight, before)


def test_only_the_outermost_block_raises_and_it_covers_other_threads(deferring):
    table, reached = tsg.nn.EmbeddingBag(5, 1), []

    def look_up(ids=torch.tensor([[6]])):  # noqa: B008
        reached.append(table(ids).item())

    with pytest.raises(IndexError, match="= 6"), tsg.deferred_errors():
        with tsg.deferred_errors():
            (thread := threading.Thread(target=look_up)).start()
            thread.join()
        look_up(torch.tensor([[7]]))
    assert reached == [0, 0]
    with pytest.raises(IndexError, match="= 6"):
        look_up()
    tsg.check_errors()


def hash_stack(**options):
    tables = {
        name: tsg.nn.HashEmbeddingBag(6, 2, init_std=1, fused=True, **options) for name in "ab"
    }
    return tsg.nn.EmbeddingStack(tables)


def keys_in_bags(first, second):
    ends = [0, 1, len(first), len(first) + 1, len(first) + len(second)]
    return torch.tensor(first + second), torch.tensor(ends)


def held_by(model):
    own = [
        (*table._row_index.entries(), table._row_index.counters) for table in model.tables.values()
    ]
    facts = [table._row_index.facts()[1:] for table in model.tables.values()]
    return copy.deepcopy([own, facts, model.weights[0].detach()])


@pytest.mark.parametrize("min_count", [1, 2])
def test_a_full_hash_table_is_held_back_and_no_table_changes(deferring, min_count):
    model, went_on = hash_stack(min_count=min_count), False
    with tsg.deferred_errors():  # more entries than rows, but few distinct keys
        model(*keys_in_bags([1, 2] * 5, [7, 8, 9] * 3))
    assert [table.num_keys for table in model.tables.values()] == [2, 3]
    before = held_by(model)
    message = r"full: 4 new key.* of which 3 are free.*held this back"
    with pytest.raises(RuntimeError, match=message), tsg.deferred_errors():
        pooled = model(*keys_in_bags([1, 3, 3], [7, *[10, 11, 12, 13] * 2]))
        went_on = True
    assert went_on and pooled[1].tolist() == [0, 0, 0, 0]
    torch.testing.assert_close(held_by(model), before, rtol=0, atol=0)


def test_the_smallest_keys_fill_a_hash_table_that_skips():
    model, extremes = hash_stack(when_full="skip"), [2**63 - 1, -(2**63)]
    with tsg.deferred_errors():
        model(*keys_in_bags([5, 9, 9, -4, *extremes, 3, 8, 0, 8], [4] * 9))
        model(*keys_in_bags([5, 1, 1], [4, 2]))
    first, second = model.tables.values()
    assert sorted(first.items()[0].tolist()) == [-(2**63), -4, 0, 3, 5, 8]
    assert (first.num_refused, second.num_keys, second.num_refused) == (5, 2, 0)


def test_bad_offsets_are_held_back_when_hash_tables_read_and_raised_when_they_train(deferring):
    model, (keys, offsets) = hash_stack(), keys_in_bags([1, 2, 3], [7, 8])
    expected, bad, went_on = model(keys, offsets), offsets.flip(0), False
    before = held_by(model)
    with tsg.deferred_errors(), pytest.raises(ValueError, match=r"offsets\[0\] = 5"):
        model(keys + 1, bad)
    with pytest.raises(ValueError, match=r"offsets.*held this back"), tsg.deferred_errors():
        model.eval()(keys, bad)
        went_on = torch.equal(model(keys, offsets), expected)
    assert went_on
    torch.testing.assert_close(held_by(model), before, rtol=0, atol=0)


def test_an_averaged_index_is_held_back_when_it_is_read(deferring):
    model, inputs = hash_stack(), keys_in_bags([1, 2, 3], [7, 8])
    model(*inputs)
    words = model.tables["b"]._row_index.words
    words.copy_(words.float())
    with pytest.raises(ValueError, match=r"averaged.*held this back"), tsg.deferred_errors():
        pooled = model.eval()(*inputs)
    assert pooled[:, :2].all() and not pooled[:, 2:].any()


def test_ids_in_no_bags_are_refused_at_once():
    table = tsg.nn.EmbeddingBag(5, 1, include_last_offset=True)
    with tsg.deferred_errors(), pytest.raises(ValueError, match="ends short"):
        table(torch.tensor([1]), torch.tensor([0]))


def test_a_cpu_raises_at_once():
    table = tsg.nn.EmbeddingBag(5, 1, device="cpu")
    with tsg.deferred_errors():
        if not deferral.is_deferring(table.weight.device):
            with pytest.raises(IndexError, match="= 5"):
                table(torch.tensor([[5]], device="cpu"))


def parameters_with_gradients():
    parameters = [torch.nn.Parameter(torch.zeros(2000, 1)) for _ in range(3)]
    parameters[-1].data[-1] = 1
    for parameter in parameters:
        parameter.grad = torch.ones_like(parameter)
    return parameters


def test_ftrls_refusal_is_held_back_and_stops_the_step(deferring):
    optimizer, went_on = tsg.optim.FTRL(parameters := parameters_with_gradients()), False
    with pytest.raises(ValueError, match=r"row 1999.*held this back"), tsg.deferred_errors():
        optimizer.step()
        went_on = True
    assert went_on and [p.sum().item() for p in parameters] == [0, 0, 1]


@pytest.mark.parametrize(
    ("make", "dtype", "reason"),
    [
        (tsg.optim.SparseAdam, torch.float32, "Adam corrects"),
        (lambda p: tsg.optim.Adagrad(p, lr_decay=0.5), torch.float32, "lr_decay is 0.5"),
        (lambda p: tsg.optim.SGD(p, lr=1), torch.bfloat16, "bfloat16"),
    ],
)
def test_a_step_that_depends_on_its_count_refuses_capture(monkeypatch, make, dtype, reason):
    parameter = torch.nn.Parameter(torch.ones(2, dtype=dtype))
    optimizer, parameter.grad = make([parameter]), torch.ones_like(parameter)
    monkeypatch.setattr(deferral, "is_capturing", lambda: True)
    with pytest.raises(RuntimeError, match=f"cannot be captured.*{reason}"):
        optimizer.step()
    assert parameter.tolist() == [1, 1] and optimizer.state[parameter]["step"] == 0


def test_the_compiler_captures_none_of_our_ops():
    graph = torch.fx.Graph()
    names = [n for n in torch._C._dispatch_get_all_op_names() if n.startswith("torch_sparsegrad::")]
    ops = [getattr(torch.ops.torch_sparsegrad, name.split("::")[1]).default for name in names]
    assert ops and all(inductor.is_cudagraph_unsafe_fx_node(graph.call_function(op)) for op in ops)
    assert not inductor.is_cudagraph_unsafe_fx_node(
        graph.call_function(torch.ops.aten.relu.default)
    )


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
def test_a_captured_step_equals_an_eager_one(kind):
    eager = Model(kind)
    captured = copy.deepcopy(eager)
    first, second = (OPTIMIZERS["ftrl"](model.parameters()) for model in (eager, captured))
    inputs, graph, side = batch(), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    for _ in range(3):
        train(eager, first, batch())
    with tsg.deferred_errors():
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            train(captured, second, inputs)
        with torch.cuda.graph(graph, stream=side):
            train(captured, second, inputs)
    graph.replay()
    graph.replay()
    torch.testing.assert_close(values(captured, second), values(eager, first))
    inputs[0]["b"][3] = 20
    graph.replay()
    with pytest.raises(IndexError, match="= 20 is outside"):
        tsg.check_errors()
    torch.testing.assert_close(values(captured, second), values(eager, first))


@pytest.mark.gpu
def test_a_captured_lookup_in_hash_tables_sees_keys_that_came_later():
    model, inputs, graph = hash_stack(), keys_in_bags([1, 2, 3], [7, 8]), torch.cuda.CUDAGraph()
    assert not model.eval()(*inputs).any()
    with torch.no_grad(), tsg.deferred_errors(), torch.cuda.graph(graph):
        pooled = model(*inputs)
    expected = model.train()(*inputs)
    graph.replay()
    assert expected.all() and torch.equal(pooled, expected)


@pytest.mark.gpu
def test_reduce_overhead_trains_as_eager_does():
    eager = Model("collection")
    twin = copy.deepcopy(eager)
    compiled = torch.compile(twin, mode="reduce-overhead")
    first, second = (OPTIMIZERS["ftrl"](model.parameters()) for model in (eager, twin))
    for _ in range(4):
        train(eager, first, batch())
        train(compiled, second, batch())
    torch.testing.assert_close(values(twin, second), values(eager, first))
