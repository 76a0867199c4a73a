"""Evaluate a density on any number of rows, in cache-sized blocks on every core.

This runs in NumPy unless something is traced: a prediction is one pass, which compiling could only
delay.
"""

from __future__ import annotations

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from bayesgda.backend.arrays import Array, move_axis, namespace
from bayesgda.backend.errors import require_memory
from bayesgda.backend.threads import map_threads, n_cores
from bayesgda.core.bayes_rule import normalise_with
from bayesgda.core.density import Density, Scores

_BLOCK_CELLS = 2**19  # numbers in a block's largest temporary, which then stays in the cache
_FULL_SPEED_ROWS = 512  # matrix products need this many rows, even if they spill from the cache,
_MOST_CELLS = 2**21  # but not past this many numbers,
_FEWEST_ROWS = 16  # nor so few rows that Python's overhead shows
_BLOCKS_A_TASK = 32  # so that Ctrl-C is never far away


def map_blocks(function: Callable[[slice], Array], n_rows: int, cells_per_row: int) -> Array:
    """Fill (n_rows, ...) with ``function(rows)``, whose results have the rows on the last axis."""
    least = min(_FULL_SPEED_ROWS, max(_MOST_CELLS // cells_per_row, _FEWEST_ROWS))
    size = max(_BLOCK_CELLS // cells_per_row, least)
    first = function(slice(0, size))
    out = np.empty((n_rows, *first.shape[:-1]))
    view = out.transpose(*range(1, out.ndim), 0)
    view[..., :size] = first
    if n_rows <= size:
        return out

    def fill(starts: range) -> None:
        for start in starts:
            view[..., start : start + size] = function(slice(start, start + size))

    starts = range(size, n_rows, size)
    n_tasks = min(len(starts), max(n_cores(), len(starts) // _BLOCKS_A_TASK))
    map_threads(fill, [starts[task::n_tasks] for task in range(n_tasks)])
    return out


def score_rows(density: Density, X: Array) -> Scores:
    """Score a block of rows (B, d); `gaps` is left out, as the rows are taken in groups."""
    x = np.asarray(X.T, np.float64, order="C" if density.is_diagonal else "K")
    if not np.isnan(x.min(initial=0.0)):
        return density.score(x)
    widths = np.isnan(x).sum(0)
    log_joint, distances = np.empty((2, len(density.means), len(X)))
    for rows, width in group_by_width(widths, len(density.means)):
        scores = density.score(x[:, rows], width)
        log_joint[:, rows], distances[:, rows] = scores.log_joint, scores.distances
    return Scores(log_joint, distances, len(x) - widths)


def score_traced(
    density: Density, X: Float[Array, "n d"], width: int | None = None
) -> Float[Array, "K n"]:
    """Return ``log(pi_k p_k(x))`` where the rows or the density are traced.

    Any gaps are integrated out. `width` is the most that a row has, if that is known.
    """
    if width is None and isinstance(X, np.ndarray):
        width = int(np.isnan(X).sum(1).max(initial=0))
    if width is not None:
        return density.score(X.T, width).log_joint
    # How many cells are missing is not known until the program runs.
    density = jax.tree.map(jnp.asarray, density)
    return jax.lax.cond(
        jnp.isnan(X).any(),
        lambda x: density.score(x, len(x)).log_joint,
        lambda x: density.score(jnp.nan_to_num(x, posinf=np.inf, neginf=-np.inf)).log_joint,
        X.T,
    )


def log_densities(
    density: Density, weights: Float[Array, "*batch K"], X: Float[Array, "n d"]
) -> Float[Array, "*batch n"]:
    """Return ``log p(x)`` under each of a stack of mixtures, whose components are in `density`."""
    xp, components = namespace(X, weights, *jax.tree.leaves(density)), density.unweighted()

    def mix(log_components: Array) -> Array:
        by_mixture = log_components.reshape(*weights.shape, log_components.shape[-1])
        odds = move_axis(weights, -1, 0)[..., None]
        return normalise_with(odds, move_axis(by_mixture, -2, 0))[1]

    if xp is not np:
        return mix(score_traced(components, X))
    require_memory("The densities of the rows", *weights.shape[:-1], len(X))
    values = map_blocks(
        lambda rows: mix(score_rows(components, X[rows]).log_joint), len(X), density.means.size
    )
    return move_axis(values, 0, -1)


def group_by_width(widths: Int[Array, " n"], n_components: int) -> list[tuple[Array, int]]:
    """Group rows by their number of gaps, few enough at a time to bound the memory."""
    groups: list[tuple[Array, int]] = []
    for width in map(int, np.unique(widths)):
        rows = np.flatnonzero(widths == width)
        n_parts = min(len(rows), 1 + len(rows) * n_components * width**2 // _BLOCK_CELLS)
        groups += [(part, width) for part in np.array_split(rows, n_parts)]
    return groups
