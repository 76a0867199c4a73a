"""Data and small helpers shared by the tests."""

import json
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd

import bayesgda as bg
from bayesgda.core.moments import Moments
from bayesgda.core.scatter import DiagonalScatter
from bayesgda.core.specification import Specification
from bayesgda.core.structures import Structure
from bayesgda.priors.scales import PriorScales

ROOT = Path(__file__).parent.parent


def load(name):
    """Return a data set's features as a DataFrame, and its labels or None."""
    table = pd.read_csv(ROOT / "data" / f"{name}.csv")
    labels = table.pop("class").to_numpy() if "class" in table else None
    return table, labels


def load_table(name):
    """Return a real table's complete rows, with dummy columns for its text, and their labels."""
    table = pd.read_csv(ROOT / "data" / "tables" / f"{name}.csv").dropna()
    labels = table.pop("class").to_numpy()
    return pd.get_dummies(table, drop_first=True, dtype=float), labels


def learned_prior(fixture="learned_qda"):
    """Return the default prior of a classifier that version 0.1 saved: 2 classes, 2 features."""
    return bg.load(ROOT / "tests" / "fixtures" / "format_1" / f"{fixture}.nc").prior_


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


def build_prior(prior, code, K, d):
    """Return a prior that takes nothing from the data, as the samplers take it."""
    assert not prior.left_out()
    unused = Moments(np.ones(K), np.zeros((K, d)), DiagonalScatter(np.ones((K, d))), np.ones(K))
    filled = prior.fill(PriorScales(Structure(*code), unused, np.ones(d, bool)))
    return filled.build(Specification(Structure(*code), (K,)), d)


def simulate_structure(code, n, seed):
    """Return `n` rows from each of three separate 3-d Gaussians of the given structure."""
    rng = np.random.default_rng(seed)
    volumes = [0.3, 1, 3] if code[0] == "V" else [1, 1, 1]
    shapes = {
        "I": np.ones((3, 3)),
        "E": np.tile([5, 1, 0.2], (3, 1)),
        "V": np.array([[10, 1, 0.1], [0.5, 2, 1], [3, 1 / 9, 3]]),
    }[code[1]]
    axes = np.linalg.qr(rng.normal(size=(3, 3, 3)))[0]
    axes = {"I": [np.eye(3)] * 3, "E": [axes[0]] * 3, "V": axes}[code[2]]
    parts = [
        rng.normal(size=(n, 3)) * np.sqrt(volumes[k] * shapes[k]) @ axes[k].T + 10 * np.eye(3)[k]
        for k in range(3)
    ]
    return np.vstack(parts), np.repeat([0, 1, 2], n)
