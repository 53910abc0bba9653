"""Trains the installed command on a folder of logs, and checks its test loss against `predict`.

The script's arguments are the command, and a log in Criteo's format or "". It leaves the folder
`logs` behind.
"""

import gzip
import math
import random
import re
import subprocess
import sys
from pathlib import Path


def log_lines(path: str) -> list[str]:
    if path:
        data = Path(path).read_bytes()
        return (gzip.decompress(data) if path.endswith(".gz") else data).decode().splitlines()
    draw = random.Random(0)
    sites = [draw.randrange(40) for _ in range(10_000)]
    rows = ([int(draw.random() < site / 80), *[site % 7] * 13, *[site] * 26] for site in sites)
    return ["\t".join(map(str, row)) for row in rows]


def write_parts(folder: Path, lines: list[str], count: int = 12) -> None:
    folder.mkdir(exist_ok=True)
    for i in range(count):
        part = lines[len(lines) * i // count : len(lines) * (i + 1) // count]
        (folder / f"day_{i}.tsv").write_text("\n".join(part) + "\n")


def main(command: str, log: str) -> None:
    def run(*words: str) -> dict[str, float]:
        done = subprocess.run([command, *words], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return {name: float(n) for name, n in re.findall(r"test (\D+?) +([\d.]+)", done.stdout)}

    write_parts(Path("logs"), lines := log_lines(log))
    whole = run("train", "--data", "logs", "--out", "whole")
    run("predict", "whole", "--data", "logs", "--out", "scores.txt")
    pairs = list(zip(lines, map(float, Path("scores.txt").read_text().split()), strict=True))
    losses = [-math.log(p if line[0] == "1" else 1 - p) for line, p in pairs[len(pairs) * 4 // 5 :]]
    thinned = run("train", "--data", "logs", "--out", "thinned", "--keep-negatives", "0.25")
    print(f"all: {whole}\npredict: {sum(losses) / len(losses):.4f}\na quarter: {thinned}")
    assert abs(sum(losses) / len(losses) - whole["log loss"]) < 1e-4
    assert abs(thinned["calibration"] - 1) < 0.15


if __name__ == "__main__":
    main(*sys.argv[1:])
