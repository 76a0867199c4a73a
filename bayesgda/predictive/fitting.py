"""Learn a stack: choose the rows to score, leave them out, and weigh the candidates."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from jaxtyping import Float, Int

from bayesgda.backend.arrays import Array
from bayesgda.backend.trees import concatenate
from bayesgda.core.moments import Moments
from bayesgda.core.specification import Specification
from bayesgda.data.chunk import Chunk
from bayesgda.data.dataset import Dataset, class_totals, one_fewer
from bayesgda.data.statistics import ClassStatistics
from bayesgda.data.training import TrainingData, what_is_latent
from bayesgda.mle.plans import Effort
from bayesgda.mle.problem import Problem
from bayesgda.mle.runs import make_runs
from bayesgda.posterior.starts import rival_maxima
from bayesgda.predictive.candidates import Recipe, recipes
from bayesgda.predictive.scores import Scores, score_in_folds, score_one_by_one
from bayesgda.predictive.stack import Stack
from bayesgda.priors.conjugate import Conjugate
from bayesgda.priors.left_out import ALL_OF_IT

_HEAVY_DF = 4.0  # the usual choice for a robust fit (Lange, Little and Taylor, 1989)
_SCORED_ROWS = 2000  # about which give a temperature to within a few percent
_SORTED_ROWS = 20_000  # up to this many, those are chosen whatever the rows' order
_N_FOLDS = 10  # where leaving a row out has no closed form
_FORGETTING = Effort(max_iter=10, tol=0)  # each step keeps only the share of information missing


def fit_stack(training: TrainingData, spec: Specification) -> Stack:
    """Learn a classifier's stack from any rows."""
    if what_is_latent(spec, training.rows):
        return _stack_of_latent(training.rows, spec)
    statistics = ClassStatistics.of(training, spec.structure.layout, spec.structure.is_pooled)
    return stack_of_moments(statistics.kept_moments(training.schema), training.rows, spec)


def stack_of_moments(
    moments: Moments, data: Dataset, spec: Specification, earlier: Scores | None = None
) -> Stack:
    """Learn from complete, labelled, Gaussian rows.

    `data` holds the latest of the rows behind `moments`, and `earlier` the scores of the others.
    """
    structure, tails = spec.structure, _tails(np.inf)
    moments = moments.in_layout(structure.layout, structure.is_pooled)
    sample = data.sample(_SORTED_ROWS).distinct()
    places, importance = _scored_rows(sample, data, moments.counts)
    rows = sample.select(places)
    listed = recipes(structure, moments)
    conjugates = {recipe: recipe.conjugate(structure, moments) for recipe in dict.fromkeys(listed)}
    removed, scored = np.minimum(rows.counts, 1.0), rows._replace(weights=importance)
    if structure.is_conjugate:
        scores = score_one_by_one(conjugates, tails, scored, removed)
    else:
        folds = _folds_by_subtraction(moments, scored, removed)
        scores = score_in_folds(list(conjugates), spec, tails, folds)
    scores = scores.of_each(listed, among=list(conjugates))
    if earlier is not None and earlier.n_rows.shape == scores.n_rows.shape:
        scores = scores.merge(earlier)
    return Stack.weigh(listed, conjugates, tails, scores, spec.component_class)


def _stack_of_latent(data: Dataset, spec: Specification) -> Stack:
    """Learn from the moments that EM expects, given gaps, unlabelled rows, subclasses or tails."""
    problem = Problem.of(data, spec)
    run = rival_maxima(problem, spec, np.random.default_rng(0), n_chains=1)[0]
    tails = _tails(np.inf if run.mixture.df is None else float(run.mixture.df[0]))
    sample, scores, conjugates = problem.sample, [], dict[Recipe, Conjugate]()
    totals = class_totals(sample.classes, spec.n_classes, sample.counts)
    places, importance = _scored_rows(sample, data, totals)
    scored = sample.select(places)._replace(weights=importance)

    def expected(weights: Float[Array, " n"]) -> Moments:
        """Carry EM on under other weights, until it has forgotten the rows that they leave out."""
        plan = run.carried_on(_FORGETTING)
        reweighed = problem.with_sample(sample._replace(weights=weights))
        return make_runs(reweighed, [plan], on_sample=True)[0].moments

    # Where the model is wrong, unlabelled rows can pull a class away from its labelled ones.
    for labelled_only in (False, True) if data.has_unlabelled_rows else (False,):
        weights = sample.counts * (sample.classes >= 0) if labelled_only else sample.counts
        moments = expected(weights) if labelled_only else run.moments
        own = [
            recipe._replace(labelled_only=labelled_only)
            for recipe in dict.fromkeys(recipes(spec.structure, moments))
        ]
        folds = (
            (expected(one_fewer(weights, places[fold])), scored.select(fold))
            for fold in _deal(scored.classes)
        )
        scores.append(score_in_folds(own, spec, tails, folds))
        conjugates |= {recipe: recipe.conjugate(spec.structure, moments) for recipe in own}
    listed = list(conjugates)
    return Stack.weigh(listed, conjugates, tails, concatenate(scores), spec.component_class)


def _tails(own: float) -> Float[Array, " 2"]:
    """Return the model's own degrees of freedom, and fewer, which skewed columns often need."""
    return np.array([own, 1 / (1 / own + 1 / _HEAVY_DF)])


def _scored_rows(
    sample: Chunk, data: Dataset, totals: Float[Array, " classes"]
) -> tuple[Int[Array, " m"], Float[Array, " m"]]:
    """Choose rows from a sample of `data`, and say how much each counts.

    A row must be labelled, and its class of weight `totals` must keep a row without it. Past
    `_SCORED_ROWS`, half of those chosen are spread evenly over the classes, so that rare ones are
    seen. Importance weights then restore the classes' shares.
    """
    labels, weights, n_classes = sample.classes, sample.counts, len(totals)
    keeps_a_row = totals[labels] - np.minimum(weights, 1.0) >= ALL_OF_IT
    places = np.flatnonzero((labels >= 0) & keeps_a_row)
    labels, weights = labels[places], weights[places]
    if not len(places):
        return places, weights
    own = class_totals(labels, n_classes, weights)
    importance = weights * class_totals(data.classes, n_classes, data.weights)[labels] / own[labels]
    if len(places) > _SCORED_ROWS:
        shares = importance / importance.sum() + weights / (np.count_nonzero(own) * own[labels])
        chances = np.minimum(_SCORED_ROWS * shares / 2, 1.0)
        chosen = np.random.default_rng(0).random(len(places)) < chances
        places, weights, importance = (
            places[chosen],
            weights[chosen],
            (importance / chances)[chosen],
        )
    return places, importance * weights.sum() / importance.sum()


def _deal(labels: Int[Array, " m"]) -> list[Int[Array, " _"]]:
    """Deal rows into folds in turn, so that each class is spread over them."""
    by_class = np.argsort(labels, kind="stable")
    return [by_class[fold::_N_FOLDS] for fold in range(int(np.clip(len(labels), 1, _N_FOLDS)))]


def _folds_by_subtraction(
    moments: Moments, rows: Chunk, removed: Float[Array, " m"]
) -> Iterator[tuple[Moments, Chunk]]:
    """Yield the moments without each fold, and that fold."""
    for fold in _deal(rows.classes):
        own = Moments.of_rows(
            rows.X[fold], rows.classes[fold], removed[fold], len(moments.counts), moments.layout
        )
        yield moments.without(own), rows.select(fold)
