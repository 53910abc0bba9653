"""Trains a deep and cross network on daily Parquet files, and saves a model that scores raw rows.

    python examples/train_dcn.py 'logs/2024-01-*.parquet' logs/2024-02-01.parquet runs/dcn

The arguments are the training files, the validation file and the output folder. With --resume,
training continues from the checkpoint, and includes any days that have been added since.
"""

import sys

import torch

import torch_sparsegrad as tsg
from torch_sparsegrad.features import Category, Encoder, Ids, Number, Time


class DCN(torch.nn.Module):
    """DCN-v2: each cross layer multiplies the embeddings by a linear map of the layer before."""

    def __init__(self, rows: int = 2**18, width: int = 8) -> None:
        super().__init__()
        kinds = {"user": Category(), "ad": Category(), "seen": Category(last=20)}
        encoder = Encoder({**kinds, "price": Number(quantiles=16), "time": Time(part="hour")}, rows)
        tables = {name: tsg.nn.EmbeddingBag(rows, width, fused=True) for name in encoder.features}
        size = width * len(tables)
        for table in tables.values():
            torch.nn.init.zeros_(table.weight)  # tsg.nn.compact drops the rows that stay zero
        self.encoder, self.tables = encoder, tsg.nn.EmbeddingStack(tables)
        self.crosses = torch.nn.ModuleList(torch.nn.Linear(size, size) for _ in range(2))
        self.head = torch.nn.Sequential(
            torch.nn.Linear(size, 64), torch.nn.ReLU(), torch.nn.Linear(64, 1)
        )

    def logits(self, ids: Ids) -> torch.Tensor:
        crossed = embedded = self.tables(ids)
        for layer in self.crosses:
            crossed = embedded * layer(crossed) + crossed
        return self.head(crossed).squeeze(1)

    def forward(self, text: torch.Tensor, splits: torch.Tensor) -> torch.Tensor:
        """Returns click probabilities for raw rows, in the form that `encoder.pack` gives."""
        return self.logits(self.encoder(text, splits)).sigmoid()


training, validation, out = sys.argv[1:4]
log = tsg.data.read(training, 256, label="clicked", weight="weight", shuffle=100_000)
model = DCN()
optimizer = tsg.optim.Adagrad(model.parameters(), lr=0.05, initial_accumulator_value=1e-6)
if "--resume" in sys.argv:
    log.load_state_dict(tsg.distributed.load(out, model, optimizer))
else:
    model.encoder.fit(log)
for step, batch in enumerate(log, 1):
    logits = model.logits(model.encoder(batch))
    torch.nn.BCEWithLogitsLoss(batch.weights)(logits, batch.labels).backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 10_000 == 0:
        tsg.distributed.save(out, model, optimizer, extra=log.state_dict())
tsg.distributed.save(out, model, optimizer, extra=log.state_dict())
served, metrics = tsg.nn.compact(model), tsg.metrics.ClickMetrics()
for batch in tsg.data.read(validation, 4096, label="clicked", weight="weight"):
    metrics.update(served.logits(served.encoder(batch)), batch.labels, batch.weights)
print(metrics.compute())
torch.jit.script(served).save(f"{out}/model.pt")
