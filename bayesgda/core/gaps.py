"""What the observed cells of a block of rows say about their missing cells, in each component."""

from __future__ import annotations

from typing import NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from bayesgda.backend.arrays import Array, move_axis, namespace
from bayesgda.backend.linalg import cholesky, invert_lower

_UNROLLED_WIDTH = 10  # up to this many gaps a row, elimination across rows beats LAPACK per row


class CorrelatedGaps(NamedTuple):
    """The conditional distributions of up to m missing cells a row, held in m slots.

    Attributes
    ----------
    residuals
        ``x - mu_k``, with missing cells at their conditional means.
    root
        R, where ``R'R`` is the conditional covariance (or Student-t scale) of the missing cells.
    columns
        The column of each missing cell; d in unused slots.
    slots
        The slot of each missing cell; -1 where observed.
    """

    residuals: Float[Array, "K d B"]
    root: Float[Array, "K m m B"]
    columns: Int[Array, "m B"]
    slots: Int[Array, "d B"]

    @classmethod
    def of(
        cls,
        x: Float[Array, "d B"],
        means: Float[Array, "K d"],
        precisions: Float[Array, "G d d"],
        sizes: Float[Array, " K"] | None,
        width: int,
    ) -> CorrelatedGaps:
        """Condition through the precision P, which costs m^3 a row however many are observed.

        With residuals r set to zero where missing, the missing cells have mean
        ``-P_mm^-1 (P r)_m`` and covariance ``P_mm^-1``. `sizes` is as in `Covariance`.
        """
        xp, d = namespace(x, means, precisions), len(x)
        n_passed = xp.cumsum(xp.isnan(x), axis=0)
        columns = (n_passed[None] <= xp.arange(width)[:, None, None]).sum(1)
        is_used, index = columns < d, xp.minimum(columns, d - 1)
        residuals = _observed_residuals(x, means)
        pull = multiply_groups(precisions, residuals)
        pull = xp.take_along_axis(pull, index[None], axis=1) * is_used
        block = xp.asarray(precisions)[:, index[:, None], index[None]]
        block = xp.where(is_used[:, None] & is_used, block, np.eye(width)[:, :, None])
        root = _inverse_root(block)
        if len(root) < len(means):
            root = root.repeat(len(means) // len(root), axis=0)
        gaps = cls(residuals, root, columns, _slots(x))
        completed = gaps.perturb(-(root * pull[:, None]).sum(2))
        if sizes is not None:
            root = root * xp.where(is_used, sizes[:, None, None], 1.0)[:, :, None]
        return gaps._replace(residuals=completed, root=root)

    @property
    def noise_shape(self) -> tuple[int, ...]:
        """The shape of the standard noise that `perturb` needs for one component."""
        return self.columns.shape

    def log_spread(self) -> Float[Array, "K B"]:
        """Return half the log-determinant of the missing cells' conditional covariance."""
        return namespace(self.root).log(self.root.diagonal(axis1=1, axis2=2)).sum(-1)

    def perturb(self, noise: Float[Array, "#K m B"]) -> Float[Array, "K d B"]:
        """Return residuals with the missing cells drawn, given standard noise."""
        return self.residuals + _to_columns((self.root * noise[:, :, None]).sum(1), self.slots)

    def expected_scatter(self, shares: Float[Array, "K B"]) -> Float[Array, "K d d"]:
        """Sum the conditional covariances over traced rows: what EM adds to the scatters."""
        K, d, _ = self.residuals.shape
        covariances = (self.root[:, :, :, None] * self.root[:, :, None]).sum(1)
        entries = jnp.zeros((K, d, d)).at[:, self.columns[:, None], self.columns]
        return entries.add(covariances * shares[:, None, None], mode="drop")


class IndependentGaps(NamedTuple):
    """The same under diagonal covariances, where observed cells say nothing of missing ones."""

    residuals: Float[Array, "K d B"]
    spreads: Float[Array, "K d"]
    slots: Int[Array, "d B"]
    width: int

    @classmethod
    def of(
        cls,
        x: Float[Array, "d B"],
        means: Float[Array, "K d"],
        spreads: Float[Array, "K d"],
        width: int,
    ) -> IndependentGaps:
        """Leave missing cells at their means, with their own standard deviations."""
        return cls(_observed_residuals(x, means), spreads, _slots(x), width)

    @property
    def noise_shape(self) -> tuple[int, ...]:
        return self.width, self.slots.shape[1]

    def log_spread(self) -> Float[Array, "K B"]:
        return namespace(self.spreads).log(self.spreads) @ self._missing

    def perturb(self, noise: Float[Array, "#K m B"]) -> Float[Array, "K d B"]:
        return self.residuals + self.spreads[:, :, None] * _to_columns(noise, self.slots)

    def expected_scatter(self, shares: Float[Array, "K B"]) -> Float[Array, "K d"]:
        return self.spreads**2 * (shares @ self._missing.T)

    @property
    def _missing(self) -> Float[Array, "d B"]:
        return (self.slots >= 0).astype(self.residuals.dtype)


Gaps: TypeAlias = CorrelatedGaps | IndependentGaps


def multiply_groups(
    matrices: Float[Array, "G d d"], vectors: Float[Array, "K d B"]
) -> Float[Array, "K d B"]:
    """Multiply each component's vectors by a matrix, of which K / G in a row share one."""
    if len(matrices) == len(vectors):
        return matrices @ vectors
    grouped = vectors.reshape(len(matrices), -1, *vectors.shape[1:])
    return (matrices[:, None] @ grouped).reshape(vectors.shape)


def _slots(x: Float[Array, "d B"]) -> Int[Array, "d B"]:
    """Number each row's missing cells from 0, and give observed cells -1."""
    xp = namespace(x)
    return xp.where(xp.isnan(x), xp.cumsum(xp.isnan(x), axis=0) - 1, -1)


def _to_columns(values: Float[Array, "K m B"], slots: Int[Array, "d B"]) -> Float[Array, "K d B"]:
    """Move values from their slots to their columns, leaving zeros elsewhere."""
    xp = namespace(values, slots)
    placed = xp.take_along_axis(values, xp.maximum(slots, 0)[None], axis=1)
    return xp.where(slots >= 0, placed, 0.0)


def _observed_residuals(x: Float[Array, "d B"], means: Float[Array, "K d"]) -> Array:
    """Return ``x - mu_k``, or zero where missing. No NaN enters, as it would spoil gradients."""
    xp = namespace(x, means)
    missing = xp.isnan(x)
    return xp.where(missing, 0.0, xp.where(missing, 0.0, x) - means[:, :, None])


def _inverse_root(matrices: Float[Array, "G m m B"]) -> Float[Array, "G m m B"]:
    """Invert the Cholesky factors of small matrices, for all rows at once."""
    xp, m = namespace(matrices), matrices.shape[1]
    if m > _UNROLLED_WIDTH:
        return move_axis(invert_lower(cholesky(move_axis(matrices, 3, 1))), 1, 3)
    # Gaussian elimination on [P | I] leaves the inverse factor in place of the identity.
    identity = xp.broadcast_to(np.eye(m)[:, :, None], matrices.shape)
    rest, rows = xp.concatenate([matrices, identity], axis=2), []
    for j in range(m):
        row = rest[:, 0, 1:] / xp.sqrt(rest[:, 0, :1])
        rest = rest[:, 1:, 1:] - row[:, : m - j - 1, None] * row[:, None]
        rows.append(row[:, -m:])
    return xp.stack(rows, axis=1)
