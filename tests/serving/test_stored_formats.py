"""Stored quantised tables and changes still load. Run this file to store those of a new format."""

import sys
from pathlib import Path

import pytest
import torch
from processes import ROOT
from safetensors.torch import load_file, save_file

from torch_sparsegrad import nn

IDS = torch.arange(200).view(-1, 2)


def new_model():
    rows = torch.randn(200, 6) * (torch.rand(200, 1) < 0.3)
    tables = {
        "a": nn.EmbeddingBag.from_pretrained(rows),
        "b": nn.HashEmbeddingBag(99, 5, init_std=1),
    }
    return torch.nn.Sequential(nn.EmbeddingStack(tables), torch.nn.Linear(11, 1))


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    "folder", sorted(ROOT.glob("tests/released/serving_*")), ids=lambda p: p.name
)
def test_they_open_and_take_their_changes(folder):
    for dtype, stored in torch.load(folder / "models.pt", weights_only=False).items():
        (loaded := nn.compact(new_model(), dtype=dtype)).load_state_dict(stored["state dict"])
        for served in (loaded, stored["pickle"]):
            torch.testing.assert_close(served(IDS), stored["before"])
            nn.apply_changes(served, load_file(folder / "changes.safetensors"))
            torch.testing.assert_close(served(IDS), stored["after"])


def store(folder):
    folder.mkdir()
    (model := new_model())(IDS[:10])
    tracker, stored = nn.ChangeTracker(model), {}
    for dtype in ("int8", "int4", "float16", "bfloat16"):
        served = nn.compact(model, dtype=dtype)
        stored[dtype] = {"pickle": served, "state dict": served.state_dict(), "before": served(IDS)}
    model(IDS[5:30])
    model[0].tables["b"].evict(None, idle_lookups=1)
    model[0].tables["a"].weight.data[::9] = torch.randn(23, 6)
    save_file(tracker.take(), folder / "changes.safetensors")
    for dtype, own in stored.items():
        own["after"] = nn.compact(model, dtype=dtype)(IDS)
    torch.save(stored, folder / "models.pt")


if __name__ == "__main__":
    store(Path(sys.argv[1]))
