"""Runs other programs for the tests. This module does not import torch."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
TORCHRUN = (
    "-m",
    "torch.distributed.run",
    "--standalone",
    "--local-addr=127.0.0.1",
    "--nproc-per-node=2",
)


def run(*command, env=None, check=True, timeout=900, cwd=ROOT):
    result = subprocess.run(
        [str(part) for part in command],
        env=os.environ | (env or {}),
        capture_output=True,
        text=True,
        timeout=timeout,
        cwd=cwd,
    )
    assert not check or result.returncode == 0, result.stdout[-4000:] + result.stderr[-6000:]
    return result


def python(*arguments, **options):
    return run(sys.executable, *arguments, **options)


def lacking(what, purpose):
    """Skips a test whose tool is missing. In CI it fails the test, as CI may skip nothing."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(
        f"{what} is missing, so {purpose} cannot run"
    )


def needs_tool(name, purpose):
    if shutil.which(name) is None:
        lacking(name, purpose)
