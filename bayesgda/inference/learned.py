r"""The default prior of the Bayesian classifiers: conjugate candidates, weighted by the data.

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

from dataclasses import dataclass
from itertools import product

import numpy as np
from numpy.typing import NDArray
from scipy.special import gammaln

from bayesgda.core.arrays import diagonal
from bayesgda.core.moments import Moments
from bayesgda.inference.conjugate import Conjugate

Floats = NDArray[np.float64]

_VAGUE = 1e-3
_STRENGTHS = (_VAGUE, 1.0, 4.0, 16.0)
_POOLINGS = (0.0, 0.2, 0.5, 1.0)
_PSEUDO_ROWS = np.array([0.25, 1.0, 4.0, 16.0])
_N_KEPT = 6  # each may then be split in two


@dataclass(frozen=True)
class Recipe:
    """What was learned about the prior, free of units. Each array has one entry per candidate.

    Attributes
    ----------
    weights : Share of each candidate in the posterior; they sum to 1.
    pooling : Fraction of the other classes' scatter borrowed. At 1 there is one covariance.
    pseudo_rows : Rows' worth of uncorrelated data added to each covariance.
    mean_strength : Rows' worth of pull on each class mean towards the overall mean.
    stretch : Factor on the prior scale, carrying the error of what was borrowed.
    """

    weights: Floats
    pooling: Floats
    pseudo_rows: Floats
    mean_strength: Floats
    stretch: Floats

    def priors(self, moments: Moments, variances: Floats) -> list[Conjugate]:
        """Build the candidates from class moments and positive within-class variances (d,)."""
        settings = zip(
            self.pooling, self.mean_strength, self.pseudo_rows, self.stretch, strict=True
        )
        return [
            _Family(moments, variances, pooling, strength, np.array([rows])).prior(stretch)
            for pooling, strength, rows, stretch in settings
        ]

    def describe(self) -> dict[str, Floats]:
        """Return the columns of a table of the candidates, named in plain words."""
        return {
            "weight": self.weights,
            "pooling (0 is QDA, 1 is LDA)": self.pooling,
            "uncorrelated rows added": self.pseudo_rows,
            "rows pulling means together": self.mean_strength.round(2),
            "prior variance factor": self.stretch,
        }


def learn(
    X: Floats,
    labels: NDArray[np.integer],
    row_weights: Floats,
    moments: Moments,
    variances: Floats,
    *,
    shared: bool,
) -> Recipe:
    r"""Weight the candidates by how well they predict rows left out one at a time.

    .. math::
        \log w = \tfrac12 \sum_i \log p_{-i}(y_i \mid x_i)
               + \tfrac1d \sum_i \log p_{-i}(x_i \mid y_i) - \text{penalty}

    The second term decides when the classes are too far apart for the first to.

    Parameters
    ----------
    X, labels, row_weights : arrays of shape (n, d), (n,) and (n,)
        All rows, or a subsample with its weights unchanged. A row of weight w leaves out
        min(w, 1) and counts w times, so integer weights equal repeats.
    moments : Moments
        Class moments of all rows.
    variances : array of shape (d,)
        Positive within-class variances.
    shared : bool
        Whether to consider only candidates in which the classes share one covariance.
    """
    removed = np.minimum(row_weights, 1.0)
    counts = np.asarray(moments.counts)
    unscored = counts - np.bincount(labels, row_weights, len(counts))
    unscored[(unscored < 1e-9 * counts) | (counts < 2)] = 0.0
    # A class's only row cannot be predicted from the others.
    usable = removed < (1 - 1e-9) * counts[labels]
    rows = X[usable], labels[usable], removed[usable]

    candidates, scores = [], []
    for strength, pooling in product(_STRENGTHS, (1.0,) if shared else _POOLINGS):
        family = _Family(moments, variances, pooling, strength, _PSEUDO_ROWS)
        log_y, log_x, log_x_typical = family.leave_one_out(*rows)
        density = (row_weights[usable] @ log_x + unscored @ log_x_typical) / len(variances)
        scores.append(row_weights[usable] @ log_y / 2 + density - family.penalty())
        for pseudo_rows, stretches in zip(_PSEUDO_ROWS, family.stretches(), strict=True):
            candidates.append((pooling, pseudo_rows, strength, np.unique(stretches)))

    weights = _leading_weights(np.concatenate(scores))
    table = []
    for index in np.argsort(-weights)[: np.count_nonzero(weights)]:
        *settings, stretches = candidates[index]
        table += [(weights[index] / len(stretches), *settings, factor) for factor in stretches]
    return Recipe(*np.array(table).T)


def _leading_weights(scores: Floats) -> Floats:
    """Softmax less the first weight dropped, so that candidates fade out and never jump."""
    scores = scores - 0.01 * np.arange(len(scores))  # exact ties go to the earlier, weaker prior
    weights = np.exp(scores - scores.max())
    weights = np.maximum(weights - max(np.sort(weights)[-_N_KEPT - 1], 1e-3), 0.0)
    return weights / weights.sum()


class _Family:
    """Candidates that differ only in their pseudo-rows, which run along the last axis, M."""

    def __init__(
        self, moments: Moments, variances: Floats, pooling: float, strength: float, rows: Floats
    ) -> None:
        counts, means, scatters = (np.asarray(part) for part in moments[:3])
        n_classes, total = len(counts), counts.sum()
        offsets = means - counts @ means / total
        self.counts, self.variances, self.shared = counts, variances, bool(pooling == 1)
        self.pooling, self.squares = pooling, diagonal(scatters)

        # A vague prior sits on the class's own mean, or distant classes would inflate the scale.
        vague = strength == _VAGUE
        pull = np.zeros_like(means) if vague else offsets
        self.prior_mean, self.prior_strength = means - pull, np.full(n_classes, strength)
        self.strength = counts + strength
        self.drift = pull * (strength / self.strength)[:, None]
        self.mean = means - self.drift
        self.scatters = scatters
        added = scatters + counts[:, None, None] * self.drift[:, :, None] * pull[:, None, :]

        # Each free mean costs a row's worth of scatter, which conditioning does not allow for.
        self.bessel = 1 / (1 - min(n_classes / total, 0.5)) if vague else 1.0
        self.sharing = pooling + (1 - pooling) * np.eye(n_classes)
        self.scatter = self.bessel * (pooling * added.sum(0) + (1 - pooling) * added)
        self.own_scatter = added.sum(0) if self.shared else added
        self.own_rows = np.full(n_classes, total) if self.shared else counts

        # Four rows in all give nu >= d + 3, however small the class.
        seen = (pooling * total + (1 - pooling) * counts)[:, None]
        self.pseudo_rows = np.maximum(rows, 4 - seen)
        self.rows = seen + self.pseudo_rows

        # Total variances predict better than pooled ones; the cap is for classes far apart.
        self.target = np.minimum(variances + counts @ offsets**2 / total, 1.5 * variances)
        volume = ((self.squares / variances).mean(1) + 1) / np.maximum(counts, 1)
        self.ridge = volume[:, None] ** (1 - pooling) * self.pseudo_rows
        self.scale_diagonal = (
            diagonal(self.scatter)[..., None] + self.target[:, None] * self.ridge[:, None]
        )

    def prior(self, stretch: float) -> Conjugate:
        """Return the first candidate: its posterior less what conditioning will add."""
        scale = self.scatter - self.own_scatter + self.ridge[:, :1, None] * np.diag(self.target)
        return Conjugate(
            concentration=np.ones_like(self.strength),
            mean=self.prior_mean,
            strength=self.prior_strength,
            df=len(self.target) - 1 + self.rows[:, 0] - self.own_rows,
            scale=stretch * scale,
            shared=self.shared,
        )

    def leave_one_out(
        self, X: Floats, labels: NDArray[np.integer], removed: Floats
    ) -> tuple[Floats, Floats, Floats]:
        r"""Return log p(y | x) and log p(x | y), (n, M), and the latter at a typical row, (K, M).

        Removing weight :math:`w` of a row with residual :math:`e` from class :math:`y` lowers
        :math:`B_y` by :math:`w e e^\top \kappa_y / (\kappa_y - w)`, and every :math:`\Psi_k` by its
        share of that: Sherman-Morrison gives the new distances and determinants. The target and
        prior mean stay fixed. The typical row has its class's mean leverage, as in generalised
        cross-validation, and stands in for the rows a subsample omits.
        """
        d, unit = len(self.target), np.sqrt(self.target)
        distinct = self.scatter[:1] if self.shared else self.scatter
        values, vectors = np.linalg.eigh(distinct / np.outer(unit, unit))
        axes = vectors / unit[:, None]
        precision = 1 / (np.maximum(values, 0.0)[..., None] + self.ridge[:, None])  # (K, d, M)
        log_det = -np.log(precision).sum(1, keepdims=True)
        df, strength = d - 1 + self.rows[:, None], self.strength[:, None, None]

        own = (np.arange(len(self.counts))[:, None] == labels)[..., None]  # (K, n, 1)
        residual = (X - self.mean[labels]) @ axes
        offset = residual + ((self.mean - self.mean[:, None]) @ axes)[:, labels]
        left = strength - own * removed[:, None]
        share = (self.sharing[:, labels] * removed)[..., None]
        downdate = self.bessel * share / (1 - removed / self.strength[labels])[:, None]
        ratio = np.maximum(1 - downdate * (residual**2 @ precision), 1e-12)
        distance = offset**2 @ precision + downdate / ratio * ((offset * residual) @ precision) ** 2
        distance *= (strength / left) ** 2  # the row's own class mean moves away from it
        log_x = _log_student(distance, log_det + np.log(ratio), df - share, left, d)
        joint = log_x + np.log(1 + self.counts[:, None, None] - own * removed[:, None])
        chosen = labels, np.arange(len(labels))
        log_y = joint[chosen] - np.logaddexp.reduce(joint, axis=0)

        spread = (self.scatters @ axes * axes).sum(1) / np.maximum(self.counts, 1)[:, None]
        leverage = (spread[:, None] + (self.drift[:, None] @ axes) ** 2) @ precision
        left = np.maximum(strength - 1, 1.0)
        ratio = np.maximum(1 - self.bessel * strength / left * leverage, 1e-3)
        distance = (strength / left) ** 2 * leverage / ratio
        typical = _log_student(distance, log_det + np.log(ratio), df - 1, left, d)
        return log_y, log_x[chosen], typical[:, 0]

    def penalty(self) -> Floats:
        """Return a cost, (M,), that settles what a few rows cannot, and that many outweigh."""
        pooled = np.average(self.scale_diagonal / self.rows[:, None], 0, self.counts)
        ratio = pooled / self.variances[:, None]
        inflation = (ratio - 1 - np.log(ratio)).mean(0)  # Stein's loss
        unusual_rows = np.log(_PSEUDO_ROWS / (len(self.target) / 2)) ** 2
        return 3 * (inflation + max(0.5 - self.pooling, 0.0)) + 0.3 * unusual_rows

    def stretches(self) -> Floats:
        r"""Return two factors on each prior scale, (M, 2), that keep variance intervals honest.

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
        # Set by simulation: two points have light tails, and a winner's risk is underestimated.
        shortfall = 1.2 * np.sqrt(np.maximum(risk - 0.85 * (2 / self.rows).mean(0), 0.0))
        from_data = (diagonal(self.own_scatter)[..., None] / self.scale_diagonal).mean((0, 1))
        change = np.expm1(np.outer(np.minimum(shortfall, 3.0), [-1, 1]))
        return np.clip(1 + change / np.maximum(1 - from_data, 1e-12)[:, None], 0.25, 4.0)


def _log_student(distance: Floats, log_det: Floats, df: Floats, strength: Floats, d: int) -> Floats:
    """Log predictive density, less a constant, from the scale's distance and log determinant."""
    widening = 1 + 1 / strength
    normaliser = gammaln((df + 1) / 2) - gammaln((df + 1 - d) / 2) - d / 2 * np.log(widening)
    return normaliser - log_det / 2 - (df + 1) / 2 * np.log1p(distance / widening)
