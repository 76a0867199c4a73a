"""Fit a prior's settings to a model: their shapes, and the units that defaults take from data."""

from typing import Any, NamedTuple

import numpy as np

from bayesgda.core.arrays import Array, embed
from bayesgda.core.mixture import require_positive_definite
from bayesgda.core.moments import Moments
from bayesgda.core.structures import Structure


class Context(NamedTuple):
    """The model that a prior is for, and the data's units, from which defaults follow."""

    structure: Structure
    moments: Moments  # by class, or from a first fit
    n_components: int
    kept: Array  # which of the user's columns are modelled, as a mask
    floor: Array  # (d,) a scatter that keeps components wider than the rounding

    @property
    def variances(self) -> Array:
        """Pooled within-component variances, positive even where components have no spread."""
        within = self.moments.within()
        return np.where(within > 0, within, 1e-4 * self.moments.overall()[1])

    @property
    def covariance(self) -> Array:
        """The pooled covariance, with one uncorrelated row added to keep it invertible."""
        moments = self.moments.as_diagonal(False)
        return (moments.scatters.sum(0) + np.diag(self.variances)) / (moments.counts.sum() + 1)

    def location(self, prior: Any) -> dict[str, Any]:
        """Fill in a prior's mean and its strength, weak enough to cover the data."""
        mean, total = self.moments.overall()
        strength = min(0.01, 0.1 * float((self.variances / total).min()))
        return {
            "mean": self.by_feature(given(prior.mean, mean), "mean"),
            "mean_strength": given(prior.mean_strength, strength),
        }

    def by_feature(self, value: Any, name: str, n_axes: int = 1) -> Array:
        """Narrow the last `n_axes` axes, given for all columns or the kept ones, to the kept."""
        value, d = np.asarray(value, dtype=float), int(self.kept.sum())
        if not np.isfinite(value).all():
            raise ValueError(f"The prior's {name} must be finite.")
        if value.ndim == 0:
            return np.full(d, value)
        if value.shape[-n_axes:] == (len(self.kept),) * n_axes:
            value = value[..., self.kept]
            value = value[..., self.kept, :] if n_axes == 2 else value
        if value.shape[-n_axes:] != (d,) * n_axes:
            raise ValueError(f"The prior's {name} has shape {value.shape}; X has {d} features.")
        return value

    def matrices(self, value: Any, name: str) -> Array:
        """Read a number, variances (d,), a matrix (d, d) or one matrix per component."""
        value = (
            self.by_feature(value, name, 2)
            if np.ndim(value) > 1
            else embed(self.by_feature(value, name))
        )
        require_positive_definite(value.reshape(-1, *value.shape[-2:]), f"The prior's {name}")
        return value

    def by_component(self, value: Any, name: str, n_axes: int = 0) -> Array:
        """Repeat a value, with `n_axes` axes of its own, for each component."""
        value = np.asarray(value, dtype=float)
        leading = value.shape[: value.ndim - n_axes]
        if leading not in ((), (self.n_components,)):
            raise ValueError(
                f"The prior's {name} has shape {value.shape}; the model has {self.n_components}"
                " components."
            )
        return np.broadcast_to(value, (self.n_components, *value.shape[len(leading) :])).copy()

    def common(self, prior: Any) -> tuple[Array, Array, Array]:
        """Return the concentration, mean and strength of a filled-in prior, for each component."""
        return (
            self.by_component(positive(prior.concentration, "concentration"), "concentration"),
            self.by_component(prior.mean, "mean", 1),
            self.by_component(positive(prior.mean_strength, "mean_strength"), "mean_strength"),
        )


def given(value: Any, default: Any) -> Any:
    """Return `value`, or `default` if it was left out."""
    return default if value is None else value


def positive(value: Any, name: str, *, or_zero: bool = False) -> Array:
    """Return a setting that must be positive and finite, as an array."""
    value = np.asarray(value, dtype=float)
    if not np.all(np.isfinite(value) & ((value >= 0) if or_zero else (value > 0))):
        raise ValueError(f"The prior's {name} must be positive and finite; got {value}.")
    return value
