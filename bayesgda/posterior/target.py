"""What the samplers share: the posterior they aim at, and the loop that runs their chains."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, TypeVar

import jax
import numpy as np
from jaxtyping import Float, Int

from bayesgda.backend.arrays import Array, Scalar
from bayesgda.backend.errors import require_memory
from bayesgda.backend.progress import progress_bar
from bayesgda.backend.threads import map_threads
from bayesgda.backend.trees import concatenate, stack, static, take
from bayesgda.core.draws import Draws
from bayesgda.core.mixture import Mixture
from bayesgda.core.moments import Moments
from bayesgda.core.rows import Rows
from bayesgda.priors.conjugate import Conjugate
from bayesgda.priors.protocol import PriorModel, Sites

State = TypeVar("State")

_BATCH_CELLS = 2**21  # numbers in the covariances that one compiled call returns
_MOST_DRAWS = 250  # from one call, whose own cost is then negligible


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Target:
    """A prior and what was observed.

    Attributes
    ----------
    observed
        The rows or, when nothing is latent, only their moments.
    df : optional
        Of Student-t components: their value or, if `estimates_df`, where to start.
    log_size_prior : optional
        The log-probability of 1 to K components, if their number is unknown.
    patterns : optional
        Clusters that the sampler may then propose, as in `births`. The posterior ignores them.
    """

    prior: PriorModel
    observed: Moments | tuple[Rows, ...]
    component_class: Int[Array, " K"]
    df: Scalar | None = None
    log_size_prior: Float[Array, " K"] | None = None
    estimates_df: bool = static(default=False)
    patterns: Float[Array, "patterns n"] | None = None

    @property
    def rows(self) -> tuple[Rows, ...]:
        """The groups of rows, of which there are none if moments suffice."""
        return () if isinstance(self.observed, Moments) else self.observed

    @property
    def has_closed_form(self) -> bool:
        """Whether the posterior is conjugate, with nothing latent."""
        return not self.rows and self.prior.closed_form() is not None


class Start(NamedTuple):
    """Where a chain begins: a point estimate, and the moments expected under it."""

    mixture: Mixture
    moments: Moments
    log_likelihood: float = 0.0  # by which to compare several starts

    def select(self, components: Int[Array, " K"]) -> Start:
        """Return the start with its components in another order."""
        return Start(
            self.mixture.select(components), self.moments.select(components), self.log_likelihood
        )


class Chains(NamedTuple):
    """A sampler's output, with leading axes (chain, draw) throughout.

    Attributes
    ----------
    conditionals : optional
        The conjugate distribution that each draw came from, where that is known.
    counts : optional
        The rows in each component, where labels were drawn.
    sites : optional
        The prior's own variables, where `draws` does not determine them.
    """

    draws: Draws
    stats: dict[str, Array]
    conditionals: Conjugate | None = None
    counts: Float[Array, "*batch K"] | None = None
    sites: Sites | None = None


def batch_size(n_cells: int) -> int:
    """Return the most draws that one compiled call returns, given the numbers in one draw."""
    return int(np.clip(_BATCH_CELLS // n_cells, 1, _MOST_DRAWS))


def n_cells(mixture: Mixture) -> int:
    """Return the numbers in the largest of a mixture's arrays."""
    return max(mixture.means.size, mixture.sigma.root.size)


def require_draws(shape: tuple[int, int], cells: int) -> None:
    """Refuse more draws, of so many numbers each, than the memory limit allows."""
    what = "The draws of the covariances, which fewer n_draws or features would shrink,"
    require_memory(what, shape[0] * shape[1], cells)


def run_chains(
    advance: Callable[[int, State], tuple[State, Chains]],
    states: list[State],
    n_warmup: int,
    n_draws: int,
    per_call: int,
) -> tuple[list[State], Chains]:
    """Advance all chains on all cores, a batch at a time, so that Ctrl-C is never far away.

    ``advance(n, state)`` returns the next state and a batch, of which the first n draws count.
    """
    kept = []
    with progress_bar(n_warmup + n_draws, "Sampling", "draw") as bar:
        for total, is_kept in (n_warmup, False), (n_draws, True):
            for done in range(0, total, per_call):
                n = min(per_call, total - done)
                results = map_threads(partial(advance, n), states)
                states = [state for state, _ in results]
                if is_kept:
                    kept.append(stack([take(batch, slice(n)) for _, batch in results]))
                bar.update(n)
    return states, concatenate(kept, axis=1)
