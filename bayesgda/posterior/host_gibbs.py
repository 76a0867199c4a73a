"""The Gibbs sampler in NumPy, for moments alone, where compiling would take longer than sampling.

All chains advance together, on a leading axis.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import reduce
from operator import add
from typing import NamedTuple

import numpy as np

from bayesgda.backend.progress import progress_bar
from bayesgda.backend.random import dirichlet
from bayesgda.backend.threads import serial_blas
from bayesgda.backend.trees import stack
from bayesgda.core.covariance import Covariance
from bayesgda.core.draws import Draws
from bayesgda.core.mixture import Mixture
from bayesgda.core.moments import Moments
from bayesgda.posterior.target import Chains, n_cells, require_draws
from bayesgda.priors.conjugate import Conjugate
from bayesgda.priors.protocol import PriorModel, Sites
from bayesgda.priors.scales import within_variances

WARMUP = 25  # sweeps, which are nearly independent
_N_AVERAGED = 400, 25  # conditionals behind the posterior mean: the most, and the fewest,
_AVERAGED_CELLS = 2**24  # where the most would hold more numbers than this
_N_PARALLEL = 4  # chains among which they are shared, if there are enough


class HostSampler(NamedTuple):
    """A prior whose `steps_on_host`, the moments of complete, labelled rows, and a seed."""

    prior: PriorModel
    moments: Moments
    n_warmup: int
    seed: int

    def sample(self, n_chains: int, n_draws: int, n_conditionals: int = 0) -> Chains:
        """Return chains. Their `conditionals` are only about that many, evenly spaced."""
        require_draws((n_chains, n_draws), n_cells(self._start()))
        rng, shape = np.random.default_rng(self.seed), (n_chains, n_draws)
        sites: Sites = {}
        conditionals, spacing = [], max(n_chains * n_draws // max(n_conditionals, 1), 1)
        for draw, (variables, conditional) in enumerate(self._sweeps(n_chains, n_draws, rng)):
            for name, values in variables.items():
                if not draw:
                    sites[name] = np.empty((*shape, *values.shape[1:]))
                sites[name][:, draw] = values
            if n_conditionals and draw % spacing == 0:
                conditionals.append(conditional.broadcast())
        concentration = self.prior.concentration + self.moments.counts
        sites["weights"] = dirichlet(rng, concentration + np.zeros((*shape, 1)))
        draws = Draws.of(sites["weights"], sites["means"], self.prior.covariance(sites))
        stats: Sites = {"candidate": np.zeros(shape, int)}
        return Chains(draws, stats, stack(conditionals) if conditionals else None, sites=sites)

    def mean(self) -> Mixture:
        """Return the posterior mean under a vague prior on the means, without keeping any draws.

        The covariances average their conditional means, which vary far less than draws do. The
        default prior moves a mean by under a hundredth of its sd, less than 4,000 draws would show.
        """
        most, fewest = _N_AVERAGED
        n = int(np.clip(_AVERAGED_CELLS // n_cells(self._start()), fewest, most))
        n_chains = min(_N_PARALLEL, n // fewest)
        # A seed of its own makes it the same for every fit, as a closed form would be.
        sweeps = self._sweeps(n_chains, n // n_chains, np.random.default_rng(0))
        total = reduce(add, (conditional.expected_covariances() for _, conditional in sweeps))
        average = type(total)(total.values.mean(0) / (n // n_chains))
        concentration = self.prior.concentration + self.moments.counts
        sigma = Covariance.of(average, len(concentration))
        return Mixture.of(concentration / concentration.sum(), self.moments.means, sigma)

    def _start(self) -> Mixture:
        moments = self.moments.steadied(within_variances(self.moments))
        counts = moments.counts.sum(keepdims=True) if moments.is_pooled else moments.counts
        sigma = Covariance.of(moments.scatters.over(counts), len(moments.counts))
        return Mixture.of(moments.counts / moments.counts.sum(), moments.means, sigma)

    def _sweeps(
        self, n_chains: int, n: int, rng: np.random.Generator
    ) -> Iterator[tuple[Sites, Conjugate]]:
        """Yield `n` sweeps after the warm-up, each with the distribution that it came from."""
        sites, total = stack([self.prior.variables(self._start())] * n_chains), self.n_warmup + n
        with serial_blas(), progress_bar(total, "Sampling", "draw") as bar:
            for sweep in range(total):
                sites, conditional = self.prior.gibbs_step(sites, self.moments, rng)
                assert conditional is not None
                if sweep >= self.n_warmup:
                    yield sites, conditional
                bar.update()
