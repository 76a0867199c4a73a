"""Draws of a new row's scores, from the posterior given the data and that row too."""

from __future__ import annotations

from typing import NamedTuple, Protocol

import numpy as np
from jaxtyping import Float, Int

from bayesgda.backend.arrays import Array, diagonal
from bayesgda.backend.random import chi_square, dirichlet
from bayesgda.backend.trees import take
from bayesgda.core.bayes_rule import normalise
from bayesgda.core.classes import class_prior_ratios
from bayesgda.core.mixture import Mixture
from bayesgda.core.scoring import score_rows
from bayesgda.posterior.exact import ConjugateMixture


class ClassShares(NamedTuple):
    """The class that each component counts towards, and any shares that the classes must have."""

    groups: Int[Array, " K"]
    class_prior: Float[Array, " classes"] | None

    def apply(self, weights: Float[Array, "*batch K"]) -> Float[Array, "*batch K"]:
        """Give the classes those shares, in every draw."""
        return weights * class_prior_ratios(weights, self.groups, self.class_prior)


class GivenRow(Protocol):
    """A source of weighted draws, for rows with the same observed columns."""

    def draw(self, X: Float[Array, "B m"]) -> tuple[Float[Array, "K B S"], Float[Array, "B S"]]:
        """Return ``log p(x, k | theta)``, and the log-weights of the draws."""


class _StackScores:
    """Scores under a stack (S, K) of mixtures. For a row of gaps, only the weights count."""

    def __init__(self, stacked: Mixture) -> None:
        self.weights = stacked.weights
        self.density = stacked.density() if stacked.n_features else None

    def __call__(self, X: Float[Array, "B m"]) -> Float[Array, "S K B"]:
        if self.density is None:
            with np.errstate(divide="ignore"):
                return np.log(self.weights)[..., None] + np.zeros(len(X))
        return score_rows(self.density, X).log_joint.reshape(*self.weights.shape, -1)


class Reweighted:
    """Posterior draws weighted by ``p(x | theta)``, where there is no conjugate form."""

    def __init__(self, draws: Mixture, columns: Int[Array, " m"], shares: ClassShares) -> None:
        draws = draws.replace(weights=shares.apply(draws.weights))
        seen = (
            draws.marginal(columns) if len(columns) else draws.replace(means=draws.means[..., :0])
        )
        self.scores = _StackScores(seen)

    def draw(self, X: Array) -> tuple[Array, Array]:
        log_joint = self.scores(X).transpose(1, 2, 0)
        return log_joint, normalise(log_joint)[1]


class ExactGivenRow:
    """Exact draws: one of the conjugates and a component k, then theta given (x, k) too.

    In a conjugate's whitened coordinates, adding the row changes the scale from I to ``I + v v'``.
    So one set of Bartlett factors serves all rows, and no matrix is factorised for a row.
    Arrays are (conjugates, replicates, K, d, B). With a finite `row_df`, the same draws score the
    row as a Student-t, which is an approximation.
    """

    def __init__(
        self,
        mixture: ConjugateMixture,
        columns: Int[Array, " m"],
        shares: ClassShares,
        n_replicates: int,
        rng: np.random.Generator,
        row_df: float = np.inf,
    ) -> None:
        conjugates, self.row_df = mixture.conjugates.marginal(columns), row_df
        predictive = conjugates.predictive(row_df)
        weights = shares.apply(predictive.weights) * mixture.shares[:, None]
        self.scores = _StackScores(predictive.replace(weights=weights))

        self.own = own = take(conjugates, np.s_[:, None])
        size, K, d = (len(mixture.shares), n_replicates), own.n_components, len(columns)
        scale = own.root()
        self.whiten, self.log_det = scale.whitener(), -scale.log_determinants[..., None] / 2
        self._draw_bartlett(size, rng)
        self.noise = rng.standard_normal((*size, K, d, 1))
        # Evenly spread, so that the replicates choose each component in proportion.
        self.levels = (
            np.arange(n_replicates)[:, None, None] + rng.random((*size, 1, 1))
        ) / n_replicates

        # The weights given one more row in component k, for each k: (conjugates, replicates, K, k).
        counts = own.location.concentration[..., None, :] + np.eye(K) + np.zeros((*size, 1, 1))
        drawn = shares.apply(dirichlet(rng, counts)).mT
        self.log_weights = np.log(np.maximum(drawn, np.finfo(float).tiny))

    def _draw_bartlett(self, size: tuple[int, int], rng: np.random.Generator) -> None:
        """Draw the factors twice over: without the new row, and with the df that it adds."""
        own, d = self.own, self.own.n_features
        bartlett = own.bartlett(rng, size)
        without = diagonal(bartlett) if own.form == "full" else bartlett
        gained = chi_square(rng, np.full(without.shape, float(max(own.df_per_row, 1))))
        self.pivots = np.stack([without, np.sqrt(without**2 + gained)])[..., None]
        self.log_pivots = np.log(self.pivots).sum(-2) * own.df_per_row
        if own.form == "full":
            # By component, for one matrix product: (2, conjugates, K, replicates, d, d).
            self.roots = np.array([bartlett.swapaxes(1, 2)] * 2, order="C")
            self.roots[..., range(d), range(d)] = self.pivots[..., 0].swapaxes(2, 3)

    def draw(self, X: Array) -> tuple[Array, Array]:
        own, K = self.own, self.own.n_components
        proba, log_evidence = normalise(self.scores(X).swapaxes(0, 1))
        cumulative = proba.swapaxes(0, 1).cumsum(1)[:, None, :-1]
        chosen = np.sum(cumulative < self.levels, axis=2, keepdims=True)
        is_chosen = chosen == np.arange(K)[:, None]

        gaps = self.whiten(X.T - own.location.mean[..., None])
        if own.form == "full" and not own.shared:
            distances, log_growth = self._unrelated(gaps, is_chosen)
        else:
            distances, log_growth = self._general(gaps, is_chosen)
        if self.row_df < np.inf:
            distances = (self.row_df + X.shape[1]) * np.log1p(distances / self.row_df)
        without, with_row = self.log_pivots
        log_det = np.where(is_chosen | own.shared, with_row, without) + self.log_det
        log_joint = np.take_along_axis(self.log_weights, chosen, -1) + log_det
        log_joint = (log_joint - (distances + log_growth) / 2).reshape(-1, K, len(X))
        return log_joint.transpose(1, 2, 0), np.repeat(log_evidence.T, chosen.shape[1], axis=1)

    def _general(self, gaps: Array, is_chosen: Array) -> tuple[Array, Array]:
        """Return the squared distances to the drawn means, and ``log|I + v v'|``.

        Full covariances come here only if shared.
        """
        own, is_chosen = self.own, is_chosen[:, :, :, None]
        strength = own.location.strength[..., None, None]
        kept = strength / (strength + 1)  # of its gap, once the mean has moved towards the row
        v, z = gaps * (is_chosen * np.sqrt(kept)), gaps * np.where(is_chosen, kept, 1.0)
        if own.shared:
            v = v.sum(2, keepdims=True)
        growth = 1 + (v**2 if own.form == "diagonal" else _dot(v, v)[..., None, :])
        if own.form == "full":
            along_v = _dot(v, z)[..., None, :] / (growth + np.sqrt(growth))
            z -= v * along_v
            z = self.roots[1].swapaxes(1, 2) @ z
        else:
            without, with_row = self.pivots
            pivots = with_row if own.shared else np.where(is_chosen, with_row, without)
            z *= pivots / np.sqrt(growth)
        z -= self.noise / np.sqrt(strength + is_chosen)
        return _dot(z, z), np.log(growth).sum(-2) * own.df_per_row

    def _unrelated(self, gaps: Array, is_chosen: Array) -> tuple[Array, Array]:
        """Do as `_general` for unrelated full covariances, where v lies along the row's own gap.

        The row then only shortens its gap, so all replicates take one matrix product.
        """
        strength = self.own.location.strength[..., None]
        kept = strength / (strength + 1)
        growth = 1 + kept * _dot(gaps, gaps)

        def distances(roots: Array, gaps: Array, strength: Array) -> Array:
            (n_conjugates, K, n_replicates, d, _), B = roots.shape, gaps.shape[-1]
            z = roots.reshape(n_conjugates, K, n_replicates * d, d) @ gaps[:, 0]
            z = z.reshape(n_conjugates, K, n_replicates, d, B).swapaxes(1, 2)
            z -= self.noise / np.sqrt(strength)[..., None]
            return _dot(z, z)

        without = distances(self.roots[0], gaps, strength)
        with_row = distances(
            self.roots[1], gaps * (kept / np.sqrt(growth))[..., None, :], strength + 1
        )
        return np.where(is_chosen, with_row, without), is_chosen * np.log(growth)


def _dot(a: Array, b: Array) -> Array:
    return np.einsum("...db,...db->...b", a, b)
