"""EM as one compiled loop, accelerated by squared extrapolation (Varadhan and Roland, 2008).

It extrapolates the moments, not the parameters, so every trial still satisfies the structure, and
it keeps a trial only if the likelihood has not fallen. Each step costs one pass over the rows.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bayesgda.core.arrays import Array, choose, diagonal, safe_divide, special, take
from bayesgda.core.devices import compiled, on_host, place
from bayesgda.core.mixture import Mixture
from bayesgda.core.moments import Moments
from bayesgda.core.rows import Rows
from bayesgda.core.structures import Frame, Rule, update
from bayesgda.core.tally import Tally, tally

RUNNING, CONVERGED, COLLAPSED = range(3)
DF_RANGE = 1.0, 200.0
_HORIZON = 100  # passes over which a run's present pace is projected


class Point(NamedTuple):
    """The input of an M-step."""

    moments: Moments
    log_df: Array  # None for Gaussian components


class Settings(NamedTuple):
    """Everything that may change without compiling again."""

    owners: Array  # (K,) the class of each component
    floor: Array  # (d,) a conditional variance below this ends the run as collapsed
    ridge: Array  # (d,) the scatter of one pseudo-row in each component, or zeros
    shrinkage: Array  # (amounts (K,), fallback (K, d)) for `Moments.shrink`, or None
    estimate_df: Array
    max_iter: Array
    tol: Array  # the gain in log-likelihood, per unit of weight, not worth waiting for
    leap_below: Array  # extrapolate only once a step gains less than this, in the same unit
    to_beat: Array  # give up once this log-likelihood is out of reach


class Run(NamedTuple):
    """One run's inputs."""

    rule: Rule
    settings: Settings
    start: Point
    frame: Frame


class Result(NamedTuple):
    """The last parameters accepted, and the pass that was made with them."""

    mixture: Mixture
    frame: Frame
    ahead: Point  # where the next step would start
    log_likelihood: Array
    support: Array


class State(NamedTuple):
    """The loop's state. Passes come in threes: two plain steps, then an extrapolation."""

    result: Result
    n_iter: Array
    status: Array
    trial: Point
    previous: Point
    step: Array  # the length of the extrapolation in `trial`, in plain steps
    longest_step: Array
    slowness: Array  # about 1 / (1 - rate) for the slowest direction seen lately
    checkpoint: Array  # the log-likelihood three passes ago


def _begin(start: Point, frame: Frame) -> State:
    counts, means, scatters, _ = start.moments
    df = None if start.log_df is None else counts
    lowest, one = np.float64(-np.inf), np.float64(1)
    result = Result(Mixture.from_factor(counts, means, scatters, df), frame, start, lowest, counts)
    return State(result, np.int64(0), np.int64(RUNNING), start, start, one, 4 * one, one, lowest)


def _propose(rule: Rule, settings: Settings, state: State) -> tuple[Mixture, Frame]:
    moments, log_df = state.trial
    weights = moments.counts / moments.counts.sum()
    pseudo_rows = (moments.counts > 0) * settings.ridge.any()
    moments = moments._replace(
        counts=moments.counts + pseudo_rows,
        scatters=moments.scatters + moments.embed(pseudo_rows[:, None] * settings.ridge),
    )
    if settings.shrinkage is not None:
        moments = moments.shrink(*settings.shrinkage)
    factor, frame = update(rule, moments, state.result.frame)
    df = None if log_df is None else jnp.full_like(weights, jnp.exp(log_df))
    return Mixture.from_factor(weights, moments.means, factor, df), frame


def _advance(
    settings: Settings, state: State, mixture: Mixture, frame: Frame, seen: Tally
) -> State:
    phase, value = state.n_iter % 3, seen.log_likelihood
    n = seen.moments.counts.sum()
    pivots = mixture.factor if mixture.is_diagonal else diagonal(mixture.factor)
    sound = jnp.isfinite(value) & (pivots**2 >= settings.floor).all()
    gain = value - state.result.log_likelihood
    leap = state.step > 1
    accept = sound & ((gain >= 0) | ~leap)

    log_df = state.trial.log_df
    if log_df is not None:
        log_df = jnp.where(settings.estimate_df, jnp.log(_solve_df(seen.tail / n)), log_df)
    ahead = Point(seen.moments, log_df)
    result = choose(accept, Result(mixture, frame, ahead, value, seen.support), state.result)

    velocity = jax.tree.map(jnp.subtract, state.trial, state.previous)
    bend = jax.tree.map(lambda c, b, v: c - b - v, ahead, state.trial, velocity)
    ratio = jnp.sqrt(_size(velocity, ahead.moments) / _size(bend, ahead.moments))
    ratio = jnp.nan_to_num(ratio, nan=1.0)
    leaping = (phase == 1) & (jnp.abs(gain) < settings.leap_below * n)
    step = jnp.where(leaping, jnp.clip(ratio, 1, state.longest_step), 1.0)
    far = jax.tree.map(
        lambda a, v, b: a + 2 * step * v + step**2 * b, state.previous, velocity, bend
    )
    if log_df is not None:
        bounded = jnp.clip(far.log_df, *np.log(DF_RANGE))
        far = far._replace(log_df=jnp.where(settings.estimate_df, bounded, log_df))
    longest = jnp.where(state.step == state.longest_step, 4 * state.step, state.longest_step)
    longest = jnp.where(accept, longest, jnp.maximum(state.step / 2, 2.0))

    # As in Aitken's rule, steps that shrink at a rate r leave gain / (1 - r) still to come.
    checking = phase == 1
    slowness = jnp.where(checking, jnp.maximum(ratio, 0.8 * state.slowness), state.slowness)
    slowness = jnp.minimum(slowness, 1e4)
    remaining = jnp.maximum(slowness * jnp.abs(gain), jnp.abs(value - state.checkpoint))
    still = ~leap & (jnp.abs(gain) < 1e-4 * jnp.minimum(settings.tol, 1e-8) * n)
    # Components very many of their own widths apart leave this much rounding in each row's term.
    reach = mixture.weights @ (jnp.abs(mixture.means - mixture.mean) / pivots).sum(-1)
    still |= ~leap & (settings.tol > 0) & (jnp.abs(gain) < 1e-16 * reach * n)
    converged = (checking & (remaining < settings.tol * n)) | still
    pace = (value - state.checkpoint) / 3
    horizon = jnp.minimum(settings.max_iter - state.n_iter, _HORIZON)
    converged |= checking & (value + 2 * pace * horizon < settings.to_beat)
    return State(
        result,
        state.n_iter + 1,
        jnp.where(~sound & ~leap, COLLAPSED, jnp.where(converged, CONVERGED, RUNNING)),
        choose(step > 1, far, result.ahead),
        state.trial,
        step,
        longest,
        slowness,
        jnp.where(checking, value, state.checkpoint),
    )


def _size(change: Point, at: Moments) -> Array:
    """Measure a change in moments in each component's own units, as Fisher information would."""
    counts, means, scatters, _ = change.moments
    precisions = safe_divide(at.counts[:, None], at.squares + at.within())
    growth = safe_divide(counts, at.counts)
    spread = (scatters - at.expand(growth) * at.scatters) ** 2 * at.outer(precisions)
    size = (counts * growth + at.counts * (means**2 * precisions).sum(-1)).sum()
    size += safe_divide(spread, 2 * at.expand(at.counts)).sum()
    return size if change.log_df is None else size + at.counts.sum() * change.log_df**2 / 100


def _solve_df(tail: Array) -> Array:
    """Solve ``log(df/2) - digamma(df/2) = tail`` (Peel and McLachlan, 2000)."""

    def refine(_: Array, half: Array) -> Array:
        return half * (jnp.log(half) - special(jnp).digamma(half)) / tail

    return jnp.clip(2 * jax.lax.fori_loop(0, 12, refine, 0.5 / tail), *DF_RANGE)


def _is_running(settings: Settings, n_iter: Array, status: Array) -> Array:
    return (status == RUNNING) & (n_iter < settings.max_iter)


@compiled
def run_batch(rows: tuple[Rows, ...], runs: Run, n_runs: Array) -> tuple[Result, Array, Array]:
    """Make the first `n_runs` of a stack of runs; return their results, passes and statuses.

    A call costs as much as twenty passes over a small table, so short runs share one.
    """

    def one(index: Array, outcomes: tuple) -> tuple:
        rule, settings, start, frame = take(runs, index)

        def step(state: State) -> State:
            mixture, frame = _propose(rule, settings, state)
            return _advance(settings, state, mixture, frame, tally(rows, mixture, settings.owners))

        last = jax.lax.while_loop(
            lambda state: _is_running(settings, *state[1:3]), step, _begin(start, frame)
        )
        return jax.tree.map(lambda all_, new: all_.at[index].set(new), outcomes, last[:3])

    blank = jax.vmap(lambda run: _begin(run.start, run.frame)[:3])(runs)
    return jax.lax.fori_loop(0, n_runs, one, blank)


_propose_once = jax.jit(_propose)


@jax.jit
def _turn(
    rule: Rule, settings: Settings, state: State, proposal: tuple[Mixture, Frame], seen: Tally
) -> tuple[State, tuple[Mixture, Frame], Array]:
    state = _advance(settings, state, *proposal, seen)
    return state, _propose(rule, settings, state), _is_running(settings, *state[1:3])


@on_host
def run_distributed(visit: Callable[[Mixture], Tally], run: Run) -> tuple[Result, Array, Array]:
    """Take the steps of `run_batch`, leaving each pass to `visit`: threads, a file or a cluster."""
    state, rule, settings = place((_begin(run.start, run.frame), run.rule, run.settings))
    proposal, running = _propose_once(rule, settings, state), run.settings.max_iter > 0
    while running:
        state, proposal, running = _turn(rule, settings, state, proposal, visit(proposal[0]))
    return state[:3]
