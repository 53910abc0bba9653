"""Tests compiled packages from Python. Each is slow to compile, so the tests share them."""

import io
import re
import zipfile

import pandas as pd
import pytest
import torch
import train_daily
from helpers import needs_packages
from safetensors.torch import load_file, save_file
from served_models import EveryKind, change, every_id
from test_live_changes import days_of, require_whole_versions
from torch.testing import assert_close
from torch.torch_version import TorchVersion

import torch_sparsegrad as tsg
from torch_sparsegrad import nn
from torch_sparsegrad._command.options import parse_arguments
from torch_sparsegrad.features import Category, Encoder, Number
from torch_sparsegrad.serving import load, save

pytestmark = [pytest.mark.cpu_only, pytest.mark.toolchain]


def seeded():
    torch.manual_seed(1)
    return EveryKind().eval()


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    """Returns the path of an int8 package that was compiled from an example input of one row."""
    path = tmp_path_factory.mktemp("package") / "model.tsg"
    save(nn.compact(seeded(), dtype="int8"), (every_id()[:1],), path)
    return path


@needs_packages
def test_it_scores_any_batch_and_follows_the_trainer(path, tmp_path):
    model, served, ids = seeded(), load(path), every_id()
    tracker = nn.ChangeTracker(model)
    for day, count in enumerate((10, 2000, 150)):
        want = nn.compact(model, dtype="int8")(ids)
        for size in (1, 2, 3, len(ids)):
            assert_close(served(ids[:size]), want[:size])
        change(model, count)
        save_file(changes := tracker.take(), file := tmp_path / "changes", {"day": '"é"'})
        served.apply(file if day % 2 else changes)
    assert_close(served(ids.int().T.contiguous().T), nn.compact(model, dtype="int8")(ids))


@needs_packages
def test_readers_see_whole_versions(path):
    served = load(path)
    assert len(require_whole_versions(served, served.apply, *days_of(seeded(), 12, "int8"))) > 6


@needs_packages
def test_wrong_changes_are_refused_and_it_goes_on(path, tmp_path):
    served = load(path)
    versions, days, ids = days_of(seeded(), 3, "int8")
    served.apply(days[0])
    before, file = served(ids), tmp_path / "changes"
    wrong = [(days[0], "already"), (days[2], "out of order"), ({}, "damaged")]
    wrong += [(nn.ChangeTracker(m).take(), "another model") for m in (EveryKind(), seeded().bag)]
    wrong.append((days[1] | {"header": torch.ones(4).long()}, "format 1"))
    wrong += [(days[1] | {name: each + 1}, "damaged|format 3") for name, each in days[1].items()]
    for changes, words in wrong:
        with pytest.raises(ValueError, match=words):
            served.apply(changes)
    save_file(days[1], file)
    for data in damaged_forms(file.read_bytes()):
        file.write_bytes(data)
        with pytest.raises(ValueError, match=r"changes: .*(cut short|damaged|format)"):
            served.apply(file)
    assert torch.equal(served(ids), before)
    served.apply(days[1])
    assert_close(served(ids), versions[2])


def damaged_forms(data):
    header = 8 + int.from_bytes(data[:8], "little")
    for at in (
        *range(9),
        *range(9, header, header // 60),
        *range(header, len(data), len(data) // 20),
    ):
        yield data[:at]
        yield data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]
    yield data + b"\0"


@needs_packages
def test_a_damaged_package_is_refused(path, tmp_path):
    file = tmp_path / "damaged"
    for data in damaged_forms(path.read_bytes()):
        file.write_bytes(data)
        with pytest.raises(ValueError, match=r"damaged: it (is|has format)"):
            load(file)
    save_file({"weight": torch.ones(1)}, file)
    with pytest.raises(ValueError, match="not a package"):
        load(file)
    with pytest.raises(FileNotFoundError):
        load(tmp_path / "missing")


@needs_packages
def test_it_is_compiled_for_avx2_and_not_for_this_processor(path):
    archive = zipfile.ZipFile(io.BytesIO(bytes(load_file(path)["program"].numpy())))
    sources = b"".join(archive.read(name) for name in archive.namelist() if name.endswith(".cpp"))
    assert b"-march=x86-64-v3" in sources
    assert not any(flag in sources for flag in (b"-march=native", b"-mavx512", b"-mamx"))


class Checked(torch.nn.Module):
    """Takes every kind of input, and makes every kind of run-time check."""

    def __init__(self):
        super().__init__()
        self.encoder = Encoder(
            {"city": Category(), "age": Number(), "seen": Category(separator="|")}, 64
        )
        self.table, self.stock = nn.EmbeddingBag(64, 4), torch.nn.Embedding(5, 1)
        self.stack = nn.EmbeddingStack({"a": nn.EmbeddingBag(9, 2), "b": nn.EmbeddingBag(9, 2)})
        self.attention = torch.nn.MultiheadAttention(4, 2, batch_first=True)

    def forward(self, batch, others, history, scale):
        dense = others["dense"]
        if dense.shape[1] % 2:
            raise ValueError("dense must have pairs")
        torch._check(dense.max().item() < 100)
        splits = tsg.RaggedTensor(others["ids"], [others["splits"]]).row_splits
        rows = torch.stack([self.table(self.encoder(batch)), self.stack(*others["stacked"])], 1)
        mixed = self.attention(rows, rows, rows)[0].sum(1) * scale + self.stock(dense[:, 0].long())
        return {"score": mixed + self.table(history) + splits.diff()[:, None], "sum": dense.sum(1)}


def inputs(size, **changed):
    batch = {"city": ["Oslo", "Bern", ""] * size, "age": [31, 7.5, None] * size}
    batch = pd.DataFrame(batch | {"seen": ["a|b", "", "c"] * size})[:size]
    others = {
        "dense": torch.ones(size, 4),
        "ids": torch.arange(size),
        "splits": torch.arange(size + 1),
    }
    others["stacked"] = torch.arange(2 * size) % 9, torch.arange(2 * size + 1)
    return (
        batch,
        others | changed,
        tsg.RaggedTensor.from_list([[1, 2, 3][: i + 1] for i in range(size)]),
        2,
    )


@pytest.fixture(scope="module")
def checked(tmp_path_factory):
    (model := Checked().eval()).encoder.fit(inputs(3)[0])
    save(model, inputs(3), path := tmp_path_factory.mktemp("checked") / "model.tsg")
    return model, load(path)


@needs_packages
@pytest.mark.parametrize("size", [1, 2, 50])
def test_raw_rows_dicts_and_ragged_tensors(checked, size):
    (model, served), (batch, others, *rest) = checked, inputs(size)
    with torch.no_grad():
        want = model(batch, others, *rest)
    assert_close(served(batch, dict(reversed(others.items())), *rest), want)
    assert_close(served(*model.encoder.pack(batch), others, *rest), want)
    assert served.columns == ["city", "age", "seen"]


@needs_packages
def test_every_check_survives(checked):
    (model, served), (batch, *rest) = checked, inputs(2)
    text, splits = model.encoder.pack(batch)
    seven = torch.cat([splits, splits[-1:]])
    wrong = [
        ((batch.assign(age=["1", "old"]), *rest), "old"),
        ((text, seven, *rest), "7"),
        ((batch[["city", "age"]], *rest), "seen"),
        (inputs(2, dense=torch.ones(2, 3)), r"has shape \[2, 3\].* needs"),
        (inputs(2, dense=torch.ones(3, 4)), r"has shape \[3, 4\].* needs"),
        (inputs(2, dense=torch.ones(2)), "must have 2 dimension"),
        (inputs(2, dense=torch.ones(2, 4).double()), "is float64, but must be float32"),
        (inputs(2, dense=torch.full((2, 4), 200.0)), "100"),
        (inputs(2, dense=torch.full((2, 4), 5.0)), "out of bounds"),
        (inputs(2, splits=torch.tensor([0, 2, 1])), "row_splits"),
        (inputs(2, stacked=(torch.full((4,), 9), torch.arange(5))), "9 is outside"),
        (inputs(2, stacked=(torch.ones(5).long(), torch.arange(6))), "offsets|needs"),
        (inputs(2, dense=[1.0]), "is a list"),
        ((batch, *rest[:-1], 3), "compiled for 2"),
        ((batch, *rest[:-1]), "not arranged as"),
        (inputs(0), "needs|is float32"),
    ]
    before = served(batch, *rest)
    for arguments, words in wrong:
        with pytest.raises((ValueError, TypeError, RuntimeError), match=words):
            served(*arguments)
    assert_close(served(batch, *rest), before, atol=0, rtol=0)


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.encoder = function, Encoder({"a": Category()}, 8)

    def forward(self, argument):
        return self.function(self, argument)


@needs_packages
@pytest.mark.parametrize(
    ("function", "example", "words"),
    [
        (lambda _, x: x.view(len(x), -1), torch.ones(3, 2), "fixes the size of its batch"),
        (lambda _, x: (x, 1), torch.ones(3), "must return tensors"),
        (lambda _, x: torch.ones(2), pd.DataFrame({"a": [1]}), "DataFrame that no encoder reads"),
        (lambda m, x: m.encoder(x).values + len(x["a"]), {"a": [1, 2]}, "outside its encoder"),
    ],
)
def test_what_cannot_be_packaged_leaves_the_old_file(function, example, words, tmp_path):
    (path := tmp_path / "model.tsg").write_text("old")
    with pytest.raises((TypeError, ValueError), match=words):
        save(Function(function), example, path)
    assert [each.read_text() for each in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize("version", ["2.11.0", "2.12.1+cpu"])
def test_a_torch_that_would_ignore_bad_input_is_refused(version, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(torch, "__version__", TorchVersion(version))
    with pytest.raises(RuntimeError, match=re.escape(f"2.13 or later, but torch {version} is")):
        save(seeded(), (every_id(),), tmp_path / "model.tsg")
    for parse, command in ((parse_arguments, ["train"]), (train_daily.main, [])):
        with pytest.raises(SystemExit):
            parse([*command, "--out", str(tmp_path / "run"), "--package"])
        assert "needs torch 2.13 or later" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("kind", ["stack", "bag", "encoder"])
def test_an_export_with_offsets_takes_one_example(kind):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            tables = {name: nn.EmbeddingBag(9, 2, include_last_offset=True) for name in "ab"}
            self.encoder = Encoder({"a": Category(), "b": Category()}, 9)
            self.table = tables["a"] if kind == "bag" else nn.EmbeddingStack(tables)
            self.norm = torch.nn.BatchNorm1d(2 if kind == "bag" else 4)

        def forward(self, ids, offsets, dense):
            given = [self.encoder(ids, offsets)] if kind == "encoder" else [ids, offsets]
            pooled = self.norm(self.table(*given))
            return pooled if kind == "bag" else torch.cat([pooled + dense[:, :1], dense], 1)

    def example(size):
        bags = size if kind == "bag" else 2 * size
        ids = torch.arange(bags, dtype=torch.uint8 if kind == "encoder" else torch.int64)
        return ids + 65 * (kind == "encoder"), torch.arange(bags + 1), torch.rand(size, 3)

    model, sizes = nn.compact(Model()), [{0: torch.export.Dim.DYNAMIC}] * 3
    exported = torch.export.export(model, example(3), dynamic_shapes=sizes).module()
    assert_close(exported(*(one := example(1))), model(*one))
