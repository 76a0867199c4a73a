"""Means independent of covariances, which share a random scale, and their Gibbs steps."""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np

from bayesgda.core.arrays import Array, diagonal, embed
from bayesgda.core.linalg import cholesky, invert_lower
from bayesgda.core.mixture import Mixture
from bayesgda.core.moments import Moments
from bayesgda.core.random import Stream, chi_square
from bayesgda.inference.conjugate import Conjugate, Sites

_KNOWN = 1e100  # the strength of a mean that is held fixed


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Hierarchical:
    """`HierarchicalPrior`, filled in for one fit.

    The covariances follow `base` with its diagonal scale multiplied by ``stretch``, which is
    ``chi2(scale_df) / scale_df`` for each column and at least `least_stretch`.
    """

    base: Conjugate
    mean_variance: Array  # (d,)
    scale_df: Array
    least_stretch: Array  # (d,), or (1,) if spherical

    @property
    def concentration(self) -> Array:
        """The weights' Dirichlet parameters, (K,)."""
        return self.base.concentration

    @property
    def is_diagonal(self) -> bool:
        """Whether columns are uncorrelated within components."""
        return self.base.is_diagonal

    def stretched(self, stretch: Array) -> Conjugate:
        """Return the covariances' prior given the common scale."""
        return replace(self.base, scale=self.base.scale * stretch)

    def sites(self, mixture: Mixture) -> Sites:
        """Return the model's variables, other than the weights, at these parameters."""
        return {**self.base.sites(mixture), "stretch": np.maximum(2 * self.least_stretch, 1.0)}

    def factor(self, sites: Sites) -> Array:
        """Return the Cholesky factors that the model's variables stand for."""
        return self.base.factor(sites)

    def update(self, sites: Sites, moments: Moments, rng: Stream) -> tuple[Sites, Conjugate]:
        """Draw the common scale, the covariances given the means, and the means given those."""
        base, least = self.base, self.least_stretch
        # Empty components are integrated out here and drawn afresh below, which mixes far better.
        filled = jnp.arange(len(base.df)) == 0 if base.shared else moments.counts > 0
        traces = self._precisions(self.factor(sites)) * base.scale
        traces = jnp.where(filled[:, None], traces if self.is_diagonal else diagonal(traces), 0.0)
        df = self.scale_df + (filled * base.df).sum() + jnp.zeros_like(least)
        rate = self.scale_df + traces.sum(0)[: len(least)]
        stretch = _chi_square_above(rng, df, least * rate, sites["stretch"] * rate) / rate

        given = replace(
            self.stretched(stretch), mean=sites["means"], strength=_KNOWN + base.strength
        )
        posterior = given.condition(moments)
        factor = posterior.draw_factor(rng)

        from_data = moments.expand(moments.masses) * self._precisions(factor)
        gap, noise = moments.means - base.mean, rng.standard_normal(base.mean.shape)
        if self.is_diagonal:
            precision = from_data + 1 / self.mean_variance
            shift = from_data * gap / precision + noise / jnp.sqrt(precision)
        else:
            root = invert_lower(cholesky(from_data + embed(1 / self.mean_variance)))
            shift = (root.mT @ (root @ from_data @ gap[..., None] + noise[..., None]))[..., 0]
        drawn = Mixture.from_factor(None, base.mean + shift, factor)
        return {**base.sites(drawn), "stretch": stretch}, posterior

    def _precisions(self, factor: Array) -> Array:
        if self.is_diagonal:
            return factor**-2
        whiten = invert_lower(factor)
        return whiten.mT @ whiten


def _chi_square_above(rng: Stream, df: Array, least: Array, current: Array) -> Array:
    """Draw chi-squares cut off below `least`; where a plain draw falls short, move `current`.

    The move is a slice step on ``exp(-x/2)``, so a floor far in the tail cannot freeze the chain.
    """
    fresh, (height, position) = chi_square(rng, df), rng.random((2, *df.shape))
    most = current - 2 * jnp.log1p(-height)
    moved = most * (1 - position * (1 - (least / most) ** (df / 2))) ** (2 / df)
    return jnp.where(fresh > least, fresh, moved)
