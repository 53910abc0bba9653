"""Tests training under Lightning's Trainer, and under Accelerate."""

import os
import warnings
from unittest import mock

import accelerate
import lightning
import pytest
import torch
from helpers import five_rows, flat
from processes import python
from ranks import on_ranks
from test_checkpoint_safety import MakesAFolder
from test_even import joined_batches, own_batches
from test_shard import MIN_ROWS, built, contents, ids_at, optimizer_for
from torch.testing import assert_close

import torch_sparsegrad as tsg
from torch_sparsegrad.distributed import _shard

pytestmark = [pytest.mark.cpu_only, pytest.mark.filterwarnings("ignore:::lightning")]


class Model(lightning.LightningModule):
    def __init__(self, table):
        super().__init__()
        self.table, self.bias = table, torch.nn.Parameter(torch.zeros(1))

    def training_step(self, ids):
        return (self.table(ids) + self.bias).sum()

    def configure_optimizers(self):
        return tsg.optim.SGD(self.parameters(), lr=1)

    def configure_gradient_clipping(self, optimizer, gradient_clip_val, gradient_clip_algorithm):
        if gradient_clip_val:
            tsg.optim.clip_grad_value_(self.parameters(), gradient_clip_val)


QUIET = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
QUIET |= {"enable_model_summary": False, "use_distributed_sampler": False}


def fitted(table, **options):
    trainer = lightning.Trainer(accelerator="cpu", max_steps=1, **QUIET, **options)
    trainer.fit(Model(table), torch.utils.data.DataLoader([torch.tensor([1, 1, 3])]))
    return trainer


@pytest.mark.parametrize("fused", [False, True])
def test_clipping_as_the_manual_has_it(fused):
    table = five_rows(mode="sum", fused=fused)
    fitted(table, gradient_clip_val=1.5)
    assert flat(table.weight) == [1, 0.5, 3, 3, 5]


def as_torchrun_would(rank, world):
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": world, "LOCAL_WORLD_SIZE": world}
    os.environ.update({name: str(value) for name, value in place.items()})
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", OMP_NUM_THREADS="1")
    warnings.simplefilter("ignore")


def with_plain_ddp(rank, world):
    as_torchrun_would(rank, world)
    with pytest.raises(TypeError, match="table is a sharded table"):
        fitted(tsg.distributed.shard(five_rows()), devices=world, strategy="ddp")
    table = tsg.distributed.shard(five_rows())
    with pytest.raises(RuntimeError, match=r"only this rank's rows.* shard_for_accelerate"):
        accelerate.Accelerator(cpu=True).get_state_dict(table)


def test_without_our_line_they_neither_overwrite_shards_nor_save_half_a_table():
    on_ranks(2, with_plain_ddp)


def devices_of_new_shards(rank, world, trainer):
    """Returns the device index with which each shard was allocated, and one table's values.

    The trainer's device is cpu:7. Tensors report that as cpu, so only the allocation call shows it.
    """
    as_torchrun_would(rank, world)
    own, asked = torch.device("cpu", 7), []

    def allocate(shape, dtype, device):
        asked.append(device)
        return torch.empty(shape, dtype=dtype)

    tables = {"meta": tsg.nn.EmbeddingBag(9, 1, device="meta"), "host": five_rows()}
    with mock.patch.object(_shard, "empty_table", allocate):
        if trainer == "accelerate":
            with mock.patch.object(accelerate.Accelerator, "device", own):
                model = torch.nn.ModuleDict(tables)
                tsg.distributed.shard_for_accelerate(model, accelerate.Accelerator(cpu=True))
        else:
            model, strategy = Model(tables["host"]), tsg.distributed.lightning_strategy()
            model.unused = tables["meta"]
            with mock.patch.object(type(strategy), "root_device", own):
                lightning.Trainer(
                    accelerator="cpu", devices=world, strategy=strategy, max_steps=0, **QUIET
                ).fit(model, loader([]))
    return [each.index for each in asked], flat(tables["host"].full_weight())


@pytest.mark.parametrize("trainer", ["lightning", "accelerate"])
def test_shards_are_made_on_the_trainers_device(trainer):
    assert on_ranks(2, devices_of_new_shards, trainer) == [([7, 7], [1, 2, 3, 4, 5])] * 2


# The examples in a batch over all ranks, the batches in a step, and the gradient's clipping limit.
EXAMPLES, MICRO_BATCHES, CLIP = 6, 2, 0.5


def batches_of(epoch, rank, world):
    return [ids_at(4 * epoch + i, EXAMPLES).chunk(world)[rank] for i in range(4)]


def one_process(mixed):
    model = built(sharded=False)
    optimizer = optimizer_for(model)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    for epoch in range(2):
        for i, ids in enumerate(batches_of(epoch, 0, 1), 1):
            with torch.autocast("cpu", enabled=mixed):
                (model(ids) / EXAMPLES / MICRO_BATCHES).backward()
            if i % MICRO_BATCHES == 0:
                assert tsg.optim.clip_grad_norm_(model.parameters(), CLIP) > CLIP
                optimizer.step()
                optimizer.zero_grad()
        scheduler.step()
    return contents(model)


def require_as_one_process(results, mixed):
    tolerance = 1e-3 if mixed else 1e-5  # a step moves a weight by about 1e-2
    assert_close(results, [one_process(mixed)] * len(results), atol=tolerance, rtol=1e-5)


def loader(batches):
    return torch.utils.data.DataLoader(batches, batch_size=None)


class Recommender(lightning.LightningModule):
    def __init__(self, is_manual):
        super().__init__()
        self.model, self.automatic_optimization = built(sharded=False), not is_manual

    def train_dataloader(self):
        return loader(batches_of(self.current_epoch, self.global_rank, self.trainer.world_size))

    val_dataloader = test_dataloader = train_dataloader

    def training_step(self, ids, index):
        loss = self.model(ids) / len(ids)
        if self.automatic_optimization:
            return loss
        self.manual_backward(loss / MICRO_BATCHES)
        if (index + 1) % MICRO_BATCHES == 0:
            self.clip_gradients(optimizer := self.optimizers(), CLIP)
            optimizer.step()
            optimizer.zero_grad()
        if index == 3:
            self.lr_schedulers().step()
        return None

    def validation_step(self, ids):
        self.log("loss", self.model(ids), batch_size=len(ids))  # the loss differs by rank

    test_step = validation_step

    def configure_optimizers(self):
        optimizer = optimizer_for(self)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


def precision_options(precision):
    if precision != "scaled":
        return {"precision": precision}
    scaler = torch.amp.GradScaler("cpu", init_scale=16)
    return {"plugins": lightning.pytorch.plugins.MixedPrecision("16-mixed", "cpu", scaler)}


def fit_an_epoch(rank, world, folder, epoch, precision, is_manual):
    as_torchrun_would(rank, world)
    automatic = {"accumulate_grad_batches": MICRO_BATCHES, "gradient_clip_val": CLIP}
    keeper = lightning.pytorch.callbacks.ModelCheckpoint(folder, "{epoch}-{loss}", save_last=True)
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=world,
        strategy=tsg.distributed.lightning_strategy(min_rows=MIN_ROWS),
        max_epochs=epoch + 1,
        reload_dataloaders_every_n_epochs=1,
        callbacks=keeper,
        **QUIET | {"enable_checkpointing": True} | precision_options(precision),
        **{} if is_manual else automatic,
    )
    trainer.fit(module := Recommender(is_manual), ckpt_path="last" if epoch else None)
    trained = contents(module.model)
    for each, path in ((module, None), (Recommender(is_manual), folder / "last.ckpt")):
        trainer.test(each, ckpt_path=path, verbose=False)
        assert_close(contents(each.model), trained, rtol=0, atol=0)
    return trained


@pytest.mark.parametrize(
    ("precision", "is_manual"),
    [("32-true", False), ("32-true", True), ("bf16-mixed", False), ("scaled", False)],
)
def test_lightning_trains_on_3_ranks_and_resumes_on_2(precision, is_manual, tmp_path):
    on_ranks(3, fit_an_epoch, tmp_path, 0, precision, is_manual)
    results = on_ranks(2, fit_an_epoch, tmp_path, 1, precision, is_manual)
    require_as_one_process(results, precision != "32-true")
    assert [len(list(tmp_path.glob(each))) for each in ("epoch=1*", "epoch=0*")] == [1, 0]
    served = tsg.distributed.load_for_serving(tmp_path / "last.ckpt", Recommender(False))
    assert_close(served.model.full.items()[0], results[0]["full.keys"])


def use_a_plain_checkpoint(rank, world, path):
    as_torchrun_would(rank, world)
    strategy = tsg.distributed.lightning_strategy()
    trainer = lightning.Trainer(accelerator="cpu", devices=world, strategy=strategy, **QUIET)
    module = Model(five_rows())
    module.predict_step = lambda ids: module.table(ids)
    (rows,) = trainer.predict(module, loader([torch.arange(5)[:, None]]), ckpt_path=path)
    assert flat(rows) == [1, 0, 3, 3, 5] and len(module.table.weight) < 5
    with pytest.raises(ValueError, match="optimizer state for whole tables"):
        trainer.fit(Model(five_rows()), loader([torch.tensor([[1]])]), ckpt_path=path)


def test_lightnings_own_checkpoint_gives_its_weights(tmp_path):
    fitted(five_rows(mode="sum")).save_checkpoint(tmp_path / "plain.ckpt")
    on_ranks(2, use_a_plain_checkpoint, tmp_path / "plain.ckpt")


@pytest.mark.parametrize("option", [{"start_method": "spawn"}, {"ddp_comm_hook": print}])
def test_options_that_the_strategy_lacks_are_refused(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        tsg.distributed.lightning_strategy(**option)


def accelerate_an_epoch(rank, world, folder, epoch, precision):
    as_torchrun_would(rank, world)
    accelerator = accelerate.Accelerator(
        cpu=True, mixed_precision=precision, gradient_accumulation_steps=MICRO_BATCHES
    )
    model = built(sharded=False)
    tsg.distributed.shard_for_accelerate(model, accelerator, min_rows=MIN_ROWS)
    optimizer, other = optimizer_for(model), torch.nn.Linear(1, 1)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    accelerator.register_for_checkpointing(scheduler)
    parallel, optimizer, other = accelerator.prepare(model, optimizer, other)
    assert accelerator.unwrap_model(parallel) is model
    other = accelerator.unwrap_model(other)
    if epoch:
        accelerator.load_state(folder)
        assert other.bias.item() == 7
    for ids in batches_of(epoch, rank, world):
        with accelerator.accumulate(parallel):
            accelerator.backward(parallel(ids) / len(ids))
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(parallel.parameters(), CLIP)
            optimizer.step()
            optimizer.zero_grad()
    scheduler.step()
    other.bias.data.fill_(7)
    accelerator.save_state(folder)
    return contents(model)


@pytest.mark.parametrize(("precision", "worlds"), [("no", (2, 3)), ("bf16", (3, 1))])
def test_accelerate_resumes_at_another_world_size(precision, worlds, tmp_path):
    on_ranks(worlds[0], accelerate_an_epoch, tmp_path, 0, precision)
    results = on_ranks(worlds[1], accelerate_an_epoch, tmp_path, 1, precision)
    require_as_one_process(results, precision != "no")


def strategy_trainer(package=lightning, world=1, **options):
    strategy = tsg.distributed.lightning_strategy(
        package=package.Trainer.__module__.split(".trainer")[0]
    )
    return package.Trainer(
        accelerator="cpu", devices=world, strategy=strategy, **{"max_steps": 1} | QUIET | options
    )


ONE_BATCH = [torch.tensor([[1, 1, 3]])]


class EditsTheCheckpoint(Model):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["state_dict"]["bias"] = torch.ones(1)


class Averages(Model):
    """Averages the weights in the way that docs/trainers.md advises."""

    def on_fit_start(self):
        vars(self)["average"] = torch.optim.swa_utils.AveragedModel(self.table)

    def on_train_batch_end(self, *arguments):
        self.average.update_parameters(self.table)


def average_weights(rank, world, folder):
    as_torchrun_would(rank, world)
    callbacks = lightning.pytorch.callbacks
    refused = [callbacks.WeightAveraging(), callbacks.EMAWeightAveraging()]
    for callback in refused + [callbacks.StochasticWeightAveraging(0.1)] * (world > 1):
        with pytest.raises(ValueError, match=r"WeightAveraging.*swa_utils.AveragedModel"):
            strategy_trainer(world=world, callbacks=callback).fit(
                Model(five_rows()), loader(ONE_BATCH)
            )
    (trainer := strategy_trainer(world=world)).fit(
        EditsTheCheckpoint(five_rows()), loader(ONE_BATCH)
    )
    with pytest.raises(RuntimeError, match=r"a hook has put \['bias'\]"):
        trainer.save_checkpoint(folder / "edited")
    module = Averages(tsg.nn.EmbeddingBag.from_pretrained(torch.zeros(2, 1), freeze=False))
    strategy_trainer(world=world, max_steps=5).fit(module, loader([torch.tensor([[1]])] * 5))
    tsg.distributed.save(folder / "average", module.average.module)
    served = tsg.distributed.load_for_serving(folder / "average", tsg.nn.EmbeddingBag(2, 1))
    assert served(torch.tensor([[1]])).item() == pytest.approx(-3)


@pytest.mark.parametrize("world", [1, 2])
def test_weight_averaging_is_refused_and_the_manuals_way_works(world, tmp_path):
    on_ranks(world, average_weights, tmp_path)


class KeepsAnObject(Model):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["mine"] = MakesAFolder(self.folder)


def resume_with_code(rank, world, folder):
    as_torchrun_would(rank, world)
    (module := KeepsAnObject(five_rows())).folder = folder / "made"
    (trainer := strategy_trainer()).fit(module, loader(ONE_BATCH))
    trainer.save_checkpoint(path := folder / "last.ckpt")
    for options in ({}, {"weights_only": True}):
        with pytest.raises(RuntimeError, match=r"could run code.* weights_only=False"):
            strategy_trainer().fit(Model(five_rows()), loader(ONE_BATCH), ckpt_path=path, **options)
    assert not module.folder.exists()
    resumed = Model(five_rows())
    strategy_trainer().fit(resumed, loader(ONE_BATCH), ckpt_path=path, weights_only=False)
    assert module.folder.exists() and flat(resumed.table.weight) == flat(module.table.weight)


def test_the_trainers_state_runs_no_code_unless_it_is_trusted(tmp_path):
    on_ranks(1, resume_with_code, tmp_path)


EITHER_PACKAGE = """
import sys, pytest, torch
import torch_sparsegrad as tsg
import {package} as pl

class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.table = tsg.nn.EmbeddingBag(6, 1)
    def training_step(self, ids):
        return self.table(ids).sum()
    def validation_step(self, ids):
        self.log("sum", ids.sum(1).float().mean())
    def configure_optimizers(self):
        return tsg.optim.SGD(self.parameters())

batches = [tsg.RaggedTensor.from_list(rows) for rows in ([[5], [2, 3], [1, 4]], [[1]])]
data = torch.utils.data.DataLoader(batches, batch_size=None, collate_fn=lambda batch: batch)
strategy = tsg.distributed.lightning_strategy()
trainer = pl.Trainer(accelerator="cpu", devices=1, strategy=strategy, max_epochs=1, **{quiet})
trainer.fit(Model(), data, data)
assert trainer.callback_metrics["sum"].item() == 4
trainer.save_checkpoint("last.ckpt")
with pytest.raises(ValueError, match="tsg.distributed.load"):
    Model.load_from_checkpoint("last.ckpt")

import {other} as other
assert isinstance(tsg.distributed.lightning_strategy(), pl.strategies.DDPStrategy)
with pytest.raises(ValueError, match=r"lightning_strategy\\(package="):
    other.Trainer(strategy=strategy)
"""


@pytest.mark.parametrize("order", [1, -1], ids=["lightning", "pytorch_lightning"])
def test_either_package_of_lightning_when_it_is_imported_after_ours(order, tmp_path):
    package, other = ["lightning.pytorch", "pytorch_lightning"][::order]
    program = EITHER_PACKAGE.format(package=package, other=other, quiet=QUIET)
    python("-c", program, cwd=tmp_path, env={"MASTER_ADDR": "127.0.0.1"})


class RaggedBatches(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter([{"ids": tsg.RaggedTensor.from_list([[i], [i, i]])} for i in range(4)])


def iterate_ragged_batches(rank, world):
    as_torchrun_would(rank, world)
    data = torch.utils.data.DataLoader(RaggedBatches())
    if world == 1:
        for split_batches in (False, True):
            options = accelerate.DataLoaderConfiguration(split_batches=split_batches)
            with pytest.raises(TypeError, match="dispatch_batches=False"):
                list(accelerate.Accelerator(cpu=True, dataloader_config=options).prepare(data))
    options = accelerate.DataLoaderConfiguration(dispatch_batches=False)
    prepared = accelerate.Accelerator(cpu=True, dataloader_config=options).prepare(data)
    assert [each["ids"].to_list() for each in prepared] == [
        [[[i], [i, i]]] for i in range(rank, 4, world)
    ]


@pytest.mark.parametrize("world", [1, 2])
def test_accelerate_names_the_option_with_which_ragged_batches_work(world):
    on_ranks(world, iterate_ragged_batches)


class WithUnequalData(Recommender):
    def __init__(self, counts, has_length):
        super().__init__(is_manual=False)
        self.counts, self.has_length = counts, has_length

    def train_dataloader(self):
        batches = own_batches(self.global_rank, self.counts)
        return loader(batches if self.has_length else Stream(batches))

    val_dataloader = test_dataloader = predict_dataloader = train_dataloader

    def training_step(self, ids):
        return self.model(ids) * self.trainer.world_size

    def validation_step(self, ids):
        self.log("loss", self.model(ids) / len(ids), sync_dist=True)

    test_step = validation_step

    def predict_step(self, ids):
        return self.model.bag(ids)

    def configure_optimizers(self):
        return optimizer_for(self)


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        return iter(self.batches)


def fit_unequal_data(rank, world, counts, has_length):
    as_torchrun_would(rank, world)
    strategy = tsg.distributed.lightning_strategy(min_rows=MIN_ROWS)
    trainer = lightning.Trainer(
        accelerator="cpu", devices=world, strategy=strategy, max_epochs=2, **QUIET
    )
    trainer.fit(module := WithUnequalData(counts, has_length))
    losses = [
        trainer.callback_metrics["loss"].item(),
        trainer.test(module, verbose=False)[0]["loss"],
    ]
    assert len(torch.cat(trainer.predict(module))) == sum(map(len, own_batches(rank, counts)))
    return contents(module.model), losses


@pytest.mark.parametrize(("counts", "has_length"), [((2, 3), True), ((0, 3, 5), False)])
def test_lightning_finishes_with_unequal_data(counts, has_length):
    model, batches = built(sharded=False), joined_batches(counts)
    optimizer = optimizer_for(model)
    for ids in batches * 2:
        model(ids).backward()
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        loss = sum(model.eval()(ids).item() for ids in batches) / sum(map(len, batches))
    results = on_ranks(len(counts), fit_unequal_data, counts, has_length)
    assert_close(results, [(contents(model), [loss, loss])] * len(counts), atol=1e-5, rtol=1e-4)
