"""Every snippet of the README and the manual runs."""

import doctest
import gzip
import importlib.util
import re
import shlex
import sys
from pathlib import Path

import pytest
import torch
from helpers import HAS_TORCHSCRIPT, SAVES_PACKAGES
from processes import ROOT, TORCHRUN, lacking, python, run

import torch_sparsegrad as tsg

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
pytestmark = [pytest.mark.toolchain, pytest.mark.cpu_only]


def blocks(page, language):
    found = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
    assert {each for each, _ in found} <= {"python", "pycon", "sh", "text"}
    return [code for each, code in found if each == language]


def programs(page):
    """A page's blocks are one program, but each block that runs on several ranks is its own.

    Under torchrun, a second `init_process_group` in one process can read the other rank's address
    from the first, and then hangs.
    """
    found = blocks(page, "python")
    apart = [code for code in found if has_ranks(code)]
    return filter(None, ["\n".join(code for code in found if code not in apart), *apart])


def has_ranks(source):
    return "init_process_group" in source or source.startswith("# torchrun")


def run_python(source, folder):
    for peer in ("tensorflow", "keras", "torchrec"):
        if f"import {peer}" in source and importlib.util.find_spec(peer) is None:
            lacking(peer, "the snippets that compare with it")
    if "torch.jit" in source and not HAS_TORCHSCRIPT:
        pytest.skip("this torch has no TorchScript")
    if "serving.save" in source and not SAVES_PACKAGES:
        pytest.skip("this torch cannot save a package")
    (folder / "page.py").write_text(source)
    assert source.count("init_process_group(") <= 1
    python(*(TORCHRUN if has_ranks(source) else []), "page.py", cwd=folder)


def run_command(line, folder):
    """In a folder that stands for the clone. Commands that take minutes have their own checks."""
    words = shlex.split(line, comments=True)
    if words[0] == "pip":  # tools/check_install.sh installs for real
        python("-m", "pip", "install", "--dry-run", "--no-deps", "--no-build-isolation", *words[2:])
        return
    if words[0] == "make":
        planned = run(
            "make",
            "--dry-run",
            "--no-print-directory",
            *words[1:],
            "VENV=.venv",
            env={"MAKEFLAGS": "", "ARGS": ""},
        )
        if words[1] != "example":
            return
        line = planned.stdout.splitlines()[-1].replace(f"{ROOT}/", "")
    line = line.partition("    #")[0]
    is_training = re.search(r"torch.sparsegrad train|train_click", line)
    shorter = " --rows 4096 --sweep 1" if is_training else ""
    shorter += " --examples 2000" if shorter and "--data" not in line else ""
    line = re.sub("^torch-sparsegrad", ".venv/bin/python -m torch_sparsegrad", line)
    run("bash", "-c", re.sub("^torchrun", ".venv/bin/torchrun", line) + shorter, cwd=folder)


@each_page
def test_snippets(page, tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    (tmp_path / ".venv").symlink_to(Path(sys.prefix))
    rows = "".join(f"{i % 2},{i % 60},c{i % 7}\n" for i in range(600))
    (tmp_path / "clicks.csv.gz").write_bytes(gzip.compress(f"clicked,age,city\n{rows}".encode()))
    (tmp_path / "logs").mkdir()
    (tmp_path / "logs" / "day_1.csv").write_text(f"label,age,city\n{rows}")
    for source in programs(page):
        run_python(source, tmp_path)
    for line in "".join(blocks(page, "sh")).splitlines():
        run_command(line, tmp_path)
    scope = {"torch": torch, "tsg": tsg}
    examples = doctest.DocTestParser().get_doctest(
        "\n".join(blocks(page, "pycon")), scope, page.name, None, 0
    )
    assert doctest.DocTestRunner().run(examples).failed == 0


@each_page
def test_a_page_opens_with_a_program(page):
    assert re.search(r"^```(python|pycon|sh)$", page.read_text().split("\n## ")[0], re.MULTILINE)


@each_page
def test_links(page):
    for target, anchor in re.findall(r"\]\(([\w./-]+)(?:#([\w-]+))?\)", page.read_text()):
        assert (page.parent / target).exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", (page.parent / target).read_text(), re.MULTILINE)
            words = [re.sub(r"[^\w -]", "", heading.lower()) for heading in headings]
            assert anchor in [each.replace(" ", "-") for each in words]


def test_the_keras_guide_on_a_real_log(request, tmp_path):
    _, *guide = blocks(ROOT / "docs" / "keras.md", "python")
    assert sum(bool(line) for line in guide[1].splitlines()) <= 15
    if not (log := request.config.getoption("click_log")):
        pytest.skip("needs --click-log")
    data = f"""
import numpy as np, pandas as pd
log = pd.read_csv({str(Path(log).resolve())!r}, sep="\\t", header=None, dtype=str).fillna("")
words, clicked = log.iloc[:, 14:].to_numpy(object), log[0].to_numpy("float32")
counts = log.iloc[:, 1:14].replace("", "-1").to_numpy("float32")
"""
    run_python("\n".join([data, *guide]), tmp_path)


def test_the_api_reference_is_current():
    assert python("tools/api_reference.py").stdout == (ROOT / "docs" / "api.md").read_text(), (
        "run make docs"
    )


def test_the_benchmark_runs():
    output = python("benchmarks/run.py", "ftrl", "--only", "small").stdout
    assert re.search(r"\| small( \| [\d.,]+){7,} \|", output)
    output = python("benchmarks/run.py", "models", "--only", "criteo").stdout
    assert re.search(r"\| criteo( \| [\d.,]+){3,} \|", output)
