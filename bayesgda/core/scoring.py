"""Evaluate a fitted density on any number of rows, in cache-sized blocks on every core.

This runs in NumPy: a prediction is one pass, which compiling could only delay.
"""

from collections.abc import Callable

import numpy as np

from bayesgda.core.arrays import Array
from bayesgda.core.density import Density, Scores
from bayesgda.core.threads import map_threads, n_cores

_BLOCK_CELLS = 2**19  # numbers in a block's largest temporary


def map_blocks(function: Callable[[slice], Array], n_rows: int, cells_per_row: int) -> Array:
    """Fill (n_rows, ...) with ``function(rows)``, whose results have the rows on the last axis."""
    size = max(_BLOCK_CELLS // cells_per_row, min(512, max(2**21 // cells_per_row, 16)))
    first = function(slice(0, size))
    out = np.empty((n_rows, *first.shape[:-1]))
    view = out.transpose(*range(1, out.ndim), 0)
    view[..., :size] = first

    def fill(starts: range) -> None:
        for start in starts:
            view[..., start : start + size] = function(slice(start, start + size))

    starts = range(size, n_rows, size)
    n_tasks = min(len(starts), max(n_cores(), len(starts) // 32))
    map_threads(fill, [starts[task::n_tasks] for task in range(n_tasks)])
    return out


def map_scores(density: Density, X: Array, reduce: Callable[[Scores], Array]) -> Array:
    """Return ``reduce(density.score(rows))`` for all rows of X (n, d), NaN cells integrated out."""
    return map_blocks(lambda rows: reduce(score_rows(density, X[rows])), len(X), density.means.size)


def score_rows(density: Density, X: Array) -> Scores:
    """Score a block of rows (B, d); `gaps` is left out, as the rows are taken in groups."""
    x = np.asarray(X.T, np.float64, order="C" if density.is_diagonal else "K")
    if not np.isnan(x.min(initial=0.0)):
        return density.score(x)
    widths = np.isnan(x).sum(0)
    log_joint, distances = np.empty((2, len(density.means), len(X)))
    for rows, width in group_by_width(widths, len(density.means)):
        log_joint[:, rows], distances[:, rows], *_ = density.score(x[:, rows], width)
    return Scores(log_joint, distances, len(x) - widths, None)


def group_by_width(widths: Array, n_components: int) -> list[tuple[Array, int]]:
    """Group rows by their number of gaps, few enough at a time to bound the memory."""
    groups = []
    for width in map(int, np.unique(widths)):
        rows = np.flatnonzero(widths == width)
        n_parts = min(len(rows), 1 + len(rows) * n_components * width**2 // _BLOCK_CELLS)
        groups += [(part, width) for part in np.array_split(rows, n_parts)]
    return groups
