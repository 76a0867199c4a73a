"""A finite mixture as a distribution: density, sampling and algebra.

Every method allows leading axes on the parameters, which `jax.vmap` and `Draws` put there, and
gives one result for each mixture of such a stack.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NoReturn, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int
from numpy.typing import ArrayLike

from bayesgda.backend.arrays import Array, append_axes, as_array, move_axis, namespace
from bayesgda.backend.errors import require_memory
from bayesgda.backend.locks import IMPORT_LOCK
from bayesgda.backend.random import Random, Seed, Stream, categorical, chi_square
from bayesgda.backend.trees import concatenate, merge_axes, take_components
from bayesgda.core import algebra
from bayesgda.core.bayes_rule import normalise_with
from bayesgda.core.covariance import (
    Covariance,
    DenseCovariance,
    DiagonalCovariance,
    require_positive_definite,
)
from bayesgda.core.density import Density
from bayesgda.core.scatter import DenseScatter
from bayesgda.core.scoring import log_densities
from bayesgda.core.univariate import Univariate

if TYPE_CHECKING:
    from numpyro.distributions import Distribution

SUM_TOLERANCE = 1e-6  # how far from 1 the shares that a user typed may add up


@jax.tree_util.register_pytree_node_class
class Mixture:
    """The distribution ``p(x) = sum_k weights_k N(x | means_k, covariances_k)``.

    Concrete inputs compute in float64 and return NumPy arrays. A mixture is also a JAX pytree whose
    methods work under ``jit``, ``vmap`` and ``grad``; traced values are not validated. It cannot be
    changed; `replace` makes a new one.

    ``a * A + b * B + c`` is the distribution of that combination of independent variables, and
    ``M @ A`` that of a linear map. A sum may have at most a million components.

    Parameters
    ----------
    weights : array-like of shape (K,)
        Non-negative, summing to 1.
    means : array-like of shape (K, d), or (K,) in one dimension
    covariances : array-like of shape (K, d, d), or (K,) in one dimension
        Symmetric and positive definite. For Student-t components these are the scale matrices.
    df : float or array-like of shape (K,), optional
        Degrees of freedom, which make the components Student-t.

    Examples
    --------
    >>> import bayesgda as bg
    >>> a = bg.Mixture([0.25, 0.75], [0.0, 4.0], [1.0, 1.0])
    >>> (2 * a + a).mean
    array([9.])
    """

    __array_ufunc__ = None  # so that ``array * mixture`` and ``matrix @ mixture`` reach this class
    weights: Float[Array, "*batch K"]
    means: Float[Array, "*batch K d"]
    sigma: Covariance
    df: Array | None  # (..., K), or (..., K, d) where columns are independent Student-t variables

    def __init__(
        self,
        weights: ArrayLike,
        means: ArrayLike,
        covariances: ArrayLike,
        df: ArrayLike | None = None,
    ) -> None:
        arrays = as_array(weights), as_array(means), as_array(covariances)
        vars(self).update(_checked_fields(*arrays, None if df is None else as_array(df)))

    @classmethod
    def of(cls, weights: Array, means: Array, sigma: Covariance, df: Array | None = None) -> Self:
        """Build a mixture around a `Covariance`, unchecked."""
        mixture = object.__new__(cls)
        vars(mixture).update(weights=weights, means=means, sigma=sigma, df=df)
        return mixture

    @classmethod
    def from_factor(
        cls, weights: Array, means: Array, factor: Array, df: Array | None = None
    ) -> Self:
        """Build a mixture from a `factor` in either of its shapes, unchecked."""
        kind = DiagonalCovariance if factor.ndim == means.ndim else DenseCovariance
        return cls.of(weights, means, kind(factor), df)

    def replace(self, **changes: Array | Covariance | None) -> Self:
        """Return an unchecked copy with some of `weights`, `means`, `factor` and `df` changed."""
        fields: dict[str, Any] = vars(self) | changes
        if "factor" in fields:
            del fields["sigma"]
            return self.from_factor(**fields)
        return self.of(**fields)

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError(f"A mixture cannot be changed; use replace({name}=...) for a new one.")

    def tree_flatten(self) -> tuple[tuple[Any, ...], None]:
        """Return the arrays, for JAX."""
        return (self.weights, self.means, self.sigma, self.df), None

    @classmethod
    def tree_unflatten(cls, _: None, fields: Sequence[Any]) -> Self:
        """Rebuild from the arrays, for JAX."""
        return cls.of(*fields)

    # Parameters

    @property
    def n_components(self) -> int:
        """K."""
        return self.means.shape[-2]

    @property
    def n_features(self) -> int:
        """d."""
        return self.means.shape[-1]

    @property
    def is_diagonal(self) -> bool:
        """Whether `factor` holds standard deviations only."""
        return self.sigma.layout.is_diagonal

    @property
    def factor(self) -> Array:
        """Cholesky factors (K, d, d), or standard deviations (K, d) if diagonal."""
        return self.sigma.one_each().root

    @property
    def cholesky(self) -> Float[Array, "*batch K d d"]:
        """Lower Cholesky factors of `covariances`, (K, d, d)."""
        return self.sigma.cholesky

    @property
    def covariances(self) -> Float[Array, "*batch K d d"]:
        """The components' covariances (scale matrices, if Student-t), (K, d, d)."""
        return self.sigma.matrices

    @property
    def variances(self) -> Float[Array, "*batch K d"]:
        """The diagonals of `covariances`, (K, d)."""
        return self.sigma.variances

    @property
    def mean(self) -> Float[Array, "*batch d"]:
        """``E[x] = sum_k pi_k mu_k``, (d,)."""
        return (self.weights[..., None] * self.means).sum(-2)

    @property
    def covariance(self) -> Float[Array, "*batch d d"]:
        """``Cov[x] = sum_k pi_k (Cov_k + (mu_k - E[x])(mu_k - E[x])')``, (d, d)."""
        shares = self.weights
        if self.df is not None:  # a Student-t's covariance is its scale times df / (df - 2)
            shares = shares * self.df / namespace(self.df).where(self.df > 2, self.df - 2, np.nan)
        within = DenseScatter.convert(self.sigma.scatter().total(shares))
        gaps = self.means - self.mean[..., None, :]
        return within.plus_outer(gaps, self.weights).matrices[..., 0, :, :]

    # Arrangements of the components

    def select(self, components: Int[Array, "*batch chosen"]) -> Self:
        """Return some of the components, in the given order and with their weights unchanged."""
        weights, means, df = take_components((self.weights, self.means, self.df), components)
        return self.of(weights, means, self.sigma.select(components), df)

    def flatten(self) -> Mixture:
        """Lay the components of all draws side by side, with their weights unchanged."""
        fields, _ = self.tree_flatten()
        if self.weights.ndim > 1:
            fields = merge_axes(fields, self.weights.ndim)
        return Mixture.of(*fields)

    def unshared(self) -> Self:
        """Return the same distribution with a covariance factor for every component."""
        return self.replace(sigma=self.sigma.one_each())

    @classmethod
    def join(cls, stacks: Sequence[Mixture]) -> Self:
        """Concatenate stacks of mixtures along their first axis."""
        if len({stack.sigma.repeats for stack in stacks}) > 1:
            stacks = [stack.unshared() for stack in stacks]
        return cls.of(*concatenate([stack.tree_flatten()[0] for stack in stacks]))

    def density(self) -> Density:
        """Prepare the components (of all draws, side by side) for evaluating many rows."""
        flat = self.flatten()
        return Density.of(flat.weights, flat.means, flat.sigma, flat.df)

    # The distribution

    def log_prob(self, x: ArrayLike) -> Array:
        """Return ``log p(x)``, (...,), for points (..., d). In one dimension d may be left out.

        NaN cells are integrated out.
        """
        points, d = as_array(x), self.n_features
        if d == 1 and (points.ndim < 2 or points.shape[-1] != 1):
            points = points[..., None]
        if points.shape[-1:] != (d,):
            raise ValueError(
                f"Points must have {d} coordinates on their last axis; got {points.shape}."
            )
        values = log_densities(self.density(), self.weights, points.reshape(-1, d))
        return values.reshape(self.weights.shape[:-1] + points.shape[:-1])[()]

    def cdf(self, x: ArrayLike) -> Array:
        """Return ``P(X <= x)`` of a one-dimensional mixture, in the shape of `x`."""
        points = as_array(x)
        return self._univariate("cdf", points).cdf(points)

    def quantile(self, q: ArrayLike) -> Array:
        """Return the inverse of `cdf`, in the shape of `q`."""
        levels = as_array(q)
        return self._univariate("quantile", levels).quantile(levels)

    def sample(
        self, n: int = 1, random_state: Seed | jax.Array = None
    ) -> tuple[Float[Array, "*batch n d"], Int[Array, "*batch n"]]:
        """Draw `n` points (n, d) and their components (n,), in random order.

        `random_state` is anything `numpy.random.default_rng` takes or, for tracing, a JAX key.
        """
        batch = self.weights.shape[:-1]
        require_memory("The sample", *batch, n, self.n_features)
        rng: Random
        if isinstance(random_state, jax.Array):
            rng = Stream(random_state)
        else:
            rng = np.random.default_rng(random_state)
        uniforms = rng.random((*batch, n))
        xp = namespace(uniforms, self.weights)
        if batch:
            labels = categorical(move_axis(self.weights, -1, 0)[..., None], uniforms)
        else:  # which takes no memory for each pair of a point and a component
            labels = xp.searchsorted(self.weights.cumsum()[:-1], uniforms, side="right")
        return self.sample_components(labels, rng), labels

    def sample_components(
        self, labels: Int[Array, "*batch n"], rng: Random
    ) -> Float[Array, "*batch n d"]:
        """Draw one point (n, d) from each of the components `labels` (n,)."""
        flat, K = self.flatten(), self.n_components
        if namespace(labels) is jnp:
            flat = jax.tree.map(jnp.asarray, flat)
        firsts = np.arange(0, flat.n_components, K).reshape(*self.weights.shape[:-1], 1)
        components = (firsts + labels).ravel()
        noise = rng.standard_normal((len(components), self.n_features))
        noise = flat.sigma.colour_rows(noise, components)
        if flat.df is not None:
            df = flat.df.reshape(flat.n_components, -1)[components]
            noise = noise * (df / chi_square(rng, df)) ** 0.5
        return (flat.means[components] + noise).reshape(*labels.shape, self.n_features)

    def marginal(self, features: ArrayLike) -> Self:
        """Return the distribution of the coordinates `features`: an index or a list of them."""
        keep, df = self._coordinates(features), self.df
        if df is not None and df.ndim == self.means.ndim:
            df = df[..., keep]
        return self.of(self.weights, self.means[..., keep], self.sigma.marginal(keep), df)

    def condition(self, features: ArrayLike, values: ArrayLike) -> Self:
        """Return the distribution of the other coordinates given ``x[features] = values``.

        With g the given coordinates and r the rest, weights become proportional to
        ``pi_k p_k(x_g)``, means ``mu_r + S_rg S_gg^-1 (x_g - mu_g)`` and covariances
        ``S_rr - S_rg S_gg^-1 S_gr``. A Student-t gains one degree of freedom a given coordinate.
        """
        given, point = self._coordinates(features), as_array(values).reshape(-1)
        rest = np.setdiff1d(np.arange(self.n_features), given)
        if len(point) != len(given) or not len(rest):
            raise ValueError("Give one value for each of `features`, and leave a coordinate free.")
        if isinstance(point, np.ndarray) and not np.isfinite(point).all():
            raise ValueError("The values to condition on must be finite.")
        scores = self.marginal(given).density().unweighted().score(point[:, None])
        log_likelihoods = scores.log_joint.reshape(self.weights.shape)
        weights = normalise_with(self.weights.T, log_likelihoods.T)[0].T
        shifts, sigma = self.sigma.condition(given, rest, point - self.means[..., given])
        df = self.df
        if df is not None:
            distances = scores.distances.reshape(self.weights.shape)
            sigma = sigma.scaled(((df + distances) / (df + len(given))) ** 0.5)
            df = df + len(given)
        return self.of(weights, self.means[..., rest] + shifts, sigma, df)

    def to_numpyro(self) -> Distribution:
        """Return the same distribution as a NumPyro ``MixtureSameFamily``, in JAX's precision."""
        with IMPORT_LOCK:
            # ArviZ loads NumPyro lazily, and `import numpyro.distributions` would then run twice.
            from numpyro import distributions as dist

        own = jax.tree.map(jnp.asarray, self)
        if self.df is None:
            components = dist.MultivariateNormal(own.means, scale_tril=own.cholesky)
        else:
            components = dist.MultivariateStudentT(own.df, own.means, own.cholesky)
        return dist.MixtureSameFamily(dist.Categorical(probs=own.weights), components)

    # Algebra

    def affine(self, matrix: ArrayLike, shift: ArrayLike = 0.0) -> Self:
        """Return the distribution of ``matrix @ x + shift``; `matrix` (m, d) needs rank m."""
        return algebra.shifted(algebra.mapped(self, matrix), shift)

    def __add__(self, other: Mixture | ArrayLike) -> Mixture:
        if isinstance(other, Mixture):
            return algebra.convolved(self, other)
        return algebra.shifted(self, other)

    def __mul__(self, scale: ArrayLike) -> Self:
        if isinstance(scale, Mixture):
            return NotImplemented
        return algebra.rescaled(self, scale)

    __radd__, __rmul__ = __add__, __mul__

    def __rmatmul__(self, matrix: ArrayLike) -> Self:
        return self.affine(matrix)

    def __truediv__(self, scale: ArrayLike) -> Self:
        return self * (1 / as_array(scale))

    def __neg__(self) -> Self:
        return self.replace(means=-self.means)

    def __sub__(self, other: Mixture | ArrayLike) -> Mixture:
        return self + (-other if isinstance(other, Mixture) else -as_array(other))

    def __rsub__(self, other: ArrayLike) -> Mixture:
        return -self + other

    def __repr__(self) -> str:
        family = "Gaussian" if self.df is None else "Student-t"
        draws = f", draws {self.weights.shape[:-1]}" if self.weights.ndim > 1 else ""
        sizes = f"{self.n_components} {family} components, d={self.n_features}"
        return f"<{type(self).__name__}: {sizes}{draws}>"

    def _coordinates(self, features: ArrayLike) -> Int[Array, " m"]:
        chosen = np.arange(self.n_features)[np.atleast_1d(features)]
        if not 0 < len(chosen) == len(set(chosen)):
            raise ValueError(f"`features` must be distinct coordinates; got {features!r}.")
        return chosen

    def _univariate(self, method: str, points: Array) -> Univariate:
        """Return the components, with room for the axes of `points` after any of the draws."""
        if self.n_features != 1:
            raise ValueError(f"{method} needs one dimension; take a marginal first.")
        require_memory(f"The {method} of each component", self.weights.size, points.size)
        shape = (*self.weights.shape[:-1], *[1] * points.ndim, self.n_components)
        parts = Univariate(self.weights, self.means, self.sigma.pivots, self.df)
        return jax.tree.map(lambda part: part.reshape(shape), parts)


def _checked_fields(
    weights: Array, means: Array, covariances: Array, df: Array | None
) -> dict[str, Any]:
    """Return the fields of a mixture from a user's arguments, checking those that are concrete."""
    if means.ndim == 1 and covariances.size == means.size:
        means, covariances = means[:, None], append_axes(covariances.ravel(), 2)
    K, d = means.shape if means.ndim == 2 else (-1, -1)
    if weights.shape != (K,) or covariances.shape != (K, d, d):
        raise ValueError(
            "weights, means and covariances must have shapes (K,), (K, d) and (K, d, d);"
            f" got {weights.shape, means.shape, covariances.shape}."
        )
    if df is not None:
        df = df * np.ones(K)
    if namespace(weights) is np:
        require_shares(weights, "weights")
    if isinstance(means, np.ndarray) and not np.isfinite(means).all():
        raise ValueError("means must be finite.")
    if df is not None and namespace(df) is np and not np.all((df > 0) & (df < np.inf)):
        raise ValueError(f"df must be positive and finite; got {df}.")
    if namespace(covariances) is np:
        require_positive_definite(covariances, "covariances")
    sigma = Covariance.of(DenseScatter(covariances))
    return {"weights": weights, "means": means, "sigma": sigma, "df": df}


def require_shares(shares: Float[Array, " K"], name: str) -> None:
    """Raise unless the numbers are probabilities of exclusive events."""
    if not (np.all(shares >= 0) and abs(shares.sum() - 1) < SUM_TOLERANCE):
        raise ValueError(f"{name} must be non-negative and sum to 1; got {shares}.")
