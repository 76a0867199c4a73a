"""The normal-inverse-Wishart family: conditioning, prediction, draws and evidence."""

from dataclasses import dataclass, field, replace

import jax
import numpy as np

from bayesgda.core.arrays import (
    Array,
    diagonal,
    embed,
    namespace,
    safe_divide,
    special,
)
from bayesgda.core.linalg import cholesky, invert_lower
from bayesgda.core.mixture import Mixture
from bayesgda.core.moments import Moments
from bayesgda.core.random import Random, chi_square

Sites = dict[str, Array]  # the values of a NumPyro model's random variables


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Conjugate:
    """A prior or posterior: ``pi ~ Dirichlet``, ``mu_k | Sigma_k ~ N(mean_k, Sigma_k/strength_k)``.

    The covariances follow `form`:

    - ``"full"``: ``Sigma_k ~ InverseWishart(df_k, scale_k)``;
    - ``"diagonal"``: each variance is ``scale_kj / chi2(df_k)``, independently;
    - ``"scalar"``: ``Sigma_k = scale_k / chi2(df_k)``, so only its size is unknown.

    If `shared`, one Wishart or chi-square draw serves every component. Leading axes are allowed.
    """

    concentration: Array  # (K,)
    mean: Array  # (K, d)
    strength: Array  # (K,)
    df: Array  # (K,)
    scale: Array  # (K, d, d), or (K, d) if diagonal
    shared: bool = field(default=False, metadata={"static": True})
    form: str = field(default="full", metadata={"static": True})

    @property
    def is_diagonal(self) -> bool:
        """Whether `scale` holds diagonals only."""
        return self.scale.ndim == self.mean.ndim

    @property
    def tail_df(self) -> Array:
        """The degrees of freedom of the predictive Student-t, (K,)."""
        return self.df - (self.mean.shape[-1] - 1) * (self.form == "full")

    def root(self) -> Array:
        """Return the Cholesky factors of `scale`."""
        xp = namespace(self.scale)
        return xp.sqrt(self.scale) if self.is_diagonal else cholesky(self.scale)

    def condition(self, moments: Moments) -> "Conjugate":
        """Return the posterior given the rows behind `moments`."""
        strength, gap = self.strength + moments.masses, moments.means - self.mean
        added, counts = added_scatter(self.mean, self.strength, moments), moments.counts
        if self.form == "scalar":
            added = relative_trace(self.root(), added, self.is_diagonal)
            counts = counts * self.mean.shape[-1]
        if self.shared:
            axis = counts.ndim - 1
            added, counts = added.sum(axis, keepdims=True), counts.sum(axis, keepdims=True)
        return replace(
            self,
            concentration=self.concentration + moments.counts,
            mean=self.mean + (moments.masses / strength)[..., None] * gap,
            strength=strength,
            df=self.df + counts,
            scale=self.scale
            + (self.scale * moments.expand(added) if self.form == "scalar" else added),
        )

    def predictive(self) -> Mixture:
        """Return a new row's distribution: Student-t, with scale ``(1 + 1/kappa) Psi / df``."""
        df = self.tail_df
        factor = self.root() * self._expand(((1 + 1 / self.strength) / df) ** 0.5)
        if self.form == "diagonal":
            df = df[..., None] * np.ones(self.mean.shape[-1])
        return Mixture.from_factor(self.expected_weights(), self.mean, factor, df)

    def expected_weights(self) -> Array:
        """Return the mean of the weights, (K,)."""
        return self.concentration / self.concentration.sum(-1, keepdims=True)

    def expected_covariances(self) -> Array:
        """Return the means of the covariances, (K, d, d); they exist if ``tail_df > 2``."""
        covariances = self.scale / self._expand(self.tail_df - 2)
        return embed(covariances) if self.is_diagonal else covariances

    def bartlett(self, rng: Random, size: tuple[int, ...]) -> Array:
        """Draw T such that ``Sigma = L T^-1 T^-T L'``, with L from `root`.

        T is lower triangular, (*size, G, d, d), in the full form, and otherwise diagonal,
        (*size, G, d or 1). G is 1 if shared and K if not.
        """
        d, df = self.mean.shape[-1], self.tail_df[..., : 1 if self.shared else None, None]
        steps = {"full": np.arange(d), "diagonal": np.zeros(d), "scalar": np.zeros(1)}[self.form]
        pivots = chi_square(rng, df + steps + np.zeros((*size, 1, 1))) ** 0.5
        if self.form != "full":
            return pivots
        return embed(pivots) + rng.standard_normal((*pivots.shape, d)) * np.tri(d, k=-1)

    def draw_factor(self, rng: Random, size: tuple[int, ...] = ()) -> Array:
        """Draw Cholesky factors of the covariances, (*size, K, d, d) or (*size, K, d)."""
        bartlett = self.bartlett(rng, size)
        if self.form == "full":
            return self.root() @ invert_lower(bartlett)
        return self.root() / (bartlett if self.is_diagonal else bartlett[..., None])

    def draw_means(self, factor: Array, rng: Random) -> Array:
        """Draw the means given the covariances' factors."""
        noise = rng.standard_normal(factor.shape if self.is_diagonal else factor.shape[:-1])
        noise = factor * noise if self.is_diagonal else (factor * noise[..., None, :]).sum(-1)
        return self.mean + noise / self.strength[..., None] ** 0.5

    def draw(self, rng: Random, size: tuple[int, ...] = ()) -> Mixture:
        """Draw parameters, with leading axes `size`."""
        factor = self.draw_factor(rng, size)
        weights = draw_weights(rng, self.concentration + np.zeros((*size, 1)))
        return Mixture.from_factor(weights, self.draw_means(factor, rng), factor)

    def marginal(self, columns: Array) -> "Conjugate":
        """Return the implied distribution for some of the columns."""
        scale = self.scale[..., columns]
        scale = scale if self.is_diagonal else scale[..., columns, :]
        df = self.tail_df + (len(columns) - 1) * (self.form == "full")
        return replace(self, mean=self.mean[..., columns], df=df, scale=scale)

    def log_evidence(self, moments: Moments) -> float:
        """Return ``log p(X, y)``, the ratio of the posterior's normaliser to the prior's."""
        constant = moments.counts.sum() * self.mean.shape[-1] * np.log(np.pi) / 2
        return float(self.condition(moments).log_normaliser() - self.log_normaliser() - constant)

    def log_normaliser(self) -> Array:
        """Return the log of the integral of the density's kernel, up to a constant."""
        xp = namespace(self.scale)
        gammaln = special(xp).gammaln
        groups = slice(1 if self.shared else None)
        d, half, scale = self.mean.shape[-1], self.df[groups] / 2, self.scale[groups]
        if self.form == "full":
            spread = gammaln(half[:, None] - np.arange(d) / 2).sum(-1)
            spread -= 2 * half * xp.log(diagonal(self.root()[groups])).sum(-1)
        else:
            scale = scale if self.form == "diagonal" else scale[:, :1]
            spread = gammaln(half)[:, None] - half[:, None] * xp.log(scale)
        weights = gammaln(self.concentration).sum() - gammaln(self.concentration.sum())
        return weights + spread.sum() - d / 2 * xp.log(self.strength).sum()

    def _expand(self, values: Array) -> Array:
        return values[..., None] if self.is_diagonal else values[..., None, None]

    # What follows is the interface that every built-in prior offers to the samplers.

    def sites(self, mixture: Mixture) -> Sites:
        """Return the model's variables, other than the weights, at these parameters."""
        factor = mixture.factor[: 1 if self.shared else None]
        if self.form == "full":
            return {"means": mixture.means, "cholesky": factor}
        return {
            "means": mixture.means,
            "variances": factor[:, : 1 if self.form == "scalar" else None] ** 2,
        }

    def factor(self, sites: Sites) -> Array:
        """Return the Cholesky factors that the model's variables stand for."""
        factor = sites["cholesky"] if self.form == "full" else sites["variances"] ** 0.5
        return namespace(factor).broadcast_to(factor, self.scale.shape)

    def update(self, sites: Sites, moments: Moments, rng: Random) -> tuple[Sites, "Conjugate"]:
        """Take a Gibbs step; return the new variables and the conditional they came from."""
        posterior = self.condition(moments)
        factor = posterior.draw_factor(rng)
        return self.sites(
            Mixture.from_factor(None, posterior.draw_means(factor, rng), factor)
        ), posterior


def added_scatter(mean: Array, strength: Array, moments: Moments) -> Array:
    """Return the scatter that is left once the means are integrated out."""
    pull = moments.masses * (strength / (strength + moments.masses))
    return moments.scatters + moments.expand(pull) * moments.outer(moments.means - mean)


def relative_trace(factor: Array, scatters: Array, is_diagonal: bool) -> Array:
    """Return ``tr(Sigma^-1 W)`` from the Cholesky factors of Sigma."""
    if is_diagonal:
        return (scatters / factor**2).sum(-1)
    whiten = invert_lower(factor)
    return ((whiten @ scatters) * whiten).sum((-2, -1))


def draw_weights(rng: Random, concentration: Array) -> Array:
    """Draw from a Dirichlet; components of concentration zero get weight zero."""
    xp = namespace(concentration)
    gammas = chi_square(rng, 2 * xp.where(concentration > 0, concentration, 1.0))
    gammas *= concentration > 0
    return safe_divide(gammas, gammas.sum(-1, keepdims=True))
