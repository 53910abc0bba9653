"""Inside Lightning's Trainer."""

import os

import lightning
import pytest
import torch
from helpers import five_rows, flat
from lightning.pytorch.strategies import DDPStrategy
from ranks import on_ranks

import torch_sparsegrad as tsg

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


def fitted(table, **options):
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
    trainer = lightning.Trainer(accelerator="cpu", max_steps=1, **quiet, **options)
    trainer.fit(Model(table), torch.utils.data.DataLoader([torch.tensor([1, 1, 3])]))
    return trainer


@pytest.mark.parametrize("fused", [False, True])
def test_clipping_as_the_manual_has_it(fused):
    table = five_rows(mode="sum", fused=fused)
    fitted(table, gradient_clip_val=1.5)
    assert flat(table.weight) == [1, 0.5, 3, 3, 5]


class OurWrapper(DDPStrategy):
    def _setup_model(self, model):
        return tsg.distributed.data_parallel(model)


def on_two_ranks(rank, world, folder):
    os.environ.update(LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    table = tsg.distributed.ShardedEmbeddingBag(1000, 1)
    with pytest.raises(TypeError, match="table is a sharded table"):
        fitted(table, devices=world, strategy="ddp")
    trainer = fitted(table, devices=world, strategy=OurWrapper())
    with pytest.raises(RuntimeError, match="lightning would save only rank 0's rows"):
        trainer.save_checkpoint(folder / "half.ckpt")


def test_it_neither_overwrites_shards_nor_saves_half_a_table(tmp_path):
    on_ranks(2, on_two_ranks, tmp_path)
    assert not list(tmp_path.iterdir())
