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


@dataclass(frozen=True, eq=False)
class StackedRule:
    """The class probabilities of a `Stack`, through the same methods as a `Predictor`'s.

    Attributes
    ----------
    predictors
        One for each of the stack's members.
    class_weights
        The shares under which each member was learned.
    class_prior : optional
        Other shares. They reweight the stack's probabilities, as they would any classifier's.
    """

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
        return self._map(X, normalise_in_place)

    def log_proba(self, X: Array) -> Float[Array, "n classes"]:
        """Return ``log p(class | x)``."""
        return self._map(X, log_normalise)

    def best(self, X: Array) -> Int[Array, " n"]:
        """Return the most probable class of each row."""
        return self._map(X, lambda scores: scores.argmax(0)).astype(int)

    def log_terms(self, X: Float[Array, "B d"]) -> Float[Array, "classes M B"]:
        """Return the log of each member's term in ``p(class | x)``, before that is normalised."""
        log_shares = np.log(self.class_weights)[..., None]
        with np.errstate(invalid="ignore", over="ignore", divide="ignore"):
            terms = np.stack([one.score_block(X) for one in self.predictors], axis=1)
            terms -= log_shares
            terms *= self.temperatures[:, None]
            terms += log_shares
            terms += np.log(self.weights)[:, None] - log_sum(terms)
            if self.class_prior is not None:
                terms += np.log(self.class_prior / (self.class_weights @ self.weights))[
                    :, None, None
                ]
        return terms

    def _map(self, X: Array, reduce: Callable[[Array], Array]) -> Array:
        def block(rows: slice) -> Array:
            with np.errstate(invalid="ignore", divide="ignore"):
                return reduce(log_sum(self.log_terms(X[rows]).swapaxes(0, 1)))

        K, d = self.predictors[0].density.means.shape
        return map_blocks(block, len(X), K * max(d, len(self.predictors)))
