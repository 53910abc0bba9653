"""Runs the benchmark, and prints its tables. docs/performance.md has the method."""

import argparse
import json
import platform
from importlib import metadata
from pathlib import Path

import steps
import torch
from timing import Settings, markdown

SUITES = {
    suite.__name__: suite
    for suite in (steps.ftrl, steps.lookup, steps.adagrad, steps.grad_v2, steps.collection)
}


def describe_machine(settings: Settings) -> str:
    hardware = platform.machine()
    if settings.device != "cpu":
        hardware = torch.cuda.get_device_name(settings.device)
    elif (cpuinfo := Path("/proc/cpuinfo")).exists():
        names = [line for line in cpuinfo.read_text().splitlines() if line.startswith("model name")]
        hardware = names[0].split(": ")[1] if names else hardware
    wanted = ("torch", "tensorflow_cpu", "fbgemm_gpu_cpu")
    found = {each.name.replace("-", "_"): each.version for each in metadata.distributions()}
    versions = ", ".join(f"{name} {found[name]}" for name in wanted if name in found)
    return f"{hardware}, {settings.threads} threads; {versions}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"default: all of {', '.join(SUITES)}")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--batch-scale", type=int, default=1, help="multiplies each batch's size")
    parser.add_argument("--click-log", type=Path, help="a log in Criteo's format, for real ids")
    parser.add_argument("--only", nargs="+", default=[], metavar="WORKLOAD")
    parser.add_argument("--json", type=Path, help="also write the results here")
    args = parser.parse_args()
    if unknown := set(args.suites) - set(SUITES):
        parser.error(f"there is no suite {sorted(unknown)}; choose among {list(SUITES)}")
    settings = Settings(args.device, args.threads, args.batch_scale, args.click_log, args.only)
    torch.set_num_threads(args.threads)
    print(describe_machine(settings))
    results = {}
    for name in args.suites or SUITES:
        results[name] = SUITES[name](settings)
        print(f"\n{name}: {SUITES[name].__doc__}\n\n{markdown(results[name])}", flush=True)
    if args.json:
        args.json.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
