"""Benchmarks whole models under this checkout against the last release.

Two versions cannot share a process, so each runs this file as a program. For each line of its
input, the program runs a short burst of steps and prints their median time.
"""

import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import models
import ours
import torch
from timing import SECONDS_A_TURN, Row, Settings
from workloads import BATCHES

RELEASE = "939cf56"
ROOT = Path(__file__).resolve().parents[1]
_TURNS = 40
_PAUSE_SECONDS = 0.03  # lets the previous turn's threads stop spinning


def _built_release() -> Path | None:
    """Builds the last release and returns its folder. The first call takes minutes.

    Returns None outside a clone that has the release's commit.
    """
    folder = ROOT / "build" / f"release-{RELEASE}"
    if not (folder / "torch_sparsegrad" / "libtorch_sparsegrad.so").exists():
        archive = subprocess.run(["git", "archive", RELEASE], cwd=ROOT, capture_output=True)
        if archive.returncode != 0:
            return None
        folder.mkdir(parents=True, exist_ok=True)
        subprocess.run(["tar", "x"], cwd=folder, input=archive.stdout, check=True)
        build = [sys.executable, "setup.py", "build_ext", "--inplace"]
        subprocess.run(build, cwd=folder, capture_output=True, check=True)
    return folder


def _race(roots: dict[str, Path], model: str, settings: Settings) -> dict[str, float]:
    arguments = [model, settings.device, str(settings.threads), str(settings.batch_scale)]
    workers = {
        name: subprocess.Popen(
            [sys.executable, __file__, *arguments],
            env=os.environ | {"PYTHONPATH": str(root)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        for name, root in roots.items()
    }
    samples: dict[str, list[float]] = {name: [] for name in workers}
    for _ in range(1 + _TURNS):
        for name, worker in workers.items():
            assert worker.stdin and worker.stdout
            print(file=worker.stdin, flush=True)
            samples[name].append(float(worker.stdout.readline()))
            time.sleep(_PAUSE_SECONDS)
    for worker in workers.values():
        worker.communicate()
    return {name: statistics.median(times[1:]) for name, times in samples.items()}


def release(settings: Settings) -> list[Row]:
    """The stack's step in ms, beside that of the last release."""
    roots = {"now": ROOT} | ({RELEASE: folder} if (folder := _built_release()) else {})
    rows: list[Row] = []
    for model in models.chosen(settings):
        times = _race(roots, model.name, settings)
        ratio = {"speed-up": times[RELEASE] / times["now"]} if RELEASE in times else {}
        rows.append({"model": model.name, **times, **ratio})
    return rows


def _take_turns(name: str, device: str, threads: str, batch_scale: str) -> None:
    torch.set_num_threads(int(threads))
    (model,) = models.chosen(Settings(device, batch_scale=int(batch_scale), only=[name]))
    step = ours.training_step(*models.rowwise(model.stack(device)), model.batches(device)[0])
    wait = torch.cuda.synchronize if device != "cpu" else lambda: None
    for _ in sys.stdin:
        deadline, times = time.perf_counter() + SECONDS_A_TURN, list[float]()
        while len(times) <= BATCHES or time.perf_counter() < deadline:
            start = time.perf_counter()
            step(len(times) % BATCHES)
            wait()
            times.append(time.perf_counter() - start)
        print(1000 * statistics.median(times[1:]), flush=True)


if __name__ == "__main__":
    _take_turns(*sys.argv[1:])
