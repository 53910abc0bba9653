"""The CUDA kernels and their launch code, run on host threads under the sanitisers."""

import shutil

import native_builds
import pytest
import torch
from generated_calls import samples_of
from processes import ROOT, needs_tool, python
from samples import MAKERS

pytestmark = [pytest.mark.toolchain, pytest.mark.cpu_only]


@pytest.fixture(autouse=True)
def cuda_toolkit():
    needs_tool("nvcc", "the tests of the CUDA sources")


def run_on_host(library, sanitiser, *arguments, check=True):
    variables = native_builds.environment(library, sanitiser)
    return python(
        "tests/generated_calls.py", "--suite", "cuda", *arguments, env=variables, check=check
    )


@pytest.mark.parametrize("sanitiser", ["address", "thread"])
def test_every_op_agrees_with_its_cpu_kernel(sanitiser, tmp_path):
    """Every op has samples, so a new one fails here until it has a CUDA kernel."""
    run_on_host(
        native_builds.build("cuda", sanitiser),
        sanitiser,
        "--save",
        tmp_path / "results.pt",
    )
    for sample, results in zip(
        samples_of("cuda", sorted(MAKERS)), torch.load(tmp_path / "results.pt"), strict=True
    ):
        sample.slack *= 2
        sample.assert_close(results, sample.run())


FAULTS = {
    "a wrong index": (
        "sum += shared[other];",
        "sum += partial_sums[windows * width + other];",
        "address",
    ),
    "a missing barrier": ("__syncthreads();  // every sum is written", "", "thread"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught(fault, tmp_path):
    right, wrong, sanitiser = FAULTS[fault]
    source, out = tmp_path / "csrc", tmp_path / "out"
    shutil.copytree(ROOT / "csrc", source)  # with its times, so that one file is compiled again
    shutil.copytree(
        native_builds.build("cuda", sanitiser).parent, out, ignore=shutil.ignore_patterns("*.d")
    )
    text = (source / "cuda" / "pool.cu").read_text()
    assert text.count(right) == 1
    (source / "cuda" / "pool.cu").write_text(text.replace(right, wrong))
    library = native_builds.build("cuda", sanitiser, f"SOURCE={source}", out=out)
    result = run_on_host(library, sanitiser, "sparse_segment_sum_grad", check=False)
    assert result.returncode != 0 and f"{sanitiser.title()}Sanitizer" in result.stderr


def test_the_tests_that_need_a_device_that_defers():
    variables = native_builds.environment(native_builds.build("cuda", "address"), "address")
    files = "tests/cuda/test_deferred_errors.py", "tests/cuda/test_launches.py"
    result = python("-m", "pytest", "-q", *files, "-m", "not gpu", env=variables)
    assert "passed" in result.stdout and "skipped" not in result.stdout
