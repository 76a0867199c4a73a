"""Factorise stacks of matrices, in NumPy or JAX."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float
from scipy.linalg.lapack import dtrtri

from bayesgda.backend.arrays import Array, diagonal, namespace

_INLINE_FLOPS = 90_000  # under half of the work at which jaxlib spreads a stack over its threads
_EIGH_EFFORT = 12  # an eigendecomposition's cost, in units of d^3
_ONE_BY_ONE_FROM = 13  # features from which LAPACK's triangular inverse repays a call a matrix


def each_matrix(function: Callable[..., Array], *stacks: Array, effort: int = 1) -> Array:
    """Apply a JAX function to arrays with the leading axes of the first, which is (..., d, d).

    For a large stack, jaxlib 0.10 makes a pool thread wait for others in the same pool, and so
    deadlocks once several do it together. Stacks are therefore fed in pieces too small for that;
    `effort` is the function's cost in units of d^3.
    """
    leading, d = stacks[0].shape[:-2], stacks[0].shape[-1]
    n_matrices, most = math.prod(leading), max(_INLINE_FLOPS // (effort * d**3 + 1), 1)
    if n_matrices <= most:
        return function(*stacks)
    size = max(n for n in range(1, most + 1) if n_matrices % n == 0)  # leaves no odd piece

    def in_pieces(*stacks: Array) -> Array:
        pieces = [stack.reshape(-1, size, *stack.shape[len(leading) :]) for stack in stacks]
        result = jax.lax.map(lambda piece: function(*piece), pieces)
        return result.reshape(*leading, *result.shape[2:])

    return jax.lax.platform_dependent(*stacks, cpu=in_pieces, default=function)


def cholesky(matrices: Float[Array, "*batch d d"]) -> Float[Array, "*batch d d"]:
    """Return lower Cholesky factors."""
    if namespace(matrices) is np:
        return np.linalg.cholesky(matrices)
    return each_matrix(jnp.linalg.cholesky, matrices)


def cholesky_of_product(roots: Float[Array, "*batch m d"]) -> Float[Array, "*batch m m"]:
    """Return the Cholesky factors of ``roots roots'``, without squaring the condition number."""
    xp = namespace(roots)
    lower = xp.linalg.qr(roots.mT)[1].mT
    return lower * xp.sign(diagonal(lower))[..., None, :]


def eigenvectors(matrices: Float[Array, "*batch d d"]) -> Float[Array, "*batch d d"]:
    """Return the eigenvectors of traced symmetric matrices, as columns, smallest first."""
    return each_matrix(lambda piece: jnp.linalg.eigh(piece)[1], matrices, effort=_EIGH_EFFORT)


def invert_lower(lower: Float[Array, "*batch d d"]) -> Float[Array, "*batch d d"]:
    """Invert lower-triangular matrices, however unequal the scales of their rows."""
    d = lower.shape[-1]
    if namespace(lower) is not np:
        solve = partial(jax.lax.linalg.triangular_solve, left_side=True, lower=True)
        identity = jnp.broadcast_to(jnp.eye(d, dtype=lower.dtype), lower.shape)
        return each_matrix(solve, lower, identity)
    if d >= _ONE_BY_ONE_FROM:
        inverses = [dtrtri(matrix.T)[0].T for matrix in lower.reshape(-1, d, d)]
        return np.array(inverses).reshape(lower.shape)
    pivots = diagonal(lower)
    return np.linalg.inv(lower / pivots[..., None]) / pivots[..., None, :]
