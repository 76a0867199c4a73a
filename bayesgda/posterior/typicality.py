"""How usual a new row is, under a fit's predictive distribution."""

from __future__ import annotations

import numpy as np
from jaxtyping import Float, Int

from bayesgda.backend.arrays import Array
from bayesgda.backend.trees import evenly_spaced, take
from bayesgda.core.bayes_rule import normalise
from bayesgda.core.mixture import Mixture
from bayesgda.core.prediction import Predictor
from bayesgda.posterior.posterior import average

_N_MIXTURES = 32  # of the predictive's stack; the ranks of densities need no more
_N_SIMULATED = 3000  # rows from each source, which give a p-value to about 0.01


def typicality(predictive: Mixture, X: Float[Array, "n d"], seed: int) -> Float[Array, " n"]:
    """Return ``P(p(X') <= p(x))`` for X' from the predictive, on the cells that each row has.

    Half of the simulated rows come from a Cauchy copy of the predictive, with importance weights,
    so that small p-values are resolved.
    """
    few = average(evenly_spaced(take(predictive, None), _N_MIXTURES)).flatten()
    wide = few.replace(df=np.ones_like(few.weights))
    rng = np.random.default_rng(seed)
    simulated = np.vstack([few.sample(_N_SIMULATED, rng)[0], wide.sample(_N_SIMULATED, rng)[0]])
    values = np.ones(len(X))
    for rows, columns in patterns(X):
        if not len(columns):
            continue
        own, other = Predictor(few.marginal(columns)), Predictor(wide.marginal(columns))
        heights = own.log_density(simulated[:, columns])
        weights = normalise(np.stack([heights, other.log_density(simulated[:, columns])]))[0][0]
        order = heights.argsort()
        below = weights[order].cumsum() / weights.sum()
        seen = own.log_density(X[rows][:, columns])
        values[rows] = np.interp(seen, heights[order], below, left=0.0)
    return values


def patterns(X: Float[Array, "n d"]) -> list[tuple[Int[Array, " _"], Int[Array, " _"]]]:
    """Group rows by which cells they have; return each group's rows and observed columns."""
    observed = ~np.isnan(X)
    if observed.all():
        return [(np.arange(len(X)), np.arange(X.shape[1]))]
    masks, inverse, counts = np.unique(observed, axis=0, return_inverse=True, return_counts=True)
    groups = np.split(inverse.ravel().argsort(kind="stable"), counts.cumsum()[:-1])
    return [(rows, np.flatnonzero(mask)) for rows, mask in zip(groups, masks, strict=True)]
