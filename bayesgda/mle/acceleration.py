"""SQUAREM: squared extrapolation of EM's path (Varadhan and Roland, 2008).

It extrapolates the expected moments, not the parameters, so every trial still satisfies the
structure. Passes come in cycles of three: two plain steps, then the extrapolation.
"""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bayesgda.backend.arrays import Flag, Scalar
from bayesgda.backend.trees import choose
from bayesgda.mle.expectations import DF_RANGE, Expectations

CYCLE = 3
_GROWTH = 4.0  # the first bound on the step length, and its growth each time it is reached
_LEAST_BOUND = 2.0  # after a failure the bound halves, but stays an extrapolation


class Path(NamedTuple):
    """The first and second differences, r and v, of three successive expectations."""

    r: Expectations
    v: Expectations
    step_length: Scalar  # ``|r| / |v|``, which is about ``1 / (1 - rate)``


class Squarem(NamedTuple):
    """The next M-step's input, the one before it, and how far that input was extrapolated."""

    trial: Expectations
    previous: Expectations
    step_length: Scalar  # 1 for a plain step
    max_step_length: Scalar

    @classmethod
    def start(cls, expectations: Expectations) -> Squarem:
        """Begin with a plain step."""
        return cls(expectations, expectations, np.float64(1), np.float64(_GROWTH))

    @property
    def is_extrapolated(self) -> Flag:
        """Whether `trial` lies beyond the plain step, and so may lower the likelihood."""
        return self.step_length > 1

    def path(self, latest: Expectations) -> Path:
        """Return the path through `previous`, `trial` and the expectations that followed."""
        r = jax.tree.map(jnp.subtract, self.trial, self.previous)
        v = jax.tree.map(lambda new, old, first: new - old - first, latest, self.trial, r)
        ratio = jnp.sqrt(r.size(latest.moments) / v.size(latest.moments))
        return Path(r, v, jnp.nan_to_num(ratio, nan=1.0))

    def advance(
        self,
        path: Path,
        plain: Expectations,
        extrapolates: Flag,
        was_accepted: Flag,
        estimates_df: Flag,
    ) -> Squarem:
        """Choose the next trial: ``previous + 2 a r + a^2 v`` at step length a, or else `plain`."""
        length = jnp.where(extrapolates, jnp.clip(path.step_length, 1, self.max_step_length), 1.0)
        far = jax.tree.map(
            lambda start, r, v: start + 2 * length * r + length**2 * v,
            self.previous,
            path.r,
            path.v,
        )
        if plain.log_df is not None:
            bounded = jnp.clip(far.log_df, *np.log(DF_RANGE))
            far = far._replace(log_df=jnp.where(estimates_df, bounded, plain.log_df))
        was_bounded = self.step_length == self.max_step_length
        bound = jnp.where(was_bounded, _GROWTH * self.step_length, self.max_step_length)
        bound = jnp.where(was_accepted, bound, jnp.maximum(self.step_length / 2, _LEAST_BOUND))
        return Squarem(
            trial=choose(length > 1, far, plain),
            previous=self.trial,
            step_length=length,
            max_step_length=bound,
        )
