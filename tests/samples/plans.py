"""Calls of the ops behind every module: a plan, its lookup, and the gradients of its bags."""

import torch
from reference import Entries

from .lookup import ARRAYS, _draw_features, _draw_indices, as_lists, pack_bags, spoil_bags
from .sample import maker
from .stack import DrawnStack

ops = torch.ops.torch_sparsegrad


def _look_up(plan, arrays, matrices):
    return ops._look_up(plan, list(arrays), True, matrices)


@maker("_look_up")
def _(draw, sample):
    sizes, _, features, lists = _draw_features(draw)
    tables = [draw.values(rows, draw.width + i) for i, rows in enumerate(sizes)]
    unpooled = {"ids": _draw_indices(draw, sizes[0]), "offsets": None, "weights": None}
    unpooled |= {"mode": None, "include_last_offset": False, "padding_idx": 0}
    owners = [0, *lists["feature_tables"]]
    arguments = as_lists([unpooled, *features], owners)
    layouts = arguments.pop("layouts")
    fields = [n for i in range(len(owners)) for n in (*layouts[4 * i : 4 * i + 4], -1, 0, 0, 0, 0)]
    plan = ops._make_plan(tables[0], fields, [""] * len(owners), [], 0, 0)

    def expected():
        pooled = zip(features, owners[1:], strict=True)
        outputs = [Entries.of_bags(**bags).lookup(tables[t]) for bags, t in pooled]
        return tables[0][unpooled["ids"].long()], outputs

    sample.given(expected, matrices=tables, keeps_bags=draw.flag(), **arguments)
    sample.pack = lambda rest: pack_bags(rest) | {"plan": plan}
    sample.run = lambda: sample.op(**sample.pack(sample.arguments))[0]
    return spoil_bags(draw, sample, features[-1], sizes[owners[-1]])


@maker("_look_up a stack")
def _(draw, sample):
    tables = (stack := DrawnStack(draw)).matrices()
    given = {"keeps_bags": draw.flag(), **stack.input}
    sample.given(lambda: stack.lookup(tables), matrices=tables, **given)
    sample.pack = lambda rest: (
        {key: value for key, value in rest.items() if key not in ARRAYS}
        | {"arrays": [rest[key] for key in ARRAYS], "plan": ops._make_plan(**stack.plan())}
    )
    sample.run = lambda: sample.op(**sample.pack(sample.arguments))[0]
    sample.spoil("matrices", lambda rows: rows[:-1], r"needs \d+ rows")
    return stack.spoil(sample.spoil_type("matrices"))


@maker("_make_plan")
def _(draw, sample):
    tables = (stack := DrawnStack(draw)).matrices()
    sample.given(lambda: stack.lookup(tables), **stack.plan())
    sample.run = lambda: _look_up(sample.op(**sample.arguments), stack.input.values(), tables)[0]
    sample.spoil("fields", lambda own: own[:-1], "fields has")
    sample.spoil("fields", lambda own: [7, *own[1:]], "matrix is 7")
    return sample.spoil("num_columns", lambda columns: columns + 1, "leave out column")


@maker("_resolved_grad", "_resolved_weights_grad")
def _(draw, sample):
    stack = DrawnStack(draw, weighted="weights" in sample.name or None)
    tables, grad, dense = stack.matrices(), draw.values(stack.batch, stack.columns), draw.flag()
    given = [each if each is None else each.clone() for each in stack.input.values()]
    resolved = _look_up(ops._make_plan(**stack.plan()), given, tables)[1]
    for each in (each for each in given if each is not None):
        each.fill_(-1)  # the lookup must have kept its own copy of the bags

    def of_table():
        values, rows = stack.row_gradient(grad)
        whole = values.new_zeros(tables[0].shape).index_copy_(0, rows, values)
        return whole if dense else (values, rows)

    if "weights" in sample.name:
        sample.given(
            lambda: stack.weights_gradient(tables, grad), grad=grad, matrices=tables, output=0
        )
        sample.spoil_length("matrices").spoil_value("output", 1)
    else:
        sample.given(of_table, grad=grad, part=0, dense=dense, keep_precision=draw.flag())
        sample.spoil_value("part", 2, -1)
    sample.slack += draw.width + stack.input["ids"].numel() / 20
    sample.pack = lambda rest: rest | {"resolved": resolved}
    return sample.spoil_length("grad").spoil_type("grad")
