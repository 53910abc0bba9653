"""Calls of the optimizers' ops."""

import math

import reference
import torch
from reference import Entries

from .lookup import draw_bags, spoil_bags
from .sample import MODES, maker


def draw_ftrl_settings(draw):
    limit = draw.pick([math.inf, math.inf, 0.5])
    return {
        "lr": draw.pick([0.05, 0.5]),
        "lr_power": draw.pick([-0.5, -0.5, -0.3, 0.0]),
        "l1": draw.pick([0.0, 0.3]),
        "l2": draw.pick([0.0, 0.7]),
        "l2_shrinkage": draw.pick([0.0, 0.2]),
        "beta": draw.pick([0.0, 1.0]),
        "clip_weight_min": -limit,
        "clip_weight_max": limit,
        "multiply_linear_by_lr": draw.flag(),
        "warm_start": draw.flag(),
    }


def _draw_adagrad_settings(draw):
    return {
        "lr": draw.pick([0.05, 0.5]),
        "lr_decay": draw.pick([0.0, 0.1]),
        "weight_decay": draw.pick([0.0, 0.1]),
        "eps": draw.pick([1e-10, 0.1]),
        "maximize": draw.flag(),
        "step": draw.between(1, 9),
    }


def _draw_gradient(draw, shape):
    """Dense, sorted rows, any rows or bags. Returns the bags, the gradient and its entries."""
    rows, kind = shape[0], draw.pick(["dense", "sorted", "rows", "bags", "bags"])
    bags = draw_bags(draw, rows)
    if kind == "bags":
        entries = Entries.of_bags(**bags)
    else:
        ids = {"dense": torch.arange(rows), "sorted": bags["ids"].unique()}.get(
            kind, bags["ids"].reshape(-1)
        )
        entries = Entries(torch.arange(len(ids)), ids, len(ids))
        bags |= {"ids": None if kind == "dense" else ids, "offsets": None, "weights": None}
    grad = draw.values(entries.num_bags, *shape[1:], dtype=draw.pick([draw.dtype, draw.sum_dtype]))
    return bags, grad, entries


@maker("_ftrl_", "_adagrad_")
def _(draw, sample):
    is_ftrl = sample.name == "_ftrl_"
    sample.written = ("params", "accumulators", "linears") if is_ftrl else ("params", "sums")
    lists = {
        key: []
        for key in (*sample.written, "grads", "ids", "offsets", "weights", "layouts", "settings")
    }
    updates = []
    for _ in range(draw.between(1, 2)):
        shape = (draw.rows(), *draw.row_shape())
        state = [draw.values(*shape), draw.positive(*shape, dtype=draw.sum_dtype)]
        state += [draw.values(*shape, dtype=draw.sum_dtype).mul_(draw.flag())] if is_ftrl else []
        bags, grad, entries = _draw_gradient(draw, shape)
        settings = draw_ftrl_settings(draw) if is_ftrl else _draw_adagrad_settings(draw)
        for key, value in (*zip(sample.written, state, strict=True), ("grads", grad)):
            lists[key].append(value)
        for key in ("ids", "offsets", "weights"):
            lists[key].append(bags[key])
        padding = -1 if bags["padding_idx"] is None else bags["padding_idx"]
        lists["layouts"] += [MODES.index(bags["mode"]), int(bags["include_last_offset"]), padding]
        lists["settings"] += [*map(float, settings.values()), *([] if is_ftrl else [7.0])]
        updates.append((state, entries, grad, settings))

    def expected():
        rule = reference.ftrl if is_ftrl else reference.adagrad
        results = [
            reference.update_rows(rule, s, *e.row_gradient(g), **o) for s, e, g, o in updates
        ]
        return list(zip(*results, strict=True))

    sample.given(expected, **lists, check_only=False).slack *= 20
    if draw.size in ("hot", "large"):
        sample.slack *= 20  # the accumulator squares a long sum
    lr_at = len(lists["settings"]) - (10 if is_ftrl else 7)
    for value in (-1.0, math.nan, math.inf):
        sample.spoil(
            "settings", lambda s, v=value: [*s[:lr_at], v, *s[lr_at + 1 :]], f"lr is {value:g}"
        )
    sample.spoil("settings", lambda s: s[:-1], "settings has").spoil(
        "layouts", lambda s: s[:-1], "layouts has"
    )
    sample.spoil_type(*sample.written, "grads").spoil_length(*sample.written[1:], "grads")
    sample.spoil_writes(*sample.written)
    if bags["ids"] is not None:
        spoil_bags(draw, sample, bags, shape[0]).spoilers = [
            each
            for each in sample.spoilers
            if each[2] != "ids.* dimension" or bags["offsets"] is not None
        ]
    return sample
