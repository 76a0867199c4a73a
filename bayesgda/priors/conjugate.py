"""The normal-inverse-Wishart family: conditioning, prediction, draws and evidence."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int
from numpy.typing import ArrayLike

from bayesgda.backend.arrays import Array, append_axes, embed, namespace, special
from bayesgda.backend.linalg import invert_lower
from bayesgda.backend.random import Random, chi_square, dirichlet
from bayesgda.backend.trees import static, take_components
from bayesgda.core.covariance import Covariance
from bayesgda.core.draws import Draws
from bayesgda.core.mixture import Mixture
from bayesgda.core.moments import Moments
from bayesgda.core.scatter import Scatter
from bayesgda.core.structures import Structure
from bayesgda.priors.scales import by_component, positive

KNOWN = 1e100  # the strength of a mean that is held fixed


def form_of(structure: Structure) -> str:
    """Return the `Conjugate.form` that has as much freedom as one covariance of a structure."""
    if structure.shape == "I":
        return "scalar"
    return "diagonal" if structure.is_diagonal else "full"


def with_tails(tail_df: Array, row_df: float) -> Array:
    """Combine two sources of heavy tails. The variances of their log-precisions, 2 / df, add."""
    return tail_df if row_df == np.inf else 1 / (1 / tail_df + 1 / row_df)


class Location(NamedTuple):
    """``pi ~ Dirichlet(concentration)``; ``mu_k | Sigma_k ~ N(mean_k, Sigma_k / strength_k)``."""

    concentration: Float[Array, "*batch K"]
    mean: Float[Array, "*batch K d"]
    strength: Float[Array, "*batch K"]

    @classmethod
    def read(
        cls, concentration: ArrayLike, mean: ArrayLike, strength: ArrayLike, n_components: int
    ) -> Location:
        """Check a prior's settings, and repeat them for each component."""
        return cls(
            by_component(positive(concentration, "concentration"), "concentration", n_components),
            by_component(mean, "mean", n_components, n_axes=1),
            by_component(positive(strength, "mean_strength"), "mean_strength", n_components),
        )

    def added_scatter(self, moments: Moments) -> Scatter:
        """Return the scatter that is left once the means are integrated out."""
        pull = moments.masses * (self.strength / (self.strength + moments.masses))
        return moments.scatters.plus_outer(moments.means - self.mean, pull)

    def condition(self, moments: Moments) -> Location:
        """Return the posterior given the rows behind `moments`."""
        strength = self.strength + moments.masses
        step = (moments.masses / strength)[..., None] * (moments.means - self.mean)
        return Location(self.concentration + moments.counts, self.mean + step, strength)

    def affinity(self, start: Mixture) -> Float[Array, "K K"]:
        """Return these terms of `PriorModel.affinity`."""
        distances = start.density().distances(self.mean.T).T
        return (
            np.outer(self.concentration, np.log(start.weights))
            - self.strength[:, None] * distances / 2
        )


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Conjugate:
    """A prior or posterior: a `Location`, and covariances that follow `form`.

    - ``"full"``: ``Sigma_k ~ InverseWishart(df_k, scale_k)``;
    - ``"diagonal"``: each variance is ``scale_kj / chi2(df_k)``, independently;
    - ``"scalar"``: ``Sigma_k = scale_k / chi2(df_k)``, so only its size is unknown.

    If `shared`, one Wishart or chi-square draw serves every component, and `scale` may be one
    matrix for them all. Leading axes are allowed.
    """

    location: Location
    df: Float[Array, "*batch K"]
    scale: Scatter
    shared: bool = static(default=False)
    form: str = static(default="full")

    @property
    def n_components(self) -> int:
        """K."""
        return self.df.shape[-1]

    @property
    def n_features(self) -> int:
        """d."""
        return self.location.mean.shape[-1]

    @property
    def n_random(self) -> int:
        """The number of independent Wishart or chi-square draws: 1 if shared, and else K."""
        return 1 if self.shared else self.n_components

    @property
    def tail_df(self) -> Float[Array, "*batch K"]:
        """The degrees of freedom of the predictive Student-t."""
        return self.df - (self.n_features - 1) if self.form == "full" else self.df

    @property
    def df_per_row(self) -> int:
        """What one row adds to `df`: all its cells inform a scalar."""
        return self.n_features if self.form == "scalar" else 1

    def root(self) -> Covariance:
        """Return `scale`, factorised."""
        return Covariance.of(self.scale, self.n_components)

    def condition(self, moments: Moments) -> Conjugate:
        """Return the posterior given the rows behind `moments`."""
        added, counts = self.location.added_scatter(moments), moments.counts
        if self.shared:
            counts = counts.sum(-1, keepdims=True)
        if self.form == "scalar":
            growth = self.root().relative_trace(added)
            added = self.scale.times(growth.sum(-1, keepdims=True) if self.shared else growth)
        elif self.shared:
            added = added.pooled()
        return replace(
            self,
            location=self.location.condition(moments),
            df=self.df + self.df_per_row * counts,
            scale=self.scale + added,
        )

    def predictive(self, row_df: float = np.inf) -> Mixture:
        """Return a new row's distribution: Student-t, with scale ``(1 + 1/kappa) Psi / df``.

        If the rows themselves are Student-t on `row_df`, its tails are those of `with_tails`.
        """
        sigma = self.root().scaled(((1 + 1 / self.location.strength) / self.tail_df) ** 0.5)
        df = with_tails(self.tail_df, row_df)
        if self.form == "diagonal":
            df = df[..., None] * np.ones(self.n_features)
        return Mixture.of(self.expected_weights(), self.location.mean, sigma, df)

    def expected_weights(self) -> Float[Array, "*batch K"]:
        """Return the mean of the weights."""
        concentration = self.location.concentration
        return concentration / concentration.sum(-1, keepdims=True)

    def expected_covariances(self) -> Scatter:
        """Return the means of the covariances, which exist if ``tail_df > 2``."""
        return self.scale.over(self.tail_df[..., : self.scale.n_matrices] - 2)

    def bartlett(self, rng: Random, size: tuple[int, ...]) -> Array:
        """Draw T such that ``Sigma = L T^-1 T^-T L'``, with L from `root`.

        T is lower triangular, (*size, `n_random`, d, d), in the full form, and otherwise diagonal,
        (*size, `n_random`, d or 1).
        """
        d, df = self.n_features, self.tail_df[..., : self.n_random, None]
        steps = {"full": np.arange(d), "diagonal": np.zeros(d), "scalar": np.zeros(1)}[self.form]
        pivots = chi_square(rng, df + steps + np.zeros((*size, 1, 1))) ** 0.5
        if self.form != "full":
            return pivots
        return embed(pivots) + rng.standard_normal((*pivots.shape, d)) * np.tri(d, k=-1)

    def draw_covariances(self, rng: Random, size: tuple[int, ...] = ()) -> Covariance:
        """Draw the covariances, with leading axes `size`."""
        bartlett, scale = self.bartlett(rng, size), self.root()
        if self.form == "full":
            return replace(scale, root=scale.root @ invert_lower(bartlett))
        return replace(scale, root=scale.root / append_axes(bartlett, self.scale.n_axes - 1))

    def draw_means(self, sigma: Covariance, rng: Random, size: tuple[int, ...] = ()) -> Array:
        """Draw the means given the covariances."""
        _, mean, strength = self.location
        noise = rng.standard_normal((*size, *mean.shape, 1))
        return mean + sigma.colour(noise)[..., 0] / strength[..., None] ** 0.5

    def draw(self, rng: Random, size: tuple[int, ...]) -> Draws:
        """Draw parameters, with leading axes `size`."""
        sigma = self.draw_covariances(rng, size)
        weights = dirichlet(rng, self.location.concentration + np.zeros((*size, 1)))
        return Draws.of(weights, self.draw_means(sigma, rng, size), sigma)

    def broadcast(self) -> Conjugate:
        """Give the leading axes of the means to the arrays that all of them share."""
        concentration, mean, strength = self.location
        ones = np.ones(mean.shape[:-1])
        location = Location(concentration * ones, mean, strength * ones)
        return replace(self, location=location, df=self.df * ones)

    def marginal(self, columns: Int[Array, " m"]) -> Conjugate:
        """Return the implied distribution for some of the columns."""
        n_dropped = self.n_features - len(columns)
        return replace(
            self,
            location=self.location._replace(mean=self.location.mean[..., columns]),
            df=self.df - n_dropped if self.form == "full" else self.df,
            scale=self.scale.select(columns),
        )

    def select(self, order: Int[Array, "*batch chosen"]) -> Conjugate:
        """Return the distribution of some components, which may differ between draws."""
        location, df = take_components((self.location, self.df), order)
        is_common = self.scale.n_matrices < self.n_components
        scale = self.scale if is_common else take_components(self.scale, order)
        return replace(self, location=location, df=df, scale=scale)

    def log_evidence(self, moments: Moments) -> float:
        """Return ``log p(X, y)``, the ratio of the posterior's normaliser to the prior's."""
        constant = moments.counts.sum() * self.n_features * np.log(np.pi) / 2
        return float(self.condition(moments).log_normaliser() - self.log_normaliser() - constant)

    def log_normaliser(self) -> Array:
        """Return the log of the integral of the density's kernel, up to a constant."""
        xp, d = namespace(self.scale.values), self.n_features
        gammaln, half = special(xp).gammaln, self.df[: self.n_random] / 2
        log_determinants = self.root().log_determinants[: self.n_random]
        if self.form == "full":
            spread = gammaln(half[:, None] - np.arange(d) / 2).sum(-1) - half * log_determinants
        elif self.form == "diagonal":
            spread = d * gammaln(half) - half * log_determinants
        else:
            spread = gammaln(half) - half * log_determinants / d
        concentration, _, strength = self.location
        weights = gammaln(concentration).sum() - gammaln(concentration.sum())
        return weights + spread.sum() - d / 2 * xp.log(strength).sum()
