"""The statistics through which every fit sees the data."""

from typing import NamedTuple

import numpy as np

from bayesgda.core.arrays import Array, diagonal, embed, namespace, safe_divide


class Moments(NamedTuple):
    """Weighted, centred, mergeable statistics of each component; leading axes are allowed.

    Attributes
    ----------
    counts : (K,)
        ``sum_i w_ik``.
    means : (K, d)
        ``sum_i w_ik u_ik x_i / masses_k``.
    scatters : (K, d, d), or (K, d) if only diagonals are kept
        ``sum_i w_ik u_ik (x_i - mean_k)(x_i - mean_k)'``.
    masses : (K,)
        ``sum_i w_ik u_ik``, where u is a Student-t row's precision, and 1 for a Gaussian.
    """

    counts: Array
    means: Array
    scatters: Array
    masses: Array

    @classmethod
    def empty(cls, n_components: int, n_features: int, is_diagonal: bool = False) -> "Moments":
        """Return the moments of no rows."""
        shape = (n_components, n_features)
        scatters = np.zeros(shape if is_diagonal else (*shape, n_features))
        return cls(np.zeros(n_components), np.zeros(shape), scatters, np.zeros(n_components))

    @classmethod
    def of_rows(
        cls, X: Array, labels: Array, weights: Array, n_components: int, is_diagonal: bool = False
    ) -> "Moments":
        """Summarise complete rows (n, d) by label; `weights` may be None. Label -1 is skipped."""
        moments = cls.empty(n_components, X.shape[1], is_diagonal)
        order = labels.astype(np.min_scalar_type(-n_components)).argsort(kind="stable")
        edges = labels[order].searchsorted(np.arange(n_components + 1))
        for k in (edges[1:] > edges[:-1]).nonzero()[0]:
            members = order[edges[k] : edges[k + 1]]
            rows = X.take(members, axis=0)
            w = np.ones(len(rows)) if weights is None else weights[members]
            # Measured from one of its own rows, a constant column has a scatter of exactly zero.
            origin = rows[0].copy()
            rows -= origin
            count = w.sum()
            offset = w @ rows / count
            if weights is not None:
                rows -= offset
                rows *= np.sqrt(w)[:, None]
            square = np.einsum("ij,ij->j", rows, rows) if is_diagonal else rows.T @ rows
            if weights is None:
                square -= count * moments.outer(offset)
            moments.counts[k] = moments.masses[k] = count
            moments.means[k], moments.scatters[k] = origin + offset, square
        return moments

    @property
    def is_diagonal(self) -> bool:
        """Whether only the diagonals of the scatters are kept."""
        return self.scatters.ndim == self.means.ndim

    @property
    def squares(self) -> Array:
        """The diagonals of the scatters, (K, d)."""
        return self.scatters if self.is_diagonal else diagonal(self.scatters)

    def outer(self, vectors: Array) -> Array:
        """Return ``v v'`` in the layout of `scatters`."""
        return vectors**2 if self.is_diagonal else vectors[..., None] * vectors[..., None, :]

    def embed(self, diagonals: Array) -> Array:
        """Return diagonal matrices in the layout of `scatters`."""
        return diagonals if self.is_diagonal else embed(diagonals)

    def expand(self, values: Array) -> Array:
        """Shape one number per component to broadcast against `scatters`."""
        return values[..., None] if self.is_diagonal else values[..., None, None]

    def merge(self, other: "Moments") -> "Moments":
        """Return the moments of both sets of rows. Negative counts in `other` remove rows."""
        masses = self.masses + other.masses
        share = safe_divide(other.masses, masses)
        gap = other.means - self.means
        between = self.expand(self.masses * share) * self.outer(gap)
        return Moments(
            self.counts + other.counts,
            self.means + share[..., None] * gap,
            self.scatters + other.scatters + between,
            masses,
        )

    def overall(self) -> tuple[Array, Array]:
        """Return the mean (d,) and the variances (d,) of all rows together."""
        mean = self.masses @ self.means / self.masses.sum()
        squares = self.squares.sum(0) + self.masses @ (self.means - mean) ** 2
        return mean, squares / self.counts.sum()

    def within(self) -> Array:
        """Return the pooled within-component variances, (d,)."""
        return self.squares.sum(-2) / self.counts.sum(-1)[..., None]

    def select(self, columns: Array) -> "Moments":
        """Return the moments of some of the columns."""
        scatters = self.scatters[..., columns]
        scatters = scatters if self.is_diagonal else scatters[..., columns, :]
        return self._replace(means=self.means[..., columns], scatters=scatters)

    def as_diagonal(self, is_diagonal: bool) -> "Moments":
        """Return these moments in the given layout; off-diagonals never kept become zero."""
        if is_diagonal == self.is_diagonal:
            return self
        return self._replace(scatters=self.squares if is_diagonal else embed(self.scatters))

    def shrink(self, amount: Array, fallback: Array) -> "Moments":
        """Move each scatter a fraction `amount` (K,) of the way to its diagonal.

        Where the variance `fallback` (K, d) is larger than a component's own, it is the target.
        """
        xp = namespace(self.scatters, amount)
        target = xp.maximum(self.squares, self.counts[..., None] * fallback)
        step = self.expand(amount) * (self.embed(target) - self.scatters)
        return self._replace(scatters=self.scatters + step)


def oas_shrinkage(moments: Moments, pooled: bool) -> Array:
    """Return the oracle-approximating shrinkage (K,) of the correlation matrices R.

    ``min(1, ((1 - 2/d) tr(R^2) + d^2) / ((m + 1 - 2/d) (tr(R^2) - d)))`` on m degrees of freedom
    (Chen, Wiesel, Eldar and Hero, 2010), for each component or for their pooled scatter.
    """
    if moments.is_diagonal:
        return np.ones_like(moments.counts)
    scatters, df = moments.scatters, np.maximum(moments.counts - 1, 0)
    if pooled:
        scatters, df = scatters.sum(-3, keepdims=True), df.sum(-1, keepdims=True)
    d = scatters.shape[-1]
    spread = np.sqrt(diagonal(scatters))
    correlations = safe_divide(scatters, moments.outer(spread)) * (1 - np.eye(d))
    excess = (correlations**2).sum((-2, -1))
    top, bottom = (1 - 2 / d) * (excess + d) + d**2, (df + 1 - 2 / d) * excess
    amount = np.where((bottom > top) & (df > 1), safe_divide(top, bottom), 1.0)
    return np.broadcast_to(amount, moments.counts.shape)
