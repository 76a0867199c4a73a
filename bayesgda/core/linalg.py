"""Factorise stacks of matrices, in NumPy or JAX."""

import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from scipy.linalg.lapack import dtrtri

from bayesgda.core.arrays import Array, diagonal, namespace

_INLINE_FLOPS = 90_000  # under half of the work at which jaxlib spreads a stack over its threads


def each_matrix(function: Callable[..., Array], *stacks: Array, effort: int = 1) -> Array:
    """Apply a JAX function to arrays with the leading axes of the first, which is (..., d, d).

    For a large stack, jaxlib 0.10 makes a pool thread wait for others in the same pool, and so
    deadlocks once several do it together. Stacks are therefore fed in pieces too small for that;
    `effort` is the function's cost in units of d^3.
    """
    leading, d = stacks[0].shape[:-2], stacks[0].shape[-1]
    size = max(_INLINE_FLOPS // (effort * d**3 + 1), 1)
    if math.prod(leading) <= size:
        return function(*stacks)
    size = next(n for n in range(size, 0, -1) if math.prod(leading) % n == 0)  # leaves no odd piece

    def in_pieces(*stacks: Array) -> Array:
        pieces = [stack.reshape(-1, size, *stack.shape[len(leading) :]) for stack in stacks]
        result = jax.lax.map(lambda piece: function(*piece), pieces)
        return result.reshape(*leading, *result.shape[2:])

    return jax.lax.platform_dependent(*stacks, cpu=in_pieces, default=function)


def cholesky(matrices: Array) -> Array:
    """Return lower Cholesky factors."""
    if namespace(matrices) is np:
        return np.linalg.cholesky(matrices)
    return each_matrix(jnp.linalg.cholesky, matrices)


def eigenvectors(matrices: Array) -> Array:
    """Return the eigenvectors of traced symmetric matrices, as columns, smallest first."""
    return each_matrix(lambda piece: jnp.linalg.eigh(piece)[1], matrices, effort=12)


def invert_lower(lower: Array) -> Array:
    """Invert lower-triangular matrices, however unequal the scales of their rows."""
    d = lower.shape[-1]
    if namespace(lower) is not np:
        solve = partial(jax.lax.linalg.triangular_solve, left_side=True, lower=True)
        return each_matrix(
            solve, lower, jnp.broadcast_to(jnp.eye(d, dtype=lower.dtype), lower.shape)
        )
    if d > 12:  # a sixth of the work of a general inverse, but a call for each matrix
        inverses = [dtrtri(matrix.T)[0].T for matrix in lower.reshape(-1, d, d)]
        return np.array(inverses).reshape(lower.shape)
    pivots = diagonal(lower)
    return np.linalg.inv(lower / pivots[..., None]) / pivots[..., None, :]
