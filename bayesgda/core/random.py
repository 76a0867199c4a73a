"""Random numbers inside compiled code, under the names NumPy's generator uses."""

from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from bayesgda.core.arrays import Array

_GAMMA_TRIES = 8  # each is accepted 95% of the time or more, so all fail less than once in 1e10


def new_key(seed: Array) -> Array:
    """Return a Philox key, which compiles four times as fast as JAX's default."""
    return jax.random.key(seed, impl="philox4x32")


class Stream:
    """Traced counterpart of `numpy.random.Generator`, so that one function can serve both."""

    def __init__(self, key: Array) -> None:
        self._key, self._used = key, 0

    def key(self) -> Array:
        """Return a key that has not been used."""
        self._used += 1
        return jax.random.fold_in(self._key, self._used)

    def random(self, shape: tuple[int, ...]) -> Array:
        """Draw uniforms on [0, 1)."""
        return jax.random.uniform(self.key(), shape)

    def standard_normal(self, shape: tuple[int, ...]) -> Array:
        """Draw standard normals."""
        return jax.random.normal(self.key(), shape)

    def standard_gamma(self, shape_parameter: Array) -> Array:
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


def chi_square(rng: Random, df: Array) -> Array:
    """Draw chi-squares, kept off zero so that very few degrees of freedom stay invertible."""
    return 2 * rng.standard_gamma(df / 2) + 1e-100
