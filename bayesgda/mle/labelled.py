"""The maximum-likelihood estimate when every row's component is known."""

from __future__ import annotations

from contextlib import suppress
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from bayesgda.backend.arrays import Array, Flag, Scalar, safe_divide
from bayesgda.backend.devices import on_host
from bayesgda.backend.programs import jit
from bayesgda.backend.threads import map_threads
from bayesgda.core.covariance import Covariance
from bayesgda.core.density import LOG_TWO_PI
from bayesgda.core.m_step import Frame, Rule, m_step
from bayesgda.core.mixture import Mixture
from bayesgda.core.moments import Moments
from bayesgda.core.structures import Structure

SINGULAR = 1e-12  # the share of a column's variance left, given others, that is only rounding error
_INVOLVED = 1e-4  # a column with a smaller loading takes no real part in a collinearity
_MAX_CYCLES = 20_000  # a common orientation between near-equal variances can take thousands
_NEARBY_CYCLES = 200  # from the maximum of nearly the same rows
_GAIN_TOL, _CHANGE_TOL = 1e-14, 1e-7  # in log-volumes: rounding error, and its square root
# A common orientation has local maxima, so many starts get a few cycles, and the best go on.
_TRIAL_CYCLES, _N_FINALISTS = 12, 4
_N_SINGLE, _N_BLENDS = 10, 6  # starts from one component's axes, and from random blends


class Deficiency(NamedTuple):
    """Why the likelihood has no maximum."""

    component: int | None  # None if the pooled scatter is at fault
    columns: Int[Array, " m"]
    collinear: bool  # whether the columns vary, but only along with earlier ones


class Maximum(NamedTuple):
    """The result of repeating the M-step, with the frame from which to find a neighbouring one."""

    sigma: Covariance
    frame: Frame
    n_cycles: Scalar
    converged: Flag

    def mixture(self, moments: Moments) -> Mixture:
        """Return the estimate, given the moments that were maximised."""
        weights = safe_divide(moments.counts, moments.counts.sum(-1, keepdims=True))
        return Mixture.of(weights, moments.means, self.sigma)

    def log_likelihood(self, moments: Moments) -> float:
        """Return the value reached. With the volumes at their best, distances average d."""
        counts, d = moments.counts, moments.means.shape[1]
        each = np.log(counts / counts.sum()) - self.sigma.log_determinants / 2
        return float(counts @ (each - d * (1 + LOG_TWO_PI) / 2))


def find_deficiency(structure: Structure, moments: Moments) -> Deficiency | None:
    """Return a scatter that lacks the spread which the structure would estimate from it."""
    d = moments.means.shape[1]
    if structure.volume == "V" and not (varies := moments.squares.any(1)).all():
        return Deficiency(int(varies.argmin()), np.arange(d), collinear=False)
    has_own_shapes = structure.shape == "V"
    scatters = moments.scatters if has_own_shapes else moments.scatters.pooled()
    is_flat = ~(scatters.diagonal > 0)
    is_deficient = is_flat.all(1) if structure.shape == "I" else is_flat.any(1)
    if is_deficient.any():
        k = int(is_deficient.argmax())
        return Deficiency(k if has_own_shapes else None, is_flat[k].nonzero()[0], collinear=False)
    if scatters.is_diagonal:
        return None
    if (structure.shape, structure.orientation) == ("E", "V"):
        # Each component can turn its own flat direction to the shared shape's shortest axis.
        each = [moments.select(np.array([k])) for k in range(len(moments.counts))]
        found = [find_deficiency(Structure(*"VVV"), one) for one in each]
        if None not in found:
            return found[0]
    correlations = scatters.in_units(scatters.diagonal**-0.5).matrices
    with suppress(np.linalg.LinAlgError):
        np.linalg.cholesky(correlations - SINGULAR * np.eye(d))
        return None
    k = int(np.linalg.eigvalsh(correlations)[:, 0].argmin())
    loadings = np.abs(np.linalg.eigh(correlations[k])[1][:, 0])
    columns = np.flatnonzero(loadings > _INVOLVED)
    return Deficiency(k if has_own_shapes else None, columns, collinear=True)


def maximise(structure: Structure, moments: Moments) -> Maximum:
    """Return the maximum-likelihood covariances for `moments` that have no `Deficiency`."""
    counts, frame = moments.counts, Frame.start(structure, moments)
    # QDA and LDA need nothing compiled.
    if structure.code == "VVV" and counts.all():
        return Maximum(Covariance.of(moments.scatters.over(counts)), frame, 1, True)
    if structure.code == "EEE":
        pooled = moments.scatters.pooled().over(counts.sum(keepdims=True))
        return Maximum(Covariance.of(pooled, len(counts)), frame, 1, True)
    rule = Rule.of(structure)
    if structure.is_closed_form:
        sigma = m_step_on_host(rule, moments, frame)[0]
        return Maximum(sigma.shared() if structure.is_shared else sigma, frame, 1, True)
    solve = partial(_iterate_on_host, rule, moments)
    if structure.axes != "common":
        return solve(frame, _MAX_CYCLES)

    def cost(maximum: Maximum) -> float:
        return float(np.nan_to_num(counts @ np.log(maximum.frame.volumes), nan=np.inf))

    frames = [frame._replace(axes=axes[None]) for axes in _trial_axes(structure, moments)]
    trials = sorted(map_threads(lambda start: solve(start, _TRIAL_CYCLES), frames), key=cost)
    finals = map_threads(lambda trial: solve(trial.frame, _MAX_CYCLES), trials[:_N_FINALISTS])
    return min(finals, key=cost)


def _trial_axes(structure: Structure, moments: Moments) -> list[Float[Array, "d d"]]:
    """Start a common orientation from every nested model, and from blends of the scatters."""
    scatters, (K, d) = moments.scatters.matrices, moments.means.shape
    axes: list[Array] = [np.eye(d), np.linalg.eigh(scatters.sum(0))[1]]
    if structure.volume == "V":
        proportional = maximise(Structure("V", "E", "E"), moments).sigma.matrices[0]
        equal_volumes = maximise(structure._replace(volume="E"), moments).frame.axes
        assert equal_volumes is not None
        axes += [np.linalg.eigh(proportional)[1], equal_volumes[0]]
    forms = scatters / np.exp(np.linalg.slogdet(scatters)[1] / d)[:, None, None]
    forms = forms[np.argsort(-np.linalg.norm(forms, axis=(1, 2)))]  # the same for any class order
    uneven = np.random.default_rng(0).dirichlet(np.full(K, 0.5), _N_BLENDS)
    blends = np.vstack([np.eye(K)[:_N_SINGLE], uneven])
    # Blends of the forms, and of their inverses, weigh opposite ends of the spectra.
    for matrices in forms, np.linalg.inv(forms):
        axes += list(np.linalg.eigh(np.tensordot(blends, matrices, 1))[1])
    return axes


def _iterate(rule: Rule, moments: Moments, frame: Frame, max_cycles: Scalar) -> Maximum:
    """Repeat the M-step, after which the log-likelihood is ``c - d/2 n'log(volumes)``."""

    def cycle(last: Maximum) -> Maximum:
        sigma, frame = m_step(rule, moments, last.frame)
        change = jnp.log(frame.volumes / last.frame.volumes)
        gain = jnp.abs(moments.counts @ change) / moments.counts.sum()
        is_moving = (gain > _GAIN_TOL) | (jnp.abs(change).max() > _CHANGE_TOL)
        return Maximum(sigma, frame, last.n_cycles + 1, converged=~is_moving & (last.n_cycles > 0))

    def goes_on(last: Maximum) -> Array:
        return jnp.logical_not(last.converged) & (last.n_cycles < max_cycles)

    start = Maximum(Covariance.placeholder(moments.scatters), frame, n_cycles=0, converged=False)
    return jax.lax.while_loop(goes_on, cycle, start)


_iterate_on_host = on_host(jit(_iterate))
m_step_on_host = on_host(jit(m_step))


@on_host
@jit
def maximise_nearby(rule: Rule, moments: Moments, frame: Frame) -> Mixture:
    """Maximise each of a stack of `moments`, starting from the frame of a neighbouring maximum."""
    maxima = jax.lax.map(lambda one: _iterate(rule, one, frame, _NEARBY_CYCLES), moments)
    return maxima.mixture(moments)
