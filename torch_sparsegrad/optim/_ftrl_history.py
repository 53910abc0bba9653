"""The settings that an FTRL group has trained with, which decide the weight that a state gives.

A group's "history" is a dict. "last" has the settings of the last step, and "multiplied" says
whether `linear` is multiplied by lr. Once any setting has changed, "extremes" has the lowest and
the highest value of each. A history is replaced, and never modified.

A group has no history before its first step, because torch.distributed.checkpoint asks a file for
each key of a new optimizer's state dict, and older files lack this key.
"""

from typing import Any

from ._base import Group

History = dict[str, Any]

_TRACKED = ("lr", "l1", "l2", "l21", "beta")
EXTREMES = [f"{end}_{name}" for name in _TRACKED for end in ("lowest", "highest")]


def history_after_step(group: Group) -> History:
    """Returns the group's history after one more step: the same object if nothing would change."""
    history, now = group.get("history"), tuple(float(group[name]) for name in _TRACKED)
    multiplied = bool(group["multiply_linear_by_lr"])
    if history is None:
        return {"last": now, "multiplied": multiplied, "extremes": ()}
    last = tuple(history["last"])
    if now == last and multiplied == history["multiplied"]:
        return history
    if now[0] != last[0] and group["multiply_linear_by_lr"] is None:
        raise ValueError(
            f"lr is {now[0]}, but FTRL's last step had {last[0]}, and the change would rescale the "
            "weights. Pass multiply_linear_by_lr=True for a schedule, also to go on from a "
            "checkpoint, or multiply_linear_by_lr=False for TensorFlow's rescaling"
        )
    before = history["extremes"] or [each for value in last for each in (value, value)]
    extremes = [
        each
        for value, low, high in zip(now, before[::2], before[1::2], strict=True)
        for each in (min(low, value), max(high, value))
    ]
    # lr becomes a divisor, and an earlier lr may have been 0, so its range starts anew.
    if history["multiplied"] and not multiplied:
        extremes[:2] = now[0], now[0]
    return {"last": now, "multiplied": multiplied, "extremes": tuple(extremes)}


def conversion_factor(old: History | None, new: History) -> float | None:
    """Returns the factor that converts `linear` if multiply_linear_by_lr has changed, else None."""
    if old is None or old["multiplied"] == new["multiplied"]:
        return None
    return old["last"][0] if new["multiplied"] else 1 / (old["last"][0] or new["last"][0] or 1)
