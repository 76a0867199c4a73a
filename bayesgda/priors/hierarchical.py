"""A prior with means independent of covariances, which share a random scale."""

from __future__ import annotations

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from bayesgda.backend.arrays import Array
from bayesgda.backend.random import Stream, chi_square_above
from bayesgda.core.covariance import Covariance
from bayesgda.core.mixture import Mixture
from bayesgda.core.moments import Moments
from bayesgda.core.scatter import Scatter
from bayesgda.core.specification import Specification
from bayesgda.priors.conjugate import KNOWN, Conjugate
from bayesgda.priors.normal_inverse_wishart import ConjugateModel, NormalInverseWishart
from bayesgda.priors.protocol import Prior, PriorModel, Sites, sample_weights, saved_as
from bayesgda.priors.scales import PriorScales, given, not_given, positive

_MEAN_SPREAD = 2  # sds of the whole table, within which a component's mean is expected


@saved_as("hierarchical")
@dataclass(frozen=True, eq=False)
class HierarchicalPrior(Prior):
    """Means independent of covariances, and a common scale learned from all components.

    ``mu_k ~ N(mean, diag(mean_variance))`` and ``Sigma_k ~ InverseWishart(df, diag(psi))``, with
    ``psi_j ~ scale_j chi2(scale_df) / scale_df``, cut off below `floor`. It applies to the same
    structures as `NormalInverseWishart`, and in the same way.

    Parameters
    ----------
    mean : float or array-like of shape (d,), default the mean of the data
    mean_variance : float or array-like of shape (d,), default 4 times the data's variance
    df : float, default d + 3
    scale : float or array-like of shape (d,), default twice the pooled variances
    scale_df : float, default 1
    concentration : float, default 1
    floor : float or array-like of shape (d,), default from the data's resolution
    """

    mean: ArrayLike | None = None
    mean_variance: ArrayLike | None = None
    df: float | None = None
    scale: ArrayLike | None = None
    scale_df: float = 1.0
    concentration: ArrayLike = 1.0
    floor: ArrayLike | None = None

    @classmethod
    def richardson_green(cls, x: ArrayLike) -> HierarchicalPrior:
        """Return the prior of Richardson and Green (1997) for one-dimensional data of range R.

        Means are ``N(midrange, R^2)``, precisions ``Gamma(2, beta)``, and
        ``beta ~ Gamma(0.2, 10 / R^2)``.
        """
        values = np.asarray(x, dtype=float)
        if values.size != len(values):
            raise ValueError(f"This prior is for one feature; got shape {values.shape}.")
        low, high = np.nanmin(values), np.nanmax(values)
        width = (high - low) ** 2
        return cls((low + high) / 2, width, df=4.0, scale=0.04 * width, scale_df=0.4, floor=0.0)

    def left_out(self) -> list[str]:
        return not_given(mean=self.mean, mean_variance=self.mean_variance, scale=self.scale)

    def fill(self, scales: PriorScales) -> HierarchicalPrior:
        mean_variance = _MEAN_SPREAD**2 * scales.total_variances
        # On d + 3 degrees of freedom, a covariance's mean is half its scale.
        scale = 2 * (scales.variances + scales.rounding_scatter)
        return replace(
            self,
            mean=scales.by_feature(given(self.mean, scales.mean), "mean"),
            mean_variance=scales.by_feature(
                given(self.mean_variance, mean_variance), "mean_variance"
            ),
            df=given(self.df, scales.n_features + 3.0),
            scale=scales.by_feature(given(self.scale, scale), "scale"),
            floor=scales.by_feature(given(self.floor, scales.rounding_scatter), "floor"),
        )

    def build(self, spec: Specification, n_features: int) -> HierarchicalModel:
        if not spec.structure.is_conjugate:
            raise ValueError(
                f"HierarchicalPrior cannot serve {spec.structure.code}; use StructuredPrior."
            )
        base = NormalInverseWishart(self.mean, 1.0, self.df, self.scale, self.concentration)
        least = positive(self.floor, "floor", or_zero=True) / positive(self.scale, "scale")
        return HierarchicalModel(
            base=base.build(spec, n_features),
            mean_variance=positive(self.mean_variance, "mean_variance"),
            scale_df=positive(self.scale_df, "scale_df"),
            least_stretch=least.min(keepdims=True) if spec.structure.shape == "I" else least,
        )


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class HierarchicalModel(PriorModel):
    """`HierarchicalPrior`, filled in for one fit.

    The covariances follow `base` with its diagonal scale multiplied by the variable ``stretch``,
    which is ``chi2(scale_df) / scale_df`` for each column and at least `least_stretch`.
    """

    base: ConjugateModel
    mean_variance: Float[Array, " d"]
    scale_df: Float[Array, ""]
    least_stretch: Float[Array, " #d"]  # of length 1 if spherical

    has_gibbs_step = True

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
        stretch = numpyro.sample("stretch", GammaAbove(self.scale_df, self.least_stretch))
        means = numpyro.sample("means", dist.Normal(self.mean, jnp.sqrt(self.mean_variance)))
        sigma = ConjugateModel(self._stretched(stretch)).sample_covariance()
        return Mixture.of(weights, means, sigma)

    def gibbs_step(self, sites: Sites, moments: Moments, rng: Stream) -> tuple[Sites, Conjugate]:
        """Draw the common scale, the covariances given the means, and the means given those."""
        stretch = self._draw_stretch(sites, moments, rng)
        prior = self._stretched(stretch)
        fixed = prior.location._replace(
            mean=sites["means"], strength=KNOWN + prior.location.strength
        )
        posterior = replace(prior, location=fixed).condition(moments)
        sigma = posterior.draw_covariances(rng)
        means = self._draw_means(sigma, moments, rng)
        sites = {"means": means, "stretch": stretch, **self.base.covariance_variables(sigma)}
        return sites, posterior

    def _draw_stretch(self, sites: Sites, moments: Moments, rng: Stream) -> Array:
        prior, least = self.base.conjugate, self.least_stretch
        # Empty components are integrated out here and then drawn afresh, which mixes far better.
        is_filled = jnp.ones(1, bool) if prior.shared else moments.counts > 0
        traces = self.covariance(sites).precision().diagonal * prior.scale.diagonal
        df = self.scale_df + (is_filled * prior.df[: prior.n_random]).sum() + jnp.zeros_like(least)
        rate = self.scale_df + jnp.where(is_filled[:, None], traces, 0.0).sum(0)[: len(least)]
        return chi_square_above(rng, df, least * rate, sites["stretch"] * rate) / rate

    def _draw_means(self, sigma: Covariance, moments: Moments, rng: Stream) -> Float[Array, "K d"]:
        """Draw from the normal whose precision is the sum of the prior's and the rows'."""
        from_rows = sigma.precision().times(moments.masses)
        precision = Covariance.of(from_rows + self.layout.of_diagonal(1 / self.mean_variance))
        gaps = (moments.means - self.mean)[..., None]
        pull = moments.masses[:, None, None] * sigma.unwhiten_slopes(sigma.whiten(gaps))
        noise = rng.standard_normal(gaps.shape)
        return self.mean + precision.unwhiten_slopes(precision.whiten(pull) + noise)[..., 0]

    def _stretched(self, stretch: Array) -> Conjugate:
        """Return the covariances' prior given the common scale."""
        prior = self.base.conjugate
        return replace(prior, scale=self.layout.of_diagonal(prior.scale.diagonal * stretch))

    def variables(self, mixture: Mixture) -> Sites:
        stretch = np.maximum(2 * self.least_stretch, 1.0)  # its mean, unless that is near the floor
        return {**self.base.variables(mixture), "stretch": stretch}

    def covariance(self, sites: Sites) -> Covariance:
        return self.base.covariance(sites)

    def is_exchangeable(self) -> bool:
        return self.base.is_exchangeable()

    def affinity(self, start: Mixture) -> Float[Array, "K K"]:
        gaps = self.mean[:, None] - start.means
        distances = (gaps**2 / self.mean_variance).sum(-1)
        return np.outer(self.concentration, np.log(start.weights)) - distances / 2
