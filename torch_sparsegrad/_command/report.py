"""The end of a training: it tests the very model that it saves, and draws the charts."""

import importlib.util
import math
from collections.abc import Sequence
from pathlib import Path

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

Point = tuple[float, int, float]  # an L1 strength, the non-zero weights, and the test AUC


def sweep_l1(job: Job) -> list[Point]:
    """Trains one logistic regression for each strength, side by side, for one epoch."""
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


def draw(
    path: Path, title: str, curve: Sequence[tuple[int, float]], sweep: Sequence[Point]
) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    figure = Figure(figsize=(11 if sweep else 6, 4), layout="constrained")
    figure.suptitle(title, parse_math=False)
    learning, *others = figure.subplots(1, 2 if sweep else 1, squeeze=False)[0]
    learning.plot([seen for seen, _ in curve], [loss for _, loss in curve])
    learning.set(
        title="Learning curve", xlabel="examples", ylabel="log loss, before training on them"
    )
    learning.xaxis.set_major_formatter(EngFormatter(sep=""))
    for size in others:
        size.plot([count for _, count, _ in sweep], [auc for _, _, auc in sweep], marker="o")
        for l1, count, auc in sweep:
            size.annotate(f"l1 = {l1:g}", (count, auc), (4, -12), textcoords="offset points")
        size.set_xscale("symlog")
        size.margins(0.12)
        size.set(
            title="Size against AUC, wide part alone", xlabel="non-zero weights", ylabel="test AUC"
        )
    figure.savefig(path, dpi=120)


def _describe_auc(job: Job, results: dict[str, float]) -> str:
    if not math.isnan(results["auc"]):
        return f"{results['auc']:.4f}"
    label = int(not math.isnan(results["calibration"]))
    why = f"undefined, as all {len(job.testing.rows):,} test examples have the label {label}"
    cure = ". They are the log's last fifth: if it is sorted by label, shuffle it"
    return why if job.args.test else why + cure


def report(job: Job, speed: float) -> None:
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
