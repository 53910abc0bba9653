"""A model with every kind of table, and days of changes to it."""

import torch

import torch_sparsegrad as tsg
from torch_sparsegrad import nn

ROWS = 3000


def some_zeros(width, share=0.5, kind=nn.EmbeddingBag, **options):
    rows = torch.randn(ROWS, width) * (torch.rand(ROWS, 1) >= share)
    return kind.from_pretrained(rows, freeze=False, **options)


def hashed(width, kind=nn.HashEmbeddingBag, **options):
    return kind(2 * ROWS, width, init_std=0.5, **options)


class EveryKind(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.bag, self.full = some_zeros(9, padding_idx=3), some_zeros(16, 0, mode="sqrt_n")
        self.rows, self.keyed_rows = some_zeros(8, 0.9, nn.Embedding), hashed(5, nn.HashEmbedding)
        self.hashed = hashed(8, mode="sum", padding_key=2 << 40)
        self.many = nn.EmbeddingBagCollection({"a": some_zeros(1), "b": hashed(4)})
        self.stack = nn.EmbeddingStack({"a": some_zeros(6), "b": hashed(6), "c": some_zeros(1, 1)})
        self.head = torch.nn.Linear(64, 2)
        self(torch.arange(ROWS // 2).view(-1, 3))

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        keys = ids << 40
        many = self.many({"a": ids, "b": keys})
        parts = [self.bag(ids), self.full(ids), self.rows(ids).sum(1), self.keyed_rows(keys).sum(1)]
        parts += [self.hashed(keys), many["a"], many["b"], self.stack(ids)]
        return self.head(torch.cat(parts, 1))


def tables_of(model):
    return [m for m in model.modules() if isinstance(m, (nn.EmbeddingBag, nn.Embedding))]


def hash_tables_of(model):
    return [m for m in model.modules() if isinstance(m, (nn.HashEmbeddingBag, nn.HashEmbedding))]


def change(model, count=150):
    """Trains a step, zeroes some rows, evicts their keys, and admits new or returning keys."""
    ids = torch.randint(ROWS, (count, 3))
    model.train()(ids).sin().sum().backward()
    tsg.optim.SGD(model.parameters(), 0.05).step()
    model.zero_grad()
    for table in (*tables_of(model), *hash_tables_of(model)):
        table.weight.data[torch.randint(ROWS, (count,))] = 0
    for table in hash_tables_of(model):
        table.evict(None, zero=True)
    model(torch.randint(ROWS, (count // 10, 3)))
    model.eval()


def every_id():
    return torch.arange(ROWS)[:, None].repeat(1, 3).add(torch.tensor([0, 1, 2])) % ROWS
