"""Python's operators and torch's functions do to a RaggedTensor what they do to a Tensor."""

import copy
import math
import operator

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

from torch_sparsegrad import IndexedSlices, RaggedTensor
from torch_sparsegrad._ragged.torch_functions import _ELEMENTWISE, _ELEMENTWISE_FUNCTIONS

ragged, tensor = RaggedTensor.from_list, torch.tensor
ARITHMETIC = "add sub mul truediv floordiv mod pow and or xor lshift rshift".split()  # noqa: SIM905
COMPARISONS = ["eq", "ne", "lt", "le", "gt", "ge"]


def operands():
    """Yields pairs: an operand of a ragged tensor, and its equivalent for the flat values."""
    by_row = tensor([[2], [9], [3]])
    yield from ((each, each) for each in (2, True, tensor(2)))
    yield from ((each, 2) for each in (np.int64(2), np.uint8(2), np.array(2)))
    yield by_row, tensor([2, 2, 3])
    if by_row.is_cpu:
        yield by_row.numpy(), tensor([2, 2, 3])
    yield ragged([[1, 2], [], [3]]), tensor([1, 2, 3])


@pytest.mark.parametrize("name", ARITHMETIC + COMPARISONS)
def test_binary_operators_in_both_orders(name):
    function, rt = getattr(operator, f"__{name}__"), ragged([[5, 2], [], [3]])
    for given, flat in operands():
        if name == "sub" and given is True:  # torch refuses to subtract a bool
            continue
        for order in (1, -1):
            result = function(*(rt, given)[::order])
            assert_close(result.flat_values, function(*(rt.flat_values, flat)[::order]))
            assert result.row_splits.tolist() == [0, 2, 2, 3]


def test_numpys_scalars_keep_the_type():
    assert (ragged([[5, 6], [7]]) % np.int64(4)).to_list() == [[1, 2], [3]]
    assert (np.float64(0.5) * ragged([[1], [2]])).dtype == torch.float32
    assert (ragged([[True, False]]) & np.bool_(True)).to_list() == [[True, False]]


@pytest.mark.parametrize("name", ARITHMETIC)
def test_augmented_assignment_changes_the_object_and_no_tensor(name):
    values = tensor([5, 2, 3])
    rt = RaggedTensor.from_row_lengths(values, [2, 1])
    assert getattr(operator, f"__i{name}__")(rt, 2) is rt
    assert_close(rt.flat_values, getattr(operator, f"__{name}__")(tensor([5, 2, 3]), 2))
    assert values.tolist() == [5, 2, 3]


@pytest.mark.parametrize("function", [operator.neg, operator.pos, operator.invert, abs])
def test_unary_operators(function):
    assert_close(function(ragged([[-1, 2], [3]])).flat_values, function(tensor([-1, 2, 3])))


def test_protocols():
    rt = ragged([[1, 2], [], [3]])
    assert 3 in rt and 4 not in rt and np.int32(1) in rt
    assert reversed(rt).to_list() == [[3], [], [1, 2]]
    assert ragged([[], [1]]) and not ragged([[0]])
    assert {rt: 1}[rt] == 1 and copy.copy(rt) not in {rt: 1}
    assert operator.eq(rt, None) is operator.eq(tensor([1]), None) is False
    assert copy.deepcopy(rt).to_list() == rt[np.array([0, 1, 2])].to_list() and f"{rt}" == repr(rt)
    next(iter(rt)).zero_()  # rows are views
    assert rt.to_list() == [[0, 0], [], [3]]


@pytest.mark.parametrize(
    "action",
    [
        *(bool, int, float, complex, round, operator.index, math.floor, np.exp),
        lambda rt: rt == rt.to_list(),
        lambda rt: [[1.0, 2.0], [3.0]] != rt,  # noqa: SIM300
        lambda rt: rt < None,
        lambda rt: rt + "1",
        lambda rt: "1" in rt,
        lambda rt: divmod(rt, 2),
        lambda rt: f"{rt:.2f}",
        lambda rt: operator.setitem(rt, 0, 1),
        lambda rt: operator.delitem(rt, 0),
        lambda rt: max(rt, rt),
        lambda rt: torch.ones(2, 2) @ rt,
        lambda rt: torch.ones(2, 1).add_(rt),
        lambda rt: torch.exp(rt, out=torch.ones(3)),
        lambda rt: torch.where(rt > 0),
        lambda rt: torch.max(rt, 0),
        lambda rt: torch.equal(rt, rt),
        lambda rt: torch.sum(rt),
        lambda rt: torch.stack([rt, rt], 1),
        torch.sort,
    ],
)
def test_the_rest_raises(action):
    with pytest.raises((TypeError, RuntimeError)):
        action(ragged([[1.0, 2.0], [3.0]]))


def test_every_listed_name_is_a_function_of_torch():
    owners = torch, torch.special, functional
    assert [n for n in _ELEMENTWISE.split() if not any(hasattr(o, n) for o in owners)] == []


@pytest.mark.filterwarnings("ignore")
def test_every_elementwise_function_equals_the_dense_one():
    floats, checked = torch.rand(3, 2, 4), set()
    calls = [[floats] * n for n in (1, 2, 3)] + [[(floats * 5).long() + 1] * n for n in (1, 2)]
    calls += [
        [floats, 0.5],
        [floats, 3],
        [floats, 0.5, 2.0],
        [floats, 0.5, True],
        [floats, floats > 0.5, 2.0],
    ]
    methods = {getattr(torch.Tensor, name, None) for name in _ELEMENTWISE.split()}
    functions = [f for f in _ELEMENTWISE_FUNCTIONS if f not in {*methods, torch.empty_like}]
    for function in functions:
        for dense in calls:
            try:
                torch.manual_seed(0)
                want = function(*dense)
            except Exception:  # the function does not take these arguments
                continue
            given = [RaggedTensor.from_padded(x) if torch.is_tensor(x) else x for x in dense]
            torch.manual_seed(0)
            assert_close(function(*given).to_padded(), want, equal_nan=True, msg=str(function))
            checked.add(function)
            break
    assert checked == set(functions)


def test_functions_that_are_elementwise_in_some_forms():
    rt = ragged([[1, 5], [3]])
    assert torch.max(rt, tensor(2)).to_list() == [[2, 5], [3]]
    assert torch.min(rt, other=6 - rt).to_list() == [[1, 1], [3]]
    assert torch.isin(rt, tensor([3, 1])).to_list() == [[True, False], [True]]


def test_three_operands_broadcast():
    deep, shallow = ragged([[[1, 2], [3]], [[4]]]), ragged([[True, False], [False]])
    result = torch.where(shallow[..., None], deep, tensor([[[10]], [[20]]]))
    assert result.to_list() == [[[1, 2], [10]], [[20]]]
    assert torch.clamp(deep, min=tensor(2), max=deep * 0 + 3).to_list() == [[[2, 2], [3]], [[3]]]


@pytest.mark.parametrize("rank", [1, 2])
@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Linear(4, 3),
        lambda: nn.LayerNorm(4),
        lambda: nn.RMSNorm(4),
        lambda: nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.GLU(), nn.ReLU(inplace=True)),
        lambda: nn.Dropout(0.5),
        lambda: nn.Softmax(-1),
        lambda: lambda x: functional.normalize(x, dim=-1),
        lambda: lambda x: x @ torch.ones(4, 2),
    ],
)
def test_layers_on_the_last_dimension(make, rank):
    values, layer = torch.randn(5, 4, requires_grad=True), make()
    splits = [tensor([0, 1, 3]), tensor([0, 4, 4, 5])][-rank:]
    torch.manual_seed(1)
    result = layer(RaggedTensor(values, splits))
    torch.manual_seed(1)
    want = layer(values)
    assert result.nested_row_splits is splits
    assert_close(result.flat_values, want)
    assert_close(*(torch.autograd.grad(y[0, 0], values) for y in (result.flat_values, want)))


@pytest.mark.parametrize(
    "layer",
    [nn.Linear(3, 1), nn.LayerNorm(3), lambda x: x @ torch.ones(3), functional.normalize],
)
def test_a_layer_never_takes_all_rows_for_one_vector(layer):
    with pytest.raises(ValueError, match="has 0 dense ones"):
        layer(ragged([[1.0, 2.0], [3.0]]))


@pytest.mark.parametrize("dtype", [None, torch.int64])
def test_an_empty_row_does_not_round_large_ids(dtype):
    rt = ragged([tensor([16777217]), tensor([])], dtype)
    assert rt.dtype == torch.int64 and rt.to_list() == [[16777217], []]


def test_tensors_go_straight_to_the_type_that_is_asked_for():
    for rows in ([tensor([2**53 + 1]), tensor([2.0])], [[tensor(2**53 + 1)], [tensor(2.0)]]):
        assert ragged(rows, torch.int64).to_list() == [[2**53 + 1], [2]]
    slices = [IndexedSlices(tensor([0] * len(v)).long(), tensor(v)) for v in ([16777217], [])]
    assert (slices[0] + slices[1]).values.tolist() == [16777217]
    padded = tensor([[16777217, 16777216]])
    assert RaggedTensor.from_padded(padded, padding_value=16777216.0).to_list() == [[16777217]]


@pytest.mark.parametrize("name", ["isub", "imul", "itruediv", "ipow"])
@pytest.mark.parametrize("view", [lambda rt: rt, lambda rt: rt[1:]], ids=["whole", "rows"])
@pytest.mark.parametrize("make", [nn.Parameter, torch.Tensor.requires_grad_])
def test_an_update_that_would_miss_the_parameter_is_refused(name, view, make):
    rt = view(RaggedTensor.from_row_lengths(values := make(torch.ones(3)), [2, 1]))
    with torch.no_grad(), pytest.raises(RuntimeError, match=r"a parameter's.* rt.flat_values"):
        getattr(operator, name)(rt, 2)
    assert values.tolist() == [1, 1, 1] and rt.flat_values.eq(1).all()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "rows", [[[0, 1], [2]], [[0, 1], [2, -1]], [[3]] * 40, [[], []], [], [[[1], []], [[2, 0]]]]
)
def test_a_table_is_indexed_by_ragged_ids(rows):
    table, ids = nn.Parameter(torch.arange(8.0).view(4, 2)), ragged(rows)

    def listed(rows, columns):
        if isinstance(rows, int):
            return table[rows, columns].tolist()
        return [listed(each, columns) for each in rows]

    assert table[ids].to_list() == listed(rows, slice(None))
    with torch.device(table.device):  # this mode passes every call through a Python function
        assert table[ids].to_list() == operator.getitem(table, ids).to_list()
    assert table[ids, 1:].to_list() == listed(rows, slice(1, None))
    table[ids].flat_values.sum().backward()
    assert table.grad.sum() == 2 * ids.flat_values.numel()


def test_other_uses_of_a_ragged_index_on_a_tensor_are_refused():
    table, ids = torch.zeros(4, 4), ragged([[0, 1], [2, 3]])
    with pytest.raises(TypeError):
        table[ids] = 1
    with pytest.raises(IndexError, match="ragged mask"):
        table[ids > 0]
    assert not table.any()
