"""What an E-step hands to the next M-step, and how to measure a change in it."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.special import digamma

from bayesgda.backend.arrays import Array, Scalar, safe_divide
from bayesgda.core.moments import Moments

DF_RANGE = 1.0, 200.0  # from the Cauchy to what no usual sample can tell from a Gaussian
_DF_STEPS = 12  # of a fixed-point iteration that gains about a digit each


class Expectations(NamedTuple):
    """The expected moments, and the log of the degrees of freedom; None for Gaussians."""

    moments: Moments
    log_df: Array | None

    def size(self, at: Moments) -> Array:
        """Measure a difference of moments, as the Fisher information `at` a fit would.

        That is in each component's own units, so no column or component dominates.
        """
        change = self.moments
        precisions = safe_divide(at.counts[:, None], at.squares + at.within())
        growth = safe_divide(change.counts, at.counts)
        reshaping = (change.scatters - at.scatters.times(growth)).values
        spread = at.layout(reshaping**2).in_units(precisions).over(2 * at.counts)
        size = (change.counts * growth + at.counts * (change.means**2 * precisions).sum(-1)).sum()
        return size + spread.values.sum()


def solve_df(tail: Scalar) -> Array:
    """Solve ``log(df/2) - digamma(df/2) = tail`` (Peel and McLachlan, 2000)."""

    def refine(_: Array, half: Array) -> Array:
        return half * (jnp.log(half) - digamma(half)) / tail

    return jnp.clip(2 * jax.lax.fori_loop(0, _DF_STEPS, refine, 0.5 / tail), *DF_RANGE)
