"""NUTS on the NumPyro model, in coordinates where the posterior is nearly a standard normal."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Float, Int
from numpyro import handlers
from numpyro.distributions.transforms import biject_to
from numpyro.infer.hmc import HMCState, hmc
from numpyro.infer.util import potential_energy

from bayesgda.backend.arrays import Array, Scalar
from bayesgda.backend.devices import on_host, place
from bayesgda.backend.programs import jit
from bayesgda.backend.random import KEY_KIND, new_key
from bayesgda.backend.threads import map_threads, serial_blas
from bayesgda.backend.trees import choose
from bayesgda.core.draws import Draws
from bayesgda.posterior.handlers import own_handlers
from bayesgda.posterior.metric import Root
from bayesgda.posterior.mode import find_mode
from bayesgda.posterior.model import DF_SITE, LIKELIHOOD_SITE, model
from bayesgda.posterior.target import Chains, Start, Target, batch_size, n_cells, run_chains
from bayesgda.priors.protocol import PriorModel, Sites

_MOST_DRAWS = 100  # from one call: a draw is many gradients, and Ctrl-C must stay near
_MOST_DOUBLINGS = 10  # of a trajectory, as in Stan and NumPyro
_DF_CURVATURE = 10.0  # of log df, of which moments say nothing: an sd of about a third
_JITTER, _FIRST_STEP = 0.5, 0.3  # in posterior sds: of each chain's start, and of its first steps
# A conjugate posterior is close to its normal approximation; others need shorter steps.
_ACCEPTANCE, _CONJUGATE_ACCEPTANCE = 0.93, 0.85


class Whitening(NamedTuple):
    """The map ``centre + root @ u`` from what NUTS moves to the variables of an anchored prior."""

    prior: PriorModel
    centre: Sites
    root: Root

    @classmethod
    def at_mode(cls, target: Target, start: Start) -> Whitening:
        """Whiten by the Hessian at the mode that is nearest a start."""
        prior, centre, _, hessian = find_mode(target, start)
        if target.estimates_df:
            assert target.df is not None
            at = sum(value.size for name, value in centre.items() if name < DF_SITE)
            centre[DF_SITE] = np.log(np.asarray(target.df))
            for axis in range(hessian.ndim):
                hessian = np.insert(hessian, at, 0.0, axis=axis)
            hessian[(at,) * hessian.ndim] = _DF_CURVATURE
        return cls(prior, centre, Root.of(hessian))

    def __call__(self, u: Float[Array, " P"]) -> Sites:
        flat, unravel = ravel_pytree(self.centre)
        return unravel(flat + self.root.times(u))


class _Chain(NamedTuple):
    whitening: Whitening
    seed: Scalar
    state: HMCState  # all zeros until the chain has begun


def sample(
    target: Target, starts: list[Start], seeds: Int[Array, " chains"], n_warmup: int, n_draws: int
) -> Chains:
    """Run one chain for each seed, each from the mode nearest its start."""
    distinct = {id(start): start for start in starts}
    with serial_blas():  # even for one start: on L-BFGS's small matrices, threads only spin
        found = map_threads(partial(Whitening.at_mode, target), distinct.values())
    if target.rows:
        target = replace(target, observed=tuple(rows.joined() for rows in target.rows))
    target, whitenings = place((target, dict(zip(distinct, found, strict=True))))
    blank = _blank_state(target, n_warmup, whitenings[id(starts[0])], seeds[0])
    size = min(batch_size(n_cells(starts[0].mixture)), _MOST_DRAWS)

    def advance(n: int, chain: _Chain) -> tuple[_Chain, Chains]:
        state, batch = _advance(target, n_warmup, size, chain, n)
        return chain._replace(state=state), batch

    chains = [
        _Chain(whitenings[id(start)], seed, blank)
        for start, seed in zip(starts, seeds, strict=True)
    ]
    return run_chains(advance, chains, n_warmup, n_draws, size)[1]


def _kernel(
    target: Target, n_warmup: int, whitening: Whitening, seed: Scalar
) -> tuple[HMCState, Callable[[HMCState], HMCState]]:
    """Return a chain's first state, and the function that takes one step."""
    initialise, step = hmc(partial(_potential, target, whitening), algo="NUTS")
    jitter_key, key = jax.random.split(new_key(seed))
    is_conjugate = target.prior.closed_form() is not None
    state = initialise(
        _JITTER * jax.random.normal(jitter_key, whitening.root.places.shape),
        n_warmup,
        step_size=_FIRST_STEP,
        # With a closed form the Hessian is of the whole posterior, and adapting only adds noise.
        adapt_mass_matrix=not target.has_closed_form,
        target_accept_prob=_CONJUGATE_ACCEPTANCE if is_conjugate else _ACCEPTANCE,
        max_tree_depth=_MOST_DOUBLINGS,
        rng_key=key,
    )
    return state, step


@jit
def _potential(target: Target, whitening: Whitening, u: Float[Array, " P"]) -> Array:
    anchored, values = replace(target, prior=whitening.prior), whitening(u)
    with own_handlers():
        return potential_energy(model, (anchored,), {}, values)


def _with_keys(state: HMCState, convert: Callable[[jax.Array], jax.Array]) -> HMCState:
    """Convert the state's keys, which NumPy cannot hold, to or from plain integers."""
    adaptation = state.adapt_state._replace(rng_key=convert(state.adapt_state.rng_key))
    return state._replace(rng_key=convert(state.rng_key), adapt_state=adaptation)


@on_host
def _blank_state(target: Target, n_warmup: int, whitening: Whitening, seed: Scalar) -> HMCState:
    shapes = jax.eval_shape(lambda: _fresh_state(target, n_warmup, whitening, seed))
    return jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)


@partial(jit, static_argnums=1)
def _fresh_state(target: Target, n_warmup: int, whitening: Whitening, seed: Scalar) -> HMCState:
    return _with_keys(_kernel(target, n_warmup, whitening, seed)[0], jax.random.key_data)


@on_host
@partial(jit, static_argnums=(1, 2))
def _advance(
    target: Target, n_warmup: int, size: int, chain: _Chain, n: Scalar
) -> tuple[HMCState, Chains]:
    """Make `n` draws, at most `size`. One program also begins a chain, to compile only once."""
    fresh, step = _kernel(target, n_warmup, chain.whitening, chain.seed)
    state = choose(chain.state.i == 0, _with_keys(fresh, jax.random.key_data), chain.state)
    state = _with_keys(state, partial(jax.random.wrap_key_data, impl=KEY_KIND))

    def draw(state: HMCState, index: jax.Array) -> tuple[HMCState, Any]:
        state = jax.lax.cond(index < n, step, lambda state: state, state)
        return state, (state.z, _sample_stats(state))

    state, (positions, stats) = jax.lax.scan(draw, state, jnp.arange(size))
    batch = jax.lax.map(partial(_record, target, chain.whitening), positions)
    return _with_keys(state, jax.random.key_data), batch._replace(stats=batch.stats | stats)


def _sample_stats(state: HMCState) -> dict[str, Array]:
    """Describe a draw under ArviZ's names; `lp` is of the unconstrained variables, as in Stan."""
    depth = jnp.frexp(state.num_steps.astype(float))[1]  # a tree of depth k has under 2^k steps
    return {
        "acceptance_rate": state.accept_prob,
        "diverging": state.diverging,
        "energy": state.energy,
        "lp": -state.potential_energy,
        "n_steps": state.num_steps,
        "reached_max_tree_depth": depth >= _MOST_DOUBLINGS,
        "step_size": state.adapt_state.step_size,
        "tree_depth": depth,
    }


def _record(target: Target, whitening: Whitening, u: Float[Array, " P"]) -> Chains:
    """Run the model at a position, to learn its parameters, variables and likelihood."""
    values = whitening(u)

    def constrain(site: dict[str, Any]) -> Array | None:
        if site["type"] == "sample" and site["name"] in values:
            return biject_to(site["fn"].support)(values[site["name"]])
        return None

    with own_handlers(), handlers.trace() as trace, handlers.substitute(substitute_fn=constrain):
        mixture = model(replace(target, prior=whitening.prior))
    sites = {
        name: site["value"]
        for name, site in trace.items()
        if name in values or site["type"] == "deterministic"
    }
    return Chains(
        Draws.from_mixture(mixture),
        stats={"log_likelihood": trace[LIKELIHOOD_SITE]["fn"].log_factor},
        sites=sites if target.prior.closed_form() is None else None,
    )
