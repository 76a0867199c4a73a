"""The pass over rows: the E-step and its statistics, fused, one cache-sized block at a time."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bayesgda.core.arrays import Array, diagonal, safe_divide, special, take
from bayesgda.core.density import Density, Scores, normalise
from bayesgda.core.mixture import Mixture
from bayesgda.core.moments import Moments
from bayesgda.core.random import Stream

# Expanding (x - mu)' P (x - mu) in powers of x loses about eps * mu' P mu to cancellation.
_CANCELLATION_LIMIT = 1e6


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Rows:
    """Rows in blocks, padded to one of a few sizes so that programs are reused.

    Only the first `n_blocks` blocks are read, and padding within them has weight zero.
    """

    values: Array  # (capacity, d, B), less `centre`
    weights: Array  # (capacity, B)
    labels: Array  # (capacity, B) classes, -1 where unknown; None if all are unknown
    centre: Array  # (d,)
    n_blocks: Array
    width: int = field(metadata={"static": True})  # at most this many NaN cells a row

    def joined(self) -> "Rows":
        """Return the blocks in use as one block, for work that needs all rows at once."""
        blocks = {"values": self.values, "weights": self.weights, "labels": self.labels}
        used = jax.tree.map(
            lambda all_: np.hstack([*np.asarray(all_)[: int(self.n_blocks)]])[None], blocks
        )
        return replace(self, **used, n_blocks=np.int32(1))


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


def block_size(n_rows: int, n_features: int, is_diagonal: bool) -> int:
    """Return the rows in a block: as many as keep its temporaries in a processor's cache."""
    if n_rows <= 8192:
        return 256
    if jax.default_backend() != "cpu":
        return 8192
    if is_diagonal:
        return 1024 if n_features <= 16 else 256 if n_features <= 128 else 64
    # Past about a hundred features the matrices themselves fill the cache, and want reusing.
    return 256 if 4 < n_features < 96 else 1024


def pack(
    X: Array, labels: Array, weights: Array, centre: Array, size: int = 256
) -> tuple[Rows, ...]:
    """Copy rows (n, d) to the device, keeping those with gaps apart so the others stay fast."""
    if not np.isnan(X.sum()):
        return (_pack(X, labels, weights, centre, size, 0),)
    widths = np.isnan(X).sum(1)
    # A row costs the cube of its group's width, so a few nearly empty rows get their own group.
    usual = max(6, int(np.quantile(widths[widths > 0], 0.9)))
    groups = []
    for low, high in (-1, 0), (0, usual), (usual, X.shape[1]):
        if (rows := np.flatnonzero((widths > low) & (widths <= high))).size:
            width = int(widths[rows].max())
            x, own_labels, own_weights = take((X, labels, weights), rows)
            groups.append(_pack(x, own_labels, own_weights, centre, size, width + width % 2))
    return tuple(groups)


def _pack(X: Array, labels: Array, weights: Array, centre: Array, size: int, width: int) -> Rows:
    n = len(X)
    n_blocks, whole = -(-n // size), n // size
    capacity = 32 * 2 ** max(0, (n_blocks - 1).bit_length() - 5)

    def blocked(column: Array, fill: Array, dtype: type) -> Array:
        out = _aligned((capacity, *column.shape[1:], size), dtype)
        view = np.moveaxis(out, -1, 1)
        view[:whole] = column[: whole * size].reshape(view[:whole].shape)
        view[whole:n_blocks] = fill
        view[whole:n_blocks, : n - whole * size] = column[whole * size :]
        return out

    values = blocked(X, centre, np.float64)
    values[:n_blocks] -= centre[:, None]
    weights = blocked(np.broadcast_to(1.0, n) if weights is None else weights, 0.0, np.float64)
    labels = None if labels is None else blocked(labels, -1, np.int32)
    with jax.enable_x64(True):
        return jax.device_put(Rows(values, weights, labels, centre, np.int32(n_blocks), width))


def _aligned(shape: tuple[int, ...], dtype: type) -> Array:
    """Allocate zeros that JAX can adopt without a copy. Pages never written cost no memory."""
    n_bytes = int(np.prod(shape)) * np.dtype(dtype).itemsize
    raw = np.zeros(n_bytes + 64, np.uint8)
    start = -raw.ctypes.data % 64
    return raw[start : start + n_bytes].view(dtype).reshape(shape)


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


class _Sums(NamedTuple):
    """Sums over rows; `first` and `second` are about the components' current means."""

    masses: Array
    first: Array
    second: Array
    counts: Array
    support: Array
    log_likelihood: Array
    tail: Array


def _tally(rows: Rows, mixture: Mixture, owners: Array, key: Array) -> Tally:
    density = mixture.replace(means=mixture.means - rows.centre).density()
    K, d = density.means.shape
    blocks = _Blocks(rows, density, owners, key)
    # The expansion has d^2/2 features a row; against few components they cost more than they save.
    if rows.width or not (density.is_diagonal or d <= min(6 * K, 64)):
        sums = blocks.by_residuals()
    else:
        reach = jnp.abs(density.means) + jnp.sqrt(mixture.variances)
        whiten = jnp.abs(density.whiten)
        reach = whiten * reach if density.is_diagonal else (whiten * reach[:, None]).sum(-1)
        accurate = (jnp.where(mixture.weights > 0, (reach**2).sum(-1), 0)).max()
        sums = jax.lax.cond(
            accurate < _CANCELLATION_LIMIT, blocks.by_expansion, blocks.by_residuals
        )
    shift = safe_divide(sums.first, sums.masses[:, None])
    moments = Moments(sums.counts, mixture.means + shift, sums.second, sums.masses)
    scatters = sums.second - moments.expand(sums.masses) * moments.outer(shift)
    return Tally(moments._replace(scatters=scatters), sums.log_likelihood, sums.support, sums.tail)


class _Blocks(NamedTuple):
    """Two ways to the same sums: an exact one, and a faster one for well-conditioned fits."""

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
            return _Sums(masses.sum(-1), weighted.sum(-1), second, *totals)

        return self._sum(visit)

    def by_expansion(self) -> _Sums:
        """Expand in the features ``x_i`` and ``x_i x_j``, so each step is a matrix product."""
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

        def visit(x: Array, index: Array, rng: Stream | None) -> _Sums:
            products = x * x if density.is_diagonal else x[i] * x[j]
            distances = constant - (2 * linear) @ x + quadratic @ products
            scores = Scores(density.log_joint(distances, d), distances, d, None)
            shares, precisions, totals = self._assign(scores, index, rng)
            masses = shares * precisions
            return _Sums(masses.sum(-1), masses @ x.T, masses @ products.T, *totals)

        sums = self._sum(visit)
        first, second = sums.first, sums.second
        centred = first - sums.masses[:, None] * means
        second -= first[:, i] * means[:, j] + means[:, i] * centred[:, j]
        if not density.is_diagonal:
            position = np.empty((d, d), int)
            position[i, j] = position[j, i] = np.arange(len(i))
            second = second[:, position]
        return sums._replace(first=centred, second=second)

    def _assign(self, scores: Scores, index: Array, rng: Stream | None) -> tuple[Array, ...]:
        """Return each row's weighted shares and Student-t precisions, and the block's totals."""
        weights, df = self.rows.weights[index], self.density.df
        labels = None if self.rows.labels is None else self.rows.labels[index]
        shares, log_density = normalise(restrict(scores.log_joint, labels, self.owners))
        if rng is not None:
            shares = draw_shares(shares, rng)
        support = jnp.where(weights > 0, shares, 0.0).sum(-1)
        shares *= weights
        precisions, tail = jnp.ones((1, 1)), jnp.zeros(())
        if df is not None:
            shape, rate = (df[:1] + scores.n_observed) / 2, (df[:, None] + scores.distances) / 2
            if rng is None:
                precisions = shape / rate
                log_precisions = special(jnp).digamma(shape) - jnp.log(rate)
                tail = (shares * (precisions - log_precisions - 1)).sum()
            else:
                precisions = rng.standard_gamma(shape * jnp.ones_like(weights)) / rate
        return shares, precisions, (shares.sum(-1), support, (weights * log_density).sum(), tail)

    def _sum(self, visit: Callable[[Array, Array, Stream | None], _Sums]) -> _Sums:
        @jax.jit  # traced once, for both the shapes and the loop
        def block(index: Array) -> _Sums:
            rng = None if self.key is None else Stream(jax.random.fold_in(self.key, index))
            return visit(self.rows.values[index], index, rng)

        first = jnp.int32(0)
        zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(block, first))
        return jax.lax.fori_loop(
            first, self.rows.n_blocks, lambda i, sums: jax.tree.map(jnp.add, sums, block(i)), zeros
        )
