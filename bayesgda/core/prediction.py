"""Bayes' rule, densities and imputation from a fitted mixture or a stack of them."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from bayesgda.backend.arrays import Array
from bayesgda.backend.random import categorical, chi_square
from bayesgda.backend.trees import take
from bayesgda.core.bayes_rule import log_normalise, log_sum, normalise, normalise_in_place
from bayesgda.core.classes import class_prior_ratios, restrict, sum_by_class
from bayesgda.core.density import Density, Scores
from bayesgda.core.mixture import Mixture
from bayesgda.core.scoring import group_by_width, map_blocks, score_rows

_LINEAR_REACH = 1e3  # sds from the centre, past which a linear score would lose six digits
_UNCENTRED_REACH = 1e4  # the size of score past which rows are worth a pass to centre them


class UnscorableRowError(ValueError):
    """A row is infinite, or so far out that its squared distance overflows."""


class LinearScores(NamedTuple):
    """The scores ``slopes (x - origin) + intercepts``; an origin of None is zero."""

    slopes: Float[Array, "K d"]
    intercepts: Float[Array, " K"]
    origin: Float[Array, " d"] | None


class Predictor:
    """Predictions from one mixture, or a stack (S, K) of them whose weights sum to 1 overall.

    `groups` (K,) gives the class that each component counts towards; by default each is its own.
    """

    def __init__(self, mixture: Mixture, groups: Int[Array, " K"] | None = None) -> None:
        self.stacked = mixture if mixture.weights.ndim > 1 else take(mixture, None)
        self.groups = np.arange(mixture.n_components) if groups is None else groups

    @cached_property
    def density(self) -> Density:
        """The components of all the mixtures, side by side."""
        flat = self.stacked.flatten()
        # Where the number of components is unknown, most slots of most draws are unused.
        if self.groups[-1] == 0 and not flat.weights.all():
            flat = flat.select(np.flatnonzero(flat.weights))
        return flat.density()

    def marginal(self, columns: Int[Array, " m"] | list[int]) -> Predictor:
        """Return the predictor for rows of which only some columns are known."""
        return Predictor(self.stacked.marginal(columns), self.groups)

    def with_class_prior(self, class_prior: Float[Array, " classes"] | None) -> Predictor:
        """Return a predictor whose Bayes' rule uses these class shares, if any are given."""
        if class_prior is None:
            return self
        weights = self.stacked.weights
        weights = weights * class_prior_ratios(weights.sum(0), self.groups, class_prior)
        other = Predictor(self.stacked.replace(weights=weights), self.groups)
        with np.errstate(divide="ignore"):
            other.density = self.density._replace(log_weights=np.log(weights.ravel()))
        return other

    def linear_scores(self) -> LinearScores:
        """Return the scores under the first covariance, less the quadratic term that they share."""
        density, sigma = self.density, take(self.stacked.sigma, 0).shared()
        slopes = sigma.unwhiten_slopes(density.offsets.T[None])[0].T
        intercepts = density.log_weights - (density.offsets**2).sum(1) / 2
        if (np.abs(slopes) @ np.abs(density.centre)).max() < _UNCENTRED_REACH:
            return LinearScores(slopes, intercepts - slopes @ density.centre, origin=None)
        return LinearScores(slopes, intercepts, origin=density.centre)

    @cached_property
    def _linear(self) -> LinearScores | None:
        """Under one Gaussian covariance the quadratic term cancels; return what is left.

        Far from the data that term would swamp the rest. Classes very far apart would do the same
        to the linear form, so they keep the quadratic one.
        """
        if self.density.df is not None or np.abs(self.density.offsets).max() > _LINEAR_REACH:
            return None
        return self.linear_scores() if self.stacked.sigma.is_constant() else None

    def log_joint(self, X: Array, *, relative: bool = False) -> Float[Array, "n classes"]:
        """Return ``log p(x, class)``; if `relative`, less any term common to all classes."""
        return self._map(X, lambda scores: scores, relative)

    def log_density(self, X: Array) -> Float[Array, " n"]:
        """Return ``log p(x)``."""
        return self._map(X, lambda scores: normalise(scores)[1], relative=False)

    def proba(self, X: Array) -> Float[Array, "n classes"]:
        """Return ``p(class | x)``."""
        return self._map(X, normalise_in_place)

    def log_proba(self, X: Array) -> Float[Array, "n classes"]:
        """Return ``log p(class | x)``."""
        return self._map(X, log_normalise)

    def best(self, X: Array) -> Int[Array, " n"]:
        """Return the most probable class of each row."""
        return self._map(X, lambda scores: scores.argmax(0)).astype(int)

    def score_block(
        self, X: Float[Array, "B d"], distances: Float[Array, "K B"] | None = None
    ) -> Float[Array, "classes B"]:
        """Return ``log p(x, class)`` for a block of rows, whose `distances` may be known."""
        if distances is None:
            scores = score_rows(self.density, X).log_joint
        else:
            scores = self.density.log_joint(distances, X.shape[1])
        if not np.isfinite(scores.max(0)).all():
            raise UnscorableRowError
        return self._by_group(scores)

    def _map(self, X: Array, reduce: Callable[[Array], Array], relative: bool = True) -> Array:
        density, linear = self.density, self._linear if relative else None

        def score(x: Array) -> Array:
            if linear is not None:
                scores = np.dot(
                    linear.slopes, (x if linear.origin is None else x - linear.origin).T
                )
                scores += linear.intercepts[:, None]
                if np.isfinite(scores.sum()):  # as it is unless a cell is missing
                    return self._by_group(scores)
            return self.score_block(x)

        def block(rows: slice) -> Array:
            with np.errstate(invalid="ignore", over="ignore", divide="ignore"):
                return reduce(score(X[rows]))

        cells_per_row = density.means.size if linear is None else sum(density.means.shape)
        return map_blocks(block, len(X), cells_per_row)

    def _by_group(self, scores: Float[Array, "components B"]) -> Float[Array, "classes B"]:
        K = len(self.groups)
        if self.groups[-1] == 0:
            return log_sum(scores)[None]
        if len(scores) > K:
            scores = log_sum(scores.reshape(-1, K, scores.shape[-1]))
        return sum_by_class(scores, self.groups, add=np.logaddexp)

    def impute(
        self,
        X: Float[Array, "n d"],
        labels: Int[Array, " n"] | None = None,
        rng: np.random.Generator | None = None,
    ) -> Float[Array, "n d"]:
        """Fill NaN cells with their conditional means or, given `rng`, with one draw."""
        density, filled = self.density, np.array(X, dtype=np.float64)
        groups = np.resize(self.groups, len(density.means))
        for rows, width in group_by_width(np.isnan(filled).sum(1), density.means.size):
            if not width:
                continue
            scores = density.score(filled[rows].T, width)
            assert scores.gaps is not None
            shares = normalise(restrict(scores.log_joint, take(labels, rows), groups))[0]
            residuals = scores.gaps.residuals
            if rng is not None:
                chosen = categorical(shares, rng.random(len(rows)))
                shares = chosen == np.arange(len(shares))[:, None]
                residuals = self._draw_gaps(scores, rng)
            completed = np.einsum("kb,kdb->bd", shares, residuals + density.means[:, :, None])
            filled[rows] = np.where(np.isnan(filled[rows]), completed, filled[rows])
        return filled

    def _draw_gaps(self, scores: Scores, rng: np.random.Generator) -> Float[Array, "K d B"]:
        assert scores.gaps is not None
        noise = rng.standard_normal((1, *scores.gaps.noise_shape))
        if self.density.df is not None:
            df = self.density.df[:, None]
            scale = (df + scores.distances) / chi_square(rng, df + scores.n_observed)
            noise = noise * np.sqrt(scale)[:, None]
        return scores.gaps.perturb(noise)
