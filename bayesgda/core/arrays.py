"""One source for NumPy and JAX: the same function runs compiled in a loop, or at once on the host.

Throughout the core a covariance, a scatter or a Cholesky factor has shape (..., d, d), or (..., d)
when it is diagonal, so that diagonal structures cost O(d).
"""

from types import ModuleType
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import jax.scipy.special
import numpy as np
import scipy.special

Array: TypeAlias = Any  # a NumPy array, a JAX array or a tracer
T = TypeVar("T")

MEMORY_LIMIT = 8 * 2**30  # bytes in one array of parameters or draws


def namespace(*arrays: Array) -> ModuleType:
    """Return ``jax.numpy`` if any argument belongs to JAX, and otherwise ``numpy``."""
    return jnp if any(isinstance(array, jax.Array) for array in arrays) else np


def special(xp: ModuleType) -> ModuleType:
    """Return the special functions that go with a namespace."""
    return scipy.special if xp is np else jax.scipy.special


def as_array(value: Any) -> Array:
    """Convert concrete input to NumPy float64; leave traced input in its own dtype."""
    if isinstance(value, np.ndarray):
        return value.astype(np.float64, copy=False)
    try:
        return np.asarray(value, dtype=np.float64)
    except jax.errors.TracerArrayConversionError:
        return jnp.asarray(value)


def stack(trees: list[T]) -> T:
    """Stack like pytrees along a new first axis."""
    return jax.tree.map(lambda *leaves: namespace(*leaves).stack(leaves), *trees)


def take(tree: T, index: Any) -> T:
    """Index the leading axes of every array in a pytree."""
    return jax.tree.map(lambda leaf: leaf[index], tree)


def choose(condition: Array, if_true: T, if_false: T) -> T:
    """Select between like pytrees on a traced condition."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)


def diagonal(matrices: Array) -> Array:
    """Return the diagonals of (..., d, d) matrices."""
    return matrices.diagonal(axis1=-2, axis2=-1)


def embed(diagonals: Array) -> Array:
    """Return the (..., d, d) matrices with the given (..., d) diagonals."""
    return diagonals[..., None] * np.eye(diagonals.shape[-1], dtype=diagonals.dtype)


def safe_divide(top: Array, bottom: Array) -> Array:
    """Divide sums by their counts, taking an empty sum over a zero count to be zero."""
    return top / namespace(bottom).where(bottom == 0, 1.0, bottom)


def require_memory(what: str, *shape: int) -> None:
    """Refuse a float64 array past `MEMORY_LIMIT` before any of it is allocated."""
    needed = 8 * np.prod(shape, dtype=float)
    if needed > MEMORY_LIMIT:
        raise MemoryError(
            f"{what} ({' x '.join(map(str, shape))} numbers) would need {needed / 2**30:,.1f} GiB;"
            f" the limit is {MEMORY_LIMIT // 2**30} GiB."
        )
