"""Tell a fit from a collapse: the likelihood of a mixture is unbounded at ties and at few rows.

Nothing here compares a component with the total variance, so tight clusters far apart are sound.
"""

import math
from typing import NamedTuple

import numpy as np

from bayesgda.core.arrays import Array, diagonal, safe_divide
from bayesgda.core.linalg import invert_lower
from bayesgda.core.mixture import Mixture
from bayesgda.core.moments import Moments
from bayesgda.core.structures import Structure
from bayesgda.inference.supervised import SINGULAR


class Flaw(NamedTuple):
    """What is wrong with a fit. One that is not `fatal` is a true maximum, but probably chance."""

    reason: str
    fatal: bool = True
    component: int | None = None
    column: int | None = None


def resolution(X: Array) -> Array:
    """Return the smallest step between the values of each column, (d,)."""
    ordered = np.sort(X, axis=0)
    steps = np.diff(ordered, axis=0)
    real = steps > 1e-14 * np.abs(ordered[1:])  # 0.1 + 0.2 and 0.3 are one value
    smallest = np.where(real, steps, np.inf).min(0, initial=np.inf)
    return np.where(np.isfinite(smallest), smallest, 0.0)


class Floors(NamedTuple):
    """The smallest variances, (d,), that the recorded numbers can support."""

    marginal: Array
    conditional: Array  # given all the other columns

    @classmethod
    def of(cls, steps: Array, groups: Moments) -> "Floors":
        """Derive floors from the resolution, relaxed so that the known `groups` stay sound.

        Below a variance of ``step^2 / (2 pi e)``, a density claims more for a rounded value than
        its whole probability.
        """
        variances = safe_divide(groups.squares, groups.counts[:, None])
        marginal = np.minimum(steps**2 / (2 * math.pi * math.exp(1)), variances.min(0) / 4)
        conditional = marginal
        if not groups.is_diagonal:
            correlations = safe_divide(groups.scatters, groups.outer(np.sqrt(groups.squares)))
            inflation = diagonal(np.linalg.inv(correlations + SINGULAR * np.eye(len(steps))))
            conditional = np.minimum(marginal, (variances / np.abs(inflation)).min(0))
        # A group with no spread at all must not license a variance of zero.
        return cls(*np.maximum([marginal, conditional / 50], SINGULAR * steps**2))


def explain_collapse(moments: Moments, floors: Floors) -> Flaw:
    """Describe a run that could not take a step from `moments`, naming a column if one is flat."""
    flat = np.argwhere(moments.squares < floors.marginal * moments.counts[:, None])
    return Flaw("a component's variance fell to zero", True, *map(int, flat[:1].ravel()))


def find_flaw(
    structure: Structure, mixture: Mixture, support: Array, floors: Floors
) -> Flaw | None:
    """Judge a fit by the distinct rows in each component, the resolution and the pooled spread."""
    needed, thinnest = structure.rows_needed(mixture.n_features), int(support.argmin())
    if support[thinnest] < needed - 0.5:
        return Flaw(f"a component has fewer than {needed} distinct rows", True, thinnest)
    variances = conditional = mixture.variances
    if not mixture.is_diagonal:
        whiten = invert_lower(mixture.factor)
        conditional = 1 / (whiten**2).sum(-2)
    narrow = conditional < np.maximum(floors.conditional, SINGULAR * variances)
    narrow |= variances < floors.marginal
    if narrow.any():
        component, column = map(int, np.argwhere(narrow)[0])
        return Flaw("a component sits on tied or rounded values", True, component, column)
    if structure.is_shared or support[thinnest] >= 2 * needed + 4:
        return None
    # How much wider the pooled covariance is than each component, in its worst direction.
    if mixture.is_diagonal:
        ratios = (mixture.weights @ variances / variances).max(-1)
    else:
        pooled = np.einsum("k,kij->ij", mixture.weights, mixture.covariances)
        ratios = np.linalg.eigvalsh(whiten @ pooled @ whiten.mT)[:, -1]
    for k in map(int, np.flatnonzero((support < 2 * needed + 4) & (ratios > 100))):
        distances = mixture.density().distances(mixture.means[k][:, None])[:, 0]
        if np.delete(distances, k).min(initial=np.inf) <= mixture.n_features + 50:  # not isolated
            return Flaw("a very narrow component rests on a handful of rows", False, k)
    return None
