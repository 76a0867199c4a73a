"""Whether the chains can be trusted, by ArviZ's rank-normalised R-hat and effective size."""

from typing import NamedTuple

import numpy as np

from bayesgda.core.arrays import Array
from bayesgda.inference.target import Chains

MAX_R_HAT, MIN_ESS = 1.01, 400
_N_SUSPECTS = 4


class Diagnostics(NamedTuple):
    """The worst figures over the weights, means, covariances and log-likelihood.

    Attributes
    ----------
    r_hat, ess : float
        The largest R-hat, and the smallest bulk effective sample size.
    n_divergent : int
    separate_modes : bool
        Whether the chains are each steady but disagree with one another.
    """

    r_hat: float
    ess: float
    n_divergent: int
    separate_modes: bool

    def __repr__(self) -> str:
        return (
            f"Diagnostics(r_hat={self.r_hat:.3f}, ess={self.ess:.0f},"
            f" n_divergent={self.n_divergent}, separate_modes={self.separate_modes})"
        )

    @property
    def is_mixed(self) -> bool:
        """Whether R-hat and the effective size pass."""
        return self.r_hat < MAX_R_HAT and self.ess > MIN_ESS


def diagnose(chains: Chains, extra: dict[str, Array] | None = None) -> Diagnostics:
    """Judge relabelled chains, along with any `extra` traces of shape (chain, draw)."""
    draws, stats = chains.draws, chains.stats
    n_divergent = int(np.sum(stats.get("diverging", 0)))
    if draws.weights.shape[1] < 8:
        return Diagnostics(np.inf, 0.0, n_divergent, False)
    upper = np.triu_indices(draws.n_features)
    spreads = draws.factor if draws.is_diagonal else draws.covariances[..., *upper]
    watched = [draws.weights, draws.means, spreads, draws.df, stats.get("log_likelihood")]
    traces = [t.reshape(*t.shape[:2], -1) for t in watched if t is not None]
    groups = [np.concatenate(traces, axis=2), *(t[..., None] for t in (extra or {}).values())]
    r_hats, sizes, steady = zip(*map(_judge, groups), strict=True)
    worst = int(np.argmax(r_hats))
    return Diagnostics(
        r_hats[worst], min(sizes), n_divergent, r_hats[worst] > 1.1 and steady[worst]
    )


def _judge(traces: Array) -> tuple[float, float, bool]:
    from arviz_stats.base import array_stats

    n_chains, n_draws, _ = traces.shape
    traces = traces[..., np.ptp(traces, axis=(0, 1)) > 0]
    if not traces.size:
        return 1.0, np.inf, True
    # Ranking every parameter would take longer than sampling, so batch means pick the suspects.
    z = (traces - traces.mean((0, 1))) / traces.std((0, 1))
    suspects: set[int] = set()
    for values, n_batches in (z, 2), (z, min(20, n_draws)), (np.abs(z), 2):
        batches = values[:, : n_draws - n_draws % n_batches]
        between = batches.reshape(n_chains * n_batches, -1, z.shape[2]).mean(1).var(0)
        suspects.update(np.argsort(-between / (values.var((0, 1)) + 1e-300))[:_N_SUSPECTS])
    traces = np.moveaxis(traces[..., sorted(suspects)], 2, 0)
    halves = traces[..., : n_draws - n_draws % 2].reshape(len(traces), n_chains, 2, -1)
    with np.errstate(all="ignore"):
        r_hats = np.nan_to_num(array_stats.rhat(traces if n_chains > 1 else halves[:, 0]), nan=1.0)
        steady = (
            r_hats.max() > 1.1 and np.nanmedian(array_stats.rhat(halves[r_hats.argmax()])) < 1.05
        )
        return float(r_hats.max()), float(np.nanmin(array_stats.ess(traces))), bool(steady)
