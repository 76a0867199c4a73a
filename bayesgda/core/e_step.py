"""The pass over rows: the E-step and its statistics, fused, one cache-sized block at a time."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from bayesgda.backend.arrays import Array, Scalar, safe_divide, special
from bayesgda.backend.random import Stream
from bayesgda.backend.trees import take
from bayesgda.core.bayes_rule import normalise
from bayesgda.core.classes import restrict
from bayesgda.core.density import Density, Scores, panel_edges, with_ones
from bayesgda.core.mixture import Mixture
from bayesgda.core.moments import Moments
from bayesgda.core.rows import MOST_EXPANDED, Rows
from bayesgda.core.scatter import Scatter

T = TypeVar("T")

# Expanding (x - mu)' P (x - mu) in powers of x loses about eps * mu' P mu to cancellation.
_CANCELLATION_LIMIT = 1e6
# The expansion has d^2/2 features a row, which need about one component for this many columns
# to repay themselves.
_EXPANDED_PER_COMPONENT = 8


class EStep(NamedTuple):
    """The statistics of one pass over the rows, under given parameters.

    Attributes
    ----------
    moments
        Expected over the labels, missing cells and Student-t precisions, or for one draw of them.
    log_likelihood
        ``sum_i w_i log p(x_i, y_i)`` under those parameters.
    support
        The rows in each component, whatever their weights.
    tail
        The sum of ``u - log u - 1`` over Student-t precisions u, which measures df.
    """

    moments: Moments
    log_likelihood: Scalar
    support: Float[Array, " K"]
    tail: Scalar

    def merge(self, other: EStep) -> EStep:
        """Return the statistics of both sets of rows."""
        return EStep(
            moments=self.moments.merge(other.moments),
            log_likelihood=self.log_likelihood + other.log_likelihood,
            support=self.support + other.support,
            tail=self.tail + other.tail,
        )


def e_step(
    groups: tuple[Rows, ...],
    mixture: Mixture,
    component_class: Int[Array, " K"],
    key: jax.Array | None = None,
) -> EStep:
    """Pass once over the rows, taking expectations or, given a key, draws of all that is latent."""
    parts = []
    for i, rows in enumerate(groups):
        own_key = None if key is None else jax.random.fold_in(key, i)
        density = mixture.replace(means=mixture.means - rows.centre).density()
        kernels = _Kernels(rows, density, mixture.sigma.layout, component_class, own_key)
        parts.append(kernels.fastest(mixture.variances).about(mixture.means))
    return reduce(EStep.merge, parts)


def draw_shares(shares: Float[Array, "K B"], rng: Stream) -> Float[Array, "K B"]:
    """Give each row wholly to one component, with the probabilities `shares`."""
    # As a matrix product, the cumulative sums compile to a much faster kernel.
    cumulative = np.tri(len(shares), k=-1)[1:] @ shares
    chosen = (cumulative <= rng.random(shares.shape[1:])).sum(0)
    return (chosen == jnp.arange(len(shares))[:, None]).astype(shares.dtype)


class _Totals(NamedTuple):
    """Sums over rows that need no features. Those that would repeat another are None."""

    log_density: Float[Array, " B"]  # summed over blocks only, which is much the cheaper
    counts: Array | None  # for Gaussians, the masses
    support: Array | None  # for unweighted rows, the counts
    tail: Array | None


class _Sums(NamedTuple):
    """Sums over rows; `first` and `second` are about the components' current means."""

    masses: Float[Array, " K"]
    first: Float[Array, "K d"]
    second: Scatter
    totals: _Totals

    def about(self, means: Float[Array, "K d"]) -> EStep:
        """Centre the sums on the new means, given the current ones."""
        totals, shift = self.totals, safe_divide(self.first, self.masses[:, None])
        counts = self.masses if totals.counts is None else totals.counts
        scatters = self.second.plus_outer(shift, -self.masses)
        return EStep(
            moments=Moments(counts, means + shift, scatters, self.masses),
            log_likelihood=totals.log_density.sum(),
            support=counts if totals.support is None else totals.support,
            tail=0.0 if totals.tail is None else totals.tail,
        )


class _Kernels(NamedTuple):
    """Three ways to the same sums: an exact one, and two faster ones for well-conditioned fits."""

    rows: Rows
    density: Density
    layout: type[Scatter]
    component_class: Int[Array, " K"]
    key: jax.Array | None

    def fastest(self, variances: Float[Array, "K d"]) -> _Sums:
        """Use a fast kernel where there is one and it would keep ten digits."""
        density, (K, d) = self.density, self.density.means.shape
        if self.rows.width:
            return self.by_residuals()
        if density.is_diagonal or d <= min(_EXPANDED_PER_COMPONENT * K, MOST_EXPANDED):
            fast = self.by_expansion
        elif len(panel_edges(d)) > 1:
            fast = self.by_panels
        else:
            return self.by_residuals()
        reach, whiten = jnp.abs(density.means) + jnp.sqrt(variances), jnp.abs(density.whiten)
        reach = whiten * reach if density.is_diagonal else (whiten * reach[:, None]).sum(-1)
        loss = jnp.where(density.log_weights > -jnp.inf, (reach**2).sum(-1), 0).max()
        return jax.lax.cond(loss < _CANCELLATION_LIMIT, fast, self.by_residuals)

    def by_residuals(self) -> _Sums:
        """Sum ``x - mu_k`` and its square, filling in any gaps."""

        def visit(x: Array, index: Array, rng: Stream | None) -> _Sums:
            scores = self.density.score(x, self.rows.width)
            shares, precisions, totals = self._assign(scores, index, rng)
            masses, gaps = shares * precisions, scores.gaps
            if gaps is None:
                residuals = x - self.density.means[:, :, None]
            elif rng is None:
                residuals = gaps.residuals
            else:
                noise = rng.standard_normal((1, *gaps.noise_shape))
                residuals = gaps.perturb(noise / jnp.sqrt(precisions)[:, None])
            weighted = residuals * masses[:, None]
            second: Scatter = self.layout.cross(weighted, residuals)
            if gaps is not None and rng is None:
                second += self.layout(gaps.expected_scatter(shares))
            return _Sums(masses.sum(-1), weighted.sum(-1), second, totals)

        return self._sum_blocks(visit)

    def by_expansion(self) -> _Sums:
        """Expand in the features 1, ``x_i`` and ``x_i x_j``, so each step is one matrix product."""
        density, means = self.density, self.density.means
        K, d = means.shape
        if density.is_diagonal:
            i = j = np.arange(d)
            quadratic = density.whiten**2
            linear = quadratic * means
        else:
            i, j = np.triu_indices(d)
            precisions = jnp.broadcast_to(density.whiten.mT @ density.whiten, (K, d, d))
            quadratic = precisions[:, i, j] * np.where(i == j, 1, 2)
            linear = (precisions * means[:, None]).sum(-1)
        constant = (linear * means).sum(-1, keepdims=True)
        coefficients = jnp.concatenate([constant, -2 * linear, quadratic], axis=1)
        # Each feature is the product of these two entries of (1, x).
        left, right = np.r_[np.zeros(d + 1, int), i + 1], np.r_[: d + 1, j + 1]

        def visit(x: Array, index: Array, rng: Stream | None) -> tuple[Array, _Totals]:
            x = with_ones(x)
            features = x[left] * x[right]
            distances = coefficients @ features
            scores = Scores(density.log_joint(distances, d), distances, d)
            shares, precisions, totals = self._assign(scores, index, rng)
            masses = shares * precisions
            if d == 1:  # too thin a product for XLA's fast kernels; it is summed at the end
                return features[:, None] * masses, totals
            return features @ masses.T, totals

        sums, totals = self._sum_blocks(visit)
        if d == 1:
            sums = sums.sum(-1)
        second = sums[d + 1 :].T
        if not density.is_diagonal:
            position = np.empty((d, d), int)
            position[i, j] = position[j, i] = np.arange(len(i))
            second = second[:, position]
        return self._recentred(sums[0], sums[1 : d + 1].T, second, totals)

    def by_panels(self) -> _Sums:
        """Sum the lower triangle of ``x x'`` in panels, each one product for all components."""
        K, d = self.density.means.shape

        def visit(x: Array, index: Array, rng: Stream | None) -> tuple[Array, list, _Totals]:
            shares, precisions, totals = self._assign(self.density.score(x), index, rng)
            masses, padded = shares * precisions, with_ones(x)
            panels = [
                (masses[:, None] * x[a:b]).reshape(K * (b - a), -1) @ padded[: b + 1].T
                for a, b in panel_edges(d)
            ]
            return masses.sum(-1), panels, totals

        masses, panels, totals = self._sum_blocks(visit)
        panels = [jnp.pad(panel, ((0, 0), (0, d + 1 - panel.shape[1]))) for panel in panels]
        sums = jnp.concatenate([panel.reshape(K, -1, d + 1) for panel in panels], axis=1)
        second = jnp.where(np.tri(d, dtype=bool), sums[..., 1:], sums[..., 1:].mT)
        return self._recentred(masses, sums[..., 0], second, totals)

    def _recentred(self, masses: Array, first: Array, second: Array, totals: _Totals) -> _Sums:
        """Move sums from the rows' centre to the components' means."""
        means = self.density.means
        half = first - masses[:, None] * means / 2
        if self.density.is_diagonal:
            second -= 2 * half * means
        else:
            cross = half[:, :, None] * means[:, None]
            second -= cross + cross.mT
        return _Sums(masses, first - masses[:, None] * means, self.layout(second), totals)

    def _assign(
        self, scores: Scores, index: Array, rng: Stream | None
    ) -> tuple[Array, Array, _Totals]:
        """Return each row's weighted shares and Student-t precisions, and the block's totals."""
        labels, weights = take(self.rows.labels, index), self.rows.block_weights(index)
        shares, log_density = normalise(restrict(scores.log_joint, labels, self.component_class))
        if rng is not None:
            shares = draw_shares(shares, rng)
        support = jnp.where(weights > 0, shares, 0.0).sum(-1) if self.rows.is_weighted else None
        shares *= weights
        totals = _Totals(weights * log_density, counts=None, support=support, tail=None)
        df = self.density.df
        if df is None:
            return shares, np.ones((1, 1)), totals
        # Given its component, a row's precision is gamma. All components have the same df.
        shape, rate = (df[:1] + scores.n_observed) / 2, (df[:, None] + scores.distances) / 2
        totals = totals._replace(counts=shares.sum(-1))
        if rng is not None:
            return shares, rng.standard_gamma(shape * jnp.ones_like(weights)) / rate, totals
        precisions, log_precisions = shape / rate, special(jnp).digamma(shape) - jnp.log(rate)
        tail = (shares * (precisions - log_precisions - 1)).sum()
        return shares, precisions, totals._replace(tail=tail)

    def _sum_blocks(self, visit: Callable[[Array, Array, Stream | None], T]) -> T:
        @jax.jit  # traced once, for both the shapes and the loop
        def block(index: Array) -> T:
            rng = None if self.key is None else Stream(jax.random.fold_in(self.key, index))
            return visit(self.rows.values[index], index, rng)

        def add(index: Array, sums: T) -> T:
            return jax.tree.map(jnp.add, sums, block(index))

        first = jnp.int32(0)
        zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(block, first))
        return jax.lax.fori_loop(first, self.rows.n_blocks, add, zeros)
