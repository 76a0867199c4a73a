"""Random numbers inside compiled code, under the names NumPy's generator uses."""

from __future__ import annotations

from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from bayesgda.backend.arrays import Array, Scalar, namespace, safe_divide

_GAMMA_TRIES = 8  # each is accepted 95% of the time or more, so all fail less than once in 1e10
_LEAST_CHI_SQUARE = 1e-100  # keeps draws on very few degrees of freedom invertible
KEY_KIND = "philox4x32"  # compiles four times as fast as JAX's default


def new_key(seed: Scalar) -> jax.Array:
    """Return a key for compiled code."""
    return jax.random.key(seed, impl=KEY_KIND)


def new_seeds(rng: np.random.Generator, n: int) -> Int[Array, " n"]:
    """Draw seeds for `n` independent streams."""
    return rng.integers(2**62, size=n)


def new_seed(random_state: Seed) -> int:
    """Draw the seed of one stream, from anything that `numpy.random.default_rng` takes."""
    return int(new_seeds(np.random.default_rng(random_state), 1)[0])


class Stream:
    """Traced counterpart of `numpy.random.Generator`, so that one function can serve both."""

    def __init__(self, key: jax.Array) -> None:
        self._key, self._used = key, 0

    def key(self) -> jax.Array:
        """Return a key that has not been used."""
        self._used += 1
        return jax.random.fold_in(self._key, self._used)

    def random(self, shape: tuple[int, ...]) -> Array:
        """Draw uniforms on [0, 1)."""
        return jax.random.uniform(self.key(), shape)

    def standard_normal(self, shape: tuple[int, ...]) -> Array:
        """Draw standard normals."""
        return jax.random.normal(self.key(), shape)

    def standard_gamma(self, shape_parameter: Float[Array, " *shape"]) -> Float[Array, " *shape"]:
        """Draw gammas by Marsaglia and Tsang's rejection method, making all tries at once.

        `jax.random.gamma` loops over elements, and takes longer to compile than a fit takes to run.
        """
        size = jnp.shape(shape_parameter)
        normal = self.standard_normal((_GAMMA_TRIES, *size))
        log_uniform = jnp.log1p(-self.random((_GAMMA_TRIES + 1, *size)))
        # Gamma(a) = Gamma(a + 1) U^(1/a) extends the method to a < 1.
        offset = shape_parameter + 2 / 3
        cube = (1 + normal / jnp.sqrt(9 * offset)) ** 3
        accepted = log_uniform[1:] < normal**2 / 2 + offset * (1 - cube + jnp.log(cube))
        first = jnp.ones(size)
        for attempt in range(_GAMMA_TRIES):
            first = jnp.where(accepted[attempt], cube[attempt], first)
        return offset * first * jnp.exp(log_uniform[0] / shape_parameter)


Random: TypeAlias = Stream | np.random.Generator
Seed: TypeAlias = (
    int | np.integer | np.random.Generator | np.random.RandomState | np.random.SeedSequence | None
)


def chi_square(rng: Random, df: Float[Array, " *shape"]) -> Float[Array, " *shape"]:
    """Draw chi-squares."""
    return 2 * rng.standard_gamma(df / 2) + _LEAST_CHI_SQUARE


def chi_square_above(rng: Random, df: Array, least: Array, current: Array) -> Array:
    """Draw chi-squares cut off below `least`; where a plain draw falls short, move `current`.

    The move is a slice step on ``exp(-x/2)``, so a floor far in the tail cannot freeze the chain.
    """
    fresh, (height, position) = chi_square(rng, df), rng.random((2, *df.shape))
    xp = namespace(fresh, current)
    most = current - 2 * xp.log1p(-height)
    moved = most * (1 - position * (1 - (least / most) ** (df / 2))) ** (2 / df)
    return xp.where(fresh > least, fresh, moved)


def dirichlet(rng: Random, concentration: Float[Array, "*batch K"]) -> Float[Array, "*batch K"]:
    """Draw from a Dirichlet; components of concentration zero get weight zero."""
    is_used = concentration > 0
    gammas = chi_square(rng, 2 * namespace(concentration).where(is_used, concentration, 1.0))
    gammas *= is_used
    return safe_divide(gammas, gammas.sum(-1, keepdims=True))


def categorical(
    odds: Float[Array, " K *#shape"], uniforms: Float[Array, " *#shape"]
) -> Int[Array, " *shape"]:
    """Turn uniforms into categories, with chances in proportion to `odds` along the first axis."""
    cumulative = odds.cumsum(0)
    return (cumulative[:-1] <= cumulative[-1] * uniforms).sum(0)
