"""Moves that change the number of components: telescoping, and splits and merges of clusters."""

import jax
import jax.numpy as jnp
from jax.scipy.special import gammaln

from bayesgda.core.arrays import Array, choose, safe_divide, take
from bayesgda.core.density import normalise
from bayesgda.core.mixture import Mixture
from bayesgda.core.moments import Moments
from bayesgda.core.random import Stream
from bayesgda.core.tally import draw_shares
from bayesgda.inference.conjugate import Conjugate
from bayesgda.inference.target import Target

_LAUNCH_STEPS = 10
_MOST_CELLS = 2**25  # of components x features x rows, which a move holds at once


def _size_scores(target: Target, counts: Array) -> Array:
    """Return ``log p(K) K! / (K - K+)! Gamma(gamma K) / Gamma(gamma K + n)`` for each K.

    Given a partition into K+ clusters this is the log-posterior of K, up to a constant
    (Frühwirth-Schnatter, Malsiner-Walli and Grün, 2021).
    """
    sizes = jnp.arange(1.0, len(counts) + 1)
    spare, total = sizes - (counts > 0).sum(), target.prior.concentration[0] * sizes
    terms = gammaln(jnp.stack([sizes + 1, total, jnp.maximum(spare, 0) + 1, total + counts.sum()]))
    scores = target.log_size_prior + terms[0] + terms[1] - terms[2] - terms[3]
    return jnp.where(spare >= 0, scores, -jnp.inf)


def draw_size(target: Target, counts: Array, rng: Stream) -> tuple[Array, Array]:
    """Draw K given the partition, and mark K components, the occupied among them, as in use."""
    size, occupied = 1 + jax.random.categorical(rng.key(), _size_scores(target, counts)), counts > 0
    return size, occupied | (jnp.cumsum(~occupied) <= size - occupied.sum())


def can_split(target: Target) -> bool:
    """Whether `split_or_merge` applies: it needs the partition's evidence in closed form."""
    if target.log_size_prior is None or target.df is not None:
        return False
    rows, *others = target.evidence
    is_small = rows.values.size * len(target.owners) <= _MOST_CELLS
    return isinstance(target.prior, Conjugate) and not (others or rows.width) and is_small


def split_or_merge(target: Target, mixture: Mixture, rng: Stream) -> tuple[Moments, Array]:
    """Draw the labels, then try to split one cluster or merge two; also return the likelihood.

    In more than a dimension or two, a component drawn from the prior seldom lands on any row, so
    telescoping alone cannot divide a cluster. As in Jain and Neal (2004), two random rows decide
    the move: a split if they share a cluster, and otherwise a merge. Both directions score the
    same proposal, fitted to the union of their clusters.
    """
    rows, prior = target.evidence[0], target.prior
    x, live = rows.values[0] + rows.centre[:, None], rows.block_weights(0)
    shares, log_density = normalise(mixture.density().score(x).log_joint)
    members = draw_shares(shares, rng) * live
    moments = _summarise(x, members, prior.is_diagonal)

    n, (first, second, chance) = live.sum(), rng.random((3,))
    i = jnp.floor(first * n).astype(int)
    j = (i + 1 + jnp.floor(second * (n - 1)).astype(int)) % n.astype(int)
    a, b = members[:, i].argmax(), members[:, j].argmax()
    splitting, union = a == b, jnp.maximum(members[a], members[b])
    odds = _launch(take(prior, slice(2)), x, union, jnp.stack([i, j]))
    halves = jnp.where(splitting, draw_shares(odds, rng) * union, members[jnp.stack([a, b])])
    log_proposal = jnp.where(halves > 0, jnp.log(odds), 0.0).sum()

    parts = _summarise(x, halves, prior.is_diagonal)
    whole = take(parts, 0).merge(take(parts, 1))
    b = jnp.where(splitting, moments.counts.argmin(), b)
    split = jax.tree.map(lambda old, new: old.at[a].set(new[0]).at[b].set(new[1]), moments, parts)
    merged = jax.tree.map(lambda old, new: old.at[b].set(0).at[a].set(new), moments, whole)
    both = jax.tree.map(lambda *leaves: jnp.stack(leaves), split, merged)

    def log_posterior(moments: Moments) -> Array:
        sizes = jax.nn.logsumexp(_size_scores(target, moments.counts))
        return prior.condition(moments).log_normaliser() + sizes

    log_ratio = jnp.subtract(*jax.vmap(log_posterior)(both)) - log_proposal
    has_room = moments.counts[b] == 0
    accept = jnp.where(
        splitting, has_room & (jnp.log(chance) < log_ratio), jnp.log(chance) < -log_ratio
    )
    return choose(accept, choose(splitting, split, merged), moments), live @ log_density


def _launch(prior: Conjugate, x: Array, union: Array, anchors: Array) -> Array:
    """Fit two components to the rows in `union` by EM; return each row's odds, (2, n)."""
    pinned = jnp.arange(x.shape[1]) == anchors[:, None]

    def pin(shares: Array) -> Array:
        return jnp.where(pinned.any(0), pinned, shares)

    def step(_: Array, shares: Array) -> Array:
        fitted = prior.condition(_summarise(x, shares * union, prior.is_diagonal))
        density = fitted.predictive().replace(df=None).density()
        return pin(normalise(density.score(x).log_joint)[0])

    spread = _summarise(x, union[None], True).squares[0, :, None]
    distances = safe_divide((x - x.T[anchors, :, None]) ** 2, spread).sum(1)
    nearer = (distances.argmin(0) == jnp.arange(2)[:, None]).astype(x.dtype)
    # A little doubt about every row keeps a merge from being ruled out by one surprising label.
    return pin(0.001 + 0.998 * jax.lax.fori_loop(0, _LAUNCH_STEPS, step, pin(nearer)))


def _summarise(x: Array, shares: Array, is_diagonal: bool) -> Moments:
    counts = shares.sum(1)
    means = safe_divide(shares @ x.T, counts[:, None])
    gaps = x - means[:, :, None]
    weighted = gaps * shares[:, None]
    return Moments(
        counts, means, (weighted * gaps).sum(-1) if is_diagonal else weighted @ gaps.mT, counts
    )
