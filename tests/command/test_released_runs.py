"""Resumes runs of release 939cf56's click example, which stopped after 256 examples.

`scores.pt` has the predictions that the release itself reached by resuming each run. To store them
again, run this file under that release's package, with the path of its example.
"""

import random
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import torch_sparsegrad as tsg

STORED = Path(__file__).parents[1] / "released" / "click_939cf56"
OPTIONS = {
    "log.csv": "--numeric age --list tags=| --cross flag,tags age,site",
    "log.svm": "--model wide",
}
pytestmark = pytest.mark.cpu_only


def write_log(folder, name):
    """Writes a log, and returns each row's feature cells.

    The values, such as "1.0" and "True", are of the kinds whose different spellings share an id in
    the current version.
    """
    draw, rows = random.Random(0), []
    for _ in range(1000):
        site, age = int(draw.random() * 6), int(draw.random() * 90)
        cells = [f"a{site} |b{age % 3}", f"{site}.0", str(age > 40), str(age or "NA")]
        tokens = f"{site}:1 99:{age / 10}"
        rows.append([str(site % 2), *(cells if name == "log.csv" else [tokens])])
    header, separator = ("label,tags,site,flag,age\n", ",") if name == "log.csv" else ("", " ")
    (folder / name).write_text(header + "".join(separator.join(row) + "\n" for row in rows))
    return [row[1:] for row in rows]


def arguments(folder, name):
    words = "--data", folder / name, "--out", folder / "run", "--rows", 256, "--batch-size", 64
    return [*map(str, words), "--sweep", *OPTIONS[name].split()]


def scores(folder, rows):
    cells = tsg.features.strings(rows[:50])
    return torch.jit.load(folder / "run" / "model.pt")(
        cells.flat_values, cells.nested_row_splits[1]
    )


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@pytest.mark.parametrize("name", OPTIONS)
def test_it_resumes_with_the_same_ids(name, tmp_path, capsys):
    from torch_sparsegrad._command import run

    rows = write_log(tmp_path, name)
    shutil.copytree(STORED / name, tmp_path / "run" / "checkpoint")
    # The second run resumes from a checkpoint in the current format.
    for stop in (["--stop-after", "512"], []):
        run(["train", *arguments(tmp_path, name), "--resume", *stop])
    assert "Resuming after 256" in capsys.readouterr().out
    torch.testing.assert_close(scores(tmp_path, rows), torch.load(STORED / "scores.pt")[name])


def test_a_run_with_crc_ids_loads_as_weights_and_does_not_resume(tmp_path):
    from torch_sparsegrad._command import run

    model = torch.nn.ModuleDict({"wide": tsg.nn.EmbeddingBag(256, 1)})
    assert tsg.distributed.load(STORED / "log.svm", model)["seen"] == 256
    tsg.distributed.save(tmp_path / "checkpoint", model, extra={"seen": 256, "curve": []})
    with pytest.raises(SystemExit, match=r"CRC-32 ids.*tsg\.distributed\.load"):
        run(["train", "--out", str(tmp_path), "--resume"])


def store(example, folder):
    expected = {}
    for name in OPTIONS:
        rows, command = write_log(folder, name), [sys.executable, example, *arguments(folder, name)]
        subprocess.run([*command, "--stop-after", "256"], check=True)
        shutil.copytree(folder / "run" / "checkpoint", STORED / name)
        subprocess.run([*command, "--resume"], check=True)
        expected[name] = scores(folder, rows)
    torch.save(expected, STORED / "scores.pt")


if __name__ == "__main__":
    store(sys.argv[1], Path())  # a relative path, because the checkpoint's index records it
