"""Fit a classifier by maximum likelihood: from its classes' moments, or by EM."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from bayesgda.backend.errors import DegenerateFitError
from bayesgda.backend.random import Seed
from bayesgda.backend.trees import take
from bayesgda.core.likelihood import log_likelihood
from bayesgda.core.moments import Moments
from bayesgda.core.scatter import DiagonalScatter
from bayesgda.core.specification import Specification
from bayesgda.data.dataset import class_totals
from bayesgda.data.schema import Schema
from bayesgda.data.statistics import ClassStatistics
from bayesgda.data.training import TrainingData, what_is_latent
from bayesgda.mle.enough_rows import RowsNeeded, require_rows
from bayesgda.mle.estimate import MOST_NAMED, Estimate, best_estimate, remedy
from bayesgda.mle.labelled import Deficiency, find_deficiency, maximise
from bayesgda.mle.multistart import MultiStart
from bayesgda.mle.problem import Problem
from bayesgda.mle.shrinkage import Shrinkage, shrunk


def fit_classifier(
    training: TrainingData, spec: Specification, random_state: Seed
) -> tuple[Estimate, ClassStatistics | None]:
    """Return the estimate, with the classes' statistics if it depends on nothing else."""
    training.require_observed()
    if what_is_latent(spec, training.rows):
        return _fit_by_em(training, spec, random_state), None
    statistics = ClassStatistics.of(training, spec.structure.layout, spec.structure.is_pooled)
    return fit_moments(statistics.kept_moments(training.schema), spec, training.schema), statistics


def fit_moments(moments: Moments, spec: Specification, schema: Schema) -> Estimate:
    """Fit complete, labelled, Gaussian rows."""
    moments = moments.in_layout(spec.structure.layout, spec.structure.is_pooled)
    shrinkage = Shrinkage.of(spec, moments)
    fitted = moments if shrinkage is None else shrinkage.apply(moments)
    if deficiency := find_deficiency(spec.structure, fitted):
        raise DegenerateFitError(_explain(deficiency, moments, spec, schema))
    maximum = maximise(spec.structure, fitted)
    if not (maximum.converged and np.isfinite(maximum.sigma.root).all()):
        smallest = schema.class_names[moments.counts.argmin()]
        raise DegenerateFitError(
            f"No maximum of the {spec.structure.code} likelihood was found: the columns' scales"
            f" differ too much, or class {smallest!r} is too small. {remedy(spec, schema)}"
        )
    mixture, n_iter = maximum.mixture(moments), int(maximum.n_cycles)
    if shrinkage is None:
        return Estimate(mixture, maximum.log_likelihood(moments), n_iter, converged=True)
    value = float(log_likelihood(mixture, moments))
    return Estimate(mixture, value, n_iter, converged=True, shrinkage=shrinkage.amount)


def fit_classes_seen(moments: Moments, spec: Specification, schema: Schema) -> Estimate:
    """Do as `fit_moments` where some classes may have no rows yet.

    Those get no weight. Their covariance is that of the largest class, which keeps the structure.
    """
    seen = np.flatnonzero(moments.counts)
    if len(seen) == spec.n_classes:
        return fit_moments(moments, spec, schema)
    moments = moments.in_layout(moments.layout, pooled=False)
    estimate = fit_moments(
        moments.select(seen),
        replace(spec, n_subclasses=(1,) * len(seen)),
        replace(schema, classes=schema.known_classes[seen]),
    )
    models = np.full(spec.n_classes, moments.counts[seen].argmax())
    models[seen] = np.arange(len(seen))
    weights = moments.counts / moments.counts.sum()
    mixture = estimate.mixture.select(models).replace(weights=weights, means=moments.means)
    return estimate._replace(mixture=mixture, shrinkage=take(estimate.shrinkage, models))


def _fit_by_em(training: TrainingData, spec: Specification, random_state: Seed) -> Estimate:
    require_rows(training, spec)
    _require_spread(training, spec)
    rng = np.random.default_rng(random_state)
    problem = Problem.of(training.rows, spec, rng)
    runs = MultiStart(problem, spec.structure, spec.n_components, rng).run()
    estimate = best_estimate(runs, spec, training.schema)
    if problem.shrinkage is None:
        return estimate
    return estimate._replace(shrinkage=problem.shrinkage.amount)


def _require_spread(training: TrainingData, spec: Specification) -> None:
    """Name a column whose observed cells do not vary where the structure needs them to."""
    rows = training.rows
    if rows.classes.min() < 0:  # unlabelled rows may yet supply the spread
        return
    low, high = rows.extremes(spec.n_classes)
    counts = class_totals(rows.classes, spec.n_classes, rows.weights).astype(float)
    # A squared range is zero exactly where a sum of squares would be.
    ranges = Moments(counts, low, DiagonalScatter((high - low) ** 2), counts)
    if deficiency := find_deficiency(spec.structure, shrunk(spec, ranges)):
        raise DegenerateFitError(_explain(deficiency, ranges, spec, training.schema))


def _explain(deficiency: Deficiency, moments: Moments, spec: Specification, schema: Schema) -> str:
    """Say why a likelihood has no maximum, in the user's names for classes and columns."""
    k, d, advice = deficiency.component, schema.n_features, remedy(spec, schema)
    names = schema.identify(deficiency.columns)
    columns = f"column {names[0]!r}" if len(names) == 1 else f"columns {names[:MOST_NAMED]}"
    if k is not None:
        where = f"class {schema.class_names[k]!r}"
        n_rows, needed = moments.counts[k], RowsNeeded.of(spec.structure, d).to_estimate
        if n_rows < needed:
            cause = f"{where} has {n_rows:g} sample rows, and {d} features need {needed}"
        elif deficiency.collinear:
            cause = f"the {columns} are collinear within {where}"
        else:
            cause = f"there is no spread in {columns} within {where}"
    elif deficiency.collinear:
        n_rows, needed = moments.counts.sum(), d + spec.n_classes  # each mean uses up a row
        cause = f"the {columns} are collinear within every class"
        if n_rows < needed:
            cause = f"the classes have {n_rows:g} sample rows, and {d} features need {needed}"
    else:
        cause = f"there is no spread in {columns} within any class"
        advice = f"Drop it, or use Bayesian{schema.estimator}."
    return f"The maximum-likelihood estimate does not exist: {cause}. {advice}"
