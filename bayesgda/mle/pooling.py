"""The covariance within components, made invertible without blurring what the rows show."""

from __future__ import annotations

import numpy as np
from jaxtyping import Float

from bayesgda.backend.arrays import Array
from bayesgda.core.moments import Moments
from bayesgda.core.scatter import Scatter
from bayesgda.core.structures import Structure
from bayesgda.mle.enough_rows import RowsNeeded
from bayesgda.mle.labelled import SINGULAR


def pooled_covariance(
    moments: Moments, variances: Float[Array, " d"], complete_share: float = 1.0
) -> Scatter:
    """Return the pooled covariance, with its diagonal raised to the positive `variances`.

    With rows to spare it follows any linear map of the columns. Otherwise uncorrelated rows make
    up the shortfall: even one would swamp the narrow directions of strongly correlated columns.
    Only the `complete_share` of rows counts, as one with a gap cannot keep the rest off a plane.
    """
    if moments.layout.is_diagonal:
        return moments.layout.of_diagonal(variances[None])
    n, d = moments.counts.sum(), len(variances)
    pooled = (
        moments.scatters.pooled().over(n[None]).plus_diagonal(variances - moments.within()[None])
    )
    n_free = complete_share * n - np.count_nonzero(moments.counts)
    n_added = max(RowsNeeded.of(Structure(*"VVV"), d).to_trust - n_free, 0)
    if np.linalg.eigvalsh(pooled.in_units(variances**-0.5).matrices).min() < SINGULAR:
        n_added = max(n_added, 1)
    return pooled.towards(variances[None], np.array([n_added / (n + n_added)]))
