"""The distribution function of a one-dimensional mixture, and its inverse."""

import jax
import jax.numpy as jnp
import numpy as np

from bayesgda.core.arrays import Array, namespace, special
from bayesgda.core.density import Density, normalise

_BISECTIONS = 80


def mixture_cdf(weights: Array, means: Array, scales: Array, df: Array, x: Array) -> Array:
    """Return ``sum_k weights_k F((x - means_k) / scales_k)``; F is normal, or t on `df`."""
    xp = namespace(weights, means, scales, df, x)
    z = (x[..., None] - means) / scales
    if df is None:
        return special(xp).ndtr(z) @ weights
    tail = special(xp).betainc(df / 2, 0.5, df / (df + z**2)) / 2
    return xp.where(z < 0, tail, 1 - tail) @ weights


def mixture_quantile(weights: Array, means: Array, scales: Array, df: Array, q: Array) -> Array:
    """Invert `mixture_cdf` by bisection on an asinh scale, which reaches any tail."""
    if namespace(q) is np and not np.all((q >= 0) & (q <= 1)):
        raise ValueError("Quantile levels must lie in [0, 1].")
    xp = namespace(weights, means, scales, df, q)
    centre, unit = weights @ means, scales.min()

    def halve(step: Array, position: Array) -> Array:
        below = mixture_cdf(weights, means, scales, df, centre + unit * xp.sinh(position)) < q
        return position + xp.where(below, 40.0, -40.0) * 0.5**step

    position = xp.zeros_like(q * centre)
    if xp is np:
        for step in range(_BISECTIONS):
            position = halve(step, position)
        x = centre + unit * np.sinh(position)
    else:
        x = centre + unit * jnp.sinh(jax.lax.fori_loop(0, _BISECTIONS, halve, position))
        x = jax.lax.stop_gradient(x)
        # A Newton step of length zero carries the implicit derivative.
        scores = Density.of(weights, means[:, None], scales[:, None], df).score(x.reshape(1, -1))
        height = jax.lax.stop_gradient(jnp.exp(normalise(scores.log_joint)[1])).reshape(x.shape)
        miss = q - mixture_cdf(weights, means, scales, df, x)
        x += (miss - jax.lax.stop_gradient(miss)) / jnp.where(height > 0, height, 1.0)
    return xp.where(q == 0, -np.inf, xp.where(q == 1, np.inf, x))[()]
