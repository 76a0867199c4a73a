"""Every example in the README, the manual and the docstrings runs."""

import doctest
import importlib
import pkgutil
import re

import matplotlib.pyplot as plt
import pytest
from support import ROOT

import bayesgda

BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [
    p for p in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if BLOCK.search(p.read_text())
]
MODULES = [module.name for module in pkgutil.walk_packages(bayesgda.__path__, "bayesgda.")]


@pytest.mark.parametrize(
    "page",
    [PAGES[0], *(pytest.param(page, marks=pytest.mark.slow) for page in PAGES[1:])],
    ids=lambda page: page.name,
)
def test_page(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(BLOCK.findall(page.read_text())), page.name, "exec"), {})
    plt.close("all")


def test_docstrings():
    results = [doctest.testmod(importlib.import_module(name)) for name in MODULES]
    plt.close("all")
    assert sum(result.attempted for result in results) > 0
    assert sum(result.failed for result in results) == 0
