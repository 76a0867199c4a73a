"""The ``shrinkage`` option: moving each covariance part of the way to its diagonal."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from bayesgda.backend.arrays import Array, namespace, safe_divide
from bayesgda.core.moments import Moments
from bayesgda.core.specification import Specification

_NO_SPREAD = 1e-20  # a class's share of the pooled variance that is only rounding error


class Shrinkage(NamedTuple):
    """How far to shrink each component, and the variance for any column that is flat in it."""

    amount: Float[Array, "*batch K"]
    fallback: Float[Array, "*batch K d"]

    @classmethod
    def of(cls, spec: Specification, moments: Moments) -> Shrinkage | None:
        """Return the shrinkage that a model asks for, given the moments of its classes."""
        if spec.shrinkage is None:
            return None
        structure = spec.structure
        if spec.shrinkage == "auto":
            has_one_form = structure.axes == "implicit" and structure.shape == "E"
            amount = oracle_approximating(moments, pooled=has_one_form)
        else:
            amount = np.full_like(moments.counts, spec.shrinkage)
        pooled = moments.within()[..., None, :]
        is_flat = moments.squares <= _NO_SPREAD * moments.counts[..., None] * pooled
        needs_fallback = is_flat & (not structure.is_shared)
        return cls(amount, np.where(needs_fallback, pooled, 0.0))

    def apply(self, moments: Moments) -> Moments:
        """Multiply the correlations by ``1 - amount``."""
        target, amount = moments.squares, self.amount
        if moments.is_pooled:
            amount = amount[..., :1]
        else:
            xp = namespace(target, amount)
            target = xp.maximum(target, moments.counts[..., None] * self.fallback)
        return moments._replace(scatters=moments.scatters.towards(target, amount))


def shrunk(spec: Specification, moments: Moments) -> Moments:
    """Return the moments after any shrinkage that the model asks for."""
    shrinkage = Shrinkage.of(spec, moments)
    return moments if shrinkage is None else shrinkage.apply(moments)


def oracle_approximating(moments: Moments, pooled: bool) -> Float[Array, "*batch K"]:
    """Return the oracle-approximating shrinkage of the correlation matrices R.

    ``min(1, ((1 - 2/d) tr(R^2) + d^2) / ((m + 1 - 2/d) (tr(R^2) - d)))`` on m degrees of freedom
    (Chen, Wiesel, Eldar and Hero, 2010), for each component or for their pooled scatter.
    """
    if moments.layout.is_diagonal:
        return np.ones_like(moments.counts)
    scatters, df = moments.scatters, np.maximum(moments.counts - 1, 0)
    if pooled:
        scatters, df = scatters.pooled(), df.sum(-1, keepdims=True)
    d = moments.means.shape[-1]
    correlations = safe_divide(
        scatters.matrices, scatters.outer(np.sqrt(scatters.diagonal)).matrices
    )
    excess = ((correlations * (1 - np.eye(d))) ** 2).sum((-2, -1))  # tr(R^2) - d
    top, bottom = (1 - 2 / d) * (excess + d) + d**2, (df + 1 - 2 / d) * excess
    amount = np.where((bottom > top) & (df > 1), safe_divide(top, bottom), 1.0)
    return np.broadcast_to(amount, moments.counts.shape)
