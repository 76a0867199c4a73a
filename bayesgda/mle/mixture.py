"""Fit a mixture by EM: from many starts, or from one that the user gives."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from bayesgda.backend.errors import DegenerateFitError
from bayesgda.backend.random import Seed
from bayesgda.backend.trees import take
from bayesgda.core.mixture import Mixture
from bayesgda.core.moments import Moments
from bayesgda.core.scatter import Scatter
from bayesgda.core.specification import Specification
from bayesgda.data.labels import LabelsLike, read_labels
from bayesgda.data.schema import Schema
from bayesgda.data.training import TrainingData
from bayesgda.mle.enough_rows import RowsNeeded, falls_short, require_rows
from bayesgda.mle.estimate import MOST_NAMED, Estimate, best_estimate, remedy
from bayesgda.mle.labelled import find_deficiency, maximise
from bayesgda.mle.multistart import MultiStart
from bayesgda.mle.plans import Effort, Run, RunPlan, Starts
from bayesgda.mle.problem import Problem
from bayesgda.mle.runs import make_runs

_MERGE_SPLIT_ROUNDS = 5  # each costs about as much as the starts did


def fit_mixture(
    training: TrainingData,
    spec: Specification,
    effort: Effort,
    n_init: int,
    method: str,
    random_state: Seed,
) -> Estimate:
    """Return the best maximum from `n_init` starts of one kind, or for "auto" of all kinds."""
    rng = np.random.default_rng(random_state)
    problem = _checked_problem(training, spec, rng)
    # With two components, a merge and a split is only another start.
    n_rounds = _MERGE_SPLIT_ROUNDS if method == "auto" and spec.n_components > 2 else 0
    runs = MultiStart(
        problem, spec.structure, spec.n_components, rng, effort, n_init, method, n_rounds=n_rounds
    ).run()
    if not runs or (runs[0].flaw is not None and runs[0].flaw.fatal):
        _require_full_rank(problem, spec, training.schema)
    return by_falling_weight(runs, spec, training.schema)


def fit_mixture_from(
    training: TrainingData, spec: Specification, effort: Effort, init: Mixture | LabelsLike
) -> Estimate:
    """Return the maximum that plain EM would reach from a mixture, or from a label for each row."""
    problem, structure = _checked_problem(training, spec), spec.structure
    if isinstance(init, Mixture):
        start = _moments_of_mixture(init, training, spec)
        n_uncounted = 1  # the first pass is under the mixture itself, so it is no step
    else:
        start, n_uncounted = _moments_of_labels(init, training, spec), 0
    frame = None
    if not structure.is_closed_form and not find_deficiency(structure, start):
        frame = maximise(structure, start).frame
    effort = effort._replace(max_iter=effort.max_iter + n_uncounted)
    plan = RunPlan(structure, start, effort, frame=frame, n_iter=-n_uncounted, faithful=True)
    (run,) = make_runs(problem, [plan])
    starts = Starts(n_made=1, n_reached=1)
    return best_estimate([run._replace(starts=starts)], spec, training.schema)


def by_falling_weight(runs: list[Run], spec: Specification, schema: Schema) -> Estimate:
    """Return the `best_estimate`, with its components numbered by falling weight."""
    estimate = best_estimate(runs, spec, schema)
    order = np.argsort(-estimate.mixture.weights)
    return estimate._replace(
        mixture=estimate.mixture.select(order),
        support=runs[0].support[order],
        is_bounded=take(estimate.is_bounded, order),
    )


def moments_implied(mixture: Mixture, n_rows: float, layout: type[Scatter]) -> Moments:
    """Return the moments from which an M-step would give back this mixture."""
    counts = n_rows * mixture.weights
    scatters = layout.convert(mixture.sigma.scatter()).times(counts)
    return Moments(counts, mixture.means, scatters, masses=counts)


def _checked_problem(
    training: TrainingData, spec: Specification, rng: np.random.Generator | None = None
) -> Problem:
    require_rows(training, spec)
    problem, d = Problem.of(training.rows, spec, rng), training.rows.n_features
    n_distinct, needed = len(problem.sample.X), RowsNeeded.of(spec.structure, d).to_estimate
    if not problem.is_large and falls_short(n_distinct / spec.n_components, needed):
        raise DegenerateFitError(
            f"X has {n_distinct} distinct rows, and each {spec.structure.code} component"
            f" needs {needed} for {d} features. {remedy(spec, training.schema)}"
        )
    return problem


def _require_full_rank(problem: Problem, spec: Specification, schema: Schema) -> None:
    """Blame a collapse on columns that are all but redundant, if there are any."""
    if deficiency := find_deficiency(spec.structure, problem.groups):
        names = schema.identify(deficiency.columns)[:MOST_NAMED]
        raise DegenerateFitError(
            f"EM collapsed from every start: the columns {names} are nearly collinear."
            " Drop one, or use a diagonal covariance_type or BayesianGMM."
        )


def _moments_of_mixture(init: Mixture, training: TrainingData, spec: Specification) -> Moments:
    schema, K = training.schema, spec.n_components
    if init.n_features == schema.n_columns and not schema.keeps_all:
        init = init.marginal(schema.kept)
    if init.means.shape != (K, schema.n_features):
        raise ValueError(f"init is {init}, but needs {K} components and d={schema.n_features}.")
    return moments_implied(init, training.rows.total_weight, spec.structure.layout)


def _moments_of_labels(init: LabelsLike, training: TrainingData, spec: Specification) -> Moments:
    rows, K = training.rows, spec.n_components
    groups, labels = read_labels(init, rows.n_rows, weights=rows.weights)
    if len(groups) != K:
        raise ValueError(f"init has {len(groups)} distinct labels, but n_components is {K}.")
    return replace(rows, labels=labels).moments(K, spec.structure.layout)
