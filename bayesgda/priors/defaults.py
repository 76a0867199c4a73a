"""Which prior a fit gets when the user gives none, and the prior on df."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

from bayesgda.core.specification import Specification
from bayesgda.core.structures import Structure
from bayesgda.data.chunk import Chunk
from bayesgda.priors.function import FunctionPrior
from bayesgda.priors.learning import learn
from bayesgda.priors.mixtures import mixture_prior
from bayesgda.priors.normal_inverse_wishart import NormalInverseWishart
from bayesgda.priors.protocol import Prior
from bayesgda.priors.scales import PriorScales
from bayesgda.priors.structured import StructuredPrior

PriorOption: TypeAlias = Prior | Callable[[int, int], object] | None

DF_SHAPE, DF_RATE = 2.0, 0.1  # the gamma prior on Student-t degrees of freedom, with mean 20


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
    if spec.is_mixture:
        return mixture_prior(spec, scales, size_is_known)
    return weak_prior(spec.structure)
