"""What the samplers share: the posterior they aim at, and the loop that runs their chains."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np

from bayesgda.core.arrays import Array, stack, take
from bayesgda.core.mixture import Mixture
from bayesgda.core.moments import Moments
from bayesgda.core.rows import Rows
from bayesgda.core.threads import map_threads
from bayesgda.inference.conjugate import Conjugate, Sites
from bayesgda.inference.progress import progress_bar

Prior: TypeAlias = Any  # Conjugate, Structured, Hierarchical or UserPrior

DF_SHAPE, DF_RATE = 2.0, 0.1  # the gamma prior on Student-t degrees of freedom


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Target:
    """A prior and what was observed."""

    prior: Prior
    evidence: Moments | tuple[Rows, ...]  # moments suffice when nothing is latent
    owners: Array  # (K,) the class of each component
    df: Array = None  # of Student-t components: their value, or where to start
    log_size_prior: Array = None  # (K,) the log-probability of 1 to K components, if unknown
    estimate_df: bool = field(default=False, metadata={"static": True})


class Start(NamedTuple):
    """Where a chain begins: a point estimate, and the moments expected under it."""

    mixture: Mixture
    moments: Moments


class Chains(NamedTuple):
    """A sampler's output, with leading axes (chain, draw) throughout."""

    draws: Mixture
    conditionals: Conjugate | None  # the distribution each draw came from, where that is known
    counts: Array  # (K,) the rows in each component, where labels were drawn
    sites: Sites | None  # the model's own variables, where `draws` does not determine them
    stats: dict[str, Array]


def batch_size(n_components: int, n_features: int) -> int:
    """Return the most draws that one compiled call returns."""
    return int(np.clip(2**21 // (n_components * n_features**2), 1, 250))


def run_chains(
    advance: Callable[[Any, int], tuple[Any, Chains]],
    states: list[Any],
    n_warmup: int,
    n_draws: int,
    per_call: int,
) -> tuple[list[Any], Chains]:
    """Advance all chains on all cores, a batch at a time, so that Ctrl-C is never far away."""
    kept = []
    with progress_bar(n_warmup + n_draws, "Sampling", "draw") as bar:
        for total, keep in (n_warmup, False), (n_draws, True):
            for done in range(0, total, per_call):
                n = min(per_call, total - done)
                results = map_threads(lambda state, n=n: advance(state, n), states)  # type: ignore
                states = [state for state, _ in results]
                if keep:
                    kept.append(stack([take(batch, slice(n)) for _, batch in results]))
                bar.update(n)
    return states, jax.tree.map(lambda *parts: np.concatenate(parts, axis=1), *kept)
