"""A weak prior under which every variance has a scale of its own."""

from __future__ import annotations

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from bayesgda.backend.arrays import Array, namespace
from bayesgda.backend.random import Random, chi_square, chi_square_above
from bayesgda.core.covariance import Covariance
from bayesgda.core.mixture import Mixture
from bayesgda.core.moments import Moments
from bayesgda.core.scatter import Scatter
from bayesgda.core.specification import Specification
from bayesgda.priors.conjugate import KNOWN, Conjugate, Location, form_of
from bayesgda.priors.normal_inverse_wishart import ConjugateModel
from bayesgda.priors.protocol import Prior, PriorModel, Sites, sample_weights, saved_as
from bayesgda.priors.scales import PriorScales, by_component, given, not_given, positive

_UNIFORM_DF = 2.0  # under which every correlation is uniform on (-1, 1)
_MEAN_SPREAD = 10  # the prior sd of a mean, over the sd of the widest class about the overall mean
_SINGULAR = 1e-12  # of a scatter: a floor that binds only where columns are collinear in a class


@saved_as("huang_wand")
@dataclass(frozen=True, eq=False)
class HuangWandPrior(Prior):
    """Half-t standard deviations and nearly flat correlations (Huang and Wand, 2013).

    ``Sigma_k ~ InverseWishart(df + d - 1, diag(psi_k))``, where each ``psi_kj`` is independently
    ``df * scale_kj * chi2(1)``, cut off below `floor`. A standard deviation is then half-t on `df`
    degrees of freedom with scale ``sqrt(scale_kj)``, and a correlation has density proportional to
    ``(1 - r^2)^(df/2 - 1)``. The means are ``N(mean, diag(mean_variance))``, whatever the
    covariances. It is the default of `BayesianLDA` and `BayesianQDA`, and applies to the same
    structures as `NormalInverseWishart`.

    Parameters
    ----------
    mean : float or array-like of shape (d,), default the mean of the data
    mean_variance : float or array-like of shape (d,), default 100 times the widest class's spread
        For firm beliefs about the means, `HierarchicalPrior` mixes better.
    df : float, default 2, or under EEE ``max(2, d / 2)``
        Rows' worth of belief that the columns are uncorrelated.
    scale : float or array-like of shape (d,) or (K, d), default each class's variances
        Under a shared covariance, or in a mixture, the default is the pooled variances.
    concentration : float, default 1
        Of the weights' Dirichlet prior.
    floor : float or array-like of shape (d,), default negligible unless a column is tied
        It keeps the posterior proper where a class has no spread.
    """

    mean: ArrayLike | None = None
    mean_variance: ArrayLike | None = None
    df: float | None = None
    scale: ArrayLike | None = None
    concentration: ArrayLike = 1.0
    floor: ArrayLike | None = None

    def left_out(self) -> list[str]:
        return not_given(
            mean=self.mean, mean_variance=self.mean_variance, scale=self.scale, floor=self.floor
        )

    def fill(self, scales: PriorScales) -> HuangWandPrior:
        moments, variances = scales.moments, scales.variances
        is_mixture = scales.floor is not None
        if not (is_mixture or scales.structure.is_shared or len(moments.counts) == 1):
            variances = own_variances(scales)
        reach = (variances + (moments.means - scales.mean) ** 2).max(0)
        # Discriminant coefficients invert the covariance, which inflates them unless it is shrunk.
        df = max(_UNIFORM_DF, scales.n_features / 2) if scales.structure.is_pooled else _UNIFORM_DF
        return replace(
            self,
            mean=scales.by_feature(given(self.mean, scales.mean), "mean"),
            mean_variance=scales.by_feature(
                given(self.mean_variance, _MEAN_SPREAD**2 * reach), "mean_variance"
            ),
            df=given(self.df, df),
            scale=scales.by_feature(given(self.scale, variances), "scale"),
            floor=scales.by_feature(given(self.floor, default_floor(scales)), "floor"),
        )

    def build(self, spec: Specification, n_features: int) -> HuangWandModel:
        structure, K = spec.structure, spec.n_components
        if not structure.is_conjugate:
            raise ValueError(f"HuangWandPrior cannot serve {structure.code}; use StructuredPrior.")
        assert self.mean is not None, "fill comes first"
        df, scale = positive(self.df, "df"), positive(self.scale, "scale")
        if structure.is_shared and scale.ndim > 1:
            raise ValueError(f"{structure.code} has one covariance, so give one scale a feature.")
        scale = df * by_component(scale, "scale", 1 if structure.is_shared else K, n_axes=1)
        floor, form = positive(self.floor, "floor", or_zero=True), form_of(structure)
        if form == "scalar":
            scale = scale.mean(-1, keepdims=True) * np.ones(n_features)
            floor = floor.mean(keepdims=True)
        conjugate = Conjugate(
            Location.read(self.concentration, self.mean, KNOWN, K),
            df=by_component(df + n_features - 1 if form == "full" else df, "df", K),
            scale=structure.layout.of_diagonal(scale),
            shared=structure.is_shared,
            form=form,
        )
        return HuangWandModel(
            base=ConjugateModel(conjugate),
            mean_variance=positive(self.mean_variance, "mean_variance"),
            least_stretch=floor / scale[:, : len(floor)],
        )


def own_variances(scales: PriorScales) -> Float[Array, "K d"]:
    """Return each class's variances, with one pooled row added so that none is zero."""
    moments = scales.moments
    return (moments.squares + scales.variances) / np.maximum(moments.counts, 1)[:, None]


def default_floor(scales: PriorScales) -> Float[Array, " d"]:
    """Return one row's worth of scatter where a class has none, and otherwise next to nothing."""
    moments = scales.moments
    pooled = moments.squares.sum(0)
    own = (pooled[None] if scales.structure.is_shared else moments.squares) / moments.counts.sum()
    narrowest = np.minimum(np.where(own > 0, own, np.inf).min(0), scales.variances)
    is_tied = (own <= 0).any(0)
    return is_tied * narrowest + _SINGULAR * pooled + scales.rounding_scatter


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class HuangWandModel(PriorModel):
    """`HuangWandPrior`, filled in for one fit.

    The covariances follow `base` with its diagonal scale multiplied by the variable ``stretch``,
    which is ``chi2(1)`` for each matrix and column, and at least `least_stretch`.
    """

    base: ConjugateModel
    mean_variance: Float[Array, " d"]
    least_stretch: Float[Array, "G _"]  # for each column, or for all if spherical

    has_gibbs_step = True
    steps_on_host = True

    @property
    def concentration(self) -> Float[Array, " K"]:
        return self.base.concentration

    @property
    def layout(self) -> type[Scatter]:
        return self.base.layout

    @property
    def mean(self) -> Float[Array, "K d"]:
        """The prior means of the components' means."""
        return self.base.conjugate.location.mean

    def numpyro_model(self) -> Mixture:
        import numpyro
        import numpyro.distributions as dist

        from bayesgda.priors.distributions import GammaAbove

        weights = sample_weights(self.concentration)
        stretch = numpyro.sample("stretch", GammaAbove(jnp.ones(()), self.least_stretch))
        means = numpyro.sample("means", dist.Normal(self.mean, jnp.sqrt(self.mean_variance)))
        sigma = ConjugateModel(self._given(stretch, self.mean)).sample_covariance()
        return Mixture.of(weights, means, sigma)

    def gibbs_step(self, sites: Sites, moments: Moments, rng: Random) -> tuple[Sites, Conjugate]:
        """Draw the scales, the covariances given them and the means, and then the means."""
        prior, means = self.base.conjugate, sites["means"]
        counts = moments.counts.sum(keepdims=True) if prior.shared else moments.counts
        stretch = self._stretch_given_covariances(sites, counts, rng)
        # Compiled chains go without the second move, which adds seconds to compiling, and thin.
        is_on_host = isinstance(rng, np.random.Generator)
        if is_on_host and prior.form == "full" and counts.min() < prior.df[0]:
            stretch = self._stretch_given_rows(self._given(stretch, means), moments, counts, rng)
        posterior = self._given(stretch, means).condition(moments)
        sigma = posterior.draw_covariances(rng, means.shape[:-2])
        means = self._draw_means(means, sigma, moments, rng)
        sites = {"means": means, "stretch": stretch, **self.base.covariance_variables(sigma)}
        return sites, posterior

    def _given(self, stretch: Array, means: Array) -> Conjugate:
        """Return the covariances' prior, given their scales and the means."""
        prior = self.base.conjugate
        return replace(
            prior,
            location=prior.location._replace(mean=means),
            scale=self.layout.of_diagonal(prior.scale.diagonal * stretch),
        )

    def _stretch_given_covariances(self, sites: Sites, counts: Array, rng: Random) -> Array:
        """Draw from the conditional, with empty components' covariances integrated out."""
        prior, least = self.base.conjugate, self.least_stretch
        is_filled = (counts > 0)[:, None]
        traces = self.covariance(sites).precision().diagonal * prior.scale.diagonal
        rate = 1 + namespace(traces).where(is_filled, traces[..., : least.shape[1]], 0.0)
        df = 1 + is_filled * prior.df[: prior.n_random, None] + np.zeros(rate.shape)
        return chi_square_above(rng, df, least * rate, sites["stretch"] * rate) / rate

    def _stretch_given_rows(
        self, given: Conjugate, moments: Moments, counts: Array, rng: Random
    ) -> Array:
        """Move the scales with the covariances integrated out, which mixes where rows are few.

        With scatter ``R R'``, the likelihood is ``|Psi|^(-n/2) |I + R' Psi^-1 R|^(-(nu + n)/2)``.
        The second factor is an integral over a Wishart matrix W, given which each ``psi_j`` has an
        inverse-gamma likelihood in ``(R W R')_jj``. That proposes, and the prior accepts.
        """
        psi = given.scale.diagonal
        scatter = given.location.added_scatter(moments)
        scatter = scatter.pooled() if given.shared else scatter
        spreads, axes = np.linalg.eigh(scatter.in_units(psi**-0.5).matrices)
        spreads = np.maximum(spreads, 0.0)
        bartlett = replace(given, df=given.df + counts).bartlett(rng, psi.shape[:-2])
        root = (axes * np.sqrt(spreads / (1 + spreads))[..., None, :]) @ bartlett.mT
        growth = (root**2).sum(-1) / chi_square(rng, 1 + counts[:, None] + np.zeros(psi.shape))
        current = psi / self.base.conjugate.scale.diagonal
        proposal = current * growth
        log_growth = np.log(np.maximum(growth, np.finfo(float).tiny))
        is_likely = np.log1p(-rng.random(psi.shape)) < log_growth + (current - proposal) / 2
        return np.where(is_likely & (proposal > self.least_stretch), proposal, current)

    def _draw_means(
        self, current: Array, sigma: Covariance, moments: Moments, rng: Random
    ) -> Array:
        """Propose from the likelihood and accept by the prior, which needs no factorisation."""
        xp, is_empty = namespace(current, sigma.root), (moments.masses == 0)[:, None]
        noise = rng.standard_normal(current.shape)
        masses = xp.where(is_empty, 1.0, moments.masses[:, None])
        proposal = moments.means + sigma.colour(noise[..., None])[..., 0] / xp.sqrt(masses)
        log_odds = (self._distances(current) - self._distances(proposal)) / 2
        is_accepted = xp.log1p(-rng.random(log_odds.shape)) < log_odds
        from_prior = self.mean + xp.sqrt(self.mean_variance) * noise
        return xp.where(is_empty, from_prior, xp.where(is_accepted[..., None], proposal, current))

    def _distances(self, means: Array) -> Array:
        return ((means - self.mean) ** 2 / self.mean_variance).sum(-1)

    def variables(self, mixture: Mixture) -> Sites:
        prior, least = self.base.conjugate, self.least_stretch
        sites = self.base.variables(mixture)
        traces = self.covariance(sites).precision().diagonal * prior.scale.diagonal
        expected = (1 + prior.df[0]) / (1 + traces[:, : least.shape[1]])
        return {**sites, "stretch": namespace(expected).maximum(expected, 2 * least)}

    def covariance(self, sites: Sites) -> Covariance:
        return self.base.covariance(sites)

    def is_exchangeable(self) -> bool:
        return self.base.is_exchangeable()

    def affinity(self, start: Mixture) -> Float[Array, "K K"]:
        prior = self.base.conjugate
        of_means = self._distances(start.means[:, None]).T
        of_variances = prior.scale.traces_with(start.sigma.precision()) / prior.df_per_row
        return np.outer(self.concentration, np.log(start.weights)) - (of_means + of_variances) / 2
