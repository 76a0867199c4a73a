"""Move rows between clusters one at a time, with the clusters' parameters integrated out.

A covariance drawn from few rows a feature fits those rows far better than any others, so labels
drawn from it hardly change. Here each row is judged by the others alone (Neal, 2000, algorithm 3).
"""

from __future__ import annotations

from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax.scipy.special import gammaln
from jaxtyping import Float

from bayesgda.backend.arrays import Array
from bayesgda.backend.random import Stream
from bayesgda.core.moments import Moments
from bayesgda.core.scatter import DenseScatter
from bayesgda.priors.conjugate import Conjugate

_MOST_ROWS = 256  # visited in one sweep, which bounds its cost
_BLOCK = 16  # rows judged at once, of which those after the first that moves are judged again


class _Clusters(NamedTuple):
    """Normal-inverse-Wishart posteriors, in the form that one row updates cheaply."""

    counts: Float[Array, " K"]
    means: Float[Array, "K d"]
    precisions: Float[Array, "K d d"]  # the inverses of the scales
    log_determinants: Float[Array, " K"]  # of the scales

    def with_row(
        self, x: Float[Array, " d"], signs: Float[Array, " K"], strength: Float[Array, " K"]
    ) -> _Clusters:
        """Add a row where the sign is 1, and remove it where -1, by Sherman and Morrison."""
        before, gaps = strength + self.counts, x - self.means
        steps = signs / (before + signs)
        solved = (self.precisions * gaps[:, None]).sum(-1)
        growth = 1 + steps * before * (solved * gaps).sum(-1)
        change = (steps * before / growth)[:, None, None] * solved[:, None] * solved[..., None]
        return _Clusters(
            counts=self.counts + signs,
            means=self.means + steps[:, None] * gaps,
            precisions=self.precisions - change,
            log_determinants=self.log_determinants + jnp.log(growth),
        )

    def log_predictive(
        self, x: Float[Array, "B d"], is_own: Array, strength: Array, df: Array
    ) -> Float[Array, "K B"]:
        """Return each row's log-density given the other rows of each cluster, up to a constant."""
        d, gaps = x.shape[1], x - self.means[:, None]
        distances = ((gaps @ self.precisions) * gaps).sum(-1)
        strength, df = (strength + self.counts)[:, None], (df + self.counts)[:, None]
        without = jnp.array([0.0, 1.0])  # the row is outside the cluster, or is taken out of it
        shrinkage = (strength - without) / (strength - without + 1)
        halves = (df - without + 1) / 2
        terms = gammaln(jnp.stack([halves, halves - d / 2]))
        constants = (
            terms[0] - terms[1] + (d * jnp.log(shrinkage) - self.log_determinants[:, None]) / 2
        )
        slopes = jnp.where(is_own, -1 / shrinkage[:, 1:], shrinkage[:, :1])
        powers = jnp.where(is_own, df - 1, -df - 1) / 2
        constants = jnp.where(is_own, constants[:, 1:], constants[:, :1])
        return constants + powers * jnp.log1p(slopes * distances)


_State: TypeAlias = tuple[jax.Array, jax.Array, _Clusters]  # rows visited, labels, clusters


def move_rows(
    prior: Conjugate,
    x: Float[Array, "d n"],
    members: Float[Array, "K n"],
    log_openings: Float[Array, " numbers"],
    rng: Stream,
) -> Float[Array, "K n"]:
    """Draw each of a run of rows' clusters in turn, given all the other rows' clusters.

    Beside t clusters, a new one has the weight ``exp(log_openings[t])``. Padding comes last.
    """
    K, n = len(members), members.sum().astype(int)
    location, slots = prior.location, jnp.arange(K)
    posterior = prior.condition(Moments.of_shares(x, members, DenseScatter))
    root = posterior.root()
    first = _Clusters(
        members.sum(1), posterior.location.mean, root.precision().matrices, root.log_determinants
    )
    n_visits = jnp.minimum(n, _MOST_ROWS)
    uniforms = rng.random((_MOST_ROWS + _BLOCK,))
    offset = (n * uniforms[-1]).astype(int)

    def advance(state: _State) -> _State:
        n_done, labels, clusters = state
        visits = n_done + jnp.arange(_BLOCK)
        rows = (offset + visits) % n
        block, old = x.T[rows], labels[rows]
        is_own = old == slots[:, None]
        others = clusters.counts[:, None] - is_own
        # A row that is alone keeps its place as the new cluster.
        is_alone = (is_own & (others == 0)).any(0)
        spare = jnp.where(is_alone, old, clusters.counts.argmin())
        opening = jnp.where(slots[:, None] == spare, log_openings[(others > 0).sum(0)], -jnp.inf)
        scores = jnp.where(others > 0, jnp.log(others + location.concentration[0]), opening)
        scores += clusters.log_predictive(block, is_own, location.strength, prior.df)
        odds = jnp.tri(K) @ jnp.exp(scores - scores.max(0))
        new = (odds < odds[-1] * (1 - uniforms[visits])).sum(0)
        # Where rounding has spoilt the odds, the row stays.
        moves = (new != old) & (visits < n_visits) & jnp.isfinite(odds[-1])
        i = jnp.where(moves.any(), moves.argmax(), _BLOCK - 1)
        label = jnp.where(moves[i], new[i], old[i])
        signs = 1.0 * (slots == label) - (slots == old[i])
        clusters = clusters.with_row(block[i], signs, location.strength)
        return n_done + i + 1, labels.at[rows[i]].set(label), clusters

    start = jnp.zeros((), int), jnp.argmax(members, 0), first
    _, labels, _ = jax.lax.while_loop(lambda state: state[0] < n_visits, advance, start)
    return (labels == slots[:, None]) * members.sum(0)
