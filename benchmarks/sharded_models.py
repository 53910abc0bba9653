"""Whole models on two ranks, beside TorchRec."""

import logging
import warnings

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


def own_batches(model: Model, rank: int) -> list[Batch]:
    """The ranks share their hot ids, but never have the same batch at once."""
    batches = model.batches("cpu")[0]
    return [batches[(i + rank) % BATCHES] for i in range(BATCHES)]


def sharded_step(model: Model, batches: list[Batch]) -> Contender:
    return ours.training_step(*models.rowwise(tsg.distributed.shard(model.stack("meta"))), batches)


def _torchrec_step(model: Model, batches: list[Batch]) -> Contender:
    """With its default plan, and the update in backward."""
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
    parallel = DistributedModelParallel(tables, device=torch.device("cpu"))
    names, lengths = [c.name for c in configs], [each.offsets.diff().int() for each in batches]

    def step(index: int) -> None:
        keyed = torchrec.KeyedJaggedTensor(names, batches[index].ids, lengths=lengths[index])
        parallel(keyed).wait().values().backward(batches[index].grad)

    return step


def _beside_torchrec(rank: int, world: int, model: Model) -> dict[str, float]:
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")  # TorchRec has much to say
    batches = own_batches(model, rank)
    steps = {"ours": sharded_step(model, batches)}
    if peers.optional("torchrec"):
        steps["TorchRec"] = _torchrec_step(model, batches)
    results = ranks.race(steps)
    for name, step in steps.items():
        sent, results[f"{name}, collectives"] = ranks.traffic(step)
        results[f"{name}, MB"] = sent / 1e6
    return results


def sharded_models(settings: Settings) -> list[Row]:
    """A row-wise Adagrad step on 2 ranks of 1 thread, in ms, and what a rank sends in it."""
    rows: list[Row] = []
    for model in models.chosen(settings):
        found = ranks.on_ranks(RANKS, _beside_torchrec, model)
        ratio = {"speed-up": found["TorchRec"] / found["ours"]} if "TorchRec" in found else {}
        times = {name: value for name, value in found.items() if "," not in name}
        rows.append({"model": model.name, **times, **ratio, **found})
    return rows
