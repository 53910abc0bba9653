"""Calls of the ops behind a hash table and a tracker, against plain Python."""

import collections
import math

import torch
from torch.utils._pytree import tree_map_only

from torch_sparsegrad._tables.hash_index import HashIndex, Settings

from .features import signed
from .sample import maker
from .stack import DrawnStack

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
    """Returns keys with repeats, index entries for about half of them, and a number of slots."""
    limits, rows = torch.iinfo(draw.index_dtype), draw.rows()
    keys = draw.ids(rows, int(draw.lengths().sum())) * 7 - 3
    keys = torch.where(keys == 4, limits.min, torch.where(keys == 11, limits.max, keys))
    known = [key for key in sorted(set(keys.tolist())) if draw.flag()]
    places = {key: 5 << 32 | row + 1 for row, key in enumerate(known)}
    return draw.strided(keys), places, 1 << (2 * len(places)).bit_length()


def _spoil_slots(sample):
    sample.spoil("slots", lambda t: t.repeat(3, 1), "power of two").spoil_type("slots")
    return sample.spoil("keys", torch.Tensor.float, "keys is float32")


@maker("find_rows")
def _(draw, sample):
    (keys, places, size), padding = _draw_keys(draw), draw.pick([None, -3])
    rows = [-2 if key == padding else places.get(key, 0) % 2**32 - 1 for key in keys.tolist()]
    arguments = {"slots": slots_of(places, size), "keys": keys, "padding_key": padding}
    return _spoil_slots(sample.given(lambda: torch.tensor(rows).long(), **arguments))


def _longs(values):
    return torch.tensor(list(values), dtype=torch.int64)


def index_with(rows_of, max_rows, padding=None, min_count=1, lines=0, shards=1):
    """Returns an index of the keys in `rows_of`, all last seen at time 5.

    Its words are laid out in Python, so that the test does not depend on a kernel.
    """
    settings = Settings(max_rows, padding, min_count, -5, 0.5, "skip", lines, shards)
    index = HashIndex(settings, torch.get_default_device())
    size, end = max(16, 1 << (2 * len(rows_of)).bit_length()), max(rows_of.values(), default=-1) + 1
    size = min(size, (len(index.words) - 16 - max_rows) // 2)
    free = sorted(set(range(end)) - set(rows_of.values()), reverse=True)
    places = {key: 5 << 32 | row + 1 for key, row in rows_of.items()}
    index.words[16 : 16 + 2 * size] = slots_of(places, size).flatten()
    index.words[len(index.words) - max_rows :][: len(free)] = _longs(free)
    index.set_facts(num_slots=size, end=end, num_free=len(free), now=8)
    return index


def _spoil_index(sample, name):
    sample.spoil(name, lambda words: words[:-1], "overwritten or averaged")
    return sample.spoil(name, lambda words: words.float().long(), "overwritten or averaged")


@maker("find_keys", "_number_keys")
def _(draw, sample):
    stack, shards, lines = DrawnStack(draw), draw.between(1, 5), draw.pick([0, 1, 500])
    ids, offsets, _ = stack.input.values()
    listed, padding = ids.flatten().tolist(), draw.pick([None, 0])
    known = [{key: 2 * i for i, key in enumerate(sorted(set(listed))[t::2])} for t in range(2)]
    indexes = [index_with(own, 2 * len(own) + 1, padding, 1, lines, shards) for own in known]
    of_feature = [draw.pick([0, 1, draw.pick([-1, 0])]) for _ in range(len(stack.features) + 1)]

    def expected():
        found, requests, entries = list(listed), [], []
        for position, t in enumerate(of_feature):
            places, firsts = stack.own_input(position)[0].tolist(), {}
            entries.append(len(places))
            if t < 0:
                requests += [[0, 0]] * len(places)
                continue
            for at in places:
                first = firsts.setdefault(key := listed[at], len(requests))
                requests.append([key, t + 3 << 32])
                requests[first][1] += 1
                number = first * shards + scramble(~key) % (lines or 2**64 - 1) % shards
                row = known[t].get(key, -1) if sample.name == "find_keys" else number
                found[at] = -2 if key == padding else row
        results = _longs(found).view(ids.shape), _longs(requests).view(-1, 2), _longs(entries)
        return results[: 1 if sample.name == "find_keys" else 3]

    given = {"feature_indexes": of_feature, "ids": ids, "offsets": offsets}
    given["indexes"] = [each.words for each in indexes]
    if sample.name == "find_keys":
        _spoil_index(sample.given(expected, **given), "indexes")
    else:
        sample.given(expected, first_table=3, num_shards=shards, **given)
        sample.spoil_value("first_table", -1).spoil_value("num_shards", 0)
    sample.spoil("feature_indexes", lambda own: [2, *own[1:]], r"feature_indexes\[0\] is 2")
    return sample.spoil("ids", torch.Tensor.float, "ids is float32")


def _as_tensors(results):
    return [each if isinstance(each, torch.Tensor) else _longs(each) for each in results]


def _requests(keys, counts, table=0):
    return torch.stack([keys, counts + (table << 32)], 1)


@maker("_list_requests_")
def _(draw, sample):
    """A request may be selected several times, but its count is passed on only once."""
    size, may_repeat, copies = draw.rows(), draw.flag(), draw.between(1, 3)
    requests = _requests(torch.arange(size) * 3 - 7, draw.ids(9, size).long(), 1)
    drawn = draw.ids(size, 40)
    numbers = list((drawn if may_repeat else drawn.unique()).tensor_split([5]))
    indexes = [index_with({7: 0, 9: 4}, 8), index_with({}, 3)]
    matrices = [torch.zeros(each.settings.rows, 1) for each in indexes]
    if is_faulty := draw.between(0, 3) == 0:
        indexes[1].words[0] = 0

    def expected():
        taken, totals = torch.cat(numbers).long(), torch.zeros(size, dtype=torch.int64)
        totals[taken] = requests[taken, 1] % 2**32
        report = _longs([0, -1, -1] * 2 if is_faulty else [2, 6, 3, 0, -1, 2]).repeat(copies, 1)
        return requests[taken, 0], torch.ones_like(taken), totals, report

    def run():
        parts, report = sample.op(**sample.arguments | {"requests": requests.clone()})
        assert list(map(len, parts)) == list(map(len, numbers))
        keys, words = torch.cat(parts).t()
        totals = keys.new_zeros(size).index_add(0, torch.cat(numbers), words % 2**32)
        return [keys, words >> 32, totals, report]

    facts = _hash_arguments(matrices, indexes, True) | {"admits": [True, False], "copies": copies}
    facts |= {"feature_tables": [0, -1, 0], "sizes": _longs([2, 9, 4])}
    sample.given(expected, requests=requests, numbers=numbers, may_repeat=may_repeat, **facts)
    # Drop the default spoilers: a call that fails may already have consumed counts.
    sample.run, sample.spoilers = run, []
    return sample.spoil_value("copies", -1).spoil_type("requests")


@maker("_survey_tables")
def _(draw, sample):
    """Two ranks report on two tables, each of which has 10 rows on a rank."""
    indexes, max_rows = [index_with({5: 0, 6: 1}, 10) for _ in range(2)], [draw.between(8, 20), 16]
    reports = [
        [[draw.between(0, 8), draw.between(-1, 5), draw.pick([3] * 12 + [2, -1])] for _ in range(2)]
        for _ in range(2)
    ]
    keys = [draw.ids(9, draw.between(0, 30)).long() for _ in range(2)]
    requests = torch.cat([_requests(own, torch.ones_like(own), t) for t, own in enumerate(keys)])

    def expected():
        disputed, read, tight = [], [], []
        for t in range(2):
            held, entries, conduct = zip(*(own[t] for own in reports), strict=True)
            room = min(max_rows[t] - sum(held), 10 - max(held))
            disputed += [t] * (conduct[0] != conduct[1] or -1 in conduct)
            read += [t] * (max(entries) >= 0)
            tight += [t] * (conduct[0] == 3 and sum(max(e, 0) for e in entries) > room)
        absent = sum(key not in (5, 6) for t in tight for key in keys[t].tolist())
        return _as_tensors([disputed, read, tight, [0 if disputed else absent]])

    def run():
        *tables, absent = sample.op(**sample.arguments)
        return _as_tensors([*tables, [absent]])

    given = {"reports": _longs(reports).view(2, -1), "max_rows": max_rows}
    buffers = [buffer for each in indexes for buffer in each.buffers()]
    sample.given(expected, indexes=buffers, requests=list(requests.tensor_split([7])), **given)
    # Drop the default spoilers: the op reads the requests only if a table may fill up.
    sample.run, sample.spoilers = run, []
    return sample.spoil("reports", lambda own: own[:, 1:], "10 words").spoil_type("reports")


def _hash_arguments(matrices, indexes, admits, states=(), starts=()):
    return {
        "matrices": matrices,
        "indexes": [buffer for each in indexes for buffer in each.buffers()],
        "places": [field for i in range(len(indexes)) for field in (i, 0, 0)],
        "admits": [admits] * len(indexes),
        "states": list(states),
        "starts": list(starts),
    }


@maker("_resolve_requests_")
def _(draw, sample):
    """Each key gets its own line of counters, so that no collision admits a key early."""
    keys, min_count = _draw_keys(draw)[0][:3000].long(), draw.pick([1, 1, 3, 300])
    by_line = {scramble(~key) % 500: key for key in keys.tolist()}
    keys = keys[torch.isin(keys, _longs(by_line.values()))]
    counts, distinct = draw.ids(2 * min_count, len(keys)).long() + 1, list(by_line.values())
    rows_of = {key: 2 * i + 1 for i, key in enumerate(distinct[::3])}
    max_rows, is_trial = 2 * len(rows_of) + draw.between(0, len(distinct)), draw.between(0, 3) == 0
    index, quota = index_with(rows_of, max_rows, None, min_count, 500), draw.pick([1, 10**6, 10**6])
    table, state = draw.values(max_rows, draw.width), draw.values(max_rows, dtype=draw.sum_dtype)
    totals = collections.Counter()
    for key, count in zip(keys.tolist(), counts.tolist(), strict=True):
        totals[key] += count * (key not in rows_of)
    wanting = [key for key, total in totals.items() if total >= min_count]
    free = sorted(set(range(max_rows)) - set(rows_of.values()))
    fitting = set(sorted(wanting)[: min(quota, len(free))] if not is_trial else ())
    added = dict(zip((key for key in wanting if key in fitting), free, strict=False))
    after, new_state = table.double().clone(), state.clone()
    for key, row in added.items():
        after[row], new_state[row] = torch.tensor(normal_row(-5, key, draw.width)) * 0.5, 0.25
    rows = _longs((rows_of | added).get(key, -101) + 100 for key in keys.tolist())
    seen = set() if is_trial else set(keys.tolist())
    by_row = sorted((row, key, 9 if key in seen else 5) for key, row in (rows_of | added).items())

    def run():
        own = tree_map_only(torch.Tensor, torch.clone, sample.arguments)
        found = sample.op(**own)
        held, times = torch.ops.torch_sparsegrad._list_keys(own["indexes"][0])
        used = (times >= 0).nonzero()[:, 0]
        entries = torch.stack([used, held[used], times[used]], 1)
        assert not is_trial or all(map(torch.equal, own["indexes"], sample.arguments["indexes"]))
        return [torch.cat(found[0]), *found[1], own["matrices"][0], own["states"][0], entries]

    sample.given(
        lambda: [rows, [_longs(wanting)] * is_trial, after, new_state, _longs(by_row).view(-1, 3)],
        **_hash_arguments([table], [index], True, [state], [0, 0.25]),
        requests=list(_requests(keys, counts).tensor_split([len(keys) // 3])),
        read=[0],
        first_keys=[100],
        key_type=draw.index_dtype,
        quotas=[quota],
        is_trial=is_trial,
    )
    sample.run, sample.has_float32_steps = run, True
    sample.spoil("read", lambda own: [1], "a table that is read").spoil_type("requests")
    sample.spoil("places", lambda own: [0, 1, 0], "a hash table needs")
    return sample.spoil("places", lambda own: [0, 0, 1], "new AveragedModel").spoil_type("matrices")


@maker("_list_keys", "_replace_keys_")
def _(draw, sample):
    rows_of = {key: 3 * (place % 2**32) for key, place in _draw_keys(draw)[1].items()}
    keys, rows = _longs(rows_of), _longs(rows_of.values())
    end = max(rows_of.values(), default=-1) + 1
    by_row = [torch.zeros(end).long().index_copy(0, rows, keys)]
    by_row.append(torch.full((end,), -1).index_fill(0, rows, 5))
    if sample.name == "_list_keys":
        sample.given(lambda: by_row, index=index_with(rows_of, end + 2).words)
        return _spoil_index(sample, "index")

    def run():
        sample.op(**sample.arguments)
        words = sample.arguments["index"]
        return [*torch.ops.torch_sparsegrad._list_keys(words), words[-end - 2 :][: end - len(keys)]]

    free = _longs(sorted(set(range(end)) - set(rows_of.values()), reverse=True))
    given = {"keys": keys, "rows": rows, "last_seen": rows * 0 + 5}
    sample.given(lambda: [*by_row, free], index=index_with({99: 1}, end + 2).words, **given)
    sample.run = run
    sample.spoil_ids(draw, "rows", end + 2).spoil_length("last_seen")
    return _spoil_index(sample, "index")


@maker("_key_owners")
def _(draw, sample):
    keys, lines, shards = _draw_keys(draw)[0], draw.pick([0, 1, 500]), draw.between(1, 5)
    owners = _longs(scramble(~key) % (lines or 2**64 - 1) % shards for key in keys.tolist())
    sample.given(lambda: owners, keys=keys, lines=lines, num_shards=shards)
    return sample.spoil_type("keys").spoil_value("lines", -1).spoil_value("num_shards", 0)


def normal_row(seed, key, width):
    row_seed = scramble(scramble(seed) ^ scramble(key))
    words = [scramble(row_seed + column) for column in range(width)]
    radii = [math.sqrt(-2 * math.log(((word >> 40) + 0.5) / 2**24)) for word in words]
    return [
        r * math.sin((w % 2**24 / 2**24 - 0.5) * math.pi) for r, w in zip(radii, words, strict=True)
    ]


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
