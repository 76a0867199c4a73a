"""The spread of a new row's class probabilities, under the posterior given that row too."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy.special import xlogy

from bayesgda.backend.arrays import Array, move_axis
from bayesgda.backend.trees import concatenate, evenly_spaced
from bayesgda.core.bayes_rule import normalise
from bayesgda.core.classes import sum_by_class
from bayesgda.core.scoring import map_blocks
from bayesgda.posterior.given_row import ClassShares, ExactGivenRow, GivenRow, Reweighted
from bayesgda.posterior.posterior import Posterior
from bayesgda.posterior.typicality import patterns

N_DRAWS = 2000  # for each row; twice as many where weights make them count for less


class Spread(NamedTuple):
    """Summaries over draws of the class probabilities p."""

    lower: Float[Array, "n classes"]
    upper: Float[Array, "n classes"]
    information: Float[Array, " n"]  # ``H(E p) - E H(p)``
    effective_size: Float[Array, " n"]  # of the weighted draws


def probability_spread(
    sources: Callable[[Array], Sequence[GivenRow]],
    X: Float[Array, "n d"],
    groups: Int[Array, " K"],
    prob: float,
) -> Spread:
    """Summarise each row's class probabilities, holding only a few rows' draws at a time.

    `sources` takes the columns that some rows have, and `groups` adds up what they draw.
    """
    n_classes = int(groups[-1]) + 1
    table = np.empty((len(X), 2 * n_classes + 2))
    for rows, columns in patterns(X):
        summarise = partial(_summarise_block, sources(columns), X[rows][:, columns], groups, prob)
        table[rows] = map_blocks(summarise, len(rows), N_DRAWS * len(groups) * X.shape[1])
    return Spread(table[:, :n_classes], table[:, n_classes:-2], table[:, -2], table[:, -1])


def posterior_sources(
    posterior: Posterior, shares: ClassShares, columns: Int[Array, " m"]
) -> Sequence[GivenRow]:
    """Return the sources of draws under the posterior predictive."""
    mixtures = posterior.conjugate_mixtures
    if not mixtures:
        return [Reweighted(evenly_spaced(posterior.draws(), 2 * N_DRAWS), columns, shares)]
    rng = np.random.default_rng(posterior.seed)
    n_each = math.ceil(N_DRAWS / sum(len(mixture.shares) for mixture in mixtures))
    return [ExactGivenRow(mixture, columns, shares, n_each, rng) for mixture in mixtures]


def _summarise_block(
    sources: Sequence[GivenRow], X: Array, groups: Array, prob: float, rows: slice
) -> Float[Array, "summaries B"]:
    """Return the fields of a `Spread`, one under another."""
    log_joint, log_weights = concatenate([source.draw(X[rows]) for source in sources], axis=-1)
    proba = sum_by_class(normalise(log_joint)[0], groups)
    weights = normalise(log_weights.T)[0].T
    lower, upper = _quantiles(proba, weights, [(1 - prob) / 2, (1 + prob) / 2])
    mean = (proba * weights).sum(-1)
    information = (xlogy(proba, proba).sum(0) * weights).sum(-1) - xlogy(mean, mean).sum(0)
    return np.vstack([lower, upper, information, 1 / (weights**2).sum(-1)])


def _quantiles(
    proba: Float[Array, "classes B S"], weights: Float[Array, "B S"], levels: list[float]
) -> Float[Array, "levels classes B"]:
    """Invert the weighted distribution functions. `np.quantile` would loop over them in Python."""
    order = np.argsort(proba, -1)
    cumulative = np.take_along_axis(weights[None], order, -1).cumsum(-1)
    ranks = np.stack([(cumulative < level).sum(-1) for level in levels], axis=-1)
    draws = np.take_along_axis(order, np.minimum(ranks, proba.shape[-1] - 1), -1)
    return move_axis(np.take_along_axis(proba, draws, -1), -1, 0)
