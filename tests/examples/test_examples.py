import ast
import os
import re
import runpy
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import needs_torchscript
from movie_data import read_movielens
from next_item import NextItemModel
from processes import ROOT, TORCHRUN, needs_tool, python, run

import torch_sparsegrad as tsg
from torch_sparsegrad._command import run as run_command

pytestmark = pytest.mark.cpu_only


def test_movielens_folder(tmp_path):
    (tmp_path / "movies.csv").write_text(
        'movieId,title,genres\n9,"A, The",Drama|War\n4,B,(no genres listed)\n'
    )
    (tmp_path / "ratings.csv").write_text(
        "userId,movieId,rating,timestamp\n7,9,4.5,20\n2,9,1,5\n7,4,3,10\n"
    )
    assert [part.to_list() for part in read_movielens(tmp_path)] == [
        [[0], [1, 0]],
        [[0], [0, 1]],
        [[0, 1], []],
    ]


def figure(name, output):
    return float(re.search(rf"{name} +([\d.,]+)", output)[1].replace(",", ""))


CLICK = ("examples/train_click.py", "--examples", 40_000, "--rows", 2**16)


@pytest.fixture(scope="module")
def click_run(tmp_path_factory):
    out = tmp_path_factory.mktemp("click")
    return out, python(*CLICK, "--out", out, "--sweep", 0, 4).stdout


def assert_same_model(output, other):
    assert figure("log loss", output) == pytest.approx(figure("log loss", other), abs=3e-4)
    assert figure("weights", output) == pytest.approx(figure("weights", other), rel=0.01)


@pytest.mark.toolchain
def test_the_click_example_learns(click_run):
    out, output = click_run
    assert "generated" in output and figure("AUC", output) > 0.68 and figure("second", output) > 0
    assert 0 < figure("weights", output) < 2**16 and (out / "report.png").stat().st_size > 10_000


@pytest.mark.toolchain
def test_the_click_example_resumes_under_torchrun(click_run, tmp_path):
    run_command(
        ["train", *map(str, (*CLICK[1:], "--out", tmp_path, "--sweep", "--stop-after", 5120))]
    )
    output = python(*TORCHRUN, *CLICK, "--out", tmp_path, "--sweep", "--resume").stdout
    assert "Resuming after 5,120" in output
    assert_same_model(output, click_run[1])


@pytest.mark.slow
@pytest.mark.toolchain
def test_two_hosts_made_of_network_namespaces(click_run, tmp_path):
    needs_tool("ip", "the test across hosts")
    hosts = [f"tsg{os.getpid()}{side}" for side in "ab"]
    if run("ip", "netns", "add", hosts[0], check=False).returncode:
        pytest.skip("network namespaces need root")
    ranks = []
    try:
        run("ip", "netns", "add", hosts[1])
        run(*f"ip -n {hosts[0]} link add eth0 type veth peer name eth0 netns {hosts[1]}".split())
        for rank, host in enumerate(hosts):
            run("ip", "-n", host, "address", "add", f"192.0.2.{rank + 1}/24", "dev", "eth0")
            for link in ("lo", "eth0"):
                run("ip", "-n", host, "link", "set", link, "up")
        for rank, host in enumerate(hosts):
            command = ["ip", "netns", "exec", host, sys.executable, "-m", "torch.distributed.run"]
            command += ["--nnodes=2", f"--node-rank={rank}", "--master-addr=192.0.2.1"]
            command += [f"--local-addr=192.0.2.{rank + 1}"]
            command += [*map(str, CLICK), "--out", tmp_path, "--sweep"]
            variables = os.environ | {"GLOO_SOCKET_IFNAME": "eth0", "OMP_NUM_THREADS": "1"}
            ranks.append(
                subprocess.Popen(
                    command, env=variables, cwd=ROOT, stdout=subprocess.PIPE, text=True
                )
            )
        outputs = [process.communicate(timeout=240)[0] for process in ranks]
    finally:
        for process in ranks:
            process.terminate()
        for host in hosts:
            run("ip", "netns", "delete", host, check=False)
    assert_same_model(outputs[0], click_run[1])


def write_day(path, seed, count=4000):
    random = np.random.default_rng(seed)
    users, prices = random.integers(40, size=count), random.random(count)
    columns = {"user": users, "ad": random.integers(9, size=count).astype(str), "price": prices}
    columns |= {"seen": [[f"a{user}"] * (user % 3) for user in users], "weight": 1 + users % 2}
    columns["time"] = pd.to_datetime(random.integers(2**30, size=count), unit="s")
    pd.DataFrame(columns | {"clicked": (users % 2 == 1) ^ (prices > 0.5)}).to_parquet(path)


@needs_torchscript
def test_the_dcn_example_trains_resumes_and_takes_raw_rows(tmp_path, monkeypatch, capsys):
    def train(*more):
        words = tmp_path / "day*.parquet", tmp_path / "test.parquet", tmp_path / "run", *more
        monkeypatch.setattr(sys, "argv", ["train_dcn.py", *map(str, words)])
        scope = runpy.run_path(str(ROOT / "examples" / "train_dcn.py"), run_name="__main__")
        return scope, ast.literal_eval(capsys.readouterr().out)

    for seed, name in enumerate(["test", "day1", "day2"]):
        write_day(tmp_path / f"{name}.parquet", seed)
    assert train()[0]["step"] == 32
    write_day(tmp_path / "day10.parquet", 3)
    scope, results = train("--resume")
    assert scope["step"] == 16 and results["auc"] > 0.95
    cells = tsg.features.strings([[f"{user}", "3", "", "0.1", "2024-01-31"] for user in (1, 2)])
    odd, even = torch.jit.load(tmp_path / "run" / "model.pt")(
        cells.flat_values, cells.nested_row_splits[1]
    )
    assert odd > 0.5 > even


def test_the_dcn_example_has_25_lines_beside_its_model():
    source = (ROOT / "examples" / "train_dcn.py").read_text()
    _, *statements = (each for each in ast.parse(source).body if not isinstance(each, ast.ClassDef))
    assert sum(each.end_lineno - each.lineno + 1 for each in statements) <= 25


@pytest.mark.toolchain
def test_the_history_example_learns():
    printed = python("examples/train_history.py", "--steps", 150).stdout
    assert figure("AUC", printed) > 0.6
    assert figure("next item", printed) > 2 * figure("popularity", printed) > 0


def test_the_next_item_model_exports_for_any_batch_and_lengths():
    def inputs(*lengths):
        return (
            torch.randint(30, (sum(lengths),)),
            torch.tensor(lengths),
            torch.arange(sum(lengths) % 9),
        )

    model, any_size = NextItemModel(30).eval(), {0: torch.export.Dim.DYNAMIC}
    exported = torch.export.export(model, inputs(2, 4), dynamic_shapes=[any_size] * 3).module()
    for given in (inputs(1), inputs(3, 80, 1, 2)):
        torch.testing.assert_close(exported(*given), model(*given))
