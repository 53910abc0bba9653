"""Forward mode, second derivatives and torch.func: each is right, or refused in our own words."""

import random

import pytest
import torch
from helpers import five_rows, flat, needs_torchscript
from samples import MAKERS, Draw
from torch import func
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

import torch_sparsegrad as tsg

OUR_WORDS = (
    "has no forward-mode derivative|is not differentiable, so a loss|by torch.func; use backward"
    "|cannot run under (vmap|torch.func)|only the table has one|arrives in weight.grad"
)


def forward_mode(f, x, v):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(f(forward_ad.make_dual(x, v))).tangent


def backward_along(f, x, v, create_graph=False):
    x = x if x.requires_grad else x.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(f(x), x, create_graph=create_graph)
    return (gradient.to_dense() * v).sum()


def forward_over_reverse(f, x, v):
    with forward_ad.dual_level():
        scale = forward_ad.make_dual(x.new_ones(()), x.new_ones(()))
        return forward_ad.unpack_dual(backward_along(lambda y: f(y) * scale, x, v)).tangent


def first(f):
    return lambda x, v: (func.grad(f)(x) * v).sum()


# Each mode is an order (1 or 2), and a function for that derivative of `f` at `x`, along `v`.
MODES = {
    "forward": (1, forward_mode),
    "forward, without grad": (1, torch.no_grad()(forward_mode)),
    "forward over reverse": (1, forward_over_reverse),
    "jvp": (1, lambda f, x, v: func.jvp(f, (x,), (v,))[1]),
    "grad": (1, lambda f, x, v: first(f)(x, v)),
    "jacrev": (1, lambda f, x, v: (func.jacrev(f)(x) * v).sum()),
    "vmap of grad": (1, lambda f, x, v: func.vmap(first(f))(x[None], v[None])[0]),
    "grad of grad": (2, lambda f, x, v: first(lambda y: first(f)(y, v))(x, v)),
    "backward of grad": (2, lambda f, x, v: backward_along(lambda y: first(f)(y, v), x, v)),
    "twice": (2, lambda f, x, v: backward_along(lambda y: backward_along(f, y, v, True), x, v)),
}


def right_or_refused(mode, f, x):
    """Checks a derivative against finite differences. Returns False if the package refused it."""
    (order, derivative), v, h = MODES[mode], torch.randn_like(x), 1e-4
    with torch.no_grad():
        low, middle, high = (f(x + step * v) for step in (-h, 0, h))
    want = (high - low) / (2 * h) if order == 1 else (high - 2 * middle + low) / h**2
    try:
        got = derivative(f, x, v)
    except RuntimeError as error:
        with pytest.raises(RuntimeError, match=OUR_WORDS):
            raise error
        return False
    assert_close(got, want, rtol=1e-3, atol=1e-3)
    return True


CONSTANT = ("convert_to_csr", "join_features", "ragged_row_splits", "ragged_take_rows")
CONSTANT += ("ragged_index",)
CONSTANT += ("cross", "find_keys", "find_rows", "fingerprint", "hash_bucket", "to_number")


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "name", [n for n in sorted(MAKERS) if n[0] != "_" and n[-1] != "_" and n not in CONSTANT]
)
@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_every_op(name, mode):
    seed = 2 if name == "gather" else 3  # seed 3 would give gather an integer input
    sample = MAKERS[name](Draw(random.Random(seed), "small", 4, torch.float64))
    leaves, layout = tree_flatten(tree_map_only(torch.Tensor, torch.clone, sample.arguments))
    floats = [i for i, x in enumerate(leaves) if getattr(x, "dtype", None) == torch.float64]
    assert floats
    for at in floats:

        def f(x, at=at):
            arguments = tree_unflatten([*leaves[:at], x, *leaves[at + 1 :]], layout)
            results = tree_leaves(sample.op(**sample.pack(arguments)))
            return (
                sum(each.sin().sum() for each in results if each.is_floating_point())
                + x.sin().sum()
            )

        right_or_refused(mode, f, leaves[at].nan_to_num().contiguous())


IDS = [[1, 1, 4], [0, 2, 1]]


def collection(*size, **kind):
    return tsg.nn.EmbeddingBagCollection({"t": tsg.nn.EmbeddingBag(*size, **kind)})


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("kind", [{"fused": True}, {}, {"sparse": False}], ids=str)
@pytest.mark.parametrize(
    ("build", "of"),
    [
        (tsg.nn.Embedding, "table"),
        *(
            (build, of)
            for build in (tsg.nn.EmbeddingBag, collection, tsg.distributed.ShardedEmbeddingBag)
            for of in ("table", "weights")
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_every_module(build, of, kind, mode):
    module = build(5, 2, dtype=torch.float64, **kind)
    ((name, table),) = module.named_parameters()
    given = {"table": table.detach(), "weights": torch.rand(2, 3, dtype=torch.float64) + 1}

    def f(x):
        now = given | {of: x}
        inputs = [torch.tensor(IDS), None, now["weights"]][: 1 if build is tsg.nn.Embedding else 3]
        if build is collection:
            inputs = [each if each is None else {"t": each} for each in inputs]
        (out,) = tree_leaves(func.functional_call(module, {name: now["table"]}, tuple(inputs)))
        return out.sin().sum() + x.sin().sum()

    was_right = right_or_refused(mode, f, given[of])
    if mode in ("grad", "jacrev", "vmap of grad"):
        assert was_right == (build is not tsg.distributed.ShardedEmbeddingBag)


def test_torch_func_differentiates_a_table():
    table, ids = five_rows(mode="sum", sparse=False), torch.tensor([[1, 1]])
    gradient = func.grad(lambda w: func.functional_call(table, {"weight": w}, ids).sum())
    assert flat(gradient(table.weight.detach())) == [0, 2, 0, 0, 0]


@needs_torchscript
def test_weights_learn_beside_an_unweighted_feature_of_a_frozen_scripted_table():
    table, ids = five_rows(mode="sum").requires_grad_(False), torch.tensor([[1, 4]])
    both = torch.jit.script(tsg.nn.EmbeddingBagCollection({"t": table}, {"a": "t", "b": "t"}))
    weights = torch.ones(1, 2, requires_grad=True)
    both({"a": ids, "b": ids}, None, {"b": weights})["b"].sum().backward()
    assert flat(weights.grad) == [2, 5]


def test_a_tangent_of_a_ragged_sum_is_not_taken_for_zero():
    def total(values):
        return tsg.RaggedTensor.from_row_lengths(values, [3]).sum(1)

    with pytest.raises(RuntimeError, match="ragged_reduce has no forward-mode derivative"):
        func.jvp(total, (torch.ones(3),), (torch.ones(3),))


@pytest.mark.parametrize("read", [torch.Tensor.norm, lambda g: g.to_sparse().to_dense().sum()])
def test_a_penalty_on_a_deferred_gradient_is_not_ignored(read):
    table = five_rows(fused=True)
    loss = table(torch.tensor(IDS)).square().sum()
    (gradient,) = torch.autograd.grad(loss, table.weight, create_graph=True)
    with pytest.raises(RuntimeError, match=r"is not differentiable|fused=False"):
        (loss + read(gradient)).backward()
