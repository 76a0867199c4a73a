"""Judge where an EM run ended: sound, flawed, or worth making again under a bound."""

from __future__ import annotations

import numpy as np
from jaxtyping import Bool, Float

from bayesgda.backend.arrays import Array
from bayesgda.mle.collapse import ON_TIES, explain_collapse, find_flaw
from bayesgda.mle.enough_rows import RowsNeeded, falls_short
from bayesgda.mle.labelled import SINGULAR
from bayesgda.mle.plans import Run
from bayesgda.mle.problem import Problem
from bayesgda.mle.rounding import lattice_charge, tie_charge
from bayesgda.mle.ties import Bound, stands_apart


def judged(problem: Problem, run: Run) -> Run:
    """Find the gravest flaw in a run, and what it owes to rounding."""
    collapse = None if run.flaw is None else explain_collapse(run.moments, problem.floors)
    if not np.isfinite(run.log_likelihood):
        return run._replace(flaw=collapse)
    needed = RowsNeeded.of(run.structure, run.mixture.n_features)
    is_bounded = run.bound is not None and bool(run.is_bounded.any())
    if collapse is None and (is_bounded or _has_repeats(problem, run, needed).any()):
        run = _weighing_ties(problem, run, needed)
        if run.flaw is not None:
            return run
    support = run.support
    if problem.shrinkage is not None:  # which gives a covariance to any component with a row
        support = support + needed.to_estimate * (support.round() > 0)
    found = find_flaw(run.structure, run.mixture, support, problem.floors, is_bounded)
    flaw = found if found and found.fatal else collapse or found
    if flaw is not None and flaw.fatal:
        return run._replace(flaw=flaw)
    charge = lattice_charge(run.mixture, run.moments.counts, run.is_bounded, problem.recording)
    return run._replace(flaw=flaw, charge=run.charge + charge)


def bound_for(problem: Problem, run: Run) -> Bound | None:
    """Return a new bound under which to make a judged run again, if ties may be a cluster."""
    moments, floors = run.moments, problem.floors
    is_flat = moments.squares < floors.marginal * moments.counts[:, None]
    has_failed = run.flaw is not None and run.flaw.fatal
    # A pseudo-row keeps such a component from collapsing, but not from gaining by its ties.
    is_propped_up = run.bound is None and run.structure.shape == "V" and is_flat.any()
    if not (has_failed or is_propped_up) or not np.isfinite(moments.scatters.values).all():
        return None
    K, d = is_flat.shape
    groups = problem.groups
    never_varies = groups.squares <= SINGULAR * groups.counts[:, None] * problem.steps**2
    if (is_flat & never_varies[problem.component_class(K)]).any():
        return None  # a class with no spread has no estimate, as without EM
    needed = RowsNeeded.of(run.structure, d)
    has_repeats = _has_repeats(problem, run, needed)
    if (falls_short(run.support, needed.to_estimate) & ~has_repeats).any():
        return None
    earlier = run.bound or Bound.of(problem.steps, K)
    bound = earlier.with_planes(moments, floors)
    is_new = (bound.ridge > earlier.ridge).any(1)
    if (is_new & (run.support < needed.to_trust) & ~has_repeats).any():
        return None  # a few rows often lie on a plane
    return bound if is_new.any() or (run.bound is None and is_flat.any()) else None


def _has_repeats(problem: Problem, run: Run, needed: RowsNeeded) -> Bool[Array, " K"]:
    """Mark the components that have too few rows to win, but for their copies."""
    return falls_short(run.support, needed.to_win) & (_n_rows(problem, run) >= needed.to_trust)


def _n_rows(problem: Problem, run: Run) -> Float[Array, " K"]:
    return run.moments.counts / problem.recording.unit


def _weighing_ties(problem: Problem, run: Run, needed: RowsNeeded) -> Run:
    """Accept ties and copies where they stand apart, or gather at a floor or a ceiling."""
    mixture, moments, recording = run.mixture, run.moments, problem.recording
    is_bounded, has_repeats = run.is_bounded, _has_repeats(problem, run, needed)
    is_apart = stands_apart(mixture, problem.sample, _n_rows(problem, run), run.support)
    is_apart |= ~problem.is_latent(mixture.n_components)  # its label sets it apart
    is_tied = is_bounded | has_repeats[:, None]
    is_at_an_end = (recording.is_at_an_end(moments.means) | ~is_tied).all(1)
    is_censored = ~is_apart & is_at_an_end & (_n_rows(problem, run) >= needed.to_trust)
    is_cluster = is_apart | is_censored
    support = np.where(has_repeats & is_cluster, _n_rows(problem, run), run.support)
    for k, j in np.argwhere(is_bounded & ~is_cluster[:, None]):
        return run._replace(flaw=ON_TIES._replace(component=int(k), column=int(j)))
    charge = tie_charge(mixture, moments, is_bounded, is_censored, recording)
    return run._replace(support=support, charge=charge)
