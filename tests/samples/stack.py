"""Calls of the ops that look up many features into one matrix."""

from functools import partial
from typing import NamedTuple

import torch
from reference import Entries

from .sample import MODES, maker


class Feature(NamedTuple):
    matrix: int
    first_row: int
    rows: int
    column: int
    places: torch.Tensor  # the positions of the feature's ids in the flattened input
    bags: dict

    def entries(self):
        return Entries.of_bags(**self.bags)


class DrawnStack:
    """Draws features that share tables in one or two matrices, and an input that none reads."""

    def __init__(self, draw, widths=None, weighted=None):
        self.draw = draw
        self.widths = widths or [draw.width + i for i in range(draw.between(1, 2))]
        tables, self.sizes = [], [0] * len(self.widths)
        for matrix in [*range(len(self.widths)), 0]:
            rows = draw.rows()
            tables.append((matrix, self.sizes[matrix], rows, draw.pick([None, None, rows - 1])))
            self.sizes[matrix] += rows
        tables += [draw.pick(tables)] * 2
        draw.random.shuffle(tables)
        self.count = len(tables)
        self._draw_input([table[2] for table in tables], weighted)
        self.features, self.columns, one_mode = [], 0, draw.pick([None, *MODES])
        for position in draw.random.sample(range(len(tables)), len(tables)):
            if position == max(i for i, table in enumerate(tables) if tables.count(table) > 1):
                continue
            matrix, first_row, rows, padding = tables[position]
            options = {"mode": one_mode or draw.pick(MODES), "padding_idx": padding}
            places, bags = self.own_input(position)
            feature = Feature(matrix, first_row, rows, self.columns, places, bags | options)
            self.features.append((position, feature))
            self.columns += self.widths[matrix]
        self.layouts = [self._layout(i, len(tables)) for i in range(len(self.widths))]

    def _draw_input(self, rows, weighted):
        draw, count = self.draw, len(rows)
        offsets = draw.splits(multiple_of=count)
        self.batch = (len(offsets) - 1) // count
        if draw.between(0, 2) == 0:
            ids, offsets = torch.stack([draw.ids(each, self.batch) for each in rows], 1), None
        else:
            lengths = offsets[[i * self.batch for i in range(count + 1)]].diff().tolist()
            ids = torch.cat([draw.ids(*each) for each in zip(rows, lengths, strict=True)])
        weights = (
            draw.positive(*ids.shape) if (draw.flag() if weighted is None else weighted) else None
        )
        self.input = {"ids": draw.strided(ids), "offsets": offsets, "weights": weights}

    def own_input(self, position):
        (ids, offsets, weights), count = self.input.values(), self.count
        if offsets is None:
            places, own = torch.arange(self.batch) * count + position, torch.arange(self.batch + 1)
        else:
            own = offsets[position * self.batch : (position + 1) * self.batch + 1]
            places, own = torch.arange(own[0], own[-1]), own - own[0]
        ids, weights = (each if each is None else each.flatten()[places] for each in (ids, weights))
        return places, {"ids": ids, "offsets": own, "weights": weights, "include_last_offset": True}

    def _layout(self, matrix, count):
        lines = [f"stack {count} {self.columns} {self.widths[matrix]}"]
        for position, f in sorted(self.features, key=lambda each: each[1].first_row):
            mode, padding = f.bags["mode"], f.bags["padding_idx"]
            if f.matrix == matrix:
                rest = f"{mode} {-1 if padding is None else padding} 'f{position}'"
                lines.append(f"{position} {f.column} {f.first_row} {f.rows} {rest}")
        return "\n".join(lines)

    def plan(self):
        """Returns the arguments of _make_plan."""
        fields = []
        for position, f in self.features:
            padding = -1 if f.bags["padding_idx"] is None else f.bags["padding_idx"]
            fields += f.matrix, MODES.index(f.bags["mode"]), 1, padding, -1
            fields += f.first_row, f.rows, position, f.column
        names = [f"'f{position}'" for position, _ in self.features]
        sizes = {"widths": self.widths, "num_inputs": self.count, "num_columns": self.columns}
        return {"like": torch.empty(0), "fields": fields, "names": names, **sizes}

    def weights_gradient(self, tables, grad):
        result = torch.zeros(self.input["ids"].shape, dtype=torch.float64)
        for _, f in self.features:
            weights = f.bags["weights"].detach().double().requires_grad_()
            with torch.enable_grad():
                out = Entries.of_bags(**f.bags | {"weights": weights}).lookup(rows_of(f, tables))
            own = self.columns_of(f, grad).double()
            result.view(-1)[f.places] = torch.autograd.grad(out, weights, own)[0]
        return result

    def matrices(self):
        return [self.draw.values(*shape) for shape in zip(self.sizes, self.widths, strict=True)]

    def lookup(self, matrices):
        parts = [f.entries().lookup(rows_of(f, matrices)) for _, f in self.features]
        return torch.cat(parts, 1)

    def columns_of(self, feature, grad):
        return grad[:, feature.column : feature.column + self.widths[feature.matrix]]

    def row_gradient(self, grad, matrix=0):
        """Returns one matrix's gradient, as values and distinct rows."""
        values, rows = [], []
        for _, f in self.features:
            if f.matrix == matrix:
                own_values, own_rows = f.entries().row_gradient(self.columns_of(f, grad))
                values.append(own_values)
                rows.append(own_rows + f.first_row)
        rows = torch.cat(rows)
        return Entries(torch.arange(len(rows)), rows, len(rows)).row_gradient(torch.cat(values))

    def spoil(self, sample, matrices=(0, 1)):
        for position, f in self.features:
            for value in (-1, f.rows) if len(f.places) and f.matrix in matrices else ():
                at = self.draw.between(0, len(f.places) - 1)
                words = rf"ids\[{f.places[at]}\] = {value} is outside \[0, {f.rows}\)"
                words += f".* 'f{position}', at position {at} "
                sample.spoil_element("ids", int(f.places[at]), value, words)
        if self.input["offsets"] is not None:
            sample.spoil_offsets(self.draw, "offsets")
            sample.spoil("offsets", lambda t: torch.cat([t[:1], t]), r"features \* batch \+ 1")
        if self.input["weights"] is not None:
            sample.spoil_type("weights").spoil_length("weights", pattern="weights")
        sample.spoil("ids", torch.Tensor.float, "ids is float32")
        if "layout" in sample.arguments:
            return sample.spoil("layout", lambda text: text + "\n0 0", "cut short")
        if "layouts" in sample.arguments:
            sample.spoil("layouts", lambda texts: texts[:-1], "layouts has")
            sample.spoil("layouts", lambda texts: ["sum", *texts[1:]], "must start with 'stack'")
            twice = "\n" + self.layouts[0].rpartition("\n")[2]
            sample.spoil("layouts", lambda texts: [texts[0] + twice, *texts[1:]], "twice")
        return sample


def rows_of(feature, matrices):
    return matrices[feature.matrix][feature.first_row : feature.first_row + feature.rows]


@maker("embedding_stack")
def _(draw, sample):
    tables = (stack := DrawnStack(draw)).matrices()
    given = {"layouts": stack.layouts, **stack.input, "sparse_gradient": [False] * len(tables)}
    sample.given(lambda: stack.lookup(tables), tables=tables, **given)
    sample.spoil("tables", lambda rows: rows[:-1], r"needs \d+ rows")
    return stack.spoil(sample.spoil_type("tables"))


@maker("_unstack")
def _(draw, sample):
    stack = DrawnStack(draw)
    grad, size = draw.values(stack.batch, stack.columns), stack.sizes[0]

    def run():
        rows, ids, offsets, gains = sample.op(**sample.arguments)
        values, distinct = Entries.of_bags(ids, offsets, gains, "sum", False, -2).row_gradient(rows)
        return [values.to(grad.dtype), distinct]

    given = {"num_rows": size, **stack.input, "layout": stack.layouts[0]}
    sample.given(lambda: stack.row_gradient(grad), grad=grad, **given).run = run
    sample.spoil("num_rows", lambda rows: rows - 1, r"needs \d+ rows")
    return stack.spoil(sample.spoil_length("grad").spoil_type("grad"), matrices=[0])


@maker("_embedding_stack_weights_grad")
def _(draw, sample):
    stack = DrawnStack(draw, weighted=True)
    tables, grad = stack.matrices(), draw.values(stack.batch, stack.columns)

    expected = partial(stack.weights_gradient, tables, grad)
    sample.given(expected, grad=grad, tables=tables, layouts=stack.layouts, **stack.input)
    sample.slack += draw.width
    return stack.spoil(sample.spoil_length("grad"))


@maker("join_features")
def _(draw, sample):
    lengths = draw.lengths()
    by_feature = [lengths, lengths.flip(0), torch.full_like(lengths, 2)]
    ids = [draw.ids(100, int(each.sum())) for each in by_feature]
    closed = [torch.cat([each.new_zeros(1), each.cumsum(0)]) for each in by_feature]
    all_lengths = torch.cat([lengths.new_zeros(1), *by_feature[::-1]])
    sample.given(
        lambda: (torch.cat(ids[::-1]), all_lengths.cumsum(0)),
        ids=[ids[2].reshape(-1, 2), ids[1], ids[0]],
        offsets=[None, closed[1][:-1], closed[0].to(draw.index_dtype)],
        include_last_offset=[False, False, True],
        names=["a", "b", "c"],
    )
    sample.spoil("offsets", lambda t: torch.cat([t[:1], t]), r"feature 'c' has \d+ bags, but 'a'")
    sample.spoil("offsets", lambda t: t + 1, r"offsets\['c'\]\[0\] = 1")
    return sample.spoil("ids", torch.Tensor.float, r"ids\['c'\] is float32")
