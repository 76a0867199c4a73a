"""From log-scores to probabilities, along the first axis, without overflow."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from bayesgda.backend.arrays import Array, namespace


def normalise(
    log_joint: Float[Array, " K *rows"],
) -> tuple[Float[Array, " K *rows"], Float[Array, " *rows"]]:
    """Return the probabilities ``p(k | x)``, and ``log p(x)``."""
    xp = namespace(log_joint)
    top = log_joint.max(0)
    relative = xp.exp(log_joint - top)
    total = relative.sum(0)
    log_total = np.log(total) if xp is np else _moderate_log(total)
    return relative * (1 / total), top + log_total


def normalise_with(
    weights: Float[Array, " K *#rows"], log_densities: Float[Array, " K *rows"]
) -> tuple[Float[Array, " K *rows"], Float[Array, " *rows"]]:
    """Do as `normalise` without the log of the weights, so that a zero has its derivative."""
    xp = namespace(weights, log_densities)
    top = xp.where(weights > 0, log_densities, -np.inf).max(0)
    if xp is not np:
        top = jax.lax.stop_gradient(top)
    # A component of weight zero may be far denser than the others, but must not overflow.
    most = np.log(np.finfo(log_densities.dtype).max) / 2
    joint = weights * xp.exp(xp.minimum(log_densities - top, most))
    total = joint.sum(0)
    return joint / total, top + xp.log(total)


def log_normalise(log_joint: Float[Array, " K *rows"]) -> Float[Array, " K *rows"]:
    """Return ``log p(k | x)``, accurate near both 0 and 1."""
    relative = log_joint - log_joint.max(0)
    is_leading = relative == 0
    others = np.exp(relative, where=~is_leading, out=np.zeros_like(relative)).sum(0)
    return relative - np.log1p(others + (is_leading.sum(0) - 1))


def normalise_in_place(log_joint: Float[Array, " K *rows"]) -> Float[Array, " K *rows"]:
    """Overwrite scores with ``p(k | x)``, which on few features halves a prediction's time."""
    assert isinstance(log_joint, np.ndarray)
    log_joint -= log_joint.max(0)
    np.exp(log_joint, out=log_joint)
    log_joint *= 1 / log_joint.sum(0)
    return log_joint


def log_sum(values: Float[Array, " K *rows"]) -> Float[Array, " *rows"]:
    """Return ``log sum_k exp(values_k)``, which is -inf if all of them are."""
    top = np.maximum(values.max(0), np.finfo(float).min)
    return top + np.log(np.exp(values - top).sum(0))


def _moderate_log(values: Array) -> Array:
    """Refine a float32 log, as XLA takes float64 logs one at a time but has a vectorised exp."""
    rough = jax.lax.stop_gradient(jnp.log(values.astype(jnp.float32)).astype(values.dtype))
    error = values * jnp.exp(-rough) - 1
    return rough + error * (1 - error * (1 / 2 - error / 3))
