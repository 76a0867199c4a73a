"""A stack: the candidates that earned a weight, each with its temperature."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy.interpolate import CubicSpline
from scipy.special import softmax

from bayesgda.backend.arrays import Array
from bayesgda.backend.trees import take
from bayesgda.core.classes import sum_by_class
from bayesgda.core.mixture import Mixture
from bayesgda.core.prediction import Predictor
from bayesgda.predictive.candidates import Recipe
from bayesgda.predictive.rule import StackedRule
from bayesgda.predictive.scores import LOG_TEMPERATURES, Scores
from bayesgda.priors.conjugate import Conjugate

_FINE_GRID = np.linspace(LOG_TEMPERATURES[0], LOG_TEMPERATURES[-1], 426)  # in steps of 2%
_LAPLACE_RATE = np.sqrt(2)  # which gives a log-temperature a prior variance of 1
_TRUST = 0.5  # in a difference of scores, which is about as noisy as it is large
_NEGLIGIBLE = 0.01  # of the largest weight


class Candidate(NamedTuple):
    """One conjugate posterior, with what was learned of it under each kind of tails."""

    recipe: Recipe
    conjugate: Conjugate
    weights: Float[Array, " tails"]
    temperatures: Float[Array, " tails"]
    spreads: Float[Array, " tails"]  # of the log-temperatures' posteriors, about their modes
    log_losses: Float[Array, " tails"]  # for each row left out
    density_weight: float


@dataclass(frozen=True, eq=False)
class Stack:
    """``p(k | x) = sum_c w_c pi_k p_ck(x)^t_c / sum_j pi_j p_cj(x)^t_c``.

    Attributes
    ----------
    tails
        Degrees of freedom of the Student-t rows that each candidate is tried with, the model's own
        first. Gaussian rows have infinitely many.
    scores
        Of all the `recipes`, those without a weight too.
    groups
        The class of each component.
    """

    candidates: list[Candidate]
    tails: Float[Array, " tails"]
    scores: Scores
    groups: Int[Array, " K"]

    @classmethod
    def weigh(
        cls,
        recipes: list[Recipe],
        conjugates: dict[Recipe, Conjugate],
        tails: Float[Array, " tails"],
        scores: Scores,
        groups: Int[Array, " K"],
    ) -> Stack:
        """Learn the temperatures and weights from the `scores` of the `recipes`.

        A log-temperature is its posterior mode under a Laplace prior, so a likelihood is left as it
        is unless the rows object. Weights are in proportion to ``exp(score / 2)``, with the score
        of the classes for Bayes' rule, and that of x for densities.
        """
        places = {recipe: place for place, recipe in enumerate(recipes)}
        own = take(scores, np.array(list(places.values())))
        curves = CubicSpline(LOG_TEMPERATURES, own.log_proba, axis=-1)(_FINE_GRID)
        log_posterior = curves - _LAPLACE_RATE * np.abs(_FINE_GRID)
        modes, shares = log_posterior.argmax(-1), softmax(log_posterior, axis=-1)
        spreads = np.sqrt((shares * (_FINE_GRID - _FINE_GRID[modes, None]) ** 2).sum(-1))
        best = np.take_along_axis(curves, modes[..., None], -1)[..., 0]
        weights, density_weights = _weights(best), _weights(own.log_density)
        # No row can be left out if each is the only one of its class.
        with np.errstate(invalid="ignore"):
            losses = -np.minimum(best, 0.0) / own.n_rows[:, None]
        candidates = [
            Candidate(
                recipe,
                conjugates[recipe],
                weights=weights[c],
                temperatures=np.exp(_FINE_GRID[modes[c]]),
                spreads=spreads[c],
                log_losses=losses[c],
                density_weight=float(density_weights[c]),
            )
            for c, recipe in enumerate(places)
            if weights[c].any() or density_weights[c]
        ]
        return cls(candidates, tails, scores, groups)

    @cached_property
    def members(self) -> list[Member]:
        """Each pair of a candidate and tails that has a say in Bayes' rule, weightiest first."""
        members = [
            Member(
                candidate,
                df=df,
                weight=float(candidate.weights[h]),
                temperature=float(candidate.temperatures[h]),
                spread=float(candidate.spreads[h]),
                log_loss=float(candidate.log_losses[h]),
            )
            for candidate in self.candidates
            for h, df in enumerate(self.tails.tolist())
            if candidate.weights[h]
        ]
        return sorted(members, key=lambda member: -member.weight)

    @cached_property
    def rule(self) -> StackedRule:
        """The class probabilities."""
        members = self.members
        conjugates = [member.candidate.conjugate for member in members]
        shares = np.column_stack([conjugate.expected_weights() for conjugate in conjugates])
        return StackedRule(
            recipes=[member.candidate.recipe for member in members],
            predictors=[
                Predictor(conjugate.predictive(member.df), self.groups)
                for conjugate, member in zip(conjugates, members, strict=True)
            ],
            weights=np.array([member.weight for member in members]),
            temperatures=np.array([member.temperature for member in members]),
            class_weights=sum_by_class(shares, self.groups),
        )

    @cached_property
    def predictor(self) -> Predictor:
        """The distribution of a new row, which is not tempered."""
        parts = []
        for candidate in self.candidates:
            if candidate.density_weight:
                one = candidate.conjugate.predictive(float(self.tails[0]))
                one = one.replace(weights=one.weights * candidate.density_weight)
                parts.append(take(one, None))
        return Predictor(Mixture.join(parts), self.groups)


class Member(NamedTuple):
    """A candidate under one kind of tails."""

    candidate: Candidate
    df: float
    weight: float
    temperature: float
    spread: float
    log_loss: float


def _weights(scores: Array) -> Array:
    """Subtracting what is negligible, and not cutting it off, lets a weight fade out smoothly."""
    weights = np.maximum(np.exp(_TRUST * (scores - scores.max())) - _NEGLIGIBLE, 0.0)
    return weights / weights.sum()
