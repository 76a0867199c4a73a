"""Tell a fit from a collapse: the likelihood of a mixture is unbounded at ties and at few rows.

Nothing here compares a component with the total variance, so tight clusters far apart are sound.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from bayesgda.backend.arrays import Array, diagonal, safe_divide
from bayesgda.core.mixture import Mixture
from bayesgda.core.moments import Moments
from bayesgda.core.structures import Structure
from bayesgda.mle.enough_rows import RowsNeeded, falls_short
from bayesgda.mle.labelled import SINGULAR

_SAME_VALUE = 1e-14  # relative, so that 0.1 + 0.2 and 0.3 are one value
_BELOW_KNOWN = 4  # a floor is at most a known group's variance over this, so that group is sound
_CONDITIONAL_SLACK = 50  # given other columns, real clusters can be this much under the floor
_VERY_NARROW = 100  # times less variance than the pooled covariance has, in some direction
_ISOLATED = 50  # squared sds beyond the usual d: no other component could have given such rows


class Flaw(NamedTuple):
    """What is wrong with a fit. One that is not `fatal` is a true maximum, but probably chance."""

    reason: str
    fatal: bool = True
    component: int | None = None
    column: int | None = None


COLLAPSE = Flaw("a component's variance fell to zero")
ON_TIES = Flaw("a component sits on tied or rounded values")


def resolution(X: Float[Array, "n d"]) -> Float[Array, " d"]:
    """Return the smallest step between the values of each column."""
    ordered = np.sort(X, axis=0)
    steps = np.diff(ordered, axis=0)
    is_real = steps > _SAME_VALUE * np.abs(ordered[1:])
    smallest = np.where(is_real, steps, np.inf).min(0, initial=np.inf)
    return np.where(np.isfinite(smallest), smallest, 0.0)


class Floors(NamedTuple):
    """The smallest variances that the recorded numbers can support."""

    marginal: Float[Array, " d"]
    conditional: Float[Array, " d"]  # given all the other columns

    @classmethod
    def of(cls, steps: Float[Array, " d"], groups: Moments) -> Floors:
        """Derive floors from the resolution, relaxed so that the known `groups` stay sound.

        Below a variance of ``step^2 / (2 pi e)``, a density claims more for a rounded value than
        its whole probability.
        """
        variances = safe_divide(groups.squares, groups.counts[:, None])
        marginal = np.minimum(steps**2 / (2 * math.pi * math.e), variances.min(0) / _BELOW_KNOWN)
        conditional = marginal
        if not groups.layout.is_diagonal:
            products = groups.layout.outer(np.sqrt(groups.squares)).matrices
            correlations = safe_divide(groups.scatters.matrices, products)
            inflation = diagonal(np.linalg.inv(correlations + SINGULAR * np.eye(len(steps))))
            conditional = np.minimum(marginal, (variances / np.abs(inflation)).min(0))
        least = SINGULAR * steps**2  # a group with no spread at all must not license a zero
        return cls(np.maximum(marginal, least), np.maximum(conditional / _CONDITIONAL_SLACK, least))


def explain_collapse(moments: Moments, floors: Floors) -> Flaw:
    """Describe a run that could not take a step from `moments`, naming a column if one is flat."""
    for k, j in np.argwhere(moments.squares < floors.marginal * moments.counts[:, None]):
        return COLLAPSE._replace(component=int(k), column=int(j))
    return COLLAPSE


def find_flaw(
    structure: Structure,
    mixture: Mixture,
    support: Float[Array, " K"],
    floors: Floors,
    is_bounded: bool,
) -> Flaw | None:
    """Judge a fit by the distinct rows in each component, the resolution and the pooled spread.

    The ties of a fit that `is_bounded` have been accepted already.
    """
    needed, thinnest = RowsNeeded.of(structure, mixture.n_features), int(support.argmin())
    if falls_short(support[thinnest], needed.to_estimate):
        reason = f"a component has fewer than {needed.to_estimate} distinct rows"
        return Flaw(reason, component=thinnest)
    variances, conditional = mixture.variances, 1 / mixture.sigma.precision().diagonal
    is_narrow = conditional < np.maximum(floors.conditional, SINGULAR * variances)
    if not is_bounded:  # a structure may put a bounded variance a little under its floor
        is_narrow |= variances < floors.marginal
    if is_narrow.any():
        k, j = map(int, np.argwhere(is_narrow)[0])
        return ON_TIES._replace(component=k, column=j)
    if structure.is_shared or support[thinnest] >= needed.to_trust:
        return None
    return _find_spurious(mixture, np.flatnonzero(support < needed.to_trust))


def _find_spurious(mixture: Mixture, suspects: Array) -> Flaw | None:
    """Look among components with few rows for a very narrow one that lies within another."""
    pooled = mixture.sigma.scatter().total(mixture.weights)
    narrowness = mixture.sigma.largest_ratio(pooled)
    for k in map(int, suspects[narrowness[suspects] > _VERY_NARROW]):
        distances = mixture.density().distances(mixture.means[k][:, None])[:, 0]
        if np.delete(distances, k).min(initial=np.inf) <= mixture.n_features + _ISOLATED:
            reason = "a very narrow component rests on a handful of rows"
            return Flaw(reason, fatal=False, component=k)
    return None
