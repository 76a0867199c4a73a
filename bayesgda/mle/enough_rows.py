"""How many distinct rows a component needs. Every such rule derives from `RowsNeeded`."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from bayesgda.backend.arrays import Array
from bayesgda.backend.errors import DegenerateFitError, require_memory
from bayesgda.core.specification import Specification
from bayesgda.core.structures import Structure
from bayesgda.data.dataset import class_totals
from bayesgda.data.training import TrainingData

_QUICK_LOOK = 50  # rows beyond four a component, which settle the question for most tables
_LONG_LOOK = 100_000


class RowsNeeded(NamedTuple):
    """Three thresholds on the distinct rows in one component."""

    to_estimate: int  # below this, its own parameters have no maximum

    @classmethod
    def of(cls, structure: Structure, n_features: int) -> RowsNeeded:
        """One row gives a mean, two give variances, and d + 1 a shape or orientation."""
        if structure.is_shared:
            return cls(1)
        has_own_form = "V" in (structure.shape, structure.orientation)
        return cls(n_features + 1 if has_own_form and not structure.is_diagonal else 2)

    @property
    def to_win(self) -> int:
        """To win a search: one to spare, and never fewer than three, as any pair fits exactly."""
        return max(self.to_estimate + 1, 3)

    @property
    def to_trust(self) -> int:
        """Below this, chance often lines up rows into a very narrow component."""
        return 2 * self.to_estimate + 4


def falls_short(support: Array | float, needed: int) -> Array:
    """Whether a component's rows, of which it has fractional shares, round to too few."""
    return np.asarray(support < needed - 0.5)


def require_rows(training: TrainingData, spec: Specification) -> None:
    """Refuse more components than memory allows, or than a class has distinct rows."""
    rows, schema = training.rows, training.schema
    shape = spec.structure.layout.shape(rows.n_features)
    require_memory("The covariances", spec.n_components, *shape)
    for size in 4 * spec.n_components + _QUICK_LOOK, _LONG_LOOK:
        n_distinct = class_totals(rows.sample(size).distinct().classes, spec.n_classes)
        is_short = n_distinct < np.array(spec.n_subclasses)
        if not is_short.any():
            return
    c = int(is_short.argmax())
    if spec.is_classifier:
        raise DegenerateFitError(
            f"Class {schema.class_names[c]!r} has {n_distinct[c]} distinct rows, too few for"
            f" {spec.n_subclasses[c]} subclasses."
        )
    raise DegenerateFitError(
        f"X has {n_distinct[c]} distinct rows, too few for {spec.n_components} components."
    )
