"""The row that EM adds to each component before sampling, so that an estimate always exists.

Priors take their scales from that estimate, so the row must be no wider than the components are.
"""

from __future__ import annotations

import numpy as np

from bayesgda.core.covariance import Covariance
from bayesgda.core.moments import Moments
from bayesgda.core.scatter import Scatter
from bayesgda.mle.plans import Effort, Run
from bayesgda.mle.pooling import pooled_covariance
from bayesgda.mle.problem import Problem
from bayesgda.mle.runs import make_runs
from bayesgda.mle.starts import Partition
from bayesgda.priors.scales import within_variances

_TOO_WIDE = 2.0  # times the components' variance, in some direction
_NEGLIGIBLE = 0.01  # of the components' scatter
_MOST_ROUNDS = 20  # each of which divides the excess by about the rows in a component


def guess_pseudo_row(problem: Problem, partitions: list[Partition], size: int) -> None:
    """Set it to the covariance within the tightest of some partitions of the sample."""
    moments = [problem.start_rows(each).moments(each, size, problem.layout) for each in partitions]
    guesses = [_covariance(problem, each) for each in moments]
    problem.pseudo_row = min(guesses, key=lambda guess: Covariance.of(guess).log_determinants[0])


def narrow_pseudo_row(problem: Problem, run: Run, effort: Effort) -> bool:
    """Narrow it to the covariance within a run's components; return whether it was too wide.

    A guess is widened by outliers, by gaps filled with means and by clusters that it missed. EM
    allows for all three, so the two are updated in turn.
    """
    for n_rounds in range(_MOST_ROUNDS):
        assert problem.pseudo_row is not None
        within = _covariance(problem, run.moments)
        excess = Covariance.of(within).largest_ratio(problem.pseudo_row)[0]
        if not excess > max(_TOO_WIDE, _NEGLIGIBLE * run.moments.counts.mean()):
            return n_rounds > 0
        problem.pseudo_row = within
        (run,) = make_runs(problem, [run.carried_on(effort)], on_sample=True)
    return True


def _covariance(problem: Problem, moments: Moments) -> Scatter:
    variances = np.maximum(within_variances(moments), problem.floors.marginal)
    rows = problem.sample
    complete_share = np.average(~np.isnan(rows.X).any(1), weights=rows.counts)
    return pooled_covariance(moments, variances, complete_share)
