"""The units that a prior's defaults take from the data, and the shapes its settings may have."""

from __future__ import annotations

from typing import NamedTuple, TypeVar

import numpy as np
from jaxtyping import Bool, Float
from numpy.typing import ArrayLike

from bayesgda.backend.arrays import Array
from bayesgda.core.moments import Moments
from bayesgda.core.scatter import DenseScatter
from bayesgda.core.structures import Structure
from bayesgda.mle.pooling import pooled_covariance

T = TypeVar("T")

_FLAT_SHARE = 1e-4  # of its total variance, given to a column that is constant within components
_VAGUE_STRENGTH = 0.01  # rows' worth: a mean is then expected within ten of its own sds,
_COVERING_STRENGTH = 0.1  # or within three of the whole table's, if that is wider


class PriorScales(NamedTuple):
    """What the defaults of a prior follow from.

    Attributes
    ----------
    moments
        By class, or from a first fit of a mixture.
    is_kept
        Which of the user's columns are modelled.
    floor
        For a mixture, a scatter that keeps components wider than the rounding. Otherwise None.
    """

    structure: Structure
    moments: Moments
    is_kept: Bool[Array, " columns"]
    floor: Float[Array, " d"] | None = None

    @property
    def n_features(self) -> int:
        """d."""
        return self.moments.means.shape[1]

    @property
    def mean(self) -> Float[Array, " d"]:
        """The mean of all rows."""
        return self.moments.overall()[0]

    @property
    def total_variances(self) -> Float[Array, " d"]:
        """The variances of all rows."""
        return self.moments.overall()[1]

    @property
    def variances(self) -> Float[Array, " d"]:
        """The pooled variances within components."""
        return within_variances(self.moments)

    @property
    def rounding_scatter(self) -> Float[Array, " d"]:
        """The `floor`, or zeros."""
        return np.zeros(self.n_features) if self.floor is None else self.floor

    @property
    def covariance(self) -> Float[Array, "d d"]:
        """The pooled covariance within components, which is always invertible."""
        moments = self.moments.in_layout(DenseScatter, pooled=True)
        return pooled_covariance(moments, self.variances).matrices[0]

    @property
    def needs_correlations(self) -> bool:
        """Whether defaults must follow the correlations, as a mixture's do if it models them.

        Labels keep classes apart, but a scale that is too wide in some direction merges clusters.
        """
        return self.floor is not None and not self.structure.is_diagonal

    @property
    def spread(self) -> Array:
        """The `covariance` if `needs_correlations`, and otherwise the `variances`."""
        return self.covariance if self.needs_correlations else self.variances

    @property
    def tightness(self) -> float:
        """The least share of a column's variance that lies within components.

        If `needs_correlations`, it is the least for any combination of the columns.
        """
        if not self.needs_correlations:
            return float((self.variances / self.total_variances).min())
        moments = self.moments
        gaps = (moments.means - self.mean).T * np.sqrt(moments.masses / moments.counts.sum())
        whitened = np.linalg.solve(np.linalg.cholesky(self.covariance), gaps)
        return float(1 / (1 + np.linalg.norm(whitened, 2) ** 2))

    @property
    def mean_strength(self) -> float:
        """A belief in the overall mean that is weak enough to cover the data."""
        return min(_VAGUE_STRENGTH, _COVERING_STRENGTH * self.tightness)

    def floored(self, n_rows: float) -> Array:
        """Return the scatter of `n_rows` rows with this `spread`, plus the `rounding_scatter`."""
        rounding = self.rounding_scatter
        return n_rows * self.spread + (np.diag(rounding) if self.needs_correlations else rounding)

    def by_feature(self, value: ArrayLike, name: str, n_axes: int = 1) -> Array:
        """Narrow the last `n_axes` axes, given for all columns or the kept ones, to the kept."""
        numbers, d = np.asarray(value, dtype=float), self.n_features
        if not np.isfinite(numbers).all():
            raise ValueError(f"The prior's {name} must be finite.")
        if numbers.ndim == 0:
            return np.full(d, numbers)
        if numbers.shape[-n_axes:] == (len(self.is_kept),) * n_axes:
            for axis in range(-n_axes, 0):
                numbers = numbers.compress(self.is_kept, axis)
        if numbers.shape[-n_axes:] != (d,) * n_axes:
            raise ValueError(f"The prior's {name} has shape {numbers.shape}; X has {d} features.")
        return numbers


def within_variances(moments: Moments) -> Float[Array, " d"]:
    """Return the pooled variances, which are positive even where components have no spread."""
    within = moments.within()
    return np.where(within > 0, within, _FLAT_SHARE * moments.overall()[1])


def by_component(value: ArrayLike, name: str, n_components: int, n_axes: int = 0) -> Array:
    """Repeat a setting, with `n_axes` axes of its own, for each component."""
    numbers = np.asarray(value, dtype=float)
    leading = numbers.shape[: numbers.ndim - n_axes]
    if leading not in ((), (n_components,)):
        raise ValueError(
            f"The prior's {name} has shape {numbers.shape}; the model has {n_components}"
            " components."
        )
    return np.broadcast_to(numbers, (n_components, *numbers.shape[len(leading) :])).copy()


def given(value: T | None, default: T) -> T:
    """Return `value`, or `default` if it was left out."""
    return default if value is None else value


def not_given(**settings: object) -> list[str]:
    """Name the settings that were left out."""
    return [name for name, value in settings.items() if value is None]


def positive(value: ArrayLike | None, name: str, *, or_zero: bool = False) -> Array:
    """Return a setting that must be positive and finite, as an array."""
    numbers = np.asarray(value, dtype=float)
    is_allowed = numbers >= 0 if or_zero else numbers > 0
    if not np.all(is_allowed & np.isfinite(numbers)):
        raise ValueError(f"The prior's {name} must be positive and finite; got {numbers}.")
    return numbers
