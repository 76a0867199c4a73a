"""Which rows can be held out, and in which folds."""

from __future__ import annotations

from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from bayesgda.backend.arrays import Array
from bayesgda.backend.options import require_count
from bayesgda.data.dataset import Dataset, class_totals
from bayesgda.data.training import TrainingData
from bayesgda.priors.left_out import can_leave_out


class Fold(NamedTuple):
    """The weight of every row in one training set, and the rows that are then scored."""

    training_weights: Float[Array, " n"]
    test: Int[Array, " m"]


def scorable(rows: Dataset, removed: Float[Array, " n"]) -> Int[Array, " m"]:
    """Return the labelled rows whose class still has weight once their `removed` is gone."""
    labels, weights = rows.classes, rows.counts
    totals = class_totals(labels, max(int(labels.max()), 0) + 1, weights)[labels]
    return np.flatnonzero((labels >= 0) & (weights > 0) & can_leave_out(removed, totals))


def deal(rows: Int[Array, " m"], labels: Int[Array, " n"], n_folds: int) -> list[Array]:
    """Deal rows into at most `n_folds` fixed random folds, spreading each class over them."""
    shuffled = np.random.default_rng(0).permutation(rows)
    by_class = shuffled[np.argsort(labels[shuffled], kind="stable")]
    return [by_class[fold::n_folds] for fold in range(min(n_folds, len(rows)))]


def read_folds(cv: Any, training: TrainingData) -> list[Fold]:
    """Read a ``cv`` option: a number of folds, a splitter, or pairs of training and test rows."""
    from sklearn.model_selection import check_cv

    rows, classes = training.rows, training.schema.class_names
    labels, weights, everything = rows.classes, rows.counts, np.arange(rows.n_rows)
    if isinstance(cv, Integral):
        tests = deal(scorable(rows, weights), labels, require_count(cv, "cv", 2))
        splits = [(np.delete(everything, test), test) for test in tests]
    else:
        splits = check_cv(cv, labels, classifier=True).split(rows.X, labels)
    folds = []
    for train, test in splits:
        training_weights = weights * np.bincount(everything[train], minlength=rows.n_rows)
        totals = class_totals(labels, len(classes), training_weights)
        if not totals.all():
            raise ValueError(f"cv has a training set without {classes[totals.argmin()]!r}.")
        held_out = everything[test]
        scored = held_out[(labels[held_out] >= 0) & (weights[held_out] > 0)]
        if len(scored):
            folds.append(Fold(training_weights, scored))
    if not folds:
        raise ValueError("cv leaves no labelled row to score.")
    return folds
