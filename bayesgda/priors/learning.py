r"""Learn the default prior of the Bayesian classifiers: conjugate candidates, weighted by the data.

A candidate has a pooling fraction :math:`f`, pseudo-rows :math:`m` and a mean strength
:math:`\kappa`. If class :math:`k` has :math:`n_k` rows, and :math:`B_k` is what conditioning adds
to its scale, its covariance has the inverse-Wishart posterior

.. math::
    \Psi_k = g \Big(B_k + f \sum_{j \ne k} B_j\Big) + m T_k, \qquad
    \nu_k = d - 1 + n_k + f \sum_{j \ne k} n_j + m,

with a diagonal target :math:`T_k` and Bessel's correction :math:`g`. So :math:`f` runs from QDA
to LDA, :math:`m` shrinks correlations, and :math:`\kappa` draws the class means together, which
tempers the probabilities. This is empirical Bayes: candidates and weights both depend on the data.
"""

from __future__ import annotations

from itertools import product

import numpy as np
from jaxtyping import Float, Int

from bayesgda.backend.arrays import Array, diagonal
from bayesgda.core.moments import Moments
from bayesgda.core.scatter import DenseScatter
from bayesgda.data.chunk import Chunk
from bayesgda.data.dataset import Dataset, class_totals
from bayesgda.priors.conjugate import Conjugate, Location
from bayesgda.priors.learned import LearnedPrior, Recipe
from bayesgda.priors.left_out import ALL_OF_IT, Downdate, can_leave_out
from bayesgda.priors.scales import within_variances

_VAGUE = 1e-3
_STRENGTHS = (_VAGUE, 1.0, 4.0, 16.0)
_POOLINGS = (0.0, 0.2, 0.5, 1.0)
_PSEUDO_ROWS = np.array([0.25, 1.0, 4.0, 16.0])
_SCORED_ROWS = 1000  # on which the candidates are compared
_SORTED_ROWS = 20_000  # up to this many, those are chosen whatever the rows' order
_N_KEPT, _LEAST_WEIGHT = 6, 1e-3  # of the candidates, each of which may then be split in two
_TIE_BREAK = 0.01  # in log-weight, for each place: exact ties go to the earlier, weaker prior
_LEAST_ROWS = 4  # real and pseudo, which give nu >= d + 3 however small the class
_MOST_BESSEL = 2.0  # the correction at two rows a class
_TYPICAL_RATIO = 1e-3  # the least share of a determinant that leaving out a typical row leaves
# These were set by simulation, for prediction and coverage; docs/priors.md gives their formulas.
_TARGET_CAP = 1.5
_STEIN_PENALTY, _ROWS_PENALTY, _USUAL_POOLING = 3.0, 0.3, 0.5
_SHORTFALL_FACTOR, _CLAIMED_SHARE, _MOST_SHORTFALL, _MOST_STRETCH = 1.2, 0.85, 3.0, 4.0


def scored_rows(data: Dataset) -> Chunk:
    """Return the rows to learn a prior on: all, or a sample that ignores their order if it can."""
    if _SCORED_ROWS < data.n_rows <= _SORTED_ROWS:
        X, labels, weights = data.load().distinct()
        data = Dataset(X, labels, weights)
    return data.sample(_SCORED_ROWS)


def learn(rows: Chunk, moments: Moments, *, shared: bool) -> LearnedPrior:
    """Learn a prior from some of the rows behind the classes' `moments`.

    If `shared`, only candidates with one covariance for all classes are considered.
    """
    moments = scored = moments.in_layout(DenseScatter)
    is_latent = rows.classes.min() < 0 or np.isnan(rows.X).any()
    if is_latent or not np.array_equal(moments.masses, moments.counts):
        # Candidates are compared on the labelled rows, and then built from what EM expects of all.
        rows = rows.select(rows.classes >= 0)
        rows = rows._replace(X=np.where(np.isnan(rows.X), moments.means[rows.classes], rows.X))
        scored = rows.moments(rows.classes, len(moments.counts))
    recipe, candidates = _weigh(rows, scored, shared), []
    settings = recipe.pooling, recipe.mean_strength, recipe.pseudo_rows, recipe.stretch
    variances = within_variances(moments)
    for pooling, strength, pseudo_rows, stretch in np.column_stack(settings):
        family = _Family(moments, variances, pooling, strength, np.array([pseudo_rows]))
        candidates.append(family.prior(stretch))
    return LearnedPrior(recipe, candidates)


def _weigh(rows: Chunk, moments: Moments, shared: bool) -> Recipe:
    r"""Weight the candidates by how well they predict rows left out one at a time.

    .. math::
        \log w = \tfrac12 \sum_i \log p_{-i}(y_i \mid x_i)
               + \tfrac1d \sum_i \log p_{-i}(x_i \mid y_i) - \text{penalty}

    The second term decides when the classes are too far apart for the first to.
    """
    counts, variances = moments.counts, within_variances(moments)
    unscored = np.array(counts - class_totals(rows.classes, len(counts), rows.weights))
    unscored[(unscored < (1 - ALL_OF_IT) * counts) | (counts < 2)] = 0.0
    rows = rows.select(can_leave_out(np.minimum(rows.counts, 1.0), counts[rows.classes]))
    weights, removed = rows.counts, np.minimum(rows.counts, 1.0)

    candidates, scores = [], []
    for strength, pooling in product(_STRENGTHS, (1.0,) if shared else _POOLINGS):
        family = _Family(moments, variances, pooling, strength, _PSEUDO_ROWS)
        log_y, log_x, log_x_typical = family.leave_one_out(rows.X, rows.classes, removed)
        density = (weights @ log_x + unscored @ log_x_typical) / len(variances)
        scores.append(weights @ log_y / 2 + density - family.penalty())
        for pseudo_rows, stretches in zip(_PSEUDO_ROWS, family.stretches(), strict=True):
            candidates.append((pooling, pseudo_rows, strength, np.unique(stretches)))

    shares, table = _leading_weights(np.concatenate(scores)), []
    for index in np.argsort(-shares)[: np.count_nonzero(shares)]:
        pooling, pseudo_rows, strength, stretches = candidates[index]
        for stretch in stretches:
            table.append((shares[index] / len(stretches), pooling, pseudo_rows, strength, stretch))
    return Recipe(*np.array(table).T)


def _leading_weights(scores: Float[Array, " candidates"]) -> Float[Array, " candidates"]:
    """Softmax less the first weight dropped, so that candidates fade out and never jump."""
    scores = scores - _TIE_BREAK * np.arange(len(scores))
    weights = np.exp(scores - scores.max())
    first_dropped = max(np.sort(weights)[-_N_KEPT - 1], _LEAST_WEIGHT)
    weights = np.maximum(weights - first_dropped, 0.0)
    return weights / weights.sum()


class _Family:
    """Candidates that differ only in their pseudo-rows, which run along the last axis, M."""

    def __init__(
        self,
        moments: Moments,
        variances: Float[Array, " d"],
        pooling: float,
        strength: float,
        pseudo_rows: Float[Array, " M"],
    ) -> None:
        counts, means, scatters = moments.counts, moments.means, moments.scatters.matrices
        n_classes, total = len(counts), counts.sum()
        offsets = means - counts @ means / total
        self.counts, self.variances, self.shared = counts, variances, bool(pooling == 1)
        self.pooling, self.squares, self.scatters = pooling, diagonal(scatters), scatters

        # A vague prior sits on the class's own mean, or distant classes would inflate the scale.
        is_vague = strength == _VAGUE
        pull = np.zeros_like(means) if is_vague else offsets
        self.location = Location(np.ones(n_classes), means - pull, np.full(n_classes, strength))
        self.strength = counts + strength
        self.drift = pull * (strength / self.strength)[:, None]
        self.mean = means - self.drift
        added = scatters + counts[:, None, None] * self.drift[:, :, None] * pull[:, None, :]

        # Each free mean costs a row's worth of scatter, which conditioning does not allow for.
        self.bessel = 1 / max(1 - n_classes / total, 1 / _MOST_BESSEL) if is_vague else 1.0
        self.sharing = pooling + (1 - pooling) * np.eye(n_classes)
        self.scatter = self.bessel * (pooling * added.sum(0) + (1 - pooling) * added)
        self.own_scatter = added.sum(0) if self.shared else added
        self.own_rows = np.full(n_classes, total) if self.shared else counts

        seen = (pooling * total + (1 - pooling) * counts)[:, None]
        self.pseudo_rows = np.maximum(pseudo_rows, _LEAST_ROWS - seen)
        self.rows = seen + self.pseudo_rows

        # Total variances predict better than pooled ones; the cap is for classes far apart.
        self.target = np.minimum(variances + counts @ offsets**2 / total, _TARGET_CAP * variances)
        volume = ((self.squares / variances).mean(1) + 1) / np.maximum(counts, 1)
        self.ridge = volume[:, None] ** (1 - pooling) * self.pseudo_rows
        self.scale_diagonal = (
            diagonal(self.scatter)[..., None] + self.target[:, None] * self.ridge[:, None]
        )

    def prior(self, stretch: float) -> Conjugate:
        """Return the first candidate: its posterior less what conditioning will add."""
        scale = self.scatter - self.own_scatter + self.ridge[:, :1, None] * np.diag(self.target)
        return Conjugate(
            self.location,
            df=len(self.target) - 1 + self.rows[:, 0] - self.own_rows,
            scale=DenseScatter(stretch * (scale[:1] if self.shared else scale)),
            shared=self.shared,
        )

    def leave_one_out(
        self, X: Float[Array, "n d"], labels: Int[Array, " n"], removed: Float[Array, " n"]
    ) -> tuple[Float[Array, "n M"], Float[Array, "n M"], Float[Array, "K M"]]:
        """Return ``log p(y | x)`` and ``log p(x | y)``, and the latter at a typical row.

        A row left out lowers every class's scale by that class's share of it; the target and
        prior mean stay fixed. One eigendecomposition serves all the pseudo-rows. The typical row
        has its class's mean leverage, as in generalised cross-validation, and stands in for the
        rows that a subsample omits.
        """
        d, unit = len(self.target), np.sqrt(self.target)
        distinct = self.scatter[:1] if self.shared else self.scatter
        values, vectors = np.linalg.eigh(distinct / np.outer(unit, unit))
        axes = vectors / unit[:, None]
        precision = 1 / (np.maximum(values, 0.0)[..., None] + self.ridge[:, None])  # (K, d, M)
        log_det = -np.log(precision).sum(1, keepdims=True)
        tail_df, strength = self.rows[:, None], self.strength[:, None, None]

        own = ((np.arange(len(self.counts))[:, None] == labels) * removed)[..., None]  # (K, n, 1)
        residual = (X - self.mean[labels]) @ axes
        offset = residual + ((self.mean - self.mean[:, None]) @ axes)[:, labels]
        lost = (self.sharing[:, labels] * removed)[..., None]
        c = self.bessel * lost / (1 - removed / self.strength[labels])[:, None]
        cross = (offset * residual) @ precision
        each = Downdate.of(offset**2 @ precision, cross**2, residual**2 @ precision, c)
        log_x = each.log_density(
            log_det + np.log(each.ratio), tail_df - lost, strength, strength - own, d
        )
        joint = log_x + np.log(1 + self.counts[:, None, None] - own)
        chosen = labels, np.arange(len(labels))
        log_y = joint[chosen] - np.logaddexp.reduce(joint, axis=0)

        spread = (self.scatters @ axes * axes).sum(1) / np.maximum(self.counts, 1)[:, None]
        leverage = (spread[:, None] + (self.drift[:, None] @ axes) ** 2) @ precision
        left = np.maximum(strength - 1, 1.0)
        ratio = np.maximum(1 - self.bessel * strength / left * leverage, _TYPICAL_RATIO)
        typical = Downdate(leverage / ratio, ratio)
        log_typical = typical.log_density(log_det + np.log(ratio), tail_df - 1, strength, left, d)
        return log_y, log_x[chosen], log_typical[:, 0]

    def penalty(self) -> Float[Array, " M"]:
        """Return a cost that settles what a few rows cannot, and that many outweigh."""
        pooled = np.average(self.scale_diagonal / self.rows[:, None], 0, self.counts)
        ratio = pooled / self.variances[:, None]
        stein_loss = (ratio - 1 - np.log(ratio)).mean(0)
        unusual_pooling = max(_USUAL_POOLING - self.pooling, 0.0)
        unusual_rows = np.log(_PSEUDO_ROWS / (len(self.target) / 2)) ** 2
        return _STEIN_PENALTY * (stein_loss + unusual_pooling) + _ROWS_PENALTY * unusual_rows

    def stretches(self) -> Float[Array, "M 2"]:
        r"""Return two factors on each prior scale that keep variance intervals honest.

        A posterior worth :math:`r` rows claims a squared error of :math:`2 / r` for its log
        variances, as if borrowed rows were real. Stein's unbiased risk estimate gives the actual
        error from their gap to the sample variances. Moving them up and down by the shortfall
        widens the intervals to match; without one, both factors are 1.
        """
        counts, total = self.counts[:, None], self.counts.sum()
        noise = 2 / np.maximum(counts - 1, 1)
        sample = self.squares * noise / 2
        # The cube root acts as a logarithm near 1, but stays finite where a class has no spread.
        gap = 3 * np.cbrt(sample[..., None] * self.rows[:, None] / self.scale_diagonal) - 3
        influence = counts * (1 + self.pseudo_rows / total) / self.rows
        risk = ((gap + noise[..., None] / 3) ** 2).mean(1) + noise * (2 * influence - 1)
        informative = np.clip(self.counts - 1, 0, 1)
        risk = informative @ risk / max(informative.sum(), 1)
        risk = np.maximum(risk, 2 / max(total - len(counts), 1))
        # Two points have light tails, and a winner's risk is underestimated.
        claimed = _CLAIMED_SHARE * (2 / self.rows).mean(0)
        shortfall = _SHORTFALL_FACTOR * np.sqrt(np.maximum(risk - claimed, 0.0))
        from_data = (diagonal(self.own_scatter)[..., None] / self.scale_diagonal).mean((0, 1))
        from_prior = np.maximum(1 - from_data, np.finfo(float).eps)
        change = np.expm1(np.outer(np.minimum(shortfall, _MOST_SHORTFALL), [-1, 1]))
        return np.clip(1 + change / from_prior[:, None], 1 / _MOST_STRETCH, _MOST_STRETCH)
