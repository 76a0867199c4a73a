"""New rows, and completions of rows with gaps, from a fit."""

from __future__ import annotations

import math

import numpy as np
from jaxtyping import Float, Int

from bayesgda.backend.arrays import Array
from bayesgda.backend.errors import require_memory
from bayesgda.backend.random import categorical
from bayesgda.backend.trees import take
from bayesgda.core.classes import allowed_components
from bayesgda.core.draws import Draws
from bayesgda.core.prediction import Predictor
from bayesgda.data.labels import LabelsLike
from bayesgda.data.tables import TableLike
from bayesgda.fitted.model import FittedModel

_IMPUTING_MIXTURES = 100  # of a predictive's stack, which give a mean to a hundredth of an sd


def sample(
    model: FittedModel, n: int, rng: np.random.Generator
) -> tuple[Float[Array, "n d"], np.ndarray]:
    """Draw rows from the fit's density, and their labels."""
    X, components = model.density.stacked.flatten().sample(n, rng)
    if model.density is not model.predictor:  # draws of different sizes share no component names
        return X, np.asarray(categorical(model.predictor.proba(X).T, rng.random(n)))
    return X, model.labels[model.groups[components % len(model.groups)]]


def replicate(
    draws: Draws,
    labels: Int[Array, " n"] | None,
    component_class: Int[Array, " K"],
    n: int,
    rng: np.random.Generator,
) -> Float[Array, "*draws n d"]:
    """Simulate `n` rows under each draw, each within its observed class if it has one."""
    allowed = allowed_components(np.full(n, -1) if labels is None else labels, component_class)
    pooled = draws.pooled()
    rows = np.empty((len(pooled.weights), n, draws.n_features))
    for s, weights in enumerate(pooled.weights):
        components = categorical(allowed * weights[:, None], rng.random(n))
        rows[s] = take(pooled, s).sample_components(components, rng)
    return rows.reshape(*draws.shape, n, -1)


def impute_means(model: FittedModel, X: TableLike, y: LabelsLike) -> Float[Array, "n columns"]:
    """Fill the missing cells with their conditional means."""
    table, values, labels = _read(model, X, y)
    stacked = model.predictor.stacked
    some = take(stacked, np.s_[:: math.ceil(len(stacked.weights) / _IMPUTING_MIXTURES)])
    table[:, model.schema.kept] = Predictor(some, model.groups).impute(values, labels)
    return _with_aside_filled(model, table)


def impute_draws(
    model: FittedModel, X: TableLike, y: LabelsLike, n_draws: int, rng: np.random.Generator
) -> Float[Array, "draws n columns"]:
    """Fill them at random, each time under another draw of the parameters if there are any."""
    table, values, labels = _read(model, X, y)
    require_memory("The imputations", n_draws, *table.shape)
    draws = None if model.posterior is None else model.posterior.few_draws(n_draws)
    completions = np.repeat(table[None], n_draws, axis=0)
    for i, completion in enumerate(completions):
        predictor = model.predictor if draws is None else Predictor(take(draws, i), model.groups)
        completion[:, model.schema.kept] = predictor.impute(values, labels, rng)
        completion[:] = _with_aside_filled(model, completion)
    return completions


def _with_aside_filled(model: FittedModel, table: Array) -> Array:
    relations = model.schema.relations
    return table if relations is None else relations.filled(table)


def _read(
    model: FittedModel, X: TableLike, y: LabelsLike
) -> tuple[np.ndarray, Array, Array | None]:
    """Return a copy of all the columns, the kept ones, and any class numbers."""
    table = np.array(model.schema.match(X).values, dtype=np.float64)
    return table, model.schema.read(table), model.encode(y, len(table))
