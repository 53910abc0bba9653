"""Calls of the ops for tables that are served: compacted, quantised, or both."""

import torch
from reference import Entries
from reference_quantized import FORMATS, as_bytes, as_read

from torch_sparsegrad._tables.bitmap import make_bitmap

from .lookup import _draw_features, draw_bags, spoil_bags
from .sample import maker
from .stack import DrawnStack

FIELDS = ("rows", "coarse", "fine", "num_embeddings")


def draw_stored(draw, rows, width, formats=("",), may_lack_bitmap=True):
    """Returns a stored table's values as they read back, and the ops' arguments for that table."""
    table = draw.values(rows, width) * (draw.values(rows, 1) > 0.5)
    row_format, (kept,) = draw.pick(formats), table.any(1).nonzero(as_tuple=True)
    stored, coarse, fine = table, kept[:0], kept[:0]
    if not may_lack_bitmap or draw.flag():
        stored = torch.cat([table.new_zeros(1, width), table[kept]])
        coarse, fine = make_bitmap(kept, rows)
    stored = draw.strided(as_bytes(stored, row_format)) if row_format else stored
    arguments = dict(zip(FIELDS, (stored, coarse, fine, rows), strict=True))
    read = as_read(table, row_format) if row_format else table
    return read, arguments | {"like": table[:0], "formats": row_format}


def draw_several(draw, sample, shapes):
    is_compact = sample.name.startswith("compact")
    formats = ("",) if is_compact else ("", "int8", *FORMATS)
    tables, each = zip(*(draw_stored(draw, *shape, formats) for shape in shapes), strict=True)
    sample.has_float32_steps = not is_compact
    return tables, {key: [own[key] for own in each] for key in (FIELDS if is_compact else each[0])}


def spoil_stored(sample):
    sample.spoil("num_embeddings", lambda counts: counts[:-1], "num_embeddings has")
    if len(sample.arguments["fine"][-1]):
        sample.spoil_length("coarse")
    if sample.arguments.get("formats", [""])[-1]:
        sample.spoil("formats", lambda names: [*names[:-1], "int2"], "'int2', but must be")
        sample.spoil("rows", lambda rows: rows.new_zeros(len(rows), rows.shape[1] + 1), "bytes")
    return sample.spoil_type("rows")


@maker("compact_embedding_bag")
def _(draw, sample):
    rows = draw.pick([draw.rows(), 2_500])
    table, stored = draw_stored(draw, rows, draw.width, may_lack_bitmap=False)
    bags = draw_bags(draw, rows)
    sample.given(
        lambda: Entries.of_bags(**bags).lookup(table),
        **{key: stored[key] for key in FIELDS},
        **bags,
    )
    # A lookup meets damage only where it reads, and the padding id reads nothing.
    if set(bags["ids"].flatten().tolist()) - {bags["padding_idx"]}:
        sample.spoil("coarse", lambda words: torch.full_like(words, 2**62 - 1 - 2**60), "damaged")
        sample.spoil("rows", lambda stored_rows: stored_rows[:0], "damaged")
    return spoil_bags(draw, sample.spoil_length("coarse").spoil_type("rows"), bags, rows)


@maker("compact_embedding_bag_collection", "stored_embedding_bags")
def _(draw, sample):
    sizes, modes, features, lists = _draw_features(draw)
    tables, stored = draw_several(draw, sample, [(n, draw.width + i) for i, n in enumerate(sizes)])
    read = [tables[t] for t in lists["feature_tables"]]
    sample.given(
        lambda: [Entries.of_bags(**f).lookup(t) for f, t in zip(features, read, strict=True)],
        **stored,
        modes=modes,
        **lists,
    )
    # The spoilers corrupt the last table, and the op notices only if a feature reads it.
    if lists["feature_tables"][-1] == len(sizes) - 1:
        spoil_stored(sample)
    return spoil_bags(draw, sample, features[-1], len(read[-1]))


@maker("compact_embedding_stack", "stored_embedding_stack")
def _(draw, sample):
    stack = DrawnStack(draw)
    tables, stored = draw_several(draw, sample, zip(stack.sizes, stack.widths, strict=True))
    sample.given(lambda: stack.lookup(tables), **stored, layouts=stack.layouts, **stack.input)
    return stack.spoil(spoil_stored(sample))


@maker("_look_up_stored")
def _(draw, sample):
    stack = DrawnStack(draw, weighted=False)
    tables, stored = draw_several(draw, sample, zip(stack.sizes, stack.widths, strict=True))
    tensors, numbers = [], []
    for rows, coarse, fine, size, like, row_format in zip(*stored.values(), strict=True):
        tensors += rows, coarse, fine, like
        numbers += size, ("", *FORMATS).index(row_format)
    given = {"ids": stack.input["ids"], "offsets": stack.input["offsets"]}
    sample.given(lambda: stack.lookup(tables), tensors=tensors, numbers=numbers, **given)
    sample.pack = lambda rest: (
        rest | {"plan": torch.ops.torch_sparsegrad._make_plan(**stack.plan())}
    )
    sample.spoil("numbers", lambda own: own[:-1], "numbers has")
    return stack.spoil(sample.spoil("numbers", lambda own: [*own[:-1], 5], "format is 5"))


@maker("_quantize_rows")
def _(draw, sample):
    rows, row_format = draw.values(min(draw.rows(), 3_000), draw.width), draw.pick(FORMATS)
    rows[0], ids = draw.pick([0, 0.1, -7]), draw.pick([None, draw.ids(99, len(rows))])
    sample.given(lambda: as_bytes(rows, row_format), rows=rows, ids=ids, format=row_format)
    if draw.width and row_format.startswith("int"):
        sample.spoil_element("rows", -1, torch.inf, "value inf, which float16 cannot hold")
    return sample.spoil_type("rows").spoil_value("format", "int2")
