"""The log-likelihood of a mixture: from the moments of labelled rows, or row by row."""

from __future__ import annotations

from jaxtyping import Float, Int

from bayesgda.backend.arrays import Array, Scalar, move_axis, namespace
from bayesgda.backend.errors import require_memory
from bayesgda.backend.trees import take
from bayesgda.core.bayes_rule import normalise
from bayesgda.core.classes import restrict
from bayesgda.core.density import LOG_TWO_PI
from bayesgda.core.mixture import Mixture
from bayesgda.core.moments import Moments
from bayesgda.core.scoring import map_blocks, score_rows


def log_likelihood(mixture: Mixture, moments: Moments) -> Scalar:
    """Return ``sum_i w_i log(pi_{y_i} N(x_i | mu_{y_i}, Sigma_{y_i}))`` from the moments alone."""
    sigma, scatters = mixture.sigma, moments.scatters
    if sigma.n_matrices == 1:
        scatters = scatters.pooled()
    scatters = scatters.plus_outer(moments.means - mixture.means, moments.counts)
    constants = sigma.log_determinants + mixture.n_features * LOG_TWO_PI
    each = namespace(mixture.weights).log(mixture.weights) - constants / 2
    return moments.counts @ each - sigma.relative_trace(scatters).sum() / 2


def pointwise_log_likelihood(
    mixture: Mixture,
    X: Float[Array, "n d"],
    labels: Int[Array, " n"] | None,
    component_class: Int[Array, " K"],
) -> Float[Array, "*batch n"]:
    """Return ``log p(x, y)``, or ``log p(x)`` without a label, under each mixture of a stack."""
    require_memory("The log-likelihood of each row", *mixture.weights.shape[:-1], len(X))
    density = mixture.density()

    def block(rows: slice) -> Array:
        log_joint = score_rows(density, X[rows]).log_joint.reshape(*mixture.weights.shape, -1)
        log_joint = restrict(log_joint, take(labels, rows), component_class)
        return normalise(move_axis(log_joint, -2, 0))[1]

    return move_axis(map_blocks(block, len(X), density.means.size), 0, -1)
