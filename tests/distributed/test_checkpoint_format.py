"""What a checkpoint's files hold, as the safetensors package reads them, and what that costs."""

import collections
import json
import math
from pathlib import Path

import pytest
import safetensors.torch
import torch
from ranks import on_ranks
from torch.testing import assert_close

import torch_sparsegrad as tsg
from torch_sparsegrad.distributed import load, save, shard

pytestmark = pytest.mark.cpu_only


def model_of(rows):
    torch.manual_seed(0)
    keys = torch.arange(rows) * 7919
    tables = {
        "plain": tsg.nn.EmbeddingBag(rows, 8, dtype=torch.bfloat16),
        "hashed": tsg.nn.HashEmbeddingBag.from_items(keys, torch.randn(rows, 3), freeze=False),
    }
    return torch.nn.ModuleDict(tables | {"head": torch.nn.Linear(3, 1)})


def save_shards(rank, world, path):
    model = shard(model_of(101))
    save(path, model, tsg.optim.RowwiseAdagrad(model.parameters(), initial_accumulator_value=2))


def test_safetensors_and_json_read_all_of_it(tmp_path):
    on_ranks(3, save_shards, tmp_path)
    body, want = json.loads((tmp_path / "manifest.json").read_text())["body"], model_of(101)
    assert sorted(each.name for each in (tmp_path / body["data"]).iterdir()) == list(body["files"])
    files = [safetensors.torch.load_file(tmp_path / body["data"] / name) for name in body["files"]]
    for rank, file in enumerate(files):
        assert torch.equal(file["plain.weight"], want["plain"].weight[rank::3])
        assert file["plain.weight/optimizer0/sum"].tolist() == [2] * len(range(rank, 101, 3))
    keys, rows = (
        torch.cat([f[name] for f in files]) for name in ("hashed.weight/keys", "hashed.weight")
    )
    assert_close((keys.sort().values, rows[keys.argsort()]), want["hashed"].items())
    assert torch.equal(files[0]["model/head.weight"], want["head"].weight)


def bytes_moved(action):
    """Returns the bytes that this process reads, and the bytes that it writes, during `action`."""

    def counts():
        fields = dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())
        return torch.tensor([int(fields["rchar"]), int(fields["wchar"])])

    before = counts()
    action()
    return (counts() - before).tolist()


@pytest.mark.skipif(not Path("/proc/self/io").exists(), reason="the system does not count bytes")
def test_a_save_writes_each_byte_once_and_a_load_reads_it_twice_at_most(tmp_path):
    run = (model := model_of(300_000)), tsg.optim.Adagrad(model.parameters())
    save(tmp_path, *run), load(tmp_path, *run)  # warm up, as imports would count as reads
    read, written = bytes_moved(lambda: save(tmp_path, *run))
    size = sum(file.stat().st_size for file in tmp_path.rglob("*") if file.is_file())
    assert size > 20e6 and written == size and read < 10_000  # only the old manifest is read
    assert size <= bytes_moved(lambda: load(tmp_path, *run))[0] <= 2 * size + 10_000


def test_plain_values_come_back_with_their_types(tmp_path):
    shared = torch.arange(6.0).view(2, 3)
    tensors = [shared, shared.t(), torch.tensor(True), torch.empty(0, 2), torch.tensor([1 + 2j])]
    tensors += [shared.to_sparse(1), shared.to(torch.uint16), shared, shared.bfloat16()[:, 1]]
    values = [None, True, -(2**70), 0.1, math.inf, "é", b"\0\xff", bytearray(b"a"), 1j, (1, [2])]
    values += [{1: 2, (3, 4): {"tensor": "5"}}, {6}, frozenset(), collections.Counter({7: 2})]
    values += [collections.OrderedDict(b=1, a=2), torch.Size([8]), torch.int8, torch.device("cpu")]
    save(tmp_path, model := torch.nn.Linear(1, 1), extra=(tensors, values, math.nan))
    json.loads((tmp_path / "manifest.json").read_text(), parse_constant=pytest.fail)
    got_tensors, got_values, nan = load(tmp_path, model)
    assert_close(got_tensors, tensors, rtol=0, atol=0)
    assert (
        repr(got_values) == repr(values) and math.isnan(nan) and got_tensors[0] is got_tensors[-2]
    )
