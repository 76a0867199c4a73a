"""Fisher's discriminant directions."""

from __future__ import annotations

import numpy as np
from jaxtyping import Float

from bayesgda.backend.arrays import Array, safe_divide
from bayesgda.core.covariance import Covariance
from bayesgda.core.mixture import Mixture

_TIE_DECIMALS = 9  # of means that are equally far out but for rounding, the first sets the sign


def fisher_directions(mixture: Mixture) -> tuple[Float[Array, "d m"], Float[Array, " m"]]:
    """Return the ``min(K, d)`` directions that best separate the means, and their shares.

    They maximise ``v' B v / v' W v`` in turn, with ``v' W v = 1``, where B is the covariance of
    the means and W the mean of the covariances. The outermost mean lies on the positive side.
    """
    within = Covariance.of(mixture.sigma.scatter().total(mixture.weights))
    spread = np.sqrt(mixture.weights)[:, None] * (mixture.means - mixture.mean)
    whitened = within.whiten(spread.T[None])[0].T
    positions, roots, axes = np.linalg.svd(whitened, full_matrices=False)
    outermost = np.abs(positions).round(_TIE_DECIMALS).argmax(0)
    signs = np.sign(positions[outermost, np.arange(len(roots))])
    return within.unwhiten_slopes(axes.T[None])[0] * signs, safe_divide(roots**2, (roots**2).sum())
