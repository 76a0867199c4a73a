"""Whether the chains can be trusted, by ArviZ's rank-normalised R-hat and effective size."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from bayesgda.backend.arrays import Array, move_axis
from bayesgda.backend.locks import IMPORT_LOCK
from bayesgda.posterior.target import Chains

MAX_R_HAT, MIN_ESS = 1.01, 400  # as Vehtari, Gelman, Simpson, Carpenter and Bürkner (2021) advise
_FEWEST_DRAWS = 8  # a chain must split into halves that split again
_DISAGREEING, _STEADY = 1.1, 1.05  # R-hat between chains, and between the halves of each
_N_SUSPECTS = 4  # parameters that each screen passes on to ArviZ
_N_BATCHES = 20  # of a chain, whose means show slow mixing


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


def diagnose(chains: Chains, extra: list[Array] | None = None) -> Diagnostics:
    """Judge relabelled chains, along with any `extra` traces of shape (chain, draw)."""
    draws, stats = chains.draws, chains.stats
    n_divergent = int(np.sum(stats.get("diverging", 0)))
    if draws.shape[1] < _FEWEST_DRAWS:
        return Diagnostics(np.inf, 0.0, n_divergent, separate_modes=False)
    _, _, covariances = draws.sigma.scatter().entries()
    watched = [draws.weights, draws.means, covariances, draws.df, stats.get("log_likelihood")]
    traces = [trace.reshape(*draws.shape, -1) for trace in watched if trace is not None]
    groups = [np.concatenate(traces, axis=2), *(trace[..., None] for trace in extra or [])]
    verdicts = list(map(_judge, groups))
    worst = max(verdicts, key=lambda verdict: verdict.r_hat)
    return worst._replace(ess=min(verdict.ess for verdict in verdicts), n_divergent=n_divergent)


def r_hat(traces: Float[Array, "P chain draw"]) -> Float[Array, " P"]:
    """Return each trace's R-hat; a single chain is compared with itself, half against half."""
    with IMPORT_LOCK:
        from arviz_stats.base import array_stats

    return array_stats.rhat(traces if traces.shape[1] > 1 else _halves(traces[:, 0]))


def _halves(chains: Float[Array, "n draw"]) -> Float[Array, "n 2 half"]:
    n_draws = chains.shape[1]
    return chains[:, : n_draws - n_draws % 2].reshape(len(chains), 2, -1)


def _judge(traces: Float[Array, "chain draw P"]) -> Diagnostics:
    with IMPORT_LOCK:
        from arviz_stats.base import array_stats

    varying = traces[..., np.ptp(traces, axis=(0, 1)) > 0]
    if not varying.size:
        return Diagnostics(1.0, np.inf, n_divergent=0, separate_modes=False)
    suspects = move_axis(varying[..., _suspects(varying)], 2, 0)
    with np.errstate(all="ignore"):
        r_hats = np.nan_to_num(r_hat(suspects), nan=1.0)
        ess = float(np.nanmin(array_stats.ess(suspects)))
        separate_modes = False
        if r_hats.max() > _DISAGREEING:
            each_chain = array_stats.rhat(_halves(suspects[r_hats.argmax()]))
            separate_modes = bool(np.median(np.nan_to_num(each_chain, nan=np.inf)) < _STEADY)
    return Diagnostics(float(r_hats.max()), ess, n_divergent=0, separate_modes=separate_modes)


def _suspects(traces: Float[Array, "chain draw P"]) -> Int[Array, " suspects"]:
    """Pick by batch means the parameters to rank, as ranking all takes longer than sampling."""
    n_chains, n_draws, n_parameters = traces.shape
    z = (traces - traces.mean((0, 1))) / traces.std((0, 1))
    suspects = []
    # Chains that disagree in location, that mix slowly, and that disagree in spread.
    for values, n_batches in (z, 2), (z, min(_N_BATCHES, n_draws)), (np.abs(z), 2):
        batches = values[:, : n_draws - n_draws % n_batches]
        between = batches.reshape(n_chains * n_batches, -1, n_parameters).mean(1).var(0)
        share = between / np.maximum(values.var((0, 1)), np.finfo(float).tiny)
        suspects.append(np.argsort(-share)[:_N_SUSPECTS])
    return np.unique(np.concatenate(suspects))
