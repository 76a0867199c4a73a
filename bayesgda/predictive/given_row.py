"""Draws of a new row's class probabilities, whose mean is what a stack predicts."""

from __future__ import annotations

import math

import numpy as np
from jaxtyping import Float, Int

from bayesgda.backend.arrays import Array
from bayesgda.backend.random import dirichlet
from bayesgda.backend.trees import concatenate, take
from bayesgda.core.bayes_rule import log_sum, normalise
from bayesgda.core.classes import sum_by_class
from bayesgda.posterior.exact import ConjugateMixture
from bayesgda.posterior.given_row import ClassShares, ExactGivenRow
from bayesgda.posterior.uncertainty import N_DRAWS
from bayesgda.predictive.stack import Stack

_N_SCALINGS = 20  # each leaves of the error in the mean about the epistemic share of the entropy
_TINY = 1e-300  # a probability that scaling can still raise


class TemperedGivenRow:
    """Each member's draws given the row, tempered, and centred on that member's probabilities.

    Tempering does not commute with averaging, so the odds of every class are then multiplied by the
    one factor that gives the draws the right mean. Draws are of classes, not of components.
    """

    def __init__(
        self,
        stack: Stack,
        class_prior: Float[Array, " classes"] | None,
        seed: int,
        columns: Int[Array, " m"],
    ) -> None:
        groups = self.groups = stack.groups
        self.rule, self.columns = stack.rule.with_class_prior(class_prior), columns
        rng, n_classes = np.random.default_rng(seed), len(self.rule.class_weights)
        impartial = ClassShares(groups, np.full(n_classes, 1 / n_classes))
        self.sources, self.temperatures, self.log_shares = [], [], []
        for member in stack.members:
            n, conjugate = math.ceil(N_DRAWS * member.weight), member.candidate.conjugate
            alone = ConjugateMixture(take(conjugate, None), np.ones(1))
            self.sources.append(ExactGivenRow(alone, columns, impartial, n, rng, member.df))
            self.temperatures.append(member.temperature * rng.lognormal(0, member.spread, n))
            # The class shares are drawn apart, as they are not tempered.
            counts = sum_by_class(conjugate.location.concentration, groups) + np.zeros((n, 1))
            shares = dirichlet(rng, counts) if class_prior is None else np.ones(counts.shape)
            self.log_shares.append(np.log(shares).T[:, None])

    def draw(self, X: Float[Array, "B m"]) -> tuple[Array, Float[Array, "B S"]]:
        """Return ``log p(class | x, theta)``, (classes, B, S), and the draws' log-weights."""
        whole = np.full((len(X), self.rule.predictors[0].stacked.n_features), np.nan)
        whole[:, self.columns] = X
        terms, parts = self.rule.log_terms(whole), []
        for m, (source, log_shares) in enumerate(zip(self.sources, self.log_shares, strict=True)):
            by_class = sum_by_class(source.draw(X)[0], self.groups, add=np.logaddexp)
            scores = self.temperatures[m] * by_class + log_shares
            log_weight, n = log_sum(terms[:, m]), scores.shape[-1]
            log_proba = _centred(scores, terms[:, m] - log_weight)
            parts.append((log_proba, np.repeat(log_weight[:, None] - np.log(n), n, axis=1)))
        return concatenate(parts, axis=-1)


def _centred(
    scores: Float[Array, "classes B S"], log_mean: Float[Array, "classes B"]
) -> Float[Array, "classes B S"]:
    """Shift each class's scores until its probabilities have a given mean, by iterative scaling."""
    scores = scores - scores.mean(-1, keepdims=True) + log_mean[..., None]
    proba, mean = normalise(scores)[0].transpose(1, 0, 2) + _TINY, np.exp(log_mean).T[..., None]
    factors = np.ones(mean.shape)
    for _ in range(_N_SCALINGS):
        totals = factors.mT @ proba
        factors = mean * proba.shape[-1] / (proba @ (1 / totals).mT)
    scaled = proba * factors
    with np.errstate(divide="ignore"):
        return np.log(scaled / scaled.sum(1, keepdims=True)).transpose(1, 0, 2)
