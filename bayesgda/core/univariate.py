"""The distribution function of a one-dimensional mixture, and its inverse."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from bayesgda.backend.arrays import Array, Scalar, namespace, special

_FIRST_STEP = 40.0  # on an asinh scale, so the search reaches 1e34 standard deviations
_BISECTIONS = 80  # which leave less than one rounding error of that


class Univariate(NamedTuple):
    """The components of one-dimensional mixtures. Leading axes broadcast against the points."""

    weights: Float[Array, "*batch K"]
    means: Float[Array, "*batch K"]
    scales: Float[Array, "*batch K"]
    df: Float[Array, "*batch K"] | None

    def cdf(self, x: Array) -> Array:
        """Return ``sum_k weights_k F((x - means_k) / scales_k)``; F is normal, or t on `df`."""
        xp = namespace(*self, x)
        z = (x[..., None] - self.means) / self.scales
        if self.df is None:
            return (special(xp).ndtr(z) * self.weights).sum(-1)
        tail = special(xp).betainc(self.df / 2, 0.5, self.df / (self.df + z**2)) / 2
        return (xp.where(z < 0, tail, 1 - tail) * self.weights).sum(-1)

    def quantile(self, q: Array) -> Array:
        """Invert `cdf` by bisection on an asinh scale, which reaches any tail."""
        if namespace(q) is np and not np.all((q >= 0) & (q <= 1)):
            raise ValueError("Quantile levels must lie in [0, 1].")
        xp = namespace(*self, q)
        centre, unit = (self.weights * self.means).sum(-1), self.scales.min(-1)

        def halve(step: Scalar, position: Array) -> Array:
            is_below = self.cdf(centre + unit * xp.sinh(position)) < q
            return position + xp.where(is_below, _FIRST_STEP, -_FIRST_STEP) * 0.5**step

        position = xp.zeros_like(q * centre)
        if xp is np:
            for step in range(_BISECTIONS):
                position = halve(step, position)
            x = centre + unit * np.sinh(position)
        else:
            position = jax.lax.fori_loop(0, _BISECTIONS, halve, position)
            x = self._with_derivative(centre + unit * jnp.sinh(position), q)
        return xp.where(q == 0, -np.inf, xp.where(q == 1, np.inf, x))[()]

    def _with_derivative(self, x: Array, q: Array) -> Array:
        """Take a Newton step of length zero, which carries the quantile's implicit derivative."""
        x = jax.lax.stop_gradient(x)
        fixed = jax.lax.stop_gradient(self)
        density = jax.jvp(fixed.cdf, (x,), (jnp.ones_like(x),))[1]
        miss = q - self.cdf(x)
        return x + (miss - jax.lax.stop_gradient(miss)) / jnp.where(density > 0, density, 1.0)
