"""Probabilities on real tables. Usage: python benchmarks/tables.py [design] [held_out]"""

import warnings
import zlib

import numpy as np
import pandas as pd
from sklearn.dummy import DummyClassifier
from sklearn.linear_model import LogisticRegressionCV
from sklearn.metrics import log_loss
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from timing import HERE, main, report

import bayesgda as bg

FOLDER = HERE.parent / "data" / "tables"
NAMES = sorted(path.stem for path in FOLDER.glob("*.csv"))
SIZES, N_SEEDS, N_TESTED = (40, 150, 600), 20, 500
MOST_TRAINED, LEAST_A_CLASS = 0.7, 3


def read(name):
    """Return a table with dummy columns for its text and medians in its gaps, and its labels."""
    table = pd.read_csv(FOLDER / f"{name}.csv")
    y = pd.factorize(table.pop("class"), sort=True)[0]
    table = pd.get_dummies(table, drop_first=True, dtype=float)
    return table.fillna(table.median()).to_numpy(float), y


def splits(name):
    """Yield each training size that the table allows, with its random splits."""
    X, y = read(name)
    for size in SIZES:
        if not LEAST_A_CLASS * (y.max() + 1) <= size <= MOST_TRAINED * len(y):
            continue
        rng, parts = np.random.default_rng(zlib.crc32(f"{name} {size}".encode())), []
        for _ in range(N_SEEDS):
            order = rng.permutation(len(y))
            firsts = np.concatenate([order[y[order] == c][:LEAST_A_CLASS] for c in np.unique(y)])
            order = np.concatenate([firsts, order[~np.isin(order, firsts)]])
            train, test = order[:size], rng.permutation(order[size:])[:N_TESTED]
            parts.append((X[train], y[train], X[test], y[test]))
        yield size, parts


def logistic():
    """Return logistic regression, tuned by cross-validation."""
    tuned = LogisticRegressionCV(
        Cs=[0.01, 0.1, 1, 10, 100], cv=3, scoring="neg_log_loss", max_iter=1000
    )
    return make_pipeline(StandardScaler(), tuned)


def mean_loss(model, parts):
    """Return a model's test log-loss, averaged over the splits."""
    return np.mean(
        [
            log_loss(y_test, model.fit(X, y).predict_proba(X_test), labels=np.unique(y))
            for X, y, X_test, y_test in parts
        ]
    )


def _compare(title, names):
    rows = []
    for name in names:
        for size, parts in splits(name):
            loss, peer = mean_loss(bg.BayesianQDA(), parts), mean_loss(logistic(), parts)
            rows.append(
                {
                    "table": name,
                    "rows": size,
                    "log-loss": loss,
                    "over logistic": loss / peer,
                    "over class shares": loss / mean_loss(DummyClassifier(), parts),
                    "BayesianLDA over logistic": mean_loss(bg.BayesianLDA(), parts) / peer,
                }
            )
    report(f"BayesianQDA on {title}", rows, list(rows[0])[2:])


def design():
    """The tables on which the candidates of the stacked predictive were chosen."""
    _compare("the design tables", NAMES[::2])


def held_out():
    """The other tables."""
    _compare("the held-out tables", NAMES[1::2])


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main([design, held_out])
