"""A run's folder: its checkpoints, what they record beside the weights, and the served model."""

import argparse
import dataclasses
import itertools
import sys
import warnings
from pathlib import Path
from typing import Any

import torch

from .. import serving
from .._checkpoint import load_for_serving
from .._checkpoint.loading import opened
from .._migrations.click_runs import upgrade_run
from .._ranks.peers import Peers
from ..data._file import Options
from ..data._log import Log
from ..features import strings
from .models import MODELS, Served
from .recipe import Recipe

LATEST, BEST, PACKAGE = "checkpoint", "best", "model.tsg"
_PARTS = (LATEST, BEST, "report.png", "model.pt", "model.pt2", PACKAGE)
_FORMAT = 1


@dataclasses.dataclass
class Record:
    """What a run's checkpoint stores as `extra`: the run's settings and its progress."""

    recipe: Recipe
    model: str
    label: str | None
    weight: str | None
    names: list[str] | None  # the column names of a log without a header
    log: str = ""  # the log's `Passes.identity`
    epochs: int = 1
    epoch: int = 0
    seen: int = 0  # rows of the log, in this epoch
    curve: list[tuple[int, float]] = dataclasses.field(default_factory=list)
    best: tuple[int, float] | None = None  # if there are several epochs, the best and its test loss

    def as_extra(self) -> dict[str, Any]:
        return {"format": _FORMAT, **dataclasses.asdict(self)}


def read_record(run: Path) -> Record:
    try:
        with opened(run / LATEST, Peers.alone()) as checkpoint:
            extra, tables = checkpoint.extra, checkpoint.tables
    except RuntimeError as error:
        raise ValueError(str(error)) from None
    if not isinstance(extra, dict) or "seen" not in extra:
        raise ValueError(
            f"{run / LATEST} is a checkpoint, but not one of this command; name a folder that "
            "train has written"
        )
    fields = dict(extra) if "format" in extra else upgrade_run(run, extra, tables)
    if fields.pop("format", _FORMAT) > _FORMAT:
        raise ValueError(f"{run} is a run of a later release; upgrade torch_sparsegrad")
    return Record(**fields | {"recipe": Recipe(**fields["recipe"])})


def load_served(run: Path, record: Record, dtype: str | None = None) -> Any:
    """Returns the run's model, compacted, from its best epoch if it had several."""
    with torch.device("meta"):
        outline = MODELS[record.model](record.recipe, "meta")
    return load_for_serving(run / (BEST if record.best else LATEST), outline, dtype=dtype)


def open_for_scoring(record: Record, args: argparse.Namespace) -> Log:
    """Opens the log of `--data`, which must have the run's columns but need not have labels."""
    given = args.format, args.names or record.names, args.separator, args.encoding
    needed, checks_text = record.recipe.columns, not record.recipe.is_verbatim
    label = None if record.recipe.has_pairs else record.label
    options = Options(label, None, *given, needed, reads_labels=False, checks_text=checks_text)
    return Log.at(args.data, options)


def _example_rows(model: Served) -> tuple[torch.Tensor, torch.Tensor]:
    cells = strings(["1"] * 2 * len(model.columns))
    return cells.flat_values, cells.row_splits


def save_package(model: Served, run: Path) -> None:
    serving.save(model, _example_rows(model), run / PACKAGE)


def save_served(model: Served, run: Path) -> str:
    """Saves the model as TorchScript for examples/serve, or by torch.export if torch lacks that.

    Returns the file's name. A server that reads the file meanwhile gets the old one or the new one.
    """
    name = "model.pt" if hasattr(torch.jit, "script") else "model.pt2"
    draft = run / f"unfinished-{name}"
    if name == "model.pt":
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*torch.jit.*")  # its deprecation notice
            torch.jit.script(model).save(draft)
    else:
        sizes = [{0: torch.export.Dim.DYNAMIC}] * 2
        program = torch.export.export(model, _example_rows(model), dynamic_shapes=sizes)
        torch.export.save(program, draft)
    draft.replace(run / name)
    return name


def move_aside(run: Path) -> None:
    """Moves what is in `run`, if anything, to `earlier-1` or the next free name within it.

    Call it only once the new run has something to save.
    """
    if not (parts := [name for name in _PARTS if (run / name).exists()]):
        return
    folder = next(f for n in itertools.count(1) if not (f := run / f"earlier-{n}").exists())
    folder.mkdir()
    for name in parts:
        (run / name).rename(folder / name)
    print(
        f"Moved the run that was in {run} to {folder}. --resume would have gone on with it.",
        file=sys.stderr,
    )
