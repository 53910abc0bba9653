"""Calls of the ops on raw values, against FarmHash's own code and plain Python."""

import itertools
import math

import farmhash
import torch
from reference_encoder import extend

from .sample import maker


def signed(words):
    return torch.tensor([each - 2**64 * (each >= 2**63) for each in words], dtype=torch.int64)


def _as_tensors(draw, texts):
    ends = torch.tensor([0, *itertools.accumulate(map(len, texts))], dtype=draw.index_dtype)
    text = torch.tensor(list(b"".join(texts)), dtype=torch.uint8)
    return {"values": draw.strided(text), "row_splits": draw.strided(ends)}


def _spoil_text(draw, sample):
    sample.spoil("values", torch.Tensor.float, "values is float32")
    has_splits = sample.arguments["row_splits"] is not None
    return sample.spoil_offsets(draw, "row_splits") if has_splits else sample


@maker("fingerprint", "hash_bucket")
def _(draw, sample):
    count = len(draw.lengths())
    if draw.between(0, 3):
        texts = [draw.random.randbytes(draw.between(0, draw.pick([8, 300]))) for _ in range(count)]
        column = _as_tensors(draw, texts := [draw.pick([text] * 5 + [b"7"]) for text in texts])
    else:
        limits = torch.iinfo(draw.index_dtype)
        numbers = [limits.min, limits.max, 0, 7, *(draw.between(-999, 999) for _ in range(4))]
        numbers = [draw.pick(numbers) for _ in range(count)]
        texts, values = [b"%d" % n for n in numbers], torch.tensor(numbers, dtype=draw.index_dtype)
        column = {"values": draw.strided(values), "row_splits": None}
    hashes = list(map(farmhash.fingerprint64, texts))
    if sample.name == "fingerprint":
        return _spoil_text(draw, sample.given(lambda: signed(hashes), **column))
    bins, mask = draw.pick([1, 2, 1000, 2**20, 2**63 - 1]), draw.pick([None, "7"])
    ids = [each % bins for each in hashes]
    if mask and bins > 1:
        ids = [(text != b"7") * (1 + h % (bins - 1)) for text, h in zip(texts, hashes, strict=True)]
    sample.given(lambda: signed(ids), **column, num_bins=bins, mask_value=mask, salt=None)
    sample.spoil_value("num_bins", 0, -1).spoil("salt", lambda _: [1], "salt has 1")
    return _spoil_text(draw, sample)


@maker("to_number")
def _(draw, sample):
    decimal, forms = draw.pick(".,"), ["{:.0f}", "{:+.3f}", "{:e}", "{!r}", "{:.25f}"]
    sizes = [draw.random.uniform(-9, 9) * 10.0 ** draw.between(-30, 30) for _ in draw.lengths()]
    texts = [draw.pick(forms).format(size) for size in sizes]
    numbers = torch.tensor(list(map(float, texts)), dtype=torch.float64)
    column = _as_tensors(draw, [text.replace(".", decimal).encode() for text in texts])
    sample.given(lambda: numbers, **column, decimal=decimal)
    return _spoil_text(draw, sample.spoil_value("decimal", ";"))


@maker("cross")
def _(draw, sample):
    lengths, bins = draw.lengths().clamp(max=5), draw.pick([0, 7, 2**20])
    columns = [
        draw.pick([None, lengths, lengths.flip(0).clamp(max=2)]) for _ in range(draw.between(1, 3))
    ]
    values = [
        draw.ids(2**30, len(lengths) if each is None else int(each.sum())) - 5 for each in columns
    ]
    key = draw.pick([0, 0xDECAFCAFFE, -1])

    def expected():
        lists = [
            [row.tolist() for row in flat.split([1] * len(flat) if each is None else each.tolist())]
            for flat, each in zip(values, columns, strict=True)
        ]
        rows = list(zip(*lists, strict=True))
        ids = [
            extend(key % 2**64, *v) % (bins or 2**63 - 1)
            for row in rows
            for v in itertools.product(*row)
        ]
        counts = (math.prod(map(len, row)) for row in rows)
        return signed(ids), torch.tensor([0, *itertools.accumulate(counts)])

    splits = [c if c is None else torch.cat([c.new_zeros(1), c.cumsum(0)]) for c in columns]
    sample.given(expected, values=values, row_splits=splits, num_bins=bins, hash_key=key)
    if splits[-1] is not None:
        sample.spoil_offsets(draw, "row_splits")
    elif len(values) > 1:
        sample.spoil_length("values", pattern="rows, but column 0 has")
    return sample.spoil_value("num_bins", -1).spoil("values", torch.Tensor.float, "is float32")
