"""An EM run: how it is planned, and where it stands."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from bayesgda.backend.arrays import Array
from bayesgda.core.m_step import Frame
from bayesgda.core.mixture import Mixture
from bayesgda.core.moments import Moments
from bayesgda.core.structures import Structure
from bayesgda.mle.collapse import Flaw
from bayesgda.mle.ties import Bound

TOL, MAX_ITER = 1e-8, 5000
_NEAR_THE_END = 1e-6  # the gain a row below which extrapolating no longer changes the maximum
# Two runs are at one maximum if they agree this well, for each row, in log-likelihood and in size.
_SAME_LIKELIHOOD, _SAME_SIZE = 1e-4, 2e-3


class Effort(NamedTuple):
    """The most passes that a run may make, and its tolerance. With ``tol=0``, all are plain."""

    max_iter: int = MAX_ITER
    tol: float = TOL


class Starts(NamedTuple):
    """How many starts a fit made, and how many of them were seen to reach its maximum."""

    n_made: int
    n_reached: int


class Run(NamedTuple):
    """Where one EM run stands; `moments`, `log_df`, `frame` and `bound` let it carry on.

    Attributes
    ----------
    bound : optional
        On the variances, once ties have called for one.
    charge
        The part of the log-likelihood that is owed only to rounding.
    starts : optional
        Of the search that this run won.
    """

    structure: Structure
    mixture: Mixture
    log_likelihood: float
    n_iter: int
    converged: bool
    flaw: Flaw | None
    support: Float[Array, " K"]  # the distinct rows in each component
    moments: Moments  # expected, under `mixture`
    log_df: Array | None
    frame: Frame
    bound: Bound | None = None
    charge: float = 0.0
    starts: Starts | None = None

    @property
    def is_bounded(self) -> Bool[Array, "K d"]:
        """Mark the variances that rest on the bound."""
        if self.bound is None:
            return np.zeros(self.moments.means.shape, bool)
        return self.bound.shortfall(self.moments) > 0

    @property
    def merit(self) -> float:
        """The log-likelihood by which runs are compared."""
        return self.log_likelihood - self.charge

    @property
    def secure(self) -> float:
        """The log-likelihood, less any charge but with no credit: what a rival has to pass."""
        return min(self.log_likelihood, self.merit)

    def rank(self) -> tuple[int, float]:
        """Order runs best first: sound ones by merit, then doubtful, then collapsed."""
        if self.flaw is None:
            return 0, -self.merit
        return (2 if self.flaw.fatal else 1), -self.merit

    def carried_on(self, effort: Effort, to_beat: float = -np.inf) -> RunPlan:
        """Plan more passes from here."""
        return RunPlan(
            self.structure,
            self.moments,
            effort,
            to_beat,
            self.frame,
            self.log_df,
            self.bound,
            self.n_iter,
        )

    def on_all_rows(self, effort: Effort, to_beat: float = -np.inf) -> RunPlan:
        """Plan a run from the parameters found on a sample, whose own moments may be singular."""
        scatters = self.mixture.sigma.scatter().times(self.moments.counts)
        start = self.moments._replace(scatters=scatters)
        return self.carried_on(effort, to_beat)._replace(start=start, n_iter=0)


class RunPlan(NamedTuple):
    """A run to make, from the moments `start`.

    Attributes
    ----------
    to_beat
        A run that falls short of this log-likelihood stops early, and is marked as `BEATEN`.
    frame, log_df, bound, n_iter
        Where an earlier run left off, if this one carries it on.
    faithful
        Whether to extrapolate only near the end, so as to find plain EM's own maximum.
    """

    structure: Structure
    start: Moments
    effort: Effort = Effort()
    to_beat: float = -np.inf
    frame: Frame | None = None
    log_df: Array | None = None
    bound: Bound | None = None
    n_iter: int = 0
    faithful: bool = False

    @property
    def n_components(self) -> int:
        """K."""
        return len(self.start.counts)

    @property
    def extrapolate_below(self) -> float:
        """As in `em.Settings`."""
        if self.effort.tol == 0:
            return 0.0
        return _NEAR_THE_END if self.faithful else np.inf


def is_same(one: Run, other: Run) -> bool:
    """Whether two runs are at one maximum."""
    n = one.moments.counts.sum()
    if not abs(one.log_likelihood - other.log_likelihood) < _SAME_LIKELIHOOD * n:
        return False
    gaps = np.sort(one.moments.counts) - np.sort(other.moments.counts)
    if not np.abs(gaps).max() < _SAME_SIZE * n:
        return False
    # Mirror images tie in both, so each mean must also be within an sd of one of the other's.
    squares = (one.moments.means[:, None] - other.moments.means) ** 2
    return bool((squares <= one.mixture.variances[:, None]).all(-1).any(-1).all())


def distinct_runs(runs: list[Run]) -> list[Run]:
    """Return the first run at each maximum."""
    distinct: list[Run] = []
    for run in runs:
        if not any(is_same(run, other) for other in distinct):
            distinct.append(run)
    return distinct
