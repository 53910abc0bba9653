"""The headline speed-ups of a run, as the table and the chart that open docs/performance.md."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from timing import Row


class Headline(NamedTuple):
    job: str
    peer: str
    suite: str
    columns: tuple[str, ...]  # of the suite's speed-ups. The smallest, over the best peer, counts


HEADLINES = (
    Headline("Training step of many tables", "FBGEMM", "models", ("over row-wise", "over plain")),
    Headline("The same step on 2 ranks", "TorchRec", "sharded_models", ("speed-up",)),
    Headline("FTRL step of one table", "PyTorch or TensorFlow", "ftrl", ("fused speed-up",)),
    Headline("int8 lookup of many tables", "FBGEMM", "quantized", ("int8 over FBGEMM",)),
    Headline("From a log to a saved model", "Vowpal Wabbit", "raw_log", ("speed-up",)),
)

SpeedUps = dict[Headline, dict[str, float]]  # by workload


def _workload(row: Row) -> str:
    if "from" in row:
        return f"{row['rows']:,} rows of {str(row['from']).partition(',')[0]}"
    return str(row.get("model") or row["workload"])


def speed_ups(results: Mapping[str, list[Row]]) -> SpeedUps:
    """Picks the headlines from the suites' rows, except where a suite or a peer did not run."""
    found = {
        headline: {
            _workload(row): min(float(row[column]) for column in headline.columns)
            for row in results.get(headline.suite, [])
            if row.keys() >= set(headline.columns) and "mean" not in _workload(row)
        }
        for headline in HEADLINES
    }
    return {headline: ratios for headline, ratios in found.items() if ratios}


def _rounded(ratio: float) -> str:
    return f"{ratio:.1f}" if ratio >= 1 else f"{ratio:.2f}"


def table(headlines: SpeedUps) -> list[Row]:
    return [
        {
            "job": headline.job,
            "peer": headline.peer,
            "times as fast": "; ".join(f"{name} **{_rounded(x)}**" for name, x in ratios.items()),
        }
        for headline, ratios in headlines.items()
    ]


def draw(headlines: SpeedUps, machine: str, path: Path) -> None:
    from matplotlib.figure import Figure

    heights = [len(ratios) for ratios in headlines.values()]
    size = 7.5, 0.7 + 0.4 * len(heights) + 0.24 * sum(heights)
    figure = Figure(figsize=size, layout="constrained")
    hardware = machine.partition(";")[0]
    figure.suptitle(f"Times as fast as the peer, which is the dashed line\n{hardware}", fontsize=10)
    panels = figure.subplots(len(heights), squeeze=False, sharex=True, height_ratios=heights)
    for axes, (headline, ratios) in zip(panels[:, 0], headlines.items(), strict=True):
        colours = ["#0b5fa5" if ratio >= 1 else "#d9772b" for ratio in ratios.values()]
        axes.barh(list(ratios), list(ratios.values()), color=colours)
        for workload, ratio in ratios.items():
            # The label of a short bar stands right of the dashed line, which would cross it.
            axes.text(max(ratio, 1), workload, f" {_rounded(ratio)}", va="center", fontsize=8)
        axes.axvline(1, color="#555555", linestyle="--", linewidth=1)
        axes.set_title(f"{headline.job}, against {headline.peer}", fontsize=9, loc="left")
        axes.tick_params(length=0, labelsize=8, labelbottom=False)
        axes.spines[:].set_visible(False)
        axes.invert_yaxis()
    figure.savefig(path, dpi=110)
