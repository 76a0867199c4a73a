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
from bayesgda.priors.conjugate import Conjugate

_LEAST_RATIO = 1e-12  # of determinants, below which only rounding error is left
ALL_OF_IT = 1 - 1e-9  # a share of a class's weight that is the whole, but for rounding


def can_leave_out(removed: Float[Array, " n"], totals: Float[Array, " n"]) -> Bool[Array, " n"]:
    """Mark the rows whose class, of weight `totals`, has some left without them."""
    return removed < ALL_OF_IT * totals


class Downdate(NamedTuple):
    """A row's squared distance under a scale that has lost ``c e e'``, and the fall in its size."""

    distances: Array
    ratio: Array  # of the new determinant to the old

    @classmethod
    def of(cls, offset: Array, cross_squared: Array, residual: Array, c: Array) -> Downdate:
        """Take the forms ``o' P o``, ``(o' P e)^2`` and ``e' P e``, under the inverse scale P.

        Here o is the row's offset from the mean at which it is scored.
        """
        ratio = np.maximum(1 - c * residual, _LEAST_RATIO)
        return cls(offset + c / ratio * cross_squared, ratio)

    def log_density(
        self, log_det: Array, tail_df: Array, strength: Array, left: Array, d: int
    ) -> Array:
        """Return the Student-t log-density, once a mean's `strength` has fallen to `left`.

        `log_det` and `tail_df` are those of the new scale.
        """
        size = (1 + 1 / left) / tail_df
        distances = self.distances * (strength / left) ** 2 / size
        return log_student(distances, tail_df, d) - (log_det + d * np.log(size)) / 2


class LeftOut(NamedTuple):
    """What a posterior says of each of its n rows, without that row."""

    log_joint: Float[Array, "K n"]  # log p(x, k)
    weights: Float[Array, "K n"]  # p(k)
    ratio: Float[Array, " n"]  # the least share of a scale that is left; digits are lost near 0


def leave_out(
    posterior: Conjugate,
    X: Float[Array, "n d"],
    labels: Int[Array, " n"],
    removed: Float[Array, " n"],
) -> LeftOut:
    """Score each row of a posterior's data, once the weight `removed` of it is taken out."""
    (concentration, mean, strength), scale = posterior.location, posterior.root()
    own = (np.arange(len(mean))[:, None] == labels) * removed
    lost = np.broadcast_to(removed, own.shape) if posterior.shared else own
    c = lost / (1 - removed / strength[labels])
    tail_df = posterior.tail_df[:, None] - posterior.df_per_row * lost
    before, left = strength[:, None], strength[:, None] - own
    offsets = scale.whiten(X.T - mean[:, :, None])
    residuals = scale.whiten((X - mean[labels]).T[None])

    if posterior.form == "diagonal":  # d problems in one dimension
        squares = offsets**2, (offsets * residuals) ** 2, residuals**2
        downdate = Downdate.of(*squares, c[:, None])
        log_det = 2 * np.log(scale.pivots)[..., None] + np.log(downdate.ratio)
        cells = downdate.log_density(log_det, tail_df[:, None], before[:, None], left[:, None], 1)
        log_density, ratio = cells.sum(1), downdate.ratio.min((0, 1))
    else:
        offset, residual = (offsets**2).sum(1), (residuals**2).sum(1)
        if posterior.form == "full":
            downdate = Downdate.of(offset, (offsets * residuals).sum(1) ** 2, residual, c)
        else:  # a scalar shrinks in every direction as it would along e
            downdate = Downdate.of(offset, offset * residual, residual, c)
        log_det = scale.log_determinants[:, None] + posterior.df_per_row * np.log(downdate.ratio)
        log_density = downdate.log_density(log_det, tail_df, before, left, X.shape[1])
        ratio = downdate.ratio.min(0)

    weights = (concentration[:, None] - own) / (concentration.sum() - removed)
    return LeftOut(np.log(weights) + log_density, weights, ratio)
