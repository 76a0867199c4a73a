"""Components that are tied in a column: how their variances are bounded, and when they are real.

A run that ties would collapse is made again, with its variances bounded by the columns' resolution.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float
from scipy.special import chdtrc

from bayesgda.backend.arrays import Array, diagonal, namespace
from bayesgda.core.mixture import Mixture
from bayesgda.core.moments import Moments
from bayesgda.core.scatter import Scatter
from bayesgda.core.scoring import score_rows
from bayesgda.data.chunk import Chunk
from bayesgda.mle.collapse import Floors
from bayesgda.mle.labelled import SINGULAR

_STRAYS = 0.1  # of a component's distinct rows: the most that the others may be able to explain


class Bound(NamedTuple):
    """What the M-step adds to each component's variances. All zeros add nothing.

    Attributes
    ----------
    least
        A smaller variance is raised to this.
    ridge
        Added where columns vary within a component, but are tied to one another.
    """

    least: Float[Array, "*batch d"]
    ridge: Float[Array, "*batch K d"]

    @classmethod
    def of(cls, steps: Float[Array, " d"], n_components: int) -> Bound:
        """Bound each variance by that of rounding error, ``h^2 / 12``."""
        return cls(steps**2 / 12, np.zeros((n_components, len(steps))))

    def shortfall(self, moments: Moments) -> Float[Array, "K d"]:
        """Return what is added to the sums of squares."""
        counts = moments.counts[:, None]
        return namespace(counts).maximum(counts * self.least - moments.squares, counts * self.ridge)

    def apply(self, moments: Moments) -> Moments:
        """Return the moments that the M-step sees."""
        return moments._replace(scatters=moments.scatters.plus_diagonal(self.shortfall(moments)))

    def with_planes(self, moments: Moments, floors: Floors) -> Bound:
        """Extend the bound to any columns that are collinear within a component."""
        if moments.layout.is_diagonal:
            return self
        samples = self.apply(moments).scatters.over(moments.counts)
        correlations = samples.in_units(samples.diagonal**-0.5).matrices
        inflation = diagonal(np.linalg.inv(correlations + SINGULAR * np.eye(len(self.least))))
        is_collinear = samples.diagonal < floors.conditional * np.abs(inflation)
        return self._replace(ridge=np.where(is_collinear, self.least, self.ridge))


class Recording(NamedTuple):
    """How a table's numbers were written down.

    Attributes
    ----------
    steps
        The smallest step between each column's values.
    ends
        Each column's least and greatest value, where a floor or a ceiling would gather rows.
    unit
        The weight of one row. It is above 1 only if every row is repeated.
    covariance
        Of one Gaussian for all the rows of a class.
    """

    steps: Float[Array, " d"]
    ends: Float[Array, "2 d"]
    unit: float
    covariance: Scatter

    @classmethod
    def of(cls, rows: Chunk, steps: Float[Array, " d"], groups: Moments) -> Recording:
        """Describe distinct rows."""
        ends = rows._replace(labels=None).extremes(1)[:, 0]
        covariance = groups.scatters.pooled().over(groups.counts.sum(keepdims=True))
        covariance = covariance.plus_diagonal(SINGULAR * (covariance.diagonal + steps**2))
        return cls(steps, ends, max(float(rows.counts.min()), 1.0), covariance)

    def is_at_an_end(self, means: Float[Array, "K d"]) -> Bool[Array, "K d"]:
        """Mark the means that round to a column's least or greatest value."""
        return np.abs(means[:, None] - self.ends).min(1) < self.steps / 2


def stands_apart(
    mixture: Mixture, rows: Chunk, n_rows: Float[Array, " K"], n_distinct: Float[Array, " K"]
) -> Bool[Array, " K"]:
    """Mark the components whose median row lies where the others would hardly put any.

    A heap of rounded values and a repeated row lie within other components, and so do not.
    """
    scores = score_rows(mixture.density(), rows.X)
    owners = scores.log_joint.argmax(0)
    as_far_out = n_rows[:, None] * chdtrc(
        np.maximum(scores.n_observed, 1), scores.distances.clip(0)
    )
    strays = as_far_out.sum(0) - as_far_out[owners, np.arange(len(owners))]
    is_clear = strays < _STRAYS * np.maximum(n_distinct, 1)[owners]
    K = mixture.n_components
    n_clear, n_owned = (np.bincount(owners, w, K) for w in (is_clear * rows.counts, rows.counts))
    return n_clear >= n_owned / 2  # as is one too rare for a sample to show
