"""A conjugate posterior's predictive density at one of its own rows, with that row left out.

Removing weight w of a row with residual ``e = x - m_y`` lowers its class's strength to
``kappa' = kappa - w``, moves that mean so that the residual becomes ``e kappa / kappa'``, and takes
``c e e'``, with ``c = w kappa / kappa'``, from every scale that the class contributes to. By
Sherman and Morrison's formula, the new distances and determinants need no new factorisation.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from bayesgda.backend.arrays import Array
from bayesgda.core.density import log_student
from bayesgda.priors.conjugate import Conjugate, with_tails

_LEAST_RATIO = 1e-12  # of determinants, below which only rounding error is left
ALL_OF_IT = 1 - 1e-9  # a share of a class's weight that is the whole, but for rounding


def can_leave_out(removed: Float[Array, " n"], totals: Float[Array, " n"]) -> Bool[Array, " n"]:
    """Mark the rows whose class, of weight `totals`, has some left without them."""
    return removed < ALL_OF_IT * totals


class LeftOut(NamedTuple):
    """What a posterior says of each of its n rows, without that row: a Student-t for each class.

    Under the diagonal form there is one for each column, and otherwise that axis has length 1.
    """

    distances: Float[Array, "K _ n"]
    log_determinants: Float[Array, "K _ n"]
    tail_df: Float[Array, "K 1 n"]
    dimension: int
    weights: Float[Array, "K n"]  # p(k)
    ratio: Float[Array, " n"]  # the least share of a scale that is left; digits are lost near 0

    def log_density(self, df: float = np.inf) -> Float[Array, "K n"]:
        """Return ``log p_k(x)``, with tails as in `Conjugate.predictive`."""
        heights = log_student(self.distances, with_tails(self.tail_df, df), self.dimension)
        return (heights - self.log_determinants / 2).sum(1)

    @property
    def log_joint(self) -> Float[Array, "K n"]:
        """``log p(x, k)``."""
        return np.log(self.weights) + self.log_density()


def leave_out(
    posterior: Conjugate,
    X: Float[Array, "n d"],
    labels: Int[Array, " n"],
    removed: Float[Array, " n"],
    pooling: float = 0.0,
) -> LeftOut:
    """Score each row of a posterior's data, once the weight `removed` of it is taken out.

    `pooling` is the share of a row that counts towards the other classes' scales.
    """
    (concentration, mean, strength), scale = posterior.location, posterior.root()
    own = (np.arange(len(mean))[:, None] == labels) * removed
    lost = (own + (1.0 if posterior.shared else pooling) * (removed - own))[:, None]
    c = lost / (1 - removed / strength[labels])
    whiten = scale.whitener()
    offsets = whiten(X.T - mean[:, :, None])
    residuals = offsets + whiten(mean[:, :, None] - mean.T)[:, :, labels]

    # The forms o'Po, e'Pe and (o'Pe)^2 under the inverse scale P, for offsets o from each mean.
    log_det: Array
    if posterior.form == "diagonal":  # d problems in one dimension
        offset, residual, dimension = offsets**2, residuals**2, 1
        log_det = 2 * np.log(scale.pivots)[..., None]
    else:
        offset, residual, dimension = _dot(offsets, offsets), _dot(residuals, residuals), X.shape[1]
        log_det = scale.log_determinants[:, None, None]
    # A scalar shrinks in every direction as it would along e.
    cross = _dot(offsets, residuals) ** 2 if posterior.form == "full" else offset * residual
    ratio = np.maximum(1 - c * residual, _LEAST_RATIO)

    tail_df = posterior.tail_df[:, None, None] - posterior.df_per_row * lost
    before, left = strength[:, None, None], (strength[:, None] - own)[:, None]
    size = (1 + 1 / left) / tail_df
    return LeftOut(
        distances=(offset + c / ratio * cross) * (before / left) ** 2 / size,
        log_determinants=log_det + posterior.df_per_row * np.log(ratio) + dimension * np.log(size),
        tail_df=tail_df,
        dimension=dimension,
        weights=(concentration[:, None] - own) / (concentration.sum() - removed),
        ratio=ratio.min((0, 1)),
    )


def _dot(a: Float[Array, "K d n"], b: Float[Array, "K d n"]) -> Float[Array, "K 1 n"]:
    return np.einsum("kdn,kdn->kn", a, b)[:, None]
