"""Gaussian and Student-t densities of a block of rows, stored (d, rows), with or without gaps."""

import math
from itertools import pairwise
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bayesgda.core.arrays import Array, diagonal, embed, namespace, special
from bayesgda.core.linalg import cholesky, invert_lower

_PANEL = 16
_UNROLLED_WIDTH = 10  # up to this many gaps a row, elimination across rows beats LAPACK per row


class Gaps(NamedTuple):
    """What the observed cells of B rows say about their m or fewer missing cells.

    Attributes
    ----------
    residuals : (K, d, B)
        ``x - mu_k``, with missing cells at their conditional means.
    root : (K, m, m, B)
        R, where ``R'R`` is the conditional covariance (or Student-t scale) of the missing cells.
    columns : (m, B)
        The column of each missing cell; d in unused slots.
    slots : (d, B)
        The slot of each missing cell; -1 where observed.
    """

    residuals: Array
    root: Array
    columns: Array
    slots: Array

    def place(self, values: Array) -> Array:
        """Move (K, m, B) values from their slots to their columns, leaving zeros elsewhere."""
        xp = namespace(values)
        placed = xp.take_along_axis(values, xp.maximum(self.slots, 0)[None], axis=1)
        return xp.where(self.slots >= 0, placed, 0.0)

    def perturb(self, noise: Array) -> Array:
        """Return residuals with the missing cells drawn, given standard noise (K, m, B)."""
        return self.residuals + self.place((self.root * noise[:, :, None]).sum(1))


class Scores(NamedTuple):
    """Each component's view of B rows: ``log(pi_k p_k(x))`` and the terms behind it."""

    log_joint: Array  # (K, B)
    distances: Array  # (K, B) squared Mahalanobis, over the observed cells
    n_observed: Array  # d, or (B,)
    gaps: Gaps | None


class Density(NamedTuple):
    """K components, prepared for evaluating many rows.

    `whiten` inverts the Cholesky factors: (K, d, d), or (K, d) if diagonal. `df` is None for
    Gaussians, (K,) for Student-t components, and (K, d) for independent Student-t columns.
    """

    log_weights: Array
    means: Array
    whiten: Array
    df: Array
    centre: Array  # (d,) rows are measured from here, so that a large offset costs no digits
    offsets: Array  # (K, d) whitened means, from the centre
    log_pivots: Array  # (K, d) logs of the diagonals of `whiten`
    panels: tuple[Array, ...]  # runs of the rows of ``[-offsets, whiten]``, less trailing zeros

    @classmethod
    def of(cls, weights: Array, means: Array, factor: Array, df: Array = None) -> "Density":
        """Prepare components from their Cholesky factors, (K, d, d) or diagonal (K, d)."""
        xp = namespace(weights, means, factor)
        centre = weights @ means / weights.sum()
        if factor.ndim == 2:
            whiten = pivots = 1 / factor
            offsets, panels = whiten * (means - centre), ()
        else:
            whiten = invert_lower(factor)
            pivots, offsets = diagonal(whiten), (whiten * (means - centre)[:, None]).sum(-1)
            affine = xp.concatenate([-offsets[..., None], whiten], axis=-1)
            edges = panel_edges(means.shape[1])
            panels = tuple(affine[:, a:b, : b + 1].reshape(-1, b + 1) for a, b in edges)
        with np.errstate(divide="ignore"):
            return cls(xp.log(weights), means, whiten, df, centre, offsets, xp.log(pivots), panels)

    @property
    def is_diagonal(self) -> bool:
        """Whether the columns are uncorrelated within components."""
        return self.whiten.ndim == 2

    def precisions(self) -> Array:
        """Return the inverse covariances, (K, d, d)."""
        return embed(self.whiten**2) if self.is_diagonal else self.whiten.mT @ self.whiten

    def standardise(self, x: Array) -> Array:
        """Return ``L_k^-1 (x - mu_k)``, (K, d, B), through one product for all components."""
        x = x - self.centre[:, None]
        if self.is_diagonal:
            z = self.whiten[:, :, None] * x
        else:
            z = (self.whiten.reshape(-1, len(x)) @ x).reshape(*self.means.shape, -1)
        z -= self.offsets[:, :, None]
        return z

    def distances(self, x: Array) -> Array:
        """Return the squared Mahalanobis distances of complete rows, (K, B)."""
        if self.is_diagonal or (len(self.panels) == 1 and namespace(x, self.means) is not np):
            return _sum_squares(self.standardise(x))
        # The ones bring the offsets into the products, where a compiler is not there to fuse them.
        x, total = with_ones(x, self.centre[:, None]), 0.0
        for panel in self.panels:
            z = panel @ x[: panel.shape[1]]
            total += _sum_squares(z.reshape(len(self.means), -1, x.shape[1]))
        return total

    def log_joint(self, distances: Array, n_observed: Array, log_scale: Array = 0.0) -> Array:
        """Turn squared distances (K, B) into ``log(pi_k p_k(x))``."""
        constant = (self.log_weights + self.log_pivots.sum(-1))[:, None] + log_scale
        if self.df is None:
            return (constant - n_observed * math.log(2 * math.pi) / 2) - distances / 2
        return constant + log_student(distances, self.df[:, None], n_observed)

    def score(self, x: Array, width: int = 0) -> Scores:
        """Score rows (d, B) that have at most `width` NaN cells each, integrating those out."""
        xp = namespace(x, self.means)
        if self.df is not None and self.df.ndim == 2:
            return self._score_columns(x, width)
        if width == 0:
            distances = self.distances(x)
            return Scores(self.log_joint(distances, len(x)), distances, len(x), None)
        gaps, log_scale = self._complete(x, width)
        whiten = self.whiten
        z = whiten[:, :, None] * gaps.residuals if self.is_diagonal else whiten @ gaps.residuals
        distances, n_observed = _sum_squares(z), xp.sum(gaps.slots < 0, axis=0)
        return Scores(self.log_joint(distances, n_observed, log_scale), distances, n_observed, gaps)

    def _score_columns(self, x: Array, width: int) -> Scores:
        xp = namespace(x, self.means)
        squares, observed = self.standardise(x) ** 2, ~xp.isnan(x)
        cells = self.log_pivots[:, :, None] + log_student(squares, self.df[:, :, None], 1)
        log_joint = self.log_weights[:, None] + xp.where(observed, cells, 0.0).sum(1)
        gaps = self._complete(x, width)[0] if width else None
        return Scores(log_joint, xp.nansum(squares, axis=1), observed.sum(0), gaps)

    def _complete(self, x: Array, width: int) -> tuple[Gaps, Array]:
        """Condition through the precision P, which costs m^3 a row however many are observed.

        With residuals r set to zero where missing, the missing cells have mean
        ``-P_mm^-1 (P r)_m`` and covariance ``P_mm^-1``, and ``|Sigma_oo| = |Sigma| |P_mm|``.
        """
        xp, d = namespace(x, self.means), len(x)
        missing = xp.isnan(x)
        passed = xp.cumsum(missing, axis=0)
        columns = (passed[None] <= xp.arange(width)[:, None, None]).sum(1)
        used, index = columns < d, xp.minimum(columns, d - 1)
        residuals = xp.where(missing, 0.0, xp.where(missing, 0.0, x) - self.means[:, :, None])
        precisions = self.precisions()
        pull = xp.take_along_axis(precisions @ residuals, index[None], axis=1) * used
        block = precisions[:, index[:, None], index[None]]
        root = _inverse_root(xp.where(used[:, None] & used, block, np.eye(width)[:, :, None]))
        gaps = Gaps(residuals, root, columns, xp.where(missing, passed - 1, -1))
        gaps = gaps._replace(residuals=gaps.perturb(-(root * pull[:, None]).sum(2)))
        return gaps, xp.log(root.diagonal(axis1=1, axis2=2)).sum(-1)


def with_ones(x: Array, origin: Array = 0.0) -> Array:
    """Return ``x - origin``, (d, B), under a row of ones."""
    xp = namespace(x, origin)
    if xp is not np:
        return xp.concatenate([xp.ones_like(x[:1]), x - origin])
    # Wide rows are quicker to leave as they lie in memory, and narrow ones to turn.
    out = np.empty_like(x, float, shape=(len(x) + 1, x.shape[1]), order="K" if len(x) > 24 else "C")
    out[0] = 1
    np.subtract(x, origin, out=out[1:])
    return out


def panel_edges(d: int) -> list[tuple[int, int]]:
    """Split d columns into a few runs, for products of which only a triangle is needed."""
    n_panels = min(max(d // _PANEL, 1), 8)
    return list(pairwise(d * i // n_panels for i in range(n_panels + 1)))


def _sum_squares(z: Array) -> Array:
    return np.einsum("kdb,kdb->kb", z, z) if namespace(z) is np else (z * z).sum(1)


def _inverse_root(matrices: Array) -> Array:
    """Invert the Cholesky factors of (K, m, m, B) matrices."""
    xp, m = namespace(matrices), matrices.shape[1]
    if m > _UNROLLED_WIDTH:
        return xp.moveaxis(invert_lower(cholesky(xp.moveaxis(matrices, 3, 1))), 1, 3)
    identity = xp.broadcast_to(np.eye(m)[:, :, None], matrices.shape)
    rest, rows = xp.concatenate([matrices, identity], axis=2), []
    for j in range(m):
        row = rest[:, 0, 1:] / xp.sqrt(rest[:, 0, :1])
        rest = rest[:, 1:, 1:] - row[:, : m - j - 1, None] * row[:, None]
        rows.append(row[:, -m:])
    return xp.stack(rows, axis=1)


def log_student(distances: Array, df: Array, d: Array) -> Array:
    """Return the log-density of a standard d-variate Student-t at the given squared distances."""
    xp = namespace(distances, df)
    gammaln = special(xp).gammaln
    constant = gammaln((df + d) / 2) - gammaln(df / 2) - d / 2 * xp.log(df * math.pi)
    return constant - (df + d) / 2 * xp.log1p(distances / df)


def normalise(log_joint: Array) -> tuple[Array, Array]:
    """Apply Bayes' rule along the first axis: return the probabilities and ``log p(x)``."""
    xp = namespace(log_joint)
    top = log_joint.max(0)
    relative = xp.exp(log_joint - top)
    total = relative.sum(0)
    return relative * (1 / total), top + (np.log(total) if xp is np else _moderate_log(total))


def _moderate_log(values: Array) -> Array:
    """Refine a float32 log, as XLA takes float64 logs one at a time but has a vectorised exp."""
    rough = jax.lax.stop_gradient(jnp.log(values.astype(jnp.float32)).astype(values.dtype))
    error = values * jnp.exp(-rough) - 1
    return rough + error * (1 - error * (1 / 2 - error / 3))


def log_normalise(log_joint: Array) -> Array:
    """Return the log of Bayes' rule along the first axis, accurate near both 0 and 1."""
    relative = log_joint - log_joint.max(0)
    leading = relative == 0
    others = np.exp(relative, where=~leading, out=np.zeros_like(relative)).sum(0)
    return relative - np.log1p(others + (leading.sum(0) - 1))
