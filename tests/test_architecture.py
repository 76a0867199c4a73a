"""Imports point one way, towards the core."""

import ast

import pytest
from support import ROOT

LAYERS = ["core", "inference", "estimators", "report"]
ABOUT_NAMES = {"pandas", "xarray", "matplotlib", "sklearn", "narwhals"}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module.split(".")


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_only_from_below(layer):
    paths = list((ROOT / "bayesgda" / layer).rglob("*.py"))
    assert paths
    for path in paths:
        for package, *rest in imports(path):
            if package == "bayesgda" and rest:
                assert LAYERS.index(rest[0]) <= LAYERS.index(layer), path
            if layer in ("core", "inference"):
                assert package not in ABOUT_NAMES, path
