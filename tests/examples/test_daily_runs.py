"""The daily example never loses a trained run, and resumes one."""

import numpy as np
import pytest
import torch
import train_daily
from daily_model import DailyModel
from helpers import same_bits
from safetensors.torch import load_file

import torch_sparsegrad as tsg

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
    with pytest.raises(SystemExit, match="--numeric: the checkpoint has"):
        train(resumed, "--data", *logs, "--resume")
    train(resumed, "--data", *logs[1:], *numeric, "--resume")
    served = [
        tsg.distributed.load_for_serving(o / "checkpoint", DailyModel(0))
        for o in (unbroken, resumed)
    ]
    assert served[0].table.num_keys > 5
    assert same_bits(*([*each.table.items(), each.head.weight] for each in served))
    changes = [load_file(each / "day3" / "changes.safetensors") for each in (unbroken, resumed)]
    assert (
        torch.equal(changes[0]["header"], changes[1]["header"]) and not (resumed / "day4").exists()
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
