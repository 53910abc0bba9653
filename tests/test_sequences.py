"""Runs seeded sequences of ordinary actions on our modules and on a dense stock model.

To add a kind of table, add a line to KINDS. To add an optimizer, add a line to RULES.
"""

import contextlib
import copy
import pickle
import random
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import pytest
import reference
import torch
from interrupts import interrupted
from ranks import on_ranks

import torch_sparsegrad as tsg
from torch_sparsegrad.distributed import ShardedEmbeddingBag, ShardedEmbeddingBagCollection

# The models are float64, but one action takes them through float32.
assert_close = partial(torch.testing.assert_close, rtol=1e-5, atol=1e-5)

ROWS, WIDTH, PADDING = 11, 3, 2
OPTIONS = {"freeze": False, "padding_idx": PADDING}


class Kind(NamedTuple):
    build: object  # makes the module from its rows and its gradient options
    pool: object = lambda module, ids: module(ids)  # returns the sum of each bag's rows
    takes: object = lambda world, gradient: True


def bag(rows, kind=tsg.nn.EmbeddingBag, **gradient):
    return kind.from_pretrained(rows, mode="sum", **OPTIONS, **gradient)


def collection(kind, table_kind, rows, **gradient):
    return kind({"t": bag(rows, table_kind, **gradient)}, {"x": "t", "y": "t"})


def pool_in_two(module, ids):
    return sum(module({"x": ids[:, :1], "y": ids[:, 1:]}).values())


def pool_stack_in_two(module, ids):
    return sum(module({"x": ids[:, :1], "y": ids[:, 1:]}).split(WIDTH, 1))


def hashed(rows, **gradient):
    options = {"mode": "sum", "freeze": False, "padding_key": PADDING}
    return tsg.nn.HashEmbeddingBag.from_items(range(ROWS), rows, **options, **gradient)


KINDS = {
    "bag": Kind(bag),
    "embedding": Kind(
        partial(tsg.nn.Embedding.from_pretrained, **OPTIONS),
        lambda module, ids: (module(ids) * (ids != PADDING)[..., None]).sum(1),
    ),
    "collection": Kind(
        partial(collection, tsg.nn.EmbeddingBagCollection, tsg.nn.EmbeddingBag), pool_in_two
    ),
    "stack": Kind(
        partial(collection, tsg.nn.EmbeddingStack, tsg.nn.EmbeddingBag),
        pool_stack_in_two,
    ),
    "hash": Kind(hashed, takes=lambda world, gradient: world == 1 and "sparse" not in gradient),
    "hash stack": Kind(
        lambda rows, **gradient: tsg.nn.EmbeddingStack(
            {"t": hashed(rows, **gradient)}, {"x": "t", "y": "t"}
        ),
        pool_stack_in_two,
        lambda world, gradient: world == 1 and "sparse" not in gradient,
    ),
    "sharded": Kind(partial(bag, kind=ShardedEmbeddingBag)),
    "sharded collection": Kind(
        partial(collection, ShardedEmbeddingBagCollection, ShardedEmbeddingBag), pool_in_two
    ),
}
GRADIENTS = [{"fused": True}, {"fused": True}, {}, {"sparse": False}]


def ftrl(*tensors, step, initial_accumulator_value, **settings):
    return reference.ftrl(*tensors, **settings)


FTRL = {"l1": 0.01, "warm_start": False, "initial_accumulator_value": 0.1}
# Each rule is our optimizer, its reference formula, its settings, and each slot's per-row shape and
# initial value.
RULES = [
    (tsg.optim.SGD, reference.sgd, {}, []),
    (tsg.optim.Adagrad, reference.adagrad, {"eps": 0.1, "lr_decay": 0.1}, [((WIDTH,), 0)]),
    (tsg.optim.RowwiseAdagrad, reference.rowwise_adagrad, {"eps": 0.1}, [((), 0)]),
    (tsg.optim.SparseAdam, reference.adam, {"eps": 0.1, "betas": (0.8, 0.9)}, [((WIDTH,), 0)] * 2),
    (tsg.optim.FTRL, ftrl, FTRL, [((WIDTH,), 0.1), ((WIDTH,), 0)]),
    (tsg.optim.FTRL, ftrl, FTRL | {"l21": 0.02}, [((WIDTH,), 0.1), ((WIDTH,), 0)]),
]


class Ours(torch.nn.Module):
    def __init__(self, kind, rows, bias, gradient):
        super().__init__()
        self.kind, self.table = kind, KINDS[kind].build(rows.clone(), **gradient)
        self.bias = torch.nn.Parameter(bias.clone())

    def forward(self, *lookups):
        pooled = sum(KINDS[self.kind].pool(self.table, ids) for ids in lookups)
        # The view lets the gradients of the table and the bias share memory.
        return pooled + self.bias.view(2, WIDTH)


class Stock:
    """Wraps torch's dense table, and records the rows that a sparse gradient would contain."""

    def __init__(self, rows, bias, rule, is_dense):
        self.table = torch.nn.EmbeddingBag.from_pretrained(rows.clone(), mode="sum", **OPTIONS)
        self.bias, self.rule, self.is_dense = bias.clone().requires_grad_(), rule, is_dense
        self.named, self.steps = torch.zeros(ROWS, dtype=torch.bool), [0, 0]
        self.slots = [
            [rows.new_full((len(each), *shape), start) for shape, start in rule[3]]
            for each in self.parameters()
        ]

    def parameters(self):
        return [self.bias, self.table.weight]

    def gradients(self):
        return [each.grad for each in self.parameters() if each.grad is not None]

    def __call__(self, *lookups):
        for ids in lookups if torch.is_grad_enabled() else ():
            self.named[ids[ids != PADDING]] = True
        return sum(map(self.table, lookups)) + self.bias

    @torch.no_grad()
    def step(self):
        _, formula, settings, _ = self.rule
        for i, (each, slots) in enumerate(zip(self.parameters(), self.slots, strict=True)):
            if each.grad is not None:
                self.steps[i] += 1
                rows = slice(None) if i == 0 or self.is_dense else self.named
                tensors = [each, *slots]
                results = reference.update_rows(
                    formula, tensors, each.grad[rows], rows, lr=0.1, step=self.steps[i], **settings
                )
                for tensor, result in zip(tensors, results, strict=True):
                    tensor.copy_(result)


class Run:
    """Holds our model and the stock model. Each public method is an action on both."""

    def __init__(self, seed, kind, folder, rank=0, world=1):
        self._random, self._path, self._rank, self._world = random.Random(seed), folder, rank, world
        torch.manual_seed(seed)
        rows, bias = (torch.randn(count, WIDTH, dtype=torch.float64) for count in (ROWS, 2))
        rule, gradient = (
            self._random.choice(RULES),
            self._random.choice([each for each in GRADIENTS if KINDS[kind].takes(world, each)]),
        )
        self._stock, self._saved = Stock(rows, bias, rule, "sparse" in gradient), None
        model = Ours(kind, rows, bias, gradient)
        self._adopt(model, rule[0](model.parameters(), lr=0.1, **rule[2]))

    def _adopt(self, model, optimizer):
        self._model, self._optimizer, self._parallel = model, optimizer, None
        self._parallel = tsg.distributed.data_parallel(model) if self._world > 1 else model
        is_sharded = any(isinstance(each, ShardedEmbeddingBag) for each in model.modules())
        self._own = slice(self._rank, None, self._world) if is_sharded else slice(None)

    def _gradients(self):
        return [each.grad for each in self._model.parameters() if each.grad is not None]

    def _batches(self):
        """Returns, for each rank, the ids of one or two lookups."""
        lookups, length = self._random.randint(1, 2), self._random.randint(2, 4)
        return torch.randint(ROWS, (self._world, lookups, 2, length))

    def _check(self):
        pairs = zip(self._model.parameters(), self._stock.parameters(), strict=True)
        for (ours, stock), own in zip(pairs, (slice(None), self._own), strict=True):
            assert_close(ours, stock[own])
            assert (ours.grad is None) == (stock.grad is None)
            # Read a clone, because reading a deferred gradient sums its terms and so changes it.
            if ours.grad is not None:
                assert_close(ours.grad.clone().to_dense(), stock.grad[own])

    def look_up(self):
        ids = self._batches()[self._rank]
        with self._random.choice([torch.no_grad, torch.inference_mode])():
            got = self._parallel(*ids)
        with torch.no_grad():
            assert_close(got, self._stock(*ids))

    def look_up_in_threads(self):
        """Looks up in several threads, with gradients on so that these are training lookups."""
        if self._world == 1:
            batches = [self._batches()[0] for _ in range(4)]
            with ThreadPoolExecutor(4) as pool:
                results = list(pool.map(lambda ids: self._model(*ids).detach(), batches))
            with torch.no_grad():
                assert_close(results, [self._stock(*ids) for ids in batches])

    def interrupt_a_lookup(self):
        ids, line = self._batches()[0], self._random.randrange(200)
        if self._world == 1:
            interrupted(lambda: self._model(*ids), line)

    def backward(self, scale=lambda loss: loss, factor=1):
        batches, call = self._batches(), self._random.choice([self._parallel, self._model])
        inputs = self._random.choice([None, list(self._model.parameters())])
        scale(call(*batches[self._rank]).sin().sum()).backward(inputs=inputs)
        (factor * sum(self._stock(*ids).sin().sum() for ids in batches) / self._world).backward()

    def accumulate(self):
        for _ in range(self._random.randint(1, 3)):
            with self._parallel.no_sync() if self._world > 1 else contextlib.nullcontext():
                self.backward()
        self.backward()

    def clip(self):
        name = self._random.choice(["clip_grad_norm_", "clip_grad_value_"])
        got = getattr(tsg.optim, name)(self._model.parameters(), 0.7)
        if self._stock.gradients():
            assert_close(got, getattr(torch.nn.utils, name)(self._stock.parameters(), 0.7))

    def scale(self):
        def halve_data(gradient):
            gradient.data = gradient.data / 2

        change = self._random.choice([halve_data, lambda g: g.mul_(0.5), lambda g: g.data.div_(2)])
        for gradient in self._gradients():
            change(gradient) if not gradient.is_sparse else gradient.mul_(0.5)
        for gradient in self._stock.gradients():
            gradient.mul_(0.5)

    def write_a_row(self):
        for ours, stock in zip(self._gradients()[1:], self._stock.gradients()[1:], strict=True):
            if not ours.is_sparse and self._own == slice(None):
                try:
                    ours[4] = 0
                except RuntimeError as error:
                    assert "fused=False" in str(error)
                else:
                    stock[4] = 0

    def step(self):
        self._optimizer.step()
        self._stock.step()

    def step_with_a_scaler(self):
        self.zero_grad()
        scaler = torch.amp.GradScaler(self._model.bias.device.type, 1024)
        self.backward(scaler.scale)
        scaler.step(self._optimizer)
        self._stock.step()

    def zero_grad(self):
        to_none = self._random.choice([False, True])
        self._random.choice([self._optimizer, self._model]).zero_grad(to_none)
        self._stock.named.zero_()
        for each in self._stock.parameters():
            each.grad = None if to_none or each.grad is None else each.grad.zero_()

    @tsg.distributed.local_shards()
    def copy(self):
        """Copies or pickles the model. Neither copies `.grad`, so the gradients go separately."""
        way = self._random.choice([copy.deepcopy, lambda what: pickle.loads(pickle.dumps(what))])
        model, optimizer, gradients = way((self._model, self._optimizer, self._gradients()))
        for parameter, gradient in zip(model.parameters(), gradients, strict=False):
            parameter.grad = gradient
        self._adopt(model, optimizer)

    def convert(self):
        if self._world == 1:  # DistributedDataParallel's buckets would keep the old dtype
            self._model.float().double()
            for each in self._stock.parameters():
                each.data = each.data.float().double()
        self._model.to(self._model.bias.device)

    def save(self):
        tsg.distributed.save(self._path, self._model, self._optimizer)
        stock = self._stock
        self._saved = copy.deepcopy(
            ([p.data for p in stock.parameters()], stock.slots, stock.steps)
        )

    def load(self):
        if self._saved:
            tsg.distributed.load(self._path, self._model, self._optimizer)
            values, self._stock.slots, self._stock.steps = copy.deepcopy(self._saved)
            for each, value in zip(self._stock.parameters(), values, strict=True):
                each.data = value

    @tsg.distributed.local_shards()
    def load_state_dicts(self):
        for each in (self._model, self._optimizer):
            each.load_state_dict(copy.deepcopy(each.state_dict()))


ACTIONS = [name for name in vars(Run) if name[0] != "_"] + ["backward", "step", "zero_grad"] * 2


def run_sequences(rank, world, kind, seeds, folder):
    for seed in range(seeds):
        run, actions = (
            Run(seed, kind, folder, rank, world),
            random.Random(-seed).choices(ACTIONS, k=30),
        )
        for done, action in enumerate(actions, 1):
            try:
                getattr(run, action)()
                run._check()
            except Exception as error:
                raise AssertionError(f"seed {seed} failed after {actions[:done]}") from error


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("world", "seeds"),
    [
        (1, 30),
        (2, 8),
        pytest.param(1, 1500, marks=pytest.mark.slow),
        pytest.param(2, 200, marks=pytest.mark.slow),
    ],
)
def test_ordinary_actions_in_any_order(kind, world, seeds, tmp_path):
    if not KINDS[kind].takes(world, {}):
        pytest.skip("it trains on one rank")
    if world == 1:
        run_sequences(0, 1, kind, seeds, tmp_path)
    else:
        on_ranks(world, run_sequences, kind, seeds, tmp_path)
