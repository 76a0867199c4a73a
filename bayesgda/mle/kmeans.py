"""Just enough k-means to start EM."""

from __future__ import annotations

import numpy as np
from jaxtyping import Bool, Float, Int

from bayesgda.backend.arrays import Array, safe_divide
from bayesgda.mle.labelled import SINGULAR

_LLOYD_STEPS = 8  # EM does the rest


def kmeans(
    z: Float[Array, "n d"], weights: Float[Array, " n"], size: int, rng: np.random.Generator
) -> Int[Array, " n"]:
    """Partition rows by a few steps of k-means, from well-spread seeds."""
    return lloyd(z, weights, nearest(z, _spread_seeds(z, weights, size, rng)))


def nearest(z: Float[Array, "n d"], centres: Float[Array, "K d"]) -> Int[Array, " n"]:
    """Return the nearest centre of each row."""
    return (z @ centres.T - (centres**2).sum(1) / 2).argmax(1)


def lloyd(
    z: Float[Array, "n d"],
    weights: Float[Array, " n"],
    labels: Int[Array, " n"],
    movable: Bool[Array, " n"] | bool = True,
    n_steps: int = _LLOYD_STEPS,
) -> Int[Array, " n"]:
    """Take Lloyd's steps, in which only the `movable` rows change groups."""
    groups = np.arange(int(labels.max()) + 1)[:, None]
    for _ in range(n_steps):
        members = (labels == groups) * weights
        totals = members.sum(1, keepdims=True)
        if not totals.all():
            break
        moved = np.where(movable, nearest(z, members @ z / totals), labels)
        if (moved == labels).all():
            break
        labels = moved
    return labels


def adaptive_lloyd(
    z: Float[Array, "n d"], weights: Float[Array, " n"], labels: Int[Array, " n"]
) -> Int[Array, " n"]:
    """Take Lloyd's steps on sphered rows, with distances in units of the spread within groups.

    That lowers the determinant of the scatter within them (Friedman and Rubin, 1967).
    """
    for _ in range(_LLOYD_STEPS):
        members = (labels == np.arange(int(labels.max()) + 1)[:, None]) * weights
        residuals = z - safe_divide(members @ z, members.sum(1, keepdims=True))[labels]
        variances, axes = np.linalg.eigh((residuals.T * weights) @ residuals / weights.sum())
        if variances[0] < SINGULAR:
            break
        labels, before = lloyd(z @ (axes / np.sqrt(variances)), weights, labels), labels
        if (labels == before).all():
            break
    return labels


def _spread_seeds(
    z: Float[Array, "n d"], weights: Float[Array, " n"], size: int, rng: np.random.Generator
) -> Float[Array, "K d"]:
    """Choose centres by greedy k-means++ (Arthur and Vassilvitskii, 2007)."""
    norms, gaps, chosen = (z**2).sum(1), np.full(len(z), np.inf), []
    n_tries = 2 + int(np.log(size))  # as in their own program
    for k in range(size):
        odds = (weights * gaps if k else weights).cumsum()
        tries = odds.searchsorted(odds[-1] * rng.random(n_tries if k else 1))
        options = np.clip(norms[tries, None] + norms - 2 * z[tries] @ z.T, 0, gaps)
        best = (options @ weights).argmin()
        gaps = options[best]
        chosen.append(tries[best])
    return z[np.array(chosen)]
