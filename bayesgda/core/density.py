"""Gaussian and Student-t densities of a block of rows, stored (d, B), with or without gaps.

This, `gaps` and `e_step` are the kernels: they branch on the covariances' layout for speed.
"""

from __future__ import annotations

import math
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from bayesgda.backend.arrays import Array, Scalar, namespace, special
from bayesgda.core.covariance import Covariance
from bayesgda.core.gaps import CorrelatedGaps, Gaps, IndependentGaps, multiply_groups

LOG_TWO_PI = math.log(2 * math.pi)
_PANEL = 16  # the fewest columns for which a matrix product runs at full speed
_MOST_PANELS = 8  # which already skip 7/8 of the zeros in a triangle
_TURN_UP_TO = 24  # features up to which it is quicker to transpose a block than to leave it


class Scores(NamedTuple):
    """Each component's view of B rows: ``log(pi_k p_k(x))`` and the terms behind it."""

    log_joint: Float[Array, "K B"]
    distances: Float[Array, "K B"]  # squared Mahalanobis, over the observed cells
    n_observed: Scalar  # d, or one count for each row
    gaps: Gaps | None = None


class Density(NamedTuple):
    """K components, prepared for evaluating many rows.

    Attributes
    ----------
    whiten
        The inverse Cholesky factors: (G, d, d), or (K, d) if diagonal.
    sizes
        As in `Covariance`, where G is less than K.
    df
        None for Gaussians, (K,) for Student-t components, (K, d) for independent Student-t columns.
    centre
        Rows are measured from here, so that a large offset costs no digits.
    offsets
        The whitened means, from the centre.
    log_precisions
        Less the log of each feature's standard deviation, given those before it.
    panels
        Runs of the rows of ``[-offsets, whiten]``, less their trailing zeros.
    """

    log_weights: Float[Array, " K"]
    means: Float[Array, "K d"]
    whiten: Array
    sizes: Float[Array, " K"] | None
    df: Array | None
    centre: Float[Array, " d"]
    offsets: Float[Array, "K d"]
    log_precisions: Float[Array, "K d"]
    panels: tuple[Array, ...]

    @classmethod
    def of(
        cls,
        weights: Float[Array, " K"],
        means: Float[Array, "K d"],
        sigma: Covariance,
        df: Array | None = None,
    ) -> Density:
        """Prepare components for evaluation."""
        xp, (K, d) = namespace(weights, means, sigma.root), means.shape
        centre = weights @ means / weights.sum()
        # A few numbers are quicker to copy than to share.
        if sigma.layout.is_diagonal or d < _PANEL:
            sigma = sigma.one_each()
        whiten, panels = sigma.inverse_root(), []
        if sigma.layout.is_diagonal:
            offsets = whiten * (means - centre)
        elif len(whiten) < K:
            offsets = ((means - centre).reshape(len(whiten), -1, d) @ whiten.mT).reshape(K, d)
        else:
            offsets = (whiten * (means - centre)[:, None]).sum(-1)
            affine = xp.concatenate([-offsets[..., None], whiten], axis=-1)
            panels = [affine[:, a:b, : b + 1].reshape(-1, b + 1) for a, b in panel_edges(d)]
        with np.errstate(divide="ignore"):
            log_weights = xp.log(weights)
        return cls(
            log_weights=log_weights,
            means=means,
            whiten=whiten,
            sizes=sigma.sizes,
            df=df,
            centre=centre,
            offsets=offsets,
            log_precisions=-xp.log(sigma.pivots),
            panels=tuple(panels),
        )

    @property
    def is_diagonal(self) -> bool:
        """Whether the columns are uncorrelated within components."""
        return self.whiten.ndim == 2

    def unweighted(self) -> Density:
        """Return the components with weights of 1, so that scores are ``log p_k(x)``."""
        return self._replace(log_weights=np.zeros(len(self.means), self.means.dtype))

    def score(self, x: Float[Array, "d B"], width: int = 0) -> Scores:
        """Score rows that have at most `width` NaN cells each, integrating those out."""
        if self.df is not None and self.df.ndim == 2:
            return self._score_columns(x, width)
        if width == 0:
            distances = self.distances(x)
            return Scores(self.log_joint(distances, len(x)), distances, len(x))
        gaps = self._complete(x, width)
        if self.is_diagonal:
            z = self.whiten[:, :, None] * gaps.residuals
        else:
            z = multiply_groups(self.whiten, gaps.residuals)
        distances, n_observed = self._sum_squares(z), (~namespace(x).isnan(x)).sum(0)
        # |Sigma| over the observed cells is |Sigma| over the missing cells' conditional.
        log_joint = self.log_joint(distances, n_observed) + gaps.log_spread()
        return Scores(log_joint, distances, n_observed, gaps)

    def distances(self, x: Float[Array, "d B"]) -> Float[Array, "K B"]:
        """Return the squared Mahalanobis distances of complete rows."""
        is_compiled = namespace(x, self.means, self.whiten) is not np
        if not self.panels or (len(self.panels) == 1 and is_compiled):
            return self._sum_squares(self._standardise(x))
        # The ones bring the offsets into the products, where a compiler is not there to fuse them.
        x, K = with_ones(x, self.centre[:, None]), len(self.means)
        total = None
        for panel in self.panels:
            part = self._sum_squares((panel @ x[: panel.shape[1]]).reshape(K, -1, x.shape[1]))
            total = part if total is None else total + part
        assert total is not None
        return total

    def log_joint(self, distances: Float[Array, "K B"], n_observed: Scalar) -> Float[Array, "K B"]:
        """Turn squared distances into ``log(pi_k p_k(x))``."""
        constant = (self.log_weights + self.log_precisions.sum(-1))[:, None]
        if self.df is None:
            return (constant - n_observed * LOG_TWO_PI / 2) - distances / 2
        return constant + log_student(distances, self.df[:, None], n_observed)

    def _standardise(self, x: Float[Array, "d B"]) -> Float[Array, "K d B"]:
        """Return ``L^-1 (x - mu_k)``, through one product for all components."""
        x, (K, d) = x - self.centre[:, None], self.means.shape
        if self.is_diagonal:
            z = self.whiten[:, :, None] * x
        else:
            z = (self.whiten.reshape(-1, d) @ x).reshape(-1, *x.shape)
        if len(z) < K:
            return (z[:, None] - self.offsets.reshape(len(z), -1, d, 1)).reshape(K, *x.shape)
        z -= self.offsets[:, :, None]
        return z

    def _sum_squares(self, z: Float[Array, "K m B"]) -> Float[Array, "K B"]:
        total = np.einsum("kdb,kdb->kb", z, z) if namespace(z) is np else (z * z).sum(1)
        return total if self.sizes is None else total / self.sizes[:, None] ** 2

    def _score_columns(self, x: Float[Array, "d B"], width: int) -> Scores:
        """Score independent Student-t columns, which is a diagonal posterior's predictive."""
        assert self.df is not None
        xp = namespace(x, self.means)
        squares, observed = self._standardise(x) ** 2, ~xp.isnan(x)
        cells = self.log_precisions[:, :, None] + log_student(squares, self.df[:, :, None], 1)
        return Scores(
            log_joint=self.log_weights[:, None] + xp.where(observed, cells, 0.0).sum(1),
            distances=xp.nansum(squares, axis=1),
            n_observed=observed.sum(0),
            gaps=self._complete(x, width) if width else None,
        )

    def _complete(self, x: Float[Array, "d B"], width: int) -> Gaps:
        if self.is_diagonal:
            return IndependentGaps.of(x, self.means, 1 / self.whiten, width)
        return CorrelatedGaps.of(x, self.means, self.whiten.mT @ self.whiten, self.sizes, width)


def with_ones(x: Float[Array, "d B"], origin: Scalar = 0.0) -> Float[Array, "d+1 B"]:
    """Return ``x - origin`` under a row of ones."""
    xp = namespace(x, origin)
    if xp is not np:
        return xp.concatenate([xp.ones_like(x[:1]), x - origin])
    shape = len(x) + 1, x.shape[1]
    out = np.empty_like(x, float, shape=shape, order="K" if len(x) > _TURN_UP_TO else "C")
    out[0] = 1
    np.subtract(x, origin, out=out[1:])
    return out


def panel_edges(d: int) -> list[tuple[int, int]]:
    """Split d columns into a few runs, for products of which only a triangle is needed."""
    n_panels = min(max(d // _PANEL, 1), _MOST_PANELS)
    return list(pairwise(d * i // n_panels for i in range(n_panels + 1)))


def log_student(distances: Array, df: Array, d: Scalar) -> Array:
    """Return the log-density of a standard d-variate Student-t at the given squared distances."""
    xp = namespace(distances, df)
    gammaln = special(xp).gammaln
    constant = gammaln((df + d) / 2) - gammaln(df / 2) - d / 2 * xp.log(df * math.pi)
    return constant - (df + d) / 2 * xp.log1p(distances / df)
