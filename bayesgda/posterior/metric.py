"""The inverse square root of a Hessian, kept in blocks where the variables are independent."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy.sparse.csgraph import connected_components

from bayesgda.backend.arrays import Array

_ONE_BLOCK = 100  # with fewer variables than this, blocks save nothing
_MOST_BLOCKS = 32  # more, and so smaller, blocks are no quicker to multiply
_LEAST_CURVATURE = 1e-6  # beside a unit diagonal, so that a flat direction gets a finite scale


class Root(NamedTuple):
    """A block-diagonal R, (P, P), with ``R R' = |H|^-1`` whatever the variables' units."""

    blocks: Float[Array, "n m m"]
    members: Int[Array, "n m"]  # the variables of each block; padding has zeros in `blocks`
    places: Int[Array, " P"]  # where each variable stands among the members

    @classmethod
    def of(cls, hessian: Array) -> Root:
        """Factorise a Hessian (P, P), or its diagonal (P,)."""
        hessian, size = np.nan_to_num(hessian), len(hessian)
        curvature = np.abs(hessian if hessian.ndim == 1 else hessian.diagonal())
        scales = np.where(curvature > 0, curvature, 1.0) ** -0.5
        if hessian.ndim == 1:
            return cls(scales[:, None, None], np.arange(size)[:, None], np.arange(size))
        groups = _independent_groups(hessian)
        m = max(map(len, groups))
        blocks, members = np.zeros((len(groups), m, m)), np.zeros((len(groups), m), int)
        places = np.empty(size, int)
        for b, group in enumerate(groups):
            own, n = scales[group], len(group)
            values, vectors = np.linalg.eigh(hessian[np.ix_(group, group)] * own * own[:, None])
            values = np.maximum(np.abs(values), _LEAST_CURVATURE)
            blocks[b, :n, :n] = own[:, None] * vectors / np.sqrt(values)
            members[b, :n], places[group] = group, b * m + np.arange(n)
        return cls(blocks, members, places)

    def times(self, vector: Float[Array, " P"]) -> Float[Array, " P"]:
        """Return ``R @ vector``."""
        return (self.blocks @ vector[self.members][..., None]).ravel()[self.places]

    def transposed(self) -> Root:
        """Return R'."""
        return self._replace(blocks=self.blocks.mT)


def _independent_groups(hessian: Float[Array, "P P"]) -> list[np.ndarray]:
    """Split the variables into groups of like size with no curvature between them."""
    n_parts, labels = connected_components(hessian != 0, directed=False)
    sizes = np.bincount(labels)
    n_groups = 1
    if len(labels) >= _ONE_BLOCK:
        n_groups = min(len(labels) // int(sizes.max()), n_parts, _MOST_BLOCKS)
    groups = [np.zeros(0, int)] * n_groups
    for part in np.argsort(-sizes, kind="stable"):
        smallest = int(np.argmin([len(group) for group in groups]))
        groups[smallest] = np.append(groups[smallest], np.flatnonzero(labels == part))
    return groups
