"""Keep wild cells from deciding where EM starts, when Student-t components will discount them."""

from __future__ import annotations

import numpy as np
from jaxtyping import Float, Int

from bayesgda.backend.arrays import Array
from bayesgda.data.bulk import WILD, Bulk
from bayesgda.data.chunk import Chunk
from bayesgda.data.dataset import Dataset

_TAIL = 0.05  # of a column's cells at each end, which are not its bulk


def fenced(rows: Chunk, groups: Int[Array, " n"]) -> Chunk:
    """Pull in each cell that lies further from its group's bulk than that is wide."""
    X, overall = np.array(rows.X), Bulk.of(Dataset(rows.X)).widths
    for group in np.unique(groups):
        X[groups == group] = _clipped(X[groups == group], WILD * overall)
    return rows._replace(X=X)


def _clipped(X: Float[np.ndarray, "n d"], if_tied: Float[Array, " d"]) -> Float[np.ndarray, "n d"]:
    """Take the width `if_tied` for a column whose bulk is one value, such as a rare flag."""
    ordered, last = np.sort(X, axis=0), (~np.isnan(X)).sum(0) - 1
    n_outside = np.minimum(np.ceil(_TAIL * last).astype(int), (last - 1) // 2).clip(0)
    low, high = np.take_along_axis(ordered, np.stack([n_outside, last - n_outside]), axis=0)
    width = np.where(high > low, high - low, if_tied)
    return np.clip(X, low - width, high + width)
