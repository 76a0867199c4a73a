"""The M-step of all 14 structures: the covariances that best explain given moments."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from bayesgda.backend.arrays import Array, append_axes, diagonal
from bayesgda.backend.linalg import cholesky, eigenvectors, invert_lower
from bayesgda.backend.trees import static
from bayesgda.core.covariance import Covariance, DenseCovariance, DiagonalCovariance
from bayesgda.core.moments import Moments
from bayesgda.core.rotations import pair_terms, sweep
from bayesgda.core.structures import Structure


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Rule:
    """A structure whose volume and shape rules are values, so 14 structures need 4 programs."""

    flags: Bool[Array, " 3"]  # equal volumes, equal shapes, spherical shapes
    axes: str = static()

    @classmethod
    def of(cls, structure: Structure) -> Rule:
        """Return a structure as compiled code takes it."""
        flags = structure.volume == "E", structure.shape == "E", structure.shape == "I"
        return cls(np.array(flags), structure.axes)


class Frame(NamedTuple):
    """The volumes and common axes that an iterative M-step carries from one call to the next."""

    volumes: Float[Array, " K"]
    axes: Float[Array, "1 d d"] | None

    @classmethod
    def start(cls, structure: Structure, moments: Moments) -> Frame:
        """Start from equal volumes and the axes of the pooled scatter."""
        axes = None
        if structure.axes == "common":
            axes = np.linalg.eigh(moments.scatters.pooled().matrices)[1]
        return cls(volumes=np.ones_like(moments.counts), axes=axes)


def m_step(rule: Rule, moments: Moments, frame: Frame) -> tuple[Covariance, Frame]:
    """Maximise over orientations, then shapes, then volumes.

    The objective is ``-sum_k (n_k log|Sigma_k| + tr(W_k Sigma_k^-1)) / 2``, which no call lowers.
    Empty components get the pooled covariance and have no influence. As one program serves equal
    and variable rules alike, every component gets a factor of its own.
    """
    counts, scatters = moments.counts, moments.scatters
    samples = jnp.where(
        append_axes(counts > 0, scatters.n_axes),
        scatters.over(counts).values,
        scatters.values.sum(0) / counts.sum(),
    )
    step = _Step(rule, counts / counts.sum(), frame)
    if rule.axes == "columns":
        volumes, variances = step.fit_variances(samples)
        return DiagonalCovariance(jnp.sqrt(variances)), Frame(volumes, None)
    if rule.axes == "implicit":
        volumes, forms = step.fit_forms(samples)
        return DenseCovariance(jnp.sqrt(volumes)[:, None, None] * forms), Frame(volumes, None)
    spreads: Array
    if rule.axes == "own":
        axes = eigenvectors(samples)
        spreads = jnp.maximum((axes * (samples @ axes)).sum(-2), 0.0)
    else:
        assert frame.axes is not None
        axes, spreads = sweep(frame.axes, samples, step.best_angles)
    volumes, variances = step.fit_variances(spreads)
    sigma = DenseCovariance(cholesky((axes * variances[:, None]) @ axes.mT))
    return sigma, Frame(volumes, axes if rule.axes == "common" else None)


class _Step(NamedTuple):
    """The parts of one M-step, given each component's share of the rows."""

    rule: Rule
    shares: Float[Array, " K"]
    frame: Frame

    def fit_variances(
        self, spreads: Float[Array, "K d"]
    ) -> tuple[Float[Array, " K"], Float[Array, "K d"]]:
        """Return the volumes, and the variances along the axes, given the samples' there."""
        _, equal_shapes, spherical = self.rule.flags
        pooled = ((self.shares / self.frame.volumes)[:, None] * spreads).sum(0)
        shapes = jnp.where(spherical, 1.0, jnp.where(equal_shapes, pooled, spreads))
        shapes /= _geometric_mean(shapes)
        volumes = self._pool_if_equal((spreads / shapes).mean(-1))
        return volumes, volumes[:, None] * shapes

    def fit_forms(
        self, samples: Float[Array, "K d d"]
    ) -> tuple[Float[Array, " K"], Float[Array, "K d d"]]:
        """Return the volumes, and the Cholesky factors of ``D A D'`` taken as one matrix."""

        def own_forms() -> tuple[Array, Array]:
            factors = cholesky(samples)
            sizes = _geometric_mean(diagonal(factors))
            return sizes[:, 0] ** 2, factors / sizes[..., None]

        def shared_form() -> tuple[Array, Array]:
            form = cholesky(jnp.tensordot(self.shares / self.frame.volumes, samples, 1))
            form /= _geometric_mean(diagonal(form))
            whiten = invert_lower(form)
            volumes = (whiten.T @ whiten * samples).sum(-1).mean(-1)
            return volumes, jnp.broadcast_to(form, samples.shape)

        _, equal_shapes, _ = self.rule.flags
        volumes, forms = jax.lax.cond(equal_shapes, shared_form, own_forms)
        return self._pool_if_equal(volumes), forms

    def best_angles(self, _: Array, partners: Array, __: Array, projected: Array) -> Array:
        """Return the angles by which to turn common axes, as `rotations.sweep` asks."""
        precisions = self.shares[:, None] / self.fit_variances(diagonal(projected))[1]
        a, b = pair_terms(projected, precisions, partners)
        return jnp.arctan2(b.sum(0), jnp.abs(a.sum(0)))[None] / 2

    def _pool_if_equal(self, volumes: Float[Array, " K"]) -> Float[Array, " K"]:
        equal_volumes, _, _ = self.rule.flags
        return jnp.where(equal_volumes, (self.shares * volumes).sum(), volumes)


def _geometric_mean(values: Float[Array, "*batch d"]) -> Float[Array, "*batch 1"]:
    return jnp.exp(jnp.log(values).mean(-1, keepdims=True))
