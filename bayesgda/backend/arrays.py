"""One source for NumPy and JAX: the same function runs compiled in a loop, or at once on the host.

Annotations name each array's axes. Throughout, n counts rows and B the rows of a block, d features,
K components, G distinct covariance matrices, and S draws. ``*batch`` is any leading axes.
"""

from __future__ import annotations

from types import ModuleType
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import jax.scipy.special
import numpy as np
import scipy.special
from jaxtyping import Float
from numpy.typing import ArrayLike

Array: TypeAlias = np.ndarray | jax.Array  # a tracer is a `jax.Array` too
Scalar: TypeAlias = float | np.floating | np.integer | Array  # one number, which may be traced
Flag: TypeAlias = bool | np.bool_ | Array  # one truth value, likewise
Index: TypeAlias = Any  # whatever goes between square brackets


def namespace(*arrays: object) -> ModuleType:
    """Return ``jax.numpy`` if any argument belongs to JAX, and otherwise ``numpy``."""
    for array in arrays:
        if isinstance(array, jax.Array):
            return jnp
    return np


def special(xp: ModuleType) -> ModuleType:
    """Return the special functions that go with a namespace."""
    return scipy.special if xp is np else jax.scipy.special


def as_array(value: ArrayLike) -> Array:
    """Convert concrete input to NumPy float64; leave traced input in its own dtype."""
    if isinstance(value, np.ndarray):
        return value.astype(np.float64, copy=False)
    try:
        return np.asarray(value, dtype=np.float64)
    except jax.errors.TracerArrayConversionError:
        return jnp.asarray(value)


def diagonal(matrices: Float[Array, "*batch d d"]) -> Float[Array, "*batch d"]:
    """Return the diagonals of matrices."""
    return matrices.diagonal(axis1=-2, axis2=-1)


def embed(diagonals: Float[Array, "*batch d"]) -> Float[Array, "*batch d d"]:
    """Return the matrices with the given diagonals."""
    return diagonals[..., None] * np.eye(diagonals.shape[-1], dtype=diagonals.dtype)


def append_axes(values: Array, n_axes: int) -> Array:
    """Append axes of length 1, so that each number broadcasts against a vector or a matrix."""
    return values.reshape(values.shape + (1,) * n_axes)


def move_axis(array: Array, source: int, destination: int) -> Array:
    """Move one axis, in either library."""
    return namespace(array).moveaxis(array, source, destination)


def safe_divide(top: Array, bottom: Scalar) -> Array:
    """Divide sums by their counts, taking an empty sum over a zero count to be zero."""
    return top / namespace(bottom).where(bottom == 0, 1.0, bottom)


def read_only(array: Array) -> Array:
    """Return a view through which a fit's numbers cannot be changed."""
    view = np.asarray(array).view()
    view.flags.writeable = False
    return view
