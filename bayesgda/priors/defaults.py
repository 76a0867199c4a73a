"""Which prior a fit gets when the user gives none, and the prior on df."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

from jaxtyping import Float

from bayesgda.backend.arrays import Array
from bayesgda.core.structures import Structure
from bayesgda.priors.function import FunctionPrior
from bayesgda.priors.huang_wand import HuangWandPrior, default_floor, own_variances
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
        "prior must be None, a HuangWandPrior, NormalInverseWishart, StructuredPrior or"
        f" HierarchicalPrior, or a NumPyro function; got {prior!r}."
    )


def weak_prior(structure: Structure) -> NormalInverseWishart | StructuredPrior:
    """Return the simplest prior that serves a structure, with every setting at its default."""
    return NormalInverseWishart() if structure.is_conjugate else StructuredPrior()


def classifier_prior(
    scales: PriorScales, steps: Float[Array, " d"] | None = None, *, must_be_conjugate: bool = False
) -> Prior:
    """Return the default for one component a class, not yet filled in.

    `steps` is each column's resolution, where rows are completed by draws and so are never tied.
    """
    structure = scales.structure
    is_lda_or_qda = structure.code in ("EEE", "VVV") or scales.n_features == 1
    if is_lda_or_qda and not must_be_conjugate:
        rounding = 0.0 if steps is None else steps**2 / 12
        return HuangWandPrior(floor=default_floor(scales) + rounding)
    if structure.code in ("VII", "VVI") and not is_lda_or_qda:
        # The pooled variances would swamp those of a narrow class.
        return NormalInverseWishart(scale=own_variances(scales).min(0))
    return weak_prior(structure)
