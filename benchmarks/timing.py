"""Times contenders against each other, and prints tables."""

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import torch
from workloads import BATCHES, LARGE, ODD, SMALL, Workload, click_workload

# A contender is a function to time. Each call runs once, on the batch with the given index.
Contender = Callable[[int], object]
Row = dict[str, str | float]

SECONDS_A_TURN = 0.05
SHORTEST_RACE = 3.0  # seconds, so quick contenders get more rounds than were asked for


@dataclass
class Settings:
    device: str = "cpu"
    threads: int = 2
    batch_scale: int = 1
    click_log: Path | None = None
    only: list[str] = field(default_factory=list)

    def workloads(self, *given: Workload) -> list[Workload]:
        every = (*LARGE, SMALL, ODD, *([click_workload(self.click_log)] if self.click_log else []))
        chosen = [w for w in given or every if not self.only or w.name in self.only]
        return [workload.scaled(bags=self.batch_scale) for workload in chosen]


def race(
    contenders: Mapping[str, Contender], device: str = "cpu", rounds: int = 4
) -> dict[str, float]:
    """Returns each contender's median time in ms.

    The contenders take turns, so that a busy spell of the machine slows them all alike.
    """
    wait = torch.cuda.synchronize if device != "cpu" else lambda: None
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    turn, end = 0, time.perf_counter() + SHORTEST_RACE
    while turn <= rounds or time.perf_counter() < end:
        for name, run in contenders.items():
            # An untimed call, as the previous contender's threads may still be spinning.
            run(BATCHES - 1)
            wait()
            deadline, count = time.perf_counter() + SECONDS_A_TURN, 0
            while count < BATCHES or time.perf_counter() < deadline:
                start = time.perf_counter()
                run(count % BATCHES)
                wait()
                if turn > 0:  # the first turn is the warm-up
                    samples[name].append(time.perf_counter() - start)
                count += 1
        turn += 1
    return {name: 1000 * statistics.median(times) for name, times in samples.items()}


def fastest(times: Mapping[str, float], *names: str) -> float:
    return min(times[name] for name in names if name in times)


def markdown(rows: list[Row]) -> str:
    columns = list(dict.fromkeys(column for row in rows for column in row))

    def cell(value: str | float) -> str:
        if isinstance(value, str):
            return value
        return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"

    lines = [columns, ["---"] * len(columns)]
    lines += [[cell(row.get(column, "-")) for column in columns] for row in rows]
    return "\n".join("| " + " | ".join(line) + " |" for line in lines)
