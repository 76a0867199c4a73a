"""A finite mixture as a distribution: density, sampling and algebra."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bayesgda.core.arrays import (
    Array,
    as_array,
    diagonal,
    embed,
    namespace,
    require_memory,
)
from bayesgda.core.density import Density, normalise
from bayesgda.core.linalg import cholesky
from bayesgda.core.random import Stream, chi_square
from bayesgda.core.scoring import map_scores
from bayesgda.core.univariate import mixture_cdf, mixture_quantile

MAX_COMPONENTS = 1_000_000


@jax.tree_util.register_pytree_node_class
class Mixture:
    """The distribution ``p(x) = sum_k weights_k N(x | means_k, covariances_k)``.

    Concrete inputs compute in float64 and return NumPy arrays. A mixture is also a JAX pytree whose
    methods work under ``jit``, ``vmap`` and ``grad``; traced values are not validated.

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
    weights: Array
    means: Array
    factor: Array  # Cholesky factors (K, d, d), or standard deviations (K, d) if diagonal
    df: Array

    def __init__(self, weights: Any, means: Any, covariances: Any, df: Any = None) -> None:
        weights, means, covariances = map(as_array, (weights, means, covariances))
        if means.ndim == 1 and covariances.size == means.size:
            means, covariances = means[:, None], covariances.reshape(-1, 1, 1)
        shapes = weights.shape, means.shape, covariances.shape
        if means.ndim != 2 or shapes != (shapes[1][:1], shapes[1], shapes[1] + shapes[1][1:]):
            raise ValueError(
                "weights, means and covariances must have shapes (K,), (K, d) and (K, d, d);"
                f" got {shapes}."
            )
        if df is not None:
            df = as_array(df) * np.ones(len(weights))
        _validate(weights, means, covariances, df)
        self.weights, self.means, self.df = weights, means, df
        self.factor = cholesky(covariances)

    @classmethod
    def from_factor(
        cls, weights: Array, means: Array, factor: Array, df: Array = None
    ) -> "Mixture":
        """Build a mixture from Cholesky factors, unchecked. Leading axes hold draws."""
        mixture = object.__new__(cls)
        mixture.weights, mixture.means, mixture.factor, mixture.df = weights, means, factor, df
        return mixture

    def tree_flatten(self) -> tuple[tuple[Array, ...], None]:
        """Return the arrays, for JAX."""
        return (self.weights, self.means, self.factor, self.df), None

    @classmethod
    def tree_unflatten(cls, _: None, arrays: tuple[Array, ...]) -> "Mixture":
        """Rebuild from the arrays, for JAX."""
        return cls.from_factor(*arrays)

    def replace(self, **changes: Array) -> "Mixture":
        """Return an unchecked copy with some of `weights`, `means`, `factor` and `df` changed."""
        return Mixture.from_factor(**{**vars(self), **changes})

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
        return self.factor.ndim == self.means.ndim

    @property
    def cholesky(self) -> Array:
        """Lower Cholesky factors of `covariances`, (K, d, d)."""
        return embed(self.factor) if self.is_diagonal else self.factor

    @property
    def covariances(self) -> Array:
        """The components' covariances (scale matrices, if Student-t), (K, d, d)."""
        return embed(self.factor**2) if self.is_diagonal else self.factor @ self.factor.mT

    @property
    def variances(self) -> Array:
        """The diagonals of `covariances`, (K, d)."""
        return self.factor**2 if self.is_diagonal else (self.factor**2).sum(-1)

    @property
    def mean(self) -> Array:
        """``E[x] = sum_k pi_k mu_k``, (d,)."""
        return (self.weights[..., None] * self.means).sum(-2)

    @property
    def covariance(self) -> Array:
        """``Cov[x] = sum_k pi_k (Cov_k + (mu_k - E[x])(mu_k - E[x])')``, (d, d)."""
        within, gaps = self.covariances, self.means - self.mean[..., None, :]
        if self.df is not None:
            xp = namespace(self.df)
            inflation = self.df / xp.where(self.df > 2, self.df - 2, np.nan)
            within = within * inflation.reshape(*self.weights.shape, -1, 1)
        return (
            self.weights[..., None, None] * (within + gaps[..., None] * gaps[..., None, :])
        ).sum(-3)

    def flatten(self) -> "Mixture":
        """Lay the components of all draws side by side, with their weights unchanged."""
        leading = self.weights.ndim
        return jax.tree.map(lambda a: a.reshape(-1, *a.shape[leading:]), self)

    def density(self) -> Density:
        """Prepare the components (of all draws, side by side) for evaluating many rows."""
        flat = self.flatten()
        return Density.of(flat.weights, flat.means, flat.factor, flat.df)

    def log_prob(self, x: Any) -> Array:
        """Return ``log p(x)``, (...,), for points (..., d). In one dimension d may be left out.

        NaN cells of concrete points are integrated out.
        """
        x, d = as_array(x), self.n_features
        if d == 1 and (x.ndim < 2 or x.shape[-1] != 1):
            x = x[..., None]
        if x.shape[-1:] != (d,):
            raise ValueError(f"Points must have {d} coordinates on their last axis; got {x.shape}.")
        rows, density = x.reshape(-1, d), self.density()
        if namespace(x, *density) is np:
            values = map_scores(density, rows, lambda scores: normalise(scores.log_joint)[1])
        else:
            values = normalise(density.score(rows.T).log_joint)[1]
        return values.reshape(x.shape[:-1])[()]

    def sample(self, n: int = 1, random_state: Any = None) -> tuple[Array, Array]:
        """Draw `n` points (n, d) and their components (n,), in random order.

        `random_state` is anything `numpy.random.default_rng` takes or, for tracing, a JAX key.
        """
        traced = isinstance(random_state, jax.Array)
        rng = Stream(random_state) if traced else np.random.default_rng(random_state)
        labels = (jnp if traced else np).searchsorted(
            self.weights.cumsum()[:-1], rng.random((n,)), side="right"
        )
        return self.sample_components(labels, rng), labels

    def sample_components(self, labels: Array, rng: Any) -> Array:
        """Draw one point (n, d) from each of the components `labels` (n,)."""
        traced = namespace(labels) is jnp
        mixture = jax.tree.map(jnp.asarray, self) if traced else self
        noise = rng.standard_normal((len(labels), self.n_features))
        if self.is_diagonal:
            noise = noise * mixture.factor[labels]
        elif traced:
            noise = jnp.einsum("nij,nj->ni", mixture.factor[labels], noise)
        else:  # by component, as a factor for every row would take d times the memory
            order = labels.argsort(kind="stable")
            present, starts = np.unique(labels[order], return_index=True)
            for k, rows in zip(present, np.split(order, starts[1:]), strict=False):
                noise[rows] = noise[rows] @ self.factor[k].T
        if self.df is not None:
            df = mixture.df.reshape(self.n_components, -1)[labels]
            noise = noise * (df / chi_square(rng, df)) ** 0.5
        return mixture.means[labels] + noise

    def marginal(self, features: Any) -> "Mixture":
        """Return the distribution of the coordinates `features`: an index or a list of them."""
        keep = self._coordinates(features)
        df = self.df[..., keep] if np.ndim(self.df) == self.means.ndim else self.df
        if self.is_diagonal:
            return self.replace(means=self.means[..., keep], factor=self.factor[..., keep], df=df)
        return self.replace(means=self.means[..., keep], factor=_lower(self.factor[..., keep, :]))

    def condition(self, features: Any, values: Any) -> "Mixture":
        """Return the distribution of the other coordinates given ``x[features] = values``.

        With g the given coordinates and r the rest, weights become proportional to
        ``pi_k p_k(x_g)``, means ``mu_r + S_rg S_gg^-1 (x_g - mu_g)`` and covariances
        ``S_rr - S_rg S_gg^-1 S_gr``. A Student-t gains one degree of freedom a given coordinate.
        """
        given, values = self._coordinates(features), as_array(values).reshape(-1)
        rest, g = np.setdiff1d(np.arange(self.n_features), given), len(given)
        if len(values) != g or not len(rest):
            raise ValueError("Give one value for each of `features`, and leave a coordinate free.")
        if namespace(values) is np and not np.isfinite(values).all():
            raise ValueError("The values to condition on must be finite.")
        lower = _lower(self.cholesky[:, np.concatenate([given, rest])])
        seen = Density.of(self.weights, self.means[:, given], lower[:, :g, :g], self.df)
        scores = seen.score(values[:, None])
        means = self.means[:, rest] + (lower[:, g:, :g] @ seen.standardise(values[:, None]))[..., 0]
        factor, df = lower[:, g:, g:], self.df
        if df is not None:
            factor = factor * ((df + scores.distances[:, 0]) / (df + g))[:, None, None] ** 0.5
            df = df + g
        return Mixture.from_factor(normalise(scores.log_joint)[0][:, 0], means, factor, df)

    def affine(self, matrix: Any, shift: Any = 0.0) -> "Mixture":
        """Return the distribution of ``matrix @ x + shift``; `matrix` (m, d) needs rank m."""
        matrix = as_array(matrix)
        matrix = matrix[None] if matrix.ndim == 1 else matrix
        if matrix.ndim != 2 or not len(matrix) <= matrix.shape[1] == self.n_features:
            raise ValueError(f"Expected a matrix (m <= d, d = {self.n_features}): {matrix.shape}.")
        roots = matrix @ self.cholesky
        factor = _lower(roots)
        if namespace(factor) is np:
            lengths = np.linalg.norm(roots, axis=-1)
            if not (diagonal(factor) > 1e-14 * lengths).all():
                raise ValueError("The map must be finite and of full rank to leave a density.")
        return self.replace(means=self.means @ matrix.T, factor=factor) + shift

    def cdf(self, x: Any) -> Array:
        """Return ``P(X <= x)`` of a one-dimensional mixture, in the shape of `x`."""
        return mixture_cdf(*self._univariate("cdf"), as_array(x))

    def quantile(self, q: Any) -> Array:
        """Return the inverse of `cdf`, in the shape of `q`."""
        return mixture_quantile(*self._univariate("quantile"), as_array(q))

    def to_numpyro(self) -> Any:
        """Return the same distribution as a NumPyro ``MixtureSameFamily``, in JAX's precision."""
        import numpyro.distributions as dist

        own = jax.tree.map(jnp.asarray, self)
        if self.df is None:
            components = dist.MultivariateNormal(own.means, scale_tril=own.cholesky)
        else:
            components = dist.MultivariateStudentT(own.df, own.means, own.cholesky)
        return dist.MixtureSameFamily(dist.Categorical(probs=own.weights), components)

    def __add__(self, other: Any) -> "Mixture":
        d = self.n_features
        if not isinstance(other, Mixture):
            return self.replace(means=self.means + self._per_feature(other))
        if self.df is not None or other.df is not None:
            raise ValueError("Only Gaussian mixtures add: a sum of Student-t variables is not one.")
        if other.n_features != d:
            raise ValueError(f"Cannot add mixtures in {d} and {other.n_features} dimensions.")
        size = self.n_components * other.n_components
        if size > MAX_COMPONENTS:
            raise ValueError(f"The sum has {size:,} components; the limit is {MAX_COMPONENTS:,}.")
        require_memory("The sum's covariances", size, d, d)
        covariances = (self.covariances[:, None] + other.covariances).reshape(size, d, d)
        return Mixture.from_factor(
            (self.weights[:, None] * other.weights).reshape(size),
            (self.means[:, None] + other.means).reshape(size, d),
            cholesky(covariances),
        )

    def __mul__(self, scale: Any) -> "Mixture":
        if isinstance(scale, Mixture):
            return NotImplemented
        return self.affine(embed(self._per_feature(scale)))

    __radd__, __rmul__ = __add__, __mul__

    def __rmatmul__(self, matrix: Any) -> "Mixture":
        return self.affine(matrix)

    def __truediv__(self, scale: Any) -> "Mixture":
        return self * (1 / as_array(scale))

    def __neg__(self) -> "Mixture":
        return self.replace(means=-self.means)

    def __sub__(self, other: Any) -> "Mixture":
        return self + (-other if isinstance(other, Mixture) else -as_array(other))

    def __rsub__(self, other: Any) -> "Mixture":
        return -self + other

    def __repr__(self) -> str:
        family = "Gaussian" if self.df is None else "Student-t"
        draws = f", draws {self.weights.shape[:-1]}" if self.weights.ndim > 1 else ""
        return f"<Mixture: {self.n_components} {family} components, d={self.n_features}{draws}>"

    def _per_feature(self, value: Any) -> Array:
        value = as_array(value)
        if value.shape not in ((), (self.n_features,)):
            raise ValueError(f"Expected a number or {self.n_features} of them; got {value.shape}.")
        if namespace(value) is np and not np.isfinite(value).all():
            raise ValueError(f"Expected finite numbers; got {value}.")
        return value * np.ones(self.n_features)

    def _coordinates(self, features: Any) -> Array:
        chosen = np.arange(self.n_features)[np.atleast_1d(features)]
        if not 0 < len(chosen) == len(set(chosen)):
            raise ValueError(f"`features` must be distinct coordinates; got {features!r}.")
        return chosen

    def _univariate(self, method: str) -> tuple[Array, Array, Array, Array]:
        if self.n_features != 1:
            raise ValueError(f"{method} needs one dimension; take a marginal first.")
        return self.weights, self.means[:, 0], self.factor.reshape(-1), self.df


def _lower(roots: Array) -> Array:
    """Return the Cholesky factor of ``roots roots'`` without squaring the condition number."""
    xp = namespace(roots)
    lower = xp.linalg.qr(roots.mT)[1].mT
    return lower * xp.sign(diagonal(lower))[..., None, :]


def _validate(weights: Array, means: Array, covariances: Array, df: Array) -> None:
    if namespace(weights) is np and not (np.all(weights >= 0) and abs(weights.sum() - 1) < 1e-6):
        raise ValueError(f"weights must be non-negative and sum to 1; got {weights}.")
    if namespace(means) is np and not np.isfinite(means).all():
        raise ValueError("means must be finite.")
    if df is not None and namespace(df) is np and not np.all((df > 0) & (df < np.inf)):
        raise ValueError(f"df must be positive and finite; got {df}.")
    if namespace(covariances) is np:
        require_positive_definite(covariances, "covariances")


def require_positive_definite(matrices: Array, name: str) -> None:
    """Raise unless every matrix in (K, d, d) is symmetric and positive definite, in any units."""
    with np.errstate(all="ignore"):
        spread = np.sqrt(diagonal(matrices))
        scaled = matrices / spread[..., None] / spread[..., None, :]
        good = (np.abs(scaled - scaled.mT) < 1e-6).all((-2, -1))
    good[good] = np.linalg.eigvalsh(scaled[good])[:, 0] > 0
    if not good.all():
        raise ValueError(f"{name}[{good.argmin()}] is not symmetric and positive definite.")
