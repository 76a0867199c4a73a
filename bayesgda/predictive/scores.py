"""How well each candidate predicts rows that it has not seen, at every temperature."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial, reduce
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from bayesgda.backend.arrays import Array
from bayesgda.backend.threads import map_threads
from bayesgda.backend.trees import stack, take
from bayesgda.core.classes import sum_by_class
from bayesgda.core.moments import Moments
from bayesgda.core.prediction import Predictor
from bayesgda.core.specification import Specification
from bayesgda.data.chunk import Chunk
from bayesgda.predictive.candidates import Recipe
from bayesgda.priors.conjugate import Conjugate
from bayesgda.priors.left_out import leave_out

LOG_TEMPERATURES = np.arange(-6, 2.75, 0.5)  # scores are smooth enough to interpolate between them
_BLOCK_CELLS = 2**19  # numbers in a block's largest array
_FEWEST_ROWS = 256  # of a block, which must repay a factorisation
_THREADED_CELLS = 2**16  # of components x rows x features, from which threads repay themselves


class Scores(NamedTuple):
    """Weighted sums over rows left out. They add up, so no row need be kept for `partial_fit`."""

    log_proba: Float[Array, "*candidates tails temperatures"]  # of each row's own class
    log_density: Float[Array, " *candidates"]  # within that class, under the model's own tails
    n_rows: Float[Array, " *candidates"]

    def merge(self, other: Scores) -> Scores:
        """Return the scores of both sets of rows."""
        return Scores(*(own + theirs for own, theirs in zip(self, other, strict=True)))

    def times(self, factor: float) -> Scores:
        """Return the scores with every row's weight multiplied by `factor`."""
        return Scores(*(factor * sums for sums in self))

    def of_each(self, recipes: list[Recipe], among: list[Recipe]) -> Scores:
        """Return the scores of `recipes`, which may repeat, given that these are of `among`."""
        return take(self, np.array([among.index(recipe) for recipe in recipes]))


def score_one_by_one(
    conjugates: dict[Recipe, Conjugate],
    tails: Float[Array, " tails"],
    rows: Chunk,
    removed: Float[Array, " n"],
) -> Scores:
    """Leave the weight `removed` of each complete row out of each posterior, exactly."""
    K, d = next(iter(conjugates.values())).location.mean.shape
    size = max(_BLOCK_CELLS // (K * max(d, len(LOG_TEMPERATURES))), _FEWEST_ROWS)
    blocks = [slice(start, start + size) for start in range(0, len(rows.X) or 1, size)]

    def score_block(recipe: Recipe, block: slice) -> Scores:
        own = rows.select(block)
        left = leave_out(conjugates[recipe], own.X, own.classes, removed[block], recipe.pooling)
        return _score(np.stack([left.log_density(df) for df in tails.tolist()]), left.weights, own)

    def score(recipe: Recipe) -> Scores:
        return reduce(Scores.merge, map(partial(score_block, recipe), blocks))

    is_large = K * rows.X.size > _THREADED_CELLS
    return stack(map_threads(score, list(conjugates)) if is_large else list(map(score, conjugates)))


def score_in_folds(
    recipes: list[Recipe],
    spec: Specification,
    tails: Float[Array, " tails"],
    folds: Iterable[tuple[Moments, Chunk]],
) -> Scores:
    """Score the rows of each fold under candidates made from the moments of all other rows."""

    def score(recipe: Recipe, moments: Moments, rows: Chunk) -> Scores:
        conjugate = recipe.conjugate(spec.structure, moments)
        weights = sum_by_class(conjugate.expected_weights(), spec.component_class)[:, None]
        log_joint = [
            Predictor(conjugate.predictive(df), spec.component_class).log_joint(rows.X).T
            for df in tails.tolist()
        ]
        return _score(np.stack(log_joint) - np.log(weights), weights, rows)

    each = (stack([score(recipe, *fold) for recipe in recipes]) for fold in folds)
    return reduce(Scores.merge, each)


def _score(
    log_densities: Float[Array, "tails classes B"],
    class_weights: Float[Array, "classes _"],
    rows: Chunk,
) -> Scores:
    """Sum ``log p(y | x)`` where ``p(k | x)`` is in proportion to ``pi_k p_k(x)^t``, for each t."""
    own: tuple[Int[Array, " B"], ...] = rows.classes, np.arange(len(rows.X))
    class_weights = np.broadcast_to(class_weights, log_densities.shape[1:])
    relative = log_densities - log_densities.max(1, keepdims=True)
    temperatures = np.exp(LOG_TEMPERATURES)
    powers = np.exp(temperatures[:, None, None] * relative[:, None])
    totals = np.einsum("htkb,kb->htb", powers, class_weights)
    log_own = temperatures[:, None] * relative[:, None, *own] + np.log(class_weights[own])
    return Scores(
        log_proba=(log_own - np.log(totals)) @ rows.counts,
        log_density=np.asarray(log_densities[0][own] @ rows.counts),
        n_rows=np.asarray(rows.counts.sum()),
    )
