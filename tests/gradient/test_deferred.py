"""Tests how the deferred gradient of a fused table works with the rest of torch."""

import functools
import pickle

import numpy as np
import pytest
import torch
from helpers import both_modes, five_rows, flat, same_bits, snapshot
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torch_sparsegrad as tsg
from torch_sparsegrad._base import memory

IDS = [[1, 1, 3]]


def with_gradient(fused=True):
    table = five_rows(mode="sum", fused=fused)
    table(torch.tensor(IDS)).backward()
    return table


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("lookups", [1, 2])
@pytest.mark.parametrize("width", [1, 20])
@pytest.mark.parametrize(
    "optimizer_type",
    [functools.partial(tsg.optim.FTRL, warm_start=True), tsg.optim.Adagrad],
    ids=["FTRL", "Adagrad"],
)
def test_fused_and_unfused_have_the_same_bits(dtype, lookups, width, optimizer_type):
    results = []
    for fused in (False, True):
        torch.manual_seed(0)
        table = tsg.nn.EmbeddingBag(500, width, fused=fused, dtype=dtype)
        optimizer = optimizer_type(table.parameters(), lr=0.1)
        for _ in range(3):
            for _ in range(lookups):
                table((torch.rand(2000, 30) ** 6 * 500).long()).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        results.append(snapshot(optimizer))
    assert same_bits(*results)


@pytest.mark.parametrize("in_collection", [False, True])
def test_a_table_that_is_looked_up_twice_stays_fused(in_collection):
    table, first, second = five_rows(mode="sum", fused=True), torch.tensor(IDS), torch.tensor([[3]])
    optimizer = tsg.optim.Adagrad(table.parameters(), lr=1, initial_accumulator_value=12)
    if in_collection:
        both = tsg.nn.EmbeddingBagCollection({"t": table}, {"x": "t", "y": "t"})
        sum(both({"x": first, "y": second}).values()).backward()
    else:
        (table(first) + table(second)).backward()
    with torch.profiler.profile() as profile:
        optimizer.step()
    ours = [event.name for event in profile.events() if event.name.startswith("torch_sparsegrad")]
    assert ours == ["torch_sparsegrad::_update_"]
    assert flat(table.weight) == [1, 1.5, 3, 3.5, 5]


@pytest.mark.parametrize("order", ["together", "fused first", "fused last"])
@pytest.mark.parametrize("other", ["sparse", "dense"])
def test_added_to_another_gradient(order, other):
    table = five_rows(mode="sum", fused=True)
    weight = table.weight
    losses = [table(torch.tensor(IDS)).sum()]
    losses.append(
        tsg.gather(weight, torch.tensor(0)).sum() if other == "sparse" else weight[0].sum()
    )
    for loss in {"together": [sum(losses)], "fused first": losses, "fused last": losses[::-1]}[
        order
    ]:
        loss.backward()
    assert flat(weight.grad) == [1, 2, 0, 1, 0]
    if order != "fused first":
        assert type(weight.grad) is torch.Tensor and weight.grad.is_sparse == (other == "sparse")
    tsg.optim.Adagrad([weight], lr=0.5).step()
    assert flat(weight) == [0.5, 1.5, 3, 3.5, 5]


def in_a_collection(table, ids, offsets, weights):
    collection = tsg.nn.EmbeddingBagCollection({"t": table})
    return collection({"t": ids}, {"t": offsets}, {"t": weights})["t"]


def sharded(table, *inputs):
    twin = tsg.distributed.ShardedEmbeddingBag(5, 1, mode="sum", fused=table.fused)
    twin.weight = table.weight
    return twin(*inputs)


READERS = {
    "module": lambda table, *inputs: table(*inputs),
    "collection": in_a_collection,
    "sharded": sharded,
    "compiled": lambda table, *inputs: torch.compile(table, backend="aot_eager")(*inputs),
    "op": lambda table, *inputs: torch.ops.torch_sparsegrad.embedding_bag(table.weight, *inputs),
    "gather": lambda table, ids, *_: tsg.gather(table.weight, ids),
    "segments": lambda table, *inputs: tsg.sparse_segment_mean(table.weight, *inputs[:2]),
}


@both_modes
@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("when", ["before backward", "after it"])
@pytest.mark.cpu_only
def test_a_refilled_input_buffer(fused, reader, when):
    torch.compiler.reset()
    table = five_rows(mode="sum", fused=fused)
    buffers = [np.array([1, 3]), np.array([0, 1]), np.ones(2, np.float32)]
    loss = READERS[reader](table, *map(torch.from_numpy, buffers)).sum()
    if when == "after it":
        loss.backward()
    for buffer in buffers:
        buffer[:] = 0
    if when == "before backward":
        loss.backward()
    assert flat(table.weight.grad) == [0, 1, 0, 1, 0]


@pytest.mark.parametrize("write", ["in place", ".data", "NumPy, made before", "NumPy, made after"])
@pytest.mark.cpu_only
def test_a_reused_output_gradient(write):
    table, grad = five_rows(mode="sum", fused=True), torch.ones(1, 1)
    array = grad.numpy() if write == "NumPy, made before" else None
    table(torch.tensor(IDS)).backward(grad)
    target = (
        grad.numpy() if write == "NumPy, made after" else grad.data if write == ".data" else grad
    )
    (target if array is None else array)[:] = 9
    assert grad.item() == 9 and flat(table.weight.grad) == [0, 2, 0, 1, 0]


def test_an_output_gradient_that_is_another_parameters_too(device):
    gradients = []
    for fused in (False, True):
        table, bias = tsg.nn.EmbeddingBag(5, 3, fused=fused), torch.zeros(6, requires_grad=True)
        optimizer, scaler = tsg.optim.SGD([table.weight, bias]), torch.amp.GradScaler(device, 1024)
        out = table(torch.tensor([[1], [3]])) + bias.view(2, 3)
        scaler.scale((out * 2).sum()).backward()
        scaler.unscale_(optimizer)
        gradients.append([flat(table.weight.grad), flat(bias.grad)])
    assert gradients[0] == gradients[1]


def assign_data(gradient, values):
    gradient.data = values
    return gradient


# Each use is applied to a deferred gradient and to a dense one. The results must be equal, and so
# must the gradients afterwards.
USES = {
    "assigning .data": lambda g: assign_data(g, g.data / 4),
    "scaling .data": lambda g: g.data.mul_(3),
    "isnan": lambda g: torch.isnan(g.mul_(1).add_(g * 0)).nonzero(),
    "isfinite": torch.isfinite,
    "a logger": lambda g: (g.values() if g.is_sparse else g).flatten().nan_to_num().max(),
    "a histogram": lambda g: g.detach().clone().reshape(-1).nan_to_num().cpu().histc(4),
    "a row": lambda g: g[7].tolist()[0],
    "NumPy": lambda g: torch.tensor(g.cpu().numpy(), device=g.device),
    "a mask": lambda g: g * torch.arange(10)[:, None],
    "a scalar first": lambda g: torch.tensor(2.0) * g,
    "adding a number": lambda g: g + 1,
    "subtracting": lambda g: g.sub_(g / 4),
    "from a dense one": lambda g: torch.ones(10, 2).sub_(g, alpha=2) - g,
    "broadcasting": lambda g: torch.ones(3, 10, 2).add_(g),
    "a column's norm": lambda g: g.nan_to_num_().norm(dim=0),
    "the least element": lambda g: torch.linalg.vector_norm(g.nan_to_num_(), -torch.inf),
    "clamping": lambda g: g.clamp_(min=-1).clamp_max_(0.5),
    "integers": lambda g: g.nan_to_num_().long(),
    "two sparse dimensions": lambda g: g.to_sparse(2).indices(),
    "a running total": lambda g: sum([g] * 100, g),
    "pickling a view": lambda g: pickle.loads(pickle.dumps(g.t())),
}


def with_a_nan(**kind):
    table = tsg.nn.EmbeddingBag(10, 2, mode="sum", **kind)
    table(torch.tensor([[4, 7, 7]])).backward(torch.tensor([[-1.5, torch.nan]]))
    return table


@pytest.mark.parametrize("use", USES)
def test_it_acts_as_a_dense_gradient(use):
    results = []
    for table in (with_a_nan(fused=True), with_a_nan(sparse=False)):
        result = USES[use](table.weight.grad)
        results.append([torch.as_tensor(result).to_dense(), table.weight.grad.to_dense()])
    assert_close(*results, equal_nan=True)


def stale_view(gradient):
    view = gradient.view(-1)
    gradient.mul_(1)
    return view.sum()


@pytest.mark.parametrize(
    "use",
    [
        lambda g: g.__setitem__(4, 0),
        lambda g: g.__setitem__(torch.tensor([4]), 0),
        lambda g: g.view(-1)[2:].mul_(2),
        lambda g: g.t().data.zero_(),
        lambda g: g.clamp_(min=0.5),
        lambda g: g.add_(1),
        lambda g: g.mul_(torch.ones(10, 1)),
        lambda g: torch.mul(g, 2, out=g),
        lambda g: assign_data(g, torch.ones(10, 2)),
        lambda g: assign_data(torch.ones(10, 2), g),
        lambda g: g.apply_(abs),
        torch.from_dlpack,
        stale_view,
    ],
)
def test_a_write_that_it_cannot_follow_is_refused(use):
    table = with_a_nan(fused=True)
    before = table.weight.grad.to_dense()
    with pytest.raises(RuntimeError, match=r"to_dense\(\), or build it with fused=False"):
        use(table.weight.grad)
    assert_close(table.weight.grad.to_dense(), before, equal_nan=True)


def test_reading_it_does_not_make_absent_rows_train():
    table = with_gradient()
    assert table.weight.grad.flatten().max() == 2
    tsg.optim.FTRL(table.parameters(), warm_start=False).step()
    assert flat(table.weight)[::2] == [1, 3, 5]


@pytest.mark.cpu_only
def test_sharing_memory_with_a_pending_gradient():
    table = with_gradient().share_memory()
    assert table.weight.is_shared() and flat(table.weight.grad) == [0, 2, 0, 1, 0]


@pytest.mark.parametrize("foreach", [False, True])
def test_torchs_sgd_takes_it(foreach):
    table = with_gradient()
    optimizer = torch.optim.SGD(table.parameters(), lr=1, momentum=0.5, foreach=foreach)
    for _ in range(2):
        optimizer.step()
    assert flat(table.weight) == [1, -3, 3, 1.5, 5]


@pytest.mark.parametrize("foreach", [False, True])
def test_torchs_clipping_and_zeroing(foreach):
    table = with_gradient()
    kept = table.weight.grad.clone()
    norm = torch.nn.utils.clip_grad_norm_(table.parameters(), 1, foreach=foreach or None)
    assert norm.item() == pytest.approx(5**0.5)
    torch.nn.utils.clip_grad_value_(table.parameters(), 0.5, foreach=foreach)
    assert flat(table.weight.grad) == pytest.approx([0, 0.5, 0, 0.447214, 0], abs=1e-6)
    torch.optim.SGD(table.parameters(), foreach=foreach).zero_grad(set_to_none=False)
    assert flat(table.weight.grad) == [0] * 5 and flat(kept) == [0, 2, 0, 1, 0]


def test_scaling_leaves_the_output_gradient_alone():
    table, grad = five_rows(mode="sum", fused=True), torch.ones(1, 1)
    table(torch.tensor(IDS)).backward(grad)
    assert flat(-table.weight.grad * 2) == [0, -4, 0, -2, 0]
    table.weight.grad.div_(2)
    assert flat(table.weight.grad) == [0, 1, 0, 0.5, 0] and grad.item() == 1


def test_module_to_with_a_pending_gradient():
    table = with_gradient().double()
    tsg.optim.Adagrad(table.parameters(), lr=0.5).step()
    assert flat(table.weight) == pytest.approx([1, 1.5, 3, 3.5, 5])


def test_anomaly_mode_finds_a_nan_without_a_dense_copy():
    table = tsg.nn.EmbeddingBag.from_pretrained(
        torch.ones(1, 1).expand(2**40, 1), freeze=False, fused=True
    )
    with torch.autograd.set_detect_anomaly(True), pytest.raises(RuntimeError, match="returned nan"):
        table(torch.tensor(IDS)).backward(torch.full((1, 1), torch.nan))


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(reentrant):
    table, scale = five_rows(mode="sum", fused=True), torch.tensor(2.0, requires_grad=True)
    checkpoint(lambda s: table(torch.tensor(IDS)) * s, scale, use_reentrant=reentrant).backward()
    assert flat(table.weight.grad) == [0, 4, 0, 2, 0]


def test_a_table_with_unusual_strides():
    table = tsg.nn.EmbeddingBag.from_pretrained(torch.ones(2, 3).t(), freeze=False, fused=True)
    table(torch.tensor([[1]])).backward(torch.tensor([[1.0, -1.0]]))
    tsg.optim.Adagrad(table.parameters(), lr=0.5).step()
    assert table.weight.tolist() == [[1, 1], [0.5, 1.5], [1, 1]]


class OwnAdamW(torch.optim.AdamW):
    pass


@pytest.mark.parametrize(
    "optimizer",
    [
        *(torch.optim.AdamW, torch.optim.SparseAdam, torch.optim.RMSprop, OwnAdamW),
        functools.partial(torch.optim.SGD, fused=True),
    ],
)
@pytest.mark.parametrize("closure", [None, "positional", "by name"])
def test_torchs_optimizers_are_told_what_to_do(optimizer, closure):
    table = five_rows(fused=True)
    step = optimizer(table.parameters()).step

    def backward():
        table(torch.tensor(IDS)).backward()

    with pytest.raises(RuntimeError, match=r"tsg.optim.SparseAdam.* or fused=False"):
        if closure is None:
            backward(), step()
        else:
            step(backward) if closure == "positional" else step(closure=backward)
    assert flat(table.weight) == [1, 2, 3, 4, 5]


class Lion(torch.optim.Optimizer):
    """Decays the weights before it reads the gradient, as other libraries' optimizers do."""

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            momentum = self.state[parameter].setdefault("momentum", torch.zeros_like(parameter))
            parameter.mul_(0.5).sub_(momentum.lerp_(parameter.grad, 0.1).sign())


def test_another_librarys_optimizer_finishes_its_step():
    tables = five_rows(fused=True), five_rows(sparse=False)
    for table in tables:
        table(torch.tensor(IDS)).backward()
        Lion(table.parameters(), {}).step()
    assert flat(tables[0].weight) == flat(tables[1].weight) == [0.5, 0, 1.5, 1, 2.5]


@pytest.mark.parametrize(("dims", "values"), [((0, 1), 1), ((0,), 4), ((1,), 3)])
def test_a_broadcast_gradient_is_copied_without_its_repeats(monkeypatch, dims, values):
    monkeypatch.setattr(memory, "_lazy_copy", lambda tensor: None)  # as on a GPU
    table = tsg.nn.EmbeddingBag(3, 4, mode="sum", fused=True)
    total = table(torch.arange(3)[:, None]).sum(dims, keepdim=True)
    total.backward(seed := torch.arange(1.0, values + 1).view(total.shape))
    expected = table.weight.detach() - seed
    seed.zero_()
    assert table.weight.grad.ledger.terms[0].grad.untyped_storage().nbytes() == 4 * values
    tsg.optim.SGD(table.parameters(), lr=1).step()
    assert torch.equal(table.weight, expected)
