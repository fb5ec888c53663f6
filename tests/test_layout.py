"""The package's levels, as docs/architecture.md draws them."""

import ast
import graphlib
from pathlib import Path

import linreg_flax as lf

PACKAGE = Path(lf.__file__).parent
LEVELS = [
    {"dense", "model", "optimizer", "training"},
    {"runtime", "inputs", "formatting"},
    {"linalg"},
    {"serialization", "result", "standardizer", "metrics", "polynomial", "datasets", "export"},
    {"inference", "solvers", "online"},
    {"migrations", "layers"},
    {"__init__", "nnx", "plot", "sklearn"},
]


def find_imports():
    """Each module's imports from the package, as dotted names within it."""
    paths = {
        ".".join(p.relative_to(PACKAGE).with_suffix("").parts): p for p in PACKAGE.rglob("*.py")
    }
    found = {}
    for module, path in paths.items():
        names = set()
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and (node.level or "linreg_flax" in node.module):
                source = node.module.removeprefix("linreg_flax").lstrip(".")
                names |= {source, *(f"{source}.{alias.name}".lstrip(".") for alias in node.names)}
        found[module] = names & paths.keys()
    return found


def get_level(module):
    return next(
        i for i, names in enumerate(LEVELS) if module.removeprefix("_src.").split(".")[0] in names
    )


def test_imports_go_downwards_and_form_no_cycle():
    found = find_imports()
    assert "_src.linalg.ridge" in found["_src.solvers.closed_form"]
    assert [(a, b) for a in found for b in found[a] if get_level(b) > get_level(a)] == []
    graphlib.TopologicalSorter(found).prepare()
