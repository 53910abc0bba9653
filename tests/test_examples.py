import gzip
import os
import re
import subprocess
import sys
import zlib

import pytest
import torch
from click_log import CRITEO, batches, read_log
from click_report import Scores
from delimited import DataError
from helpers import five_rows, needs_torchscript
from movie_data import read_movielens
from processes import ROOT, TORCHRUN, needs_tool, python, run

pytestmark = pytest.mark.cpu_only

CLEAN = "age,Clicked,city\n31,1,Zürich\n-2,0,\n7,0,007\n"


def crc(*texts):
    return [zlib.crc32(text.encode()) % 1000 for text in (*texts, "bias=1")]


def read(tmp_path, data, label="clicked", numeric=("age",)):
    (tmp_path / "log").write_bytes(data.encode() if isinstance(data, str) else data)
    blocks = list(read_log(tmp_path / "log", 1000, label, numeric))
    return [torch.cat(column).tolist() for column in zip(*blocks, strict=True)]


@pytest.mark.parametrize(
    "data",
    [
        CLEAN,
        CLEAN.rstrip(),
        gzip.compress(CLEAN.encode(), mtime=0),
        *(CLEAN.replace(",", separator) for separator in ("\t", ";", "|", ", ")),
        *(CLEAN.encode(encoding) for encoding in ("utf-8-sig", "utf-16", "cp1252")),
        *(CLEAN.replace("\n", end) for end in ("\r\n", "\r", "\n\n", ",\n", "\n,,\n", "\n  \n")),
        CLEAN.replace("ü", "u\u0308").replace(",1,", ",1.0E+00,"),
        "Clicks, by city\n\n" + CLEAN,
        "sep=;\r\n" + CLEAN.replace(",", ";"),
        CLEAN.replace("31,1", '"31.0","true"'),
        "".join(
            f"{index},{line}\n"
            for index, line in zip(["", 0, 1, 2], CLEAN.splitlines(), strict=True)
        ),
    ],
    ids=lambda data: repr(data[:24]),
)
def test_a_file_as_people_save_it(tmp_path, data):
    want = [crc("AGE=b5", "CITY=Zürich"), crc("AGE=-2", "CITY="), crc("AGE=b3", "CITY=007")]
    assert read(tmp_path, data) == [want, [1, 0, 0]]


def test_criteos_format(tmp_path):
    row = "\t".join(["1", *"3456789012345", *["00001234"] * 25, ""]) + "\n"
    ids, labels = read(tmp_path, row * 2, "label", ())
    assert labels == [1, 1] and ids[0][:2] + ids[0][-3:] == crc(
        "I1=3", "I2=b3", "C25=00001234", "C26="
    )
    for above in ("\ufeff", "A title\n", "\t".join(CRITEO) + "\n"):
        assert read(tmp_path, above + row * 2, "label", ()) == [ids, labels]
    with pytest.raises(DataError, match="line 1"):
        read(tmp_path, row[:-30] + "\n" + row, "label", ())


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("", "no header with a column named 'CLICKED'"),
        (CLEAN.replace("age", "years"), "no column 'AGE'"),
        (CLEAN.replace("city", "age"), "two columns are named AGE"),
        (CLEAN + "5,maybe,Oslo\n", "data row 4: CLICKED is 'maybe'"),
        (CLEAN + '"1,5",1,Oslo\n', "data row 4: AGE is '1,5'"),
        (CLEAN.replace(",", ";") + "1.250;1;Oslo\n", "may mark thousands"),
        (CLEAN + "5,1\n", "Expected 3 columns, got 2"),
        (gzip.compress(CLEAN.encode())[:-9], "cannot be read"),
        (b"PK\x03\x04", "workbook"),
    ],
    ids=range(9),
)
def test_a_bad_file_gets_its_cause(tmp_path, data, message):
    with pytest.raises(DataError, match=message):
        read(tmp_path, data)


def test_batches_cross_blocks():
    blocks = [(part, part) for part in torch.arange(20).split([3, 9, 1, 7])]
    assert [ids.tolist() for ids, _ in batches(blocks, 4, 5, 18)] == [
        list(range(i, min(i + 4, 18))) for i in range(5, 18, 4)
    ]


def test_scores_match_their_definitions():
    logits, labels, scores = torch.randn(500), (torch.rand(500) < 0.3).float(), Scores()
    scores.add(logits, labels)
    pairs = logits[labels == 1, None] > logits[labels == 0]
    assert scores.auc == pytest.approx(pairs.float().mean().item(), abs=1e-4)
    assert scores.log_loss == pytest.approx(
        -((2 * labels - 1) * logits).sigmoid().log().mean().item()
    )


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
    python(*CLICK, "--out", tmp_path, "--sweep", "--stop-after", 5120)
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


@pytest.mark.toolchain
def test_the_history_example_learns():
    assert figure("AUC", python("examples/train_history.py", "--steps", 150).stdout) > 0.6


@pytest.mark.toolchain
@needs_torchscript
def test_serving_without_python(click_run, tmp_path):
    needs_tool("cmake", "the serving test")
    run("cmake", "-S", "examples/serve", "-B", tmp_path, f"-DPYTHON={sys.executable}")
    run("cmake", "--build", tmp_path)
    serve, click = tmp_path / "serve", click_run[0] / "model.pt"
    assert (
        "libpython" not in run("ldd", serve).stdout
        and "libtorch_python" not in run("ldd", serve).stdout
    )
    torch.jit.script(five_rows()).save(tmp_path / "table.pt")
    assert run(serve, tmp_path / "table.pt", "1,1,3", "0,0,3").stdout.split() == [
        "0",
        "2.666667",
        "0",
    ]
    assert (
        "ids[0] = 5 is outside" in run(serve, tmp_path / "table.pt", "5", "0", check=False).stderr
    )
    ids = torch.randint(2**16, (3, 21))
    printed = run(serve, click, ";".join(",".join(map(str, row)) for row in ids.tolist())).stdout
    assert list(map(float, printed.split())) == pytest.approx(
        torch.jit.load(click)(ids).tolist(), abs=1e-6
    )
