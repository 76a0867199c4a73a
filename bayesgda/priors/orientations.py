"""Random orthogonal axes: their prior as NumPyro variables, and a Gibbs step that turns them."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Float

from bayesgda.backend.arrays import Array, diagonal
from bayesgda.backend.random import Stream
from bayesgda.core.rotations import pair_terms, sweep

_SIGN_PULL = 3.0  # any value is exact; less lets chains stray, and more forces shorter steps


class Orientations(NamedTuple):
    """``p(D) ∝ exp(concentration * sum_j (D_j . centre_j)^2)``, for G sets of axes.

    `chart` holds the axes from which the NumPyro variables measure each set. Any chart gives the
    same distribution, but NUTS moves best near its centre.
    """

    centre: Float[Array, "d d"]
    concentration: Float[Array, ""]
    chart: Float[Array, "G d d"]

    def numpyro_model(self) -> Float[Array, "G d d"]:
        """Sample a ``tilt`` from the chart, and record the ``axes`` that it gives."""
        import numpyro

        from bayesgda.priors.distributions import UniformRotation

        uniform = UniformRotation(*self.chart.shape[:2])
        rotation = uniform.rotation(numpyro.sample("tilt", uniform))
        numpyro.factor("signs", log_sign_share(diagonal(rotation)).sum())
        axes = self.chart @ rotation
        numpyro.factor(
            "orientation", self.concentration * (diagonal(self.centre.T @ axes) ** 2).sum()
        )
        return numpyro.deterministic("axes", axes)

    def alignment(self, axes: Float[Array, "G d d"]) -> Float[Array, "d d"]:
        """Return the log-prior of putting axis j, in every set, in place i."""
        return self.concentration * ((self.centre.T @ axes) ** 2).sum(0)

    def turn(
        self,
        axes: Float[Array, "G d d"],
        precisions: Float[Array, "#K d"],
        scatters: Float[Array, "K d d"],
        rng: Stream,
    ) -> tuple[Float[Array, "G d d"], Float[Array, "K d"]]:
        """Turn each pair of axes by an angle from its von Mises conditional, by slice sampling.

        Return the new axes, and the scatters along them.
        """
        n_sets, d, _ = axes.shape
        uniforms = rng.random((d, 2, n_sets, d))

        def angles(step: Array, partners: Array, axes: Array, projected: Array) -> Array:
            a, b = pair_terms(projected, precisions, partners)
            if n_sets == 1:
                a, b = a.sum(0, keepdims=True), b.sum(0, keepdims=True)
            cosines = self.centre.T @ axes
            own, cross = diagonal(cosines), cosines[:, jnp.arange(d), partners]
            along, across = (jnp.square(own) - jnp.square(cross)) / 2, jnp.multiply(own, cross)
            a += self.concentration * (along + along[:, partners])
            b += self.concentration * (across - across[:, partners])
            mode, (height, position) = jnp.arctan2(b, a), uniforms[step]
            reach = jnp.sin(mode / 2) ** 2 - jnp.log(height) / (2 * jnp.hypot(a, b))
            return mode / 2 + jnp.arcsin(jnp.sqrt(jnp.minimum(reach, 1.0))) * (2 * position - 1)

        # Rounding error would build up over a long chain; one Newton step restores orthogonality.
        return sweep(1.5 * axes - 0.5 * axes @ axes.mT @ axes, scatters, angles)


def log_sign_share(cosines: Float[Array, "*batch d"]) -> Float[Array, " *batch"]:
    """Return a rotation's share among its copies with pairs of axes reversed.

    The copies give the same covariances, but lie at the chart's infinity, where chains get lost.
    Shares in proportion to ``exp(c trace)`` sum to 1 over the copies, so weighting by them keeps
    chains near the chart's centre and leaves the posterior of the covariances exactly as it was.
    """
    scores = 2 * _SIGN_PULL * cosines
    log_even = jnp.log((1 + jnp.tanh(scores / 2).prod(-1)) / 2)
    return jax.nn.log_sigmoid(scores).sum(-1) - log_even
