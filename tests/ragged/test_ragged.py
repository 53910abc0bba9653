import math
import pickle
from itertools import zip_longest

import pytest
import torch
from helpers import both_modes, five_rows, flat
from hypothesis import given
from hypothesis import strategies as st
from torch.autograd import gradcheck
from torch.testing import assert_close

import torch_sparsegrad as tsg
from torch_sparsegrad import RaggedTensor

tensor = torch.tensor
bounds = st.none() | st.integers(-6, 6)


def nested(rank):
    lists = st.lists(st.integers(-5, 5).map(float), max_size=4)
    for _ in range(rank):
        lists = st.lists(lists, max_size=4)
    return lists


ragged_lists = st.integers(1, 3).flatmap(lambda rank: st.tuples(nested(rank), st.just(rank)))


def build(rows, rank):
    return RaggedTensor.from_list(rows, torch.float64, ragged_rank=rank)


def listed(result):
    return result.to_list() if isinstance(result, RaggedTensor) else result.tolist()


def each_number(function, rows):
    return (
        [each_number(function, row) for row in rows] if isinstance(rows, list) else function(rows)
    )


def reduce_lists(reduce, rows, dim, depth):
    if dim > 0:
        return [reduce_lists(reduce, row, dim - 1, depth - 1) for row in rows]
    if depth == 0:
        return reduce(rows) if rows else 0.0
    columns = ([item for item in column if item is not None] for column in zip_longest(*rows))
    return [reduce_lists(reduce, column, 0, depth - 1) for column in columns]


@given(ragged_lists)
def test_constructors_agree(drawn):
    rows, rank = drawn
    rt = build(*drawn)
    rowids = torch.repeat_interleave(rt.row_lengths())
    assert (
        rt.shape == (len(rows), *[None] * rank) and len(rt) == len(rows) and rt.ragged_rank == rank
    )
    for other in (
        rt,
        RaggedTensor.from_row_splits(rt.values, rt.row_splits.int()),
        RaggedTensor.from_row_lengths(rt.values, [len(row) for row in rows]),
        RaggedTensor.from_value_rowids(rt.values, rowids, len(rows)),
        RaggedTensor.from_nested_row_splits(rt.flat_values, rt.nested_row_splits),
        pickle.loads(pickle.dumps(rt)),
        rt.to(torch.float16),
        tsg.ragged_tensor_from_variant(tsg.ragged_tensor_to_variant(rt), ragged_rank=rank),
    ):
        assert other.to_list() == rows


@given(ragged_lists, bounds, bounds, st.sampled_from([None, 1, 2, 3]), st.randoms())
def test_indexing(drawn, start, stop, step, random):
    rows, rank = drawn
    rt, part = build(*drawn), slice(start, stop, step)
    assert [listed(row) for row in rt] == rows
    assert rt[part].to_list() == rows[part] and rt[::-1].to_list() == rows[::-1]
    assert rt[1:, part].to_list() == [row[part] for row in rows[1:]]
    if rank > 1:
        assert rt[:, :, part].to_list() == [[inner[part] for inner in row] for row in rows]
    if rows:
        index = [random.randrange(-len(rows), len(rows)) for _ in range(5)]
        assert rt[tensor(index)].to_list() == rt[index].to_list() == [rows[i] for i in index]
        assert listed(rt[-1, part]) == rows[-1][part]
        assert rt[rt.row_lengths() > 1].to_list() == [row for row in rows if len(row) > 1]


@given(ragged_lists, st.integers(0, 3))
def test_reductions_along_any_dimension(drawn, dim):
    rows, rank = drawn
    rt, dim = build(*drawn), min(dim, rank)
    for name, reduce in (("sum", sum), ("mean", lambda xs: sum(xs) / len(xs)), ("max", max)):
        got, want = listed(getattr(rt, name)(dim)), reduce_lists(reduce, rows, dim, rank)
        assert each_number(lambda x: round(x, 9), got) == each_number(lambda x: round(x, 9), want)
    padded = rt.to_padded(-math.inf)
    assert_close(rt.softmax(dim - rank - 1).flat_values, padded.softmax(dim)[padded.isfinite()])


@given(ragged_lists, st.data())
def test_concatenation(drawn, data):
    rows, rank = drawn
    others = data.draw(st.lists(nested(rank - 1), min_size=len(rows), max_size=len(rows)))
    pair = [build(rows, rank), build(others, rank)]
    assert RaggedTensor.cat(pair).to_list() == rows + others
    assert RaggedTensor.cat(pair, 1).to_list() == [a + b for a, b in zip(rows, others, strict=True)]
    if rank > 1:
        assert RaggedTensor.cat(pair[:1] * 2, 2).to_list() == [[x + x for x in row] for row in rows]


@given(ragged_lists)
def test_arithmetic(drawn):
    rows, rank = drawn
    rt = build(*drawn)
    assert (1 - 2 * abs(-rt) ** 2 + build(*drawn) / 4).to_list() == each_number(
        lambda x: 1 - 2 * x * x + x / 4, rows
    )
    by_row = torch.arange(len(rows)).view(-1, *[1] * rank)
    assert (by_row - rt).to_list() == [
        each_number(lambda x, i=i: i - x, row) for i, row in enumerate(rows)
    ]


@given(nested(1))
def test_padding_both_ways(rows):
    longest = max(map(len, rows), default=0)
    padded = build(rows, 1).to_padded(9)
    assert padded.tolist() == [row + [9] * (longest - len(row)) for row in rows]
    assert RaggedTensor.from_padded(padded, [len(row) for row in rows]).to_list() == rows
    assert RaggedTensor.from_padded(padded, padding_value=9).to_list() == rows
    assert RaggedTensor.from_padded(padded).to_list() == padded.tolist()


def test_integers_are_padded_exactly():
    assert RaggedTensor.from_list([[1], []]).to_padded(2**62 + 1).tolist() == [[1], [2**62 + 1]]


def test_dense_inner_dimensions():
    rt = RaggedTensor.from_list([[[1.0, 2.0], [3.0, 4.0]], [], [[5.0, 6.0]]], ragged_rank=1)
    assert rt.shape == (3, None, 2) and rt.to_padded().shape == (3, 2, 2)
    assert rt.sum(1).tolist() == [[4, 6], [0, 0], [5, 6]] and rt.max(-1).to_list() == [
        [2, 4],
        [],
        [6],
    ]
    assert (rt * tensor([1, -1]))[:, :, 1].to_list() == [[-2, -4], [], [-6]]
    assert RaggedTensor.cat([rt, rt], 2).shape == (3, None, 4)
    assert RaggedTensor.from_list(list(rt)).to_list() == rt.to_list()


OPERATIONS = {
    **{
        f"{name}({dim})": lambda rt, n=name, d=dim: getattr(rt, n)(d % (rt.ragged_rank + 2))
        for name in ("sum", "mean", "max", "softmax")
        for dim in (0, 1, -2, -1)
    },
    "padding": lambda rt: RaggedTensor.from_padded(rt.to_padded(), rt.row_lengths()),
    "rows": lambda rt: RaggedTensor.cat([rt[tensor([2, 0, 2])], rt[:, 1:] * 2], 1)[1:],
    "broadcast": lambda rt: rt * rt + rt.flat_values[:3].view(3, *[1] * rt.ragged_rank, 2),
    "map_rows": lambda rt: tsg.map_rows(lambda row: row * row, rt),
    "one part": lambda rt: tsg.ragged_tensor_to_variant(rt)[2],
}


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("name", OPERATIONS)
def test_gradcheck(rank, name):
    splits = [tensor(level) for level in ([0, 3, 3, 5], [0, 2, 2, 3, 4, 6], [0, 1, 3, 3, 4, 5, 7])][
        :rank
    ]

    def function(values):
        result = OPERATIONS[name](RaggedTensor.from_nested_row_splits(values, splits))
        return getattr(result, "flat_values", result)

    assert gradcheck(
        function, torch.randn(int(splits[-1][-1]), 2, dtype=torch.float64, requires_grad=True)
    )


@pytest.mark.parametrize(("name", "want"), [("sum", [1, 1, 1]), ("mean", [0.5, 0.5, 1])])
def test_gradients_of_reductions(name, want):
    values = torch.ones(3, requires_grad=True)
    getattr(RaggedTensor.from_row_splits(values, [0, 2, 2, 3]), name)(1).sum().backward()
    assert values.grad.tolist() == want


@both_modes
def test_an_unpooled_lookup(fused):
    weight, ids = five_rows(fused=fused).weight, RaggedTensor.from_list([[1, 1], [], [3]])
    rows = tsg.gather(weight, ids)
    rows.flat_values.sum().backward()
    gradient = tsg.IndexedSlices.from_grad(weight)
    assert rows.row_splits.tolist() == [0, 2, 2, 3] and flat(rows.flat_values) == [2, 2, 4]
    assert weight.grad.is_sparse and (gradient.indices.tolist(), flat(gradient.values)) == (
        [1, 3],
        [2, 1],
    )


def test_equal_rows_built_apart():
    first, second = RaggedTensor.from_list([[1, 2], [3]]), RaggedTensor.from_list([[1], [2, 3]])
    assert (first + RaggedTensor.from_list([[10, 20], [30]])).to_list() == [[11, 22], [33]]
    with pytest.raises(ValueError, match=r"row_splits\[1\] is 2 in one ragged tensor and 1"):
        first + second


def test_torch_nested_shares_memory_and_gradients():
    values = torch.randn(3, 2, requires_grad=True)
    rt = RaggedTensor.from_row_splits(values, [0, 2, 2, 3])
    back = RaggedTensor.from_nested(rt.to_nested())
    back.mean(1).sum().backward()
    assert back.flat_values.data_ptr() == values.data_ptr() and back.row_splits is rt.row_splits
    assert values.grad[:, 0].tolist() == [0.5, 0.5, 1]


@pytest.mark.cpu_only
def test_through_data_loader_workers():
    rows = [[1, 2], [], [3], [4]]
    loader = torch.utils.data.DataLoader(rows, 2, num_workers=1, collate_fn=RaggedTensor.from_list)
    assert [batch.to_list() for batch in loader] == [rows[:2], rows[2:]]


@pytest.mark.cpu_only
def test_a_data_loader_pins_every_tensor(monkeypatch):
    pinned = []
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda t: pinned.append(t.tolist()) or t)
    result = torch.utils.data._utils.pin_memory.pin_memory([RaggedTensor.from_list([[[5]], []])])
    assert result[0].to_list() == [[[5]], []] and sorted(pinned) == [[0, 1], [0, 1, 1], [5]]


def test_repr_is_short():
    assert repr(RaggedTensor.from_list([[1.5], []], device="cpu")) == (
        "RaggedTensor([[1.5], []], shape=(2, None), dtype=torch.float32)"
    )
    assert len(repr(RaggedTensor.from_padded(torch.ones(1000, 1000)))) < 300


@pytest.mark.parametrize(
    ("splits", "message"),
    [
        ([], "row_splits is empty"),
        ([0, 2, 1, 3], r"row_splits\[2\] = 1 is below the 2"),
        ([1, 3], r"row_splits\[0\] = 1"),
        ([0, 2], r"row_splits\[1\] = 2 ends short of the number of values, 3"),
        ([0, 4], r"row_splits\[1\] = 4 is past"),
        ([0.0, 3.0], "row_splits is float32"),
    ],
)
def test_bad_row_splits(splits, message):
    for values in (torch.ones(3), RaggedTensor.from_list([[1], [], []])):
        with pytest.raises(ValueError, match=message):
            RaggedTensor.from_row_splits(values, splits)


@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (lambda rt: rt[2], IndexError, "row 2 is outside"),
        (lambda rt: rt[tensor([0, -3])], IndexError, r"index\[1\] = -3"),
        (lambda rt: rt[:, [0]], IndexError, "only a slice"),
        (lambda rt: rt.sum(2), IndexError, "dim is 2"),
        (lambda rt: rt + torch.ones(2), ValueError, "sizes 1 and 2"),
        (lambda rt: rt.with_flat_values(torch.ones(4)), ValueError, r"shape \[4\]"),
        (lambda rt: rt.to_padded(length=1), IndexError, r"row_lengths\[0\] = 2"),
        (lambda rt: rt.from_row_lengths(rt.values, [4, -1]), ValueError, r"row_lengths\[1\] = -1"),
        (lambda rt: rt.from_list([[1], 2]), ValueError, "item 1 at depth 1 is 2"),
        (
            lambda rt: rt.from_nested_row_splits(rt.values[:0], [[0]] * 65),
            ValueError,
            "ragged rank is 65",
        ),
    ],
)
def test_other_bad_input(action, error, message):
    with pytest.raises(error, match=message):
        action(RaggedTensor.from_list([[1.0, 2.0], [3.0]]))


def test_both_classes_load_without_running_pickled_code(tmp_path):
    slices = tsg.IndexedSlices(tensor([1]), torch.ones(1), [2])
    torch.save([RaggedTensor.from_list([[1], []]), slices], tmp_path / "saved.pt")
    rt, slices = torch.load(tmp_path / "saved.pt", weights_only=True)
    assert rt.to_list() == [[1], []] and slices.to_dense().tolist() == [0, 1]
