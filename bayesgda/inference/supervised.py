"""The maximum-likelihood estimate when every row's component is known."""

import math
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bayesgda.core.arrays import Array, diagonal, safe_divide
from bayesgda.core.devices import on_host
from bayesgda.core.linalg import cholesky
from bayesgda.core.mixture import Mixture
from bayesgda.core.moments import Moments
from bayesgda.core.structures import Frame, Rule, Structure, update
from bayesgda.core.threads import map_threads

SINGULAR = 1e-12  # the share of a column's variance left, given others, that is only rounding error
_TRIAL_CYCLES, _MAX_CYCLES = 12, 20_000


class Deficiency(NamedTuple):
    """Why the likelihood has no maximum."""

    component: int | None  # None if the pooled scatter is at fault
    columns: Array
    collinear: bool  # whether the columns vary, but only along with earlier ones


class Estimate(NamedTuple):
    """A maximum, with the frame from which to find a neighbouring one."""

    mixture: Mixture
    frame: Frame
    n_cycles: int
    converged: bool
    counts: Array

    @property
    def log_likelihood(self) -> float:
        """The value reached. With the volumes at their best, distances average d."""
        weights, factor, d = self.mixture.weights, self.mixture.factor, self.mixture.n_features
        log_sizes = np.log(factor if self.mixture.is_diagonal else diagonal(factor)).sum(-1)
        return self.counts @ (np.log(weights) - log_sizes - d * (1 + math.log(2 * math.pi)) / 2)


def find_deficiency(structure: Structure, moments: Moments) -> Deficiency | None:
    """Return a scatter that lacks the spread which the structure would estimate from it."""
    if structure.volume == "V" and not (varies := moments.squares.any(1)).all():
        return Deficiency(int(varies.argmin()), np.arange(moments.means.shape[1]), False)
    own = structure.shape == "V"
    scatters = moments.scatters if own else moments.scatters.sum(0, keepdims=True)
    squares = scatters if moments.is_diagonal else diagonal(scatters)
    spread = np.sqrt(squares)
    for k in range(len(scatters)):
        flat = ~(squares[k] > 0)
        if flat.all() if structure.shape == "I" else flat.any():
            return Deficiency(k if own else None, flat.nonzero()[0], False)
    if moments.is_diagonal:
        return None
    correlations = scatters / moments.outer(spread)
    with suppress(np.linalg.LinAlgError):
        np.linalg.cholesky(correlations - SINGULAR * np.eye(spread.shape[1]))
        return None
    k = int(np.linalg.eigvalsh(correlations)[:, 0].argmin())
    direction = np.abs(np.linalg.eigh(correlations[k])[1][:, 0])
    return Deficiency(k if own else None, np.flatnonzero(direction > 1e-4), True)


def maximise(structure: Structure, moments: Moments) -> Estimate:
    """Return the maximum-likelihood mixture for `moments` that have no `Deficiency`."""
    solve = partial(_solve_on_host, structure.rule(), moments)
    frame, n_cycles, converged = Frame.start(structure, moments), 1, True
    if structure.code == "VVV" and moments.counts.all():  # QDA and LDA need nothing compiled
        factor = cholesky(moments.scatters / moments.expand(moments.counts))
    elif structure.code == "EEE":
        factor = cholesky(moments.scatters.sum(0, keepdims=True) / moments.counts.sum())
        factor = factor.repeat(len(moments.counts), axis=0)
    elif structure.is_closed_form:
        factor = _solve_once(structure.rule(), moments, frame)
    elif structure.axes != "common":
        factor, frame, n_cycles, converged = solve(frame, _MAX_CYCLES)
    else:

        def cost(run: tuple) -> float:
            return np.nan_to_num(moments.counts @ np.log(run[1].volumes), nan=np.inf)

        frames = [frame._replace(axes=axes[None]) for axes in _trial_axes(structure, moments)]
        trials = sorted(map_threads(lambda frame: solve(frame, _TRIAL_CYCLES), frames), key=cost)
        finals = map_threads(lambda run: solve(run[1], _MAX_CYCLES), trials[:4])
        factor, frame, n_cycles, converged = min(finals, key=cost)
    mixture = Mixture.from_factor(moments.counts / moments.counts.sum(), moments.means, factor)
    return Estimate(mixture, frame, int(n_cycles), bool(converged), moments.counts)


def _trial_axes(structure: Structure, moments: Moments) -> list[Array]:
    """Start a common orientation, which has local maxima, from every nested model and more."""
    scatters = moments.scatters
    pooled = scatters.sum(0)
    axes = [np.eye(len(pooled)), np.linalg.eigh(pooled)[1]]
    if structure.volume == "V":
        proportional = maximise(Structure("V", "E", "E"), moments).mixture.covariances[0]
        axes += [np.linalg.eigh(proportional)[1]]
        axes += [maximise(structure._replace(volume="E"), moments).frame.axes[0]]
    # Blends of the components' scatters, and of their inverses, weigh opposite ends of the spectra.
    forms = scatters / np.exp(np.linalg.slogdet(scatters)[1] / len(pooled))[:, None, None]
    blends = np.random.default_rng(0).dirichlet(np.full(len(forms), 0.5), 6)
    blends = np.vstack([np.eye(len(forms))[:10], blends])
    forms = forms[np.argsort(-np.linalg.norm(forms, axis=(1, 2)))]  # the same for any class order
    for matrices in forms, np.linalg.inv(forms):
        axes += list(np.linalg.eigh(np.tensordot(blends, matrices, 1))[1])
    return axes


def _solve(rule: Rule, moments: Moments, frame: Frame, max_cycles: Array) -> tuple[Array, ...]:
    """Repeat `update`. After each, the log-likelihood is a constant less ``d/2 n'log(volumes)``."""

    def cycle(state: tuple) -> tuple:
        _, old, n_cycles, _ = state
        factor, new = update(rule, moments, old)
        change = jnp.log(new.volumes / old.volumes)
        gain = jnp.abs(moments.counts @ change) / moments.counts.sum()
        moving = (gain > 1e-14) | (jnp.abs(change).max() > 1e-7) | (n_cycles == 0)
        return factor, new, n_cycles + 1, ~moving

    start = jnp.zeros_like(moments.scatters), frame, 0, False
    return jax.lax.while_loop(lambda state: ~state[3] & (state[2] < max_cycles), cycle, start)


_solve_on_host = on_host(jax.jit(_solve))
_solve_once = on_host(jax.jit(lambda *arguments: update(*arguments)[0]))


@on_host
@jax.jit
def maximise_nearby(rule: Rule, moments: Moments, frame: Frame) -> Mixture:
    """Maximise each of a stack of `moments`, starting from the frame of a neighbouring maximum."""
    factor = jax.lax.map(lambda one: _solve(rule, one, frame, 200)[0], moments)
    weights = safe_divide(moments.counts, moments.counts.sum(-1, keepdims=True))
    return Mixture.from_factor(weights, moments.means, factor)


def log_likelihood(mixture: Mixture, moments: Moments) -> Array:
    """Return ``sum_i w_i log(pi_{y_i} N(x_i | mu_{y_i}, Sigma_{y_i}))`` from the moments alone."""
    density = mixture.density()
    gaps = moments.means - mixture.means
    if density.is_diagonal:
        squares = (moments.squares + moments.counts[:, None] * gaps**2) * density.whiten**2
    else:
        scatters = moments.scatters + moments.expand(moments.counts) * moments.outer(gaps)
        squares = (density.whiten @ scatters) * density.whiten
    constant = density.log_pivots.sum(-1) - mixture.n_features * math.log(2 * math.pi) / 2
    return moments.counts @ (density.log_weights + constant) - squares.sum() / 2
