"""Compares every kind of table with a stock table under torch's module tools, on 1 and 2 ranks.

Each cell (a tool, a kind and a world size) must give the stock table's result, or raise the error
that REFUSED lists for it. To add a kind of table, add a line to KINDS. All ranks train on the same
examples, so that the average of their gradients equals a single process's gradient.
"""

import copy
import fnmatch
import itertools
import os
import re
from functools import partial

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torch_sparsegrad as tsg

pytestmark = pytest.mark.cpu_only
ROWS, WIDTH = 64, 4


def bag(**options):
    return tsg.nn.EmbeddingBag(ROWS, WIDTH, mode="sum", **options)


def hashed():
    return tsg.nn.HashEmbeddingBag(2 * ROWS, WIDTH, init_std=0, mode="sum", fused=True)


def stack_of_two(make):
    """Returns a stack in which the table that is read shares its Parameter with another table."""
    return tsg.nn.EmbeddingStack({"other": make(), "t": make()}, {"t": "t"})


KINDS = {
    "dense": lambda: bag(sparse=False),
    "sparse": bag,
    "fused": lambda: bag(fused=True),
    "replicated": lambda: bag(fused=True),
    "unpooled": lambda: tsg.nn.Embedding(ROWS, WIDTH, fused=True),
    "built as shards": lambda: tsg.distributed.ShardedEmbeddingBag(
        ROWS, WIDTH, mode="sum", fused=True
    ),
    "hash": hashed,
    "collection": lambda: tsg.nn.EmbeddingBagCollection({"t": bag(fused=True)}),
    "hash in a collection": lambda: tsg.nn.EmbeddingBagCollection({"t": hashed()}),
    "stack": lambda: tsg.nn.EmbeddingStack({"t": bag(fused=True)}),
    "stack of two": lambda: stack_of_two(partial(bag, fused=True)),
    "hash in a stack": lambda: stack_of_two(hashed),
    "hash, unpooled": lambda: tsg.nn.HashEmbedding(2 * ROWS, WIDTH, init_std=0, fused=True),
}


class Net(nn.Module):
    """Holds one or two tables and a dense layer. Rows start as zeros, like a hash table's here."""

    def __init__(self, kind, count):
        super().__init__()
        make = KINDS.get(kind, lambda: nn.EmbeddingBag(ROWS, WIDTH, mode="sum"))
        self.kind, self.holders = kind, nn.ModuleList(make() for _ in range(count))
        self.head = nn.Linear(WIDTH, 1)
        with torch.no_grad():
            self.head.weight.copy_(torch.linspace(0.5, 1, WIDTH))
            self.head.bias.zero_()
            for i in range(count):
                self.table(i).weight.zero_()

    def table(self, i=0):
        return (
            self.holders[i].tables["t"] if hasattr(self.holders[i], "tables") else self.holders[i]
        )

    def rows(self, ids, i=0):
        holder = self.holders[i]
        out = holder({"t": ids}) if hasattr(holder, "tables") else holder(ids)
        out = out["t"] if isinstance(out, dict) else out
        return out.sum(1) if out.dim() == 3 else out

    def forward(self, ids, reentrant=None):
        def score(ids, one):
            pooled = [self.rows((ids + i) % ROWS, i) for i in range(len(self.holders))]
            return self.head(sum(pooled) * one)

        one = torch.ones((), requires_grad=True)
        if reentrant is None:
            return score(ids, one)
        return checkpoint(score, ids, one, use_reentrant=reentrant)


def built(kind, count=1, before_sharding=lambda model: None):
    before_sharding(model := Net(kind, count))
    is_sharded = kind not in ("stock", "replicated") and dist.get_world_size() > 1
    return tsg.distributed.shard(model) if is_sharded else model


def batch(step):
    return (torch.arange(12).view(4, 3) * 7 + 5 * step) % ROWS


def train(model, before_step=lambda: None, after_step=lambda: None, **options):
    is_stock = model.kind == "stock"
    optimizer = (torch.optim if is_stock else tsg.optim).SGD(model.parameters(), lr=0.02)
    parallel = model if is_stock else tsg.distributed.data_parallel(model)
    for step in range(3):
        (parallel(batch(step), **options) - 1).square().sum().backward()
        before_step()
        optimizer.step()
        optimizer.zero_grad()
        after_step()
    return model


@torch.no_grad()
def seen(model):
    """Returns every row of the first table, and the dense layer's weight."""
    return model.rows(torch.arange(ROWS)[:, None]), model.head.weight.clone()


def averaged_model(kind, use_buffers=False):
    average = torch.optim.swa_utils.AveragedModel(model := built(kind), use_buffers=use_buffers)
    train(model, after_step=lambda: average.update_parameters(model))
    return seen(average.module)


def averaged_buffers(kind):
    return averaged_model(kind, use_buffers=True)


def ema_through_state_dicts(kind):
    average = copy.deepcopy(model := built(kind))

    def update():
        new = model.state_dict()
        for name, old in average.state_dict().items():
            old.copy_(old.lerp(new[name], 0.25) if old.is_floating_point() else new[name])

    train(model, after_step=update)
    return seen(average)


def reentrant_checkpoint(kind):
    return seen(train(built(kind), reentrant=True))


def other_checkpoint(kind):
    return seen(train(built(kind), reentrant=False))


def functional_call(kind):
    model = train(built(kind))
    doubled = {name: 2 * p.detach() for name, p in model.named_parameters()}
    with torch.no_grad():
        return torch.func.functional_call(model, doubled, batch(1)), seen(model)


def functional_step(kind):
    model = train(built(kind))
    own = {name: (2 * p.detach()).requires_grad_() for name, p in model.named_parameters()}
    loss = torch.func.functional_call(model, own, batch(1)).square().sum()
    gradients = torch.autograd.grad(loss, list(own.values()))
    own = {n: p - 0.01 * g.to_dense() for (n, p), g in zip(own.items(), gradients, strict=True)}
    with torch.no_grad():
        return torch.func.functional_call(model, own, batch(1))


def share_memory(kind):
    """Trains in a forked worker, except on 2 ranks, where a worker could not join collectives."""
    model = built(kind).share_memory()
    if dist.get_world_size() > 1:
        return seen(train(model))
    if (worker := os.fork()) == 0:
        try:
            model(batch(0)).sum().backward()
            tsg.optim.SGD(model.parameters(), lr=0.02).step()
        finally:
            os._exit(0)
    os.waitpid(worker, 0)
    return seen(model)


def freezing_the_module(kind):
    model = train(built(kind))
    model.table().requires_grad_(False)
    return seen(train(model))


def freezing_its_parameters(kind):
    model = train(built(kind))
    for parameter in model.table().parameters():
        parameter.requires_grad = False
    return seen(train(model))


def tying(kind):
    def tie(model):
        model.table(1).weight = model.table(0).weight

    return seen(train(built(kind, 2, tie)))


def forward_hook(kind):
    model = built(kind)
    model.table().register_forward_hook(lambda table, inputs, out: 0.5 * out)
    return seen(train(model))


def gradient_hook(kind):
    model = built(kind)
    model.table().weight.register_hook(lambda gradient: 0.5 * gradient)
    return seen(train(model))


def init_constant(kind):
    nn.init.constant_((model := built(kind)).table().weight, 0.125)
    return seen(train(model))


def init_random(kind):
    """Returns, per initialiser, the number of distinct values and whether the std is within 15%."""
    xavier, found = (2 / (ROWS + WIDTH)) ** 0.5, []
    for fill, deviation in (
        (nn.init.normal_, 1),
        (nn.init.uniform_, 12**-0.5),
        (lambda weight: nn.init.trunc_normal_(weight, a=-0.5, b=0.5), 0.284),
        (nn.init.xavier_normal_, xavier),
        (lambda weight: nn.init.xavier_uniform_(weight.data), xavier),
        (lambda weight: nn.init.kaiming_normal_(weight, mode="fan_out"), (2 / ROWS) ** 0.5),
        (lambda weight: weight.data.normal_(0, 0.01), 0.01),
    ):
        model = built(kind)
        torch.manual_seed(0)
        fill(model.table().weight)
        rows = seen(model)[0]
        found.append([len(rows.unique()), abs(float(rows.std()) / deviation - 1) < 0.15])
    return torch.tensor(found)


def init_orthogonal(kind):
    nn.init.orthogonal_((model := built(kind)).table().weight)
    return seen(model)[0].t() @ seen(model)[0]


def clip_norm(kind):
    model = built(kind)
    return seen(train(model, lambda: nn.utils.clip_grad_norm_(model.parameters(), 1.0)))


def clip_value(kind):
    model = built(kind)
    return seen(train(model, lambda: nn.utils.clip_grad_value_(model.parameters(), 1.5)))


TOOLS = [
    *(averaged_model, averaged_buffers, ema_through_state_dicts),
    *(reentrant_checkpoint, other_checkpoint),
    *(functional_call, functional_step, share_memory, freezing_the_module),
    *(freezing_its_parameters, tying, forward_hook, gradient_hook),
    *(init_constant, init_random, init_orthogonal, clip_norm, clip_value),
]
TOOLS = {tool.__name__: tool for tool in TOOLS}

# Maps patterns for "tool/kind/ranks" to the expected error. The first match counts, and None means
# that the cell must give the stock table's result.
REFUSED = {
    "*/replicated/*": None,
    "reentrant_checkpoint/hash*": "pass use_reentrant=False",
    "averaged_buffers/hash*": "with use_buffers=False",
    "ema_through_state_dicts/hash*/1": "use torch.optim.swa_utils.AveragedModel",
    "share_memory/hash*": "Train it in one process, or use tsg.distributed.shard",
    "init_orthogonal/*/2": "initialise the table before you shard it",
    "init_*/hash*": "Pass init_std in place of torch.nn.init",
    "freezing_*/stack of two/*": "Freeze it before you stack it",
    "freezing_*/hash in a stack/*": "Freeze it before you stack it",
    "forward_hook/*stack*": "put the hooks on the stack",
    "gradient_hook/*stack*": r"put the hook on stack.parameter_of",
    "tying/*stack*": "cannot be replaced; copy into it",
    "tying/hash*": "use the one table in both places",
    "tying/built as shards/*": None,  # these tables are tied after sharding, which is allowed
    "tying/*/2": "are tied, but a sharded weight can have no other user",
    "ema_through_state_dicts/*/2": "tsg.distributed.save writes all",
    "functional_step/*/2": "a weight that was swapped for the call",
    "functional_step/built as shards/1": "a weight that was swapped for the call",
    "clip_norm/*/2": "tsg.optim.clip_grad_norm_ clips by the norm over all ranks",
    # torch raises the same errors for its own tables with sparse=True.
    "clip_norm/sparse/1": "SparseCPU" if torch.__version__ < "2.14" else None,
    "clip_value/sparse/*": "SparseCPU",
}

CELLS = [f"{t}/{k}/{world}" for world, t, k in itertools.product((1, 2), TOOLS, KINDS)]


def run_cells(rank, world):
    outcomes = {}
    for name, tool in TOOLS.items():
        want = tool("stock")
        for kind in KINDS:
            try:
                outcomes[f"{name}/{kind}/{world}"] = tool(kind), want
            except Exception as error:
                outcomes[f"{name}/{kind}/{world}"] = f"{type(error).__name__}: {error}", want
    return outcomes


@pytest.fixture(scope="module")
def outcomes():
    """Returns, for each cell, each rank's result paired with the stock table's result."""
    found = {}
    for of_rank in (*on_ranks(1, run_cells), *on_ranks(2, run_cells)):
        for cell, outcome in of_rank.items():
            found.setdefault(cell, []).append(outcome)
    return found


@pytest.mark.parametrize("cell", CELLS)
def test_the_stock_result_or_a_refusal(cell, outcomes):
    refusal = next((words for each, words in REFUSED.items() if fnmatch.fnmatch(cell, each)), None)
    for got, want in outcomes[cell]:
        if refusal:
            assert isinstance(got, str) and re.search(refusal, got), got
        else:
            assert not isinstance(got, str), got
            assert_close(got, want, atol=1e-5, rtol=1e-5)
