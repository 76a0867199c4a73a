"""The distributions of shifts, linear maps and sums of variables that follow mixtures."""

from __future__ import annotations

from typing import TYPE_CHECKING, TypeVar

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from bayesgda.backend.arrays import Array, as_array, namespace
from bayesgda.backend.errors import require_memory
from bayesgda.core.covariance import Covariance

if TYPE_CHECKING:
    from bayesgda.core.mixture import Mixture

M = TypeVar("M", bound="Mixture")

MAX_COMPONENTS = 1_000_000
_DEPENDENT = (
    1e-14  # a coordinate's share of its own spread, given the others, that is only rounding
)
_NO_DENSITY = "The map must be finite and of full rank to leave a density."


def shifted(mixture: M, shift: ArrayLike) -> M:
    """Return the distribution of ``x + shift``."""
    return mixture.replace(means=mixture.means + _per_feature(shift, mixture.n_features))


def rescaled(mixture: M, scale: ArrayLike) -> M:
    """Return the distribution of ``scale * x``."""
    factors = _per_feature(scale, mixture.n_features)
    if namespace(factors) is np and not factors.all():
        raise ValueError(_NO_DENSITY)
    return mixture.replace(means=mixture.means * factors, sigma=mixture.sigma.in_units(factors))


def mapped(mixture: M, matrix: ArrayLike) -> M:
    """Return the distribution of ``matrix @ x``."""
    rows, d = as_array(matrix), mixture.n_features
    if rows.ndim == 1:
        rows = rows[None]
    if rows.ndim != 2 or not len(rows) <= rows.shape[1] == d:
        raise ValueError(f"Expected a matrix (m <= d, d = {d}): {rows.shape}.")
    sigma = mixture.sigma.mapped(rows)
    is_concrete = namespace(sigma.root, sigma.sizes) is np
    if is_concrete and not (sigma.pivots > _DEPENDENT * np.sqrt(sigma.variances)).all():
        raise ValueError(_NO_DENSITY)
    return mixture.replace(means=mixture.means @ rows.T, sigma=sigma)


def convolved(first: Mixture, second: Mixture) -> Mixture:
    """Return the distribution of the sum of two independent variables: a component a pair."""
    d, size = first.n_features, first.n_components * second.n_components
    if first.df is not None or second.df is not None:
        raise ValueError("Only Gaussian mixtures add: a sum of Student-t variables is not one.")
    if second.n_features != d:
        raise ValueError(f"Cannot add mixtures in {d} and {second.n_features} dimensions.")
    if size > MAX_COMPONENTS:
        raise ValueError(f"The sum has {size:,} components; the limit is {MAX_COMPONENTS:,}.")
    batch = np.broadcast_shapes(first.weights.shape[:-1], second.weights.shape[:-1])
    require_memory("The sum's covariances", *batch, size, d, d)
    left, right = np.divmod(np.arange(size), second.n_components)
    a, b = _components(first, left), _components(second, right)
    sigma = Covariance.of(a.sigma.scatter() + b.sigma.scatter(), size)
    stacked = first if first.weights.ndim >= second.weights.ndim else second
    return stacked.of(a.weights * b.weights, a.means + b.means, sigma)


def _components(mixture: Mixture, chosen: Array) -> Mixture:
    """Take the same components from every mixture of a stack."""
    return mixture.select(np.broadcast_to(chosen, (*mixture.weights.shape[:-1], len(chosen))))


def _per_feature(value: ArrayLike, n_features: int) -> Float[Array, " d"]:
    numbers = as_array(value)
    if numbers.shape not in ((), (n_features,)):
        raise ValueError(f"Expected a number or {n_features} of them; got {numbers.shape}.")
    if isinstance(numbers, np.ndarray) and not np.isfinite(numbers).all():
        raise ValueError(f"Expected finite numbers; got {numbers}.")
    return numbers * np.ones(n_features)
