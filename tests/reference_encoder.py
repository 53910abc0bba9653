"""The encoder's rules in plain Python, on cells of text, with FarmHash's own code."""

import bisect
import datetime
import itertools
import math
import re
import struct

import farmhash

from torch_sparsegrad.features import Category, Cross, Number, Pairs, Time

SPACES, END_OF_ITEM = " \t\n\v\f\r", "\x1f"
MISSING = r"|[+-]?(inf|infinity|nan)|na|#?n/a|<na>|nat|null|none|\\n|#.*[!?]"


def extend(key, *values):
    factor = 0xC6A4A7935BD1E995

    def folded_product(word):
        word = word * factor % 2**64
        return word ^ word >> 47

    for value in values:
        key = folded_product(folded_product(key ^ factor ^ folded_product(value) * factor))
    return key


def category_key(text):
    text = "" if text == "\\N" else text.lower() if text.lower() in ("true", "false") else text
    if whole := re.fullmatch(r"(-?[0-9]+)\.0+", text):
        text = "0" if whole[1] == "-0" else whole[1]
    return farmhash.fingerprint64(text)


def number_key(text, kind, fitted):
    is_missing = re.fullmatch(MISSING, text.lower())
    number = -1.7e308 if is_missing else float(text.replace(kind.decimal, "."))
    if kind.quantiles or kind.boundaries:
        return 2**64 - 1 if is_missing else bisect.bisect_right(fitted, number)
    size, distance = struct.unpack("qq", struct.pack("dd", number + 0.0, number - fitted[0] + 0.0))
    return ((distance >> 51) + (size >> 52) * 2**13) % 2**64


def time_key(text, part):
    if re.fullmatch(MISSING, text.lower()):
        return 2**64 - 1
    if re.fullmatch(r"-?[\d.]+", text) and not re.fullmatch(r"(19|20)\d\d[01]\d[0-3]\d", text):
        time = datetime.datetime(1970, 1, 1) + datetime.timedelta(seconds=math.floor(float(text)))
    else:
        time = datetime.datetime.fromisoformat(text.replace("Z", "+00:00"))
        time = time.astimezone(datetime.timezone.utc) if time.tzinfo else time
    return time.weekday() if part == "weekday" else getattr(time, part)


def pair_entries(cell):
    for token in cell.split():
        *names, value = token.split(":") if ":" in token else (token, 1)
        keys = map(farmhash.fingerprint64, (names[0], names[-1]))
        yield extend(0xDECAFCAFFE, *keys) % (2**63 - 1), float(value)


def entries(kind, cell, fitted):
    """Returns the key and the weight of each value in a cell."""
    cell = cell.strip(SPACES)
    if isinstance(kind, Pairs):
        return list(pair_entries(cell))
    items = [cell]
    if separator := END_OF_ITEM if cell.endswith(END_OF_ITEM) else getattr(kind, "separator", None):
        items = list(filter(None, (item.strip(SPACES) for item in cell.split(separator))))
    if isinstance(kind, Category):
        return [(category_key(item), 1) for item in items[-(kind.last or 0) :]]
    if isinstance(kind, Number):
        return [(number_key(item, kind, fitted), 1) for item in items]
    assert isinstance(kind, Time)
    return [(time_key(item, kind.part), 1) for item in items]


def encode(features, num_bins, row, fitted):
    """Returns each feature's (id, weight) pairs for one row, which maps column names to cells."""
    found = {
        name: entries(kind, row[kind.column or name], fitted.get(name))
        for name, kind in features.items()
        if not isinstance(kind, Cross)
    }
    results = {}
    for name, kind in features.items():
        members = kind.features if isinstance(kind, Cross) else [name]
        start = farmhash.fingerprint64(",".join(members).upper())
        results[name] = [
            (
                extend(start, *(key for key, _ in chosen)) % (num_bins or 2**63 - 1),
                math.prod(weight for _, weight in chosen),
            )
            for chosen in itertools.product(*(found[each] for each in members))
        ]
    return results
