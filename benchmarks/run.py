"""Runs the benchmark, and prints its tables. docs/performance.md has the method."""

import argparse
import multiprocessing
import platform
from concurrent.futures import ProcessPoolExecutor
from importlib import metadata
from pathlib import Path

import card
import growing
import growth
import headlines
import layouts
import models
import predictions
import ragged_ops
import raw_logs
import release
import rules
import sequences
import serving
import sharded_models
import sharding
import steps
import torch
from timing import Row, Settings, markdown

SUITES = {
    suite.__name__: suite
    for suite in (
        *(models.models, models.kinds, release.release),
        *(models.more_tables, models.adagrad, card.card),
        *(steps.ftrl, steps.lookup, steps.grad_v2, steps.collection),
        *(raw_logs.hashing, raw_logs.raw_log, raw_logs.one_row),
        *(growing.hash_table, growing.collisions, growing.tracker),
        *(rules.rules, rules.guards, rules.twice),
        *(
            growth.scaling,
            growth.memory,
            ragged_ops.ragged,
            sequences.sequences,
            ragged_ops.variant,
        ),
        *(layouts.csr, layouts.compact),
        *(serving.quantized, serving.changes, serving.requests_during_changes, serving.routes),
        *(sharded_models.sharded_models, sharded_models.sharded_limits),
        *(sharded_models.sharded_dlrm, predictions.more_ranks, predictions.distant_ranks),
        *(sharding.sharded_table, sharding.sharded_memory),
    )
}
CPU_ONLY: tuple[str, ...] = ("memory", "hashing", "raw_log", "one_row", "collisions")
CPU_ONLY += ("quantized", "changes", "requests_during_changes", "routes")
CPU_ONLY += ("sharded_models", "more_ranks", "sharded_table", "sharded_memory")
CPU_ONLY += ("sharded_limits", "sharded_dlrm", "distant_ranks")


def describe_machine(settings: Settings) -> str:
    hardware = platform.machine()
    if settings.device != "cpu":
        hardware = torch.cuda.get_device_name(settings.device)
    elif (cpuinfo := Path("/proc/cpuinfo")).exists():
        names = [line for line in cpuinfo.read_text().splitlines() if line.startswith("model name")]
        hardware = names[0].split(": ")[1] if names else hardware
    wanted = ("torch", "tensorflow_cpu", "fbgemm_gpu_cpu", "fbgemm_gpu", "torchrec", "vowpalwabbit")
    found = {each.name.replace("-", "_"): each.version for each in metadata.distributions()}
    versions = ", ".join(f"{name} {found[name]}" for name in wanted if name in found)
    return f"{hardware}, {settings.threads} threads; {versions}"


def run_suite(name: str, settings: Settings) -> list[Row]:
    torch.set_num_threads(settings.threads)
    return SUITES[name](settings)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"default: all of {', '.join(SUITES)}")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--batch-scale", type=int, default=1, help="multiplies each batch's size")
    parser.add_argument("--click-log", type=Path, help="a log in Criteo's format, for real ids")
    parser.add_argument("--only", nargs="+", default=[], metavar="WORKLOAD")
    parser.add_argument("--chart", type=Path, help="draw the headline speed-ups in this image file")
    args = parser.parse_args()
    if unknown := set(args.suites) - set(SUITES):
        parser.error(f"there is no suite {sorted(unknown)}; choose among {list(SUITES)}")
    settings = Settings(args.device, args.threads, args.batch_scale, args.click_log, args.only)
    print(describe_machine(settings))
    left_out = ("card",) if args.device == "cpu" else CPU_ONLY
    results: dict[str, list[Row]] = {}
    for name in args.suites or [suite for suite in SUITES if suite not in left_out]:
        # In a process of its own, as the peers keep memory that the next suite needs.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            rows = results[name] = process.submit(run_suite, name, settings).result()
        print(f"\n{name}: {SUITES[name].__doc__}\n\n{markdown(rows)}", flush=True)
    if speed_ups := headlines.speed_ups(results):
        table = markdown(headlines.table(speed_ups))
        print(f"\nheadlines: The speed-ups over the best peer.\n\n{table}")
        if args.chart:
            headlines.draw(speed_ups, describe_machine(settings), args.chart)


if __name__ == "__main__":
    main()
