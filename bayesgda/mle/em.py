"""EM as one compiled loop. Each step is an M-step and one pass over the rows."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from bayesgda.backend.arrays import Array, Flag, Scalar
from bayesgda.backend.devices import compiled, on_host, place
from bayesgda.backend.programs import jit
from bayesgda.backend.trees import choose, take
from bayesgda.core.covariance import Covariance
from bayesgda.core.e_step import EStep, e_step
from bayesgda.core.m_step import Frame, Rule, m_step
from bayesgda.core.mixture import Mixture
from bayesgda.core.rows import Rows
from bayesgda.core.scatter import Scatter
from bayesgda.mle.acceleration import CYCLE, Squarem
from bayesgda.mle.expectations import Expectations, solve_df
from bayesgda.mle.shrinkage import Shrinkage
from bayesgda.mle.stopping import Aitken, stands_still
from bayesgda.mle.ties import Bound

RUNNING, CONVERGED, COLLAPSED = range(3)


class Settings(NamedTuple):
    """One run's inputs, all of which may change without compiling again.

    Attributes
    ----------
    start, frame
        The input of the first M-step.
    floor
        A conditional variance below this ends the run as collapsed, unless it is the start's.
    bound
        What keeps ties from doing so.
    pseudo_row
        The covariance of one more row in each component, or zeros for none.
    tol
        The gain in log-likelihood, per unit of weight, that is not worth waiting for.
    extrapolate_below
        Extrapolate only once a step gains less than this, in the same unit.
    to_beat
        Give up once this log-likelihood is out of reach.
    """

    rule: Rule
    start: Expectations
    frame: Frame
    component_class: Int[Array, " K"]
    floor: Float[Array, " d"]
    bound: Bound
    pseudo_row: Scatter
    shrinkage: Shrinkage | None
    estimates_df: Flag
    max_iter: Scalar
    tol: Scalar
    extrapolate_below: Scalar
    to_beat: Scalar


class Iterate(NamedTuple):
    """The last parameters that EM accepted, and the E-step that was made with them."""

    mixture: Mixture
    frame: Frame
    expectations: Expectations
    log_likelihood: Scalar
    support: Float[Array, " K"]


class Progress(NamedTuple):
    """Where a run stands after `n_iter` passes."""

    iterate: Iterate
    n_iter: Scalar
    status: Scalar

    def is_running(self, settings: Settings) -> Flag:
        """Whether another pass is due."""
        return (self.status == RUNNING) & (self.n_iter < settings.max_iter)


class _LoopState(NamedTuple):
    progress: Progress
    squarem: Squarem
    aitken: Aitken


def _begin(settings: Settings) -> _LoopState:
    moments = settings.start.moments
    # The first step replaces these parameters, of which only the shapes matter.
    df = None if settings.start.log_df is None else moments.counts
    iterate = Iterate(
        mixture=Mixture.of(
            moments.counts, moments.means, Covariance.placeholder(moments.scatters), df
        ),
        frame=settings.frame,
        expectations=settings.start,
        log_likelihood=np.float64(-np.inf),
        support=moments.counts,
    )
    progress = Progress(iterate, n_iter=np.int64(0), status=np.int64(RUNNING))
    return _LoopState(progress, Squarem.start(settings.start), Aitken.start())


def _maximise(settings: Settings, state: _LoopState) -> tuple[Mixture, Frame]:
    """Take the M-step from the trial expectations."""
    moments, log_df = state.squarem.trial
    moments = settings.bound.apply(moments)
    weights = moments.counts / moments.counts.sum()
    added = jnp.where((moments.counts > 0) & settings.pseudo_row.values.any(), 1.0, 0.0)
    scatters = moments.scatters + settings.pseudo_row.times(added)
    moments = moments._replace(counts=moments.counts + added, scatters=scatters)
    if settings.shrinkage is not None:
        moments = settings.shrinkage.apply(moments)
    sigma, frame = m_step(settings.rule, moments, state.progress.iterate.frame)
    df = None if log_df is None else jnp.full_like(weights, jnp.exp(log_df))
    return Mixture.of(weights, moments.means, sigma, df), frame


def _expectations(settings: Settings, log_df: Array | None, seen: EStep) -> Expectations:
    """Return the next M-step's input, with the degrees of freedom updated if they are free."""
    if log_df is not None:
        solved = solve_df(seen.tail / seen.moments.counts.sum())
        log_df = jnp.where(settings.estimates_df, jnp.log(solved), log_df)
    return Expectations(seen.moments, log_df)


def _has_collapsed(settings: Settings, n_iter: Scalar, mixture: Mixture, seen: EStep) -> Array:
    is_wide_enough = (n_iter == 0) | (mixture.sigma.pivots**2 >= settings.floor).all()
    return ~(jnp.isfinite(seen.log_likelihood) & is_wide_enough)


def _advance(
    settings: Settings, state: _LoopState, mixture: Mixture, frame: Frame, seen: EStep
) -> _LoopState:
    """Accept or reject the parameters just tried, choose the next trial, and decide to stop."""
    progress, squarem, aitken = state
    n, gain = seen.moments.counts.sum(), seen.log_likelihood - progress.iterate.log_likelihood
    is_plain = ~jnp.asarray(squarem.is_extrapolated)
    has_collapsed = _has_collapsed(settings, progress.n_iter, mixture, seen)
    is_accepted = ~has_collapsed & (is_plain | (gain >= 0))
    expectations = _expectations(settings, squarem.trial.log_df, seen)
    tried = Iterate(mixture, frame, expectations, seen.log_likelihood, seen.support)
    iterate = choose(is_accepted, tried, progress.iterate)

    # Two plain steps in a row show the path, so that is when to extrapolate and to check.
    shows_path, path = progress.n_iter % CYCLE == 1, squarem.path(expectations)
    extrapolates = shows_path & (jnp.abs(gain) < settings.extrapolate_below * n)
    squarem = squarem.advance(
        path, iterate.expectations, extrapolates, is_accepted, settings.estimates_df
    )
    checked = aitken.advance(seen.log_likelihood, path.step_length)
    has_converged = checked.remaining(aitken, gain) < settings.tol * n
    is_beaten = checked.best_case(aitken, settings.max_iter - progress.n_iter) < settings.to_beat
    is_done = shows_path & (has_converged | is_beaten)
    is_done |= is_plain & stands_still(mixture, gain / n, settings.tol)

    status = jnp.where(has_collapsed & is_plain, COLLAPSED, jnp.where(is_done, CONVERGED, RUNNING))
    progress = Progress(iterate, progress.n_iter + 1, status)
    return _LoopState(progress, squarem, choose(shows_path, checked, aitken))


@compiled
def run_batch(rows: tuple[Rows, ...], batch: Settings, n_runs: Scalar) -> Progress:
    """Make the first `n_runs` of a stack of runs, and return where each one ends.

    A call costs as much as twenty passes over a small table, so short runs share one.
    """

    def run(index: Array, results: Progress) -> Progress:
        settings = take(batch, index)

        def step(state: _LoopState) -> _LoopState:
            mixture, frame = _maximise(settings, state)
            seen = e_step(rows, mixture, settings.component_class)
            return _advance(settings, state, mixture, frame, seen)

        last = jax.lax.while_loop(
            lambda state: state.progress.is_running(settings), step, _begin(settings)
        )
        return jax.tree.map(lambda every, own: every.at[index].set(own), results, last.progress)

    return jax.lax.fori_loop(0, n_runs, run, jax.vmap(_begin)(batch).progress)


_maximise_once = jit(_maximise)


@jit
def _between_passes(
    settings: Settings, state: _LoopState, mixture: Mixture, frame: Frame, seen: EStep
) -> tuple[_LoopState, tuple[Mixture, Frame], Flag]:
    state = _advance(settings, state, mixture, frame, seen)
    return state, _maximise(settings, state), state.progress.is_running(settings)


@on_host
def run_distributed(make_pass: Callable[[Mixture], EStep], settings: Settings) -> Progress:
    """Take the steps of `run_batch`, leaving each pass to threads, a file or a cluster."""
    is_running: Flag = settings.max_iter > 0
    state, settings = place((_begin(settings), settings))
    mixture, frame = _maximise_once(settings, state)
    while is_running:
        seen = make_pass(mixture)
        state, (mixture, frame), is_running = _between_passes(settings, state, mixture, frame, seen)
    return state.progress
