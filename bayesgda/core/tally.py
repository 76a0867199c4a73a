"""The pass over rows: the E-step and its statistics, fused, one cache-sized block at a time."""

from collections.abc import Callable
from functools import reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bayesgda.core.arrays import Array, diagonal, safe_divide, special, take
from bayesgda.core.density import Density, Scores, normalise, panel_edges, with_ones
from bayesgda.core.mixture import Mixture
from bayesgda.core.moments import Moments
from bayesgda.core.random import Stream
from bayesgda.core.rows import Rows

# Expanding (x - mu)' P (x - mu) in powers of x loses about eps * mu' P mu to cancellation.
_CANCELLATION_LIMIT = 1e6


class Tally(NamedTuple):
    """What one pass learns."""

    moments: Moments
    log_likelihood: Array
    support: Array  # (K,) the rows in each component, whatever their weights
    tail: Array  # the sum of ``u - log u - 1`` over Student-t precisions u, which measures df

    def merge(self, other: "Tally") -> "Tally":
        """Return the tally of both sets of rows."""
        sums = (mine + theirs for mine, theirs in zip(self[1:], other[1:], strict=True))
        return Tally(self.moments.merge(other.moments), *sums)


def tally(groups: tuple[Rows, ...], mixture: Mixture, owners: Array, key: Array = None) -> Tally:
    """Pass once over the rows, taking expectations or, given a key, draws of all that is latent.

    A row labelled c can only belong to the components with ``owners == c``.
    """
    keys = [None if key is None else jax.random.fold_in(key, i) for i in range(len(groups))]
    parts = (_tally(rows, mixture, owners, key) for rows, key in zip(groups, keys, strict=True))
    return reduce(Tally.merge, parts)


def restrict(log_joint: Array, labels: Array, owners: Array) -> Array:
    """Rule out, in (K, B) scores, the components of classes other than each labelled row's."""
    if labels is None:
        return log_joint
    return jnp.where((labels < 0) | (labels == owners[:, None]), log_joint, -jnp.inf)


def draw_shares(shares: Array, rng: Stream) -> Array:
    """Give each row wholly to one component, with the probabilities `shares` (K, B)."""
    below = np.tri(len(shares), k=-1)[1:] @ shares <= rng.random(shares.shape[1:])
    return (below.sum(0) == jnp.arange(len(shares))[:, None]).astype(shares.dtype)


class _Totals(NamedTuple):
    """Sums over rows that need no features. Those that would repeat another are None."""

    log_density: Array  # (B,) summed over blocks only, which is much the cheaper
    counts: Array  # the masses, for Gaussians
    support: Array  # the counts, for unweighted rows
    tail: Array


class _Sums(NamedTuple):
    """Sums over rows; `first` and `second` are about the components' current means."""

    masses: Array
    first: Array
    second: Array
    totals: _Totals

    def about(self, means: Array) -> Tally:
        """Centre the sums on the new means, given the current ones."""
        masses, first, second, (log_density, counts, support, tail) = self
        counts, shift = masses if counts is None else counts, safe_divide(first, masses[:, None])
        moments = Moments(counts, means + shift, second, masses)
        moments = moments._replace(scatters=second - moments.expand(masses) * moments.outer(shift))
        support, tail = counts if support is None else support, 0.0 if tail is None else tail
        return Tally(moments, log_density.sum(), support, tail)


def _tally(rows: Rows, mixture: Mixture, owners: Array, key: Array) -> Tally:
    density = mixture.replace(means=mixture.means - rows.centre).density()
    K, d = density.means.shape
    blocks = _Blocks(rows, density, owners, key)
    # The expansion has d^2/2 features a row; against few components they cost more than they save.
    expands = density.is_diagonal or d <= min(8 * K, 64)
    if rows.width or not (expands or len(density.panels) > 1):
        return blocks.by_residuals().about(mixture.means)
    reach = jnp.abs(density.means) + jnp.sqrt(mixture.variances)
    whiten = jnp.abs(density.whiten)
    reach = whiten * reach if density.is_diagonal else (whiten * reach[:, None]).sum(-1)
    loss = (jnp.where(mixture.weights > 0, (reach**2).sum(-1), 0)).max()
    fast = blocks.by_expansion if expands else blocks.by_panels
    return jax.lax.cond(loss < _CANCELLATION_LIMIT, fast, blocks.by_residuals).about(mixture.means)


class _Blocks(NamedTuple):
    """Three ways to the same sums: an exact one, and two faster ones for well-conditioned fits."""

    rows: Rows
    density: Density
    owners: Array
    key: Array

    def by_residuals(self) -> _Sums:
        """Sum ``x - mu_k`` and its square, filling in any gaps."""
        density = self.density

        def visit(x: Array, index: Array, rng: Stream | None) -> _Sums:
            scores = density.score(x, self.rows.width)
            shares, precisions, totals = self._assign(scores, index, rng)
            masses, gaps = shares * precisions, scores.gaps
            if gaps is None:
                residuals = x - density.means[:, :, None]
            elif rng is None:
                residuals = gaps.residuals
            else:
                noise = rng.standard_normal((1, *gaps.columns.shape))
                residuals = gaps.perturb(noise / jnp.sqrt(precisions)[:, None])
            weighted = residuals * masses[:, None]
            if density.is_diagonal:
                second = (weighted * residuals).sum(-1)
            else:
                second = weighted @ residuals.mT
            if gaps is not None and rng is None:
                unknown = (gaps.root[:, :, :, None] * gaps.root[:, :, None]).sum(1)
                spread = jnp.zeros((*density.means.shape, len(x)))
                spread = spread.at[:, gaps.columns[:, None], gaps.columns].add(
                    unknown * shares[:, None, None], mode="drop"
                )
                second += diagonal(spread) if density.is_diagonal else spread
            return _Sums(masses.sum(-1), weighted.sum(-1), second, totals)

        return self._sum(visit)

    def by_expansion(self) -> _Sums:
        """Expand in the features 1, ``x_i`` and ``x_i x_j``, so each step is one matrix product."""
        density, means = self.density, self.density.means
        d = means.shape[1]
        if density.is_diagonal:
            i = j = np.arange(d)
            quadratic = density.whiten**2
            linear = quadratic * means
        else:
            i, j = np.triu_indices(d)
            precisions = density.precisions()
            quadratic = precisions[:, i, j] * np.where(i == j, 1, 2)
            linear = (precisions * means[:, None]).sum(-1)
        constant = (linear * means).sum(-1, keepdims=True)
        coefficients = jnp.concatenate([constant, -2 * linear, quadratic], axis=1)
        left, right = np.r_[np.zeros(d + 1, int), i + 1], np.r_[: d + 1, j + 1]

        def visit(x: Array, index: Array, rng: Stream | None) -> tuple[Array, _Totals]:
            x = with_ones(x)
            features = x[left] * x[right]
            distances = coefficients @ features
            scores = Scores(density.log_joint(distances, d), distances, d, None)
            shares, precisions, totals = self._assign(scores, index, rng)
            masses = shares * precisions
            if d == 1:  # too thin a product for XLA's fast kernels; it is summed at the end
                return features[:, None] * masses, totals
            return features @ masses.T, totals

        sums, totals = self._sum(visit)
        sums = sums.sum(-1) if d == 1 else sums
        second = sums[d + 1 :].T
        if not density.is_diagonal:
            position = np.empty((d, d), int)
            position[i, j] = position[j, i] = np.arange(len(i))
            second = second[:, position]
        return self._recentred(sums[0], sums[1 : d + 1].T, second, totals)

    def by_panels(self) -> _Sums:
        """Sum the lower triangle of ``x x'`` in panels, each one product for all components."""
        K, d = self.density.means.shape

        def visit(x: Array, index: Array, rng: Stream | None) -> tuple[Array, ...]:
            shares, precisions, totals = self._assign(self.density.score(x), index, rng)
            masses, padded = shares * precisions, with_ones(x)
            panels = [
                (masses[:, None] * x[a:b]).reshape(K * (b - a), -1) @ padded[: b + 1].T
                for a, b in panel_edges(d)
            ]
            return masses.sum(-1), panels, totals

        masses, panels, totals = self._sum(visit)
        panels = [jnp.pad(panel, ((0, 0), (0, d + 1 - panel.shape[1]))) for panel in panels]
        sums = jnp.concatenate([panel.reshape(K, -1, d + 1) for panel in panels], axis=1)
        second = jnp.where(np.tri(d, dtype=bool), sums[..., 1:], sums[..., 1:].mT)
        return self._recentred(masses, sums[..., 0], second, totals)

    def _recentred(self, masses: Array, first: Array, second: Array, totals: _Totals) -> _Sums:
        """Move sums from the rows' centre to the components' means."""
        means = self.density.means
        half = first - masses[:, None] * means / 2
        cross = half * means if self.density.is_diagonal else half[:, :, None] * means[:, None]
        second -= cross + (cross if self.density.is_diagonal else cross.mT)
        return _Sums(masses, first - masses[:, None] * means, second, totals)

    def _assign(
        self, scores: Scores, index: Array, rng: Stream | None
    ) -> tuple[Array, Array, _Totals]:
        """Return each row's weighted shares and Student-t precisions, and the block's totals."""
        labels, weights = take(self.rows.labels, index), self.rows.block_weights(index)
        shares, log_density = normalise(restrict(scores.log_joint, labels, self.owners))
        if rng is not None:
            shares = draw_shares(shares, rng)
        support = jnp.where(weights > 0, shares, 0.0).sum(-1) if self.rows.is_weighted else None
        shares *= weights
        totals = _Totals(weights * log_density, None, support, None)
        if (df := self.density.df) is None:
            return shares, np.ones((1, 1)), totals
        shape, rate = (df[:1] + scores.n_observed) / 2, (df[:, None] + scores.distances) / 2
        totals = totals._replace(counts=shares.sum(-1))
        if rng is not None:
            return shares, rng.standard_gamma(shape * jnp.ones_like(weights)) / rate, totals
        precisions, log_precisions = shape / rate, special(jnp).digamma(shape) - jnp.log(rate)
        tail = (shares * (precisions - log_precisions - 1)).sum()
        return shares, precisions, totals._replace(tail=tail)

    def _sum(self, visit: Callable[[Array, Array, Stream | None], Array]) -> Array:
        @jax.jit  # traced once, for both the shapes and the loop
        def block(index: Array) -> Array:
            rng = None if self.key is None else Stream(jax.random.fold_in(self.key, index))
            return visit(self.rows.values[index], index, rng)

        first = jnp.int32(0)
        zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(block, first))
        return jax.lax.fori_loop(
            first, self.rows.n_blocks, lambda i, sums: jax.tree.map(jnp.add, sums, block(i)), zeros
        )
