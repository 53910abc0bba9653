"""A new kind of table, added as docs/architecture.md describes."""

import pytest
import torch
from helpers import both_modes, needs_torchscript, same_bits, snapshot
from torch.testing import assert_close

import torch_sparsegrad as tsg
from torch_sparsegrad._tables.table import Table


class Vocabulary(torch.nn.Module):
    """Maps the sorted known keys to rows 1, 2 and so on. All unknown keys share row 0."""

    def __init__(self, keys):
        super().__init__()
        self.register_buffer("known", keys.sort().values)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        places = torch.searchsorted(self.known, ids).clamp(max=self.known.shape[0] - 1)
        return (places + 1) * (self.known[places] == ids)


class VocabularyBag(Table):
    def __init__(self, keys, embedding_dim, **options):
        super().__init__(len(keys) + 1, embedding_dim, **options)
        self._row_index = Vocabulary(keys)
        self._allocate()
        torch.nn.init.zeros_(self.weight)


KEYS, ROWS = [[-7, 2**40], [5, 2**40]], [[1, 3], [0, 3]]


def start(keys=(2**40, -7, 99, 2**50), fused=True):
    table = VocabularyBag(torch.tensor(keys), 3, mode="sqrt_n", fused=fused)
    return table, tsg.optim.RowwiseAdagrad(table.parameters(), lr=0.1)


def train(table, optimizer, ids=KEYS):
    for _ in range(3):
        (table(torch.tensor(ids)) - torch.arange(6).view(2, 3)).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    return table, optimizer


@both_modes
def test_it_trains_as_a_plain_table_does_on_its_rows(fused):
    plain = tsg.nn.EmbeddingBag.from_pretrained(torch.zeros(5, 3), freeze=False, mode="sqrt_n")
    _, want = train(plain, tsg.optim.RowwiseAdagrad(plain.parameters(), lr=0.1), ROWS)
    assert plain.weight.any() and same_bits(snapshot(train(*start(fused=fused))[1]), snapshot(want))


@pytest.mark.parametrize("script", [False, pytest.param(True, marks=needs_torchscript)])
@pytest.mark.parametrize("compact", [False, True])
def test_it_compacts_and_scripts_alone_and_in_a_collection(compact, script):
    table, keys = train(*start())[0], torch.tensor([*KEYS, [99, 99]])
    served = [table, tsg.nn.EmbeddingBagCollection({"user": table})]
    if compact:
        served = [tsg.nn.compact(model) for model in served]
        assert not hasattr(served[0], "weight")
    if script:
        served = [torch.jit.script(model) for model in served]
    assert_close([served[0](keys), served[1]({"user": keys})["user"]], [table(keys)] * 2)


@pytest.mark.cpu_only
def test_it_saves_and_loads_with_its_index(tmp_path):
    saved, resumed, keys = train(*start()), start(keys=(1, 2, 3, 4)), torch.tensor(KEYS)
    tsg.distributed.save(tmp_path, *saved)
    for compact in (False, True):
        served = tsg.distributed.load_for_serving(tmp_path, resumed[0], compact=compact)
        assert torch.equal(served(keys), saved[0](keys))
    tsg.distributed.load(tmp_path, *resumed)
    assert same_bits(snapshot(train(*resumed)[1]), snapshot(train(*saved)[1]))
