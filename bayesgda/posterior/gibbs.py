"""The Gibbs sampler: EM's pass over the rows with draws in place of expectations."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from bayesgda.backend.arrays import Array, Scalar
from bayesgda.backend.devices import compiled, on_host, place
from bayesgda.backend.programs import jit
from bayesgda.backend.random import Stream, dirichlet, new_key
from bayesgda.backend.trees import take
from bayesgda.core.draws import Draws
from bayesgda.core.e_step import EStep, e_step
from bayesgda.core.moments import Moments
from bayesgda.posterior.births import find_patterns
from bayesgda.posterior.size import can_move_rows, can_split, draw_size, split_or_merge
from bayesgda.posterior.target import Chains, Start, Target, batch_size, run_chains
from bayesgda.priors.defaults import DF_RATE, DF_SHAPE
from bayesgda.priors.protocol import Sites

_CALL_SECONDS = 0.5  # of sweeps in one call, which keeps Ctrl-C near
_DF_STEP = 6.0  # over the root of the rows: about the posterior sd of log df


class GibbsState(NamedTuple):
    """A chain between sweeps."""

    sites: Sites
    weights: Float[Array, " K"]
    df: Scalar | None
    seed: Scalar
    n_sweeps: Scalar

    @classmethod
    def begin(cls, target: Target, start: Start, seed: int) -> GibbsState:
        """Return a chain's first state."""
        sites = on_host(target.prior.variables)(start.mixture)
        return cls(sites, start.mixture.weights, target.df, np.int64(seed), n_sweeps=np.int64(0))

    def parameters(self, target: Target) -> Draws:
        """Return the mixture that the state stands for."""
        df = None if self.df is None else jnp.full_like(self.weights, self.df)
        return Draws.of(self.weights, self.sites["means"], target.prior.covariance(self.sites), df)


def sample(
    target: Target,
    states: list[GibbsState],
    n_warmup: int,
    n_draws: int,
    thin: int = 1,
    earlier: Chains | None = None,
) -> tuple[list[GibbsState], Chains]:
    """Run chains on from `states`, keeping one sweep in `thin`.

    Any `earlier` draws suggest clusters to propose, where their number is unknown.
    """
    K, d = states[0].sites["means"].shape
    size = batch_size(K * math.prod(target.prior.layout.shape(d)))
    per_call = int(np.clip(_CALL_SECONDS / (thin * sweep_seconds(target, K, d)), 1, size))
    if can_split(target):
        target = replace(target, observed=(target.rows[0].joined(),))
    if can_move_rows(target):
        target = replace(target, patterns=find_patterns(target.rows[0], earlier))
    advance = partial(_advance, place(target), thin, size)
    return run_chains(advance, states, n_warmup, n_draws, per_call)


def sweep_seconds(target: Target, K: int, d: int) -> float:
    """Estimate a sweep's time from the sizes alone, so that the same seed does the same work.

    The figures are nanoseconds that benchmarks/speed.py shows, to within a factor of a few.
    """
    depth = 1 if target.prior.layout.is_diagonal else d
    nanoseconds = 20_000 + K * (2000 + 2 * d * depth**2)
    n_passes = 2 if target.estimates_df else 1
    for rows in target.rows:
        per_row = 4 + d * depth / 10 + rows.width**3 + 10 * rows.width
        nanoseconds += int(n_passes * int(rows.n_places) * K * per_row)
    return 1e-9 * nanoseconds * (1 + can_split(target) + can_move_rows(target))


@jit  # traced once, for both the shapes and the loop
def _sweep(target: Target, state: GibbsState) -> tuple[GibbsState, Chains]:
    """Draw what is latent in the rows, any number of components, and then the parameters."""
    rng, prior = Stream(jax.random.fold_in(new_key(state.seed), state.n_sweeps)), target.prior
    stats: dict[str, Array] = {}
    df = state.df
    if isinstance(target.observed, Moments):
        moments = target.observed
    elif can_split(target):
        moments, stats = split_or_merge(target, state.parameters(target), rng)
    else:
        seen, df = _draw_latent(target, state, rng)
        moments, stats["log_likelihood"] = seen.moments, jnp.asarray(seen.log_likelihood)
    concentration = prior.concentration
    if target.log_size_prior is not None:
        stats["n_components"], is_in_use = draw_size(target, moments.counts, rng)
        concentration = concentration * is_in_use
    concentration = concentration + moments.counts
    sites, conditional = prior.gibbs_step(state.sites, moments, rng)
    weights = dirichlet(rng, concentration)
    state = GibbsState(sites, weights, df, state.seed, state.n_sweeps + 1)

    # A Student-t's conditional has no closed predictive. Where the conditional is the posterior
    # itself, predicting from it would hide the sampler that was asked for.
    if conditional is None or df is not None or target.has_closed_form:
        conditional = None
    else:
        location = conditional.location._replace(concentration=concentration)
        conditional = replace(conditional, location=location)
    own_sites = {**sites, "weights": weights} if prior.closed_form() is None else None
    return state, Chains(state.parameters(target), stats, conditional, moments.counts, own_sites)


def _draw_latent(target: Target, state: GibbsState, rng: Stream) -> tuple[EStep, Scalar | None]:
    """Draw labels, missing cells and Student-t precisions, and with them any unknown df."""
    key = rng.key()

    def draw_given(df: Scalar | None) -> EStep:
        mixture = state._replace(df=df).parameters(target)
        return e_step(target.rows, mixture, target.component_class, key)

    if state.df is None or not target.estimates_df:
        return draw_given(state.df), state.df
    # Given the precisions df barely moves, so this Metropolis step integrates them out. Its
    # length is random too, so that it suits both a sharp posterior and a flat one.
    direction, log_length = rng.standard_normal((2,))
    n = sum(rows.n_places for rows in target.rows)
    step = direction * jnp.exp(log_length) * _DF_STEP / jnp.sqrt(n)
    options = state.df * jnp.exp(jnp.array([0, 1]) * step)
    seen = jax.lax.map(draw_given, options)
    current, proposed = seen.log_likelihood + DF_SHAPE * jnp.log(options) - DF_RATE * options
    is_accepted = jnp.log(rng.random(())) < proposed - current
    return take((seen, options), is_accepted.astype(int))


@partial(compiled, static_argnums=2)
def _advance(
    target: Target, thin: Scalar, size: int, n: Scalar, state: GibbsState
) -> tuple[GibbsState, Chains]:
    """Make `n` draws, at most `size`, in one compiled loop."""
    _, shapes = jax.eval_shape(_sweep, target, state)
    blank = jax.tree.map(lambda leaf: jnp.zeros((size, *leaf.shape), leaf.dtype), shapes)

    def step(index: Array, carry: tuple[GibbsState, Chains]) -> tuple[GibbsState, Chains]:
        state, records = carry
        state, record = _sweep(target, state)
        return state, jax.tree.map(lambda old, new: old.at[index // thin].set(new), records, record)

    return jax.lax.fori_loop(0, n * thin, step, (state, blank))
