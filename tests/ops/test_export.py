"""TorchScript, torch.export and torch.compile."""

import copy
import io
import random

import pytest
import torch
from helpers import (
    HAS_TORCHSCRIPT,
    both_modes,
    five_rows,
    flat,
    needs_torchscript,
    snapshot,
)
from samples import MAKERS, Draw
from torch import Tensor
from torch.testing import assert_close

import torch_sparsegrad as tsg
from torch_sparsegrad import IndexedSlices, RaggedTensor


class Tables(torch.nn.Module):
    """Looks each table up twice."""

    def __init__(self, fused):
        super().__init__()
        self.bag = tsg.nn.EmbeddingBag(50, 4, padding_idx=0, fused=fused)
        tables = {
            "a": tsg.nn.EmbeddingBag(50, 4, mode="sqrt_n", fused=fused),
            "b": tsg.nn.EmbeddingBag(50, 4),
        }
        self.collection = tsg.nn.EmbeddingBagCollection(tables, {"x": "a", "y": "a", "z": "b"})
        self.head = torch.nn.Linear(4, 1)

    def forward(self, ids: Tensor, offsets: Tensor, weights: Tensor) -> Tensor:
        pooled = self.bag(ids, offsets) + self.bag(49 - ids, offsets, weights)
        features = self.collection(
            {"x": ids, "y": ids // 2, "z": ids},
            {"x": offsets, "y": offsets, "z": offsets},
            {"y": weights},
        )
        return self.head(pooled + features["x"] * features["y"] + features["z"])


class Functions(torch.nn.Module):
    def __init__(self, fused):
        super().__init__()
        self.table = torch.nn.Parameter(torch.randn(50, 4))

    def forward(self, ids: Tensor, offsets: Tensor, weights: Tensor) -> Tensor:
        splits = torch.cat([offsets, torch.ones_like(ids).sum(0, keepdim=True)])
        rows = RaggedTensor.from_row_splits(tsg.gather(self.table, ids), splits)
        attention = rows.with_flat_values(weights).softmax(1)
        pooled = rows.with_flat_values(rows.flat_values * attention.flat_values[:, None]).sum(1)
        segments = torch.searchsorted(offsets, torch.ones_like(ids).cumsum(0) - 1, right=True) - 1
        means = tsg.sparse_segment_mean(self.table, ids, segments, None, True)
        scattered = IndexedSlices(ids, rows.flat_values, [50, 4]).coalesce().to_dense()
        return (
            pooled + means.mean(0) + rows.max(1) + rows.to_padded(0.0, 8).sum(1) + scattered.mean(0)
        )


def batch(bags):
    lengths = torch.randint(1, 6, (bags,))
    count = int(lengths.sum())
    return torch.randint(50, (count,)), lengths.cumsum(0) - lengths, torch.rand(count) + 0.5


def reloaded(save, load, program):
    file = io.BytesIO()
    save(program, file)
    file.seek(0)
    return load(file)


def export(model):
    ids, bags = torch.export.Dim("ids", min=2), torch.export.Dim("bags", min=2)
    program = torch.export.export(model, batch(5), dynamic_shapes=({0: ids}, {0: bags}, {0: ids}))
    return reloaded(torch.export.save, torch.export.load, program).module()


WAYS = {
    "script": lambda model: reloaded(torch.jit.save, torch.jit.load, torch.jit.script(model)),
    "freeze": lambda model: torch.jit.freeze(torch.jit.script(model.eval())),
    "trace": lambda model: reloaded(
        torch.jit.save, torch.jit.load, torch.jit.trace(model, batch(5))
    ),
    "export": export,
}


@pytest.mark.parametrize(
    "way", [pytest.param(way, marks=() if way == "export" else needs_torchscript) for way in WAYS]
)
@pytest.mark.parametrize(
    "build",
    [
        lambda: Tables(False),
        lambda: Tables(True),
        lambda: tsg.nn.compact(Tables(True)),
        lambda: Functions(False),
    ],
    ids=["unfused", "fused", "compact", "functions"],
)
@pytest.mark.filterwarnings("ignore:.*might cause the trace to be incorrect")
def test_a_saved_model_runs_at_any_batch_size(way, build):
    model = build()
    served = WAYS[way](model)
    for inputs in (batch(3), batch(17)):
        assert_close(served(*inputs), model(*inputs))


@needs_torchscript
def test_a_scripted_model_trains():
    table = torch.jit.script(five_rows(mode="sum", fused=True))
    table(torch.tensor([[1, 1, 3]])).backward()
    assert table.weight.grad.is_sparse and flat(table.weight.grad) == [0, 2, 0, 1, 0]


@pytest.mark.parametrize("name", [name for name in sorted(MAKERS) if not name.startswith("_")])
def test_every_public_op_scripts_traces_and_exports(name):
    sample = MAKERS[name](Draw(random.Random(3), "small", 4, torch.float32))
    tensors = []

    def source(value):
        if isinstance(value, Tensor):
            tensors.append(value.contiguous())
            return f"t{len(tensors) - 1}" + (".clone()" if sample.written else "")
        if isinstance(value, list):
            return f"[{', '.join(map(source, value))}]"
        return f"float('{value}')" if isinstance(value, float) else repr(value)

    kinds = {
        each.name: str(each.type).replace("number", "float") for each in sample.op._schema.arguments
    }
    lines = [
        f"{k} = {source(v)}" if not isinstance(v, list) else f"{k}: {kinds[k]} = {source(v)}"
        for k, v in sample.arguments.items()
    ]
    keywords = ", ".join(f"{key}={key}" for key in sample.arguments)
    call = f"torch.ops.torch_sparsegrad.{name}({keywords})"
    lines += [call, f"return {', '.join(sample.written)}"] if sample.written else [f"return {call}"]
    text = (
        f"def call({', '.join(f't{i}' for i in range(len(tensors)))}):\n    "
        + "\n    ".join(lines)
        + "\n"
    )
    scope = {"torch": torch}
    exec(text, scope)

    class Model(torch.nn.Module):
        def forward(self, *inputs):
            return tuple(torch.utils._pytree.tree_leaves(scope["call"](*inputs)))

    exported = torch.export.export(Model(), tuple(tensors))
    programs = [reloaded(torch.export.save, torch.export.load, exported).module()]
    if HAS_TORCHSCRIPT:
        for each in (
            torch.jit.CompilationUnit(text).call,
            torch.jit.trace(Model(), tuple(tensors)),
        ):
            programs.append(reloaded(torch.jit.save, torch.jit.load, each))
    for program in programs:
        assert_close(tuple(torch.utils._pytree.tree_leaves(program(*tensors))), Model()(*tensors))


@pytest.fixture
def compiler():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


@pytest.mark.parametrize(
    ("model_type", "fused", "backend"),
    [
        (Tables, False, "inductor"),
        (Tables, True, "inductor"),
        (Tables, True, "eager"),
        (Functions, False, "aot_eager"),
    ],
)
def test_compiled_training(compiler, model_type, fused, backend):
    eager = model_type(fused)
    twin = copy.deepcopy(eager)
    compiled = torch.compile(twin, fullgraph=True, backend=backend)
    optimizers = [
        tsg.optim.Adagrad(m.parameters(), 0.1, initial_accumulator_value=1) for m in (eager, twin)
    ]
    for step, bags in enumerate([256, 100, 37, 200]):
        inputs = batch(bags)
        with torch.compiler.set_stance("fail_on_recompile" if step > 1 else "default"):
            for model in (eager, compiled):
                model(*inputs).square().mean().backward()
        for ours, theirs in zip(twin.parameters(), eager.parameters(), strict=True):
            assert type(ours.grad) is type(theirs.grad) and ours.grad.layout == theirs.grad.layout
            assert_close(ours.grad.to_dense(), theirs.grad.to_dense(), atol=1e-4, rtol=1e-4)
        # The first step keeps its gradient, so that one recompilation sees a pending gradient.
        for optimizer in optimizers if step > 0 else ():
            optimizer.step()
            optimizer.zero_grad()
    assert_close(*map(snapshot, optimizers), atol=1e-4, rtol=1e-4)


@both_modes
def test_a_whole_step_compiles_with_graph_breaks(compiler, fused):
    table = five_rows(mode="sum", fused=fused)
    optimizer = tsg.optim.Adagrad(table.parameters(), lr=0.5)

    @torch.compile(backend="aot_eager")
    def step(ids):
        table(ids).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    step(torch.tensor([[1, 1, 3]]))
    assert flat(table.weight) == [1, 1.5, 3, 3.5, 5]


@both_modes
def test_a_compiled_graph_gives_its_unused_output_a_zero_gradient(compiler, fused):
    """torch's own table behaves the same. A table that no output depends on gets no gradient."""
    ids, stock = torch.tensor([[1]]), [torch.nn.Embedding(5, 1, sparse=True) for _ in range(3)]
    for tables in ([five_rows(fused=fused) for _ in range(3)], stock):
        graph = torch.compile(lambda own: [table(ids) for table in own][:2], backend="aot_eager")
        graph(tables)[0].sum().backward()
        assert tsg.IndexedSlices.from_grad(tables[1].weight).indices.tolist() == [1]
        assert flat(tables[1].weight.grad) == [0] * 5 and tables[2].weight.grad is None


def segments(op, batch):
    ids = torch.arange(2)
    return op(batch, ids, ids, num_segments=batch.shape[0])


def rows_of_two(batch):
    return RaggedTensor.from_row_splits(batch.flatten(), torch.arange(batch.shape[0] + 1) * 2)


SIZED = {
    "num_segments": lambda batch: segments(tsg.sparse_segment_mean, batch),
    "torch.ops": lambda batch: segments(torch.ops.torch_sparsegrad.sparse_segment_sum, batch),
    "overload": lambda b: segments(torch.ops.torch_sparsegrad.sparse_segment_sum.default, b),
    "output_dim0": lambda b: tsg.sparse_segment_sum_grad(b, *[torch.arange(2)] * 2, b.size(0)),
    "dense_shape": lambda b: IndexedSlices(torch.arange(2), b[:2], b.shape).to_dense(),
    "nrows": lambda b: RaggedTensor.from_value_rowids(b[0], torch.arange(2), b.shape[0]).sum(1),
    "length": lambda batch: rows_of_two(batch).to_padded(0.0, batch.shape[0]),
    "broadcast": lambda batch: (rows_of_two(batch) * batch[:, :1]).flat_values,
    "gathered rows": lambda batch: rows_of_two(batch)[torch.tensor([-1])].flat_values,
}


@needs_torchscript
@pytest.mark.filterwarnings("ignore:.*might cause the trace to be incorrect")
@pytest.mark.parametrize("function", SIZED.values(), ids=SIZED)
def test_a_traced_size_follows_the_input(function):
    traced = reloaded(torch.jit.save, torch.jit.load, torch.jit.trace(function, torch.rand(3, 2)))
    assert_close(traced(batch := torch.rand(5, 2)), function(batch))


def test_both_classes_pass_through_compile_and_export(compiler):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.bag = five_rows()

        def forward(self, ids, weights, slices):
            taken = (weights * weights.softmax(1) + 1)[torch.arange(2)]
            return taken, self.bag(ids, None, weights), (slices + slices * 2).coalesce()

    ids = RaggedTensor.from_list([[1, 3], [], [0]])
    weights = RaggedTensor.from_list([[1.0, 3.0], [], [2.0]])
    inputs = ids, weights, IndexedSlices(ids.flat_values, torch.ones(3, 2), (4, 2))
    model, leaves = Model(), torch.utils._pytree.tree_leaves
    exported = reloaded(torch.export.save, torch.export.load, torch.export.export(model, inputs))
    for program in (torch.compile(model, fullgraph=True, backend="aot_eager"), exported.module()):
        taken, _, merged = outputs = program(*inputs)
        assert isinstance(taken, RaggedTensor) and merged.dense_shape == (4, 2)
        assert_close(leaves(outputs), leaves(model(*inputs)))
    with pytest.raises(ValueError, match="in one ragged tensor"):
        add = torch.compile(lambda a, b: a + b, fullgraph=True)
        add(weights, RaggedTensor.from_list([[1.0], [3.0], [2.0]]))


@needs_torchscript
def test_the_scripted_subset_of_both_classes():
    def function(
        rt: RaggedTensor, slices: IndexedSlices
    ) -> tuple[RaggedTensor, list[Tensor], list[int]]:
        again = RaggedTensor.from_row_lengths(rt.flat_values, rt.row_lengths())
        again = RaggedTensor.from_nested_row_splits(again.flat_values, again.nested_row_splits)
        rows = RaggedTensor.from_value_rowids(slices.values, slices.indices).row_splits
        return (
            again.softmax(-1),
            [rt.mean(1), rt.to_padded(), rows, slices.to_dense()],
            [len(rt), rt.ragged_rank],
        )

    inputs = (
        RaggedTensor.from_list([[1.0, 3.0], []]),
        IndexedSlices(torch.tensor([1]), torch.ones(1), [3]),
    )
    got, want = torch.jit.script(function)(*inputs), function(*inputs)
    assert got[0].to_list() == want[0].to_list()
    assert_close(got[1:], want[1:])


def test_the_op_itself_compiles_with_a_sparse_gradient(compiler):
    def lookup(table, ids):
        return torch.ops.torch_sparsegrad.embedding_bag(
            table, ids, None, None, "sum", False, None, True
        )

    weight = five_rows().weight
    torch.compile(lookup, fullgraph=True, backend="aot_eager")(
        weight, torch.tensor([[1, 1, 3]])
    ).backward()
    assert weight.grad.is_sparse and flat(weight.grad) == [0, 2, 0, 1, 0]


def test_a_compiled_table_that_is_no_leaf_gets_a_dense_gradient(compiler):
    weight = five_rows().weight
    gather = torch.compile(tsg.gather, fullgraph=True, backend="aot_eager")
    gather(weight.exp().log(), torch.tensor([1, 1])).sum().backward()
    assert not weight.grad.is_sparse and flat(weight.grad) == pytest.approx([0, 2, 0, 0, 0])
