"""The statistics through which every fit sees the data."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from bayesgda.backend.arrays import Array, Scalar, safe_divide
from bayesgda.backend.trees import take
from bayesgda.core.scatter import DenseScatter, Scatter


class Moments(NamedTuple):
    """Weighted, centred, mergeable statistics of each component; leading axes are allowed.

    With w the weight of row i in component k, and u its precision if it is Student-t and else 1:

    Attributes
    ----------
    counts
        ``sum_i w_ik``.
    means
        ``sum_i w_ik u_ik x_i / masses_k``.
    scatters
        ``sum_i w_ik u_ik (x_i - mean_k)(x_i - mean_k)'``, for each component or pooled over them.
    masses
        ``sum_i w_ik u_ik``.
    """

    counts: Float[Array, "*batch K"]
    means: Float[Array, "*batch K d"]
    scatters: Scatter
    masses: Float[Array, "*batch K"]

    @classmethod
    def empty(
        cls, n_components: int, n_features: int, layout: type[Scatter], pooled: bool = False
    ) -> Moments:
        """Return the moments of no rows."""
        return cls(
            counts=np.zeros(n_components),
            means=np.zeros((n_components, n_features)),
            scatters=layout.zeros(1 if pooled else n_components, n_features),
            masses=np.zeros(n_components),
        )

    @classmethod
    def of_rows(
        cls,
        X: Float[Array, "n d"],
        labels: Int[Array, " n"],
        weights: Float[Array, " n"] | None,
        n_components: int,
        layout: type[Scatter] = DenseScatter,
        pooled: bool = False,
    ) -> Moments:
        """Summarise complete rows by label. Those labelled -1 are skipped."""
        moments = cls.empty(n_components, X.shape[1], layout, pooled)
        # NumPy sorts the narrowest integers by radix, in linear time.
        order = np.argsort(labels.astype(np.min_scalar_type(-n_components)), kind="stable")
        edges = labels[order].searchsorted(np.arange(n_components + 1))
        for k in np.flatnonzero(edges[1:] > edges[:-1]):
            members = order[edges[k] : edges[k + 1]]
            own_weights = None if weights is None else weights[members]
            count, mean, scatter = _summarise(X.take(members, axis=0), own_weights, layout)
            moments.counts[k] = moments.masses[k] = count
            moments.means[k] = mean
            moments.scatters.values[0 if pooled else k] += scatter
        return moments

    @classmethod
    def of_shares(
        cls, x: Float[Array, "d n"], shares: Float[Array, "K n"], layout: type[Scatter]
    ) -> Moments:
        """Summarise complete rows, of which each component has a share."""
        counts = shares.sum(1)
        means = safe_divide(shares @ x.T, counts[:, None])
        residuals = x - means[:, :, None]
        scatters = layout.cross(residuals * shares[:, None], residuals)
        return cls(counts=counts, means=means, scatters=scatters, masses=counts)

    @property
    def layout(self) -> type[Scatter]:
        """Whether the scatters are dense or diagonal."""
        return type(self.scatters)

    @property
    def is_pooled(self) -> bool:
        """Whether several components have only the sum of their scatters."""
        return self.scatters.n_matrices < self.counts.shape[-1]

    @property
    def squares(self) -> Float[Array, "*batch G d"]:
        """The diagonals of the scatters."""
        return self.scatters.diagonal

    def overall(self) -> tuple[Float[Array, " d"], Float[Array, " d"]]:
        """Return the mean and the variances of all rows together."""
        mean = self.masses @ self.means / self.masses.sum()
        squares = self.squares.sum(0) + self.masses @ (self.means - mean) ** 2
        return mean, squares / self.counts.sum()

    def within(self) -> Float[Array, "*batch d"]:
        """Return the pooled within-component variances."""
        return self.squares.sum(-2) / self.counts.sum(-1)[..., None]

    def merge(self, other: Moments) -> Moments:
        """Return the moments of both sets of rows. Negative counts in `other` remove rows."""
        masses = self.masses + other.masses
        share = safe_divide(other.masses, masses)
        gap = other.means - self.means
        return Moments(
            counts=self.counts + other.counts,
            means=self.means + share[..., None] * gap,
            scatters=(self.scatters + other.scatters).plus_outer(gap, self.masses * share),
            masses=masses,
        )

    def times(self, factor: Scalar) -> Moments:
        """Return the moments with the weights multiplied by one factor, or one a component."""
        scatters = self.scatters.times(np.atleast_1d(factor))
        return Moments(factor * self.counts, self.means, scatters, factor * self.masses)

    def without(self, part: Moments) -> Moments:
        """Return the moments of the rows that are not behind `part`."""
        return self.merge(part.times(-1.0))

    def steadied(self, variances: Float[Array, " d"], n_rows: Scalar = 1.0) -> Moments:
        """Add uncorrelated pseudo-rows to each component, so that its covariance can be inverted.

        `n_rows` is one number, or one for each component.
        """
        added = n_rows * np.ones(self.counts.shape)
        scatters = self.scatters.plus_diagonal(added[:, None] * variances)
        return self._replace(counts=self.counts + added, scatters=scatters)

    def select_features(self, columns: Int[Array, " m"]) -> Moments:
        """Return the moments of some of the columns."""
        return self._replace(means=self.means[..., columns], scatters=self.scatters.select(columns))

    def select(self, components: Int[Array, " chosen"]) -> Moments:
        """Return the moments of some components, in that order. They must not be pooled."""
        return take(self, components)

    def padded(self, positions: Int[Array, " K"], n_components: int) -> Moments:
        """Put the components at `positions` among more of them, of which the rest are empty."""
        padded = Moments.empty(n_components, self.means.shape[1], self.layout, self.is_pooled)
        padded.counts[positions] = self.counts
        padded.masses[positions] = self.masses
        padded.means[positions] = self.means
        padded.scatters.values[[0] if self.is_pooled else positions] = self.scatters.values
        return padded

    def in_layout(self, layout: type[Scatter], pooled: bool = False) -> Moments:
        """Return these moments with the scatters in another layout, and pooled or not.

        A scatter that was pooled is dealt out in proportion to the counts, which loses nothing
        for a model with one covariance.
        """
        if layout is self.layout and pooled == self.is_pooled:
            return self
        scatters = layout.convert(self.scatters.pooled() if pooled else self.scatters)
        if self.is_pooled and not pooled:
            scatters = scatters.times(self.counts / self.counts.sum())
        return self._replace(scatters=scatters)


def _summarise(
    rows: Float[Array, "n d"], weights: Float[Array, " n"] | None, layout: type[Scatter]
) -> tuple[float, Float[Array, " d"], Array]:
    """Return one group's count, mean and scatter, overwriting its rows."""
    # Measured from one of its own rows, a constant column has a scatter of exactly zero.
    origin = rows[0].copy()
    rows -= origin
    if weights is None:
        count = len(rows)
        offset = np.ones(count) @ rows / count
        scatter = layout.cross(rows.T, rows.T).values - count * layout.outer(offset).values
        return float(count), origin + offset, scatter
    total = float(weights.sum())
    offset = weights @ rows / total
    rows -= offset
    rows *= np.sqrt(weights)[:, None]
    return total, origin + offset, layout.cross(rows.T, rows.T).values
