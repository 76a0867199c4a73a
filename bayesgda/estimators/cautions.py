"""Warn of what in the training data makes a finished fit misleading."""

from __future__ import annotations

from dataclasses import replace

from bayesgda.backend.errors import warn
from bayesgda.data.pairs import unseen_pairs
from bayesgda.data.training import TrainingData
from bayesgda.fitted.model import FittedModel


def warn_of_wild_row(training: TrainingData) -> None:
    """Name any row that dominates a Gaussian fit."""
    if training.wild_row is not None:
        warn(f"A wild row distorts this fit. {training.wild_row}", UserWarning)


def with_cautions(model: FittedModel, training: TrainingData) -> FittedModel:
    """Warn of a wild row, and of columns never observed together, which the fit then records."""
    warn_of_wild_row(training)
    pairs = unseen_pairs(training, model.spec.structure)
    if pairs is None:
        return model
    source = "where EM started" if model.posterior is None else "the prior"
    warn(
        "Some columns are never observed together, so their covariance is not identified:"
        f" {pairs.describe(model.schema)}. Its value depends on {source}, and so do predictions"
        " for rows that have both columns.",
        UserWarning,
    )
    return replace(model, unseen_pairs=pairs)
