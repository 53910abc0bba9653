"""Calls of the encoder's op, against its rules in plain Python."""

import itertools

import torch
from reference_encoder import encode

from torch_sparsegrad.features import Category, Cross, Number, Pairs, Time
from torch_sparsegrad.features._plan import plan_of

from .sample import maker

CELLS = {
    "word": ["", "a", " 7.0 ", "TRUE", "\\N", "05db9164", "05db9164 ", "0123456789.0", "x" * 70],
    "count": ["", "0", "7 ", "-1", "2.50", "12345678", "123456789", "NA", "1e300", "#REF!"],
    "tags": ["", "a", "a | b||c", "|x|y|z|1.0", "a|b\x1fc\x1f"],
    "when": ["", "1706696100", "2024-02-29T23:30:00-01:00", "1969-12-31", "-1.5"],
    "pairs": ["", "3:0.5", "1 2:2 f:3:-1"],
}
PLAIN = {
    "word": Category(),
    "count": Number(),
    "bucket": Number("count", boundaries=[0, 7]),
    "day": Time("when", part="day"),
    "weekday": Time("when", part="weekday"),
    "both": Cross("word", "day"),
}
LISTS = {"tags": Category(separator="|", last=2), "pairs": Pairs(), "all": Cross("pairs", "tags")}
FITTED = {"count": [3.0], "bucket": [0.0, 7.0]}


def _as_tensors(draw, cells):
    ends = torch.tensor([0, *itertools.accumulate(map(len, cells))], dtype=draw.index_dtype)
    text = torch.tensor(list("".join(cells).encode()), dtype=torch.uint8)
    return draw.strided(text), draw.strided(ends)


@maker("encode")
def _(draw, sample):
    features, bins = PLAIN | draw.pick([{}, LISTS]), draw.pick([0, 1000, 2**20])
    columns = list(
        dict.fromkeys(k.column or n for n, k in features.items() if type(k) is not Cross)
    )
    rows = [{name: draw.pick(CELLS[name]) for name in columns} for _ in draw.lengths()]
    if draw.flag():
        arrays, cells_a_row = (
            [_as_tensors(draw, [r[c] for r in rows for c in columns])],
            len(columns),
        )
    else:
        counts = [draw.pick([-(2**63), 0, -5, 2**40, 2**62]) for _ in rows]
        for row, count in zip(rows, counts, strict=True):
            row["count"] = "" if count == -(2**63) else str(count)
        arrays, cells_a_row = [_as_tensors(draw, [row[c] for row in rows]) for c in columns], 1
        arrays[1] = draw.strided(torch.tensor(counts, dtype=torch.int64)), None
    omits = draw.flag()

    def expected():
        bags = [bag for row in rows for bag in encode(features, bins, row, FITTED).values()]
        splits = (
            [0, *itertools.accumulate(map(len, bags))] if "tags" in features or not omits else []
        )
        weights = [weight for bag in bags for _, weight in bag] if "pairs" in features else []
        ids = [each for bag in bags for each, _ in bag]
        return *(torch.tensor(each, dtype=torch.int64) for each in (ids, splits)), torch.tensor(
            weights
        )

    sample.given(
        expected,
        plan=plan_of(features, bins),
        fitted=[torch.tensor(each, dtype=torch.float64) for each in FITTED.values()],
        values=[values for values, _ in arrays],
        row_splits=[splits for _, splits in arrays],
        positions=[],
        cells_a_row=cells_a_row,
        omits_even_splits=omits,
    )
    for line in (
        "cross 1 99",
        "cross 1 5",
        "scale 1 99 . 0",
        "time 1 0 year",
        "category 1 0 0 0 256",
    ):
        sample.spoil("plan", lambda plan, line=line: f"{plan}\n{line}", "plan (has|crosses)")
    if rows:
        for value in (-1, torch.iinfo(draw.index_dtype).max):
            sample.spoil_element("row_splits", -1, value, "descend, or lie outside")
        sample.spoil_element("fitted", 0, torch.nan, "has not been fitted to column count")
    sample.spoil("fitted", torch.Tensor.float, "is float32").spoil_value("cells_a_row", 0)
    return sample.spoil("values", torch.Tensor.float, "is float32")
