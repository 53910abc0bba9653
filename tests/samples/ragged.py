"""Calls of the ragged and variant ops, against loops over rows."""

from itertools import accumulate, pairwise

import torch

from .lookup import HUGE
from .sample import maker


def _draw_ragged(draw):
    splits = draw.splits()
    return draw.values(int(splits[-1]), *draw.row_shape()), splits


def _rows(values, splits):
    return [values[begin:end].double() for begin, end in pairwise(splits.tolist())]


def _reduce(values, splits, reduction):
    reduce = {"sum": torch.sum, "mean": torch.mean, "max": torch.amax, "min": torch.amin}[reduction]
    rows = [reduce(row, 0) if len(row) else row.sum(0) for row in _rows(values, splits)]
    return torch.stack(rows) if rows else values[:0].double()


def _softmax(values, splits):
    return torch.cat([values[:0].double(), *(row.softmax(0) for row in _rows(values, splits))])


@maker("ragged_reduce")
def _(draw, sample):
    (values, splits), reduction = _draw_ragged(draw), draw.pick(["sum", "mean", "max", "min"])
    if reduction != "mean" and draw.between(0, 3) == 0:
        values = draw.strided((3 * values).long())
    sample.given(
        lambda: _reduce(values, splits, reduction),
        values=values,
        row_splits=splits,
        reduction=reduction,
    )
    sample.spoil_offsets(draw, "row_splits").spoil_value("reduction", "prod")
    return sample.spoil_type("values").spoil_length("values")


@maker("_ragged_max_grad")
def _(draw, sample):
    values, splits = _draw_ragged(draw)
    # Rounding the values creates ties for the maximum.
    values, grad = values.round_(), draw.values(len(splits) - 1, *values.shape[1:])

    def expected():
        leaf = values.double().detach().requires_grad_()
        return torch.autograd.grad(_reduce(leaf, splits, "max"), leaf, grad.double())

    sample.given(expected, grad=grad, values=values, row_splits=splits)
    return (
        sample.spoil_offsets(draw, "row_splits")
        .spoil_type("grad", "values")
        .spoil_length("grad", "values")
    )


@maker("ragged_softmax")
def _(draw, sample):
    values, splits = _draw_ragged(draw)
    values.mul_(draw.pick([1, 100]))
    sample.given(lambda: _softmax(values, splits), values=values, row_splits=splits).slack = 0.01
    return sample.spoil_offsets(draw, "row_splits").spoil_type("values").spoil_length("values")


@maker("_ragged_softmax_grad")
def _(draw, sample):
    values, splits = _draw_ragged(draw)
    output, grad = draw.strided(_softmax(values, splits).to(draw.dtype)), draw.values(*values.shape)

    def expected():
        pairs = zip(_rows(output, splits), _rows(grad, splits), strict=True)
        return torch.cat([values[:0].double(), *(y * (g - (g * y).sum(0)) for y, g in pairs)])

    sample.given(expected, grad=grad, output=output, row_splits=splits).slack = 1
    return (
        sample.spoil_offsets(draw, "row_splits").spoil_type("grad", "output").spoil_length("grad")
    )


@maker("ragged_expand")
def _(draw, sample):
    splits, average = draw.splits(), draw.flag()
    rows, lengths = draw.values(len(splits) - 1, *draw.row_shape()), splits.diff().long()
    scale = lengths.view(-1, *[1] * (rows.dim() - 1)) if average else 1
    sample.given(
        lambda: (rows.double() / scale).repeat_interleave(lengths, 0),
        rows=rows,
        row_splits=splits,
        num_values=int(splits[-1]),
        average=average,
    ).slack = 0.01
    return (
        sample.spoil_offsets(draw, "row_splits")
        .spoil_length("rows")
        .spoil_value("num_values", *HUGE)
    )


@maker("ragged_to_padded", "ragged_from_padded")
def _(draw, sample):
    if draw.size == "large":
        draw.size = "many"  # "large" would pad thousands of rows to its one very long row
    (values, splits), given, fill = _draw_ragged(draw), draw.flag(), draw.pick([None, -2.5])
    longest = max(splits.diff().tolist(), default=0)
    length = longest + 2 * given
    padded = values.new_full((len(splits) - 1, length, *values.shape[1:]), fill or 0)
    for target, row in zip(padded, _rows(values, splits), strict=True):
        target[: len(row)] = row
    if sample.name == "ragged_to_padded":
        fill = None if fill is None else values.new_tensor(fill)
        sample.given(
            lambda: padded,
            values=values,
            row_splits=splits,
            length=length if given else None,
            padding_value=fill,
        ).spoil_value("length", *HUGE)
        if longest:
            sample.spoil("length", lambda _: longest - 1, rf"row_lengths\[\d+\] = {longest}")
        if padded.numel():
            sample.spoil("length", lambda _: 2**47, "out of memory|overflows|limit")
        return sample.spoil_offsets(draw, "row_splits").spoil_length("values")
    count = len(values) if given else None
    sample.given(lambda: values, padded=draw.strided(padded), row_splits=splits, num_values=count)
    if longest:
        sample.spoil("padded", lambda t: t[:, : longest - 1], rf"row_lengths\[\d+\] = {longest}")
    return (sample.spoil_offsets(draw, "row_splits") if given else sample).spoil_length("padded")


@maker("ragged_fit", "_ragged_unfit")
def _(draw, sample):
    (values, splits), at_start, length = _draw_ragged(draw), draw.flag(), draw.pick([0, 2, 9, 40])
    padded = values.new_full((len(splits) - 1, length, *values.shape[1:]), -2.5)
    uncut = torch.zeros_like(values)
    for target, (begin, end) in zip(padded, pairwise(splits.tolist()), strict=True):
        count = min(end - begin, length)
        kept = slice(end - count, end) if at_start else slice(begin, begin + count)
        uncut[kept] = target[slice(length - count, None) if at_start else slice(count)] = values[
            kept
        ]
    shared = {"row_splits": splits, "at_start": at_start}
    if sample.name == "ragged_fit":
        options = {"length": length, "padding_value": values.new_tensor(-2.5), "truncate": True}
        sample.given(lambda: padded, values=values, **shared, **options)
        sample.spoil_value("length", *HUGE).spoil_length("values")
    else:
        sample.given(lambda: uncut, padded=draw.strided(padded), num_values=len(values), **shared)
        sample.spoil_length("padded")
    return sample.spoil_offsets(draw, "row_splits")


@maker("ragged_cumsum", "ragged_flip")
def _(draw, sample):
    (values, splits), reverse = _draw_ragged(draw), draw.flag()
    values = draw.strided((3 * values).long()) if draw.between(0, 3) == 0 else values

    def each_row(row):
        if sample.name == "ragged_flip":
            return row.flip(0)
        return row.flip(0).cumsum(0).flip(0) if reverse else row.cumsum(0)

    sample.given(
        lambda: torch.cat([values[:0].double(), *map(each_row, _rows(values, splits))]),
        values=values,
        row_splits=splits,
        **({"reverse": reverse} if sample.name == "ragged_cumsum" else {}),
    )
    return sample.spoil_offsets(draw, "row_splits").spoil_length("values")


@maker("ragged_mask", "_ragged_unmask")
def _(draw, sample):
    values, splits = _draw_ragged(draw)
    mask = draw.strided(draw.values(len(values)) > draw.pick([-9, 0, 0, 1, 9]))
    if sample.name == "ragged_mask":
        before = torch.cat([splits.new_zeros(1), mask.cumsum(0)])
        sample.given(
            lambda: (values[mask], before[splits]), values=values, row_splits=splits, mask=mask
        )
        sample.spoil_offsets(draw, "row_splits").spoil_length("mask")
    else:
        want = torch.zeros_like(values).index_put_((mask,), values[mask])
        sample.given(lambda: want, values=draw.strided(values[mask]), mask=mask)
    return sample.spoil_length("values").spoil("mask", torch.Tensor.int, "mask is int32")


@maker("ragged_index")
def _(draw, sample):
    splits, index = draw.splits(), draw.between(-2, 1)
    splits = splits + 2 * torch.arange(len(splits), dtype=splits.dtype)
    rows = [range(*bounds) for bounds in pairwise(splits.tolist())]
    want = torch.tensor([row[index] for row in rows])
    sample.given(lambda: want, row_splits=splits, num_values=int(splits[-1]), index=index)
    if rows:
        row = min(range(len(rows)), key=lambda i: len(rows[i]))
        for bad in (len(rows[row]), -len(rows[row]) - 1):
            sample.spoil("index", lambda _, bad=bad: bad, f"{bad} .*row {row} has length")
        sample.spoil_value("index", 2**63 - 1)
    return sample.spoil_offsets(draw, "row_splits")


@maker("ragged_row_splits")
def _(draw, sample):
    splits, given = draw.splits(), draw.flag()
    rowids = draw.strided(torch.repeat_interleave(splits.diff()))
    rows = len(splits) - 1 if given else int(rowids[-1]) + 1 if len(rowids) else 0
    sample.given(lambda: splits[: rows + 1], value_rowids=rowids, num_rows=rows if given else None)
    return sample.spoil_ids(draw, "value_rowids", rows if given else 2**31 - 2).spoil_value(
        "num_rows", *HUGE
    )


@maker("ragged_take_rows")
def _(draw, sample):
    splits = draw.splits()
    rows, bounds = len(splits) - 1, splits.tolist()
    index = draw.strided(
        torch.tensor([draw.between(0, rows - 1) for _ in range(min(rows, 300))]).long()
    )
    taken = [range(bounds[row], bounds[row + 1]) for row in index.tolist()]
    sample.given(
        lambda: (
            torch.tensor(list(accumulate(map(len, taken), initial=0))),
            torch.tensor([position for row in taken for position in row]),
        ),
        row_splits=splits,
        num_values=bounds[-1],
        index=index,
    )
    return sample.spoil_offsets(draw, "row_splits").spoil_ids(draw, "index", rows)


@maker("_check_row_splits")
def _(draw, sample):
    splits = draw.splits()
    return sample.given(list, row_splits=splits, num_values=int(splits[-1])).spoil_offsets(
        draw, "row_splits"
    )


@maker("_common_row_splits")
def _(draw, sample):
    splits = draw.splits()
    sample.given(lambda: splits, first=splits, second=draw.strided(splits.long())).spoil_length(
        "second"
    )
    return sample.spoil_element("second", -1, -7, rf"row_splits\[{len(splits) - 1}\] is \d+ .* -7")


def _draw_parts(draw, lowest_rank=0):
    """Returns a tensor of ragged rank 0 to 3 as values and splits, then the same for its rows."""
    levels = [draw.splits()][: draw.between(lowest_rank, 1)]
    for _ in range(draw.between(0, 2) if levels else 0):
        lengths = draw.ids(3, int(levels[-1][-1]))
        levels.append(torch.cat([lengths.new_zeros(1), lengths.cumsum(0, dtype=lengths.dtype)]))
    values = draw.values(int(levels[-1][-1]) if levels else draw.between(0, 4), *draw.row_shape())
    part_values, part_splits = [], []
    for row in range(len(levels[0]) - 1 if levels else len(values)):
        low, high = row, row + 1
        for depth, level in enumerate(levels):
            part_splits += [level[low : high + 1] - level[low]] if depth else []
            low, high = int(level[low]), int(level[high])
        part_values.append(values[low:high] if levels else values[row])
    return values, levels, part_values, part_splits


@maker("ragged_tensor_to_variant")
def _(draw, sample):
    values, levels, *parts = _draw_parts(draw)
    sample.given(lambda: parts, flat_values=values, nested_row_splits=levels)
    if levels:
        sample.spoil_offsets(draw, "nested_row_splits").spoil_length("flat_values")
    return sample.spoil("flat_values", lambda t: t.sum(), "dimension")


@maker("ragged_tensor_from_variant")
def _(draw, sample):
    values, levels, part_values, part_splits = _draw_parts(draw)
    if not part_values:
        values, levels, part_values = values.new_ones(1, 2), [], [values.new_ones(2)]
    part_values = [draw.strided(part) for part in part_values]
    sample.given(
        lambda: (values, levels), part_values=part_values, part_splits=part_splits, stack=not levels
    )
    if part_splits:
        sample.spoil_offsets(draw, "part_splits")
    if len(part_values) > 1:
        sample.spoil_type("part_values").spoil(
            "part_values", lambda t: t[..., None], "part_values.* shape"
        )
    return sample.spoil("part_values", lambda t: t.to(torch.complex128), "complex128")


@maker("ragged_tensor_to_variant_gradient")
def _(draw, sample):
    values, splits = _draw_ragged(draw)
    parts = [
        draw.strided(row.to(draw.dtype)) if draw.flag() else None for row in _rows(values, splits)
    ]
    filled = [r * (part is not None) for r, part in zip(_rows(values, splits), parts, strict=True)]
    sample.given(
        lambda: torch.cat([values[:0].double(), *filled]),
        encoded_ragged_grad=parts,
        row_splits=splits,
        dense_values_shape=list(values.shape),
        dtype=draw.dtype,
    )
    if parts and parts[-1] is not None:
        sample.spoil_type("encoded_ragged_grad").spoil_length("encoded_ragged_grad")
    sample.spoil("dense_values_shape", lambda shape: [*shape, -1], "dense_values_shape.* is -1")
    if len(values):
        sample.spoil("dense_values_shape", lambda shape: [*shape, 2**40, 2**40], "overflows")
    return sample.spoil_offsets(draw, "row_splits")
