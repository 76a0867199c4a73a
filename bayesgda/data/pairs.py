"""Find the pairs of columns that no row shows together, whose covariance the data cannot give."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from bayesgda.backend.arrays import Array
from bayesgda.core.structures import Structure
from bayesgda.data.chunk import Chunk
from bayesgda.data.schema import Schema
from bayesgda.data.training import TrainingData

_MOST_NAMED = 4  # pairs, as two blocks of columns may make thousands


class UnseenPairs(NamedTuple):
    """How many such pairs there are, and the first few: a class or -1, and two features."""

    n_pairs: int
    first: Int[Array, "named 3"]

    def describe(self, schema: Schema) -> str:
        """List them in the user's names."""
        parts = []
        for label, *features in self.first.tolist():
            one, other = schema.identify(features)
            where = "" if label < 0 else f" in class {schema.class_names[label]!r}"
            parts.append(f"{one!r} and {other!r}{where}")
        if self.n_pairs > len(parts):
            parts.append(f"and {self.n_pairs - len(parts)} more")
        return "; ".join(parts)


def unseen_pairs(training: TrainingData, structure: Structure) -> UnseenPairs | None:
    """Return the pairs whose covariance a structure would estimate from no rows, if any."""
    rows = training.rows
    if not rows.has_gaps or structure.is_diagonal:
        return None
    n_groups = 1
    if structure.orientation == "V":  # each class then has correlations of its own
        n_groups = max(len(training.schema.class_names), 1)
    is_seen = np.logical_or.reduce(rows.map(partial(_seen_together, n_groups)))
    is_unseen = np.triu(~is_seen, k=1)
    nowhere = is_unseen.all(0)
    pairs = np.argwhere(np.concatenate([nowhere[None], is_unseen & ~nowhere]))
    pairs[:, 0] -= 1  # so that a pair unseen in every class has -1
    return UnseenPairs(len(pairs), pairs[:_MOST_NAMED].copy()) if len(pairs) else None


def _seen_together(n_groups: int, chunk: Chunk) -> Bool[Array, "groups d d"]:
    """A row without a label may be of any class, so it counts for each."""
    observed, labels = ~np.isnan(chunk.X), chunk.classes
    is_seen = np.ones((n_groups, observed.shape[1], observed.shape[1]), bool)
    for group in range(n_groups):
        own = observed if n_groups == 1 else observed[(labels == group) | (labels < 0)]
        if not own.all(1).any():  # one complete row settles it
            is_seen[group] = own.T.astype(np.float32) @ own.astype(np.float32) > 0
    return is_seen
