"""Prints the registers, spills and inner loops of the main CUDA kernels. It needs no GPU.

It takes nvcc, and an nvdisasm on PATH or from the Triton of `make cuda-wheel`'s environment. A
kernel's loops over rows are its innermost ones that load ids and four rows. The shortest is the
common case's, with 32-bit ids and no weights, and the longest is the general one. Of a rule's forms
it prints the worst figures. It fails if a kernel spills.
"""

import argparse
import itertools
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
SOURCES = {
    "pool": "csrc/cuda/pool.cu",
    **{path.stem: str(path.relative_to(ROOT)) for path in sorted(ROOT.glob("csrc/rules/*.cpp"))},
}
FLAGS = ["-std=c++20", "-O3", "--extended-lambda", "--fmad=false", "-DUSE_CUDA"]  # as in setup.py
ROWS_IN_FLIGHT = 4
# The load instruction that a loop runs once per row, by the rows' type.
ROW_LOADS = {"float": "LDG.E.128", "Float16": "LDG.E.64", "BFloat16": "LDG.E.64"}
# A 32-bit load of an id. It tells a loop over rows from the loop over a bag's partial sums.
ID_LOAD = "LDG.E R"


class Kernel(NamedTuple):
    job: str
    rows: str
    registers: int
    spilled_bytes: int
    instructions_a_row: list[float]


def run(*command: object, text: str | None = None) -> str:
    done = subprocess.run(
        list(map(str, command)), cwd=ROOT, input=text, text=True, capture_output=True, check=False
    )
    if done.returncode != 0:
        sys.exit(f"{command[0]} failed:\n{done.stderr}")
    return done.stdout + done.stderr


def disassembler() -> str:
    triton = ROOT.glob("build/envs/*/lib/*/site-packages/triton/backends/nvidia/bin/nvdisasm")
    if found := shutil.which("nvdisasm") or next(triton, None):
        return str(found)
    sys.exit("nvdisasm was not found; put it on PATH, or run `make cuda-wheel`")


def innermost_loops(code: str) -> list[list[str]]:
    """Returns each innermost loop's instructions, from a label to the branch back to it."""
    instructions: list[str] = []
    labels: dict[str, int] = {}
    loops, last_end = [], 0
    for line in code.splitlines():
        if label := re.match(r"(\.L_\w+):", line):
            labels[label[1]] = len(instructions)
        elif instruction := re.match(r"\s+/\*\w+\*/\s+(.*);", line):
            instructions.append(instruction[1])
            branch = re.search(r"BRA.*(\.L_\w+)", line)
            if branch and (start := labels.get(branch[1])) is not None:
                loops += [instructions[start:]] if start >= last_end else []
                last_end = len(instructions)
    return loops


def kernels_in(name: str, architecture: str) -> Iterator[Kernel]:
    """Compiles a source, and yields its kernels that pool aligned float32 or 16-bit rows."""
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder, "kernels.cubin")
        options = *FLAGS, "-Icsrc", "-Icsrc/cuda", f"-arch={architecture}", "-Xptxas=-v", "-cubin"
        report = run("nvcc", *options, "-x", "cu", SOURCES[name], "-o", cubin)
        sections = re.split(r"^\.text\.(\w+):$", run(disassembler(), "-c", cubin), flags=re.M)
    code = dict(zip(sections[1::2], sections[2::2], strict=True))
    usage = r"Compiling entry function '(\w+)'.*?(\d+) bytes spill stores.*?Used (\d+) registers"
    for symbol, spilled, registers in re.findall(usage, report, re.S):
        readable = run("c++filt", "--no-recurse-limit", text=symbol).replace("tsg::", "")
        kind = re.search(r"(pool_into|reduce_into|sum_later_chunks)<(\w+), 4\b", readable)
        if kind and kind[2] in ROW_LOADS:
            sink = re.search(r"(?:Write|Update)Sink<(\w+)", readable)
            rows = kind[2] if not sink or sink[1] == kind[2] else f"{kind[2]} to {sink[1]}"
            lengths = [
                len(loop) / ROWS_IN_FLIGHT
                for loop in innermost_loops(code[symbol])
                if sum(ROW_LOADS[kind[2]] in each for each in loop) >= ROWS_IN_FLIGHT
                and any(ID_LOAD in each for each in loop)
            ]
            job = f"{name}, later chunks" if kind[1] == "sum_later_chunks" else name
            yield Kernel(job, rows, int(registers), int(spilled), lengths)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sources", nargs="*", help=f"default: all of {', '.join(SOURCES)}")
    parser.add_argument("--architecture", default="sm_90")
    options = parser.parse_args()
    if unknown := set(options.sources) - set(SOURCES):
        parser.error(f"{sorted(unknown)} are not among {list(SOURCES)}")
    with ThreadPoolExecutor(2) as threads:
        found = threads.map(
            lambda name: sorted(kernels_in(name, options.architecture)), options.sources or SOURCES
        )
        kernels = [kernel for own in found for kernel in own]
    print(
        "| kernel | rows | registers | spilled bytes | instructions a row | in the general loop |"
    )
    print("|---" * 6 + "|")
    for names, alike in itertools.groupby(kernels, lambda kernel: kernel[:2]):
        figures = [(*each[2:4], min(each[4]), max(each[4])) for each in alike]
        print("|", " | ".join(map(str, (*names, *map(max, zip(*figures, strict=True))))), "|")
    if not kernels or any(kernel.spilled_bytes for kernel in kernels):
        sys.exit("a kernel spills" if kernels else "no kernel was recognised")


if __name__ == "__main__":
    main()
