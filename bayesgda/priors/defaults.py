"""Which prior a fit gets when the user gives none, and the priors on df and on K."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TypeAlias

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike
from scipy.special import betaln

from bayesgda.backend.arrays import Array
from bayesgda.backend.options import require_count
from bayesgda.core.specification import Specification
from bayesgda.core.structures import Structure
from bayesgda.data.chunk import Chunk
from bayesgda.priors.function import FunctionPrior
from bayesgda.priors.learning import learn
from bayesgda.priors.normal_inverse_wishart import NormalInverseWishart
from bayesgda.priors.protocol import Prior
from bayesgda.priors.scales import PriorScales
from bayesgda.priors.structured import StructuredPrior

PriorOption: TypeAlias = Prior | Callable[[int, int], object] | None

DF_SHAPE, DF_RATE = 2.0, 0.1  # the gamma prior on Student-t degrees of freedom, with mean 20
SIZE_LIMITS = 10, 20, 40  # every allowed component costs time, so these are tried in turn
# For a given number of components. Vaguer choices leave real ones empty, and stronger ones
# penalise small, distant clusters.
_MIXTURE_STRENGTH, _MIXTURE_CONCENTRATION = 0.2, 2.0


def read_prior(prior: object) -> Prior | None:
    """Return the ``prior`` option as a `Prior`, or None for the default."""
    if prior is None or (isinstance(prior, Prior) and not isinstance(prior, type)):
        return prior
    if callable(prior) and not isinstance(prior, type):
        return FunctionPrior.of(prior)
    raise ValueError(
        "prior must be None, a NormalInverseWishart, StructuredPrior or HierarchicalPrior, or a"
        f" NumPyro function; got {prior!r}."
    )


def weak_prior(structure: Structure) -> NormalInverseWishart | StructuredPrior:
    """Return the simplest prior that serves a structure, with every setting at its default."""
    return NormalInverseWishart() if structure.is_conjugate else StructuredPrior()


def is_learned_by_default(spec: Specification, n_features: int) -> bool:
    """Whether the default is a `LearnedPrior`: for LDA and QDA, which one feature always is."""
    is_lda_or_qda = spec.structure.code in ("EEE", "VVV") or n_features == 1
    return is_lda_or_qda and not spec.is_mixture


def default_prior(
    spec: Specification, scales: PriorScales, size_is_known: bool, rows: Callable[[], Chunk]
) -> Prior:
    """Return the default, not yet filled in. If it is learned, it is from `rows()`."""
    if is_learned_by_default(spec, scales.n_features):
        return learn(rows(), scales.moments, shared=spec.structure.is_shared)
    prior = weak_prior(spec.structure)
    if spec.is_mixture and size_is_known:
        strength = _MIXTURE_STRENGTH * scales.tightness
        return type(prior)(mean_strength=strength, concentration=_MIXTURE_CONCENTRATION)
    return prior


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
