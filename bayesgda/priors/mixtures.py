"""The default prior of a mixture, and the prior on its number of components."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike
from scipy.special import betaln

from bayesgda.backend.arrays import Array
from bayesgda.backend.options import require_count
from bayesgda.core.covariance import Covariance
from bayesgda.core.scatter import DenseScatter
from bayesgda.core.specification import Specification
from bayesgda.priors.normal_inverse_wishart import NormalInverseWishart
from bayesgda.priors.protocol import Prior
from bayesgda.priors.scales import PriorScales
from bayesgda.priors.structured import StructuredPrior

SIZE_LIMITS = 10, 20, 40  # every allowed component costs time, so these are tried in turn
# For a given number of components. Vaguer choices leave real ones empty, and stronger ones
# penalise small, distant clusters.
_MIXTURE_STRENGTH, _MIXTURE_CONCENTRATION = 0.2, 2.0
_SCALE_STEPS = 20  # of EM; a few suffice unless clusters have hardly more rows than features


def mixture_prior(spec: Specification, scales: PriorScales, size_is_known: bool) -> Prior:
    """Return the default for clusters or subclasses, not yet filled in."""
    kind = NormalInverseWishart if spec.structure.is_conjugate else StructuredPrior
    if not size_is_known:
        if spec.structure.code == "VVV":
            return NormalInverseWishart(scale=_likeliest_scale(scales))
        return kind()
    strength = _MIXTURE_STRENGTH * scales.tightness
    return kind(mean_strength=strength, concentration=_MIXTURE_CONCENTRATION)


def _likeliest_scale(scales: PriorScales) -> Float[Array, "d d"]:
    """Return the inverse-Wishart scale under which the first fit's clusters are most probable.

    That is ``df`` times the harmonic mean of their covariances, which EM finds; each counts by its
    rows. The pooled covariance itself would have the prior expect precisions ``df`` times too
    high, so that any few rows, which always lie near a plane, would pass for a cluster.
    """
    df, counts, scale = scales.n_features + 2, scales.moments.counts, scales.floored(n_rows=1)
    scatters = scales.moments.scatters.matrices + scale  # with one row more, none is singular
    for _ in range(_SCALE_STEPS):
        precisions = Covariance.of(DenseScatter(scale + scatters)).precision()
        average = precisions.total((1 + counts / df) * counts / counts.sum())
        scale = Covariance.of(average).precision().matrices[0]
    return scale + np.diag(scales.rounding_scatter)


def rounding_scatter(steps: Float[Array, " d"], n_rows: float) -> Float[Array, " d"]:
    """Return the scatter under which a spike on a quarter of the rows is as wide as rounding."""
    rounding_variance = steps**2 / 12
    return n_rows / 4 * rounding_variance


def default_size_prior(most: int) -> Float[Array, " most"]:
    """Return the log-probabilities of K, where K - 1 is beta-negative-binomial(1, 4, 3)."""
    return read_size_prior(np.exp(betaln(5, 3 + np.arange(most))))


def read_size_prior(prior: ArrayLike | Mapping[int, float]) -> Float[Array, " most"]:
    """Return the log-probabilities of 1, 2, ... components, given their odds."""
    if isinstance(prior, Mapping):
        most = max(require_count(size, "A key of n_components_prior") for size in prior)
        prior = [prior.get(size, 0.0) for size in range(1, most + 1)]
    odds = np.asarray(prior, dtype=np.float64)
    if odds.ndim != 1 or not (np.isfinite(odds) & (odds >= 0)).all() or not odds.any():
        raise ValueError("n_components_prior must list non-negative odds for 1, 2, ... components.")
    with np.errstate(divide="ignore"):
        return np.log(np.trim_zeros(odds, "b") / odds.sum())
