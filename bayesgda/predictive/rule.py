"""Bayes' rule under a stack."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Float, Int

from bayesgda.backend.arrays import Array
from bayesgda.core.bayes_rule import log_normalise, log_sum, normalise_in_place
from bayesgda.core.prediction import Predictor
from bayesgda.core.scoring import map_blocks
from bayesgda.predictive.candidates import Recipe

_UNDERFLOW = 1e-280  # a sum of probabilities below this may have lost some of them


@dataclass(frozen=True, eq=False)
class StackedRule:
    """The class probabilities of a `Stack`, through the same methods as a `Predictor`'s.

    Attributes
    ----------
    recipes, predictors
        One for each of the stack's members.
    class_weights
        The shares under which each member was learned.
    class_prior : optional
        Other shares. They reweight the stack's probabilities, as they would any classifier's.
    """

    recipes: list[Recipe]
    predictors: list[Predictor]
    weights: Float[Array, " M"]
    temperatures: Float[Array, " M"]
    class_weights: Float[Array, "classes M"]
    class_prior: Float[Array, " classes"] | None = None

    def marginal(self, columns: Int[Array, " m"] | list[int]) -> StackedRule:
        """Return the rule for rows of which only some columns are known."""
        return replace(self, predictors=[one.marginal(columns) for one in self.predictors])

    def with_class_prior(self, class_prior: Float[Array, " classes"] | None) -> StackedRule:
        """Return the rule under these class shares, if any are given."""
        return replace(self, class_prior=class_prior)

    def log_joint(self, X: Array, *, relative: bool) -> Float[Array, "n classes"]:
        """Return `log_proba`. A stack has ``log p(x, class)`` only up to a term in x."""
        assert relative
        return self.log_proba(X)

    def proba(self, X: Array) -> Float[Array, "n classes"]:
        """Return ``p(class | x)``."""
        return self._map(X, self._proba)

    def log_proba(self, X: Array) -> Float[Array, "n classes"]:
        """Return ``log p(class | x)``."""
        return self._map(X, lambda x: log_normalise(log_sum(self.log_terms(x).swapaxes(0, 1))))

    def best(self, X: Array) -> Int[Array, " n"]:
        """Return the most probable class of each row."""
        return self._map(X, lambda x: self._proba(x).argmax(0)).astype(int)

    def log_terms(self, X: Float[Array, "B d"]) -> Float[Array, "classes M B"]:
        """Return the log of each member's term in ``p(class | x)``, before that is normalised."""
        with np.errstate(invalid="ignore", over="ignore", divide="ignore"):
            terms = self._tempered(X)
            terms += np.log(self.weights)[:, None] - log_sum(terms)
            return terms + np.log(self._ratios)[:, None, None]

    @property
    def _ratios(self) -> Float[Array, " classes"]:
        learned = self.class_weights @ self.weights
        return np.ones_like(learned) if self.class_prior is None else self.class_prior / learned

    def _proba(self, X: Float[Array, "B d"]) -> Float[Array, "classes B"]:
        """Stay out of logs, which is much the quicker, unless a class prior leaves nothing."""
        proba = self._ratios[:, None] * (self.weights @ normalise_in_place(self._tempered(X)))
        totals = proba.sum(0)
        if totals.min(initial=1.0) > _UNDERFLOW:
            return proba / totals
        return normalise_in_place(log_sum(self.log_terms(X).swapaxes(0, 1)))

    def _tempered(self, X: Float[Array, "B d"]) -> Float[Array, "classes M B"]:
        """Return ``log pi_k + t log p_k(x)`` under each member."""
        scores = np.empty((*self.class_weights.shape, len(X)))
        # Members that differ only in their tails share their distances, which are most of the work.
        can_share = not (self.predictors[0].density.is_diagonal or np.isnan(X).any())
        distances: dict[Recipe, Array] = {}
        for m, (recipe, predictor) in enumerate(zip(self.recipes, self.predictors, strict=True)):
            if can_share and recipe not in distances:
                distances[recipe] = predictor.density.distances(X.T)
            log_joint = predictor.score_block(X, distances.get(recipe))
            np.multiply(log_joint, self.temperatures[m], out=scores[:, m])
        scores += ((1 - self.temperatures) * np.log(self.class_weights))[..., None]
        return scores

    def _map(self, X: Array, function: Callable[[Array], Array]) -> Array:
        def block(rows: slice) -> Array:
            with np.errstate(invalid="ignore", over="ignore", divide="ignore"):
                return function(np.asfortranarray(X[rows], dtype=np.float64))

        K, d = self.predictors[0].density.means.shape
        return map_blocks(block, len(X), K * max(d, len(self.predictors)))
