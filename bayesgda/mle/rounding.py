"""How much of a log-likelihood comes from how the numbers were recorded, and not from the groups.

A density that is narrow on the scale of a column's step h claims more for the recorded values than
their whole probability. Runs are charged for that before they are compared. One Gaussian's own
charge is deducted, so the likelihood of a single component stands as it is.
"""

from __future__ import annotations

import math

import numpy as np
from jaxtyping import Bool, Float

from bayesgda.backend.arrays import Array
from bayesgda.core.covariance import Covariance
from bayesgda.core.mixture import Mixture
from bayesgda.core.moments import Moments
from bayesgda.core.scatter import Scatter
from bayesgda.mle.ties import Recording

_SMOOTH = 0.75  # squared steps: with more variance, a density overstates by under 1e-6


def tie_charge(
    mixture: Mixture,
    moments: Moments,
    is_bounded: Bool[Array, "K d"],
    is_censored: Bool[Array, " K"],
    recording: Recording,
) -> float:
    """Charge a run what it loses when each value in a bounded column is spread over its cell.

    The spread is ``h^2 / 2 pi``, at which a density's peak equals the cell's probability. The cell
    of a component that `is_censored`, which only a floor or a ceiling sets apart, is as wide as a
    component usually is. The charge is negative where the bound costs more than the ties gain.
    """
    squared_steps = recording.steps**2
    widths = np.where(
        is_censored[:, None] & is_bounded,
        np.maximum(squared_steps, moments.within()),
        squared_steps,
    )
    spread = is_bounded.any(0) * widths / (2 * math.pi)
    sigma, samples = mixture.sigma.one_each(), moments.scatters.over(moments.counts)
    widened = Covariance.of(sigma.scatter().plus_diagonal(spread))
    before = sigma.log_determinants + sigma.relative_trace(samples)
    after = widened.log_determinants + widened.relative_trace(samples.plus_diagonal(spread))
    whole = recording.covariance
    usual = Covariance.of(whole + whole.of_diagonal(spread)).log_determinants
    usual = usual - Covariance.of(whole).log_determinants
    return float(moments.counts @ (after - before - usual) / 2)


def lattice_charge(
    mixture: Mixture,
    counts: Float[Array, " K"],
    is_bounded: Bool[Array, "K d"],
    recording: Recording,
) -> float:
    """Charge densities for adding up to over 1 on the recordable values of the other columns."""
    steps = recording.steps
    if (mixture.sigma.pivots**2 >= _SMOOTH * steps**2).all() or not steps.all():
        return 0.0
    is_free = is_bounded.sum(0) == 0
    own = _log_lattice_sums(mixture.sigma.one_each().scatter().in_units(1 / steps), is_free)
    usual = _log_lattice_sums(recording.covariance.in_units(1 / steps), is_free)
    return max(float(counts @ (own - usual)), 0.0)


def _log_lattice_sums(covariances: Scatter, is_free: Bool[Array, " d"]) -> Float[Array, " K"]:
    """Sum over the columns, and over any sum or difference of two that is narrower than both."""
    variances = covariances.diagonal
    total = (is_free * _log_theta(variances)).sum(1)
    if covariances.is_diagonal:
        return total
    i, j = np.triu_indices(variances.shape[1], k=1)
    pairs = variances[:, i] + variances[:, j] - 2 * np.abs(covariances.matrices[:, i, j])
    is_narrower = pairs < np.minimum(variances[:, i], variances[:, j])
    return total + (is_narrower * is_free[i] * is_free[j] * _log_theta(pairs)).sum(1)


def _log_theta(variances: Array) -> Array:
    """Return ``log sum_m N(m | 0, v)``, by the leading terms of that series or of its dual."""
    variances = np.maximum(variances, np.finfo(float).tiny)
    direct = (1 + 2 * np.exp(-0.5 / variances)) / np.sqrt(2 * math.pi * variances)
    return np.log(np.maximum(direct, 1 + 2 * np.exp(-2 * math.pi**2 * variances)))
