"""Moves that change the number of components: telescoping, and splits and merges of clusters."""

from __future__ import annotations

from dataclasses import replace

import jax
import jax.numpy as jnp
from jax.scipy.special import entr, gammaln
from jaxtyping import Bool, Float, Int

from bayesgda.backend.arrays import Array, safe_divide
from bayesgda.backend.random import Stream
from bayesgda.backend.trees import choose, stack, take
from bayesgda.core.bayes_rule import normalise
from bayesgda.core.e_step import draw_shares
from bayesgda.core.mixture import Mixture
from bayesgda.core.moments import Moments
from bayesgda.core.scatter import DiagonalScatter
from bayesgda.posterior.births import create_or_dissolve
from bayesgda.posterior.collapsed import move_rows
from bayesgda.posterior.target import Target
from bayesgda.priors.conjugate import Conjugate

_LAUNCH_STEPS = 10  # of EM on two clusters; any number is exact, and more are accepted more often
_DOUBT = 0.001  # about every row, which keeps one surprising label from ruling out a merge
_MOST_CELLS = 2**25  # of components x features x rows, which a move holds at once


def _size_scores(target: Target, n_clusters: Array, n_rows: Array) -> Float[Array, "*batch K"]:
    """Return ``log p(K) K! / (K - K+)! Gamma(gamma K) / Gamma(gamma K + n)`` for each K.

    Given a partition into K+ clusters this is the log-posterior of K, up to a constant
    (Frühwirth-Schnatter, Malsiner-Walli and Grün, 2021).
    """
    assert target.log_size_prior is not None
    sizes = jnp.arange(1.0, len(target.log_size_prior) + 1)
    n_empty, total = sizes - n_clusters[..., None], target.prior.concentration[0] * sizes
    # One call compiles faster than four.
    arguments = sizes + 1, total, jnp.maximum(n_empty, 0) + 1, total + n_rows
    terms = gammaln(jnp.stack(jnp.broadcast_arrays(*arguments)))
    scores = target.log_size_prior + terms[0] + terms[1] - terms[2] - terms[3]
    return jnp.where(n_empty >= 0, scores, -jnp.inf)


def draw_size(
    target: Target, counts: Float[Array, " K"], rng: Stream
) -> tuple[Int[Array, ""], Bool[Array, " K"]]:
    """Draw K given the partition, and mark K components, the occupied among them, as in use."""
    is_occupied = counts > 0
    scores = _size_scores(target, is_occupied.sum(), counts.sum())
    size = 1 + jax.random.categorical(rng.key(), scores)
    return size, is_occupied | (jnp.cumsum(~is_occupied) <= size - is_occupied.sum())


def can_split(target: Target) -> bool:
    """Whether `split_or_merge` applies: it needs the partition's evidence in closed form."""
    if target.log_size_prior is None or target.df is not None:
        return False
    rows, *others = target.rows
    is_complete = not others and not rows.width
    is_small = rows.values.size * len(target.component_class) <= _MOST_CELLS
    return target.prior.closed_form() is not None and is_complete and is_small


def can_move_rows(target: Target) -> bool:
    """Whether `collapsed` and `births` join in: where each cluster has correlations of its own."""
    prior = target.prior.closed_form()
    return can_split(target) and prior is not None and prior.form == "full" and not prior.shared


def split_or_merge(
    target: Target, mixture: Mixture, rng: Stream
) -> tuple[Moments, dict[str, Array]]:
    """Draw the labels, then try to split one cluster or merge two.

    Also return the "log_likelihood", and a "log_mass" like `rivals.log_mass`, up to a constant.

    In more than a dimension or two, a component drawn from the prior seldom lands on any row, so
    telescoping alone cannot divide a cluster. As in Jain and Neal (2004), two random rows decide
    the move: a split if they share a cluster, and otherwise a merge. Both directions score the
    same proposal, fitted to the union of their clusters.
    """
    rows, prior, layout = target.rows[0], target.prior.closed_form(), target.prior.layout
    assert prior is not None
    x, is_row = rows.values[0] + rows.centre[:, None], rows.block_weights(0)
    shares, log_density = normalise(mixture.density().score(x).log_joint)
    members = draw_shares(shares, rng) * is_row
    # The log-prior of a partition into 0, 1, ... clusters, but for the terms in their sizes.
    numbers = jnp.arange(len(members) + 2)
    by_number = jax.nn.logsumexp(_size_scores(target, numbers, is_row.sum()), axis=-1)

    def log_posterior(moments: Moments) -> Array:
        return prior.condition(moments).log_normaliser() + by_number[(moments.counts > 0).sum()]

    if can_move_rows(target):
        assert target.patterns is not None
        log_openings = jnp.log(prior.location.concentration[0]) + jnp.diff(by_number)
        members = move_rows(prior, x, members, log_openings, rng)
        members = create_or_dissolve(prior, x, members, target.patterns, log_posterior, rng)
    moments = Moments.of_shares(x, members, layout)

    n, (first, second, chance) = is_row.sum(), rng.random((3,))
    i = jnp.floor(first * n).astype(int)
    j = (i + 1 + jnp.floor(second * (n - 1)).astype(int)) % n.astype(int)
    a, b = members[:, i].argmax(), members[:, j].argmax()
    is_split, union = a == b, jnp.maximum(members[a], members[b])
    odds = _launch(_first_two(prior), x, union, anchors=jnp.stack([i, j]))
    halves = jnp.where(is_split, draw_shares(odds, rng) * union, members[jnp.stack([a, b])])
    log_proposal = jnp.where(halves > 0, jnp.log(odds), 0.0).sum()

    parts = Moments.of_shares(x, halves, layout)
    whole = take(parts, slice(1)).merge(take(parts, slice(1, 2)))
    b = jnp.where(is_split, moments.counts.argmin(), b)
    split = jax.tree.map(lambda old, new: old.at[a].set(new[0]).at[b].set(new[1]), moments, parts)
    merged = jax.tree.map(lambda old, new: old.at[b].set(0).at[a].set(new[0]), moments, whole)

    if_split, if_merged = jax.vmap(log_posterior)(stack([split, merged]))
    log_odds, has_room = if_split - if_merged - log_proposal, moments.counts[b] == 0
    is_accepted = jnp.where(
        is_split, has_room & (jnp.log(chance) < log_odds), jnp.log(chance) < -log_odds
    )
    stats = {
        "log_likelihood": is_row @ log_density,
        "log_mass": jnp.where(is_split, if_merged, if_split) + entr(shares).sum(0) @ is_row,
    }
    return choose(is_accepted, choose(is_split, split, merged), moments), stats


def _first_two(prior: Conjugate) -> Conjugate:
    """Return an exchangeable prior for two components. Slicing leaves a shared scale whole."""
    location, df, scale = take((prior.location, prior.df, prior.scale), slice(2))
    return replace(prior, location=location, df=df, scale=scale)


def _launch(
    prior: Conjugate, x: Float[Array, "d n"], union: Float[Array, " n"], anchors: Int[Array, " 2"]
) -> Float[Array, "2 n"]:
    """Fit two components to the rows in `union` by EM; return each row's odds."""
    is_anchor = jnp.arange(x.shape[1]) == anchors[:, None]

    def pin(shares: Array) -> Array:
        return jnp.where(is_anchor.any(0), is_anchor, shares)

    def step(_: Array, shares: Array) -> Array:
        fitted = prior.condition(Moments.of_shares(x, shares * union, type(prior.scale)))
        density = fitted.predictive().replace(df=None).density()
        return pin(normalise(density.score(x).log_joint)[0])

    spread = Moments.of_shares(x, union[None], DiagonalScatter).squares[0, :, None]
    distances = safe_divide((x - x.T[anchors, :, None]) ** 2, spread).sum(1)
    is_nearer = distances.argmin(0) == jnp.arange(2)[:, None]
    shares = jax.lax.fori_loop(0, _LAUNCH_STEPS, step, pin(is_nearer.astype(x.dtype)))
    return pin(_DOUBT + (1 - 2 * _DOUBT) * shares)
