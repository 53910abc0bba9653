"""Runs generated calls in a process of their own: on other builds of the library, or to soak."""

import argparse
import random

import torch
from samples import MAKERS, Draw
from samples.sample import FLOATS

SUITES = {
    # With a grid of 256 threads, "many" has more rows than the grid covers.
    "cuda": [
        ("empty", 16),
        *(("small", width) for width in (0, 1, 3, 16, 33, 128)),
        *(("hot", width) for width in (1, 16, 33)),
        ("many", 3),
    ],
    # This suite is small, as compute-sanitizer is slow. Its "large" call makes CUB sort in several
    # passes.
    "sanitizer": [
        *((size, width, torch.float32) for size in ("small", "hot") for width in (1, 16)),
        *(("small", width) for width in (3, 4, 8, 33)),
        ("many", 4, torch.float32),
        ("large", 4, torch.float32),
    ],
    "vectors": [("small", width) for width in (1, 3, 7, 16, 33, 64, 100, 260)]
    + [("hot", 20), ("many", 1)],
}


def samples_of(suite, names):
    for name in names:
        for i, (size, width, *given) in enumerate(SUITES[suite]):
            dtype = given[0] if given else FLOATS[(i + len(name)) % len(FLOATS)]
            yield MAKERS[name](Draw(random.Random(f"{name} {i}"), size, width, dtype))


def run_suite(suite, names):
    results = []
    for i, sample in enumerate(samples_of(suite, names)):
        for spoiler in sample.spoilers[i % 5 :: 5]:
            sample.check_spoiled(spoiler)
        results.append(sample.check())  # checks that a valid call works after a refused one
    return results


def soak(calls):
    names, valid, spoiled = sorted(MAKERS), 0, 0
    while valid + spoiled < calls:
        source = random.Random(valid)
        try:
            sample = MAKERS[names[valid % len(names)]](Draw(source))
            sample.check_spoiled(source.choice(sample.spoilers))
            sample.check()
        except Exception as error:
            raise AssertionError(f"the sample of seed {valid} failed") from error
        valid, spoiled = valid + 1, spoiled + 1
    print(f"{valid} valid and {spoiled} spoiled calls of {len(names)} ops went as they should")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ops", nargs="*", default=sorted(MAKERS))
    parser.add_argument("--suite", choices=list(SUITES))
    parser.add_argument("--save", help="a file for the suite's results")
    parser.add_argument("--soak", type=int, default=0, metavar="CALLS")
    parser.add_argument("--device")
    parser.add_argument("--share", type=int, nargs=2, default=(0, 1), metavar=("INDEX", "OF"))
    args = parser.parse_args()
    torch.set_default_device(args.device)
    if args.soak:
        soak(args.soak)
    if args.suite:
        results = run_suite(args.suite, args.ops[args.share[0] :: args.share[1]])
        if args.save:
            torch.save(results, args.save)
