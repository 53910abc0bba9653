"""The package's structure, as docs/architecture.md states it."""

import ast
import graphlib
import re
from pathlib import Path

import torch_sparsegrad

PACKAGE = Path(torch_sparsegrad.__file__).parent
# The layers, from the bottom up. Folders in the same layer may not import each other.
LAYERS = [
    {"_base"},
    {"_gradient", "_ranks"},
    {"_functional"},
    {"_ops"},
    {"_ragged"},
    {"_indexed_slices", "_tables"},
    {"_errors", "nn", "optim", "features", "sparsecore"},
    {"_checkpoint", "data", "metrics"},
    {"distributed", "serving"},
    {"_migrations"},
    {"__init__"},
    {"_command"},
    {"__main__"},
]
SOURCES = {path: path.read_text() for path in sorted(PACKAGE.rglob("*.py"))}


def imports_of(path):
    """Yields the package's files that `path` imports, including imports inside functions."""
    for node in ast.walk(ast.parse(SOURCES[path])):
        if isinstance(node, ast.ImportFrom) and node.level:
            base = path.parents[node.level - 1].joinpath(*(node.module or "").split("."))
            for name in node.names:
                found = [base / f"{name.name}.py", base / name.name / "__init__.py"]
                found += [base.with_suffix(".py"), base / "__init__.py"]
                yield next(each for each in found if each in SOURCES)


def test_imports_point_downwards_and_have_no_cycle():
    def folder(path):
        return path.relative_to(PACKAGE).parts[0].removesuffix(".py")

    height = {name: i for i, names in enumerate(LAYERS) for name in names}
    graph = {path: set(imports_of(path)) for path in SOURCES}
    upwards = [
        (str(path), folder(other))
        for path, imported in graph.items()
        for other in imported
        if folder(other) != folder(path) and height[folder(other)] >= height[folder(path)]
    ]
    assert upwards == []
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(SOURCES)


def test_one_file_has_every_use_of_torchs_private_modules_and_attributes():
    private = re.compile(
        r"\btorch(\.\w+)*\._(?!_|torch_sparsegrad)\w|from torch\S* import _"
        r'|\w\._(modules|buffers|parameters|version|metadata|(forward|backward)_\w*hooks)\b(?!")'
    )
    users = {path.name for path, text in SOURCES.items() if private.search(text)}
    assert users == {"torch_internals.py"}
