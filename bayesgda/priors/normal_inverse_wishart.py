"""The conjugate prior."""

from __future__ import annotations

from dataclasses import dataclass, replace

import jax
import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from bayesgda.backend.arrays import Array, embed, namespace
from bayesgda.backend.random import Stream
from bayesgda.core.covariance import (
    Covariance,
    DenseCovariance,
    DiagonalCovariance,
    require_positive_definite,
)
from bayesgda.core.mixture import Mixture
from bayesgda.core.moments import Moments
from bayesgda.core.scatter import DenseScatter, DiagonalScatter, Scatter
from bayesgda.core.specification import Specification
from bayesgda.priors.conjugate import Conjugate, Location, form_of
from bayesgda.priors.protocol import Prior, PriorModel, Sites, are_alike, sample_weights, saved_as
from bayesgda.priors.scales import PriorScales, by_component, given, not_given, positive


@saved_as("normal_inverse_wishart")
@dataclass(frozen=True, eq=False)
class NormalInverseWishart(Prior):
    """The conjugate prior, for the structures EII, VII, EEI, VVI, EEE and VVV.

    ``Sigma_k ~ InverseWishart(df, scale)``, so that ``E[Sigma_k] = scale / (df - d - 1)``, and
    ``mu_k | Sigma_k ~ N(mean, Sigma_k / mean_strength)``. Diagonal structures take each variance's
    marginal, ``scale_jj / chi2(df - d + 1)``, and spherical ones the same with the mean diagonal.
    Every parameter may have a first axis of length K, to differ between components.

    Parameters
    ----------
    mean : float or array-like of shape (d,), default the mean of the data
    mean_strength : float, default at most 0.01
        Rows' worth of belief in `mean`.
    df : float, default d + 2
        Above d - 1.
    scale : float or array-like of shape (d,) or (d, d), default the pooled variances
        For clusters or subclasses under EEE or VVV, the default is the whole pooled covariance.
    concentration : float, default 1
        Of the weights' Dirichlet prior.
    """

    mean: ArrayLike | None = None
    mean_strength: ArrayLike | None = None
    df: ArrayLike | None = None
    scale: ArrayLike | None = None
    concentration: ArrayLike = 1.0

    def left_out(self) -> list[str]:
        return not_given(mean=self.mean, mean_strength=self.mean_strength, scale=self.scale)

    def fill(self, scales: PriorScales) -> NormalInverseWishart:
        d = scales.n_features
        df: ArrayLike = d + 2.0  # the least whole number that gives the covariance a mean
        if self.df is not None:
            # A Wishart over all the user's columns has, over fewer, as many fewer df.
            shape = np.shape(given(self.scale, 1.0))
            n_described = shape[-1] if shape else len(scales.is_kept)
            df = _checked_df(self.df, n_described) - (n_described - d)
        return replace(
            self,
            mean=scales.by_feature(given(self.mean, scales.mean), "mean"),
            mean_strength=given(self.mean_strength, scales.mean_strength),
            df=df,
            scale=self._filled_scale(scales),
        )

    def _filled_scale(self, scales: PriorScales) -> Array:
        """Return matrices or, where a diagonal structure was given none, only variances."""
        scale = given(self.scale, scales.floored(n_rows=1))
        if np.ndim(scale) < 2:
            variances = positive(scales.by_feature(scale, "scale"), "scale")
            return variances if scales.structure.is_diagonal else embed(variances)
        matrices = scales.by_feature(scale, "scale", n_axes=2)
        require_positive_definite(matrices.reshape(-1, *matrices.shape[-2:]), "The prior's scale")
        return matrices

    def build(self, spec: Specification, n_features: int) -> ConjugateModel:
        structure, K = spec.structure, spec.n_components
        if not structure.is_conjugate:
            raise ValueError(
                f"NormalInverseWishart does not apply to {structure.code}, which shares only part"
                " of its covariances; use StructuredPrior."
            )
        assert self.mean is not None and self.mean_strength is not None, "fill comes first"
        location = Location.read(self.concentration, self.mean, self.mean_strength, K)
        df = by_component(_checked_df(self.df, n_features), "df", K)
        scale = self._scales(spec)
        if structure.is_shared:
            if not are_alike(df, scale.values):
                raise ValueError(
                    f"{structure.code} has one covariance, so give one df and one scale."
                )
            scale = scale.first()
        scale, form = structure.layout.convert(scale), form_of(structure)
        if form != "full":
            df = df - n_features + 1
        if form == "scalar":
            scale = DiagonalScatter(scale.diagonal.mean(-1, keepdims=True) * np.ones(n_features))
        return ConjugateModel(Conjugate(location, df, scale, structure.is_shared, form))

    def _scales(self, spec: Specification) -> Scatter:
        """Return a scale for each component, or the one that was given for a shared covariance."""
        scale = np.asarray(self.scale, dtype=float)
        layout = DiagonalScatter if scale.ndim == 1 else DenseScatter
        if scale.ndim == 1:
            positive(scale, "scale")
        n_copies = 1 if spec.structure.is_shared and scale.ndim < 3 else spec.n_components
        return layout(by_component(scale, "scale", n_copies, layout.n_axes))


def _checked_df(df: ArrayLike | None, n_features: int) -> Array:
    numbers = positive(df, "df")
    if not np.all(numbers > n_features - 1):
        raise ValueError(f"The prior's df must exceed d - 1 = {n_features - 1}; got {numbers}.")
    return numbers


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ConjugateModel(PriorModel):
    """A `Conjugate` prior. Its variables are ``means``, and ``cholesky`` or ``variances``."""

    conjugate: Conjugate

    has_gibbs_step = True

    @property
    def concentration(self) -> Float[Array, " K"]:
        return self.conjugate.location.concentration

    @property
    def layout(self) -> type[Scatter]:
        return type(self.conjugate.scale)

    def numpyro_model(self) -> Mixture:
        weights, sigma = sample_weights(self.concentration), self.sample_covariance()
        return Mixture.of(weights, sample_means(self.conjugate.location, sigma), sigma)

    def sample_covariance(self) -> Covariance:
        """Sample only the covariances, in a NumPyro model."""
        import numpyro
        import numpyro.distributions as dist

        from bayesgda.priors.distributions import InverseWishart

        prior = self.conjugate
        df = prior.df[: prior.n_random]
        if prior.form == "full":
            wishart = InverseWishart(df, scale_tril=prior.root().root)
            return self.covariance({"cholesky": numpyro.sample("cholesky", wishart)})
        gamma = dist.InverseGamma(df[:, None] / 2, self._free_variances(prior.scale.diagonal) / 2)
        return self.covariance({"variances": numpyro.sample("variances", gamma)})

    def gibbs_step(self, sites: Sites, moments: Moments, rng: Stream) -> tuple[Sites, Conjugate]:
        posterior = self.conjugate.condition(moments)
        sigma = posterior.draw_covariances(rng)
        means = posterior.draw_means(sigma, rng)
        return {"means": means, **self.covariance_variables(sigma)}, posterior

    def variables(self, mixture: Mixture) -> Sites:
        return {"means": mixture.means, **self.covariance_variables(mixture.sigma)}

    def covariance_variables(self, sigma: Covariance) -> Sites:
        """Return the variables behind some covariances: the inverse of `covariance`."""
        root = (sigma.shared() if self.conjugate.shared else sigma.one_each()).root
        if self.conjugate.form == "full":
            return {"cholesky": root}
        return {"variances": self._free_variances(root**2)}

    def covariance(self, sites: Sites) -> Covariance:
        prior = self.conjugate
        repeats = prior.n_components // prior.n_random
        if prior.form == "full":
            return DenseCovariance(sites["cholesky"], repeats)
        spreads = sites["variances"] ** 0.5
        shape = *spreads.shape[:-1], prior.n_features
        return DiagonalCovariance(namespace(spreads).broadcast_to(spreads, shape), repeats)

    def closed_form(self) -> Conjugate:
        return self.conjugate

    def is_exchangeable(self) -> bool:
        prior = self.conjugate
        return are_alike(*prior.location, prior.df, prior.scale.values)

    def affinity(self, start: Mixture) -> Float[Array, "K K"]:
        prior = self.conjugate
        traces = prior.scale.traces_with(start.sigma.precision())
        costs = np.outer(prior.df, start.sigma.log_determinants) + traces
        return prior.location.affinity(start) - costs / (2 * prior.df_per_row)

    def _free_variances(self, variances: Float[Array, "*batch G d"]) -> Array:
        return variances[..., :1] if self.conjugate.form == "scalar" else variances


def sample_means(location: Location, sigma: Covariance) -> Float[Array, "K d"]:
    """Sample ``mu_k ~ N(mean_k, Sigma_k / strength_k)`` in a NumPyro model."""
    import numpyro

    from bayesgda.priors.distributions import Normal

    return numpyro.sample("means", Normal(location.mean, sigma.scaled(location.strength**-0.5)))
