"""Modules import only from their own layer and those above it, and never in a cycle."""

import graphlib
import re
from pathlib import Path

import keyedbatch

ROOT = Path(keyedbatch.__file__).parent
IMPORTS = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts): [
        module
        for package, names in re.findall(r"^\s*from keyedbatch\.(\S+) import (\([^)]*\)|.*)", path.read_text(), re.M)
        for module in [package, *(f"{package}.{name}" for name in re.findall(r"\w+", names))]
        if (ROOT / f"{module.replace('.', '/')}.py").exists()
    ]
    for path in ROOT.rglob("*.py")
    if path.name != "__init__.py"
}


def test_imports_follow_the_table_in_the_manual():
    table = (Path(__file__).parents[1] / "docs" / "architecture.md").read_text().split("\n## ")[1]
    rows = [re.findall(r"`(\w+)", row) for row in re.findall(r"^\| (`.*?) \|", table, re.M)]
    layer = {name: number for number, row in enumerate(rows) for name in row}
    pairs = [(module, used) for module, imports in IMPORTS.items() for used in imports]
    assert len(pairs) > len(IMPORTS)
    assert [(a, b) for a, b in pairs if layer[b.split(".")[0]] > layer[a.split(".")[0]]] == []


def test_there_is_no_cycle():
    assert set(graphlib.TopologicalSorter(IMPORTS).static_order()) == set(IMPORTS)
