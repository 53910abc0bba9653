"""Calls of the op that applies the optimizers' rules."""

import math

import reference
import torch
from reference import Entries

from torch_sparsegrad.optim._rule import Rule

from .lookup import as_lists, draw_bags, spoil_bags, spoil_layouts
from .sample import maker

RULES = ("ftrl", "adagrad", "rowwise_adagrad", "sgd", "adam")


def draw_settings(draw, rule):
    """Returns random settings, as keyword arguments for the rule's function in reference.py."""
    limit = draw.pick([math.inf, math.inf, 0.5])
    clip = {"clip_weight_min": -limit, "clip_weight_max": limit}
    decay = {"weight_decay": draw.pick([0.0, 0.1])}
    eps = {"eps": draw.pick([1e-10, 0.1])}
    own = {
        "sgd": clip,
        "rowwise_adagrad": eps,
        "adagrad": {"lr_decay": draw.pick([0.0, 0.1]), "maximize": draw.flag()}
        | decay
        | eps
        | clip,
        "adam": {"betas": draw.pick([(0.9, 0.999), (0.0, 0.5)]), "use_sum_inside_sqrt": draw.flag()}
        | decay
        | eps
        | clip,
        "ftrl": {
            "lr_power": draw.pick([-0.5, -0.5, -0.3, 0.0]),
            "l1": draw.pick([0.0, 0.3]),
            "l2": draw.pick([0.0, 0.7]),
            "l2_shrinkage": draw.pick([0.0, 0.2]),
            "beta": draw.pick([0.0, 1.0]),
            "multiply_linear_by_lr": draw.flag(),
            "warm_start": draw.flag(),
        }
        | clip,
    }
    return {"lr": draw.pick([0.05, 0.5])} | own[rule]


def draw_state(draw, rule, shape):
    """Returns a random table, followed by the rule's slots."""
    state = [draw.values(*shape)]
    for slot in Rule(rule).slots:
        if slot.name in ("linear", "exp_avg"):
            state.append(draw.values(*shape, dtype=draw.sum_dtype).mul_(draw.flag()))
        else:
            state.append(draw.positive(*slot.shape_for(state[0]), dtype=draw.sum_dtype))
    return state


def _draw_term(draw, shape, kind):
    """Draws one term of a table's gradient. Returns its bags, their gradient and its entries."""
    bags = draw_bags(draw, shape[0])
    if kind == "bags":
        entries = Entries.of_bags(**bags)
    else:
        ids = {"dense": torch.arange(shape[0]), "sorted": bags["ids"].unique()}.get(
            kind, bags["ids"].reshape(-1)
        )
        padding = None if kind == "dense" else bags["padding_idx"]
        entries = Entries(torch.arange(len(ids)), ids, len(ids), padding_idx=padding)
        bags |= {"ids": None if kind == "dense" else ids, "offsets": None, "weights": None}
        bags |= {"mode": None, "padding_idx": padding}
    grad = draw.values(entries.num_bags, *shape[1:], dtype=draw.pick([draw.dtype, draw.sum_dtype]))
    return bags, grad, entries


def _summed(terms):
    """Returns the total gradient of each distinct row in these terms, and those rows."""
    parts = [entries.row_gradient(grad) for _, grad, entries in terms]
    values, rows = map(torch.cat, zip(*parts, strict=True))
    return Entries(torch.arange(len(rows)), rows, len(rows)).row_gradient(values)


def _in_order(rule, settings):
    betas = dict(zip(("betas[0]", "betas[1]"), settings.get("betas", ()), strict=False))
    named = Rule(rule).settings.items()
    return [float((settings | betas).get(n, -1 if unset == -1 else 0)) for n, unset in named]


@maker(*(f"_update_ {rule}" for rule in RULES), "_update_ ftrl with l21")
def _(draw, sample):
    rule = sample.name.split()[1]
    lists = {key: [] for key in ("params", "slots", "settings", "counters", "grads")}
    updates, features, owners = [], [], []
    for owner in range(draw.between(1, 2)):
        shape = (draw.rows(), *draw.row_shape())
        state, settings = draw_state(draw, rule, shape), draw_settings(draw, rule)
        if rule == "ftrl":
            settings["precision"] = torch.finfo(draw.dtype).eps
        if "l21" in sample.name:
            settings["l21"] = draw.pick([0.3, 2.0])
        elif rule != "ftrl":
            settings["step"] = draw.between(1, 9)
        kinds = [
            draw.pick(["sorted", "rows", "bags", "bags"]) for _ in range(draw.pick([1, 1, 2, 3]))
        ]
        terms = [_draw_term(draw, shape, kind) for kind in draw.pick([kinds] * 4 + [["dense"]])]
        lists["params"].append(state[0])
        lists["slots"] += state[1:]
        lists["settings"] += _in_order(rule, settings)
        lists["counters"] += [settings.get("step", 0), 7]
        lists["grads"] += [grad for _, grad, _ in terms]
        features += [bags for bags, _, _ in terms]
        owners += [owner] * len(terms)
        updates.append((state, terms, settings))

    def expected():
        formula = getattr(reference, rule)
        results = [reference.update_rows(formula, s, *_summed(t), **o) for s, t, o in updates]
        return [each[0] for each in results], [each[1:] for each in results]

    sample.written = ("params", "slots")
    sample.given(
        expected,
        rule=rule,
        **lists,
        **as_lists(features, owners),
        trained_rows=[],
        check_only=False,
    )
    # The optimizer's state squares a long sum, which magnifies the sum's rounding error.
    sample.slack *= 400 if draw.size in ("hot", "large") else 20
    lr_at = len(lists["settings"]) - len(Rule(rule).settings)
    for value in (-1.0, math.nan, math.inf):
        sample.spoil(
            "settings", lambda s, v=value: [*s[:lr_at], v, *s[lr_at + 1 :]], f"lr is {value:g}"
        )
    for name in ("settings", "counters"):
        sample.spoil(name, lambda numbers: numbers[:-1], f"{name} has")
    written = [name for name in sample.written if lists[name]]
    sample.spoil_value("rule", "lion").spoil_type(*written, "grads").spoil_writes(*written)
    sample.spoil_length("grads")
    if lists["slots"]:
        sample.spoil_length("slots", pattern=rf"{Rule(rule).slots[-1].name}\[\d\] has shape")
    if features[-1]["mode"] is not None:
        spoil_bags(draw, sample, features[-1], shape[0])
    elif features[-1]["ids"] is not None:
        sample.spoil_ids(draw, "ids", shape[0])
    return spoil_layouts(sample)
