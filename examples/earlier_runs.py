"""Keeps a new run from overwriting a trained one."""

import itertools
import sys
from pathlib import Path

_PARTS = ("checkpoint", "report.png", "model.pt", "model.pt2", "day*/changes.safetensors")


def move_aside(out: Path) -> None:
    """Moves the run in `out`, if there is one, to `earlier-1` or the next free name within it.

    Call it only once the new run has something to save.
    """
    if not (out / "checkpoint").exists():
        return
    folder = next(f for n in itertools.count(1) if not (f := out / f"earlier-{n}").exists())
    folder.mkdir()
    for part in [path for pattern in _PARTS for path in out.glob(pattern)]:
        name = part.relative_to(out).parts[0]
        (out / name).rename(folder / name)
    print(
        f"Moved the run that was in {out} to {folder}. --resume would have gone on with it.",
        file=sys.stderr,
    )
