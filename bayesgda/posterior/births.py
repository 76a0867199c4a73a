"""Create and dissolve whole clusters, after the pattern of those that chains have already found.

With many features, a cluster of a dozen rows may be probable while any few of them are not. It
then cannot grow or shrink a row at a time, and a split seldom hits on it.
"""

from __future__ import annotations

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from bayesgda.backend.arrays import Array
from bayesgda.backend.random import Stream
from bayesgda.backend.trees import evenly_spaced, stack, take
from bayesgda.core.bayes_rule import normalise
from bayesgda.core.e_step import draw_shares
from bayesgda.core.moments import Moments
from bayesgda.core.rows import Rows
from bayesgda.posterior.target import Chains
from bayesgda.priors.conjugate import Conjugate

# Any patterns are exact; these settings only decide how often a move is accepted.
_MOST_PATTERNS, _MOST_CELLS = 256, 2**17  # the cells are patterns x rows, which each move reads
_SOFTENING = 0.5  # of the log-odds, as a drawn cluster is too sure of the rows that it came from
_ODDS_OF_NO_SLIP = 10  # that a birth keeps to a pattern's sure rows: high, but none rules it out


def find_patterns(rows: Rows, chains: Chains | None) -> Float[Array, "patterns n"]:
    """Return each row's log-odds of being in the smallest cluster, for some of the draws.

    Where there are no draws, a pattern picks about one row at random.
    """
    x = np.asarray(rows.values[0] + rows.centre[:, None])
    n = x.shape[1]
    patterns = np.full((min(max(_MOST_CELLS // n, 1), _MOST_PATTERNS), n), -np.log(n))
    if chains is None:
        return patterns
    surest = np.log(_ODDS_OF_NO_SLIP * n)
    draws, counts = evenly_spaced((chains.draws, np.asarray(chains.counts)), len(patterns))
    for s, smallest in enumerate(np.where(counts > 0, counts, np.inf).argmin(1)):
        log_joint = take(draws, s).density().score(x).log_joint
        others = np.logaddexp.reduce(np.delete(log_joint, smallest, 0), initial=-np.inf)
        patterns[s] = np.clip(_SOFTENING * (log_joint[smallest] - others), -surest, surest)
    return patterns


def create_or_dissolve(
    prior: Conjugate,
    x: Float[Array, "d n"],
    members: Float[Array, "K n"],
    patterns: Float[Array, "patterns n"],
    log_posterior: Callable[[Moments], Array],
    rng: Stream,
) -> Float[Array, "K n"]:
    """Take a Metropolis-Hastings step that adds or removes one cluster.

    A birth draws its rows from a random pattern, out of any clusters. A death deals out a random
    cluster's rows by the predictive distributions of the rest.
    """
    layout, is_row, is_occupied = type(prior.scale), members.sum(0), members.any(1)
    coin, pick, chance = rng.random((3,))
    is_birth = coin < 0.5
    pattern = patterns[(pick * len(patterns)).astype(int)]
    victim = (is_occupied.cumsum() > pick * is_occupied.sum()).argmax()
    place = jnp.where(is_birth, is_occupied.argmin(), victim)
    drawn = is_row * (rng.random(is_row.shape) < jax.nn.sigmoid(pattern))
    cluster = jnp.where(is_birth, drawn, members[victim])

    rest = members * (1 - cluster)
    kept = Moments.of_shares(x, rest, layout)
    log_joint = prior.condition(kept).predictive().replace(df=None).density().score(x).log_joint
    homes = normalise(jnp.where(kept.counts[:, None] > 0, log_joint, -jnp.inf))[0]
    dealt = jnp.where(is_birth, members, draw_shares(homes, rng)) * cluster
    born = jnp.zeros_like(members).at[place].set(cluster)
    options = stack([kept.merge(Moments.of_shares(x, part, layout)) for part in (born, dealt)])
    if_born, if_dealt = jax.vmap(log_posterior)(options)

    n_others = (kept.counts > 0).sum()
    log_death = jnp.where(dealt > 0, jnp.log(homes), 0.0).sum() - jnp.log(n_others + 1.0)
    log_births = patterns @ cluster - jax.nn.softplus(patterns) @ is_row
    log_birth = jax.nn.logsumexp(log_births) - np.log(len(patterns))
    log_odds = if_born - if_dealt + log_death - log_birth
    can_be_born = cluster.any() & ~is_occupied.all() & (n_others == is_occupied.sum())
    is_accepted = jnp.where(
        is_birth,
        can_be_born & (jnp.log(chance) < log_odds),
        (n_others > 0) & (jnp.log(chance) < -log_odds),
    )
    return jnp.where(is_accepted, rest + jnp.where(is_birth, born, dealt), members)
