"""What the mixtures fitted without labels share."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils import Tags

from bayesgda.backend.arrays import Array
from bayesgda.backend.options import require_df
from bayesgda.core.specification import Specification
from bayesgda.core.structures import Structure
from bayesgda.data.labels import LabelsLike, read_weights
from bayesgda.data.schema import Schema
from bayesgda.data.tables import TableLike
from bayesgda.data.training import TrainingData
from bayesgda.data.wild_rows import checked_for_gaussians
from bayesgda.estimators.predictions import MixtureEstimator


class Clusterer(MixtureEstimator):
    """A mixture fitted without labels."""

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.estimator_type = "density_estimator"
        return tags

    def fit_predict(
        self, X: TableLike, y: LabelsLike = None, sample_weight: ArrayLike | None = None
    ) -> Array:
        """Fit, and return the most probable component of each row, (n,)."""
        return self.fit(X, sample_weight=sample_weight).predict(X)

    def score(
        self, X: TableLike, y: LabelsLike = None, sample_weight: ArrayLike | None = None
    ) -> float:
        """Return the mean of `score_samples`."""
        values = np.asarray(self.score_samples(X))
        return float(np.average(values, weights=read_weights(sample_weight, len(values))))

    def _read_training(self, X: TableLike, sample_weight: ArrayLike | None) -> TrainingData:
        training = TrainingData.read(type(self).__name__, X, None, sample_weight)
        if self.df is None:
            training = checked_for_gaussians(training, X)
        return training

    def _specification(self, schema: Schema, n_components: int) -> Specification:
        structure = Structure.parse_for(self.covariance_type, schema.n_columns, schema.n_features)
        return Specification(structure, (n_components,), require_df(self.df))
