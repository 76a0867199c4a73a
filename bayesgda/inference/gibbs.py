"""The Gibbs sampler: EM's pass over the rows with draws in place of expectations."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bayesgda.core.arrays import Array, take
from bayesgda.core.devices import compiled, place
from bayesgda.core.mixture import Mixture
from bayesgda.core.moments import Moments
from bayesgda.core.random import Stream, new_key
from bayesgda.core.tally import Tally, tally
from bayesgda.inference.conjugate import Conjugate, Sites, draw_weights
from bayesgda.inference.size import can_split, draw_size, split_or_merge
from bayesgda.inference.target import (
    DF_RATE,
    DF_SHAPE,
    Chains,
    Start,
    Target,
    batch_size,
    run_chains,
)


class State(NamedTuple):
    """A chain between sweeps."""

    sites: Sites
    weights: Array
    df: Array
    seed: Array
    n_sweeps: Array


def begin(target: Target, start: Start, seed: int) -> State:
    """Return a chain's first state."""
    sites = target.prior.sites(start.mixture)
    return State(sites, start.mixture.weights, target.df, np.int64(seed), np.int64(0))


def sample(
    target: Target, states: list[State], n_warmup: int, n_draws: int, thin: int = 1
) -> tuple[list[State], Chains]:
    """Run chains on from `states`, keeping one sweep in `thin`."""
    size = batch_size(*states[0].sites["means"].shape)
    per_call = int(np.clip(0.5 / (thin * sweep_cost(target, states[0])), 1, size))
    if can_split(target):
        target = replace(target, evidence=(target.evidence[0].joined(),))
    advance = partial(_advance, place(target), thin, size)
    return run_chains(advance, states, n_warmup, n_draws, per_call)


def sweep_cost(target: Target, state: State) -> float:
    """Estimate a sweep's seconds from the sizes alone, so that the same seed does the same work."""
    K, d = state.sites["means"].shape
    square = 1 if target.prior.is_diagonal else d
    cost = 2e-5 + K * (2e-6 + 2e-9 * d * square**2)
    if not isinstance(target.evidence, Moments):
        for rows in target.evidence:
            n = int(rows.n_blocks) * rows.weights.shape[1] * (1 + target.estimate_df)
            cost += n * K * 1e-9 * (4 + d * square / 10 + rows.width**3 + 10 * rows.width)
    return cost * (2 if can_split(target) else 1)


def _mixture(target: Target, state: State) -> Mixture:
    df = None if state.df is None else jnp.full_like(state.weights, state.df)
    factor = target.prior.factor(state.sites)
    return Mixture.from_factor(state.weights, state.sites["means"], factor, df)


def _sweep(target: Target, state: State) -> tuple[State, Chains]:
    rng, stats = Stream(jax.random.fold_in(new_key(state.seed), state.n_sweeps)), {}
    moments, df = target.evidence, state.df
    if can_split(target):
        moments, stats["log_likelihood"] = split_or_merge(target, _mixture(target, state), rng)
    elif not isinstance(moments, Moments):
        seen, df = _draw_latent(target, state, rng)
        moments, stats["log_likelihood"] = seen.moments, seen.log_likelihood
    concentration = target.prior.concentration
    if target.log_size_prior is not None:
        stats["n_components"], active = draw_size(target, moments.counts, rng)
        concentration = concentration * active
    concentration += moments.counts
    sites, conditional = target.prior.update(state.sites, moments, rng)
    state = State(sites, draw_weights(rng, concentration), df, state.seed, state.n_sweeps + 1)
    conditional = replace(conditional, concentration=concentration)
    return state, Chains(
        _mixture(target, state),
        conditional if df is None else None,
        moments.counts,
        None if isinstance(target.prior, Conjugate) else {**sites, "weights": state.weights},
        stats,
    )


def _draw_latent(target: Target, state: State, rng: Stream) -> tuple[Tally, Array]:
    """Draw labels, missing cells and Student-t precisions, and with them any unknown df."""
    key = rng.key()

    def visit(df: Array) -> Tally:
        return tally(target.evidence, _mixture(target, state._replace(df=df)), target.owners, key)

    if not target.estimate_df:
        return visit(state.df), state.df
    # Given the precisions df barely moves, so this Metropolis step integrates them out.
    n = sum(rows.n_blocks * rows.weights.shape[1] for rows in target.evidence)
    direction, reach = rng.standard_normal((2,))
    options = state.df * jnp.exp(jnp.array([0, 1]) * direction * jnp.exp(reach) * 6 / jnp.sqrt(n))
    seen = jax.lax.map(visit, options)
    scores = seen.log_likelihood + DF_SHAPE * jnp.log(options) - DF_RATE * options
    return take((seen, options), (jnp.log(rng.random(())) < scores[1] - scores[0]).astype(int))


@partial(compiled, static_argnums=2)
def _advance(
    target: Target, thin: Array, size: int, state: State, n: Array
) -> tuple[State, Chains]:
    """Make `n` draws, at most `size`, in one compiled loop."""
    sweep = jax.jit(_sweep)
    shapes = jax.eval_shape(sweep, target, state)[1]
    records = jax.tree.map(lambda leaf: jnp.zeros((size, *leaf.shape), leaf.dtype), shapes)

    def step(index: Array, carry: tuple[State, Chains]) -> tuple[State, Chains]:
        state, record = sweep(target, carry[0])
        return state, jax.tree.map(
            lambda kept, new: kept.at[index // thin].set(new), carry[1], record
        )

    return jax.lax.fori_loop(0, n * thin, step, (state, records))
