"""Imports point one way, and only the priors know one prior from another."""

import ast
import subprocess
import sys

import pytest
from support import ROOT

PACKAGE = ROOT / "bayesgda"
LAYERS = [
    *("version", "backend", "core", "data", "mle", "priors", "posterior", "predictive"),
    *("fitted", "selection", "report", "estimators", "io", "numpyro"),
]
MATHEMATICAL = "core", "mle", "priors", "posterior", "predictive", "fitted"
ABOUT_NAMES = {"pandas", "xarray", "matplotlib", "sklearn", "narwhals"}
MODULES = [path for path in sorted(PACKAGE.rglob("*.py")) if path != PACKAGE / "__init__.py"]


def imports(source):
    """Yield the dotted name of everything that some code imports."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "Relative imports hide which layer they reach."
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def forbidden(layer, source):
    """Return the imports that a layer may not make. The package's top is above all layers."""
    allowed = LAYERS[: LAYERS.index(layer) + 1]
    found = []
    for name in imports(source):
        package, _, rest = name.partition(".")
        is_upward = package == "bayesgda" and rest.partition(".")[0] not in allowed
        if is_upward or (layer in MATHEMATICAL and package in ABOUT_NAMES):
            found.append(name)
    return found


def layer_of(path):
    return path.relative_to(PACKAGE).parts[0].removesuffix(".py")


def test_a_layer_imports_only_from_below():
    assert set(map(layer_of, MODULES)) == set(LAYERS)
    found = {path: forbidden(layer_of(path), path.read_text()) for path in MODULES}
    assert not {path: names for path, names in found.items() if names}


@pytest.mark.parametrize(
    "source",
    [
        "import bayesgda",
        "import bayesgda as bg",
        "from bayesgda import QDA",
        "from bayesgda import estimators",
        "import bayesgda.io.files",
        "def f():\n    from bayesgda.report.fits import read_fit",
        "import pandas as pd",
    ],
)
def test_every_way_of_importing_upwards_is_seen(source):
    assert forbidden("posterior", source)


def test_only_priors_and_the_saved_format_name_a_kind_of_prior():
    kinds = (
        "normal_inverse_wishart",
        "structured",
        "hierarchical",
        "huang_wand",
        "learned",
        "function",
    )
    modules = tuple(f"bayesgda.priors.{kind}" for kind in kinds)
    for path in MODULES:
        if layer_of(path) not in ("priors", "io"):
            assert not [name for name in imports(path.read_text()) if name.startswith(modules)], (
                path
            )


@pytest.mark.slow
def test_annotated_shapes_hold():
    """In a process of its own, as the checks are added on import."""
    script = [sys.executable, "-B", ROOT / "tests" / "shapes.py"]
    result = subprocess.run(script, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
