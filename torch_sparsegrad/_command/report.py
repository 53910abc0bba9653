"""The last stage of `train`: tests the compacted model, saves it, and draws the charts.

matplotlib is optional, so only the functions that draw import it.
"""

import importlib.util
import itertools
import math
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ..features import Ids
from ..features._cells import plain_name
from ..metrics import ClickMetrics
from ..nn import EmbeddingStack
from .job import Job
from .models import Served, ZeroTable, damped, train_step, wide_optimizer
from .passes import on_device, say
from .runs import PACKAGE, load_served, save_package, save_served

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Point = tuple[float, int, float]  # an L1 strength, the number of non-zero weights, and the test AUC


def sweep_l1(job: Job) -> list[Point]:
    """Trains one logistic regression for each L1 strength, all in one pass over the log."""
    args, recipe = job.args, job.record.recipe
    tables = {f"l1_{i}": ZeroTable(recipe.rows, 1, "meta") for i in range(len(args.sweep))}
    stack = EmbeddingStack(tables, groups={name: name for name in tables})
    weights = [torch.nn.init.zeros_(each) for each in stack.to_empty(device=args.device).weights]
    groups = [{"params": [w], "l1": l1} for w, l1 in zip(weights, args.sweep, strict=True)]
    optimizer, metrics = wide_optimizer(groups), [ClickMetrics() for _ in tables]

    def logits_of(ids: Ids) -> Tensor:
        arrays = (ids if recipe.is_verbatim else damped(ids))._by_example()
        return stack(*(each if each is None else dict.fromkeys(tables, each) for each in arrays))

    passes, rows = job.training
    for step in passes.steps(
        "sweeping l1", job.encoder, rows, args.batch_size, negatives=args.keep_negatives
    ):
        ids, labels, own = on_device(step, args.device)
        train_step(
            logits_of(ids), labels[:, None].expand(-1, len(tables)), own[:, None], [optimizer]
        )
    passes, rows = job.testing
    with torch.no_grad():
        for step in passes.steps("testing the sweep", job.encoder, rows):
            for each, logits in zip(
                metrics, logits_of(on_device(step, args.device)[0]).t(), strict=True
            ):
                each.update(logits, step.labels, step.weights)
    return [
        (l1, int(weight.count_nonzero()), each.compute()["auc"])
        for l1, weight, each in zip(args.sweep, weights, metrics, strict=True)
    ]


def _count_from_zero(axes: "Axes", largest: int) -> None:
    """Starts the x axis at 0, with few enough ticks that labels such as 150M stay apart."""
    from matplotlib.ticker import EngFormatter, MaxNLocator

    end = max(largest, 1)
    axes.set_xlim(-0.04 * end, 1.06 * end)
    axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10], integer=True))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))


def _explain_empty(axes: "Axes", reason: str) -> None:
    axes.set(xticks=[], yticks=[])
    axes.text(0.5, 0.5, reason, horizontalalignment="center", transform=axes.transAxes)


def _draw_curve(axes: "Axes", curve: Sequence[tuple[int, float]]) -> None:
    axes.set(title="Learning curve", xlabel="examples", ylabel="log loss, before training on them")
    if not curve:
        _explain_empty(axes, "Too few examples were trained on.")
        return
    seen, losses = zip(*curve, strict=True)
    axes.plot(seen, losses, marker=".")
    _count_from_zero(axes, max(seen))


def _draw_sweep(axes: "Axes", sweep: Sequence[Point]) -> None:
    """A legend names the strengths, because their points often lie too close for labels."""
    from matplotlib.ticker import EngFormatter

    axes.set(
        title="Size against AUC, wide part alone", xlabel="non-zero weights", ylabel="test AUC"
    )
    points = sorted(point for point in sweep if not math.isnan(point[2]))
    if not points:
        _explain_empty(axes, "The AUC is undefined:\nall test examples have one label.")
        return
    _, counts, aucs = zip(*points, strict=True)
    axes.plot(counts, aucs, color="lightgray")
    for (l1, count, auc), marker in zip(points, itertools.cycle("os^Dv<>")):
        axes.plot(count, auc, marker, label=f"{l1:g}")
    columns = math.ceil(len(points) / 12)
    axes.legend(title="L1", loc="upper left", bbox_to_anchor=(1, 1), ncols=columns, frameon=False)
    if max(counts) < 100 * max(min(counts), 1):
        _count_from_zero(axes, max(counts))
    else:
        axes.set_xscale("symlog", linthresh=1)  # logarithmic, with a place for 0
        axes.set_xlim(min(counts) / 2 - 0.5, 2 * max(counts))
        axes.locator_params(axis="x", numticks=5)  # skips decades if there are many
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))


def make_figure(title: str, curve: Sequence[tuple[int, float]], sweep: Sequence[Point]) -> "Figure":
    """Returns the learning curve and, if there is a sweep, the chart of size against AUC."""
    from matplotlib.figure import Figure

    inches = 12 if sweep else 6
    figure = Figure(figsize=(inches, 4.5), dpi=120, layout="constrained")
    figure.suptitle(textwrap.fill(title, 8 * inches), parse_math=False)
    charts = figure.subplots(1, 2 if sweep else 1, squeeze=False)[0]
    for axes in charts:
        axes.ticklabel_format(axis="y", style="plain", useOffset=False)
    _draw_curve(charts[0], curve)
    if sweep:
        _draw_sweep(charts[1], sweep)
    return figure


def draw(
    path: Path, title: str, curve: Sequence[tuple[int, float]], sweep: Sequence[Point]
) -> None:
    make_figure(title, curve, sweep).savefig(path)


def _describe_auc(job: Job, results: dict[str, float]) -> str:
    if not math.isnan(results["auc"]):
        return f"{results['auc']:.4f}"
    label = int(not math.isnan(results["calibration"]))
    why = f"undefined, as all {len(job.testing.rows):,} test examples have the label {label}"
    cure = ". They are the log's last fifth: if it is sorted by label, shuffle it"
    return why if job.args.test else why + cure


def report(job: Job, speed: float) -> None:
    """Tests and saves the run's model, and prints the results. `speed` is in examples a second."""
    args, record, (passes, rows), log = job.args, job.record, job.testing, job.training.passes.log
    model, metrics = load_served(args.out, record), ClickMetrics()
    for step in passes.steps("testing", job.encoder, rows, group=args.group):
        metrics.update(model(step.ids), step.labels, step.weights, step.groups)
    results, header = metrics.compute(), list(map(plain_name, log.header))
    if record.recipe.has_pairs:
        header = ["LABEL", "FEATURES"]
    encoder, row = record.recipe.encoder(), (header, log.first.separator())
    saved = save_served(Served(encoder, model, *row), args.out)
    if args.package:
        dtype = None if args.package == "float32" else args.package
        save_package(Served(encoder, load_served(args.out, record, dtype), *row), args.out)
        saved += f", {PACKAGE}"
    elif (args.out / PACKAGE).exists():
        say(f"{PACKAGE} is from before this training. --package would have written it anew.")
    if can_draw := importlib.util.find_spec("matplotlib") is not None:
        sweep = sweep_l1(job) if args.sweep else []
        draw(
            args.out / "report.png", f"Trained on {job.training.passes.title}", record.curve, sweep
        )
    if record.best:
        say(f"Kept epoch {record.best[0] + 1} of {record.epoch + 1}.")
    say(f"test log loss     {results['log_loss']:.4f}")
    say(f"test AUC          {_describe_auc(job, results)}")
    if args.group:
        say(f"test group AUC    {results['group_auc']:.4f}")
    say(f"test calibration  {results['calibration']:.4f}")
    say(f"examples a second {speed:,.0f}")
    kept = int(model.wide.rows.count_nonzero())
    say(f"non-zero weights  {kept:,} of {record.recipe.rows:,} in the wide part")
    say(f"Saved {saved}{', report.png' if can_draw else ''} and checkpoint in {args.out}")
    if not can_draw:
        say("For the report's charts, run: pip install matplotlib")
