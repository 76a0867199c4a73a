"""NUTS on the NumPyro model, in coordinates where the posterior is nearly a standard normal."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
from jax.flatten_util import ravel_pytree
from numpyro import handlers
from numpyro.distributions.transforms import biject_to
from numpyro.infer.hmc import HMCState, hmc
from numpyro.infer.util import potential_energy

from bayesgda.core.arrays import Array, choose
from bayesgda.core.devices import on_host, place
from bayesgda.core.moments import Moments
from bayesgda.core.rows import Rows
from bayesgda.core.threads import map_threads, serial_blas
from bayesgda.inference.conjugate import Conjugate, Sites
from bayesgda.inference.metric import Root
from bayesgda.inference.models import model, with_chart
from bayesgda.inference.priors import UserPrior
from bayesgda.inference.target import Chains, Start, Target, batch_size, run_chains

_DENSE_LIMIT = 2000  # past this many variables, only their scales are corrected


class Whitening(NamedTuple):
    """The map ``centre + root @ u`` from what NUTS moves to the unconstrained variables."""

    centre: Sites
    root: Root
    chart: Array

    def __call__(self, u: Array) -> Sites:
        flat, unravel = ravel_pytree(self.centre)
        return unravel(flat + self.root.times(u))


def sample(
    target: Target, starts: list[Start], seeds: Array, n_warmup: int, n_draws: int
) -> Chains:
    """Run one chain for each seed, each from the mode nearest its start."""
    distinct = {id(start): start for start in starts}
    with serial_blas():  # even for one start: on L-BFGS's small matrices, threads only spin
        found = map_threads(partial(_precondition, target), distinct.values())
    whitenings = dict(zip(distinct, found, strict=True))
    if not isinstance(target.evidence, Moments):
        target = replace(target, evidence=tuple(map(Rows.joined, target.evidence)))
    size = min(batch_size(*starts[0].moments.means.shape), 100)
    target, whitenings = place((target, whitenings))
    with jax.enable_x64(True):
        shapes = _fresh.eval_shape(target, n_warmup, whitenings[id(starts[0])], seeds[0])
    blank = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)

    def advance(chain: tuple, n: int) -> tuple[tuple, Chains]:
        state, batch = _advance(target, n_warmup, size, *chain, n)
        return (*chain[:2], state), batch

    chains = [(whitenings[id(s)], seed, blank) for s, seed in zip(starts, seeds, strict=True)]
    return run_chains(advance, chains, n_warmup, n_draws, size)[1]


def _precondition(target: Target, start: Start) -> Whitening:
    """Find the mode given the start's moments, alternating the Hessian with L-BFGS under it."""
    known = Target(target.prior, start.moments, target.owners)
    sites = {} if isinstance(target.prior, UserPrior) else target.prior.sites(start.mixture)
    sites, chart = with_chart({**sites, "weights": start.mixture.weights} if sites else sites)
    template = _unconstrain(known, chart, sites)
    leaves, tree = jax.tree.flatten(template)
    position, previous = np.concatenate([leaf.ravel() for leaf in leaves]), np.inf
    arguments = known, chart, template
    for _ in range(30):
        value, _, hessian = _derivatives(*arguments, position, True)
        if not np.isfinite(value):
            raise ValueError(
                "The posterior density is zero where sampling would start. Check that the prior"
                " gives positive-definite covariances and weights that sum to 1."
            )
        root = Root.of(hessian)
        if previous - value < 0.5:
            break

        def objective(u: Array, root: Root = root, at: Array = position) -> tuple[float, Array]:
            value, gradient, _ = _derivatives(*arguments, at + root.times(u), False)
            if not np.isfinite(value + gradient.sum()):
                return 1e300, np.zeros_like(u)
            return float(value), root.transposed().times(gradient)

        best = scipy.optimize.minimize(
            objective, np.zeros_like(position), jac=True, method="L-BFGS-B", options={"maxiter": 30}
        )
        position, previous = position + root.times(best.x), value
    parts = np.split(position, np.cumsum([leaf.size for leaf in leaves])[:-1])
    centre = jax.tree.unflatten(
        tree, [p.reshape(leaf.shape) for p, leaf in zip(parts, leaves, strict=True)]
    )
    if target.estimate_df:  # which the moments say nothing about: it gets a scale of its own
        at = sum(value.size for name, value in centre.items() if name < "df")
        centre["df"] = np.log(target.df)
        for axis in range(hessian.ndim):
            hessian = np.insert(hessian, at, 0.0, axis=axis)
        hessian[(at,) * hessian.ndim] = 10.0
        root = Root.of(hessian)
    return Whitening(centre, root, chart)


@on_host
@jax.jit
def _unconstrain(target: Target, chart: Array, sites: Sites) -> Sites:
    """Return every variable's unconstrained value: from `sites`, or else at its prior mean."""
    values = {}

    def place(site: dict[str, Any]) -> Array:
        if site["type"] != "sample" or site["is_observed"]:
            return None
        if site["fn"].support.is_discrete:
            raise ValueError(f"NUTS cannot sample the discrete variable {site['name']!r}.")
        transform = biject_to(site["fn"].support)
        value = jnp.zeros(transform.inverse_shape(site["fn"].shape(site["kwargs"]["sample_shape"])))
        with suppress(NotImplementedError):  # not every distribution has a mean
            given = transform.inv(sites[site["name"]] if site["name"] in sites else site["fn"].mean)
            value += jnp.where(jnp.isfinite(given), given, 0.0)
        values[site["name"]] = value
        return transform(value)

    handlers.substitute(model, substitute_fn=place)(target, chart)
    return values


@on_host
@jax.jit
def _derivatives(
    target: Target, chart: Array, template: Sites, position: Array, with_hessian: Array
) -> tuple[Array, Array, Array]:
    unravel, size = ravel_pytree(template)[1], len(position)

    def potential(position: Array) -> Array:
        return potential_energy(model, (target, chart), {}, unravel(position))

    def step(i: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        direction = (jnp.arange(size) == i).astype(position.dtype)
        first, (_, column) = jax.jvp(jax.value_and_grad(potential), (position,), (direction,))
        return *first, carry[2].at[i].set(column if size <= _DENSE_LIMIT else column[i])

    blank = 0.0, position, jnp.zeros((size, size) if size <= _DENSE_LIMIT else size)
    return jax.lax.fori_loop(0, jnp.where(with_hessian, size, 1), step, blank)


def _kernel(
    target: Target, n_warmup: int, whitening: Whitening, seed: Array
) -> tuple[HMCState, Callable[[HMCState], HMCState]]:
    def potential(u: Array) -> Array:
        return _potential(target, whitening, u)

    is_conjugate = isinstance(target.prior, Conjugate)
    initialise, step = hmc(potential, algo="NUTS")
    first, second = jax.random.split(jax.random.key(seed, impl="philox4x32"))
    state = initialise(
        0.5 * jax.random.normal(first, whitening.root.places.shape),
        n_warmup,
        step_size=0.3,
        # Here the Hessian is of the whole posterior, and estimating scales would only add noise.
        adapt_mass_matrix=not (is_conjugate and isinstance(target.evidence, Moments)),
        target_accept_prob=0.85 if is_conjugate else 0.93,
        rng_key=second,
    )
    return state, step


@jax.jit
def _potential(target: Target, whitening: Whitening, u: Array) -> Array:
    return potential_energy(model, (target, whitening.chart), {}, whitening(u))


def _storable(state: HMCState, convert: Callable[[Array], Array]) -> HMCState:
    """Convert the state's keys, which NumPy cannot hold, to or from plain integers."""
    adaptation = state.adapt_state._replace(rng_key=convert(state.adapt_state.rng_key))
    return state._replace(rng_key=convert(state.rng_key), adapt_state=adaptation)


@partial(jax.jit, static_argnums=1)
def _fresh(target: Target, n_warmup: int, whitening: Whitening, seed: Array) -> HMCState:
    return _storable(_kernel(target, n_warmup, whitening, seed)[0], jax.random.key_data)


@on_host
@partial(jax.jit, static_argnums=(1, 2))
def _advance(
    target: Target,
    n_warmup: int,
    size: int,
    whitening: Whitening,
    seed: Array,
    state: HMCState,
    n: Array,
) -> tuple[HMCState, Chains]:
    """Make `n` draws, at most `size`, starting afresh if `state` is blank."""
    fresh, step = _kernel(target, n_warmup, whitening, seed)
    state = choose(state.i == 0, _storable(fresh, jax.random.key_data), state)
    state = _storable(state, partial(jax.random.wrap_key_data, impl="philox4x32"))

    def draw(state: HMCState, index: Array) -> tuple[HMCState, tuple]:
        state = jax.lax.cond(index < n, step, lambda state: state, state)
        stats = {"diverging": state.diverging, "energy": state.energy, "n_steps": state.num_steps}
        return state, (state.z, stats)

    def record(u: Array) -> Chains:
        values = whitening(u)

        def constrain(site: dict[str, Any]) -> Array:
            if site["type"] == "sample" and site["name"] in values:
                return biject_to(site["fn"].support)(values[site["name"]])
            return None

        with handlers.trace() as trace:
            mixture = handlers.substitute(model, substitute_fn=constrain)(target, whitening.chart)
        sites = {
            name: site["value"]
            for name, site in trace.items()
            if name != "tilt" and (name in values or site["type"] == "deterministic")
        }
        stats = {"log_likelihood": trace["log_likelihood"]["fn"].log_factor}
        return Chains(
            mixture, None, None, None if isinstance(target.prior, Conjugate) else sites, stats
        )

    state, (positions, stats) = jax.lax.scan(draw, state, jnp.arange(size))
    batch = jax.lax.map(record, positions)
    return _storable(state, jax.random.key_data), batch._replace(stats={**batch.stats, **stats})
