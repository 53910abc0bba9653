"""Benchmarks whole models on two ranks against TorchRec."""

import itertools
import logging
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import models
import ours
import peers
import ranks
import torch
from models import Model
from timing import Contender, Row, Settings
from workloads import BATCHES, Batch

import torch_sparsegrad as tsg

RANKS = 2
NUMBERS = 13  # a DLRM's dense features


def own_batches(model: Model, rank: int) -> list[Batch]:
    """Returns the batches rotated by rank, so ranks share hot ids but never a step's batch."""
    batches = model.batches("cpu")[0]
    return [batches[(i + rank) % BATCHES] for i in range(BATCHES)]


def sharded_step(model: Model, batches: list[Batch]) -> Contender:
    return ours.training_step(*models.rowwise(tsg.distributed.shard(model.stack("meta"))), batches)


def _torchrec_model(model: Model, wrap: Callable[[Any], torch.nn.Module]) -> Any:
    """Returns `wrap(tables)`, sharded by TorchRec's default plan, with the update in backward."""
    import torchrec
    from torchrec.distributed import DistributedModelParallel
    from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward
    from torchrec.optim.rowwise_adagrad import RowWiseAdagrad

    configs = [
        torchrec.EmbeddingBagConfig(t.rows, t.width, t.name, feature_names=[t.name])
        for t in model.tables()
    ]
    tables = torchrec.EmbeddingBagCollection(configs, device=torch.device("meta"))
    apply_optimizer_in_backward(RowWiseAdagrad, tables.parameters(), {"lr": ours.LR})
    return DistributedModelParallel(wrap(tables), device=torch.device("cpu"))


def _keyed(model: Model, batches: list[Batch]) -> Callable[[int], Any]:
    """Returns a function that builds TorchRec's input for the batch with a given index."""
    import torchrec

    names, lengths = [t.name for t in model.tables()], [b.offsets.diff().int() for b in batches]
    return lambda index: torchrec.KeyedJaggedTensor(
        names, batches[index].ids, lengths=lengths[index]
    )


def _torchrec_step(model: Model, batches: list[Batch]) -> Contender:
    parallel, keyed = _torchrec_model(model, lambda tables: tables), _keyed(model, batches)
    return lambda index: parallel(keyed(index)).wait().values().backward(batches[index].grad)


def _quieten_torchrec() -> None:
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")


def _beside_torchrec(rank: int, world: int, model: Model) -> dict[str, float]:
    _quieten_torchrec()
    batches = own_batches(model, rank)
    steps = {"ours": sharded_step(model, batches)}
    if peers.optional("torchrec"):
        steps["TorchRec"] = _torchrec_step(model, batches)
    results = ranks.race(steps)
    for name, step in steps.items():
        sent, results[f"{name}, collectives"] = ranks.traffic(step)
        results[f"{name}, MB"] = sent / 1e6
    return results


def _with_speed_up(model: Model, found: dict[str, float]) -> Row:
    ratio = {"speed-up": found["TorchRec"] / found["ours"]} if "TorchRec" in found else {}
    times = {name: value for name, value in found.items() if "," not in name}
    return {"model": model.name, **times, **ratio, **found}


def sharded_models(settings: Settings) -> list[Row]:
    """A row-wise Adagrad step on 2 ranks of 1 thread, in ms, and what a rank sends in it."""
    chosen = models.chosen(settings)
    return [_with_speed_up(m, ranks.on_ranks(RANKS, _beside_torchrec, m)) for m in chosen]


def _beside_its_limit(rank: int, world: int, model: Model) -> dict[str, float]:
    batches = own_batches(model, rank)
    keyed = [batch._replace(ids=tsg.features.fingerprint(batch.ids)) for batch in batches]
    step, hashed = sharded_step(model, batches), tsg.distributed.shard(model.hash_stack("meta"))
    steps = {
        "sharded": step,
        "unsharded": ours.training_step(*models.rowwise(model.stack("cpu")), batches),
        "bare collectives": ranks.bare_collectives(step),
        "hash stack": ours.training_step(*models.rowwise(hashed), keyed),
    }
    return ranks.race(steps)


def sharded_limits(settings: Settings) -> list[Row]:
    """The same step in ms, beside its limit (unsharded + bare collectives) and hash tables."""
    rows: list[Row] = []
    for model in models.chosen(settings):
        found = ranks.on_ranks(RANKS, _beside_its_limit, model)
        limit, hashed = found["unsharded"] + found["bare collectives"], found.pop("hash stack")
        row: Row = {"model": model.name, **found, "sharded / limit": found["sharded"] / limit}
        rows.append(row | {"hash stack": hashed, "hash stack / sharded": hashed / found["sharded"]})
    return rows


def _layers(*widths: int) -> torch.nn.Sequential:
    pairs = [(torch.nn.Linear(a, b), torch.nn.ReLU()) for a, b in itertools.pairwise(widths)]
    return torch.nn.Sequential(*[layer for pair in pairs for layer in pair][:-1])


class _Dlrm(torch.nn.Module):
    """Implements DLRM: a bottom MLP, the dot products of all pairs of features, and a top MLP."""

    def __init__(self, model: Model, tables: torch.nn.Module) -> None:
        super().__init__()
        features = len(model.rows) + 1
        self.tables, self.pairs = tables, torch.triu_indices(features, features, 1).unbind()
        self.bottom = _layers(NUMBERS, 512, 256, model.width)
        self.top = _layers(model.width + len(self.pairs[0]), 512, 256, 1)

    def forward(self, numbers: torch.Tensor, *ids: Any) -> torch.Tensor:
        # TorchRec's lookup is asynchronous, so its all-to-all overlaps the bottom MLP.
        pooled, dense = self.tables(*ids), self.bottom(numbers)
        pooled = pooled if isinstance(pooled, torch.Tensor) else pooled.values()
        features = torch.cat([dense, pooled], 1).view(len(dense), -1, dense.shape[1])
        products = (features @ features.mT)[:, self.pairs[0], self.pairs[1]]
        return self.top(torch.cat([dense, products], 1))[:, 0]


def _dlrm_step(
    model: Model, parallel: Any, inputs: Callable[[int], Any], *optimizers: torch.optim.Optimizer
) -> Contender:
    numbers, labels = torch.rand(model.batch, NUMBERS), torch.rand(model.batch).round()
    layers = *parallel.module.bottom.parameters(), *parallel.module.top.parameters()
    optimizers += (torch.optim.SGD(layers, 1e-6),)

    def step(index: int) -> None:
        logits = parallel(numbers, *inputs(index))
        torch.nn.functional.binary_cross_entropy_with_logits(logits, labels).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()

    return step


def _whole_beside_torchrec(rank: int, world: int, model: Model) -> dict[str, float]:
    _quieten_torchrec()
    # Denormals would make the dense layers' time depend on the tables' values.
    torch.set_flush_denormal(True)
    batches = own_batches(model, rank)
    stack, optimizer = models.rowwise(tsg.distributed.shard(model.stack("meta")))
    parallel = tsg.distributed.data_parallel(_Dlrm(model, stack))
    steps = {"ours": _dlrm_step(model, parallel, lambda index: batches[index][:2], optimizer)}
    if peers.optional("torchrec"):
        theirs, keyed = _torchrec_model(model, partial(_Dlrm, model)), _keyed(model, batches)
        steps["TorchRec"] = _dlrm_step(model, theirs, lambda index: [keyed(index)])
    return ranks.race(steps)


def sharded_dlrm(settings: Settings) -> list[Row]:
    """A whole DLRM's step on 2 ranks of 1 thread, in ms, with its dense layers and their SGD."""
    chosen = [model for model in models.chosen(settings) if model.name != "features"]
    return [_with_speed_up(m, ranks.on_ranks(RANKS, _whole_beside_torchrec, m)) for m in chosen]
