"""The daily example never loses a trained run, and resumes one."""

import re

import numpy as np
import pytest
import torch
import train_daily
from safetensors.torch import load_file

pytestmark = [pytest.mark.cpu_only, pytest.mark.toolchain]


def train(out, *options):
    train_daily.main(list(map(str, ("--out", out, "--max-rows", 4096, *options))))


def files_in(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    """Each day has another median, so a resumed run must take its ids from the checkpoint."""
    folder = tmp_path_factory.mktemp("logs")
    for day in range(3):
        sizes = np.random.default_rng(day).integers(0, 50 * (day + 1), 1500)
        rows = "".join(f"{int(size > 30)},{size},c{size % 7}\n" for size in sizes)
        (folder / f"{day}.csv").write_text(f"label,size,city\n{rows}")
    return sorted(folder.iterdir())


def test_a_resumed_run_equals_an_unbroken_one(logs, tmp_path):
    unbroken, resumed, numeric = tmp_path / "unbroken", tmp_path / "resumed", ("--numeric", "size")
    train(unbroken, "--data", *logs, *numeric)
    train(resumed, "--data", *logs[:2], *numeric)
    with pytest.raises(SystemExit, match=r"does not fit.*of_SIZE"):
        train(resumed, "--data", *logs, "--resume")
    train(resumed, "--data", *logs[1:], *numeric, "--resume")
    changes = [load_file(each / "day3" / "changes.safetensors") for each in (unbroken, resumed)]
    assert torch.equal(changes[0]["header"], changes[1]["header"])  # the digests of both models
    assert (
        max(len(each) for name, each in changes[0].items() if name.startswith("ids/")) > 5
        and not (resumed / "day4").exists()
    )


def test_a_mistake_leaves_the_trained_run_and_a_new_run_moves_it_aside(logs, tmp_path):
    train(tmp_path, "--data", logs[0], "--days", 2)
    before = files_in(tmp_path)
    for mistake in (
        ("--data", logs[0], "--label", "clicked"),
        ("--data", logs[0], logs[0].with_name("missing.csv")),
        ("--data", logs[0], "--days", 3, "--resume"),
        ("--resume",),
    ):
        with pytest.raises(SystemExit, match="error: "):
            train(tmp_path, *mistake)
        assert files_in(tmp_path) == before
    train(tmp_path, "--data", logs[1], "--days", 1)
    assert files_in(tmp_path / "earlier-1") == before and not (tmp_path / "day2").exists()


def test_it_learns_and_forgets(tmp_path, capsys):
    train(tmp_path, "--days", 6, "--max-rows", 2**20)
    lines = capsys.readouterr().out.replace(",", "").splitlines()[:6]
    days = [list(map(float, re.findall(r"[\d.]+", line))) for line in lines]
    _, held, evicted, _, losses = zip(*days, strict=True)
    assert losses[-1] < losses[0] < 0.65 and min(evicted) > 0 and held[-1] < 1.2 * held[-3]
    assert (tmp_path / "report.png").stat().st_size > 10_000
