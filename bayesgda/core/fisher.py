"""Fisher's discriminant directions."""

import numpy as np

from bayesgda.core.arrays import Array
from bayesgda.core.linalg import invert_lower
from bayesgda.core.mixture import Mixture


def fisher_directions(mixture: Mixture) -> tuple[Array, Array]:
    """Return the directions (d, min(K, d)) that best separate the means, and their shares.

    They maximise ``v' B v / v' W v`` in turn, with ``v' W v = 1``, where B is the covariance of
    the means and W the mean of the covariances. The outermost mean lies on the positive side.
    """
    within = np.tensordot(mixture.weights, mixture.covariances, 1)
    whiten = invert_lower(np.linalg.cholesky(within))
    spread = np.sqrt(mixture.weights)[:, None] * (mixture.means - mixture.mean) @ whiten.T
    positions, roots, axes = np.linalg.svd(spread, full_matrices=False)
    signs = np.sign(positions[np.abs(positions).round(9).argmax(0), np.arange(len(roots))])
    return whiten.T @ axes.T * signs, roots**2 / max((roots**2).sum(), 1e-300)
