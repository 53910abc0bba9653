"""Calls of the ops behind a hash table and a tracker, against plain Python."""

import collections
import math

import torch

from .features import signed
from .lookup import draw_bags, spoil_bags
from .sample import maker

WORD = 2**64


def scramble(word):
    word = (word + 1) * 0x9E3779B97F4A7C15 % WORD
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        word = (word ^ word >> shift) * factor % WORD
    return word ^ word >> 31


def slots_of(places, size):
    slots = [[0, 0] for _ in range(size)]
    for key, place in places.items():
        at = scramble(key) % size
        while slots[at][1]:
            at = (at + 1) % size
        slots[at] = [key, place]
    return torch.tensor(slots)


def _draw_keys(draw):
    """Entries with repeats, and a place for about half of their keys."""
    limits, rows = torch.iinfo(draw.index_dtype), draw.rows()
    keys = draw.ids(rows, int(draw.lengths().sum())) * 7 - 3
    keys = torch.where(keys == 4, limits.min, torch.where(keys == 11, limits.max, keys))
    known = [key for key in sorted(set(keys.tolist())) if draw.flag()]
    places = {key: 5 << 32 | row + 1 for row, key in enumerate(known)}
    return draw.strided(keys), places, 1 << (2 * len(places)).bit_length()


def _spoil_slots(sample):
    sample.spoil("slots", lambda t: t.repeat(3, 1), "power of two").spoil_type("slots")
    return sample.spoil("keys", torch.Tensor.float, "keys is float32")


@maker("find_rows", "_see_keys_")
def _(draw, sample):
    (keys, places, size), padding = _draw_keys(draw), draw.pick([None, -3])
    listed = keys.tolist()
    rows = [-2 if key == padding else places.get(key, 0) % 2**32 - 1 for key in listed]
    arguments = {"slots": slots_of(places, size), "keys": keys, "padding_key": padding}
    if sample.name == "find_rows":
        return _spoil_slots(sample.given(lambda: torch.tensor(rows).long(), **arguments))
    if checks_stamps := draw.flag():
        sample.written = ("slots",)
    seen = {key: place + (key != padding) * (4 << 32) for key, place in places.items()}
    results = torch.tensor(rows).long(), torch.tensor(rows.count(-1))
    sample.given(lambda: slots_of(seen, size) if checks_stamps else results, **arguments, now=9)
    return _spoil_slots(sample.spoil_value("now", -1, 2**31))


@maker("_insert_keys_")
def _(draw, sample):
    """Keys with one home may take their slots in any order, so these have one each."""
    _, places, size = _draw_keys(draw)
    by_home = {scramble(key) % size: key for key in places}
    places = {key: places[key] for key in by_home.values()}
    sample.written = ("slots",)
    sample.given(
        lambda: slots_of(places, size),
        slots=slots_of({}, size),
        keys=torch.tensor(list(places), dtype=torch.int64),
        places=torch.tensor(list(places.values()), dtype=torch.int64),
    )
    return _spoil_slots(sample.spoil_length("places"))


@maker("_new_keys")
def _(draw, sample):
    (keys, places, _), counted = _draw_keys(draw), draw.flag()
    rows = torch.tensor([0 if key in places else -1 for key in keys.tolist()], dtype=torch.int32)
    counts = collections.Counter(keys[rows == -1].tolist())
    results = [torch.tensor(list(each), dtype=torch.int64) for each in (counts, counts.values())]
    sample.given(lambda: results[: 1 + counted], keys=keys, rows=rows, counted=counted)
    return sample.spoil_length("rows").spoil_type("keys")


@maker("_count_keys_")
def _(draw, sample):
    """Each key has a line of counters to itself, so none comes in early."""
    by_line = {scramble(~key) % 500: key for key in _draw_keys(draw)[0].tolist()}
    keys, enough = torch.tensor(list(by_line.values())).long(), draw.pick([2, 255, 70_000])
    counts, counters = draw.ids(2 * enough, len(keys)), torch.zeros(500, 8, dtype=torch.int64)
    sample.given(
        lambda: counts >= enough,
        counters=counters,
        keys=keys,
        counts=counts,
        min_count=enough,
        lines=500,
        num_shards=1,
    )
    sample.spoil_value("lines", 0, 501)
    return sample.spoil_length("counts").spoil_type("counters").spoil_value("min_count", -1)


def normal_row(seed, key, width):
    row_seed = scramble(scramble(seed) ^ scramble(key))
    words = [scramble(row_seed + column) for column in range(width)]
    radii = [math.sqrt(-2 * math.log(((word >> 40) + 0.5) / 2**24)) for word in words]
    return [
        r * math.sin((w % 2**24 / 2**24 - 0.5) * math.pi) for r, w in zip(radii, words, strict=True)
    ]


@maker("_draw_rows_")
def _(draw, sample):
    keys = _draw_keys(draw)[0].unique()[:1000]
    table, rows = draw.values(len(keys) + 2, draw.width), torch.arange(len(keys)).flip(0) + 1

    def expected():
        drawn = torch.tensor([normal_row(-5, key, draw.width) for key in keys.tolist()])
        return table.double().index_copy(0, rows, drawn.view(len(keys), draw.width).double() * 0.5)

    sample.written, sample.has_float32_steps = ("table",), True
    sample.given(expected, table=table, rows=rows, keys=keys, seed=-5, deviation=0.5)
    return sample.spoil_ids(draw, "rows", len(table)).spoil_type("table").spoil_length("keys")


@maker("_check_bags")
def _(draw, sample):
    bags = draw_bags(draw, rows := draw.rows())
    return spoil_bags(draw, sample.given(list, num_rows=rows, **bags), bags, rows)


@maker("_row_checksums")
def _(draw, sample):
    table = draw.values(rows := min(draw.rows(), 3_000), draw.width) * (draw.values(rows, 1) > 0)
    ids, size = draw.pick([None, draw.ids(99, rows) - 50]), table.element_size()

    def checksum(row, row_id):
        words = [bits % 2 ** (8 * size) for bits in row]
        words = [scramble(word) if word and size == 8 else word for word in words]
        total = sum(word * (scramble(i) | 1) for i, word in enumerate(words)) % WORD
        return total and scramble(total + row_id * 0xD6E8FEB86659FD93)

    def expected():
        bits = (table + 0).contiguous().view(getattr(torch, f"int{8 * size}")).tolist()
        return signed(
            map(checksum, bits, range(3, 3 + 2 * rows, 2) if ids is None else ids.tolist())
        )

    sample.given(expected, table=table, ids=ids, first_id=3, id_step=2)
    return sample.spoil_type("table") if ids is None else sample.spoil_length("ids")
