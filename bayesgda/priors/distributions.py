"""The NumPyro distributions that the priors need and NumPyro lacks.

NumPyro takes seconds to import, so the priors import this inside their `numpyro_model`.
"""

from __future__ import annotations

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular
from jax.scipy.special import gammaincc
from jaxtyping import Float
from numpyro import distributions as dist

from bayesgda.backend.arrays import Array
from bayesgda.backend.linalg import each_matrix
from bayesgda.core.covariance import Covariance
from bayesgda.core.density import LOG_TWO_PI

_LOG_RANGE, _BISECTIONS = 80.0, 60  # of a gamma over its mean; they reach float64's precision


class Normal(dist.Distribution):
    """K multivariate normals, with a `Covariance` in any layout."""

    support = dist.constraints.real_vector
    pytree_data_fields = "loc", "sigma"

    def __init__(self, loc: Float[Array, "K d"], sigma: Covariance) -> None:
        self.loc, self.sigma = loc, sigma
        super().__init__(batch_shape=loc.shape[:1], event_shape=loc.shape[1:])

    def sample(self, key: jax.Array, sample_shape: tuple[int, ...] = ()) -> Array:
        noise = jax.random.normal(key, (*self.shape(sample_shape), 1))
        return self.loc + self.sigma.colour(noise)[..., 0]

    def log_prob(self, value: Float[Array, "*batch K d"]) -> Float[Array, "*batch K"]:
        gaps, root = (value - self.loc)[..., None], self.sigma.root
        has_dense_factor_each = root.shape[:-1] == value.shape and self.sigma.sizes is None
        if has_dense_factor_each:  # then a solve is cheaper than an inverse, above all its gradient
            z = each_matrix(partial(solve_triangular, lower=True), root, gaps)[..., 0]
        else:
            z = self.sigma.whiten(gaps)[..., 0]
        return -((z**2 + LOG_TWO_PI).sum(-1) + self.sigma.log_determinants) / 2


class InverseWishart(dist.InverseWishartCholesky):
    """NumPyro's, of the Cholesky factor, evaluated through `each_matrix`.

    NumPyro's check of a factor compiles small programs for every size, which are never freed.
    """

    def __init__(self, df: Float[Array, " G"], scale_tril: Float[Array, "*batch d d"]) -> None:
        super().__init__(df, scale_tril=scale_tril, validate_args=False)

    def log_prob(self, value: Float[Array, "G d d"]) -> Float[Array, " G"]:
        def piece(value: Array, df: Array, root: Array) -> Array:
            wishart = dist.InverseWishartCholesky(df, scale_tril=root, validate_args=False)
            return wishart.log_prob(value)

        root = jnp.broadcast_to(self.scale_tril, value.shape)
        return each_matrix(piece, value, self.concentration, root)


class GammaAbove(dist.Distribution):
    """``chi2(df) / df``, cut off below `least`. Its density omits the constant of the cut."""

    pytree_data_fields = "df", "least"

    def __init__(self, df: Float[Array, ""], least: Float[Array, " *shape"]) -> None:
        self.df, self.least = df, least
        super().__init__(batch_shape=least.shape)

    @dist.constraints.dependent_property(is_discrete=False, event_dim=0)
    def support(self) -> dist.constraints.Constraint:
        return dist.constraints.greater_than(self.least)

    def sample(self, key: jax.Array, sample_shape: tuple[int, ...] = ()) -> Array:
        half, shape = self.df / 2, self.shape(sample_shape)
        tail = jax.random.uniform(key, shape) * gammaincc(half, half * self.least)

        def halve(step: Array, log_excess: Array) -> Array:
            is_below = gammaincc(half, half * (self.least + jnp.exp(log_excess))) > tail
            return log_excess + jnp.where(is_below, _LOG_RANGE, -_LOG_RANGE) * 0.5 ** (step + 1)

        return self.least + jnp.exp(jax.lax.fori_loop(0, _BISECTIONS, halve, jnp.zeros(shape)))

    def log_prob(self, value: Array) -> Array:
        return dist.Gamma(self.df / 2, self.df / 2).log_prob(value)


class UniformRotation(dist.Distribution):
    """Uniform rotations in Cayley's coordinates: ``(I + S)^-1 (I - S)``, with S skew.

    A value is the upper triangle of S, whose density is ``|I + S|^(1-d)`` up to a constant.
    """

    support = dist.constraints.real_vector
    pytree_aux_fields = ("d",)

    def __init__(self, n_rotations: int, d: int) -> None:
        self.d = d
        super().__init__(batch_shape=(n_rotations,), event_shape=(d * (d - 1) // 2,))

    def rotation(self, value: Array) -> Float[Array, "*batch d d"]:
        """Return the rotations that these coordinates stand for."""
        forward = self._identity_plus_skew(value)
        return each_matrix(jnp.linalg.solve, forward, forward.mT)

    def sample(self, key: jax.Array, sample_shape: tuple[int, ...] = ()) -> Array:
        axes = jax.random.orthogonal(key, self.d, (*sample_shape, *self.batch_shape))
        rotation = axes.at[..., 0].multiply(jnp.sign(jnp.linalg.det(axes))[..., None])
        identity = jnp.eye(self.d)
        skew = jnp.linalg.solve(identity + rotation, identity - rotation)
        return skew[..., *np.triu_indices(self.d, 1)]

    def log_prob(self, value: Array) -> Array:
        forward = self._identity_plus_skew(value)
        return (1 - self.d) * each_matrix(lambda piece: jnp.linalg.slogdet(piece)[1], forward)

    def _identity_plus_skew(self, value: Array) -> Array:
        upper = jnp.zeros((*value.shape[:-1], self.d, self.d))
        upper = upper.at[..., *np.triu_indices(self.d, 1)].set(value)
        return jnp.eye(self.d) + upper - upper.mT
