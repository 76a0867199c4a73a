"""What a posterior says of how rows group, whatever the components are called."""

from __future__ import annotations

import numpy as np
from jaxtyping import Float

from bayesgda.backend.arrays import Array
from bayesgda.backend.errors import require_memory
from bayesgda.backend.trees import evenly_spaced, take
from bayesgda.core.prediction import Predictor
from bayesgda.fitted.model import FittedModel

_N_DRAWS = 400  # which give each probability to within 0.025


def co_clustering(model: FittedModel, X: Float[Array, "n d"]) -> Float[Array, "n n"]:
    """Return ``E[sum_k p(k | x_i, theta) p(k | x_j, theta)]`` for each pair of rows."""
    require_memory("The co-clustering matrix", len(X), len(X))
    draws = evenly_spaced(take(model.density.stacked, None), _N_DRAWS)
    together = np.zeros((len(X), len(X)))
    for s, weights in enumerate(draws.weights):
        proba = Predictor(take(draws, s).select(np.flatnonzero(weights))).proba(X)
        together += proba @ proba.T
    together /= len(draws.weights)
    np.fill_diagonal(together, 1.0)
    return together
