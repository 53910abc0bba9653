"""What the click example's checkpoints of format 1 recorded beside their weights."""

from pathlib import Path
from typing import Any


def upgrade_run(run: Path, extra: dict[str, Any], tables: dict[str, Any]) -> dict[str, Any]:
    """Returns the fields of the command's `Record` for an old run, whose ids must not change."""
    ids = extra.get("ids", {})
    if ids.get("hash") != "fingerprint64":
        raise ValueError(
            f"{run} was trained on CRC-32 ids, which this command does not make. Train anew, or "
            "load its weights with tsg.distributed.load; CHANGELOG.md says how to make its ids"
        )
    recipe = {
        key: ids[key] for key in ("columns", "medians", "lists", "crosses", "rows", "decimal")
    }
    recipe |= {"times": [], "has_pairs": ids["token_parts"] > 0, "is_verbatim": True}
    model = "wide-and-deep" if "deep.weight" in tables else "wide"
    place = {key: extra[key] for key in ("log", "seen", "curve")}
    return {"recipe": recipe, "model": model, "label": None, "weight": None, "names": None, **place}
