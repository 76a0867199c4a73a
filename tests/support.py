"""Data and small helpers shared by the tests."""

import json
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd

ROOT = Path(__file__).parent.parent


def load(name):
    """Return a data set's features as a DataFrame, and its labels or None."""
    table = pd.read_csv(ROOT / "data" / f"{name}.csv")
    labels = table.pop("class").to_numpy() if "class" in table else None
    return table, labels


@cache
def reference(name):
    """Return R's results for a data set."""
    return json.loads((ROOT / "data" / "reference.json").read_text())[name]


def two(n=50, d=2, gap=4.0, seed=0):
    """Return two unit Gaussians, `gap` apart in the first column."""
    y = np.repeat([0, 1], n)
    X = np.random.default_rng(seed).normal(size=(2 * n, d))
    X[:, 0] += gap * y
    return X, y
