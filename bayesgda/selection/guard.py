"""Keep a search by BIC from choosing a classifier that predicts worse than LDA.

The BIC judges p(x, y), most of which is p(x). On skewed or 0/1 columns a free covariance gains
much density from a class with little spread, and is then confidently wrong about new rows.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from bayesgda.backend.arrays import Array
from bayesgda.backend.errors import DegenerateFitError
from bayesgda.backend.options import require_count
from bayesgda.backend.progress import progress_bar
from bayesgda.core.specification import Specification
from bayesgda.data.chunk import Chunk
from bayesgda.data.dataset import Dataset
from bayesgda.data.training import TrainingData
from bayesgda.fitted.model import FittedModel
from bayesgda.selection.folds import deal, read_folds, scorable

MARGIN = 0.05  # of log-loss: the true classes get 5% less probability, in geometric mean
ENOUGH_ROWS = 5000  # held out, for a difference in log-loss to be known to well within the margin


class Split(NamedTuple):
    """A training set, and the labelled rows held out of it, with all their columns."""

    training: TrainingData
    test: Chunk


class Verdict(NamedTuple):
    """A model's held-out log-loss and error rate, and any reason to pass it over."""

    loss: float = np.nan
    error_rate: float = np.nan
    objection: str | None = None


class Totals(NamedTuple):
    """Weighted sums over held-out rows."""

    loss: float
    errors: float
    weight: float


class Guard:
    """Cross-validates models, which `fit` fits, and judges them against `lda`."""

    def __init__(
        self,
        splits: list[Split],
        fit: Callable[[TrainingData, Specification], FittedModel],
        lda: Specification,
    ) -> None:
        self.splits, self.fit, self.lda = splits, fit, lda
        self._known: dict[Hashable, Totals] = {}

    def review(self, ranking: list[Specification]) -> list[Verdict]:
        """Judge models from the top down to the first that passes, which is the last judged.

        If LDA has no fit, or no model comes near it, the best of the models sets the standard.
        There are no verdicts if there is nothing to choose from, or nothing can be scored.
        """
        if len(ranking) < 2 or not self.splits:
            return []
        # Beside diagonal models alone, LDA's d x d matrix could cost far more than the search.
        is_diagonal = all(spec.structure.layout.is_diagonal for spec in ranking)
        folds = [] if is_diagonal else self._folds_with_lda()
        if folds:
            standard = self._score(self.lda, folds).loss
            if verdicts := self._first_near(ranking, folds, standard, "LDA's"):
                return verdicts
        folds, least = folds or list(range(len(self.splits))), np.inf
        for spec in ranking:
            least = np.fmin(least, self._score(spec, folds, least).loss)
        return self._first_near(ranking, folds, least, "the best one's")

    def _folds_with_lda(self) -> list[int]:
        folds = []
        for fold in range(len(self.splits)):
            with suppress(DegenerateFitError):
                self._totals(self.lda, fold)
                folds.append(fold)
        return folds

    def _first_near(
        self, ranking: list[Specification], folds: list[int], standard: float, whose: str
    ) -> list[Verdict]:
        """Object to the models before the first that is near `standard`, if there is one."""
        verdicts: list[Verdict] = []
        with progress_bar(None, "Cross-validating", "candidate") as bar:
            for spec in ranking:
                verdict = self._score(spec, folds, standard + MARGIN)
                if verdict.loss <= standard + MARGIN:
                    return [*verdicts, verdict]
                worse = f"Its held-out log-loss is {verdict.loss:.3g}, and {whose} {standard:.3g}."
                verdicts.append(verdict._replace(objection=verdict.objection or worse))
                bar.update()
        return []

    def _score(self, spec: Specification, folds: list[int], limit: float = np.inf) -> Verdict:
        """Average over `folds`, stopping once perfect ones could not bring the loss to `limit`."""
        allowed = limit * sum(self.splits[fold].test.counts.sum() for fold in folds)
        loss, errors, weight = 0.0, 0.0, 0.0
        for fold in folds:
            try:
                part = self._totals(spec, fold)
            except DegenerateFitError as error:
                return Verdict(objection=f"It fails in a fold. {error}")
            loss, errors, weight = loss + part.loss, errors + part.errors, weight + part.weight
            if loss > allowed:
                break
        return Verdict(loss=loss / weight, error_rate=errors / weight)

    def _totals(self, spec: Specification, fold: int) -> Totals:
        """Score one fold under the fitted class shares: `class_prior` is about other rows."""
        key = spec.structure, spec.n_subclasses, fold
        if key not in self._known:
            training, test = self.splits[fold]
            rule = self.fit(training, spec).predictor
            try:
                log_proba = np.asarray(training.schema.apply(rule.log_proba, test.X))
            except ValueError as error:  # a row is too far away to be scored
                raise DegenerateFitError(str(error)) from None
            self._known[key] = Totals(
                loss=-float(test.counts @ log_proba[np.arange(len(test.X)), test.classes]),
                errors=float(test.counts @ (log_proba.argmax(1) != test.classes)),
                weight=float(test.counts.sum()),
            )
        return self._known[key]


def read_splits(cv: Any, training: TrainingData) -> list[Split]:
    """Read a ``cv`` option for the guard. A tiny table may give no splits."""
    rows = training.rows
    if isinstance(cv, Integral):
        n_folds = require_count(cv, "cv", 2)
        if np.count_nonzero(rows.counts[rows.classes >= 0]) <= ENOUGH_ROWS:
            rows, n_used = _distinct(rows), n_folds
        else:  # a fit then costs a pass over many rows, and fewer folds hold out enough
            n_used = math.ceil(n_folds * ENOUGH_ROWS / np.count_nonzero(rows.counts))
        weights = [(rows.counts - out, out) for out in islice(_held_out(rows, n_folds), n_used)]
    else:
        weights = [
            (fold.training_weights, rows.counts * np.bincount(fold.test, minlength=rows.n_rows))
            for fold in read_folds(cv, training)
        ]
    splits = []
    for kept, out in weights:
        test = Dataset(rows.X, rows.labels, out).load(np.flatnonzero(out))
        with suppress(ValueError):  # no column varies in this fold, or one is never observed
            splits.append(Split(replace(training, rows=rows).reweighted(kept), test))
    return splits


def _distinct(rows: Dataset) -> Dataset:
    """Load the labelled rows, and a sample that stands for the others, with repeats merged.

    The folds are then blind to the rows' order, and the same for weights as for repeats.
    """
    labels, weights = rows.classes, np.array(rows.counts)
    unlabelled = np.flatnonzero((labels < 0) & (weights > 0))
    if len(unlabelled) > ENOUGH_ROWS:
        kept = _at_most(ENOUGH_ROWS, unlabelled)
        scaled = weights[kept] * weights[unlabelled].sum() / weights[kept].sum()
        weights[unlabelled] = 0
        weights[kept] = scaled
    chunk = Dataset(rows.X, labels, weights).load(np.flatnonzero(weights)).distinct()
    return replace(rows, X=chunk.X, labels=chunk.labels, weights=chunk.weights)


def _held_out(rows: Dataset, n_folds: int) -> Iterator[Float[Array, " n"]]:
    """Yield the weight that each fold takes from every row.

    A row goes whole, lest a fit be scored on copies of its own rows. But a cell of a contingency
    table is shared among the folds: it is sure to recur, and no fold would be fair without it.
    """
    labels, weights = rows.classes, rows.counts
    fold_weight = weights[labels >= 0].sum() / n_folds
    is_shared = (labels >= 0) & (weights >= max(n_folds, fold_weight / n_folds))
    whole = scorable(rows, weights)
    tests = deal(_at_most(n_folds * ENOUGH_ROWS, whole[~is_shared[whole]]), labels, n_folds)
    for fold in range(n_folds if is_shared.any() else len(tests)):
        out = is_shared * weights / n_folds
        if fold < len(tests):
            out[tests[fold]] = weights[tests[fold]]
        yield out


def _at_most(size: int, rows: Int[Array, " n"]) -> Int[Array, " m"]:
    """Return all of `rows`, or a fixed random `size` of them."""
    return rows if len(rows) <= size else np.random.default_rng(0).choice(rows, size, replace=False)
