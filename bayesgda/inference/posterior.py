"""A fitted posterior, in the one shape that predictions and reports read."""

from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import jax
import numpy as np

from bayesgda.core.arrays import Array, require_memory, stack, take
from bayesgda.core.mixture import Mixture
from bayesgda.inference.conjugate import Conjugate
from bayesgda.inference.diagnostics import Diagnostics
from bayesgda.inference.target import Chains, Prior

T = TypeVar("T")

N_AVERAGED = 1000  # draws behind a sampled fit's predictions


class Atoms(NamedTuple):
    """Conjugate distributions, stacked on a first axis, and their shares of a posterior."""

    conjugates: Conjugate
    shares: Array


@dataclass(frozen=True)
class Posterior:
    """The posterior over one model's parameters.

    Attributes
    ----------
    priors, shares
        The candidate priors, usually one, and the fixed weight of each one's posterior.
    atoms
        The posterior as a mixture of conjugate ones: exact, or a Gibbs sampler's conditionals.
        Empty where there is no such form.
    is_exact
        Whether `atoms` is the posterior itself.
    chains
        What a sampler drew. Without one, `draws` makes them from `atoms` when asked.
    averaged
        If the number of components is unknown, the predictive over all its values; everything
        else is then conditional on the modal number of clusters.
    sizes
        With `averaged`: the number of components, and of occupied ones, (2, chain, draw).
    """

    method: str
    priors: list[Prior]
    shares: Array
    atoms: list[Atoms]
    is_exact: bool
    shape: tuple[int, int]  # (chains, draws)
    seed: int
    chains: Chains | None = None
    diagnostics: Diagnostics | None = None
    averaged: Mixture | None = None
    sizes: Array = None

    def predictive(self) -> Mixture:
        """Return the distribution of a new row: a stack (S, K) whose weights sum to 1 overall."""
        if not self.atoms:
            return average(spread_out(self.draws(), N_AVERAGED))
        parts = [(atoms.conjugates.predictive(), atoms.shares) for atoms in self.atoms]
        return join([part.replace(weights=part.weights * s[:, None]) for part, s in parts])

    def mean(self) -> Mixture:
        """Return the mixture whose parameters are the posterior means."""
        df = None
        if self.is_exact:
            if min(atoms.conjugates.tail_df.min() for atoms in self.atoms) <= 2:
                raise ValueError(
                    "The posterior covariance has no finite mean: for every class, the prior's df"
                    " plus the class's rows must exceed d + 1."
                )
            parts = [
                (a.shares, c.expected_weights(), c.mean, c.expected_covariances())
                for a in self.atoms
                for c in [a.conjugates]
            ]
            shares, *values = join(parts)
            weights, means, covariances = (np.tensordot(shares, value, 1) for value in values)
        else:
            draws = self.draws()
            values = [draws.weights, draws.means, draws.covariances, draws.df]
            weights, means, covariances, df = jax.tree.map(lambda v: v.mean((0, 1)), values)
        return Mixture.from_factor(weights, means, np.linalg.cholesky(covariances), df)

    def sampled(self, shape: tuple[int, int] | None = None) -> Chains:
        """Return the chains. An exact posterior draws them now, the same ones every time."""
        if self.chains is not None:
            return self.chains
        # Atoms are grouped by sharing, in the order that `exact_atoms` gave them.
        order = np.argsort([prior.shared for prior in self.priors], kind="stable").argsort()
        each = [take(a.conjugates, i) for a in self.atoms for i in range(len(a.shares))]
        rng = np.random.default_rng(self.seed)
        return draw_candidates([each[i] for i in order], self.shares, shape or self.shape, rng)

    def draws(self) -> Mixture:
        """Return the parameters' draws, with leading axes (chain, draw)."""
        return self.sampled().draws

    def often_empty(self, n_rows: float) -> Array:
        """Mark the components, (K,), that some chain keeps finding without rows."""
        chains = self.sampled()
        if chains.counts is not None:
            return ((chains.counts < 0.5).mean(1) > 0.05).any(0)
        # With the labels summed out, the weights less their prior pseudo-rows tell the same.
        pseudo_rows = getattr(self.priors[0], "concentration", np.ones(chains.draws.n_components))
        return (chains.draws.weights.mean(1) * (n_rows + pseudo_rows.sum()) - pseudo_rows < 1).any(
            0
        )

    def few_draws(self, n: int) -> Mixture:
        """Return `n` draws on one leading axis, without making all of them."""
        draws = spread_out(self.sampled((1, n)).draws, n)
        return take(draws, np.arange(n) % len(draws.weights))


def exact_atoms(posteriors: list[Conjugate], shares: Array) -> list[Atoms]:
    """Stack the candidates' posteriors, those with a shared covariance apart from the others."""
    groups = [[i for i, p in enumerate(posteriors) if p.shared == flag] for flag in (False, True)]
    return [
        Atoms(stack([posteriors[i] for i in group]), shares[group]) for group in groups if group
    ]


def draw_candidates(
    candidates: list[Conjugate], shares: Array, shape: tuple[int, int], rng: np.random.Generator
) -> Chains:
    """Draw independently from a mixture of conjugate distributions."""
    require_draws(shape, *candidates[0].mean.shape)
    picks = rng.choice(len(shares), shape, p=shares)
    counts = np.bincount(picks.ravel(), minlength=len(shares))
    draws = join([c.draw(rng, (int(n),)) for c, n in zip(candidates, counts, strict=True)])
    position = picks.ravel().argsort(kind="stable").argsort().reshape(shape)
    return Chains(take(draws, position), None, None, None, {"candidate": picks})


def require_draws(shape: tuple[int, int], n_components: int, n_features: int) -> None:
    """Refuse more draws than the memory limit allows."""
    what = "The draws of the covariances, which fewer n_draws or features would shrink,"
    require_memory(what, shape[0] * shape[1], n_components, n_features, n_features)


def join(trees: list[T]) -> T:
    """Concatenate like pytrees along their first axis."""
    return jax.tree.map(lambda *leaves: np.concatenate(leaves), *trees)


def pool_chains(tree: T) -> T:
    """Merge the chain and draw axes."""
    return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), tree)


def spread_out(tree: T, n: int) -> T:
    """Return up to `n` evenly spaced draws from all chains, on one leading axis."""
    n_chains, n_draws = jax.tree.leaves(tree)[0].shape[:2]
    total = n_chains * n_draws
    return take(tree, np.divmod(np.linspace(0, total - 1, min(n, total)).astype(int), n_draws))


def average(stacked: Mixture) -> Mixture:
    """Rescale the weights of a stack of mixtures to sum to 1 overall."""
    return stacked.replace(weights=stacked.weights / stacked.weights.sum())
