"""What a fit predicts for one of its rows without it, more cheaply than by fitting again.

A row of weight w leaves out ``min(w, 1)``, so whole weights act as repeats. Each shortcut gives NaN
for the rows that it cannot vouch for.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy.special import logsumexp

from bayesgda.backend.arrays import Array
from bayesgda.backend.locks import IMPORT_LOCK
from bayesgda.backend.threads import map_threads
from bayesgda.core.bayes_rule import log_normalise
from bayesgda.core.classes import class_prior_ratios, restrict, sum_by_class
from bayesgda.core.draws import Draws
from bayesgda.core.m_step import Frame, Rule
from bayesgda.core.mixture import Mixture
from bayesgda.core.moments import Moments
from bayesgda.core.prediction import Predictor
from bayesgda.core.scoring import score_rows
from bayesgda.core.specification import Specification
from bayesgda.data.chunk import Chunk
from bayesgda.data.dataset import Dataset
from bayesgda.mle.labelled import SINGULAR, maximise, maximise_nearby
from bayesgda.mle.mixture import moments_implied
from bayesgda.mle.plans import RunPlan
from bayesgda.mle.problem import Problem
from bayesgda.mle.runs import make_runs
from bayesgda.mle.shrinkage import shrunk
from bayesgda.priors.conjugate import Conjugate
from bayesgda.priors.left_out import leave_out

_BLOCK_CELLS = 2**20  # numbers in a block's largest array
_COMPILED_ROWS = 128  # to a block at most, as a short last block is padded to the same size
_CANCELLED = 1e-6  # a variance that falls to this share of itself has lost too many digits
_PARETO_LIMIT = 0.7  # past which importance sampling fails, however many the draws
_CONSTANT = 1e-9  # the range of a row's log-likelihood over the draws, if it has no cells


class Scorer(NamedTuple):
    """How rows are scored: on ``p(y | x)`` if there are several classes, and else on ``p(x)``."""

    component_class: Int[Array, " K"]
    class_prior: Float[Array, " classes"] | None = None

    def score(
        self,
        log_joint: Float[Array, "K B"],
        weights: Float[Array, " K #B"],
        labels: Int[Array, " B"],
    ) -> Float[Array, " B"]:
        """Score rows, given ``log p(x, k)`` and ``p(k)`` from a fit without each one."""
        ratios = class_prior_ratios(weights.T, self.component_class, self.class_prior).T
        with np.errstate(divide="ignore"):
            by_class = sum_by_class(
                log_joint + np.log(ratios), self.component_class, add=np.logaddexp
            )
        if len(by_class) == 1:
            return by_class[0]
        return log_normalise(by_class)[labels, np.arange(len(labels))]


def downdate_estimate(
    scorer: Scorer, spec: Specification, moments: Moments, rows: Chunk
) -> Float[Array, " n"]:
    """Score each of the complete rows behind `moments` under the MLE from the others."""
    whole, rule = maximise(spec.structure, shrunk(spec, moments)), Rule.of(spec.structure)

    def score(block: Chunk) -> Array:
        mixtures = maximise_nearby(rule, shrunk(spec, _without_each(moments, block)), whole.frame)
        is_sound = (mixtures.sigma.pivots**2 > _CANCELLED * whole.sigma.pivots**2).all((1, 2))
        factor = np.array(mixtures.factor)
        factor[~is_sound] = whole.sigma.one_each().root
        # Moving each mixture so that its own row is at the origin lets one call score them all.
        moved = mixtures.replace(means=mixtures.means - block.X[:, None], factor=factor)
        at_origin = moved.density().score(np.zeros((moved.n_features, 1))).log_joint
        log_joint = at_origin.reshape(mixtures.weights.shape).T
        return np.where(
            is_sound, scorer.score(log_joint, mixtures.weights.T, block.classes), np.nan
        )

    size = int(np.clip(_BLOCK_CELLS // moments.scatters.values.size, 1, _COMPILED_ROWS))
    return _in_blocks(score, rows, size)


def downdate_posterior(
    scorer: Scorer, posteriors: list[Conjugate], shares: Array, rows: Chunk
) -> Float[Array, " n"]:
    """Score each row under the predictive from the others, given fixed conjugate priors."""

    def score(block: Chunk) -> Array:
        removed = np.minimum(block.counts, 1.0)
        each = [leave_out(posterior, block.X, block.classes, removed) for posterior in posteriors]
        log_joint = logsumexp([one.log_joint for one in each], 0, b=shares[:, None, None])
        weights = np.tensordot(shares, [one.weights for one in each], 1)
        is_sound = np.min([one.ratio for one in each], axis=0) > _CANCELLED
        return np.where(is_sound, scorer.score(log_joint, weights, block.classes), np.nan)

    size = np.clip(_BLOCK_CELLS // posteriors[0].location.mean.size, 1, len(rows.X))
    return _in_blocks(score, rows, int(size))


def refit_nearby(
    scorer: Scorer, spec: Specification, mixture: Mixture, rest: Dataset, rows: Chunk
) -> Float[Array, " n"]:
    """Run EM on the `rest` of the data, from the full fit's `mixture`, and score `rows`."""
    start = moments_implied(mixture, rest.total_weight, spec.structure.layout)
    log_df = None if mixture.df is None else np.log(mixture.df[0])
    plan = RunPlan(spec.structure, start, frame=Frame.start(spec.structure, start), log_df=log_df)
    (run,) = make_runs(Problem.of(rest, spec), [plan])
    if not np.isfinite(run.log_likelihood) or (run.flaw is not None and run.flaw.fatal):
        return np.full(len(rows.X), np.nan)
    log_joint = Predictor(run.mixture).log_joint(rows.X).T
    return scorer.score(log_joint, run.mixture.weights[:, None], rows.classes)


def importance_sample(scorer: Scorer, draws: Draws, rows: Chunk) -> Float[Array, " n"]:
    """Score rows by Pareto-smoothed importance sampling from S draws on one leading axis.

    The ratios ``1 / p(x, y | theta)`` take the whole row out of the posterior. They then average
    each ``p(x, k | theta)``, before Bayes' rule. Rows whose Pareto k is above
    ``min(1 - 1 / log10(S), 0.7)`` get NaN (Vehtari, Simpson, Gelman, Yao and Gabry, 2024).
    """
    density, limit = draws.density(), min(1 - 1 / np.log10(len(draws.weights)), _PARETO_LIMIT)

    def score(block: Chunk) -> Array:
        log_joint = score_rows(density, block.X).log_joint.reshape(*draws.weights.shape, -1)
        own = logsumexp(restrict(log_joint, block.classes, scorer.component_class), axis=1)
        log_ratios, pareto_k = _smoothed_ratios((own * np.minimum(block.counts, 1.0)).T)
        is_sound = pareto_k <= limit
        log_ratios = np.where(is_sound[:, None], log_ratios, 0.0).T
        log_ratios -= logsumexp(log_ratios, axis=0)
        expected = logsumexp(log_joint + log_ratios[:, None], axis=0)
        weights = draws.weights.T @ np.exp(log_ratios)
        return np.where(is_sound, scorer.score(expected, weights, block.classes), np.nan)

    size = max(_BLOCK_CELLS // draws.means.size, 1)
    starts = range(0, len(rows.X), size)
    return np.concatenate([score(rows.select(slice(start, start + size))) for start in starts])


def _smoothed_ratios(
    log_likelihoods: Float[Array, "B S"],
) -> tuple[Float[Array, "B S"], Float[Array, " B"]]:
    """Return the smoothed log-ratios of each row, and their Pareto k."""
    with IMPORT_LOCK:
        from arviz_stats.base import array_stats

    log_ratios, pareto_k = np.negative(log_likelihoods), np.zeros(len(log_likelihoods))
    has_tail = np.ptp(log_likelihoods, axis=1) > _CONSTANT
    if has_tail.any():
        with np.errstate(over="ignore", invalid="ignore", divide="ignore"):
            log_ratios[has_tail], pareto_k[has_tail] = array_stats.psislw(log_likelihoods[has_tail])
    return log_ratios, pareto_k


def _without_each(moments: Moments, rows: Chunk) -> Moments:
    """Return, stacked on a first axis, the moments without each of the rows."""
    K, d = moments.means.shape
    counts = (rows.classes[:, None] == np.arange(K)) * -np.minimum(rows.counts, 1.0)[:, None]
    rest = moments.merge(Moments(counts, rows.X[:, None], moments.layout.zeros(1, d), counts))
    # A column that varied only in the row removed must be left with no spread, not rounding error.
    varies = rest.squares > SINGULAR * moments.squares
    return rest._replace(scatters=rest.scatters.in_units(varies.astype(float)))


def _in_blocks(function: Callable[[Chunk], Array], rows: Chunk, size: int) -> Float[Array, " n"]:
    """Apply `function` to blocks of one size, so that a compiled program serves them all."""
    n = len(rows.X)
    blocks = np.resize(np.arange(n), (math.ceil(n / size), size))
    return np.concatenate(map_threads(lambda block: function(rows.select(block)), blocks))[:n]
