"""What a model predicts for a row that it has not seen: exactly, by EM, or from posterior draws.

A row of weight w leaves out ``min(w, 1)``, so whole weights act as repeats. Each method gives NaN
for the rows that it cannot vouch for, which the caller then refits from the start.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from arviz_stats.base import array_stats
from scipy.special import logsumexp

from bayesgda.core.arrays import Array, diagonal, take
from bayesgda.core.density import Density, log_normalise
from bayesgda.core.mixture import Mixture
from bayesgda.core.moments import Moments
from bayesgda.core.scoring import score_rows
from bayesgda.core.structures import Frame, Structure
from bayesgda.core.threads import map_threads
from bayesgda.inference.conjugate import Conjugate
from bayesgda.inference.dataset import Chunk
from bayesgda.inference.prediction import Predictor
from bayesgda.inference.problem import Problem
from bayesgda.inference.runs import Fit, Job, run_jobs
from bayesgda.inference.supervised import SINGULAR, maximise, maximise_nearby

_CELLS = 2**20  # numbers in a block's largest array
_CANCELLED = 1e-6  # a variance that falls to this share of itself has lost too many digits

Shrinkage = Callable[[Moments], tuple[Array, Array] | None]


class Task(NamedTuple):
    """How rows are scored: on ``p(y | x)`` if there are several classes, and else on ``p(x)``."""

    owners: Array  # (K,) the class of each component; all 0 for a mixture
    class_prior: Array = None

    def score(self, log_joint: Array, weights: Array, labels: Array) -> Array:
        """Score B rows, given ``log p(x, k)`` and the weights ``p(k)`` for each, both (B, K)."""
        firsts = np.flatnonzero(np.diff(self.owners, prepend=-1))
        joint = np.logaddexp.reduceat(log_joint, firsts, axis=1)
        if len(firsts) == 1:
            return joint[:, 0]
        if self.class_prior is not None:
            with np.errstate(divide="ignore"):
                joint += np.log(self.class_prior / np.add.reduceat(weights, firsts, axis=1))
        return log_normalise(joint.T)[labels, np.arange(len(labels))]


def scorable(labels: Array, weights: Array, removed: Array) -> Array:
    """Return the labelled rows whose class still has weight once their `removed` is gone."""
    totals = np.bincount(labels + 1, weights)[labels + 1]
    return np.flatnonzero((labels >= 0) & (weights > 0) & (removed < (1 - 1e-9) * totals))


def deal(rows: Array, labels: Array, n_folds: int) -> list[Array]:
    """Deal rows into at most `n_folds` fixed random folds, spreading each class over them."""
    rows = np.random.default_rng(0).permutation(rows)
    rows = rows[labels[rows].argsort(kind="stable")]
    return [rows[fold::n_folds] for fold in range(min(n_folds, len(rows)))]


def total_and_error(scores: Array, weights: Array) -> tuple[float, float]:
    """Return the weighted sum of n scores and its standard error, ``sqrt(n) sd``."""
    total, n = float(weights @ scores), weights.sum()
    if not np.isfinite(total) or n <= 1:
        return total, np.nan
    return total, float(np.sqrt(weights @ (scores - total / n) ** 2 * n / (n - 1)))


def downdate_estimate(
    task: Task, structure: Structure, moments: Moments, shrinkage: Shrinkage, rows: Chunk
) -> Array:
    """Score each of the complete rows behind `moments` under the MLE from the others, (n,)."""

    def shrink(moments: Moments) -> Moments:
        by = shrinkage(moments)
        return moments if by is None else moments.shrink(*by)

    whole = maximise(structure, shrink(moments))

    def block(rows: Chunk) -> Array:
        mixtures = maximise_nearby(structure.rule(), shrink(_less(moments, rows)), whole.frame)
        sound = (_pivots(mixtures) ** 2 > _CANCELLED * _pivots(whole.mixture) ** 2).all((1, 2))
        factor = mixtures.factor.copy()
        factor[~sound] = whole.mixture.factor
        log_joint = _each_at_its_row(mixtures.replace(factor=factor), rows.X)
        return np.where(sound, task.score(log_joint, mixtures.weights, rows.labels), np.nan)

    return _in_blocks(block, rows, moments.scatters.size)


def downdate_posterior(
    task: Task, priors: list[Conjugate], shares: Array, moments: Moments, rows: Chunk
) -> Array:
    """Score each row under the predictive from the others, given fixed conjugate priors, (n,)."""

    def block(rows: Chunk) -> Array:
        rest = _less(moments, rows)
        sound = np.ones(len(rows.X), bool)
        log_joint, weights = [], 0.0
        for prior, share in zip(priors, shares, strict=True):
            posterior, whole = prior.condition(rest), prior.condition(moments)
            scales = [p.scale if p.is_diagonal else diagonal(p.scale) for p in (posterior, whole)]
            sound &= (scales[0] > _CANCELLED * scales[1]).all((1, 2))
            posterior.scale[~sound] = whole.scale
            predictive = posterior.predictive()
            log_joint.append(np.log(share) + _each_at_its_row(predictive, rows.X))
            weights = weights + share * predictive.weights
        return np.where(sound, task.score(logsumexp(log_joint, 0), weights, rows.labels), np.nan)

    return _in_blocks(block, rows, moments.scatters.size)


def _less(moments: Moments, rows: Chunk) -> Moments:
    """Return, stacked on a first axis, the moments without each of the rows."""
    own = rows.labels[:, None] == np.arange(len(moments.counts))
    counts = own * -np.minimum(rows.weights, 1.0)[:, None]
    rest = moments.merge(Moments(counts, rows.X[:, None], 0.0, counts))
    # A column that varied only in the row removed must be left with no spread, not rounding error.
    varies = rest.squares > SINGULAR * moments.squares
    return rest._replace(scatters=rest.scatters * rest.outer(varies))


def _pivots(mixture: Mixture) -> Array:
    return mixture.factor if mixture.is_diagonal else diagonal(mixture.factor)


def _each_at_its_row(mixtures: Mixture, X: Array) -> Array:
    """Return ``log p_b(x_b, k)``, (B, K), by moving every mixture's own row to the origin."""
    density = mixtures.replace(means=mixtures.means - X[:, None]).density()
    return density.score(np.zeros((X.shape[1], 1))).log_joint.reshape(len(X), -1)


def _in_blocks(function: Callable[[Chunk], Array], rows: Chunk, cells_per_row: int) -> Array:
    """Apply `function` to blocks of one size, so that a compiled program serves them all."""
    n, size = len(rows.X), int(np.clip(_CELLS // cells_per_row, 1, 128))
    blocks = np.resize(np.arange(n), (-(-n // size), size))
    return np.concatenate(map_threads(lambda block: function(rows.select(block)), blocks))[:n]


def refit_nearby(
    task: Task, problem: Problem, structure: Structure, mixture: Mixture, rows: Chunk
) -> Array:
    """Run EM on a `problem` that lacks `rows`, from the full fit's `mixture`, and score them."""
    counts = problem.data.total_weight * mixture.weights
    moments = Moments(counts, mixture.means, counts[:, None, None] * mixture.covariances, counts)
    log_df = None if mixture.df is None else np.log(mixture.df[0])
    frame = Frame.start(structure, moments)
    start = Fit(structure, mixture, -np.inf, 0, False, None, moments, log_df, frame, counts)
    (fit,) = run_jobs(problem, [Job(structure, start)])
    if not np.isfinite(fit.log_likelihood) or (fit.flaw and fit.flaw.fatal):
        return np.full(len(rows.X), np.nan)
    log_joint = Predictor(take(fit.mixture, None)).log_joint(rows.X)
    return task.score(log_joint, fit.mixture.weights[None], rows.labels)


def importance_sample(task: Task, draws: Mixture, rows: Chunk) -> Array:
    """Score rows by Pareto-smoothed importance sampling from S draws on one leading axis, (n,).

    The ratios ``1 / p(x, y | theta)`` take the whole row out of the posterior. They then average
    each ``p(x, k | theta)``, before Bayes' rule. Rows whose Pareto k is above
    ``min(1 - 1 / log10(S), 0.7)`` get NaN (Vehtari, Simpson, Gelman, Yao and Gabry, 2024).
    """
    block = partial(_importance_block, task, draws.density(), draws.weights)
    size = max(_CELLS // draws.means.size, 1)
    starts = range(0, len(rows.X), size)
    return np.concatenate([block(rows.select(np.s_[start : start + size])) for start in starts])


def _importance_block(task: Task, density: Density, weights: Array, rows: Chunk) -> Array:
    log_joint = score_rows(density, rows.X).log_joint.T.reshape(len(rows.X), *weights.shape)
    own = (rows.labels[:, None] == task.owners)[:, None]
    removed = logsumexp(np.where(own, log_joint, -np.inf), -1)
    removed *= np.minimum(rows.weights, 1.0)[:, None]
    log_ratios, pareto_k = -removed, np.zeros(len(removed))
    if (varies := np.ptp(removed, axis=1) > 1e-9).any():  # a row with no cells has no tail to fit
        with np.errstate(over="ignore", invalid="ignore", divide="ignore"):
            log_ratios[varies], pareto_k[varies] = array_stats.psislw(removed[varies])
    sound = pareto_k <= min(1 - 1 / np.log10(len(weights)), 0.7)
    log_ratios[~sound] = 0.0
    log_ratios -= logsumexp(log_ratios, 1, keepdims=True)
    expected = logsumexp(log_joint + log_ratios[..., None], 1)
    return np.where(sound, task.score(expected, np.exp(log_ratios) @ weights, rows.labels), np.nan)
