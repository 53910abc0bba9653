"""An encoder's features as the text that the op `encode` takes. docs/ops.md has its form."""

import enum
from collections.abc import Mapping

import torch

from ._functions import fingerprint
from ._kinds import Bias, Category, ColumnKind, Cross, Kind

_MOST_CROSSED = 16  # as in csrc/features/feature.h


class Use(enum.IntEnum):
    """How the floats of a column are read. If features differ on a column, the highest wins."""

    ANY = 0
    VERBATIM = 1  # floats are categories, in Arrow's own spelling
    CATEGORY = 2  # floats are categories, and must be whole


def _columns_of(features: Mapping[str, Kind]) -> dict[str, str]:
    """Returns the column of each feature that reads one."""
    return {
        name: name if kind.column is None else kind.column
        for name, kind in features.items()
        if isinstance(kind, ColumnKind)
    }


def uses_of(features: Mapping[str, Kind]) -> dict[str, Use]:
    """Returns the `Use` of each column that is read, in the plan's order."""
    uses: dict[str, Use] = {}
    for name, column in _columns_of(features).items():
        use = Use.ANY
        if isinstance(kind := features[name], Category):
            use = Use.VERBATIM if kind._is_verbatim else Use.CATEGORY
        uses[column] = max(use, uses.get(column, use))
    return uses


def _members(features: Mapping[str, Kind], name: str, within: tuple[str, ...] = ()) -> list[str]:
    """Returns the features that a cross is made of, with inner crosses expanded, or `[name]`."""
    if name not in features:
        raise ValueError(f"{within[-1]!r} crosses {name!r}, but the features are {list(features)}")
    if not isinstance(kind := features[name], Cross):
        return [name]
    if name in within:
        raise ValueError(f"the cross {name!r} is a part of itself; cross only other features")
    members = [m for each in kind.features for m in _members(features, each, (*within, name))]
    if len(members) > _MOST_CROSSED:
        raise ValueError(f"{name!r} crosses {len(members)} features, past the limit of 16")
    return members


def plan_of(features: Mapping[str, Kind], num_bins: int) -> str:
    """Returns the plan's text.

    A feature's ids depend on its name, without regard to case. A cross's ids depend on the names of
    its members.
    """
    column_of, position_of = _columns_of(features), {name: i for i, name in enumerate(features)}
    columns = {column: i for i, column in enumerate(dict.fromkeys(column_of.values()))}
    members = [_members(features, name) for name in features]
    with torch.device("cpu"):
        keys = fingerprint([",".join(each).upper() for each in members]).tolist()
    lines: list[tuple[object, ...]] = [("encoder", num_bins)]
    lines += [("column", ascii(column)[1:-1]) for column in columns]
    for (name, kind), key, own in zip(features.items(), keys, members, strict=True):
        if isinstance(kind, ColumnKind):
            word, *options = kind._plan_words()
            lines.append((word, key % 2**64, columns[column_of[name]], *options))
        elif isinstance(kind, Bias):
            lines.append(("bias",))
        else:
            lines.append(("cross", key % 2**64, *(position_of[each] for each in own)))
    return "\n".join(" ".join(map(str, line)) for line in lines)
