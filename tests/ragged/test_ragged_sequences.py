"""Masks, positions, padding and running sums, against plain lists and against tf.ragged."""

import importlib.util
import itertools
import json

import numpy as np
import pytest
import torch
from helpers import needs_torchscript
from hypothesis import given
from hypothesis import strategies as st
from processes import lacking, python
from test_ragged import bounds, build, each_number, listed, nested, ragged_lists, reduce_lists
from torch.autograd import gradcheck, gradgradcheck
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader

import torch_sparsegrad as tsg
from torch_sparsegrad import RaggedTensor

ragged, tensor = RaggedTensor.from_list, torch.tensor


def at_depth(function, rows, depth):
    return function(rows) if depth == 0 else [at_depth(function, row, depth - 1) for row in rows]


def test_a_mask_masks():
    ids = ragged([[0, 7], [4], [0, 0, 9]])
    mask = ids != 0
    assert mask.to_list() == [[False, True], [True], [False, False, True]]
    assert ids[mask].to_list() == [[7], [4], [9]] and mask.sum(1).tolist() == [1, 1, 1]
    assert ((ids + 1) * mask).to_list() == [[0, 8], [5], [0, 0, 10]]


@given(ragged_lists)
def test_masks(drawn):
    rows, rank = drawn
    rt = build(*drawn)
    assert rt[rt > 0].to_list() == at_depth(lambda row: [x for x in row if x > 0], rows, rank)
    if rank > 1:  # a mask of fewer levels keeps whole rows
        want = at_depth(lambda row: [inner for inner in row if sum(inner) > 0], rows, rank - 1)
        assert rt[rt.sum(rank) > 0].to_list() == want


def test_masks_and_dense_dimensions():
    rt = ragged([[[1, -2], [-3, -4]], [], [[5, 6]]], ragged_rank=1)
    assert rt[rt[..., 0] > 0].to_list() == [[[1, -2]], [], [[5, 6]]]
    assert rt[rt > 0].to_list() == [[[1], []], [], [[5, 6]]]


@given(ragged_lists, st.integers(0, 3))
def test_flip_min_and_cumsum_along_any_dimension(drawn, dim):
    rows, rank = drawn
    rt, dim = build(*drawn), min(dim, rank)
    assert rt.flip(dim).to_list() == at_depth(lambda row: row[::-1], rows, dim)
    for dtype in (torch.float64, torch.int64, torch.int16):
        for name, reduce in (("min", min), ("max", max)):
            result = getattr(rt.to(dtype), name)(dim)
            assert listed(result) == reduce_lists(reduce, rows, dim, rank) and result.dtype == dtype
        want = rt.to_padded().cumsum(dim)[torch.ones_like(rt).to_padded() == 1]
        assert rt.to(dtype).cumsum(dim).flat_values.tolist() == want.tolist()


def test_a_running_sum_is_not_spoiled_by_earlier_rows():
    assert ragged([[1e30, float("nan")], [1.0, 2.0]]).cumsum(1)[1].tolist() == [1, 3]
    assert ragged([[True, True]]).cumsum(-1).to_list() == [[1, 2]]
    assert ragged([[-(2**63), 5], [2**63 - 1]]).min(1).tolist() == [-(2**63), 2**63 - 1]


@given(ragged_lists)
def test_rowids_and_positions(drawn):
    rows, rt = drawn[0], build(*drawn)
    assert rt.value_rowids().tolist() == [i for i, row in enumerate(rows) for _ in row]
    assert rt.positions().to_list() == [list(range(len(row))) for row in rows]


@given(ragged_lists, st.integers(-3, 2), st.integers(1, 3))
def test_one_item_of_each_row(drawn, index, depth):
    rows, rank = drawn
    depth = min(depth, rank)
    key = (*[slice(None)] * depth, index)
    try:
        want = at_depth(lambda row: row[index], rows, depth)
    except IndexError:
        with pytest.raises(IndexError, match=rf"index {index} .* row \d+ has length \d"):
            build(*drawn)[key]
    else:
        assert listed(build(*drawn)[key]) == want


@given(ragged_lists, bounds, bounds, st.integers(-3, -1))
def test_backward_slices_and_new_axes(drawn, start, stop, step):
    (rows, rank), rt = drawn, build(*drawn)
    assert rt[:, start:stop:step].to_list() == [row[start:stop:step] for row in rows]
    assert rt[None].to_list() == [rows] and rt[:, None].to_list() == [[row] for row in rows]
    assert rt[..., None].to_list() == each_number(lambda x: [x], rows)
    assert rt[..., :1].to_list() == at_depth(lambda row: row[:1], rows, rank)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("far", [2**31 - 1, 2**31, 2**63 - 1, 10**30])
def test_slices_with_huge_numbers(far, dtype):
    rows = [[1, 2, 3], [], [4], [5, 6]]
    rt = RaggedTensor.from_row_splits(torch.arange(1, 7), tensor([0, 3, 3, 4, 6], dtype=dtype))
    for part in itertools.product([None, 1, far, -far], repeat=3):
        assert rt[:, slice(*part)].to_list() == [row[slice(*part)] for row in rows]


@pytest.mark.parametrize("kind", [np.int64, np.uint8, np.array, tensor])
def test_an_int_of_any_library_is_a_position(kind):
    rt, zero, one = ragged([[1, 2, 3], [4, 5]]), kind(0), kind(1)
    assert rt[zero, one] == 2 and rt[one].tolist() == [4, 5] and rt[:, one].tolist() == [2, 5]
    assert rt[:, one::-1].to_list() == [[2, 1], [5, 4]] and rt[:, zero:one].to_list() == [[1], [4]]


def test_flipping_several_dimensions():
    rt = ragged([[1, 2], [3]])
    assert rt.flip([0, 1]).to_list() == torch.flip(rt, (-1, 0)).to_list() == [[3], [2, 1]]


@given(nested(1), st.integers(0, 5))
def test_padding_and_cutting_at_either_side(rows, length):
    rt, fill = build(rows, 1), [9] * length
    assert rt.to_padded(9, length, truncate=True).tolist() == [(r + fill)[:length] for r in rows]
    assert rt.to_padded(9, length, "left", True).tolist() == [(fill + r)[len(r) :] for r in rows]
    assert torch.equal(rt.to_padded(9, side="left"), rt.flip(1).to_padded(9).flip(1))


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("length", [7, 8, 9, 16, 17, 31, 32, 50, 128, 129])
def test_many_short_rows_of_one_column(length, side):
    """The CPU kernels copy such rows in runs of a fixed size, which overlap the next rows."""
    lengths = (torch.randn(1000) * 1.25 + 1.5).exp().long()
    values = torch.arange(1.0, int(lengths.sum()) + 1, requires_grad=True)
    rt = RaggedTensor.from_row_lengths(values, lengths)
    rows, fill, padded = rt.to_list(), [0] * length, rt.to_padded(0, length, side, True)
    want = [(fill + row)[len(row) :] if side == "left" else (row + fill)[:length] for row in rows]
    assert padded.tolist() == want and rt.flip(1).to_list() == [row[::-1] for row in rows]
    (grad,) = torch.autograd.grad(padded, values, padded.detach() - (padded == 0).float())
    assert torch.equal(grad, values * torch.isin(values, padded))


@pytest.mark.parametrize("dtype", [torch.int8, torch.int16, torch.int32, torch.int64])
@pytest.mark.parametrize("splits_type", [torch.int32, torch.int64])
def test_flipping_rows_of_every_length_around_a_run(dtype, splits_type):
    lengths = (torch.randperm(1500) % 75).to(splits_type)
    values = torch.randint(-128, 128, [int(lengths.sum())], dtype=dtype)
    flipped = RaggedTensor.from_row_lengths(values, lengths).flip(1).flat_values
    assert torch.equal(flipped, torch.cat([row.flip(0) for row in values.split(lengths.tolist())]))


def test_padding_two_levels_on_the_left():
    rt = ragged([[[1, 2, 3], [4], [5, 6]], []])
    assert rt.to_padded(0, 2, "left", True).tolist() == [[[0, 4], [5, 6]], [[0, 0], [0, 0]]]


@needs_torchscript
def test_padding_and_minima_script():
    @torch.jit.script
    def serve(values: torch.Tensor, splits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        rt = tsg.RaggedTensor.from_row_splits(values, splits)
        return rt.to_padded(0.0, 2, "left", True), rt.min(1)

    padded, minima = serve(tensor([1.0, 2, 3, 4]), tensor([0, 3, 4]))
    assert padded.tolist() == [[2, 3], [0, 4]] and minima.tolist() == [1, 4]


@given(ragged_lists)
def test_stacking_undoes_iteration(drawn):
    rows, rt = drawn[0], build(*drawn)
    if rows:
        assert RaggedTensor.stack(list(rt)).to_list() == rows
    assert torch.stack([rt, rt[1:]]).to_list() == [rows, rows[1:]]


def test_plain_tensors_join_ragged_ones():
    rt, column = ragged([[1, 2], []]), tensor([[7], [8]])
    assert RaggedTensor.cat([column, rt], 1).to_list() == [[7, 1, 2], [8]]
    assert torch.cat([rt, column / 2]).to_list() == [[1, 2], [], [3.5], [4]]
    assert RaggedTensor.stack([column, rt]).to_list() == [[[7], [8]], [[1, 2], []]]
    assert RaggedTensor.stack([ragged([[]]), rt]).dtype == torch.int64


def test_lists_without_values_are_ids_too():
    empty = ragged([[], []])
    tables = {"a": tsg.nn.EmbeddingBag(3, 2)}
    results = [
        tables["a"](empty, per_sample_weights=empty),
        tsg.nn.HashEmbeddingBag(3, 2, init_std=1.0)(empty),
        tsg.nn.compact(tables["a"])(empty),
        tsg.nn.EmbeddingBagCollection(tables)({"a": empty})["a"],
        tsg.nn.EmbeddingStack(tables)({"a": empty}),
        tsg.nn.Embedding(3, 2)(empty).sum(1),
        torch.nn.Embedding(3, 2)(empty).sum(1),
        tsg.gather(torch.ones(3, 2), empty).sum(1),
    ]
    assert all(result.tolist() == [[0, 0], [0, 0]] for result in results)
    assert tsg.features.hash_bucket(empty, 5).to_list() == empty[empty].to_list() == [[], []]


@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (lambda rt: rt[:, -2], IndexError, "index -2 .* row 1 has length 1"),
        (lambda rt: rt[ragged([[True], [True, True]])], ValueError, "row 0 has length 2 and 1"),
        (lambda rt: rt < ragged([[1, 2], [3, 4]]), ValueError, "row 1 has length 1 and 2"),
        (lambda rt: rt[ragged([[True, True]])], ValueError, "have 2 and 1 rows"),
        (lambda rt: rt[rt], IndexError, "float32, but must be a mask"),
        (lambda rt: rt[(rt > 0)[..., None]], IndexError, "mask has 3 dimensions"),
        (lambda rt: rt[rt > 0, 0], IndexError, "only index"),
        (lambda rt: rt[True], IndexError, "index is True"),
        (lambda rt: rt[:, tensor(False)], IndexError, "index is False"),
        (lambda rt: rt[:, :, 0], IndexError, "has 2 dimensions"),
        (lambda rt: rt.to_padded(0, 1, "left"), IndexError, r"row_lengths\[0\] = 2"),
        (lambda rt: rt.to_padded(0, -1, truncate=True), ValueError, "length is -1"),
        (lambda rt: rt.to_padded(side="top"), ValueError, "side is 'top'"),
        (lambda rt: rt.cat([rt, torch.ones(2)]), ValueError, r"tensors\[1\] has 1 dimension"),
        (lambda rt: rt.cat([rt, torch.ones(3, 1)], 1), ValueError, "has 3 rows.* has 2"),
        (lambda rt: rt.stack([torch.ones(())]), ValueError, r"tensors\[0\] has 0 dimension"),
        (lambda rt: rt.stack([]), ValueError, "tensors is empty"),
        (lambda rt: rt[:, : tensor([1, 2])], TypeError, r"bound tensor\(\[1, 2\].*positions"),
        (lambda rt: rt[:, :1.5], TypeError, "bound 1.5"),
        (lambda rt: rt.sum((0, 1)), TypeError, r"dim is \(0, 1\)"),
        (lambda rt: rt.flip([1, -1]), ValueError, "twice"),
        (lambda rt: rt.from_padded(torch.ones(2, 2), [1, -1]), ValueError, r"lengths\[1\] = -1"),
    ],
)
def test_bad_input(action, error, message):
    with pytest.raises(error, match=message):
        action(ragged([[1.0, 2.0], [3.0]]))


OPERATIONS = {
    **{
        f"{name}({dim})": lambda rt, n=name, d=dim: getattr(rt, n)(d)
        for name in ("cumsum", "flip", "min")
        for dim in (0, 1, -2, -1)
    },
    "mask": lambda rt: rt[rt[..., 0] > 0],
    "mask of every value": lambda rt: rt[rt > 0],
    "mask of rows": lambda rt: rt[rt.positions() > 0],
    "last": lambda rt: rt[::2, -1],
    "left": lambda rt: rt.to_padded(1, 2, "left", True),
    "cut": lambda rt: rt.to_padded(1, 2, truncate=True),
    "stack": lambda rt: RaggedTensor.stack(list(rt)[::-1]),
    "where": lambda rt: torch.where(rt > 0, torch.tanh(rt), rt * rt),
}


@pytest.mark.parametrize("rank", [1, 2])
@pytest.mark.parametrize("name", OPERATIONS)
def test_gradcheck(rank, name):
    splits = [tensor([0, 3, 3, 5]), tensor([0, 2, 2, 3, 4, 6])][:rank]
    values = torch.randn(int(splits[-1][-1]), 2, dtype=torch.float64, requires_grad=True)

    def function(values):
        result = OPERATIONS[name](RaggedTensor.from_nested_row_splits(values, splits))
        return getattr(result, "flat_values", result)

    assert gradcheck(function, values)
    if rank == 1 and name in ("mask", "left", "cumsum(1)", "flip(1)"):
        assert gradgradcheck(function, values)


class Written(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        self.elements += sum(t.numel() for t in tree_leaves(result) if isinstance(t, torch.Tensor))
        return result


@pytest.mark.parametrize("rank", [1, 2])
def test_iteration_and_its_gradient_are_linear(rank):
    def written(rows):
        values = torch.ones(rows, *[3] * rank, requires_grad=True)
        rt = RaggedTensor.from_padded(values)
        rt = rt[rt > 0]
        with Written() as counter:
            sum(getattr(row, "flat_values", row).sum() for row in rt).backward()
        assert values.grad.eq(1).all()
        return counter.elements

    assert written(500) < 11 * written(50)


@pytest.mark.cpu_only
@pytest.mark.filterwarnings("ignore:.*pin_memory")
@pytest.mark.parametrize("workers", [0, 1])
def test_a_default_data_loader_batches_ragged_examples(workers):
    histories = [[[1, 2], [3]], [[]], [[4], [], [5]]]
    examples = [{"history": ragged(rows), "label": i} for i, rows in enumerate(histories)]
    first, second = DataLoader(examples, 2, num_workers=workers, pin_memory=True)
    assert first["history"].to_list() + second["history"].to_list() == histories
    assert first["history"].dtype == torch.int64 and first["label"].tolist() == [0, 1]
    assert first["history"].flat_values.is_pinned() == torch.cuda.is_available()


class Sequences(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.LayerNorm(2))

    def forward(self, values, scores, lengths):
        keys, scores = (RaggedTensor.from_row_lengths(each, lengths) for each in (values, scores))
        kept = self.layers(keys)[scores > 0]
        return (
            (keys * scores[:, :, None]).sum(1),
            torch.where(scores[..., None] > 0, keys, 0.0).cumsum(1).flip(1)[:, 0],
            kept.to_padded(0, 2, "left", True),
            (kept * kept.positions()[..., None]).min(1),
            keys[:, -2:].mean(1),
        )


def sequences(*lengths):
    return torch.randn(sum(lengths), 2), torch.randn(sum(lengths)), tensor(lengths)


@pytest.mark.parametrize("strict", [False, True])
def test_export_with_any_batch_and_lengths(strict):
    model, any_size = Sequences(), {0: torch.export.Dim.DYNAMIC}
    shapes = [any_size] * 3
    exported = torch.export.export(model, sequences(2, 3, 1), dynamic_shapes=shapes, strict=strict)
    for inputs in (sequences(4, 1, 1, 7, 2), sequences(3), sequences(1)):
        torch.testing.assert_close(exported.module()(*inputs), model(*inputs))


def test_compiling_gives_the_same_gradients():
    model, (values, scores, lengths) = Sequences(), sequences(2, 3, 1)
    compiled, values = torch.compile(model, backend="aot_eager"), values.requires_grad_()
    first, second = (
        torch.autograd.grad(
            sum(out.square().sum() for out in each(values, scores, lengths)), values
        )
        for each in (model, compiled)
    )
    torch.testing.assert_close(first, second)


# Each pair is an expression of ours and TensorFlow's equivalent. `x` and `y` have the same row
# lengths.
TWINS = [
    *((f"x {op} y",) * 2 for op in ("==", "!=", "<", "<=", ">", ">=")),
    *((f"(x > 0) {op} ~(y > 1)",) * 2 for op in "&|^"),
    *((each,) * 2 for each in ("x % 3", "7 // (abs(x) + 1)", "x[:, ::-1]", "x[:, -2:]")),
    ("x[x > y]", "tf.ragged.boolean_mask(x, x > y)"),
    ("torch.where(x > 0, x, y)", "tf.where(x > 0, x, y)"),
    ("x.value_rowids()",) * 2,
    ("x.positions()", "tf.ragged.range(x.row_lengths())"),
    ("x.cumsum(-1)", "tf.cumsum(x, -1)"),
    ("x.cumsum(0)", "tf.cumsum(x, 0)"),
    *((f"x.flip({dim})", f"tf.reverse(x, [{dim}])") for dim in (0, 1, -1)),
    # The minimum of an empty row is infinity in TensorFlow, and 0 here.
    *((f"x.min({d})", f"finite(tf.reduce_min(x, {d}))") for d in (0, 1, -1)),
    ("x.to_padded(9)", "x.to_tensor(9.0)"),
    (
        "x.to_padded(9, 2, truncate=True)",
        "widen(x[:, :2].to_tensor(9.0))",
    ),
    ("RaggedTensor.stack([x, y[1:]])", "tf.ragged.stack([x, y[1:]])"),
    (
        "RaggedTensor.cat([x[:, :1], y], 1)[x.row_lengths() > 0][:, -1]",
        "last(tf.concat([x[:, :1], y], 1))",
    ),
]
IN_TENSORFLOW = """
import json, sys
import tensorflow as tf
finite = lambda t: tf.where(t > 1e30, 0.0, t)
widen = lambda t: tf.pad(t, [[0, 0], [0, 2 - t.shape[1]], [0, 0]][: t.ndim], constant_values=9.0)
last = lambda t: t[:, -1:].values
expressions, cases = json.load(open(sys.argv[1]))
results = []
for rows, rank in cases:
    x = tf.ragged.constant(rows, tf.float32, ragged_rank=rank)
    y = 1 - x % 4
    values = map(eval, expressions)
    results.append([v.to_list() if hasattr(v, "to_list") else v.numpy().tolist() for v in values])
print(json.dumps(results))
"""


@pytest.mark.toolchain
def test_tensorflow_agrees(tmp_path):
    if not importlib.util.find_spec("tensorflow"):
        lacking("TensorFlow", "the comparison with tf.ragged")
    cases = [(rows, rank) for rows in ([], [[]], [[], []]) for rank in (1, 2)]

    @given(ragged_lists)
    def draw(drawn):
        cases.append(drawn)

    draw()
    cases = [case for case in cases if case[1] < 3]
    (tmp_path / "in.json").write_text(json.dumps([[theirs for _, theirs in TWINS], cases]))
    results = json.loads(python("-c", IN_TENSORFLOW, tmp_path / "in.json").stdout)
    for (rows, rank), wanted in zip(cases, results, strict=True):
        x = build(rows, rank)
        names = {"x": x, "y": 1 - x % 4, "torch": torch, "RaggedTensor": RaggedTensor}
        for (ours, _), want in zip(TWINS, wanted, strict=True):
            assert listed(eval(ours, names)) == want, (ours, rows)
