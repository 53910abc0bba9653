"""Calls of the segment, lookup, slices and sharding ops."""

import torch
from reference import Entries, bag_of_entries

from .sample import MODES, maker

ARRAYS = ("ids", "offsets", "weights")
HUGE = (-1, 2**62)  # counts that an op must refuse


def draw_bags(draw, rows, weighted=None):
    closed = draw.flag()
    if draw.size == "small" and draw.between(0, 3) == 0:
        ids, offsets = draw.ids(rows, draw.between(0, 5), draw.between(0, 4)), None
    else:
        offsets = draw.splits()
        ids, offsets = draw.ids(rows, int(offsets[-1])), offsets if closed else offsets[:-1]
    weighted = draw.flag() if weighted is None else weighted
    return {
        "ids": ids,
        "offsets": offsets,
        "weights": draw.positive(*ids.shape) if weighted else None,
        "mode": draw.pick(MODES),
        "include_last_offset": closed,
        "padding_idx": draw.pick([None, None, 0, rows - 1]),
    }


def spoil_bags(draw, sample, bags, rows):
    sample.spoil_ids(draw, "ids", rows).spoil("ids", lambda ids: ids[None], "ids.* dimension")
    if bags["offsets"] is not None:
        sample.spoil_offsets(draw, "offsets", bags["include_last_offset"])
    if bags["weights"] is not None:
        sample.spoil_type("weights").spoil_length("weights", pattern="weights")
    if "mode" in sample.arguments:
        sample.spoil_value("mode", "max").spoil_value("padding_idx", rows, -2)
    return sample


def as_lists(features, owners):
    """Returns the arguments of `pack_bags`. `owners` has the table of each of the `features`."""
    layouts = []
    for bags, owner in zip(features, owners, strict=True):
        padding = -1 if bags["padding_idx"] is None else bags["padding_idx"]
        mode = (*MODES, None).index(bags["mode"])
        layouts += [owner, mode, int(bags["include_last_offset"]), padding]
    return {key: [bags[key] for bags in features] for key in ARRAYS} | {"layouts": layouts}


def pack_bags(arguments):
    """Merges the lookups' ids, offsets and weights into the one list that the private ops take."""
    rest = {key: value for key, value in arguments.items() if key not in ARRAYS}
    by_lookup = zip(*(arguments[key] for key in ARRAYS), strict=True)
    return rest | {"arrays": [array for arrays in by_lookup for array in arrays]}


def spoil_layouts(sample):
    sample.pack = pack_bags
    sample.spoil("layouts", lambda numbers: numbers[:-1], "layouts has")
    sample.spoil("layouts", lambda numbers: [9, *numbers[1:]], "table in layouts is 9")
    return sample.spoil("layouts", lambda numbers: [0, 9, *numbers[2:]], "mode in layouts is 9")


def _segments(draw, sample, shuffled):
    splits, rows = draw.splits(), draw.rows()
    segments = (
        bag_of_entries(splits[:-1], int(splits[-1])) if len(splits) > 1 else splits[:0].long()
    )
    if shuffled:
        segments = segments[draw.values(len(segments), dtype=torch.float32).argsort()]
    mode = next(mode for mode in MODES if mode in sample.name)
    ids = draw.ids(rows, len(segments))
    return (
        rows,
        ids,
        draw.strided(segments.to(draw.pick([torch.int32, torch.int64]))),
        len(splits) - 1,
        mode,
    )


@maker(*(f"sparse_segment_{mode}" for mode in MODES))
def _(draw, sample):
    rows, ids, segments, count, mode = _segments(draw, sample, shuffled=False)
    data, given = draw.values(rows, *draw.row_shape()), draw.flag()
    if mode == "sum" and draw.between(0, 5) == 0:
        data = draw.strided((3 * data).to(torch.int32))
    count = count if given else int(segments[-1]) + 1 if len(segments) else 0
    sample.given(
        lambda: Entries(segments, ids, count, mode=mode).lookup(data),
        data=data,
        indices=ids,
        segment_ids=segments,
        num_segments=count if given else None,
    )
    if len(segments) and segments[-1] > 0 and len(segments) > 1 and segments[-2] > 0:
        sample.spoil_element("segment_ids", -1, 0, "must not decrease")
    sample.spoil_ids(draw, "indices", rows).spoil_ids(
        draw, "segment_ids", count if given else 2**31 - 1
    )
    return sample.spoil_type("data").spoil_length("indices").spoil_value("num_segments", *HUGE)


@maker(*(f"sparse_segment_{mode}_{form}" for mode in MODES for form in ("grad", "grad_v2")))
def _(draw, sample):
    rows, ids, segments, count, mode = _segments(draw, sample, shuffled=draw.flag())
    compact, grad = sample.name.endswith("v2"), draw.values(count, *draw.row_shape())
    if compact and draw.flag():  # tables far larger than memory have gradients too
        rows = draw.pick([2**31, 2**48])
        ids = draw.ids(rows, len(ids))
    entries, size = (
        Entries(segments, ids, count, mode=mode),
        "dense_output_dim0" if compact else "output_dim0",
    )
    sample.given(
        lambda: entries.row_gradient(grad) if compact else entries.dense_gradient(grad, rows),
        grad=grad,
        indices=ids,
        segment_ids=segments,
        **{size: rows},
    )
    sample.spoil_ids(draw, "indices", rows).spoil_ids(draw, "segment_ids", count)
    if not compact and draw.width:
        sample.spoil(size, lambda _: 2**48, "out of memory|overflows")
    return sample.spoil_type("grad").spoil_length("segment_ids").spoil_value(size, *HUGE)


@maker("embedding_bag")
def _(draw, sample):
    rows = draw.rows()
    table, bags = draw.values(rows, draw.width), draw_bags(draw, rows)
    sample.given(lambda: Entries.of_bags(**bags).lookup(table), table=table, **bags)
    sample.spoil("table", lambda t: t[None], "table must have 2")
    if len(Entries.of_bags(**bags).bags):
        sample.spoil(
            "table", lambda t: t.new_zeros(1, 1).expand(rows, 2**47), "out of memory|overflows"
        )
    return spoil_bags(draw, sample.spoil_type("table"), bags, rows)


@maker("embedding")
def _(draw, sample):
    rows = draw.rows()
    table, ids = draw.values(rows, draw.width), _draw_indices(draw, rows)
    sample.given(lambda: table[ids.long()], table=table, ids=ids, padding_idx=draw.pick([None, 0]))
    sample.spoil_ids(draw, "ids", rows).spoil_value("padding_idx", rows, -2)
    return sample.spoil_type("table").spoil("table", lambda t: t[None], "table must have 2")


def _draw_features(draw):
    sizes = [draw.rows() for _ in range(draw.between(1, 3))]
    padding = [draw.pick([None, 0]) for _ in sizes]
    modes = [draw.pick(MODES) for _ in sizes]
    owners = [draw.between(0, len(sizes) - 1) for _ in range(draw.between(1, 3))]
    features = [
        draw_bags(draw, sizes[t]) | {"mode": modes[t], "padding_idx": padding[t]} for t in owners
    ]
    lists = {
        key: [f[key] for f in features]
        for key in ("ids", "offsets", "weights", "include_last_offset")
    }
    lists |= {"feature_tables": owners, "padding_idx": [-1 if p is None else p for p in padding]}
    return sizes, modes, features, lists


@maker("embedding_bag_collection")
def _(draw, sample):
    sizes, modes, features, lists = _draw_features(draw)
    tables, owners = (
        [draw.values(rows, draw.width + i) for i, rows in enumerate(sizes)],
        lists["feature_tables"],
    )
    sample.given(
        lambda: [
            Entries.of_bags(**f).lookup(tables[t]) for f, t in zip(features, owners, strict=True)
        ],
        tables=tables,
        modes=modes,
        sparse_gradient=[False] * len(tables),
        **lists,
    )
    sample.spoil("feature_tables", lambda tables: [*tables[:-1], len(sizes)], "feature_tables")
    sample.spoil("feature_tables", lambda tables: [*tables, 0], "entries")
    return spoil_bags(draw, sample, features[-1], sizes[owners[-1]])


@maker("_copy_each")
def _(draw, sample):
    tensors = [draw.values(draw.rows(), draw.width + i) for i in range(draw.between(1, 20))]
    sample.given(lambda: tensors, tensors=tensors)
    return sample.spoil_type("tensors").spoil("tensors", lambda t: t[None], "dimension")


@maker("embedding_bag_grad", "_embedding_bag_dense_grad")
def _(draw, sample):
    compact = sample.name == "embedding_bag_grad"
    rows = draw.pick([draw.rows(), 2**40]) if compact else draw.rows()
    bags = draw_bags(draw, rows)
    entries = Entries.of_bags(**bags)
    grad = draw.values(entries.num_bags, draw.width)
    sample.given(
        lambda: entries.row_gradient(grad) if compact else entries.dense_gradient(grad, rows),
        grad=grad,
        num_rows=rows,
        **bags,
        **({"keep_precision": draw.flag()} if compact else {}),
    )
    sample.spoil_type("grad").spoil_length("grad", pattern="grad").spoil_value("num_rows", *HUGE)
    return spoil_bags(draw, sample, bags, rows)


@maker("_embedding_bag_weights_grad")
def _(draw, sample):
    rows = draw.rows()
    table, bags = draw.values(rows, draw.width), draw_bags(draw, rows, weighted=True)
    grad = draw.values(Entries.of_bags(**bags).num_bags, draw.width)

    def expected():
        weights = bags["weights"].double().detach().requires_grad_()
        out = Entries.of_bags(**bags | {"weights": weights}).lookup(table)
        return torch.autograd.grad(out, weights, grad.double())

    sample.given(expected, grad=grad, table=table, **bags).slack *= 1 + draw.width / 10
    return spoil_bags(draw, sample.spoil_type("grad", "table").spoil_length("grad"), bags, rows)


def _draw_indices(draw, rows):
    count = int(draw.splits()[-1])
    return draw.ids(rows, *draw.pick([(count,), (count // 2, 2), (count,), ()]))


@maker("gather")
def _(draw, sample):
    rows = draw.rows()
    params = draw.values(
        rows, *draw.row_shape(), dtype=draw.pick([draw.dtype, torch.int8, torch.int64])
    )
    indices = _draw_indices(draw, rows)
    sample.given(lambda: params[indices.long()], params=params, indices=indices)
    return sample.spoil_ids(draw, "indices", rows).spoil("params", lambda t: t.sum(), "dimension")


@maker("_check_indices")
def _(draw, sample):
    rows = draw.rows()
    sample.given(list, indices=_draw_indices(draw, rows), num_rows=rows)
    return sample.spoil_ids(draw, "indices", rows).spoil_value("num_rows", *HUGE)


@maker("densify", "coalesce")
def _(draw, sample):
    dense = sample.name == "densify"
    rows = draw.rows() if dense else draw.pick([draw.rows(), 2**48])
    indices, row_shape = _draw_indices(draw, rows), draw.row_shape()
    values, count = draw.values(*indices.shape, *row_shape), indices.numel()
    entries, flat = Entries(torch.arange(count), indices, count), values.reshape(count, *row_shape)
    sample.given(
        lambda: entries.dense_gradient(flat, rows) if dense else entries.row_gradient(flat),
        indices=indices,
        values=values,
        num_rows=None if rows == 2**48 else rows,
    )
    if indices.dim():
        sample.spoil_length("values", pattern="values")
    return (
        sample.spoil_ids(draw, "indices", rows).spoil_type("values").spoil_value("num_rows", *HUGE)
    )


@maker("_normal_rows_")
def _(draw, sample):
    shard, seed = draw.values(len(draw.lengths()), draw.width), draw.between(0, 2**62)
    first, step = draw.between(0, 99), draw.between(1, 5)

    def scramble(x):  # SplitMix64, in int64 that wraps around
        x = (x + 1) * (0x9E3779B97F4A7C15 - 2**64)
        for shift, factor in (
            (30, 0xBF58476D1CE4E5B9 - 2**64),
            (27, 0x94D049BB133111EB - 2**64),
            (31, 1),
        ):
            x = (x ^ ((x >> shift) & (2 ** (64 - shift) - 1))) * factor
        return x

    def expected():
        rows = scramble(scramble(torch.tensor(seed)) + first + step * torch.arange(len(shard)))
        bits = scramble(rows[:, None] + torch.arange(draw.width))
        radius, angle = (((bits >> 40) & 0xFFFFFF) + 1).double(), (bits & 0xFFFFFF).double()
        return (-2 * (radius / 2**24).log()).sqrt() * (angle / 2**23 * torch.pi).cos()

    sample.written = ("shard",)
    sample.given(expected, shard=shard, seed=seed, first_row=first, row_step=step)
    sample.has_float32_steps, sample.slack = True, 1
    return sample.spoil_type("shard").spoil_writes("shard")
