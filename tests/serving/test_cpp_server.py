"""Tests examples/serve under ThreadSanitizer. `make sanitize` instruments our library too."""

import os
import re
import shutil
import sys

import numpy as np
import pytest
import torch
import train_daily
from helpers import five_rows, needs_packages, needs_torchscript
from processes import needs_tool, python, run

import torch_sparsegrad as tsg

pytestmark = [pytest.mark.cpu_only, pytest.mark.toolchain]
# ThreadSanitizer cannot see how LibTorch's own code synchronises.
OPTIONS = {
    "TSAN_OPTIONS": "halt_on_error=1:ignore_noninstrumented_modules=1",
    "OMP_NUM_THREADS": "1",
}


@pytest.fixture(scope="module")
def serve(tmp_path_factory):
    needs_tool("cmake", "the C++ server's test")
    folder = tmp_path_factory.mktemp("serve")
    settings = [f"-DPYTHON={sys.executable}", "-DCMAKE_CXX_FLAGS=-fsanitize=thread -Wall -Werror"]
    settings.append(f"-DTORCH_SPARSEGRAD_LIBRARY={os.environ.get('SERVER_LIBRARY', '')}")
    run("cmake", "-S", "examples/serve", "-B", folder, *settings)
    run("cmake", "--build", folder)
    assert not re.search("libpython|libtorch_python", run("ldd", folder / "serve").stdout)
    return lambda *words, check=True: run(folder / "serve", *words, env=OPTIONS, check=check)


def numbers(text):
    return list(map(float, text.split()))


@pytest.fixture(scope="module")
def daily(tmp_path_factory):
    """Trains for five days. Returns the run's folder, some rows, and their scores on each day."""
    folder, scores = tmp_path_factory.mktemp("daily"), []
    logs = list(train_daily.generate_days(folder, 5, 4000))
    rows = np.concatenate([np.loadtxt(log, str, delimiter=",", skiprows=1)[:8, 1:] for log in logs])
    batch, checkpoint = (
        {f"c{i}": column.tolist() for i, column in enumerate(rows.T)},
        tsg.distributed.save,
    )

    def score_and_save(path, model, *rest, **options):
        with torch.no_grad():
            scores.append(model(batch).tolist())
        checkpoint(path, model, *rest, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tsg.distributed, "save", score_and_save)
        words = "--data", *logs, "--out", folder / "run", "--idle-days", 1, "--package"
        train_daily.main(list(map(str, words)))
    return folder / "run", [",".join(row) for row in rows], scores


@needs_packages
def test_after_each_day_it_scores_what_the_trainer_does(serve, daily):
    folder, rows, scores = daily
    result = serve(folder / "model.tsg", "--changes", folder, "--text", *rows)
    printed = re.split(r"after .*\n", result.stdout)[1:]
    assert len(set(printed)) == len(scores) == 5
    for got, want in zip(printed, scores, strict=True):
        assert numbers(got) == pytest.approx(want, abs=1e-5)
    assert (
        int(re.fullmatch(r"(\d+) requests .*, and all saw a whole version\n", result.stderr)[1])
        > 10
    )


@needs_packages
def test_it_refuses_wrong_files_and_goes_on(serve, daily, tmp_path):
    folder, rows, scores = daily
    for name, day in {"1": 1, "2": 1, "3": 3, "4": 2, "10": 2}.items():
        shutil.copy(folder / f"day{day}" / "changes.safetensors", tmp_path / f"{name}.safetensors")
    os.truncate(tmp_path / "4.safetensors", 2000)
    result = serve(folder / "model.tsg", "--changes", tmp_path, "--text", *rows, check=False)
    assert re.match(r".*already.*\n.*out of order.*\n.*cut short.*\n.* all saw", result.stderr)
    assert numbers(result.stdout.rpartition("safetensors")[2]) == pytest.approx(scores[1], abs=1e-5)
    (cut := tmp_path / "model.tsg").write_bytes((folder / "model.tsg").read_bytes()[:-1])
    assert "cut short" in serve(cut, "--text", rows[0], check=False).stderr
    assert "takes 2 tensor(s), but got 1" in serve(folder / "model.tsg", "1,2", check=False).stderr


@needs_torchscript
@needs_packages
def test_the_commands_models(serve, tmp_path):
    words = "--examples", 5000, "--rows", 4096, "--out", tmp_path, "--package", "int8", "--sweep"
    assert "model.pt, model.tsg" in python("-m", "torch_sparsegrad", "train", *words).stdout
    rows = [[str(7 * i + column) for column in range(20)] for i in range(3)]
    texts = ["\t".join(rows[0]), "1\t" + "\t".join(rows[1]), " \t".join(rows[2])]
    cells = tsg.features.strings(rows)
    want = torch.jit.load(tmp_path / "model.pt")(cells.flat_values, cells.nested_row_splits[1])
    for name, error in (("model.pt", 1e-6), ("model.tsg", 1e-3)):
        printed = serve(tmp_path / name, "--text", *texts).stdout
        assert numbers(printed) == pytest.approx(want.tolist(), abs=error)
        refusal = serve(tmp_path / name, "--text", "a", check=False).stderr
        assert "has 1 cells, but must have 21 or 20" in refusal


@needs_torchscript
def test_a_scripted_table(serve, tmp_path):
    torch.jit.script(five_rows()).save(path := tmp_path / "table.pt")
    assert serve(path, "1,1,3", "0,0,3").stdout.split() == ["0", "2.666667", "0"]
    assert "ids[0] = 5 is outside" in serve(path, "5", "0", check=False).stderr
